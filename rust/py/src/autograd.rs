//! Backward passes, and gradient rules written in Python.

use faltung::autograd::{self, BackwardOptions, Root};
use faltung::{Error, Tensor};
use pyo3::prelude::*;

use crate::args::bad_value;
use crate::call::functions;
use crate::callback::call_python;
use crate::tensor::T;

#[pyfunction]
fn is_grad_enabled() -> bool {
    faltung::is_grad_enabled()
}

#[pyfunction]
#[pyo3(signature = (enabled, /))]
fn set_grad_enabled(enabled: bool) -> bool {
    faltung::set_grad_enabled(enabled)
}

fn roots<'a>(outputs: &'a [T], grads: &'a [Option<T>]) -> faltung::Result<Vec<Root<'a>>> {
    let (tensors, gradients) = (outputs.len(), grads.len());
    if tensors != gradients {
        return Err(bad_value(format!(
            "backward: got {gradients} gradients for {tensors} tensors"
        )));
    }
    Ok(outputs.iter().zip(grads).map(|(output, grad)| (&output.0, grad.as_deref())).collect())
}

functions! {
    others: is_grad_enabled, set_grad_enabled;

    fn backward(
        outputs: Vec<T>, grads: Vec<Option<T>>, inputs: Vec<T>, retain_graph: bool,
        create_graph: bool
    ) -> () {
        let options = BackwardOptions { retain_graph, create_graph };
        autograd::backward(&roots(&outputs, &grads)?, &T::unwrap_all(inputs), options)
    }

    fn grad(
        outputs: Vec<T>, grads: Vec<Option<T>>, inputs: Vec<T>, retain_graph: bool,
        create_graph: bool
    ) -> Vec<Option<T>> {
        let options = BackwardOptions { retain_graph, create_graph };
        autograd::grad(&roots(&outputs, &grads)?, &T::unwrap_all(inputs), options)
            .map(T::wrap_optional)
    }

    fn record_function(name: &str, inputs: Vec<T>, outputs: Vec<T>, rule: Py<PyAny>) -> Vec<T> {
        let call = move |grads: &[Option<Tensor>], needed: &[bool]| {
            let arguments = (T::wrap_optional(grads.to_vec()), needed);
            call_python::<Vec<Option<T>>>(&rule, arguments)
                .map(|gradients| gradients.into_iter().map(|g| g.map(|g| g.0)).collect())
                .map_err(Error::external)
        };
        let (inputs, outputs) = (T::unwrap_all(inputs), T::unwrap_all(outputs));
        autograd::custom_op(name, &inputs, &outputs, call).map(T::wrap_all)
    }
}
