//! The base class of Python's `Tensor`: what a tensor is, without the ops.

use faltung::internal::{Size, is_observed};
use faltung::{Error, Tensor};
use pyo3::exceptions::PyRuntimeError;
use pyo3::impl_::pymethods::tp_new_impl;
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyTuple, PyType};

use crate::args::{from_python, wrong_type};
use crate::call::{exception, run};
use crate::callback::call_python;
use crate::size::Number;
use crate::types::{Dt, PyDevice};

/// Python's subclass of `TensorBase`.
static SUBCLASS: PyOnceLock<Py<PyType>> = PyOnceLock::new();

/// A tensor on its way in or out.
#[derive(Clone)]
pub struct T(pub Tensor);

from_python!(T, |object| match object.cast::<TensorBase>() {
    Ok(tensor) => Ok(Self(tensor.get().0.clone())),
    Err(_) => Err(wrong_type("a faltung.Tensor", object)),
});

impl<'py> IntoPyObject<'py> for T {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    /// It does what `TensorBase.__new__` does, since a call of that costs a fifth of a tiny op.
    #[allow(unsafe_code)]
    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        let class =
            SUBCLASS.get(py).ok_or_else(|| PyRuntimeError::new_err("import faltung first"))?;
        let (contents, class) =
            (PyClassInitializer::from(TensorBase(self.0)), class.bind(py).as_type_ptr());
        // SAFETY: `set_tensor_class` has checked the class, and the result is a new reference.
        unsafe { Ok(Bound::from_owned_ptr(py, tp_new_impl::<_, TensorBase>(py, contents, class)?)) }
    }
}

impl From<Tensor> for T {
    fn from(tensor: Tensor) -> Self {
        Self(tensor)
    }
}

impl std::ops::Deref for T {
    type Target = Tensor;

    fn deref(&self) -> &Tensor {
        &self.0
    }
}

impl T {
    pub fn unwrap_all(tensors: Vec<Self>) -> Vec<Tensor> {
        tensors.into_iter().map(|tensor| tensor.0).collect()
    }

    pub fn wrap_all(tensors: Vec<Tensor>) -> Vec<Self> {
        tensors.into_iter().map(Self).collect()
    }

    pub fn wrap_optional(tensors: Vec<Option<Tensor>>) -> Vec<Option<Self>> {
        tensors.into_iter().map(|tensor| tensor.map(Self)).collect()
    }
}

#[pyclass(frozen, subclass, module = "faltung._native")]
pub struct TensorBase(pub Tensor);

#[pymethods]
impl TensorBase {
    #[new]
    #[pyo3(signature = (tensor, /))]
    fn new(tensor: T) -> Self {
        Self(tensor.0)
    }

    /// The type of its elements.
    #[getter]
    fn dtype(&self) -> Dt {
        Dt(self.0.dtype())
    }

    /// Where its memory is.
    #[getter]
    fn device(&self) -> PyDevice {
        self.0.device().into()
    }

    /// The number of dimensions.
    #[getter]
    fn ndim(&self) -> usize {
        self.0.rank()
    }

    /// Whether no recorded op made it.
    #[getter]
    fn is_leaf(&self) -> bool {
        self.0.is_leaf()
    }

    /// Whether ops on it record their gradients.
    #[getter]
    fn requires_grad(&self) -> bool {
        self.0.requires_grad()
    }

    #[setter]
    fn set_requires_grad(&self, py: Python, required: bool) -> PyResult<()> {
        self.0.set_requires_grad(required).map_err(|error| exception(py, &error))
    }

    /// The number of elements.
    fn numel(&self) -> Number {
        Number(Size::product(&self.0.sizes()))
    }

    /// The value of a tensor of one element, as a Python number.
    fn item(&self, py: Python) -> PyResult<Number> {
        run(py, || self.0.item()).map(|value| Number(value.into()))
    }

