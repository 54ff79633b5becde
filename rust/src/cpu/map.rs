//! Copies and elementwise kernels, which share one way of cutting strided views into tiles.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice::{from_raw_parts, from_raw_parts_mut};

use super::Cpu;
use super::formulas::{self, Kernel, MAX_INPUTS};
use super::number::{Number, with_number};
use super::threads::{self, GRAIN};
use super::tile::{Extent, Stage, TILE, Tile, transfer};
use crate::backend::{Axes, Axis, Pointwise, Source, View, ViewMut};
use crate::base::{DType, Result, Scalar};

impl Cpu {
    /// Copies host bytes into a dense view of the same size.
    pub fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        assert_eq!(bytes.len(), output.span() * output.dtype().size());
        // SAFETY: the dense output is exactly that many bytes, and ours alone.
        copy_bytes(bytes, unsafe { from_raw_parts_mut(output.address(), bytes.len()) });
        Ok(())
    }

    /// Copies a dense view into host bytes of the same size.
    pub fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        assert_eq!(bytes.len(), input.span() * input.dtype().size());
        // SAFETY: the dense input is exactly that many bytes.
        copy_bytes(unsafe { from_raw_parts(input.address(), bytes.len()) }, bytes);
        Ok(())
    }

    /// Copies or fills, between any dtypes and strides. Floats become integers by rounding towards
    /// zero, integers narrow by wrapping, and whatever is not zero becomes true.
    pub fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        let mut constant = [0];
        let tiling = Tiling::<2>::new(&output, &[input], output.dtype(), &mut constant);
        tiling.share(&|range| {
            // SAFETY: the tiles lie within the views, and each goes to one task.
            tiling.for_each(range, |[to, from], extent| unsafe { transfer(from, to, extent) });
        });
        Ok(())
    }

    /// Converts the inputs to `compute` (`I64`, or a float, widened), applies `op` and converts to
    /// the output's dtype. Any strides. An input may be the very same view as the output. Integer
    /// division by zero gives zero.
    pub fn map(
        &self,
        op: Pointwise,
        compute: DType,
        inputs: &[Source],
        output: ViewMut,
    ) -> Result<()> {
        let compute = compute.widened();
        let mut constants = [0; MAX_INPUTS];
        let tiling = Tiling::new(&output, inputs, compute, &mut constants);
        match compute {
            DType::F32 => apply(formulas::single::kernel(op), inputs.len(), &tiling),
            DType::F64 => apply(formulas::double::kernel(op), inputs.len(), &tiling),
            _ => apply(formulas::integer::kernel(op), inputs.len(), &tiling),
        }
        Ok(())
    }
}

fn copy_bytes(from: &[u8], to: &mut [u8]) {
    const LEN: usize = 8 * GRAIN;
    threads::for_each_chunk(to, LEN, |i, to| to.copy_from_slice(&from[i * LEN..][..to.len()]));
}

fn apply<T: Number>(kernel: Kernel<T>, arity: usize, tiling: &Tiling<{ MAX_INPUTS + 1 }>) {
    tiling.share(&|range| {
        let mut result = Stage::new();
        let mut stages = [const { Stage::new() }; MAX_INPUTS];
        let mut operands = stages.each_mut().map(|stage| Operand { stage, holds: None });
        tiling.for_each(range, |[to, from @ ..], extent| {
            let mut inputs: [&[T]; MAX_INPUTS] = [&[]; MAX_INPUTS];
            // SAFETY: the tiles lie within the views, and each goes to one task. An input that is
            // the output gets staged, so no slice that the kernel reads overlaps the one it writes.
            unsafe {
                for ((input, operand), from) in
                    inputs.iter_mut().zip(&mut operands).zip(&from[..arity])
                {
                    *input = operand.read(*from, extent, from.address == to.address);
                }
                let direct = to.dtype == T::DTYPE && to.is_dense(extent);
                let dense = if direct { to } else { result.tile(T::DTYPE, extent) };
                kernel(&inputs, from_raw_parts_mut(dense.address.cast(), extent.len()));
                if !direct {
                    transfer(dense, to, extent);
                }
            }
        });
    });
}

/// An input's stage. It remembers what it holds, so a broadcast tile is expanded only once.
struct Operand<'a> {
    stage: &'a mut Stage,
    holds: Option<(*mut u8, Extent)>,
}

impl Operand<'_> {
    /// # Safety
    /// The tile must be readable, have the same strides on every call, and not change while the
    /// result lives, unless it is `overwritten`.
    #[inline(always)]
    unsafe fn read<T: Number>(&mut self, from: Tile, extent: Extent, overwritten: bool) -> &[T] {
        let mut dense = from;
        if overwritten || from.dtype != T::DTYPE || !from.is_dense(extent) {
            dense = self.stage.tile(T::DTYPE, extent);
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

/// The tiles of an output, which is view 0, and of its inputs.
struct Tiling<const N: usize> {
    origins: [Tile; N],
    columns: Axis<N>,
    rows: Axis<N>,
    outer: Axes<N>,
    tile: Extent,
}

impl<const N: usize> Tiling<N> {
    /// Scalars are stored in `constants` as `dtype`, and become views with strides of 0.
    #[inline(always)]
    fn new(output: &View, inputs: &[Source], dtype: DType, constants: &mut [u64]) -> Self {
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
        let rows = outer.take(crossing.unwrap_or(0));
        let mut tile = Extent { rows: rows.size, columns: columns.size };
        if tile.len() > TILE {
            let least_rows = if crossing.is_some() { rows.size.min(16) } else { 1 };
            tile.columns = columns.size.min(TILE / least_rows / 16 * 16);
            tile.rows = rows.size.min(TILE / tile.columns);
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

    /// Hands ranges of tiles to the threads.
    #[inline(always)]
    fn share(&self, task: &(dyn Fn(Range<usize>) + Sync)) {
        let planes = self.outer.count();
        let (count, work) =
            (planes * self.grid().len(), planes * self.rows.size * self.columns.size);
        threads::for_each_range(count, work, task);
    }

    #[inline(always)]
    fn for_each(&self, range: Range<usize>, mut visit: impl FnMut([Tile; N], Extent)) {
        let (mut plane, mut row, mut column) = (0, 0, 0);
        if range.start > 0 {
            let grid = self.grid();
            plane = range.start / grid.len();
            row = range.start / grid.columns % grid.rows * self.tile.rows;
            column = range.start % grid.columns * self.tile.columns;
        }
        let mut base = self.outer.offsets(plane);
        for _ in range {
            let offsets = self.columns.at(column, self.rows.at(row, base));
            let extent = Extent {
                rows: self.tile.rows.min(self.rows.size - row),
                columns: self.tile.columns.min(self.columns.size - column),
            };
            visit(std::array::from_fn(|view| self.origins[view].shifted(offsets[view])), extent);
            column += extent.columns;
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
