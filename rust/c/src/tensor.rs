//! The caller's memory, and the checks that it must pass.

use std::ffi::c_void;

use faltung::{DType, Element, Samples, SamplesMut};

use crate::status::{Failure, Result, Status, invalid, present};

/// The most dimensions that an input or an output may have.
pub const FALTUNG_MAX_RANK: usize = 8;

/// The type of a tensor's elements.
#[repr(C)]
#[derive(Clone, Copy)]
#[allow(clippy::enum_variant_names, reason = "C has one namespace")]
pub enum Dtype {
    /// `float`
    FaltungFloat32 = 0,
    /// `double`
    FaltungFloat64 = 1,
    /// `int64_t`
    FaltungInt64 = 2,
    /// `int32_t`
    FaltungInt32 = 3,
    /// `int16_t`
    FaltungInt16 = 4,
    /// `int8_t`
    FaltungInt8 = 5,
    /// `uint8_t`
    FaltungUint8 = 6,
    /// One byte, where all but 0 are true.
    FaltungBool = 7,
}

const DTYPES: [(Dtype, DType); 8] = [
    (Dtype::FaltungFloat32, DType::F32),
    (Dtype::FaltungFloat64, DType::F64),
    (Dtype::FaltungInt64, DType::I64),
    (Dtype::FaltungInt32, DType::I32),
    (Dtype::FaltungInt16, DType::I16),
    (Dtype::FaltungInt8, DType::I8),
    (Dtype::FaltungUint8, DType::U8),
    (Dtype::FaltungBool, DType::Bool),
];

/// Elements in row-major order, in memory that the caller owns.
///
/// For an input the caller sets all fields. For an output the caller sets `data`, `capacity` and
/// `dtype`, and the call sets `rank` and `shape`. An output must not overlap another tensor.
#[repr(C)]
#[derive(Clone, Copy)]
pub struct Tensor {
    /// It may be null only if `capacity` is 0. An input is never written.
    pub data: *mut c_void,
    /// How many elements there is room for at `data`.
    pub capacity: usize,
    /// A `faltung_dtype`.
    pub dtype: u32,
    /// How many sizes `shape` has.
    pub rank: usize,
    /// The size along each dimension.
    pub shape: [usize; FALTUNG_MAX_RANK],
}

/// Evaluates `$body` with `$T` naming the type that holds an element of `$dtype`.
macro_rules! with_element {
    ($dtype:expr, $T:ident => $body:expr) => {
        with_element!($dtype, $T => $body; F32: f32, F64: f64, I64: i64, I32: i32, I16: i16, I8: i8)
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident: $type:ty),*) => {
        match $dtype {
            $(DType::$variant => { type $T = $type; $body })*
            _ => { type $T = u8; $body }
        }
    };
}

impl Tensor {
    /// One that has no memory, and whose capacity is the number of its elements.
    pub(crate) fn describing(dtype: DType, shape: &[usize]) -> Result<Self> {
        let code = DTYPES
            .iter()
            .find(|(_, own)| *own == dtype)
            .filter(|_| shape.len() <= FALTUNG_MAX_RANK);
        let Some(&(code, _)) = code else {
            let rank = shape.len();
            let why = format!(
                "C cannot take a {dtype} of {rank} dimensions; convert it inside the model"
            );
            return Err(Failure(Status::FaltungUnsupported, why));
        };
        let (data, capacity) = (std::ptr::null_mut(), count(shape));
        let mut tensor =
            Self { data, capacity, dtype: code as u32, rank: 0, shape: [0; FALTUNG_MAX_RANK] };
        tensor.set_shape(shape);
        Ok(tensor)
    }

    pub(crate) fn shape(&self) -> &[usize] {
        &self.shape[..self.rank]
    }

    pub(crate) fn set_shape(&mut self, shape: &[usize]) {
        self.rank = shape.len();
        self.shape[..shape.len()].copy_from_slice(shape);
    }

    /// Only once it has been checked.
    fn element(&self) -> DType {
        DTYPES[self.dtype as usize].1
    }

    /// Checks its memory and its dtype.
    pub(crate) fn check(&self, kind: &str, index: usize, expected: &Self) -> Result<()> {
        let (dtype, size) = (expected.element(), expected.element().size());
        let why = if self.dtype != expected.dtype {
            format!(
                "must be {dtype}, which is dtype {}, but has dtype {}",
                expected.dtype, self.dtype
            )
        } else if self.data.is_null() && self.capacity > 0 {
            "has a null pointer as its data".into()
        } else if !self.data.addr().is_multiple_of(size)
            || self.capacity > isize::MAX as usize / size
        {
            "has data that is not aligned, or a capacity that no memory has".into()
        } else {
            return Ok(());
        };
        Err(invalid(format!("{kind} {index} {why}")))
    }