    /// The address of its first element.
    fn data_ptr(&self, py: Python) -> PyResult<usize> {
        run(py, || Ok(self.0.data_ptr()? as usize))
    }

    /// The number of elements between the start of its storage and its first.
    fn storage_offset(&self) -> usize {
        self.0.storage_offset()
    }

    /// Makes a tensor with history collect its gradient in `grad`, as a leaf does.
    fn retain_grad(&self, py: Python) -> PyResult<()> {
        run(py, || self.0.retain_grad())
    }

    #[getter(_shape)]
    fn shape<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        match is_observed() {
            true => PyTuple::new(py, self.0.sizes().into_iter().map(Number)),
            false => PyTuple::new(py, self.0.shape()),
        }
    }

    #[getter(_strides)]
    fn strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.layout().strides)
    }

    fn _disclose_strides<'py>(&self, py: Python<'py>) -> PyResult<Bound<'py, PyTuple>> {
        PyTuple::new(py, self.0.strides())
    }

    #[getter(_op_name)]
    fn op_name(&self) -> Option<String> {
        self.0.op_name()
    }

    #[getter(_version)]
    fn version(&self) -> u64 {
        self.0.version()
    }

    #[getter(_storage_id)]
    fn storage_id(&self) -> usize {
        self.0.storage_id()
    }

    #[getter(_storage_len)]
    fn storage_len(&self) -> usize {
        self.0.storage_len()
    }

    #[getter(_grad)]
    fn grad(&self) -> Option<T> {
        self.0.grad().map(T)
    }

    #[setter(_grad)]
    fn set_grad(&self, py: Python, grad: Option<T>) -> PyResult<()> {
        run(py, || self.0.set_grad(grad.as_deref()))
    }

    #[getter(_has_grad)]
    fn has_grad(&self) -> bool {
        self.0.has_grad()
    }

    #[getter(_grad_pinned)]
    fn grad_pinned(&self) -> bool {
        self.0.is_grad_pinned()
    }

    #[pyo3(signature = (buffer, /))]
    fn _pin_grad(&self, py: Python, buffer: Option<T>) -> PyResult<()> {
        run(py, || self.0.pin_grad(buffer.as_deref()))
    }

    #[pyo3(signature = (data, /))]
    fn _set_data(&self, py: Python, data: T) -> PyResult<()> {
        run(py, || self.0.set_data(&data))
    }

    #[pyo3(signature = (other, /))]
    fn _is(&self, other: T) -> bool {
        self.0.is(&other)
    }

    #[pyo3(signature = (channels_last, /))]
    fn _is_contiguous(&self, channels_last: bool) -> bool {
        if channels_last { self.0.is_channels_last() } else { self.0.is_contiguous() }
    }

    #[pyo3(signature = (hook, /))]
    fn _add_hook(&self, py: Python, hook: Py<PyAny>) -> PyResult<HookHandle> {
        let call = move |grad: &Tensor| {
            call_python::<Option<T>>(&hook, (T(grad.clone()),))
                .map(|replacement| replacement.map(|tensor| tensor.0))
                .map_err(Error::external)
        };
        run(py, || self.0.add_hook(call)).map(HookHandle)
    }
}

/// Removes a hook.
#[pyclass(frozen, module = "faltung._native")]
struct HookHandle(faltung::HookHandle);

#[pymethods]
impl HookHandle {
    /// Stops the hook from being called.
    fn remove(&self) {
        self.0.remove();
    }
}

#[pyfunction]
#[pyo3(signature = (cls, /))]
fn set_tensor_class(cls: Bound<PyType>) -> PyResult<()> {
    if !cls.is_subclass_of::<TensorBase>()? {
        return Err(wrong_type("a subclass of TensorBase", &cls));
    }
    SUBCLASS.get_or_init(cls.py(), || cls.unbind());
    Ok(())
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<TensorBase>()?;
    module.add_class::<HookHandle>()?;
    module.add_function(wrap_pyfunction!(set_tensor_class, module)?)
}
