//! Copies whose two sides are contiguous along different axes, one square of vectors at a time.

use super::Dim;
use crate::cpu::simd::{MAX_LANES, Ptr, Square, compiled_for, unroll};

/// The second axis has step 1 in the source, and the third in the destination.
///
/// One side is walked a few rows at a time from end to end, since the processor fetches ahead for
/// only so many. It is the side whose rows continue along the first axis, or else the one whose rows
/// lie further apart, such as a weight's.
pub unsafe fn transpose<V: Square>(from: Ptr<V::Elem>, to: Ptr<V::Elem>, dims: &[Dim; 3]) {
    let [outer, read, written] = *dims;
    let continues = |step: usize, inner: Dim| outer.len > 1 && step == inner.len;
    let walks_source = match [continues(outer.from, read), continues(outer.to, written)] {
        [true, true] => read.len <= written.len,
        [false, false] => written.from >= read.to,
        [source, _] => source,
    };
    // SAFETY: the same block, with the side that is walked named first.
    unsafe {
        if walks_source {
            walk::<V, true>(from, to, [outer, read, written])
        } else {
            walk::<V, false>(to, from, [outer, written, read].map(Dim::reversed))
        }
    }
}

/// Where successive elements of a walked row lie on the other side.
#[derive(Clone, Copy)]
struct Places {
    next: usize,
    /// The elements that remain in this run of the inner axis.
    left: usize,
    inner: Dim,
    /// From its last element to the first of its next run.
    jump: usize,
}

impl Places {
    #[inline(always)]
    fn take(&mut self) -> usize {
        let (place, is_last) = (self.next, self.left == 1);
        self.left = if is_last { self.inner.len } else { self.left - 1 };
        self.next = place.wrapping_add(if is_last { self.jump } else { self.inner.to });
        place
    }
}

/// The `from` steps are those of the `walked` side, whether that `IS_READ` or written.
unsafe fn walk<V: Square, const IS_READ: bool>(
    walked: Ptr<V::Elem>,
    other: Ptr<V::Elem>,
    [outer, along, across]: [Dim; 3],
) {
    // A short axis, such as a kernel's taps, fills the squares together with the one outside it.
    let (planes, len) =
        if outer.from == along.len { (1, outer.len * along.len) } else { (outer.len, along.len) };
    let jump = outer.to.wrapping_sub((along.len - 1) * along.to);
    // SAFETY: the squares are clipped to the caller's block.
    unsafe {
        compiled_for!(V, {
            for plane in 0..planes {
                for strip in (0..across.len).step_by(V::LANES) {
                    let walked = walked + plane * outer.from + strip * across.from;
                    let other = other + plane * outer.to + strip;
                    let mut places = Places { next: 0, left: along.len, inner: along, jump };
                    let rows = V::LANES.min(across.len - strip);
                    let whole = if rows == V::LANES { len - len % V::LANES } else { 0 };
                    for first in (0..whole).step_by(V::LANES) {
                        let walked = (walked + first, across.from);
                        square::<V, IS_READ>(walked, (other, &mut places), [V::LANES; 2]);
                    }
                    for first in (whole..len).step_by(V::LANES) {
                        let (walked, size) = ((walked + first, across.from), [rows, len - first]);
                        if rows * size[1].min(V::LANES) <= V::LANES {
                            sliver::<V, IS_READ>(walked, (other, &mut places), size);
                        } else {
                            square::<V, IS_READ>(walked, (other, &mut places), size);
                        }
                    }
                }
            }
        })
    }
}

/// Moves up to a vector's worth of `columns` from or to each of the walked `rows`.
#[inline(always)]
unsafe fn square<V: Square, const IS_READ: bool>(
    (walked, row_step): (Ptr<V::Elem>, usize),
    (other, places): (Ptr<V::Elem>, &mut Places),
    [rows, columns]: [usize; 2],
) {
    let [loads, stores] = if IS_READ { [rows, columns] } else { [columns, rows] };
    // SAFETY: loads and stores stop at the sides of the caller's square.
    unsafe {
        let mut vectors = [V::zero(); MAX_LANES];
        unroll!(i < V::LANES, {
            if i < loads {
                let from = if IS_READ { walked + i * row_step } else { other + places.take() };
                vectors[i] = V::load_up_to(from, stores);
            }
        });
        vectors = V::transpose(vectors);
        unroll!(i < V::LANES, {
            if i < stores {
                let to = if IS_READ { other + places.take() } else { walked + i * row_step };
                vectors[i].store_up_to(to, loads);
            }
        });
    }
}

/// Like `square`, for so few elements that moving each by itself beats the shuffles.
#[inline(always)]
unsafe fn sliver<V: Square, const IS_READ: bool>(
    (walked, row_step): (Ptr<V::Elem>, usize),
    (other, places): (Ptr<V::Elem>, &mut Places),
    [rows, columns]: [usize; 2],
) {
    for column in 0..columns.min(V::LANES) {
        let other = other + places.take();
        for row in 0..rows {
            let ends = (walked + row * row_step + column, other + row);
            let (from, to) = if IS_READ { ends } else { (ends.1, ends.0) };
            // SAFETY: an element of the caller's square.
            unsafe { to.write(from.read()) };
        }
    }
}
