//! Implicit GEMM: rows are output pixels, depth is taps times input channels, and columns are
//! output channels. It takes every geometry, and sums an output the same way wherever that lies.

use std::ops::Range;

use super::blocks::{Block, Blocks};
use super::geometry::Axis;
use super::job::{Form, Job, MOVE_WORK, WeightBlock, run_tasks};
use super::window::{Staging, Window};
use crate::base::Result;
use crate::cpu::gemm::{
    Epilogue, MAX_DEPTH, MAX_ROWS, Offsets, PrefetchRun, Product, Start, TILE_ROWS, even_blocks,
    wanted_tasks,
};
use crate::cpu::lookahead::{self, Lookahead};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr};
use crate::cpu::threads::{for_each_with_scratch, leaves_threads_idle, num_threads, share};

/// Pixels of a task, whose inputs then stay in the second-level cache.
const BLOCK_PIXELS: usize = 192;
/// Pixels that are finished at once if the weights are small.
const FEW_PIXELS: usize = 4 * TILE_ROWS;
/// Packed weights that stay in the first-level cache, and in the second.
const SMALL_WEIGHTS: usize = 16 << 10;
const TASK_WEIGHTS: usize = 48 << 10;

pub fn run<T: Float>(job: &Job<T>) -> Result<()> {
    let (geometry, panels) = (job.geometry, job.panels());
    let (groups, grid) = (geometry.groups, geometry.grid());
    let packing = Packing::new(job);
    let panel_len = packing.panel_len;
    let wanted =
        wanted_tasks((geometry.pixels() + MOVE_WORK).saturating_mul(groups * panels * panel_len));

    // With few pixels each task packs the weights that it uses, which then never leave its cache.
    // If they are packed already, and the lesser part, a thread rather keeps to its own pixels from
    // layer to layer.
    let (pixels, weights) = (geometry.pixels(), panels * panel_len);
    let stays_local = job.kept.is_some()
        && pixels <= MAX_ROWS
        && weights <= pixels * (geometry.inputs + geometry.outputs);
    let wanted = if stays_local { wanted.min(num_threads()) } else { wanted };
    let is_uneven =
        job.kept.is_some() && pixels >= MAX_ROWS / 2 && leaves_threads_idle(groups * panels);
    let shares_panels = groups * panels >= wanted / 2 && !stays_local && !is_uneven;
    let few_pixels = pixels <= MAX_ROWS && (wanted == 1 || shares_panels);
    // Little work for each pixel takes more pixels to repay the setting up of a block.
    let most = if weights <= SMALL_WEIGHTS { 2 * BLOCK_PIXELS } else { BLOCK_PIXELS };
    let blocks = if few_pixels {
        Blocks::new(grid, MAX_ROWS)
    } else if wanted == 1 {
        Blocks::new(grid, most)
    } else {
        Blocks::balanced(grid, most, groups, 2 * TILE_ROWS)
    };
    let mut parts = wanted.div_ceil(groups * blocks.count());
    if few_pixels {
        parts = parts.max(weights.div_ceil(TASK_WEIGHTS));
    }
    let parts = parts.min(panels);
    let packs_its_own = few_pixels && job.kept.is_none();
    let shared = (!packs_its_own)
        .then(|| job.packed(Form::Panels, &[], || packing.pack_all()))
        .transpose()?;
    let shared = shared.as_ref().map(|buffer| Ptr::to(buffer));
    let own_len = if packs_its_own { panels.div_ceil(parts) * panel_len } else { 0 };
    let staged_len = |axes| {
        let all = Block(grid.map(|len| 0..len)).clip(axes);
        match all.and_then(|all| Window::in_place(job.source, &geometry.source, axes, &all)) {
            Some(_) => 0,
            None => Staging::new(axes, blocks.largest(), geometry.inputs).len(),
        }
    };
    let temporary_len = if packs_its_own { packing.temporary_len } else { 0 };
    let work_len = geometry.correlations().map(staged_len).fold(temporary_len, usize::max);

    let tasks = blocks.count() * groups * parts;
    let run_task = |task: usize, scratch: &mut [T]| {
        let (block, group) = (blocks.get(task / parts / groups), task / parts % groups);
        let mine = share(panels, task % parts, parts);
        let (own, work) = scratch.split_at_mut(own_len);
        let mut packed = match shared {
            Some(shared) => shared + (group * panels + mine.start) * panel_len,
            None => {
                for (panel, to) in mine.clone().zip(own.chunks_mut(panel_len)) {
                    // SAFETY: the chunk is as long as a panel.
                    unsafe { packing.pack(group, panel, Ptr::to_mut(to), work) };
                }
                Ptr::to(own)
            }
        };
        // This thread most likely takes the next part too, so it fetches those weights meanwhile.
        let later = (packs_its_own && mine.end < panels).then(|| {
            let outputs = job.outputs_of(share(panels, task % parts + 1, parts));
            job.memory_of(&WeightBlock { group, outputs, inputs: 0..geometry.inputs })
        });
        let outputs = job.outputs_of(mine);
        lookahead::during(later.unwrap_or_default(), || {
            for axes in geometry.correlations() {
                if let Some(block) = block.clip(axes) {
                    Task { job, axes, group, outputs: &outputs, packed, panel_len }
                        .run(&block, work);
                }
                packed = packed + axes[0].taps * axes[1].taps * geometry.inputs * job.panel_width();
            }
        });
    };
    run_tasks(wanted, tasks, own_len.saturating_add(work_len), &run_task)
}

