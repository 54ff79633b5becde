use std::fmt;
use std::ops::RangeInclusive;

use half::f16;
use serde::{Deserialize, Serialize};

use super::Bf16;

macro_rules! dtypes {
    ($($(#[$attribute:meta])+ $variant:ident = $name:literal, $size:literal, $category:ident;)*) => {
        /// The type of a tensor's elements. The wider of two is the greater.
        #[derive(
            Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash, Serialize, Deserialize,
        )]
        #[non_exhaustive]
        pub enum DType {
            $($(#[$attribute])+ #[serde(rename = $name)] $variant,)*
        }

        impl DType {
            /// All of them, in order.
            #[doc(hidden)]
            pub const ALL: &[Self] = &[$(Self::$variant),*];

            /// The name that NumPy and PyTorch use.
            pub const fn name(self) -> &'static str {
                match self { $(Self::$variant => $name,)* }
            }

            /// Bytes per element.
            pub const fn size(self) -> usize {
                match self { $(Self::$variant => $size,)* }
            }

            pub(crate) const fn category(self) -> Category {
                match self { $(Self::$variant => Category::$category,)* }
            }
        }
    };
}

dtypes! {
    /// One byte. Memory that is shared with NumPy can hold any value, and all but 0 are true.
    Bool = "bool", 1, Bool;
    /// 8-bit unsigned integer.
    U8 = "uint8", 1, Integer;
    /// 8-bit signed integer.
    I8 = "int8", 1, Integer;
    /// 16-bit signed integer.
    I16 = "int16", 2, Integer;
    /// 32-bit signed integer.
    I32 = "int32", 4, Integer;
    /// 64-bit signed integer.
    I64 = "int64", 8, Integer;
    /// IEEE's 16-bit floating point, which is computed in `F32`.
    F16 = "float16", 2, Float;
    /// 16-bit floating point with the range of `F32`, in which it is computed.
    BF16 = "bfloat16", 2, Float;
    /// 32-bit floating point, the default.
    #[default]
    F32 = "float32", 4, Float;
    /// 64-bit floating point.
    F64 = "float64", 8, Float;
}

/// Orders booleans, integers and floats, whatever their width.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Category {
    Bool,
    Integer,
    Float,
}

impl DType {
    /// Whether this is a floating-point type.
    pub const fn is_float(self) -> bool {
        matches!(self.category(), Category::Float)
    }

    /// Whether it is a float that is only stored, and computed in `F32`.
    pub(crate) const fn is_half(self) -> bool {
        matches!(self, Self::F16 | Self::BF16)
    }

    /// The dtype in which its values are computed.
    pub(crate) const fn widened(self) -> Self {
        if self.is_half() { Self::F32 } else { self }
    }

    /// The dtype of a mixture, as in PyTorch: the greater, unless neither holds the other's values.
    pub(crate) fn promoted(self, other: Self) -> Self {
        match (self.min(other), self.max(other)) {
            (Self::U8, Self::I8) => Self::I16,
            (Self::F16, Self::BF16) => Self::F32,
            (_, greater) => greater,
        }
    }

    /// The values of an integer or boolean dtype.
    pub(crate) const fn range(self) -> RangeInclusive<i64> {
        let most = i64::MAX >> (64 - 8 * self.size());
        match self {
            Self::Bool => 0..=1,
            Self::U8 => 0..=255,
            _ => -most - 1..=most,
        }
    }

    /// A number as it is compared with elements of this float dtype. Only those of 16 bits need to
    /// be told, since kernels convert numbers to the dtype that they compute in.
    pub(crate) fn comparable(self, value: f64) -> f64 {
        match self {
            Self::F16 => f16::from_f32(value as f32).into(),
            Self::BF16 => Bf16::nearest(value as f32).widen().into(),
            _ => value,
        }
    }

    /// The greatest value of a float dtype of 16 bits that is not above `value`.
    pub(crate) fn floor(self, value: f32) -> f32 {
        let nearest = self.comparable(value.into()) as f32;
        let below = |bits: u16| if nearest.is_sign_negative() { bits + 1 } else { bits - 1 };
        match self {
            _ if nearest <= value => nearest,
            Self::F16 => f16::from_bits(below(f16::from_f32(value).to_bits())).into(),
            _ => f32::from_bits(u32::from(below((nearest.to_bits() >> 16) as u16)) << 16),
        }
    }
}

impl fmt::Display for DType {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

/// A plain number. Unlike an element of a tensor, it has a category but no width.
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

scalar_from!(bool => Bool, u8 => Int, i8 => Int, i16 => Int, i32 => Int, i64 => Int, f32 => Float, f64 => Float);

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

numeric_elements!(u8 => U8, i8 => I8, i16 => I16, i32 => I32, i64 => I64, f32 => F32, f64 => F64);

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
