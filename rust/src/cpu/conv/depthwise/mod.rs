//! Depthwise convolutions and small groups, where a vector holds the channels of whole groups.

mod line;
mod ring;
mod sources;
mod walk;

use std::ops::Range;

use smallvec::SmallVec;

use self::line::{ALIKE, Line, LineKernels, MIXED, QUADS, SOME, Stream, WIDE, WIDE_PIXELS};
use self::ring::RingSize;
use self::sources::{Correlation, Sources};
use self::walk::Walk;
use super::geometry::Geometry;
use super::job::{Form, Job, MOVE_WORK, run_tasks};
use super::partial_sums::parts_for;
use crate::base::Result;
use crate::cpu::gemm::{Dim, RowSum, wanted_tasks};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Permutation, Ptr, odd_lines};
use crate::cpu::threads::share;

/// The most pixels in one part of a weight gradient, which bounds its rounding error.
const PART_PIXELS: usize = 8 << 10;

/// Groups in a vector; 0 if this algorithm cannot take them.
pub fn groups_per_vector(geometry: &Geometry, lanes: usize) -> usize {
    lanes / geometry.inputs.max(geometry.outputs)
}

pub fn run<T: Float>(job: &Job<T>) -> Result<()> {
    let depthwise = Depthwise::new(job);
    let packed = job.packed(Form::Depthwise, &[], || {
        let mut packed = Buffer::filled(depthwise.packed_len(), T::ZERO)?;
        // SAFETY: the buffer has room for the packed weights.
        depthwise.each_copy(Ptr::to_mut(&mut packed), |tensor, packed, dims| unsafe {
            job.gemm.rearrange(tensor, packed, dims)
        });
        Ok(packed)
    })?;
    let packed = Ptr::to(&packed);
    let (units, wanted) = (depthwise.units(), wanted_tasks(depthwise.work()));
    let tasks = wanted.min(units);
    run_tasks::<T>(wanted, tasks, depthwise.scratch_len(), &|task, scratch| {
        let kernels = depthwise.kernels.forward;
        // SAFETY: each task has its own lines of the target.
        unsafe { depthwise.run(share(units, task, tasks), packed, kernels, scratch) };
    })
}

/// Returns whether every result is finite. If not, some may be so wrongly, since a tile that
/// overhangs its line multiplies inputs by zeros.
pub fn run_grad<T: Float>(job: &Job<T>) -> Result<bool> {
    let depthwise = Depthwise::new(job);
    let (units, len, pixels) = (depthwise.units(), depthwise.packed_len(), job.geometry.pixels());
    let parts = parts_for(depthwise.work(), 1, pixels / 128).max(pixels / PART_PIXELS).min(units);
    let mut memory = Buffer::<T>::new(parts.saturating_mul(len))?;
    let sums = Ptr::to_mut(&mut memory);
    let wanted = wanted_tasks(depthwise.work());
    run_tasks::<T>(wanted, parts, depthwise.scratch_len(), &|part, scratch| {
        let (own, kernels) = (sums + part * len, depthwise.kernels.gradient);
        // SAFETY: each task has its own part of the sums.
        unsafe {
            own.clear(len);
            depthwise.run(share(units, part, parts), own, kernels, scratch);
        }
    })?;
    // SAFETY: the parts lie `len` apart, and the weights and bias are the job's to write.
    unsafe {
        (job.gemm.add_rows)(&RowSum {
            from: sums + len,
            rows: parts - 1,
            step: len,
            len,
            to: sums,
        });
        depthwise.each_copy(sums, |tensor, packed, dims| {
            job.gemm.rearrange(packed, tensor, dims.map(Dim::reversed))
        });
    }
    Ok(job.gemm.all_finite(&memory[..len]))
}

