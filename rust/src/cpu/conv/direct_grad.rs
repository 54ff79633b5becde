//! The weight gradient as an implicit GEMM: rows are taps times input channels, depth is pixels,
//! and columns are output channels. It takes every geometry of one correlation.

use std::ops::Range;

use super::blocks::{Block, Blocks};
use super::job::{Job, run_tasks};
use super::partial_sums::{PartialSums, parts_for};
use super::window::{Runs, Staging, inputs_of, list_ahead};
use crate::base::Result;
use crate::cpu::gemm::{
    Dim, Epilogue, Offsets, Product, RowSum, Start, busy_threads, share_in_units, wanted_tasks,
};
use crate::cpu::lookahead::Lookahead;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::share;

/// The most pixels that are summed at once, and the elements that their copies may take.
const BLOCK_ELEMENTS: usize = 28 << 10;
const BLOCK_PIXELS: usize = 160;
/// Rows and columns of a task's sums, which stay in the second-level cache.
const TASK_ROWS: usize = 320;
const TASK_COLUMNS: usize = 128;
/// Pixels that pay for one more copy of the sums.
const PART_PIXELS: usize = 384;

/// Returns whether every result is finite.
pub fn run<T: Float>(job: &Job<T>) -> Result<bool> {
    let (geometry, panels, width) = (job.geometry, job.panels(), job.panel_width());
    let input_unit = T::LINE;
    let input_parts =
        geometry.inputs.div_ceil(TASK_ROWS.div_ceil(geometry.taps()).next_multiple_of(input_unit));
    let most_inputs = share_in_units(geometry.inputs, input_unit, 0, input_parts).len();
    let columns = (TASK_ROWS * TASK_COLUMNS / (most_inputs * geometry.taps()))
        .clamp(TASK_COLUMNS, 4 * TASK_COLUMNS);
    let output_parts = panels.div_ceil(columns / job.gemm.tile_columns);
    let pixel_len = most_inputs + panels.div_ceil(output_parts) * width;
    let blocks = Blocks::new(geometry.grid(), (BLOCK_ELEMENTS / pixel_len).clamp(48, BLOCK_PIXELS));
    let weight_blocks = geometry.groups * input_parts * output_parts;
    let units = blocks.count().min(geometry.pixels() / PART_PIXELS);
    let work = geometry
        .pixels()
        .saturating_mul(geometry.groups * geometry.taps() * geometry.inputs * panels * width);
    let parts = parts_for(work, weight_blocks, units);
    let sums = PartialSums::new(job, parts)?;

    // The sums are cut. Smaller weight blocks for idle threads leave their bits alone.
    let more =
        |weight_blocks: usize| busy_threads(work).div_ceil(parts * geometry.groups * weight_blocks);
    let input_parts =
        (input_parts * more(input_parts * output_parts)).min(geometry.inputs.div_ceil(input_unit));
    let output_parts = (output_parts * more(input_parts * output_parts)).min(panels);
    let weight_blocks = geometry.groups * input_parts * output_parts;

    let pixel_step = if most_inputs > T::LINE { odd_lines::<T>(most_inputs) } else { most_inputs };
    let staging = Staging::new(geometry.axes(), blocks.largest(), pixel_step);
    let panel_step = odd_lines::<T>(blocks.largest().iter().product::<usize>() * width);
    let packed_len = panels.div_ceil(output_parts) * panel_step;
    let run_task = |task: usize, scratch: &mut [T]| {
        let (part, weight_block) = (task / weight_blocks, task % weight_blocks);
        let (packed, staged) = scratch.split_at_mut(packed_len);
        let task = Task {
            job,
            sums: &sums,
            staging: &staging,
            part,
            group: weight_block / input_parts / output_parts,
            panels: share(panels, weight_block / input_parts % output_parts, output_parts),
            inputs: share_in_units(
                geometry.inputs,
                input_unit,
                weight_block % input_parts,
                input_parts,
            ),
            packed: Ptr::to_mut(packed),
            panel_step,
            staged: Ptr::to_mut(staged),
        };
        task.run(share(blocks.count(), part, parts).map(|index| blocks.get(index)));
    };
    run_tasks(
        wanted_tasks(work),
        parts * weight_blocks,
        packed_len.saturating_add(staging.len()),
        &run_task,
    )?;
    Ok(sums.finish())
}

/// One part of the sums of some weights.
struct Task<'a, T> {
    job: &'a Job<'a, T>,
    sums: &'a PartialSums<'a, T>,
    staging: &'a Staging<'a>,
    part: usize,
    group: usize,
    panels: Range<usize>,
    inputs: Range<usize>,
    /// Room for a block of the target's gradient, in panels.
    packed: Ptr<T>,
    panel_step: usize,
    /// Room for a block's inputs.
    staged: Ptr<T>,
}

