//! Tensors as NumPy arrays, and back.
//!
//! This takes no Python code, of which each line is slow once a model has emptied the caches.

use faltung::{DType, Device, Tensor};
use pyo3::intern;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{IntoPyDict, PyDict, PyType};

use crate::call::run;
use crate::dlpack::{from_dlpack, to_dlpack};
use crate::tensor::T;

/// Hands NumPy a capsule, which spares it the checks that other takers need.
#[pyclass(frozen, module = "faltung._native")]
struct Exporter(Py<PyAny>);

#[pymethods]
impl Exporter {
    #[pyo3(signature = (*, max_version = None, dl_device = None, copy = None))]
    #[allow(unused_variables, reason = "NumPy passes them, and always asks for the same")]
    fn __dlpack__(
        &self,
        py: Python,
        max_version: Option<&Bound<PyAny>>,
        dl_device: Option<&Bound<PyAny>>,
        copy: Option<&Bound<PyAny>>,
    ) -> Py<PyAny> {
        self.0.clone_ref(py)
    }
}

fn in_numpy_terms(tensor: &Tensor) -> faltung::Result<Tensor> {
    let on_host = tensor.detach().to(tensor.dtype(), Device::Cpu)?;
    if on_host.dtype() == DType::BF16 { on_host.to_dtype(DType::F32) } else { Ok(on_host) }
}

#[pyfunction]
#[pyo3(signature = (input, /))]
pub fn to_numpy(py: Python<'_>, input: T) -> PyResult<Bound<'_, PyAny>> {
    static FROM_DLPACK: PyOnceLock<Py<PyAny>> = PyOnceLock::new();
    let can_be_shared = input.device() == Device::Cpu && input.dtype() != DType::BF16;
    let shared = if can_be_shared { input } else { T(run(py, || in_numpy_terms(&input))?) };
    let exporter = Exporter(to_dlpack(py, shared, true, false)?.unbind());
    FROM_DLPACK.import(py, "numpy", "from_dlpack")?.call1((exporter,))
}

/// A tensor in the memory of `object`, if that is an array which can be shared as it is.
pub fn shared_array(object: &Bound<PyAny>) -> Option<Tensor> {
    static ARRAY: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static OPTIONS: PyOnceLock<Py<PyDict>> = PyOnceLock::new();
    let py = object.py();
    object.is_exact_instance(ARRAY.import(py, "numpy", "ndarray").ok()?).then_some(())?;
    let options = || [(intern!(py, "max_version"), (1, 0))].into_py_dict(py).map(Bound::unbind);
    let options = OPTIONS.get_or_try_init(py, options).ok()?.bind(py);
    let capsule = object.call_method(intern!(py, "__dlpack__"), (), Some(options)).ok()?;
    from_dlpack(&capsule).ok().map(|tensor| tensor.0)
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_function(wrap_pyfunction!(to_numpy, module)?)
}
