//! A weight that is packed once, and multiplied in every step.

use std::ops::Range;

use super::few_rows::{FEW_ROWS, FewRows};
use super::matrix::Matrix;
use super::sharing::COLUMN_UNIT;
use crate::backend::View;
use crate::base::Result;
use crate::cpu::Isa;
use crate::cpu::gemm::{Dim, Epilogue, Gemm, MAX_DEPTH, Product, Start, TILE_ROWS};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::for_each_range;

/// Rows that meet each panel together.
const BLOCK_ROWS: usize = 12 * TILE_ROWS;

static NEIGHBOURS: [usize; MAX_DEPTH] = {
    let (mut offsets, mut index) = ([0; MAX_DEPTH], 0);
    while index < MAX_DEPTH {
        offsets[index] = index;
        index += 1;
    }
    offsets
};

/// The second matrix of a product, whose columns are *groups* of equal width, such as gates.
pub struct Panels<T> {
    gemm: Gemm<T>,
    few_rows: FewRows<T>,
    values: Buffer<T>,
    depth: usize,
    /// The depth that is summed in registers.
    block_depth: usize,
    groups: usize,
    group_width: usize,
    /// Groups too narrow for threads to share are packed as one, which fills the vectors.
    is_joined: bool,
    depth_step: usize,
    panel_step: usize,
}

impl<T: Float> Panels<T> {
    /// Packs a matrix with any strides, whose axis `depth_axis` is the one that is summed over.
    pub fn new(isa: Isa, weight: &View, depth_axis: usize, groups: usize) -> Result<Self> {
        let gemm: Gemm<T> = T::kernels(isa);
        let [(depth, from_depth), (columns, from_column)] =
            [depth_axis, 1 - depth_axis].map(|axis| (weight.shape()[axis], weight.strides()[axis]));
        let is_joined = columns / groups <= COLUMN_UNIT;
        let groups = if is_joined { 1 } else { groups };
        let (group_width, tile) = (columns / groups, gemm.tile_columns);
        let (depth_step, per_group) = (gemm.panel_width(group_width), group_width.div_ceil(tile));
        let panel_step = odd_lines::<T>(depth * depth_step);
        let mut values = Buffer::new((groups * per_group).saturating_mul(panel_step))?;
        let (from, to) = (Ptr::of(weight), Ptr::to_mut(&mut values));
        for_each_range(groups * per_group, depth * columns, &|panels| {
            for panel in panels {
                let (group, first) = (panel / per_group, panel % per_group * tile);
                let rows = Dim::new(depth, from_depth, depth_step);
                let columns = Dim::new(tile.min(group_width - first), from_column, panel_step);
                let from = from + (group * group_width + first) * from_column;
                // SAFETY: the columns lie within the weight, and this task alone has their panel.
                unsafe { gemm.pack(from, to + panel * panel_step, rows, columns) };
            }
        });
        let block_depth = depth.div_ceil(depth.div_ceil(MAX_DEPTH)).next_multiple_of(4);
        Ok(Self {
            gemm,
            few_rows: T::kernels(isa),
            values,
            depth,
            block_depth,
            groups,
            group_width,
            is_joined,
            depth_step,
            panel_step,
        })
    }

    /// How many weights it has.
    pub fn size(&self) -> usize {
        self.depth * self.groups * self.group_width
    }

    /// Writes `start + a * self` to these columns of each group of `c`. The bits of a result do not
    /// depend on which others are computed with it.
    ///
    /// # Safety
    /// Both matrices must have `rows` valid rows, and the results must be the caller's alone.
    /// `columns` must be cut at multiples of `COLUMN_UNIT`.
    pub unsafe fn multiply(
        &self,
        rows: usize,
        columns: Range<usize>,
        [a, c]: [Matrix<T>; 2],
        start: Start<T>,
    ) {
        let (tile, mut first) = (self.gemm.tile_columns, 0);
        let columns = if self.is_joined { 0..self.group_width } else { columns };
        let run = |kernel: unsafe fn(&Product<T>), first: usize, a_rows: &[_], c_rows: &[_]| {
            for group in 0..self.groups {
                let (column, panel) = match self.is_joined {
                    true => (0, 0),
                    false => (
                        group * self.group_width + columns.start,
                        group * self.group_width.div_ceil(tile) + columns.start / tile,
                    ),
                };
                let mut depth = 0;
                while depth < self.depth {
                    let product = Product {
                        a: a.at(first, depth).first,
                        a_rows,
                        depth: &NEIGHBOURS[..self.block_depth.min(self.depth - depth)],
                        // The threads decide which rows go to `FewRows`, which sums in order.
                        in_fours: !self.gemm.has_pairs,
                        b: Ptr::to(&self.values)
                            + panel * self.panel_step
                            + depth * self.depth_step,
                        b_step: self.depth_step,
                        b_panel_step: self.panel_step,
                        columns: columns.len(),
                        c: c.at(first, column).first,
                        c_rows,
                        c_panel_step: tile,
                        start: match start {
                            _ if depth > 0 => Start::Result,
                            Start::Bias(bias) => Start::Bias(bias + column),
                            other => other,
                        },
                        epilogue: &Epilogue::NONE,
                        ahead: &[],
                    };
                    // SAFETY: the panels are as `new` packed them, and the rest is the caller's.
                    unsafe { kernel(&product) };
                    depth += self.block_depth;
                }
            }
        };
        if (1..=FEW_ROWS).contains(&rows) {
            return run(self.few_rows.0, 0, &[0, a.row_step][..rows], &[0, c.row_step][..rows]);
        }
        let (mut a_rows, mut c_rows) = ([0; BLOCK_ROWS], [0; BLOCK_ROWS]);
        for row in 0..rows.min(BLOCK_ROWS) {
            (a_rows[row], c_rows[row]) = (row * a.row_step, row * c.row_step);
        }
        while first < rows {
            let count = BLOCK_ROWS.min(rows - first);
            run(self.gemm.multiply, first, &a_rows[..count], &c_rows[..count]);
            first += count;
        }
    }
}
