//! Copies between layouts, and sums of rows.

use super::Gemm;
use crate::cpu::simd::{Float, Ptr, Vector, compiled_for, unroll};

/// One axis of a copy: its length, and its step in the source and in the destination.
#[derive(Clone, Copy, Debug)]
pub struct Dim {
    pub len: usize,
    pub from: usize,
    pub to: usize,
}

impl Dim {
    pub const ONE: Self = Self::new(1, 0, 0);

    pub const fn new(len: usize, from: usize, to: usize) -> Self {
        Self { len, from, to }
    }

    /// The same axis for the copy back.
    pub fn reversed(self) -> Self {
        Self::new(self.len, self.to, self.from)
    }
}

impl<T: Float> Gemm<T> {
    /// Copies a block of three axes, with vectors if both sides have an axis of step 1. Apart from
    /// those, earlier axes are the outer loops.
    ///
    /// # Safety
    /// The elements must be valid on both sides, and must not overlap.
    pub unsafe fn rearrange(&self, from: Ptr<T>, to: Ptr<T>, mut dims: [Dim; 3]) {
        if dims.iter().any(|dim| dim.len == 0) {
            return;
        }
        for (outer, inner) in [(1, 2), (0, 2), (0, 1)] {
            let Dim { len, from, to } = dims[inner];
            if (dims[outer].from, dims[outer].to) == (len * from, len * to) {
                dims[inner].len *= std::mem::replace(&mut dims[outer], Dim::ONE).len;
            }
        }
        let read = dims.iter().rposition(|dim| dim.len > 1 && dim.from == 1);
        let written = dims.iter().rposition(|dim| dim.len > 1 && dim.to == 1);
        // SAFETY: each case copies the caller's block, in another order.
        unsafe {
            match (read, written) {
                (Some(read), Some(written)) if read == written => {
                    dims[read..].rotate_left(1);
                    (self.copy)(from, to, &dims);
                }
                (Some(read), Some(written)) => {
                    let dims = [dims[3 - read - written], dims[read], dims[written]];
                    (self.transpose)(from, to, &dims);
                }
                _ => {
                    let [outer, rows, columns] = dims;
                    for i in 0..outer.len {
                        copy_elements(from + i * outer.from, to + i * outer.to, rows, columns);
                    }
                }
            }
        }
    }
}

#[inline(always)]
unsafe fn copy_elements<T: Float>(from: Ptr<T>, to: Ptr<T>, mut rows: Dim, mut columns: Dim) {
    if rows.len > columns.len {
        std::mem::swap(&mut rows, &mut columns);
    }
    for i in 0..rows.len {
        let (from, to) = (from + i * rows.from, to + i * rows.to);
        for j in 0..columns.len {
            // SAFETY: an element of the caller's block.
            unsafe { (to + j * columns.to).write((from + j * columns.from).read()) };
        }
    }
}

/// The last axis has step 1 on both sides.
pub unsafe fn copy<V: Vector>(from: Ptr<V::Elem>, to: Ptr<V::Elem>, dims: &[Dim; 3]) {
    // SAFETY: every vector lies within a row of the caller's block.
    unsafe {
        compiled_for!(V, {
            let [outer, rows, Dim { len, .. }] = *dims;
            for i in 0..outer.len {
                let (mut from, mut to) = (from + i * outer.from, to + i * outer.to);
                for _ in 0..rows.len {
                    if len < V::LANES {
                        V::load_first(from, len).store_first(to, len);
                    } else if len <= 2 * V::LANES {
                        V::load(from).store(to);
                        V::load(from + (len - V::LANES)).store(to + (len - V::LANES));
                    } else {
                        let mut done = 0;
                        while done < len {
                            // The last vector steps back to end with the row.
                            let at = done.min(len - V::LANES);
                            V::load(from + at).store(to + at);
                            done += V::LANES;
                        }
                    }
                    (from, to) = (from + rows.from, to + rows.to);
                }
            }
        })
    }
}

/// `to[j] += Σ from[r * step + j]` for `j < len`, summed in order. Every element named here must
/// be valid.
pub struct RowSum<T> {
    pub from: Ptr<T>,
    pub rows: usize,
    pub step: usize,
    pub len: usize,
    pub to: Ptr<T>,
}

pub unsafe fn add_rows<V: Vector>(sum: &RowSum<V::Elem>) {
    let RowSum { from, rows, step, len, to } = *sum;
    // SAFETY: loads and stores stop at `len`.
    unsafe {
        compiled_for!(V, {
            let mut j = 0;
            while j + 2 * V::LANES <= len {
                let (mut low, mut high) = (V::zero(), V::zero());
                for r in 0..rows {
                    low = low.add(V::load(from + r * step + j));
                    high = high.add(V::load(from + r * step + j + V::LANES));
                }
                low.add(V::load(to + j)).store(to + j);
                high.add(V::load(to + j + V::LANES)).store(to + j + V::LANES);
                j += 2 * V::LANES;
            }
            for j in (j..len).step_by(V::LANES) {
                let mut total = V::zero();
                for r in 0..rows {
                    total = total.add(V::load_up_to(from + r * step + j, len - j));
                }
                total.add(V::load_up_to(to + j, len - j)).store_up_to(to + j, len - j);
            }
        })
    }
}

pub unsafe fn is_finite<V: Vector>(from: Ptr<V::Elem>, dims: &[Dim; 3]) -> bool {
    let [outer, mut rows, Dim { mut len, .. }] = *dims;
    if rows.from == len {
        len *= std::mem::replace(&mut rows.len, 1);
    }
    // SAFETY: loads stop at the end of each row of the caller's block.
    unsafe {
        compiled_for!(V, {
            let mut probes = [V::zero(); 4];
            for i in 0..outer.len {
                for j in 0..rows.len {
                    let (row, mut k) = (from + i * outer.from + j * rows.from, 0);
                    while k + 4 * V::LANES <= len {
                        unroll!(p < 4, {
                            probes[p] = probes[p].probe(V::load(row + k + p * V::LANES));
                        });
                        k += 4 * V::LANES;
                    }
                    for k in (k..len).step_by(V::LANES) {
                        probes[0] = probes[0].probe(V::load_up_to(row + k, len - k));
                    }
                }
            }
            !probes[0].add(probes[1]).add(probes[2].add(probes[3])).has_nan()
        })
    }
}