/// Packs weights as `[group][panel][correlation][tap][input][panel width]`.
struct Packing<'a, T> {
    job: &'a Job<'a, T>,
    panel_len: usize,
    /// Room to sort the taps by correlation; 0 if they are in order already.
    temporary_len: usize,
}

impl<'a, T: Float> Packing<'a, T> {
    const SORTED_AT_ONCE: usize = 8;

    fn new(job: &'a Job<T>) -> Self {
        let (geometry, [y, x]) = (job.geometry, job.geometry.axes());
        let input_len = geometry.taps() * job.panel_width();
        let in_order = [y.taps, x.taps] == geometry.kernel;
        Self {
            job,
            panel_len: geometry.inputs * input_len,
            temporary_len: if in_order { 0 } else { Self::SORTED_AT_ONCE * input_len },
        }
    }

    fn pack_all(&self) -> Result<Buffer<T>> {
        let panels = self.job.panels();
        let count = self.job.geometry.groups * panels;
        let mut packed = Buffer::new(count.saturating_mul(self.panel_len))?;
        let (tasks, to) =
            (wanted_tasks(packed.len() * MOVE_WORK).min(count), Ptr::to_mut(&mut packed));
        for_each_with_scratch(tasks, self.temporary_len, |task, temporary| {
            for index in share(count, task, tasks) {
                let to = to + index * self.panel_len;
                // SAFETY: each index has its own panel of the buffer.
                unsafe { self.pack(index / panels, index % panels, to, temporary) };
            }
        })?;
        Ok(packed)
    }

    /// # Safety
    /// `to` must have room for a panel.
    unsafe fn pack(&self, group: usize, panel: usize, to: Ptr<T>, temporary: &mut [T]) {
        let (job, geometry, width) = (self.job, self.job.geometry, self.job.panel_width());
        let mut weight_block = WeightBlock {
            group,
            outputs: job.outputs_of(panel..panel + 1),
            inputs: 0..geometry.inputs,
        };
        if self.temporary_len == 0 {
            // SAFETY: the caller's promise.
            return unsafe {
                job.gather_weights(&weight_block, to, [geometry.inputs * width, width])
            };
        }
        let temporary = Ptr::to_mut(&mut temporary[..self.temporary_len]);
        for first in (0..geometry.inputs).step_by(Self::SORTED_AT_ONCE) {
            weight_block.inputs = first..geometry.inputs.min(first + Self::SORTED_AT_ONCE);
            let (len, mut to) = (weight_block.inputs.len() * width, to + first * width);
            // SAFETY: `temporary` has room for the weight block, and no tap is in two correlations.
            unsafe {
                job.gather_weights(&weight_block, temporary, [len, width]);
                for axes @ [y, x] in geometry.correlations() {
                    for i in 0..y.taps {
                        for j in 0..x.taps {
                            let tap = geometry.tap_in(axes, [y.slot(i), x.slot(j)]);
                            to.copy_from(temporary + tap * len, len);
                            to = to + geometry.inputs * width;
                        }
                    }
                }
            }
        }
    }
}

/// Some output channels of one correlation.
struct Task<'a, T> {
    job: &'a Job<'a, T>,
    axes: [&'a Axis; 2],
    group: usize,
    outputs: &'a Range<usize>,
    packed: Ptr<T>,
    panel_len: usize,
}

