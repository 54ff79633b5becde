//! Reductions over any axes.
//!
//! The input is cut into leaves, each a tile that spans the innermost kept axis and the innermost
//! reduced one. A strip is the leaves that feed the same outputs, and they are combined pairwise.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice::from_raw_parts;

use super::Cpu;
use super::fold::{self, Fold, LONGEST_ROW, rows_per_group};
use super::isa::vectorize;
use super::memory::Buffer;
use super::number::Number;
use super::threads::{self, GRAIN, share};
use super::tile::{Extent, Stage, TILE, Tile, transfer};
use crate::backend::{Axes, Axis, Reduction, View, ViewMut};
use crate::base::{DType, Result};

/// The most rows, or groups of narrow rows, that are folded in sequence, four at a time.
const DEPTH: usize = 64;
/// Strips are cut into parts until there are about this many tasks.
const TASKS: usize = 64;

impl Cpu {
    /// Reduces the axes on which the dense output, of the same rank, has size 1. Any dtype and
    /// input strides. Bools and integers are summed or multiplied into an `I64` output, and that of
    /// 16-bit floats may be `F32`. The error of a float sum grows no faster than the logarithm of its
    /// length.
    pub fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()> {
        match input.dtype().widened() {
            DType::F32 => ReduceTiling::<f32>::new(op, &input, &output).run(),
            DType::F64 => ReduceTiling::<f64>::new(op, &input, &output).run(),
            _ => ReduceTiling::<i64>::new(op, &input, &output).run(),
        }
    }
}

/// Folds a tile whose rows are contiguous, into the start of a slice.
type Leaf<T> = unsafe fn(Tile, Extent, &mut [T]);
type Merge<T> = fn(&mut [T], &[T]);

/// Strides are the input's, then the output's.
struct ReduceTiling<T> {
    input: Tile,
    output: Tile,
    kept: Axis<2>,
    other_kept: Axes<2>,
    reduced: Axis<2>,
    other_reduced: Axes<2>,
    /// A leaf's size along `kept` and `reduced`.
    width: usize,
    depth: usize,
    /// The rows of a leaf run along `reduced`.
    across: bool,
    /// Leaves must be converted or packed first.
    staged: bool,
    /// The elements that `leaf` may write.
    room: usize,
    leaf: Leaf<T>,
    merge: Merge<T>,
}

impl<T: Number> ReduceTiling<T> {
    fn new(op: Reduction, input: &View, output: &View) -> Self {
        let axes = |keep: bool| {
            let chosen = (0..input.shape().len()).filter(|&i| (output.shape()[i] != 1) == keep);
            Axes::merged(chosen.map(|i| Axis {
                size: input.shape()[i],
                strides: [input.strides()[i], if keep { output.strides()[i] } else { 0 }],
            }))
        };
        let (mut other_kept, mut other_reduced) = (axes(true), axes(false));
        let (kept, reduced) = (other_kept.take(0), other_reduced.take(0));
        let [kept_step, reduced_step] = [kept, reduced].map(|axis| axis.strides[0]);
        // Very short rows are faster transposed.
        let across = kept.size == 1
            || (reduced.size >= 8 && reduced_step.wrapping_sub(1) < kept_step.wrapping_sub(1));
        let (row_stride, column_stride) =
            if across { (kept_step, reduced_step) } else { (reduced_step, kept_step) };
        let staged = input.dtype() != T::DTYPE || column_stride != 1;
        let (width, depth, group) = if across {
            let depth = reduced.size.min(LONGEST_ROW);
            (kept.size.min(TILE / depth), depth, 1)
        } else if staged {
            let width = kept.size.min(TILE / reduced.size.min(8));
            (width, TILE / width, rows_per_group(width))
        } else {
            let width = kept.size.min(TILE);
            let group = if row_stride == width { rows_per_group(width) } else { 1 };
            (width, DEPTH * group, group)
        };
        let (leaf, merge) = match op {
            Reduction::Sum => kernels::<fold::Sum, T>(across),
            Reduction::SumSquares => kernels::<fold::SumSquares, T>(across),
            Reduction::Prod => kernels::<fold::Prod, T>(across),
            Reduction::Max => kernels::<fold::Max, T>(across),
            Reduction::Min => kernels::<fold::Min, T>(across),
        };
        let tile = |view: &View, row_stride, column_stride| Tile {
            address: view.address(),
            dtype: view.dtype(),
            row_stride,
            column_stride,
        };
        Self {
            input: tile(input, row_stride, column_stride),
            output: tile(output, 0, kept.strides[1]),
            kept,
            other_kept,
            reduced,
            other_reduced,
            width,
            depth,
            across,
            staged,
            room: group * width,
            leaf,
            merge,
        }
    }

