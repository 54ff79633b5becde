//! Elementwise ops, reductions and indexing.

use faltung::internal;
use pyo3::exceptions::PyValueError;
use pyo3::prelude::*;
use pyo3::types::PyTuple;

use crate::args::{Extent, Float, Int, Ints, TensorOrNumber};
use crate::autocast::{Full, FullOnGpu, cast_operands};
use crate::call::{functions, run};
use crate::tensor::T;
use crate::types::Dt;

/// One row of the table of elementwise ops.
#[pyclass(frozen, module = "faltung._native")]
struct Pointwise(internal::Pointwise);

#[pymethods]
impl Pointwise {
    #[new]
    #[pyo3(signature = (name, /))]
    fn new(name: &str) -> PyResult<Self> {
        let op = internal::Pointwise::ALL.iter().find(|op| op.name() == name);
        op.map(|&op| Self(op))
            .ok_or_else(|| PyValueError::new_err(format!("no elementwise op '{name}'")))
    }

    #[pyo3(signature = (*operands))]
    fn __call__(&self, operands: &Bound<PyTuple>) -> PyResult<T> {
        let (py, mut operands) = (operands.py(), TensorOrNumber::all(operands)?);
        cast_operands(py, self.0, &mut operands)?;
        run(py, || internal::elementwise(self.0, operands.iter().map(TensorOrNumber::lend))).map(T)
    }

    #[pyo3(signature = (out, /, *others))]
    fn update(&self, out: T, others: &Bound<PyTuple>) -> PyResult<()> {
        let (py, others) = (others.py(), TensorOrNumber::all(others)?);
        run(py, || out.update(self.0, others.iter().map(TensorOrNumber::lend)))
    }
}

#[pyfunction]
#[pyo3(signature = (*operands))]
fn result_type(operands: &Bound<PyTuple>) -> PyResult<Dt> {
    let operands: Vec<_> =
        TensorOrNumber::all(operands)?.into_iter().map(|operand| operand.0).collect();
    Ok(Dt(internal::promoted(&operands, |tensor| (tensor.dtype(), tensor.rank()))))
}

type Axes = Option<Ints>;

functions! {
    classes: Pointwise;
    others: result_type;

    fn sum(input: FullOnGpu, dims: Axes, keepdim: bool) -> T {
        input.sum(Ints::or_none(&dims), keepdim)
    }

    fn prod(input: Full, dims: Axes, keepdim: bool) -> T {
        input.prod(Ints::or_none(&dims), keepdim)
    }

    fn mean(input: T, dims: Axes, keepdim: bool) -> T { input.mean(Ints::or_none(&dims), keepdim) }
    fn amax(input: T, dims: Axes, keepdim: bool) -> T { input.amax(Ints::or_none(&dims), keepdim) }
    fn amin(input: T, dims: Axes, keepdim: bool) -> T { input.amin(Ints::or_none(&dims), keepdim) }
    fn any(input: T, dims: Axes, keepdim: bool) -> T { input.any(Ints::or_none(&dims), keepdim) }
    fn all(input: T, dims: Axes, keepdim: bool) -> T { input.all(Ints::or_none(&dims), keepdim) }

    fn l2_norm(input: FullOnGpu, dims: Axes, keepdim: bool) -> T {
        input.l2_norm(Ints::or_none(&dims), keepdim)
    }

    fn var(input: T, dims: Axes, correction: Float, keepdim: bool) -> T {
        input.var(Ints::or_none(&dims), correction.0, keepdim)
    }

    fn argmax(input: T, dim: Option<Int>, keepdim: bool) -> T {
        input.argmax(dim.map(|dim| dim.0), keepdim)
    }

    fn argmin(input: T, dim: Option<Int>, keepdim: bool) -> T {
        input.argmin(dim.map(|dim| dim.0), keepdim)
    }

    fn cumsum(input: FullOnGpu, dim: Int) -> T { input.cumsum(dim.0) }
    fn argsort(input: T, dim: Int, descending: bool) -> T { input.argsort(dim.0, descending) }
    fn partial_argsort(input: T, dim: Int, descending: bool, first: Extent) -> T {
        // A graph sorts all, so the number needs no guard.
        input.partial_argsort(dim.0, descending, first.0.value().to_i64().unsigned_abs() as usize)
    }
    fn gather(input: T, dim: Int, index: T) -> T { input.gather(dim.0, &index) }
    fn index_select(input: T, dim: Int, index: T) -> T { input.index_select(dim.0, &index) }
    fn flat_nonzero(input: T) -> T { input.flat_nonzero() }

    fn scatter_(out: T, dim: Int, index: T, source: TensorOrNumber, accumulate: bool) -> () {
        out.scattered(dim.0, &index, source.lend(), accumulate, true).map(drop)
    }

    fn scatter(input: T, dim: Int, index: T, source: TensorOrNumber, accumulate: bool) -> T {
        input.scattered(dim.0, &index, source.lend(), accumulate, false)
    }
}
