//! The weight gradient of a layer with one tap for each pixel, which is a plain product: rows are
//! output channels, depth is pixels, and columns are input channels. The target's gradient and the
//! sums keep their own layouts, so nothing is transposed.

use std::ops::Range;

use super::geometry::Geometry;
use super::job::{Job, MOVE_WORK, run_tasks};
use super::partial_sums::parts_for;
use crate::base::Result;
use crate::cpu::gemm::{
    Dim, Epilogue, PrefetchRun, Product, RowSum, Start, TILE_ROWS, busy_threads, even_blocks,
    share_in_units, strided, wanted_tasks,
};
use crate::cpu::lookahead::Lookahead;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, cache_sets, odd_lines};
use crate::cpu::threads::{for_each, share};

/// The most pixels that are summed at once.
pub const BLOCK_PIXELS: usize = 192;
/// Rows and columns of a task's sums, which stay in the second-level cache.
const TASK_ROWS: usize = 192;
const TASK_COLUMNS: usize = 256;
/// Pixels that pay for one more copy of the sums.
const PART_PIXELS: usize = 384;

/// Whether all pixels form one row, in the source as in the target.
pub fn accepts(geometry: &Geometry) -> bool {
    let [_, x] = geometry.axes();
    geometry.taps() == 1
        && geometry.pixels() == x.outputs
        && (x.start, x.stride) == (0, 1)
        && geometry.source.size == geometry.target.size
        && geometry.axes()[0].start == 0
}

/// Whether pixels that are `step` apart are worth a copy, before so many panels each read them.
fn crowds_the_cache<T>(step: usize, panels: usize) -> bool {
    panels >= 2 * cache_sets::<T>(step)
}

/// The weights of one output must lie side by side.
pub fn run<T: Float>(job: &Job<T>) -> Result<()> {
    let Geometry { groups, inputs, outputs, .. } = *job.geometry;
    let (pixels, work, width) = (job.geometry.pixels(), job.geometry.work(), job.gemm.tile_columns);
    let (mut down, mut across) = (outputs.div_ceil(TASK_ROWS), inputs.div_ceil(TASK_COLUMNS));
    let parts = parts_for(work, groups * down * across, pixels / PART_PIXELS);
    let part_len = odd_lines::<T>(job.geometry.weights());
    let mut memory = Buffer::<T>::new((parts - 1).saturating_mul(part_len))?;
    let later = Ptr::to_mut(&mut memory);

    // The sums are cut. Smaller weight blocks leave their bits alone, but each packs the source again,
    // so they are only for idle threads.
    let (wanted, threads) = (wanted_tasks(work), busy_threads(work));
    down = down.max(threads.div_ceil(parts * groups * across).min(outputs / (8 * TILE_ROWS)));
    // Narrow blocks read the target's gradient again, so they are the last resort.
    let more = threads.div_ceil(parts * groups * down);
    across = across.max(more.min(inputs.div_ceil(width)));
    let weight_blocks = groups * down * across;
    let panel_step = odd_lines::<T>(pixels.min(BLOCK_PIXELS).next_multiple_of(4) * width);
    let panels = inputs.min(TASK_COLUMNS).div_ceil(width);
    let packed_len = panels * panel_step;
    let staged_step = odd_lines::<T>(share_in_units(outputs, TILE_ROWS, 0, down).len());
    let is_staged = crowds_the_cache::<T>(job.geometry.target.step, panels);
    let staged_len = if is_staged { pixels.min(BLOCK_PIXELS) * staged_step } else { 0 };
    run_tasks(wanted, parts * weight_blocks, packed_len + staged_len, &|task, scratch| {
        let (packed, staged) = scratch.split_at_mut(packed_len);
        let (part, group) = (task / weight_blocks, task % weight_blocks / down / across);
        let (sums, row_step) = match part {
            0 => (job.group(group).weights.first, job.weights.output_step),
            _ => (later + (part - 1) * part_len + group * outputs * inputs, inputs),
        };
        let weight_block = Task {
            job: &job.group(group),
            outputs: share_in_units(outputs, TILE_ROWS, task / across % down, down),
            inputs: share_in_units(inputs, width, task % across, across),
            sums: (sums, row_step),
            packed: (Ptr::to_mut(packed), panel_step),
            staged: is_staged.then(|| (Ptr::to_mut(staged), staged_step)),
        };
        weight_block.run(share(pixels, part, parts));
    })?;

    let (rows, tasks) = (groups * outputs, wanted_tasks(memory.len() * MOVE_WORK));
    for_each(if parts > 1 { tasks } else { 0 }, |task| {
        for row in share(rows, task, tasks) {
            let to =
                job.group(row / outputs).weights.first + row % outputs * job.weights.output_step;
            let sum = RowSum {
                from: later + row * inputs,
                rows: parts - 1,
                step: part_len,
                len: inputs,
                to,
            };
            // SAFETY: every later part has this row, and each task has its own rows of the weights.
            unsafe { (job.gemm.add_rows)(&sum) };
        }
    });
    Ok(())
}

