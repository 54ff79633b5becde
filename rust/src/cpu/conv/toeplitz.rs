//! For wide kernels with few input channels, such as FIR filters and the first layers of networks.
//!
//! A cell of neighbouring pixels acts as one pixel with more channels. The kernel becomes a shorter
//! one of block-Toeplitz matrices, which any other algorithm can run with full vectors. Its zeros
//! meet inputs outside their windows, so a value that is not finite spreads, and is reported.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use smallvec::smallvec;

use super::geometry::{Axis, Geometry, Image, inside};
use super::job::{Form, Job, MOVE_WORK, Weights};
use super::plan::Pass;
use crate::backend::PackedWeights;
use crate::base::Result;
use crate::cpu::gemm::{Dim, wanted_tasks};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr};
use crate::cpu::threads::{for_each, share};

/// The sizes of cell that are worth a look: those that fill the vectors of the source or a tile of
/// the target, and 1, which only turns the stride into channels.
pub fn cells(forward: &Geometry, lanes: usize, tile_columns: usize) -> impl Iterator<Item = usize> {
    let [_, x] = forward.axes();
    let accepts =
        x.dilation == 1 && x.stride < x.taps && forward.inputs < lanes && !forward.has_gaps();
    let (inputs, outputs) = (x.stride * forward.inputs, forward.outputs);
    let mut cells = vec![
        1,
        lanes / inputs,
        2 * lanes / inputs,
        tile_columns / outputs,
        2 * tile_columns / outputs,
    ];
    cells.retain(|&cell| accepts && cell * x.stride > 1 && cell <= 4 * x.taps);
    cells.sort();
    cells.dedup();
    cells.into_iter()
}

/// The forward pass on cells of `cell` outputs.
pub fn folded(forward: &Geometry, cell: usize) -> Geometry {
    let [y, x] = forward.axes();
    let (cells, taps) = (x.outputs.div_ceil(cell), x.span(cell).div_ceil(cell * x.stride));
    let (inputs, outputs) = (cell * x.stride * forward.inputs, cell * forward.outputs);
    Geometry {
        inputs,
        outputs,
        kernel: [y.taps, taps],
        source: Image::dense([forward.source.size[0], cells + taps - 1], forward.groups * inputs),
        target: Image::dense([y.outputs, cells], forward.groups * outputs),
        phases: [smallvec![*y], smallvec![Axis { outputs: cells, taps, ..Axis::UNIT }]],
        ..*forward
    }
}

/// Runs a pass of a forward job, with `run_folded` for the pass on cells. A weight gradient leaves
/// out that of the bias. Returns whether every result is finite.
pub fn run<T: Float>(
    job: &Job<T>,
    pass: Pass,
    cell: usize,
    run_folded: &dyn Fn(&Job<T>) -> Result<()>,
) -> Result<bool> {
    let (geometry, [_, x]) = (job.geometry, job.geometry.axes());
    let inner = folded(geometry, cell);
    let source = Cells::new(job, (job.source, &geometry.source), &inner.source, x.start)?;
    let target = Cells::new(job, (job.target, &geometry.target), &inner.target, 0)?;
    let zeros = || Buffer::filled(inner.weights(), T::ZERO);
    let fold_weights = || {
        let mut weights = zeros()?;
        // SAFETY: `each_weight` names weights of the job.
        each_weight(job, &inner, |_, weight, index| weights[index] = unsafe { weight.read() });
        // Their packed forms are kept with them, since the keys of those do not name the cell.
        Ok((weights, PackedWeights::default()))
    };
    let (mut gradient, mut held) = (None, None);
    let (first, kept) = if pass == Pass::WeightGrad {
        (Ptr::to_mut(gradient.insert(zeros()?)), None)
    } else {
        let (weights, forms) = &**held.insert(job.packed(Form::Toeplitz, &[cell], fold_weights)?);
        (Ptr::to(weights), job.kept.map(|_| forms))
    };
    if pass != Pass::InputGrad {
        source.fold();
    }
    if pass != Pass::Forward {
        target.fold();
    }
    let result = if pass == Pass::InputGrad { &source } else { &target };
    let mut bias = job
        .bias
        .filter(|_| pass != Pass::WeightGrad)
        .map(|bias| result.fold_bias(bias))
        .transpose()?;

    let steps =
        [inner.outputs * inner.inputs * inner.taps(), inner.inputs * inner.taps(), inner.taps()];
    let [group_step, output_step, input_step] = steps;
    let folded_weights = Weights { first, group_step, output_step, input_step, tap_step: 1 };
    let images = [source.cells, target.cells];
    let bias = bias.as_mut().map(|bias| Ptr::to_mut(bias));
    // SAFETY: the buffers were made for this geometry.
    let mut folded_job = unsafe { Job::new(job.isa, &inner, images, folded_weights, bias) };
    folded_job.kept = kept;
    run_folded(&folded_job)?;

    let Some(gradient) = gradient else { return Ok(result.unfold()) };
    // SAFETY: `each_weight` names weights of the job, which are its to write.
    each_weight(job, &inner, |place, weight, index| unsafe {
        weight.write(if place == 0 { gradient[index] } else { weight.read() + gradient[index] });
    });
    Ok(job.gemm.all_finite(&gradient))
}