impl<T: Float> Task<'_, T> {
    fn run(&self, block: &Block, scratch: &mut [T]) {
        let Self { job, axes: axes @ [y, x], outputs, panel_len, .. } = *self;
        let (geometry, gemm, width) = (job.geometry, &job.gemm, job.panel_width());
        let source = job.source + self.group * geometry.inputs;
        let in_place = Window::in_place(source, &geometry.source, axes, block);
        let window = in_place.unwrap_or_else(|| {
            let staging = Staging::new(axes, block.size(), geometry.inputs);
            let to = Ptr::to_mut(&mut scratch[..staging.len()]);
            // SAFETY: the group's channels exist, and the slice is as long as the copy.
            unsafe { staging.copy(gemm, (source, &geometry.source), geometry.inputs, block, to) };
            staging.window(to)
        });
        let (first_pixel, target_steps) = geometry.placement(axes);
        let first_channel = self.group * geometry.outputs + outputs.start;
        let target = job.target + first_pixel + block.corner(target_steps) + first_channel;
        let (mut a_rows, mut c_rows, mut offsets) =
            (Offsets::new(), Offsets::new(), Offsets::new());
        block.list_offsets(window.output_steps, &mut a_rows);
        block.list_offsets(target_steps, &mut c_rows);

        // In a tile of a plan, the operands are in the cache already.
        let is_fetched = Lookahead::new().is_open();
        let total = y.taps * x.taps * geometry.inputs;
        for depth in even_blocks(total, MAX_DEPTH) {
            self.list_depth(&window, depth.clone(), &mut offsets);
            let product = Product {
                a: window.origin,
                a_rows: &a_rows,
                depth: &offsets,
                in_fours: geometry.inputs.is_multiple_of(4),
                b: self.packed + depth.start * width,
                b_step: width,
                b_panel_step: panel_len,
                columns: outputs.len(),
                c: target,
                c_rows: &c_rows,
                c_panel_step: width,
                epilogue: if depth.end == total { &job.epilogue } else { &Epilogue::NONE },
                start: Start::of_block(job.bias, depth.start, first_channel),
                ahead: &[],
            };
            if total * outputs.len() <= SMALL_WEIGHTS {
                // The weights stay cached anyway, so finish a few pixels at a time, in the order of
                // memory.
                let few = if outputs.len() > 2 * width { FEW_PIXELS } else { 2 * FEW_PIXELS };
                for (a_rows, c_rows) in a_rows.chunks(few).zip(c_rows.chunks(few)) {
                    let last = a_rows.len() - 1;
                    let after = |first: Ptr<T>, rows: &[usize], step: usize| PrefetchRun {
                        from: first + rows[last] + step,
                        len: few * step,
                    };
                    let newest = window.origin + offsets[0].max(offsets[offsets.len() - 1]);
                    let ahead = [
                        after(target, c_rows, target_steps[2]),
                        after(newest, a_rows, window.output_steps[2]),
                    ];
                    let count = if outputs.len() == target_steps[2] && !is_fetched {
                        1 + usize::from(in_place.is_some())
                    } else {
                        0
                    };
                    // SAFETY: the window holds the block's inputs, and the results are this task's.
                    unsafe {
                        (gemm.multiply)(&Product {
                            a_rows,
                            c_rows,
                            ahead: &ahead[..count],
                            ..product
                        })
                    };
                }
                continue;
            }
            for (panel, first) in (0..outputs.len()).step_by(width).enumerate() {
                let is_last = first + width >= outputs.len();
                let b = product.b + panel * panel_len;
                let next = if is_last { self.packed + depth.end * width } else { b + panel_len };
                let product = Product {
                    b,
                    columns: width.min(outputs.len() - first),
                    c: target + first,
                    start: Start::of_block(job.bias, depth.start, first_channel + first),
                    ahead: &[PrefetchRun { from: next, len: depth.len() * width }],
                    ..product
                };
                // SAFETY: as above.
                unsafe { (gemm.multiply)(&product) };
            }
        }
    }

    /// Lists where the window has each step of depth, in the order of the packed weights.
    fn list_depth(&self, window: &Window<T>, depth: Range<usize>, offsets: &mut Offsets) {
        let ([y, x], inputs) = (self.axes, self.job.geometry.inputs);
        let (mut i, mut j, mut input) = (0, 0, 0);
        if depth.start > 0 {
            let tap = depth.start / inputs;
            (i, j, input) = (tap / x.taps, tap % x.taps, depth.start % inputs);
        }
        offsets.clear();
        while offsets.len() < depth.len() {
            let first = y.slot(i) * window.slot_steps[0] + x.slot(j) * window.slot_steps[1] + input;
            offsets.extend(first..first + (inputs - input).min(depth.len() - offsets.len()));
            (i, j, input) = if j + 1 < x.taps { (i, j + 1, 0) } else { (i + 1, 0, 0) };
        }
    }
}
