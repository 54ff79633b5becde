//! Cuts strided views of one shape into tiles, for the elementwise kernels.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice::from_raw_parts;

use super::number::{Number, with_number};
use super::threads::{self, GRAIN};
use super::tile::{Extent, TILE, Tile, transfer, transfer_stack};
use crate::backend::{Axes, Axis, Source, View};
use crate::base::{DType, Scalar};

/// The buffer in which one input's tile is made dense and converted. It remembers what it holds,
/// so a broadcast tile is expanded only once.
pub struct StagedInput {
    stage: *mut u8,
    holds: Option<(*mut u8, Extent)>,
}

impl StagedInput {
    #[inline(always)]
    pub fn new(stage: *mut u8) -> Self {
        Self { stage, holds: None }
    }

    /// # Safety
    /// The tile must be readable, have the same strides on every call, and, unless it `must_stage`,
    /// not change before it is read through the result. The stage must have room for it.
    #[inline(always)]
    pub unsafe fn read<T: Number>(&mut self, from: Tile, extent: Extent, must_stage: bool) -> &[T] {
        let mut dense = from;
        if must_stage || from.dtype != T::DTYPE || !from.is_dense(extent) {
            dense = Tile::dense(self.stage, T::DTYPE, extent.columns);
            let covers = |(address, held): (_, Extent)| {
                address == from.address
                    && held.columns == extent.columns
                    && held.rows >= extent.rows
            };
            if !self.holds.is_some_and(covers) {
                // SAFETY: the caller's promise, and the stage is ours.
                unsafe { transfer(from, dense, extent) };
                self.holds = Some((from.address, extent));
            }
        }
        // SAFETY: either way the tile is dense, initialised and of type `T`.
        unsafe { from_raw_parts(dense.address.cast(), extent.len()) }
    }
}

#[derive(Clone, Copy, PartialEq)]
pub enum Direction {
    Down,
    Across,
}

/// The tiles of an output, which is view 0, and of its inputs.
pub struct Tiling<const N: usize> {
    origins: [Tile; N],
    pub columns: Axis<N>,
    pub rows: Axis<N>,
    outer: Axes<N>,
    pub tile: Extent,
}

impl<const N: usize> Tiling<N> {
    /// Scalars are stored in `constants` as `dtype`, and become views with strides of 0. No
    /// tile has more than `most` elements, a multiple of 256.
    #[inline(always)]
    pub fn new(
        output: &View,
        inputs: &[Source],
        dtype: DType,
        constants: &mut [u64],
        most: usize,
    ) -> Self {
        let mut origins = [Tile::dense(output.address(), output.dtype(), 0); N];
        let mut strides: [&[usize]; N] = [&[]; N];
        strides[0] = output.strides();
        for (index, (input, constant)) in (1..N).zip(inputs.iter().zip(constants)) {
            origins[index] = match input {
                Source::View(view) => {
                    strides[index] = view.strides();
                    Tile::dense(view.address(), view.dtype(), 0)
                }
                Source::Scalar(value) => store(*value, dtype, constant),
            };
        }
        let mut outer = Axes::merged(output.shape().iter().enumerate().map(|(axis, &size)| Axis {
            size,
            strides: strides.map(|view| view.get(axis).copied().unwrap_or(0)),
        }));
        let columns = outer.take(0);
        // If an input runs along another axis, tiles span both, so that no cache line is wasted.
        let crosses =
            |axis: &Axis<N>| (1..N).any(|i| axis.strides[i] == 1 && columns.strides[i] > 1);
        let crossing = outer.iter().position(crosses);
        // A small tile takes longer to set up than to compute, so the rows skip a short axis for a
        // much longer one. A copy has its stacks instead.
        let is_small = |rows: &Axis<N>| inputs.len() > 1 && rows.size * columns.size < TILE;
        let plain = match &outer[..] {
            [next, after, ..] if is_small(next) && after.size >= 4 * next.size => 1,
            _ => 0,
        };
        let rows = outer.take(crossing.unwrap_or(plain));
        let mut tile = Extent { rows: rows.size, columns: columns.size };
        if tile.len() > most {
            let least_rows = if crossing.is_some() { rows.size.min(16) } else { 1 };
            tile.columns = columns.size.min(most / least_rows / 16 * 16);
            tile.rows = rows.size.min(most / tile.columns);
            // Whole vectors, so that no loop ends in single elements.
            let unit = 16 >> tile.columns.trailing_zeros().min(4);
            tile.rows -= if tile.rows > unit { tile.rows % unit } else { 0 };
        }
        for (view, origin) in origins.iter_mut().enumerate() {
            (origin.row_stride, origin.column_stride) = (rows.strides[view], columns.strides[view]);
        }
        Self { origins, columns, rows, outer, tile }
    }

