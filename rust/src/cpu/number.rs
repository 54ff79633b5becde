//! The element types of the generic kernels.
#![allow(unsafe_code)]

use std::cmp::Ordering;
use std::ops::{Add, Div, Mul, Neg, Sub};

use half::f16;

use super::host::Plain;
use super::math;
use crate::base::{Bf16, DType};

/// An element of any dtype. Integer arithmetic wraps.
pub trait Number: Plain + PartialOrd {
    const DTYPE: DType;
    const ZERO: Self;
    const ONE: Self;
    const LOWEST: Self;
    const HIGHEST: Self;

    fn plus(self, other: Self) -> Self;
    fn times(self, other: Self) -> Self;
    fn from_i64(value: i64) -> Self;
    fn from_f64(value: f64) -> Self;
    fn cast<T: Number>(self) -> T;

    #[inline(always)]
    fn is_nan(self) -> bool {
        self.partial_cmp(&self).is_none()
    }
}

/// `f32` or `f64`.
pub trait Real:
    Number
    + Add<Output = Self>
    + Sub<Output = Self>
    + Mul<Output = Self>
    + Div<Output = Self>
    + Neg<Output = Self>
{
    fn mul_add(self, factor: Self, term: Self) -> Self;
    fn sqrt(self) -> Self;
    fn exp(self) -> Self;
    fn log(self) -> Self;
    fn floor(self) -> Self;
    fn round_ties_even(self) -> Self;
    /// For a whole number between -2²² and 2²². Unlike a cast, it becomes vector code.
    fn small_integer(self) -> i32;
}

macro_rules! floats {
    ($($type:ident: $dtype:ident, $exp:path, $log:path;)*) => {$(
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0.0;
            const ONE: Self = 1.0;
            const LOWEST: Self = Self::NEG_INFINITY;
            const HIGHEST: Self = Self::INFINITY;

            #[inline(always)]
            fn plus(self, other: Self) -> Self { self + other }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self * other }
            #[inline(always)]
            fn from_i64(value: i64) -> Self { value as Self }
            #[inline(always)]
            fn from_f64(value: f64) -> Self { value as Self }
            #[inline(always)]
            fn cast<T: Number>(self) -> T { T::from_f64(self.into()) }
            #[inline(always)]
            fn is_nan(self) -> bool { $type::is_nan(self) }
        }

        impl Real for $type {
            #[inline(always)]
            fn mul_add(self, factor: Self, term: Self) -> Self { $type::mul_add(self, factor, term) }
            #[inline(always)]
            fn sqrt(self) -> Self { $type::sqrt(self) }
            #[inline(always)]
            fn exp(self) -> Self { $exp(self) }
            #[inline(always)]
            fn log(self) -> Self { $log(self) }
            #[inline(always)]
            fn floor(self) -> Self { $type::floor(self) }
            #[inline(always)]
            fn round_ties_even(self) -> Self { $type::round_ties_even(self) }
            #[inline(always)]
            fn small_integer(self) -> i32 {
                // Adding this leaves the number in the low bits.
                const SHIFT: $type = 1.5 / $type::EPSILON;
                (self + SHIFT).to_bits().wrapping_sub(SHIFT.to_bits()) as i32
            }
        }
    )*};
}

floats! {
    f32: F32, math::exp, math::log;
    f64: F64, f64::exp, f64::ln;
}

macro_rules! integers {
    ($($type:ident: $dtype:ident;)*) => {$(
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = 0;
            const ONE: Self = 1;
            const LOWEST: Self = Self::MIN;
            const HIGHEST: Self = Self::MAX;

            #[inline(always)]
            fn plus(self, other: Self) -> Self { self.wrapping_add(other) }
            #[inline(always)]
            fn times(self, other: Self) -> Self { self.wrapping_mul(other) }
            #[inline(always)]
            fn from_i64(value: i64) -> Self { value as Self }
            #[inline(always)]
            fn from_f64(value: f64) -> Self { value as i64 as Self }
            #[inline(always)]
            fn cast<T: Number>(self) -> T { T::from_i64(self.into()) }
        }
    )*};
}