/// One part of the sums of some weights of a job's first group.
struct Task<'a, T> {
    job: &'a Job<'a, T>,
    outputs: Range<usize>,
    inputs: Range<usize>,
    /// The sums of the group, and the step between their rows.
    sums: (Ptr<T>, usize),
    /// Room for a block of the source, and the step between its panels.
    packed: (Ptr<T>, usize),
    /// Room for a block of the target's gradient if that is copied, and the step between its pixels.
    staged: Option<(Ptr<T>, usize)>,
}

impl<T: Float> Task<'_, T> {
    fn run(&self, pixels: Range<usize>) {
        let Self {
            job,
            outputs,
            inputs,
            sums: (sums, row_step),
            packed: (packed, panel_step),
            staged,
        } = self;
        let (gemm, source, target) = (&job.gemm, &job.geometry.source, &job.geometry.target);
        let (a_rows, c_rows) = (strided(outputs.len(), 1), strided(outputs.len(), *row_step));
        let a_step = staged.map_or(target.step, |(_, step)| step);
        let depth = strided(pixels.len().min(BLOCK_PIXELS), a_step);
        // A panel in place must end with a whole vector, and its rows must not crowd a cache set.
        let is_packed =
            !inputs.len().is_multiple_of(gemm.lanes) || source.step > 2 * gemm.tile_columns;
        let is_fetched = Lookahead::new().is_open();
        for block in even_blocks(pixels.len(), BLOCK_PIXELS) {
            let first = pixels.start + block.start;
            let (mut b, mut b_steps) =
                (job.source + first * source.step + inputs.start, [source.step, gemm.tile_columns]);
            if is_packed {
                b_steps = [gemm.panel_width(inputs.len()), *panel_step];
                let rows = Dim::new(block.len(), source.step, b_steps[0]);
                // SAFETY: the block lies within the source, and `packed` has room for any block.
                unsafe { gemm.pack(b, *packed, rows, Dim::new(inputs.len(), 1, *panel_step)) };
                b = *packed;
            }
            let mut a = job.target + first * target.step + outputs.start;
            if let Some((room, _)) = *staged {
                let rows = Dim::new(block.len(), target.step, a_step);
                // SAFETY: the block lies within the target, and there is room for any block.
                unsafe { gemm.rearrange(a, room, [Dim::ONE, rows, Dim::new(outputs.len(), 1, 1)]) };
                a = room;
            }
            // The next block is fetched where this task takes most channels of a pixel.
            let next = |image: Ptr<T>, step: usize, taken: usize| {
                let count =
                    if is_fetched || 2 * taken < step { 0 } else { pixels.len() - block.end };
                PrefetchRun {
                    from: image + (first + block.len()) * step,
                    len: count.min(block.len()) * step,
                }
            };
            let ahead = [
                next(job.source, source.step, inputs.len()),
                next(job.target, target.step, outputs.len()),
            ];
            let product = Product {
                a,
                a_rows: &a_rows,
                depth: &depth[..block.len()],
                in_fours: false,
                b,
                b_step: b_steps[0],
                b_panel_step: b_steps[1],
                columns: inputs.len(),
                c: *sums + outputs.start * row_step + inputs.start,
                c_rows: &c_rows,
                c_panel_step: gemm.tile_columns,
                epilogue: &Epilogue::NONE,
                start: Start::of_block(None, block.start, 0),
                ahead: &ahead[usize::from(ahead[0].len == 0)..1 + usize::from(ahead[1].len > 0)],
            };
            // SAFETY: both blocks lie within their images, and these sums are this task's alone.
            unsafe { (gemm.multiply)(&product) };
        }
    }
}