    /// How many tiles cover the rows and the columns.
    fn grid(&self) -> Extent {
        let rows = self.rows.size.div_ceil(self.tile.rows);
        Extent { rows, columns: self.columns.size.div_ceil(self.tile.columns) }
    }

    /// Hands ranges of tiles to the threads. An element takes `weight` times as long as a copy.
    #[inline(always)]
    pub fn share(&self, weight: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
        let planes = self.outer.count();
        let (count, work) =
            (planes * self.grid().len(), planes * self.rows.size * self.columns.size);
        // Each task stages its broadcasts anew, so there are only enough to even out the threads.
        let most = match threads::num_threads() {
            1 => 1,
            threads => 8 * threads,
        };
        threads::for_each_range(count, work.saturating_mul(weight).min(most * GRAIN), task);
    }

    #[inline(always)]
    pub fn for_each(&self, range: Range<usize>, visit: impl FnMut([Tile; N], Extent)) {
        self.for_each_merged(range, None, visit);
    }

    /// Like `for_each`, and takes the tiles that follow each other in a direction as one. Tiles that
    /// merge downwards must have all columns.
    #[inline(always)]
    pub fn for_each_merged(
        &self,
        range: Range<usize>,
        direction: Option<Direction>,
        mut visit: impl FnMut([Tile; N], Extent),
    ) {
        let (mut plane, mut row, mut column) = (0, 0, 0);
        if range.start > 0 {
            let grid = self.grid();
            plane = range.start / grid.len();
            row = range.start / grid.columns % grid.rows * self.tile.rows;
            column = range.start % grid.columns * self.tile.columns;
        }
        let (mut base, mut left) = (self.outer.offsets(plane), range.len());
        while left > 0 {
            let mut take = |size: usize, rest: usize, is_merged: bool| {
                let count = if is_merged { left.min(rest.div_ceil(size)) } else { 1 };
                left -= count - 1;
                rest.min(count * size)
            };
            let (Extent { rows, columns }, merges) = (self.tile, |way| direction == Some(way));
            let extent = Extent {
                rows: take(rows, self.rows.size - row, merges(Direction::Down)),
                columns: take(columns, self.columns.size - column, merges(Direction::Across)),
            };
            let offsets = self.columns.at(column, self.rows.at(row, base));
            visit(std::array::from_fn(|view| self.origins[view].shifted(offsets[view])), extent);
            (column, left) = (column + extent.columns, left - 1);
            if column == self.columns.size {
                (row, column) = (row + extent.rows, 0);
                if row == self.rows.size {
                    (plane, row) = (plane + 1, 0);
                    base = self.outer.offsets(plane);
                }
            }
        }
    }
}

impl Tiling<2> {
    /// Copies the input to the output. An element counts as so many when the work is shared.
    ///
    /// # Safety
    /// The views must still be valid, and the output the caller's alone.
    pub unsafe fn copy(&self, weight: usize) {
        /// Up to this many elements, setting up the copy of a tile takes longer than the copy.
        const SMALL_TILE: usize = 256;
        let is_stacked = self.rows.size * self.columns.size <= SMALL_TILE.min(self.tile.len());
        // SAFETY: the tiles lie within the views, and each goes to one task.
        self.share(weight, &|range| unsafe {
            if !is_stacked {
                return self.for_each(range, |[to, from], extent| transfer(from, to, extent));
            }
            self.outer.for_each_run(range, |offsets, stack| {
                let [to, from] = [0, 1].map(|view| self.origins[view].shifted(offsets[view]));
                transfer_stack(from, to, self.tile, stack);
            });
        });
    }
}

fn store(value: Scalar, dtype: DType, room: &mut u64) -> Tile {
    let address = std::ptr::from_mut(room).cast::<u8>();
    with_number!(dtype, T => {
        let value = match value {
            Scalar::Float(value) => T::from_f64(value),
            other => T::from_i64(other.to_i64()),
        };
        // SAFETY: a `u64` has the size and alignment for any element.
        unsafe { address.cast::<T>().write(value) };
    });
    Tile::dense(address, dtype, 0)
}
