//! Batched matrix products with any strides.

use std::ops::Range;

use super::tile::Dots;
use super::{
    Dim, Epilogue, Gemm, MAX_DEPTH, Product, Start, TILE_ROWS, even_blocks, share_in_units,
    strided, wanted_tasks,
};
use crate::backend::{View, ViewMut};
use crate::base::Result;
use crate::cpu::float_mode::flush_subnormals;
use crate::cpu::host::with_float;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::{for_each, for_each_with_scratch};
use crate::cpu::{Cpu, Isa};

/// Up to this many rows, long dot products beat transposing the other matrix.
const DOT_ROWS: usize = 8;
/// Up to this many rows, the second matrix is read too few times to repay a copy.
const IN_PLACE_ROWS: usize = 2 * TILE_ROWS;
/// Rows of the second matrix that are read side by side if it is not packed.
const IN_PLACE_DEPTH: usize = 32;
/// Rows of the first matrix that meet each packed panel.
const BLOCK_ROWS: usize = 12 * TILE_ROWS;
/// Elements of the second matrix that are packed at once, to stay in the second-level cache.
const PACKED: usize = 48 << 10;

impl Cpu {
    /// `(B, M, K)` times `(B, K, N)`, with any strides, plus a contiguous bias `(N)`, into a
    /// contiguous `(B, M, N)`.
    pub fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()> {
        let _flush = flush_subnormals();
        with_float!(a.dtype(), T => Matmul::<T>::new(Isa::current(), a, b, bias, &output).run())
    }
}

pub struct Matmul<T> {
    gemm: Gemm<T>,
    batch: usize,
    rows: usize,
    depth: usize,
    columns: usize,
    a: Ptr<T>,
    a_steps: [usize; 3],
    b: Ptr<T>,
    b_steps: [usize; 3],
    bias: Option<Ptr<T>>,
    c: Ptr<T>,
}

impl<T: Float> Matmul<T> {
    pub fn new(isa: Isa, a: View, b: View, bias: Option<View>, output: &ViewMut) -> Self {
        let steps = |view: View| [0, 1, 2].map(|axis| view.strides()[axis]);
        let mut product = Self {
            gemm: T::kernels(isa),
            batch: a.shape()[0],
            rows: a.shape()[1],
            depth: a.shape()[2],
            columns: b.shape()[2],
            a: Ptr::of(&a),
            a_steps: steps(a),
            b: Ptr::of(&b),
            b_steps: steps(b),
            bias: bias.as_ref().map(Ptr::of),
            c: Ptr::of(output),
        };
        let ([a_batch, a_row, a_depth], [b_batch, b_depth, _]) = (product.a_steps, product.b_steps);
        if b_batch == 0 && a_batch == product.rows * a_row {
            product.rows *= std::mem::replace(&mut product.batch, 1);
        }
        if product.columns == 1 && bias.is_none() {
            // A column of results is also a row, which fills the vectors.
            (product.a, product.b) = (product.b, product.a);
            (product.a_steps, product.b_steps) = ([b_batch, 0, b_depth], [a_batch, a_depth, a_row]);
            (product.rows, product.columns) = (1, product.rows);
        }
        product
    }

    pub fn run(&self) -> Result<()> {
        let Self { batch, rows, depth, columns, .. } = *self;
        let work = (batch * rows.max(TILE_ROWS) * columns).saturating_mul(depth);
        let wanted = wanted_tasks(work).div_ceil(batch);
        let width = self.gemm.tile_columns;
        let panels = columns.div_ceil(width);
        if self.takes_dots() {
            let parts = wanted.min(panels);
            for_each(batch * parts, |task| {
                self.dots(task / parts, share_in_units(columns, width, task % parts, parts));
            });
            return Ok(());
        }

        let block_depth = depth.min(self.most_depth());
        let mut column_parts = panels.div_ceil(PACKED / (block_depth * width));
        let mut row_parts = 1;
        // Each cut repeats the reading of the other matrix, so cut the longer side.
        while row_parts * column_parts < wanted {
            if rows / row_parts > (2 * columns / column_parts).max(2 * TILE_ROWS) {
                row_parts += 1;
            } else if column_parts < panels {
                column_parts += 1;
            } else {
                break;
            }
        }
        let b_len = panels.div_ceil(column_parts) * odd_lines::<T>(block_depth * width);
        let a_len = block_depth * odd_lines::<T>(rows.min(BLOCK_ROWS));
        let len = b_len + if self.packs_a() { a_len } else { 0 };
        let parts = row_parts * column_parts;
        for_each_with_scratch(batch * parts, len, |task, scratch: &mut [T]| {
            let rows = share_in_units(rows, TILE_ROWS, task % parts / column_parts, row_parts);
            let columns = share_in_units(columns, width, task % column_parts, column_parts);
            self.block(task / parts, rows, columns, scratch.split_at_mut(b_len));
        })
    }