/// Packed weights are `[tap][input][vector][lane]`, followed by one more row for the bias.
struct Depthwise<'a, T> {
    job: &'a Job<'a, T>,
    kernels: LineKernels<T>,
    per_vector: usize,
    row_len: usize,
    correlations: Vec<Correlation<'a>>,
    lanes: SmallVec<[Permutation; 4]>,
    ring: Option<RingSize>,
    walk: Walk,
}

impl<'a, T: Float> Depthwise<'a, T> {
    fn new(job: &'a Job<T>) -> Self {
        let (geometry, lanes) = (job.geometry, job.gemm.lanes);
        let per_vector = groups_per_vector(geometry, lanes);
        let row_len = odd_lines::<T>(geometry.groups.div_ceil(per_vector) * lanes);
        let source_lane = |input: usize, lane: usize| {
            ((lane / geometry.outputs).min(per_vector - 1) * geometry.inputs + input) as u32
        };
        let ring = RingSize::for_job(job);
        let walk = if ring.is_some() { Walk::PLAIN } else { Walk::in_place(job) };
        Self {
            job,
            kernels: T::kernels(job.isa),
            per_vector,
            row_len,
            correlations: geometry
                .correlations()
                .map(|axes| Correlation::new(geometry, axes, row_len, walk))
                .collect(),
            lanes: (0..geometry.inputs)
                .map(|input| std::array::from_fn(|lane| source_lane(input, lane)))
                .collect(),
            ring,
            walk,
        }
    }

    fn scratch_len(&self) -> usize {
        Sources::lens(self.job, &self.correlations, self.ring).iter().sum()
    }

    fn packed_len(&self) -> usize {
        (self.job.geometry.taps() * self.job.geometry.inputs + 1) * self.row_len
    }

    fn work(&self) -> usize {
        let geometry = self.job.geometry;
        geometry.pixels().saturating_mul(self.packed_len() + 2 * MOVE_WORK * self.row_len)
    }

    /// Calls `copy(tensor, packed, dims)` for blocks that together are the weights and the bias.
    fn each_copy(&self, packed: Ptr<T>, copy: impl Fn(Ptr<T>, Ptr<T>, [Dim; 3])) {
        let Geometry { groups, inputs, outputs, .. } = *self.job.geometry;
        let (weights, lanes, per_vector) = (self.job.weights, self.job.gemm.lanes, self.per_vector);
        let copy_groups = |from: Ptr<T>, to: Ptr<T>, outer: Dim, step: usize| {
            let (whole, rest) = (groups / per_vector, groups % per_vector);
            copy(
                from,
                to,
                [
                    outer,
                    Dim::new(whole, per_vector * step, lanes),
                    Dim::new(per_vector, step, outputs),
                ],
            );
            copy(
                from + (groups - rest) * step,
                to + whole * lanes,
                [Dim::ONE, outer, Dim::new(rest, step, outputs)],
            );
        };
        let taps = Dim::new(self.job.geometry.taps(), weights.tap_step, inputs * self.row_len);
        for output in 0..outputs {
            for input in 0..inputs {
                let from =
                    weights.first + output * weights.output_step + input * weights.input_step;
                copy_groups(from, packed + input * self.row_len + output, taps, weights.group_step);
            }
            if let Some(bias) = self.job.bias {
                copy_groups(bias + output, packed + taps.len * taps.to + output, Dim::ONE, outputs);
            }
        }
    }

    /// Segments of rows, each with all of its correlations.
    fn units(&self) -> usize {
        let [images, rows, columns] = self.job.geometry.grid();
        images * rows * columns.div_ceil(self.walk.segment)
    }