/// Calls `visit(place in the cell, weight, index)` for each copy of a weight among the folded ones.
fn each_weight<T: Float>(
    job: &Job<T>,
    inner: &Geometry,
    mut visit: impl FnMut(usize, Ptr<T>, usize),
) {
    let Geometry { groups, inputs, outputs, kernel: [height, width], .. } = *job.geometry;
    let (weights, stride, cell) =
        (job.weights, job.geometry.axes()[1].stride, inner.outputs / outputs);
    for filter in 0..groups * inner.outputs {
        let (group, place, output) =
            (filter / inner.outputs, filter / outputs % cell, filter % outputs);
        for input in 0..inputs {
            let mut weight = weights.first
                + group * weights.group_step
                + output * weights.output_step
                + input * weights.input_step;
            for row in 0..height {
                let (mut tap, mut pixel) = (0, place * stride);
                for _ in 0..width {
                    let channel = filter * inner.inputs + pixel * inputs + input;
                    visit(place, weight, (channel * height + row) * inner.kernel[1] + tap);
                    weight = weight + weights.tap_step;
                    (tap, pixel) =
                        if pixel + 1 < cell * stride { (tap, pixel + 1) } else { (tap + 1, 0) };
                }
            }
        }
    }
}

/// An image, and its copy as `[row][cell][group][pixel][channel]` with the padding written out.
struct Cells<'a, T> {
    job: &'a Job<'a, T>,
    pixels: Ptr<T>,
    image: &'a Image,
    folded: &'a Image,
    /// The column of the image at which the first cell starts.
    start: isize,
    cells: Ptr<T>,
    /// None if the image has the layout of its cells already.
    memory: Option<Buffer<T>>,
}

impl<'a, T: Float> Cells<'a, T> {
    fn new(
        job: &'a Job<T>,
        (pixels, image): (Ptr<T>, &'a Image),
        folded: &'a Image,
        start: isize,
    ) -> Result<Self> {
        let keeps_order = job.geometry.groups == 1 || folded.channels == image.channels;
        let is_folded = start == 0 && folded.steps()[1] == image.steps()[1] && keeps_order;
        let len = job.geometry.batch.saturating_mul(folded.steps()[0]);
        let mut memory = (!is_folded).then(|| Buffer::new(len)).transpose()?;
        let cells = memory.as_mut().map_or(pixels, |memory| Ptr::to_mut(memory));
        Ok(Self { job, pixels, image, folded, start, cells, memory })
    }

    fn fold_bias(&self, bias: Ptr<T>) -> Result<Buffer<T>> {
        let (groups, mut folded) = (self.job.geometry.groups, Buffer::new(self.folded.channels)?);
        let (each, cell) =
            (self.image.channels / groups, self.folded.channels / self.image.channels);
        let dims =
            [Dim::new(groups, each, cell * each), Dim::new(cell, 0, each), Dim::new(each, 1, 1)];
        // SAFETY: the bias has one value for each channel of the image.
        unsafe { self.job.gemm.rearrange(bias, Ptr::to_mut(&mut folded), dims) };
        Ok(folded)
    }

    /// Calls `visit(pixels, cells, dims)` for blocks that together are the pixels that both have,
    /// and `prepare` before that for each row of cells.
    fn each_copy(
        &self,
        prepare: impl Fn(Ptr<T>, usize) + Sync,
        visit: impl Fn(Ptr<T>, Ptr<T>, [Dim; 3]) + Sync,
    ) {
        let Self { job, pixels, image, folded, start, cells, .. } = *self;
        let (groups, rows) = (job.geometry.groups, job.geometry.batch * image.size[0]);
        let (each, cell) = (image.channels / groups, folded.channels / image.channels);
        let tasks = wanted_tasks((rows * folded.steps()[1]).saturating_mul(MOVE_WORK)).min(rows);
        let live = inside(start, 1, folded.size[1] * cell, image.size[1]);
        for_each(tasks, |task| {
            for row in share(rows, task, tasks) {
                let (pixels, cells) =
                    (pixels + row * image.steps()[1], cells + row * folded.steps()[1]);
                prepare(cells, folded.steps()[1]);
                let mut at = live.start;
                while at < live.end && self.memory.is_some() {
                    let whole = if at.is_multiple_of(cell) { (live.end - at) / cell } else { 0 };
                    let (count, len) = if whole > 0 {
                        (whole, cell)
                    } else {
                        (1, (cell - at % cell).min(live.end - at))
                    };
                    let dims = [
                        Dim::new(count, folded.channels, folded.channels),
                        Dim::new(len, image.channels, each),
                        Dim::new(each, 1, 1),
                    ];
                    let from = pixels + start.wrapping_add_unsigned(at) as usize * image.channels;
                    let to = cells + at / cell * folded.channels + at % cell * each;
                    (0..groups).for_each(|group| {
                        visit(from + group * each, to + group * cell * each, dims)
                    });
                    at += count * len;
                }
            }
        });
    }

    fn fold(&self) {
        if self.memory.is_none() {
            return;
        }
        let gemm = self.job.gemm;
        // SAFETY: `each_copy` names blocks of the image and of the cells, each row to one task.
        self.each_copy(
            |row, len| unsafe { row.clear(len) },
            |pixels, cells, dims| unsafe { gemm.rearrange(pixels, cells, dims) },
        );
    }

    /// Returns whether every value is finite.
    fn unfold(&self) -> bool {
        let (gemm, finite) = (self.job.gemm, AtomicBool::new(true));
        let check = |row, len| {
            // SAFETY: `each_copy` names a row of cells.
            if !unsafe { (gemm.is_finite)(row, &[Dim::ONE, Dim::ONE, Dim::new(len, 1, 0)]) } {
                finite.store(false, Relaxed);
            }
        };
        // SAFETY: as in `fold`, and the image is the job's to write.
        self.each_copy(check, |pixels, cells, dims| unsafe {
            gemm.rearrange(cells, pixels, dims.map(Dim::reversed))
        });
        finite.into_inner()
    }
}
