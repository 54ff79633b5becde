//! Matrix products: the register-tile kernel, the copies that feed it, and `matmul`.
#![allow(unsafe_code)]

mod activation;
mod epilogue;
mod matmul;
mod pairs;
mod prefetch;
mod rearrange;
#[cfg(test)]
mod tests;
mod tile;
mod transpose;

use std::ops::Range;

pub use activation::ACTIVATIONS;
pub use epilogue::{Epilogue, Stored};
pub use prefetch::PrefetchRun;
pub use rearrange::{Dim, RowSum};
use smallvec::SmallVec;
pub use tile::{Product, Start, TILE_ROWS};

use super::simd::{Float, Kernels, Ptr, Vector};
use super::threads::{num_threads, share};

/// The most products that are summed in a register. It keeps a panel in the first-level cache,
/// and rounding errors small.
pub const MAX_DEPTH: usize = 384;
/// The most rows that a task multiplies at once.
pub const MAX_ROWS: usize = 256;
/// Multiply-adds below which a task is not worth handing to another thread.
pub const MIN_TASK_WORK: usize = 1 << 17;

/// Offsets in elements, one for each row of a product or each step of its depth. There is room to
/// write them in whole vectors.
pub type Offsets = SmallVec<[usize; MAX_DEPTH + 8]>;

/// `count` offsets that are `step` apart.
pub fn strided(count: usize, step: usize) -> Vec<usize> {
    (0..count).map(|index| index * step).collect()
}

/// `0..len` in the fewest nearly equal ranges of at most `most`, cut at multiples of 4 where `most`
/// allows. None is longer than the first.
pub fn even_blocks(len: usize, most: usize) -> impl Iterator<Item = Range<usize>> + Clone {
    let (count, unit) =
        (len.div_ceil(most), if most > 4 && most.is_multiple_of(4) { 4 } else { 1 });
    (0..count).map(move |index| share_in_units(len, unit, index, count))
}

/// Like `share`, with every cut at a multiple of `unit`.
pub fn share_in_units(len: usize, unit: usize, index: usize, parts: usize) -> Range<usize> {
    if parts == 1 {
        return 0..len;
    }
    let units = share(len.div_ceil(unit), index, parts);
    (units.start * unit).min(len)..(units.end * unit).min(len)
}

/// How many tasks keep all threads busy on `work` multiply-adds. It follows the thread count, so
/// it must never decide how a sum is cut.
pub fn wanted_tasks(work: usize) -> usize {
    match num_threads() {
        1 => 1,
        threads => (work / MIN_TASK_WORK).clamp(1, 4 * threads),
    }
}

/// Like `wanted_tasks`, for tasks that repeat some work with each cut: one for each thread.
pub fn busy_threads(work: usize) -> usize {
    wanted_tasks(work).min(num_threads())
}

/// The kernels of one instruction set. Each is unsafe as its argument's type describes.
#[derive(Clone, Copy)]
pub struct Gemm<T> {
    pub lanes: usize,
    /// Columns of the register tile, and so of a packed panel.
    pub tile_columns: usize,
    /// Whether [`Product::in_fours`] can change the order of a sum.
    pub has_pairs: bool,
    pub multiply: unsafe fn(&Product<T>),
    pub finish: unsafe fn(&Epilogue<T>, &Stored<T>),
    pub add_rows: unsafe fn(&RowSum<T>),
    /// Whether a block is finite, whose last axis has step 1. Only the `from` steps count.
    pub is_finite: unsafe fn(Ptr<T>, &[Dim; 3]) -> bool,
    dot: unsafe fn(&tile::Dots<T>),
    copy: unsafe fn(Ptr<T>, Ptr<T>, &[Dim; 3]),
    transpose: unsafe fn(Ptr<T>, Ptr<T>, &[Dim; 3]),
}

impl<T: Float> Kernels<T> for Gemm<T> {
    #[inline]
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self {
            lanes: V::LANES,
            tile_columns: V::LANES * V::TILE_VECTORS,
            has_pairs: V::HAS_PAIRS,
            multiply: tile::multiply::<V>,
            finish: epilogue::finish::<V>,
            add_rows: rearrange::add_rows::<V>,
            is_finite: rearrange::is_finite::<V>,
            dot: tile::dot::<V>,
            copy: rearrange::copy::<V>,
            transpose: transpose::transpose::<V::Square>,
        }
    }
}

impl<T: Float> Gemm<T> {
    /// Elements between the rows of a packed panel, for a matrix of `columns`.
    pub fn panel_width(&self, columns: usize) -> usize {
        self.tile_columns.min(columns.next_multiple_of(self.lanes))
    }

    pub fn all_finite(&self, values: &[T]) -> bool {
        // SAFETY: the block is the slice.
        unsafe {
            (self.is_finite)(Ptr::to(values), &[Dim::ONE, Dim::ONE, Dim::new(values.len(), 1, 0)])
        }
    }

    /// Copies a matrix into panels of `tile_columns`. The `to` step of `columns` is the one between
    /// panels. Spare lanes keep what they hold, and never reach a result.
    ///
    /// # Safety
    /// As for `rearrange`.
    pub unsafe fn pack(&self, from: Ptr<T>, to: Ptr<T>, rows: Dim, columns: Dim) {
        let width = self.tile_columns;
        let (whole, rest) = (columns.len / width, columns.len % width);
        let panels = Dim::new(whole, width * columns.from, columns.to);
        // SAFETY: the whole panels and the rest together are the caller's matrix.
        unsafe {
            self.rearrange(from, to, [rows, panels, Dim::new(width, columns.from, 1)]);
            let (from, to) = (from + whole * panels.from, to + whole * panels.to);
            self.rearrange(from, to, [Dim::ONE, rows, Dim::new(rest, columns.from, 1)]);
        }
    }
}