    /// Also checks that it has the expected rank, and holds its shape.
    pub(crate) fn check_input(&self, index: usize, expected: &Self) -> Result<()> {
        self.check("input", index, expected)?;
        if self.rank != expected.rank {
            let (rank, got) = (expected.rank, self.rank);
            return Err(invalid(format!(
                "input {index} must have {rank} dimensions, but has {got}"
            )));
        }
        self.check_capacity("input", index)
    }

    pub(crate) fn check_capacity(&self, kind: &str, index: usize) -> Result<()> {
        let (shape, capacity) = (self.shape(), self.capacity);
        match count(shape) <= capacity {
            true => Ok(()),
            false => Err(invalid(format!(
                "{kind} {index} has shape {shape:?}, but room for {capacity} elements"
            ))),
        }
    }

    /// For an input that has passed its checks.
    pub(crate) unsafe fn samples<'a>(&self) -> Samples<'a> {
        // SAFETY: the caller vouches for the capacity, which holds the shape.
        unsafe { Samples::from_raw_parts(self.data.cast(), count(self.shape()), self.element()) }
    }

    /// For an output that has passed its checks.
    pub(crate) unsafe fn room<'a>(&self) -> SamplesMut<'a> {
        // SAFETY: the caller vouches for the capacity.
        unsafe { SamplesMut::from_raw_parts(self.data.cast(), self.capacity, self.element()) }
    }

    /// A copy of an input that has passed its checks.
    pub(crate) unsafe fn read(&self) -> Result<faltung::Tensor> {
        let copy = with_element!(self.element(), T => {
            // SAFETY: the caller vouches for the capacity, which holds the shape.
            let values = unsafe { slice::<T>(self.data.cast(), count(self.shape()), "data")? };
            faltung::Tensor::from_slice(values, self.shape())?
        });
        Ok(copy.to_dtype(self.element())?)
    }

    /// Fills an output that has passed its checks, with the result's shape.
    pub(crate) unsafe fn write(&self, result: &faltung::Tensor) -> Result<()> {
        unsafe fn copy<T: Element>(result: &faltung::Tensor, to: *mut T) -> Result<()> {
            let values = result.to_vec::<T>()?;
            // SAFETY: the caller vouches for the room.
            unsafe { to.copy_from_nonoverlapping(values.as_ptr(), values.len()) };
            Ok(())
        }
        // SAFETY: the capacity holds the shape.
        with_element!(self.element(), T => unsafe { copy::<T>(result, self.data.cast()) })
    }
}

fn count(shape: &[usize]) -> usize {
    shape.iter().fold(1, |count, &size| count.saturating_mul(size))
}

/// A null pointer will do for no items.
pub unsafe fn slice<'a, T>(first: *const T, len: usize, name: &str) -> Result<&'a [T]> {
    if len == 0 {
        return Ok(&[]);
    }
    present((!first.is_null()).then_some(()), name)?;
    if len > isize::MAX as usize / size_of::<T>() {
        return Err(invalid(format!("{name} cannot have {len} items")));
    }
    // SAFETY: the caller vouches for the items.
    Ok(unsafe { std::slice::from_raw_parts(first, len) })
}

/// The caller's inputs, once each fits its description.
pub unsafe fn inputs<'a>(
    first: *const Tensor,
    len: usize,
    expected: &[Tensor],
) -> Result<&'a [Tensor]> {
    check_count("inputs", len, expected)?;
    // SAFETY: the caller vouches for the tensors.
    let inputs = unsafe { slice(first, len, "inputs")? };
    inputs.iter().zip(expected).enumerate().try_for_each(|(i, (x, own))| x.check_input(i, own))?;
    Ok(inputs)
}

/// Like `inputs`.
pub unsafe fn outputs<'a>(
    first: *mut Tensor,
    len: usize,
    expected: &[Tensor],
) -> Result<&'a mut [Tensor]> {
    check_count("outputs", len, expected)?;
    // SAFETY: the caller vouches for the tensors, and `slice` for the pointer if there are any.
    unsafe {
        let outputs = slice(first, len, "outputs")?;
        outputs
            .iter()
            .zip(expected)
            .enumerate()
            .try_for_each(|(i, (y, own))| y.check("output", i, own))?;
        Ok(if len == 0 { &mut [] } else { std::slice::from_raw_parts_mut(first, len) })
    }
}

pub fn check_count(kind: &str, len: usize, expected: &[Tensor]) -> Result<()> {
    match len == expected.len() {
        true => Ok(()),
        false => Err(invalid(format!("the model has {} {kind}, but got {len}", expected.len()))),
    }
}
