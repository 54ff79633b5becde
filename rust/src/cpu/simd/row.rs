//! Sums along a row, with vectors.

use super::{MAX_LANES, Ptr, Vector};
use crate::cpu::number::Number;

/// The most pairs of terms that a lane adds up in their own precision.
const RUN: usize = 16;

/// The sum of all lanes of `rest`, and of the `term` of each vector in a row.
///
/// # Safety
/// The row must have `len` elements, which are whole vectors.
#[inline(always)]
pub unsafe fn sum_along<V: Vector>(
    row: Ptr<V::Elem>,
    len: usize,
    rest: V,
    term: impl Fn(V) -> V,
) -> f64 {
    // SAFETY: the loads lie within the caller's row, and `rest` proves the instruction set.
    unsafe {
        let mut at = len % (2 * V::LANES);
        let (mut total, mut terms) =
            (0.0, if at > 0 { rest.add(term(V::load(row))) } else { rest });
        loop {
            let stop = len.min(at + 2 * RUN * V::LANES);
            while at < stop {
                terms = terms.add(term(V::load(row + at)).add(term(V::load(row + at + V::LANES))));
                at += 2 * V::LANES;
            }
            total += across(terms, |a, b| a + b).cast::<f64>();
            if at == len {
                return total;
            }
            terms = V::zero();
        }
    }
}

/// Combines the lanes pairwise.
#[inline(always)]
pub fn across<V: Vector>(vector: V, combine: impl Fn(V::Elem, V::Elem) -> V::Elem) -> V::Elem {
    let (mut lanes, mut count): ([_; MAX_LANES], _) = (vector.lanes(), V::LANES);
    while count > 1 {
        count /= 2;
        for lane in 0..count {
            lanes[lane] = combine(lanes[lane], lanes[lane + count]);
        }
    }
    lanes[0]
}