    fn run(&self) -> Result<()> {
        let strips = self.other_kept.count() * self.kept.size.div_ceil(self.width);
        let leaves = self.other_reduced.count() * self.reduced.size.div_ceil(self.depth);
        let strip_len = self.width * self.other_reduced.count() * self.reduced.size;
        let parts = (strip_len / GRAIN).clamp(1, TASKS.div_ceil(strips)).min(leaves);
        let scratch = self.room + self.width * (leaves.ilog2() as usize + 1);
        if parts == 1 {
            let tasks = (strips * strip_len / GRAIN).clamp(1, strips);
            return threads::for_each_with_scratch(tasks, scratch, |task, totals| {
                for index in share(strips, task, tasks) {
                    let strip = self.strip(index);
                    self.fold(strip, 0..leaves, totals);
                    self.store(strip, totals);
                }
            });
        }
        // Each part folds in its own scratch, and leaves its totals at the start of that.
        let scratch = scratch.next_multiple_of(32);
        let mut partial = Buffer::<T>::new(strips * parts * scratch)?;
        threads::for_each_chunk(&mut partial, scratch, |task, totals| {
            self.fold(self.strip(task / parts), share(leaves, task % parts, parts), totals);
        });
        for (index, totals) in partial.chunks_mut(parts * scratch).enumerate() {
            let strip = self.strip(index);
            fold::merge_rows(totals, scratch, |totals, others| {
                for (totals, others) in totals.chunks_mut(scratch).zip(others.chunks(scratch)) {
                    (self.merge)(&mut totals[..strip.width], others);
                }
            });
            self.store(strip, totals);
        }
        Ok(())
    }

    fn strip(&self, index: usize) -> Strip {
        let count = self.kept.size.div_ceil(self.width);
        let first = index % count * self.width;
        let offsets = self.kept.at(first, self.other_kept.offsets(index / count));
        Strip { offsets, width: self.width.min(self.kept.size - first) }
    }

    /// Folds some leaves into the start of `totals`, and uses the rest as scratch.
    fn fold(&self, strip: Strip, leaves: Range<usize>, totals: &mut [T]) {
        if leaves.len() == 1 {
            return self.fold_leaf(strip, leaves.start, &mut totals[..self.room]);
        }
        let middle = leaves.start + leaves.len() / 2;
        self.fold(strip, leaves.start..middle, totals);
        let (first, second) = totals.split_at_mut(strip.width);
        self.fold(strip, middle..leaves.end, second);
        (self.merge)(first, second);
    }

    #[inline(never)]
    fn fold_leaf(&self, strip: Strip, index: usize, totals: &mut [T]) {
        let count = self.reduced.size.div_ceil(self.depth);
        let first = index % count * self.depth;
        let [offset, _] = self.reduced.at(first, self.other_reduced.offsets(index / count));
        let depth = self.depth.min(self.reduced.size - first);
        let (rows, columns) = if self.across { (strip.width, depth) } else { (depth, strip.width) };
        let (mut stage, extent) = (Stage::new(), Extent { rows, columns });
        let mut tile = self.input.shifted(strip.offsets[0] + offset);
        // SAFETY: the leaf lies within the input, and is staged unless it suits the kernel.
        unsafe {
            if self.staged {
                let dense = stage.tile(T::DTYPE, extent);
                transfer(tile, dense, extent);
                tile = dense;
            }
            (self.leaf)(tile, extent, totals);
        }
    }

    fn store(&self, strip: Strip, totals: &mut [T]) {
        let from = Tile::dense(totals[..strip.width].as_mut_ptr().cast(), T::DTYPE, strip.width);
        let extent = Extent { rows: 1, columns: strip.width };
        // SAFETY: the strip's outputs lie within the output, and belong to no other strip.
        unsafe { transfer(from, self.output.shifted(strip.offsets[1]), extent) };
    }
}

#[derive(Clone, Copy)]
struct Strip {
    offsets: [usize; 2],
    width: usize,
}

fn kernels<F: Fold, T: Number>(across: bool) -> (Leaf<T>, Merge<T>) {
    (if across { fold_rows::<F, T> } else { fold_columns::<F, T> }, merge::<F, T>)
}

#[inline(never)]
fn merge<F: Fold, T: Number>(totals: &mut [T], others: &[T]) {
    fold::merge::<F, T>(totals, others);
}

/// # Safety
/// `len` elements of type `T` must be readable from the start of that row.
#[inline(always)]
unsafe fn row<'a, T>(tile: Tile, index: usize, len: usize) -> &'a [T] {
    // SAFETY: the caller's promise.
    unsafe { from_raw_parts(tile.address.cast::<T>().add(index * tile.row_stride), len) }
}

unsafe fn fold_rows<F: Fold, T: Number>(tile: Tile, extent: Extent, totals: &mut [T]) {
    vectorize!(T, {
        for (index, total) in totals[..extent.rows].iter_mut().enumerate() {
            // SAFETY: a row of the tile.
            *total = fold::row::<F, T>(unsafe { row(tile, index, extent.columns) });
        }
    });
}

unsafe fn fold_columns<F: Fold, T: Number>(tile: Tile, extent: Extent, totals: &mut [T]) {
    let Extent { rows, columns } = extent;
    let most = if tile.row_stride == columns { totals.len() / columns } else { 1 };
    let group = most.min((rows / 4).next_power_of_two());
    let totals = &mut totals[..group * columns];
    // SAFETY: the rows asked for are in the tile, and are grouped only if they are adjacent.
    let at = |first: usize| unsafe { row::<T>(tile, first, group.min(rows - first) * columns) };
    vectorize!(T, {
        totals.fill(F::identity());
        let mut next = 0;
        while next + 4 * group <= rows {
            let four = [at(next), at(next + group), at(next + 2 * group), at(next + 3 * group)];
            fold::add_four::<F, T>(totals, four);
            next += 4 * group;
        }
        while next < rows {
            fold::add_terms::<F, T>(totals, at(next));
            next += group;
        }
    });
    fold::merge_rows(totals, columns, merge::<F, T>);
}
