//! Python values as arguments. Bad ones raise `TypeError` or `ValueError`, never `OverflowError`.

use faltung::{Error, ErrorKind, Padding, Scalar, Tensor};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyFloat, PyInt, PyIterator, PyList, PyString, PyTuple, PyType};
use smallvec::{SmallVec, smallvec};

use crate::tensor::TensorBase;

/// Implements `FromPyObject` with a body that sees the object as `&Bound<PyAny>`.
macro_rules! from_python {
    ($type:ty, |$object:ident| $body:expr) => {
        impl<'a, 'py> pyo3::FromPyObject<'a, 'py> for $type {
            type Error = pyo3::PyErr;

            fn extract(object: pyo3::Borrowed<'a, 'py, pyo3::PyAny>) -> pyo3::PyResult<Self> {
                let $object: &pyo3::Bound<'py, pyo3::PyAny> = &object;
                $body
            }
        }
    };
}

pub(crate) use from_python;

pub fn wrong_type(expected: &str, object: &Bound<PyAny>) -> PyErr {
    let name = object.get_type().name().map_or_else(|_| "?".into(), |name| name.to_string());
    PyTypeError::new_err(format!("expected {expected}, but got {name}"))
}

pub fn bad_value(message: String) -> Error {
    Error::new(ErrorKind::Value, message)
}

fn in_range<'py, T: FromPyObjectOwned<'py, Error = PyErr>>(
    object: &Bound<'py, PyAny>,
) -> PyResult<T> {
    object.extract().map_err(|error: PyErr| {
        if error.is_instance_of::<PyOverflowError>(object.py()) {
            // Python refuses to print an integer of thousands of digits.
            let text = object.str().map_or_else(|_| "the integer".into(), |text| text.to_string());
            return PyValueError::new_err(format!("{text} does not fit in 64 bits"));
        }
        error
    })
}

#[derive(Clone, Copy)]
pub struct Int(pub isize);

from_python!(Int, |object| in_range(object).map(Int));

impl Int {
    pub fn size(self, op: &str, name: &str) -> faltung::Result<usize> {
        let Self(value) = self;
        value
            .try_into()
            .map_err(|_| bad_value(format!("{op}: {name} must not be negative, but is {value}")))
    }
}

#[derive(Clone, Copy)]
pub struct Float(pub f64);

from_python!(Float, |object| in_range(object).map(Float));

/// An integer, or a sequence of them.
pub struct Ints(pub SmallVec<[isize; 4]>);

from_python!(Ints, |object| {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        tuple.iter_borrowed().map(|item| in_range(&item)).collect::<PyResult<_>>().map(Ints)
    } else if is_sequence(object) {
        items(object)?.map(|item| in_range(&item?)).collect::<PyResult<_>>().map(Ints)
    } else {
        Ok(Ints(smallvec![in_range(object)?]))
    }
});

/// Integers of NumPy and tensors without axes have no length.
fn is_sequence(object: &Bound<PyAny>) -> bool {
    !object.is_instance_of::<PyInt>() && (object.is_instance_of::<PyList>() || object.len().is_ok())
}

/// A range or a broadcast tensor can be longer than memory, which a list cannot.
fn items<'py>(sequence: &Bound<'py, PyAny>) -> PyResult<Bound<'py, PyIterator>> {
    const MOST: usize = 1 << 16;
    let len = sequence.len()?;
    if len > MOST && !sequence.is_instance_of::<PyList>() {
        return Err(PyValueError::new_err(format!("expected a few integers, but got {len}")));
    }
    sequence.try_iter()
}

impl Ints {
    pub fn sizes(&self, op: &str, name: &str) -> faltung::Result<faltung::Dims> {
        self.0.iter().map(|&value| Int(value).size(op, name)).collect()
    }

    /// One size for each spatial axis; a single one serves them all.
    pub fn per_axis<const D: usize>(&self, op: &str, name: &str) -> faltung::Result<[usize; D]> {
        let mut sizes = [0; D];
        for (size, value) in sizes.iter_mut().zip(per_axis::<_, D>(&self.0, op, name)?) {
            *size = Int(value).size(op, name)?;
        }
        Ok(sizes)
    }

    pub fn or_none(axes: &Option<Self>) -> &[isize] {
        axes.as_ref().map_or(&[], |axes| &axes.0)
    }
}

