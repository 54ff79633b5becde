//! Views as typed slices. This is where the CPU kernels trust that an address is the host's.
#![allow(unsafe_code)]

use crate::backend::{View, ViewMut};

/// A type without padding, for which any bits are a value.
///
/// # Safety
/// That must be true, and its size must be a power of two of at most 64 bytes.
pub unsafe trait Plain: Copy + Send + Sync + 'static {}

macro_rules! plain {
    ($($type:ty),*) => {$(
        // SAFETY: a primitive number.
        unsafe impl Plain for $type {}
    )*};
}

plain!(u8, u32, u64, usize, isize, i8, i16, i32, i64, f32, f64);

/// The memory of a view, from its first element to its last. The gaps of a strided view may
/// belong to a kernel's output, and must not be read.
pub fn span<'a, T: Plain>(view: &View<'a>) -> &'a [T] {
    assert_eq!(size_of::<T>(), view.dtype().size());
    // SAFETY: the view is readable for `'a`, and its span lies within one storage.
    unsafe { std::slice::from_raw_parts(view.address().cast(), view.span()) }
}

/// The elements of a dense output, in the order of memory.
pub fn dense_mut<'a, T: Plain>(view: ViewMut<'a>) -> &'a mut [T] {
    assert_eq!((size_of::<T>(), view.numel()), (view.dtype().size(), view.span()));
    // SAFETY: the view is exclusive for `'a`, and has no gaps.
    unsafe { std::slice::from_raw_parts_mut(view.address().cast(), view.numel()) }
}

/// The rows of an output `(N, len)`, each of which is dense.
pub fn rows_mut<'a, T: Plain, const N: usize>(view: ViewMut<'a>) -> [&'a mut [T]; N] {
    let (step, len) = row_steps::<T, N>(&view);
    // SAFETY: the view is exclusive for `'a`, and no two of its elements share an address.
    std::array::from_fn(|row| unsafe {
        std::slice::from_raw_parts_mut(view.address().cast::<T>().add(row * step), len)
    })
}

/// Like `rows_mut`, for an input.
pub fn rows<'a, T: Plain, const N: usize>(view: &View<'a>) -> [&'a [T]; N] {
    let (step, len) = row_steps::<T, N>(view);
    // SAFETY: the view is readable for `'a`.
    std::array::from_fn(|row| unsafe {
        std::slice::from_raw_parts(view.address().cast::<T>().add(row * step), len)
    })
}

/// The step from row to row, and the length of one.
fn row_steps<T, const N: usize>(view: &View) -> (usize, usize) {
    let (&[rows, len], &[step, inner]) = (view.shape(), view.strides()) else {
        panic!("not a matrix")
    };
    assert!(rows == N && size_of::<T>() == view.dtype().size() && (inner == 1 || len == 1));
    (step, len)
}

/// Evaluates `$body` with `$T` naming the float type of `$dtype`.
macro_rules! with_float {
    ($dtype:expr, $T:ident => $body:expr) => {
        match $dtype {
            $crate::base::DType::F32 => {
                type $T = f32;
                $body
            }
            $crate::base::DType::F64 => {
                type $T = f64;
                $body
            }
            other => unreachable!("ops pass floats only, not {other}"),
        }
    };
}

pub(super) use with_float;
