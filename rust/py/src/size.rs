//! Sizes that may have formulas, on their way in and out.

use faltung::Scalar;
use faltung::internal::{Arithmetic, Size, Sizes};
use pyo3::IntoPyObjectExt;
use pyo3::exceptions::{PyRuntimeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyInt, PyType};

/// Python's class that passes for a number, and holds a `Formula` in `_formula`.
static TRACED: PyOnceLock<Py<PyType>> = PyOnceLock::new();

/// A number of a recorded forward pass, with how it follows from the shapes of tensors.
#[pyclass(frozen, module = "faltung._native")]
struct Formula(Size);

#[pymethods]
impl Formula {
    #[getter]
    fn value(&self) -> Number {
        Number(self.0.value().into())
    }

    #[pyo3(signature = (reason, /))]
    fn pin(&self, reason: &str) -> Number {
        Number(self.0.pin(reason).into())
    }

    #[pyo3(signature = (reason, /))]
    fn holds(&self, reason: &str) -> bool {
        self.0.holds(reason)
    }
}

/// The size that an object holds, if it is a traced one.
pub fn traced(object: &Bound<PyAny>) -> PyResult<Option<Size>> {
    if object.is_instance_of::<PyInt>()
        || !TRACED.get(object.py()).is_some_and(|class| object.get_type().is(class))
    {
        return Ok(None);
    }
    Ok(Some(object.getattr("_formula")?.cast::<Formula>()?.get().0.current()))
}

/// A bool, an integer or a float, of Python or NumPy, or a traced size.
#[derive(Clone)]
pub struct Number(pub Size);

impl<'py> IntoPyObject<'py> for Number {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        if self.0.has_formula() {
            let class =
                TRACED.get(py).ok_or_else(|| PyRuntimeError::new_err("import faltung first"))?;
            return class.bind(py).call1((Formula(self.0),));
        }
        match self.0.value() {
            Scalar::Bool(value) => value.into_bound_py_any(py),
            Scalar::Int(value) => value.into_bound_py_any(py),
            other => other.to_f64().into_bound_py_any(py),
        }
    }
}

#[pyfunction]
#[pyo3(signature = (name, operands, /))]
fn size_arithmetic(name: &str, operands: Vec<Number>) -> PyResult<Number> {
    let op = Arithmetic::named(name, operands.len());
    let op = op.ok_or_else(|| PyValueError::new_err(format!("sizes have no such '{name}'")))?;
    Ok(Number(Size::apply(op, &operands.into_iter().map(|operand| operand.0).collect::<Sizes>())))
}

#[pyfunction]
#[pyo3(signature = (cls, /))]
fn set_size_class(cls: Bound<PyType>) {
    TRACED.get_or_init(cls.py(), || cls.clone().unbind());
}

pub fn register(module: &Bound<PyModule>) -> PyResult<()> {
    module.add_class::<Formula>()?;
    module.add_function(wrap_pyfunction!(size_arithmetic, module)?)?;
    module.add_function(wrap_pyfunction!(set_size_class, module)?)
}