    /// # Safety
    /// What the kernels write, of those units or of the packed weights, must be the caller's alone.
    unsafe fn run(
        &self,
        units: Range<usize>,
        packed: Ptr<T>,
        kernels: [unsafe fn(&Line<T>); 5],
        scratch: &mut [T],
    ) {
        let (job, geometry) = (self.job, self.job.geometry);
        let mut sources = Sources::new(job, &self.correlations, (self.walk, self.ring), scratch);
        let ([_, rows, columns], per_vector) = (geometry.grid(), self.per_vector);
        let Walk { segment, tile, .. } = self.walk;
        let segments = columns.div_ceil(segment);
        let (whole, rest) = (geometry.groups / per_vector, geometry.groups % per_vector);
        let channels = |used: usize| {
            [geometry.inputs, geometry.outputs].map(|each| [per_vector * each, used * each])
        };
        let map = match (geometry.inputs, geometry.outputs) {
            (1, 1) => ALIKE,
            (2, 2) | (4, 4) => QUADS,
            _ => MIXED,
        };
        let mut next = [
            units.start / segments / rows,
            units.start / segments % rows,
            units.start % segments * segment,
        ];
        for _ in units {
            let at @ [image, row, column] = next;
            next = match (column + segment < columns, row + 1 < rows) {
                (true, _) => [image, row, column + segment],
                (false, true) => [image, row + 1, 0],
                (false, false) => [image + 1, 0, 0],
            };
            for (index, correlation) in self.correlations.iter().enumerate() {
                let [y, x] = correlation.axes;
                if at[1] >= y.outputs || at[2] >= x.outputs {
                    continue;
                }
                let count = segment.min(x.outputs - at[2]);
                let (first, steps) = geometry.placement(correlation.axes);
                let target =
                    job.target + first + at[0] * steps[0] + at[1] * steps[1] + at[2] * steps[2];
                let streams = match self.walk.is_streamed {
                    true => self.streams(correlation, at, target),
                    false => SmallVec::new(),
                };
                let line = Line {
                    sources: sources.of_line((index, correlation), at, count),
                    runs: &correlation.runs,
                    target,
                    target_step: steps[2],
                    count,
                    vectors: [0, whole],
                    weights: packed,
                    bias: packed + (self.packed_len() - self.row_len),
                    channels: channels(per_vector),
                    lanes: &self.lanes,
                    streams: &streams,
                    epilogue: job.epilogue,
                };
                // SAFETY: the table lists pixels or zeros; the caller vouches for the rest.
                unsafe {
                    kernels[if tile == WIDE_PIXELS { WIDE } else { map }](&line);
                    if rest > 0 {
                        kernels[if map == ALIKE { SOME } else { MIXED }](&Line {
                            vectors: [whole, 1],
                            channels: channels(rest),
                            streams: &[],
                            ..line
                        });
                    }
                }
            }
        }
    }

    /// A tile takes one vector of each pixel, an order that processors do not foresee. So walk
    /// evenly through what the tile after the next is the first to touch.
    fn streams(
        &self,
        correlation: &Correlation,
        at: [usize; 3],
        target: Ptr<T>,
    ) -> SmallVec<[Stream<T>; 6]> {
        let ([y, x], geometry) = (correlation.axes, self.job.geometry);
        let (steps, pixels) = (geometry.source.steps(), self.walk.tile);
        let mut streams = SmallVec::new();
        let mut add = |first: Ptr<T>, step: usize, channels: usize, each: usize| {
            let (first, len) =
                (first + 2 * pixels * step * channels, pixels * self.per_vector * each);
            if step <= 2 {
                streams.extend((0..step).map(|part| (first + part * len, step * len)));
            }
        };
        // Phases share their rows.
        if x.first_output == 0 {
            add(target, x.output_step, geometry.target.step, geometry.outputs);
        }
        let column = x.position(at[2], x.taps - 1).max(0) as usize;
        for slot in y.taps.saturating_sub(y.stride.min(2))..y.taps {
            let row = y.position(at[1], slot) as usize;
            if row < geometry.source.size[0] {
                let first = self.job.source + at[0] * steps[0] + row * steps[1] + column * steps[2];
                add(first, x.stride, steps[2], geometry.inputs);
            }
        }
        streams
    }
}
