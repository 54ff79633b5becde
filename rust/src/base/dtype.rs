use std::fmt;

use serde::{Deserialize, Serialize};

use super::Bf16;

/// The type of a tensor's elements. Mixing two gives the greater.
#[derive(
    Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
)]
#[non_exhaustive]
pub enum DType {
    /// One byte. Memory that is shared with NumPy can hold any value, and all but 0 are true.
    #[serde(rename = "bool")]
    Bool,
    /// 8-bit unsigned integer.
    #[serde(rename = "uint8")]
    U8,
    /// 64-bit signed integer.
    #[serde(rename = "int64")]
    I64,
    /// 16-bit floating point with the range of `F32`, in which it is computed.
    #[serde(rename = "bfloat16")]
    BF16,
    /// 32-bit floating point, the default.
    #[default]
    #[serde(rename = "float32")]
    F32,
    /// 64-bit floating point.
    #[serde(rename = "float64")]
    F64,
}

impl DType {
    /// Bytes per element.
    pub const fn size(self) -> usize {
        match self {
            Self::Bool | Self::U8 => 1,
            Self::BF16 => 2,
            Self::F32 => 4,
            Self::I64 | Self::F64 => 8,
        }
    }

    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self, Self::BF16 | Self::F32 | Self::F64)
    }

    /// The dtype in which its values are computed.
    pub(crate) const fn widened(self) -> Self {
        if matches!(self, Self::BF16) { Self::F32 } else { self }
    }

    /// A number as it is compared with elements of this float dtype. Only `BF16` needs to be told,
    /// since kernels convert numbers to the dtype that they compute in.
    pub(crate) fn comparable(self, value: f64) -> f64 {
        if self == Self::BF16 { Bf16::nearest(value as f32).widen().into() } else { value }
    }

    /// The name that NumPy and PyTorch use.
    pub const fn name(self) -> &'static str {
        match self {
            Self::Bool => "bool",
            Self::U8 => "uint8",
            Self::I64 => "int64",
            Self::BF16 => "bfloat16",
            Self::F32 => "float32",
            Self::F64 => "float64",
        }
    }

    /// Orders booleans, integers and floats, whatever their width.
    pub(crate) const fn category(self) -> u8 {
        match self {
            Self::Bool => 0,
            Self::U8 | Self::I64 => 1,
            Self::BF16 | Self::F32 | Self::F64 => 2,
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A number that is no tensor, and so has a category but no width.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Scalar {
    /// A truth value.
    Bool(bool),
    /// An integer.
    Int(i64),
    /// A floating-point number.
    Float(f64),
}

impl Scalar {
    /// The dtype that a tensor made of this number gets.
    pub fn default_dtype(self) -> DType {
        match self {
            Self::Bool(_) => DType::Bool,
            Self::Int(_) => DType::I64,
            Self::Float(_) => DType::F32,
        }
    }

    /// The value as a float.
    pub fn to_f64(self) -> f64 {
        match self {
            Self::Bool(value) => f64::from(value),
            Self::Int(value) => value as f64,
            Self::Float(value) => value,
        }
    }

    /// The value as an integer, rounded towards zero.
    pub fn to_i64(self) -> i64 {
        match self {
            Self::Bool(value) => i64::from(value),
            Self::Int(value) => value,
            Self::Float(value) => value as i64,
        }
    }
}

macro_rules! scalar_from {
    ($($type:ty => $variant:ident),*) => {$(
        impl From<$type> for Scalar {
            fn from(value: $type) -> Self {
                Self::$variant(value.into())
            }
        }
    )*};
}

scalar_from!(bool => Bool, u8 => Int, i32 => Int, i64 => Int, f32 => Float, f64 => Float);

mod sealed {
    pub trait Sealed {}
}

/// A Rust type that a tensor can be made from and read into.
pub trait Element: sealed::Sealed + Copy + Into<Scalar> + Send + Sync + 'static {
    /// The matching dtype.
    const DTYPE: DType;

    /// Reads a value from its bytes in a tensor.
    #[doc(hidden)]
    fn read(bytes: &[u8]) -> Self;

    /// Writes the value as a tensor holds it.
    #[doc(hidden)]
    fn write(self, bytes: &mut [u8]);
}

macro_rules! numeric_elements {
    ($($type:ty => $dtype:ident),*) => {$(
        impl sealed::Sealed for $type {}

        impl Element for $type {
            const DTYPE: DType = DType::$dtype;

            #[inline]
            fn read(bytes: &[u8]) -> Self {
                Self::from_ne_bytes(bytes.try_into().expect("the bytes of one element"))
            }

            #[inline]
            fn write(self, bytes: &mut [u8]) {
                bytes.copy_from_slice(&self.to_ne_bytes());
            }
        }
    )*};
}

numeric_elements!(u8 => U8, i64 => I64, f32 => F32, f64 => F64);

impl sealed::Sealed for bool {}

impl Element for bool {
    const DTYPE: DType = DType::Bool;

    #[inline]
    fn read(bytes: &[u8]) -> Self {
        bytes[0] != 0
    }

    #[inline]
    fn write(self, bytes: &mut [u8]) {
        bytes[0] = self.into();
    }
}
