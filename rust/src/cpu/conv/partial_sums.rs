//! Weight gradients, summed in parts.
//!
//! Threads that share a weight each sum over their own pixels, and the parts are then added in
//! order. The number of parts follows from the shape alone, so the bits do not depend on threads.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::job::{Job, MOVE_WORK, WeightBlock};
use crate::base::Result;
use crate::cpu::gemm::{Dim, MIN_TASK_WORK, RowSum, wanted_tasks};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::{for_each, share};

/// Tasks that a weight gradient aims at, whatever the number of threads.
pub const TASKS: usize = 32;

/// How many parts to make of `units` of pixels, if the weights alone make `tasks` tasks.
pub fn parts_for(work: usize, tasks: usize, units: usize) -> usize {
    (TASKS.min(work / MIN_TASK_WORK) / tasks).min(units).max(1)
}

/// Each part is `[group][panel][tap][input][panel width]`, and then the bias gradient.
pub struct PartialSums<'a, T> {
    job: &'a Job<'a, T>,
    first: Ptr<T>,
    parts: usize,
    part_len: usize,
    pub panel_step: usize,
    pub tap_step: usize,
    _memory: Buffer<T>,
}

impl<'a, T: Float> PartialSums<'a, T> {
    /// The sums of the weights hold anything, and those of the bias are zero.
    pub fn new(job: &'a Job<T>, parts: usize) -> Result<Self> {
        let geometry = job.geometry;
        let mut tap_step = geometry.inputs * job.panel_width();
        if geometry.inputs >= 16 {
            tap_step = odd_lines::<T>(tap_step);
        }
        let panel_step = geometry.taps() * tap_step;
        let weights_len = (geometry.groups * job.panels()).saturating_mul(panel_step);
        let part_len = odd_lines::<T>(weights_len.saturating_add(geometry.target.channels));
        let mut memory = Buffer::new(parts.saturating_mul(part_len))?;
        for part in memory.chunks_mut(part_len) {
            part[weights_len..].fill(T::ZERO);
        }
        let first = Ptr::to_mut(&mut memory);
        Ok(Self { job, first, parts, part_len, panel_step, tap_step, _memory: memory })
    }

    pub fn panel(&self, part: usize, group: usize, panel: usize) -> Ptr<T> {
        self.first + part * self.part_len + (group * self.job.panels() + panel) * self.panel_step
    }

    pub fn bias(&self, part: usize) -> Ptr<T> {
        self.panel(part, self.job.geometry.groups, 0)
    }

    /// Adds up the parts into the job's weights and bias. Returns whether the weights are finite.
    pub fn finish(self) -> bool {
        let finite = AtomicBool::new(true);
        let (job, geometry) = (self.job, self.job.geometry);
        let (panels, width) = (job.panels(), job.panel_width());
        let inputs_at_once = (4096 / (geometry.taps() * width)).max(1).next_multiple_of(16);
        let chunks = geometry.inputs.div_ceil(inputs_at_once);
        let count = geometry.groups * panels * chunks;
        let tasks = wanted_tasks(self.parts * self.part_len * MOVE_WORK).min(count);
        for_each(tasks, |task| {
            for index in share(count, task, tasks) {
                let (group, panel) = (index / chunks / panels, index / chunks % panels);
                let first = index % chunks * inputs_at_once;
                let inputs = first..geometry.inputs.min(first + inputs_at_once);
                let sums = self.panel(0, group, panel) + first * width;
                if self.parts > 1 {
                    for tap in 0..geometry.taps() {
                        self.add_parts(sums + tap * self.tap_step, inputs.len() * width);
                    }
                }
                let weight_block =
                    WeightBlock { group, outputs: job.outputs_of(panel..panel + 1), inputs };
                // SAFETY: each index has its own weight block, which the sums hold with this step.
                if !unsafe { store_weight_block(job, &weight_block, (sums, self.tap_step)) } {
                    finite.store(false, Relaxed);
                }
            }
        });
        if let Some(bias) = job.bias {
            self.add_parts(self.bias(0), geometry.target.channels);
            // SAFETY: both have one element for each channel of the target.
            unsafe { bias.copy_from(self.bias(0), geometry.target.channels) };
        }
        finite.into_inner()
    }

    /// Adds the later parts to some elements of the first.
    fn add_parts(&self, to: Ptr<T>, len: usize) {
        let step = self.part_len;
        let sum = RowSum { from: to + step, rows: self.parts - 1, step, len, to };
        // SAFETY: every part has these elements, and `finish` gives them to one task.
        unsafe { (self.job.gemm.add_rows)(&sum) };
    }
}

/// Writes a weight block of the gradient from `[tap][input][panel width]`, given with the step
/// between its taps. Returns whether it is finite.
///
/// # Safety
/// As for `Job::scatter_weights`.
pub unsafe fn store_weight_block<T: Float>(
    job: &Job<T>,
    weight_block: &WeightBlock,
    (sums, tap_step): (Ptr<T>, usize),
) -> bool {
    let dims = [
        Dim::new(job.geometry.taps(), tap_step, 0),
        Dim::new(weight_block.inputs.len(), job.panel_width(), 0),
        Dim::new(weight_block.outputs.len(), 1, 0),
    ];
    // SAFETY: the caller's promise.
    unsafe {
        job.scatter_weights(weight_block, sums, [tap_step, job.panel_width()]);
        (job.gemm.is_finite)(sums, &dims)
    }
}

/// Sums the target's gradient over its pixels, into the job's bias.
pub fn bias_grad<T: Float>(job: &Job<T>) -> Result<()> {
    /// Pixels that are summed in a register, and those of a part.
    const RUN: usize = 32;
    const PART: usize = 8 << 10;
    let Some(bias) = job.bias else { return Ok(()) };
    let (pixels, len) = (job.geometry.pixels(), job.geometry.target.channels);
    let parts = parts_for(pixels * len * MOVE_WORK, 1, pixels / RUN).max(pixels / PART);
    let (step, pixel) = (odd_lines::<T>(len), job.geometry.target.step);
    let mut memory = Buffer::filled(parts * step, T::ZERO)?;
    let sums = Ptr::to_mut(&mut memory);
    for_each(parts, |part| {
        let mine = share(pixels, part, parts);
        for first in mine.clone().step_by(RUN) {
            let (from, rows) = (job.target + first * pixel, RUN.min(mine.end - first));
            // SAFETY: the pixels lie within the target, and each task has its own part.
            unsafe {
                (job.gemm.add_rows)(&RowSum {
                    from,
                    rows,
                    step: pixel,
                    len,
                    to: sums + part * step,
                })
            };
        }
    });
    // SAFETY: the bias is the job's to write, and is as long as a part.
    unsafe {
        bias.clear(len);
        (job.gemm.add_rows)(&RowSum { from: sums, rows: parts, step, len, to: bias });
    }
    Ok(())
}