impl<T: Float> Task<'_, T> {
    fn run(&self, blocks: impl Iterator<Item = Block>) {
        let Self { job, sums, staging, inputs, .. } = self;
        let (geometry, gemm, width) = (job.geometry, &job.gemm, job.panel_width());
        let (axes @ [y, x], window) = (geometry.axes(), staging.window(self.staged));
        let (mut a_rows, mut c_rows, mut depth) = (Offsets::new(), Offsets::new(), Offsets::new());
        for i in 0..y.taps {
            for j in 0..x.taps {
                let first = i * window.slot_steps[0] + j * window.slot_steps[1];
                a_rows.extend(first..first + inputs.len());
                let tap = geometry.tap_in(axes, [i, j]) * sums.tap_step;
                c_rows.extend(inputs.clone().map(|input| tap + input * width));
            }
        }
        let source = (job.source + self.group * geometry.inputs + inputs.start, &geometry.source);
        let (mut blocks, mut ahead) = (blocks.enumerate().peekable(), Runs::new());
        while let Some((index, block)) = blocks.next() {
            ahead.clear();
            if let Some((_, next)) = blocks.peek().filter(|_| !Lookahead::new().is_open()) {
                self.list_ahead(next, &mut ahead);
            }
            // SAFETY: the channels exist, and `staged` has room for any block.
            unsafe { staging.copy(gemm, source, inputs.len(), &block, self.staged) };
            self.pack_gradient(&block);
            block.list_offsets(window.output_steps, &mut depth);
            let product = Product {
                a: window.origin,
                a_rows: &a_rows,
                depth: &depth,
                in_fours: false,
                b: self.packed,
                b_step: width,
                b_panel_step: self.panel_step,
                columns: job.outputs_of(self.panels.clone()).len().next_multiple_of(gemm.lanes),
                c: sums.panel(self.part, self.group, self.panels.start),
                c_rows: &c_rows,
                c_panel_step: sums.panel_step,
                epilogue: &Epilogue::NONE,
                start: Start::of_block(None, index, 0),
                ahead: &ahead,
            };
            // SAFETY: both operands were just copied, and these sums are this task's alone.
            unsafe { (gemm.multiply)(&product) };
        }
    }

    /// What a block will read, where this task takes most channels of a pixel.
    fn list_ahead(&self, block: &Block, runs: &mut Runs<T>) {
        let (job, geometry) = (self.job, self.job.geometry);
        if 2 * job.outputs_of(self.panels.clone()).len() >= geometry.target.channels {
            list_ahead(job.target, &geometry.target, block, runs);
        }
        if 2 * self.inputs.len() >= geometry.source.channels
            && let Some(inputs) = inputs_of(&geometry.source, geometry.axes(), block)
        {
            list_ahead(job.source, &geometry.source, &inputs, runs);
        }
    }

    /// Packs a block of the target's gradient, and adds it to the bias gradient.
    fn pack_gradient(&self, block: &Block) {
        let (job, gemm, width) = (self.job, &self.job.gemm, self.job.panel_width());
        let outputs = job.outputs_of(self.panels.clone());
        let first_channel = self.group * job.geometry.outputs + outputs.start;
        let (first_pixel, steps) = job.geometry.placement(job.geometry.axes());
        let from = job.target + first_pixel + block.corner(steps) + first_channel;
        let [images, mut rows, mut columns] = block.size();
        if steps[1] == columns * steps[2] {
            columns *= std::mem::replace(&mut rows, 1);
        }
        let (pixels, channels) =
            (Dim::new(columns, steps[2], width), Dim::new(outputs.len(), 1, self.panel_step));
        for image in 0..images {
            for row in 0..rows {
                let to = self.packed + (image * rows + row) * columns * width;
                // SAFETY: the block lies within the target, and `packed` has room for any block.
                unsafe {
                    gemm.pack(from + image * steps[0] + row * steps[1], to, pixels, channels)
                };
            }
        }
        if job.bias.is_some() && self.inputs.start == 0 {
            for (panel, first) in (0..outputs.len()).step_by(width).enumerate() {
                let sum = RowSum {
                    from: self.packed + panel * self.panel_step,
                    rows: images * rows * columns,
                    step: width,
                    len: width.min(outputs.len() - first),
                    to: self.sums.bias(self.part) + first_channel + first,
                };
                // SAFETY: only the task with the first inputs has these channels of this part.
                unsafe { (gemm.add_rows)(&sum) };
            }
        }
    }
}