fn per_axis<V: Copy, const D: usize>(
    values: &[V],
    op: &str,
    name: &str,
) -> faltung::Result<[V; D]> {
    match values {
        &[value] => Ok([value; D]),
        _ => values.try_into().map_err(|_| {
            bad_value(format!(
                "{op}: {name} has {} values, but takes 1 or one per axis ({D})",
                values.len()
            ))
        }),
    }
}

/// A name, one number, or for each axis a number or a pair.
pub enum PaddingArg {
    Named(String),
    Sides(SmallVec<[Ints; 2]>),
}

from_python!(PaddingArg, |object| {
    if object.is_instance_of::<PyString>() {
        object.extract().map(Self::Named)
    } else if let Ok(tuple) = object.cast::<PyTuple>() {
        tuple.iter_borrowed().map(|item| item.extract()).collect::<PyResult<_>>().map(Self::Sides)
    } else if is_sequence(object) {
        items(object)?.map(|item| item?.extract()).collect::<PyResult<_>>().map(Self::Sides)
    } else {
        Ok(Self::Sides(smallvec![object.extract()?]))
    }
});

impl PaddingArg {
    pub fn resolve<const D: usize>(&self, op: &str) -> faltung::Result<Padding<D>> {
        match self {
            Self::Sides(axes) => {
                let sides = axes.iter().map(|sides| sides.per_axis::<2>(op, "padding"));
                let sides = sides.collect::<faltung::Result<SmallVec<[_; 2]>>>()?;
                per_axis(&sides, op, "padding").map(Padding::Sides)
            }
            Self::Named(name) => match name.as_str() {
                "valid" => Ok(0.into()),
                "same" => Ok(Padding::Same),
                "causal" => Ok(Padding::Causal),
                _ => Err(bad_value(format!(
                    "{op}: unknown padding '{name}'; use numbers, 'valid', 'same' or 'causal'"
                ))),
            },
        }
    }
}

/// A bool, an integer or a float, of Python or NumPy.
#[derive(Clone, Copy)]
pub struct Number(pub Scalar);

from_python!(Number, |object| number(object)?
    .ok_or_else(|| wrong_type("a number", object))
    .map(Number));

fn number(object: &Bound<PyAny>) -> PyResult<Option<Scalar>> {
    static INTEGRAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static REAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let is = |class: &PyOnceLock<Py<PyType>>, name| {
        object.is_instance(class.import(object.py(), "numbers", name)?)
    };
    Ok(if let Ok(float) = object.cast::<PyFloat>() {
        Some(float.value().into())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Some(flag.is_true().into())
    } else if object.is_instance_of::<PyInt>() || is(&INTEGRAL, "Integral")? {
        Some(in_range::<i64>(object)?.into())
    } else if is(&REAL, "Real")? {
        Some(in_range::<f64>(object)?.into())
    } else {
        object.extract::<bool>().ok().map(Scalar::from)
    })
}

impl<'py> IntoPyObject<'py> for Number {
    type Target = PyAny;
    type Output = Bound<'py, PyAny>;
    type Error = PyErr;

    fn into_pyobject(self, py: Python<'py>) -> PyResult<Self::Output> {
        use pyo3::IntoPyObjectExt;
        match self.0 {
            Scalar::Bool(value) => value.into_bound_py_any(py),
            Scalar::Int(value) => value.into_bound_py_any(py),
            other => other.to_f64().into_bound_py_any(py),
        }
    }
}

/// A tensor or a number.
pub enum Operand {
    Tensor(Tensor),
    Scalar(Scalar),
}

from_python!(Operand, |object| match object.cast::<TensorBase>() {
    Ok(tensor) => Ok(Self::Tensor(tensor.get().0.clone())),
    Err(_) =>
        number(object)?.map(Self::Scalar).ok_or_else(|| wrong_type("a tensor or a number", object)),
});

impl Operand {
    pub fn all(objects: &Bound<PyTuple>) -> PyResult<SmallVec<[Self; 4]>> {
        objects.iter_borrowed().map(|object| object.extract()).collect()
    }

    pub fn lend_all(operands: &[Self]) -> SmallVec<[faltung::Operand<'_>; 4]> {
        operands.iter().map(Self::lend).collect()
    }

    pub fn lend(&self) -> faltung::Operand<'_> {
        match self {
            Self::Tensor(tensor) => tensor.into(),
            Self::Scalar(value) => (*value).into(),
        }
    }
}
