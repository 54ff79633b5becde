//! The operands of a step.

use std::ops::Range;

use crate::backend::View;
use crate::cpu::simd::{Float, Ptr};

/// Half of the smallest first-level cache.
const PREFETCHED_BYTES: usize = 16 << 10;

/// Rows whose elements are neighbours. It knows no bounds, so using it is unsafe.
#[derive(Clone, Copy)]
pub struct Matrix<T> {
    pub first: Ptr<T>,
    pub row_step: usize,
}

impl<T: Float> Matrix<T> {
    /// The rows of a contiguous view, whose columns are its last axis.
    pub fn of(view: &View) -> Self {
        Self { first: Ptr::of(view), row_step: view.shape()[view.shape().len() - 1] }
    }

    /// Matrices of these widths, one after the other in `memory`.
    pub fn carve<const N: usize>(memory: &mut [T], rows: usize, widths: [usize; N]) -> [Self; N] {
        assert!(memory.len() >= Self::room(rows, &widths));
        let mut next = Ptr::to_mut(memory);
        widths.map(|row_step| {
            let first = next;
            next = next + Self::room(rows, &[row_step]);
            Self { first, row_step }
        })
    }

    /// The elements that `carve` needs.
    pub fn room(rows: usize, widths: &[usize]) -> usize {
        widths.iter().map(|width| (rows * width).next_multiple_of(T::LINE)).sum()
    }

    /// Asks for these rows, if they are so short that the processor would not foresee their use.
    #[inline]
    pub fn prefetch(self, rows: &Range<usize>) {
        let (first, len) = (self.at(rows.start, 0).first, rows.len() * self.row_step);
        if len * size_of::<T>() <= PREFETCHED_BYTES {
            (0..len.div_ceil(T::LINE)).for_each(|line| (first + line * T::LINE).prefetch());
        }
    }

    /// The part that begins at this element.
    #[inline(always)]
    pub fn at(self, row: usize, column: usize) -> Self {
        Self { first: self.first + (row * self.row_step + column), ..self }
    }
}