integers! {
    u8: U8;
    i8: I8;
    i16: I16;
    i32: I32;
    i64: I64;
}

macro_rules! halves {
    ($($type:ident: $dtype:ident, $nearest:path, $widen:path;)*) => {$(
        // SAFETY: 16 bits.
        unsafe impl Plain for $type {}

        /// For the kernels that move, convert and compare elements. The others get float32.
        impl Number for $type {
            const DTYPE: DType = DType::$dtype;
            const ZERO: Self = $nearest(0.0);
            const ONE: Self = $nearest(1.0);
            const LOWEST: Self = $nearest(f32::NEG_INFINITY);
            const HIGHEST: Self = $nearest(f32::INFINITY);

            fn plus(self, other: Self) -> Self { $nearest($widen(self) + $widen(other)) }
            fn times(self, other: Self) -> Self { $nearest($widen(self) * $widen(other)) }
            #[inline(always)]
            fn from_i64(value: i64) -> Self { $nearest(value as f32) }
            #[inline(always)]
            fn from_f64(value: f64) -> Self { $nearest(value as f32) }
            #[inline(always)]
            fn cast<T: Number>(self) -> T { $widen(self).cast() }
        }
    )*};
}

halves! {
    f16: F16, f16::from_f32_const, f16::to_f32_const;
    Bf16: BF16, Bf16::nearest, Bf16::widen;
}

/// A bool as a tensor holds it: any byte but 0 is true.
#[derive(Clone, Copy)]
#[repr(transparent)]
pub struct BoolByte(u8);

// SAFETY: a byte.
unsafe impl Plain for BoolByte {}

impl BoolByte {
    #[inline(always)]
    fn get(self) -> bool {
        self.0 != 0
    }
}

impl PartialEq for BoolByte {
    fn eq(&self, other: &Self) -> bool {
        self.get() == other.get()
    }
}

impl PartialOrd for BoolByte {
    fn partial_cmp(&self, other: &Self) -> Option<Ordering> {
        Some(self.get().cmp(&other.get()))
    }
}

impl Number for BoolByte {
    const DTYPE: DType = DType::Bool;
    const ZERO: Self = Self(0);
    const ONE: Self = Self(1);
    const LOWEST: Self = Self::ZERO;
    const HIGHEST: Self = Self::ONE;

    fn plus(self, other: Self) -> Self {
        Self((self.get() | other.get()).into())
    }

    fn times(self, other: Self) -> Self {
        Self((self.get() & other.get()).into())
    }

    #[inline(always)]
    fn from_i64(value: i64) -> Self {
        Self((value != 0).into())
    }

    #[inline(always)]
    fn from_f64(value: f64) -> Self {
        Self((value != 0.0).into())
    }

    #[inline(always)]
    fn cast<T: Number>(self) -> T {
        if self.get() { T::ONE } else { T::ZERO }
    }
}

/// Evaluates `$body` with `$T` naming the `Number` of `$dtype`.
macro_rules! with_number {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!(
            $dtype, $T => $body;
            Bool: $crate::cpu::number::BoolByte, U8: u8, I8: i8, I16: i16, I32: i32, I64: i64,
            F16: half::f16, BF16: $crate::base::Bf16, F32: f32, F64: f64
        )
    };
    ($dtype:expr, $T:ident => $body:expr; $($variant:ident: $type:ty),*) => {
        match $dtype {
            $($crate::base::DType::$variant => {
                type $T = $type;
                $body
            })*
        }
    };
}

/// Evaluates `$body` with `$T` naming a `Number` of the size of `$dtype`, for kernels that only
/// move elements.
macro_rules! with_size {
    ($dtype:expr, $T:ident => $body:expr) => {
        $crate::cpu::number::with_number!(
            $dtype, $T => $body;
            Bool: u8, U8: u8, I8: u8, I16: i16, F16: i16, BF16: i16, I32: f32, F32: f32, I64: i64,
            F64: i64
        )
    };
}

pub(super) use {with_number, with_size};
