//! Python values as arguments. Bad ones raise `TypeError` or `ValueError`, never `OverflowError`.

use faltung::internal::{Arg, CollectFew, Size, Sizes};
use faltung::{Error, ErrorKind, Padding, Scalar, Tensor};
use pyo3::exceptions::{PyOverflowError, PyTypeError, PyValueError};
use pyo3::prelude::*;
use pyo3::sync::PyOnceLock;
use pyo3::types::{PyBool, PyFloat, PyInt, PyIterator, PyList, PyString, PyTuple, PyType};
use smallvec::{SmallVec, smallvec};

use crate::size::{Number, traced};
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

from_python!(Ints, |object| one_or_several(object, in_range).map(Ints));

/// An integer that keeps its formula, where an `Int` would pin it.
pub struct Extent(pub Size);

from_python!(Extent, |object| extent(object).map(Extent));

/// An `Extent`, or a sequence of them.
#[derive(Clone)]
pub struct Extents(pub Sizes);

from_python!(Extents, |object| one_or_several(object, extent).map(Extents));

fn extent(object: &Bound<PyAny>) -> PyResult<Size> {
    match traced(object)? {
        Some(size) if matches!(size.value(), Scalar::Int(_)) => Ok(size),
        _ => in_range::<i64>(object).map(Size::from),
    }
}

impl Extents {
    /// One for each of `rank` spatial axes; a single one serves them all.
    pub fn per_axis(&self, rank: usize, op: &str, name: &str) -> faltung::Result<Sizes> {
        Ok(per_axis(&self.0, rank, op, name)?.cloned().collect_few())
    }
}

#[inline]
fn one_or_several<'py, V>(
    object: &Bound<'py, PyAny>,
    one: impl Fn(&Bound<'py, PyAny>) -> PyResult<V>,
) -> PyResult<SmallVec<[V; 4]>> {
    if let Ok(tuple) = object.cast::<PyTuple>() {
        tuple.iter_borrowed().map(|item| one(&item)).try_collect_few()
    } else if is_sequence(object) {
        items(object)?.map(|item| one(&item?)).collect()
    } else {
        Ok(smallvec![one(object)?])
    }
}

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
        for (size, &value) in sizes.iter_mut().zip(per_axis(&self.0, D, op, name)?) {
            *size = Int(value).size(op, name)?;
        }
        Ok(sizes)
    }

    pub fn or_none(axes: &Option<Self>) -> &[isize] {
        axes.as_ref().map_or(&[], |axes| &axes.0)
    }
}

fn per_axis<'a, V>(
    values: &'a [V],
    rank: usize,
    op: &str,
    name: &str,
) -> faltung::Result<impl Iterator<Item = &'a V> + use<'a, V>> {
    let count = values.len();
    if count != 1 && count != rank {
        return Err(bad_value(format!(
            "{op}: {name} has {count} values, but takes 1 or one per axis ({rank})"
        )));
    }
    Ok((0..rank).map(move |axis| &values[axis.min(count - 1)]))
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
                let mut all = [[0; 2]; D];
                all.iter_mut()
                    .zip(per_axis(&sides, D, op, "padding")?)
                    .for_each(|(to, from)| *to = *from);
                Ok(Padding::Sides(all))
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

from_python!(Number, |object| number(object)?
    .ok_or_else(|| wrong_type("a number", object))
    .map(Number));

fn number(object: &Bound<PyAny>) -> PyResult<Option<Size>> {
    static INTEGRAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    static REAL: PyOnceLock<Py<PyType>> = PyOnceLock::new();
    let is = |class: &PyOnceLock<Py<PyType>>, name| {
        object.is_instance(class.import(object.py(), "numbers", name)?)
    };
    let value: Option<Scalar> = if let Ok(float) = object.cast::<PyFloat>() {
        Some(float.value().into())
    } else if let Ok(flag) = object.cast::<PyBool>() {
        Some(flag.is_true().into())
    } else if let Some(size) = traced(object)? {
        return Ok(Some(size));
    } else if object.is_instance_of::<PyInt>() || is(&INTEGRAL, "Integral")? {
        Some(in_range::<i64>(object)?.into())
    } else if is(&REAL, "Real")? {
        Some(in_range::<f64>(object)?.into())
    } else {
        object.extract::<bool>().ok().map(Scalar::from)
    };
    Ok(value.map(Size::from))
}

/// A tensor or a number.
pub struct TensorOrNumber(pub Arg<Tensor>);

from_python!(TensorOrNumber, |object| match object.cast::<TensorBase>() {
    Ok(tensor) => Ok(Self(Arg::Tensor(tensor.get().0.clone()))),
    Err(_) => number(object)?
        .map(|number| Self(Arg::Number(number)))
        .ok_or_else(|| wrong_type("a tensor or a number", object)),
});

impl TensorOrNumber {
    pub fn all(objects: &Bound<PyTuple>) -> PyResult<SmallVec<[Self; 4]>> {
        objects.iter_borrowed().map(|object| object.extract()).try_collect_few()
    }

    pub fn lend(&self) -> Arg<&Tensor> {
        self.0.map(|tensor| tensor)
    }
}