    /// Each dot product ends with a sum across lanes, so more rows need more depth to pay.
    fn takes_dots(&self) -> bool {
        let is_deep = self.depth >= self.gemm.tile_columns * self.rows.saturating_sub(3).max(1);
        self.rows <= DOT_ROWS && self.a_steps[2] == 1 && self.b_steps[1] == 1 && is_deep
    }

    /// Whether each step of depth would touch another cache line, for several panels.
    fn packs_a(&self) -> bool {
        self.a_steps[2] >= T::LINE && self.columns > self.gemm.tile_columns && self.depth > 8
    }

    /// Reading `b` in place takes whole vectors.
    fn packs_b(&self) -> bool {
        self.rows > IN_PLACE_ROWS
            || self.b_steps[2] != 1
            || !self.columns.is_multiple_of(self.gemm.lanes)
    }

    fn most_depth(&self) -> usize {
        if self.packs_b() { MAX_DEPTH } else { IN_PLACE_DEPTH }
    }

    fn dots(&self, index: usize, columns: Range<usize>) {
        // A few columns at a time, which later rows then find in the cache.
        for first in columns.clone().step_by(8) {
            for row in 0..self.rows {
                let dots = Dots {
                    a: self.a + index * self.a_steps[0] + row * self.a_steps[1],
                    depth: self.depth,
                    b: self.b + index * self.b_steps[0] + first * self.b_steps[2],
                    b_step: self.b_steps[2],
                    columns: 8.min(columns.end - first),
                    bias: self.bias.map(|bias| bias + first),
                    c: self.c + (index * self.rows + row) * self.columns + first,
                };
                // SAFETY: the row and columns lie within the views, and this task alone has them.
                unsafe { (self.gemm.dot)(&dots) };
            }
        }
    }

    fn block(
        &self,
        index: usize,
        rows: Range<usize>,
        columns: Range<usize>,
        (b_scratch, a_scratch): (&mut [T], &mut [T]),
    ) {
        let (gemm, width) = (&self.gemm, self.gemm.tile_columns);
        let ([a_batch, a_row, a_depth], [b_batch, b_depth, b_column]) =
            (self.a_steps, self.b_steps);
        let c_rows = strided(rows.len().min(BLOCK_ROWS), self.columns);
        let (row_step, depth_step) =
            if self.packs_a() { (1, odd_lines::<T>(c_rows.len())) } else { (a_row, a_depth) };
        let a_rows = strided(c_rows.len(), row_step);
        let offsets = strided(self.depth.min(MAX_DEPTH), depth_step);
        for depth in even_blocks(self.depth, self.most_depth()) {
            let mut b = self.b + index * b_batch + depth.start * b_depth + columns.start * b_column;
            let (mut b_step, mut b_panel_step) = (b_depth, width);
            if self.packs_b() {
                let from = std::mem::replace(&mut b, Ptr::to_mut(b_scratch));
                (b_step, b_panel_step) = (width, odd_lines::<T>(depth.len() * width));
                let rows = Dim::new(depth.len(), b_depth, width);
                // SAFETY: the block lies within `b`, and `run` made room for its panels.
                unsafe {
                    gemm.pack(from, b, rows, Dim::new(columns.len(), b_column, b_panel_step))
                };
            }
            for first in rows.clone().step_by(BLOCK_ROWS) {
                let count = BLOCK_ROWS.min(rows.end - first);
                let mut a = self.a + index * a_batch + first * a_row + depth.start * a_depth;
                if self.packs_a() {
                    let dims = [
                        Dim::ONE,
                        Dim::new(depth.len(), a_depth, depth_step),
                        Dim::new(count, a_row, 1),
                    ];
                    let from = std::mem::replace(&mut a, Ptr::to_mut(a_scratch));
                    // SAFETY: the block lies within `a`, and `run` made room for it.
                    unsafe { gemm.rearrange(from, a, dims) };
                }
                let product = Product {
                    a,
                    a_rows: &a_rows[..count],
                    depth: &offsets[..depth.len()],
                    in_fours: depth_step == 1,
                    b,
                    b_step,
                    b_panel_step,
                    columns: columns.len(),
                    c: self.c + (index * self.rows + first) * self.columns + columns.start,
                    c_rows: &c_rows[..count],
                    c_panel_step: width,
                    epilogue: &Epilogue::NONE,
                    start: Start::of_block(self.bias, depth.start, columns.start),
                    ahead: &[],
                };
                // SAFETY: the operands are as laid out above, and this task alone has the results.
                unsafe { (gemm.multiply)(&product) };
            }
        }
    }
}
