//! Depthwise convolutions and small groups, where a vector holds the channels of whole groups.

mod line;
mod ring;
mod walk;

use std::ops::Range;
use std::sync::Arc;

use smallvec::SmallVec;

use self::line::{
    ALIKE, Line, LineKernels, MIXED, QUADS, RUN_TAPS, Run, SOME, Stream, WIDE, WIDE_PIXELS,
};
use self::ring::{Ring, RingSize};
use self::walk::{SEGMENT, Walk};
use super::geometry::{Axis, Geometry, inside};
use super::job::{Form, Job, MOVE_WORK, run_tasks};
use super::partial_sums::parts_for;
use crate::base::Result;
use crate::cpu::gemm::{Dim, RowSum, even_blocks, wanted_tasks};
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
    let depthwise = Depthwise::new(job)?;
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
    let depthwise = Depthwise::new(job)?;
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

/// Source positions that slide past some taps: output `o` starts at the `o`-th of them.
struct Strand {
    /// The slots of its first tap.
    slots: [usize; 2],
    /// Where its positions start in a line's table, and how many it has beyond one per output.
    first: usize,
    extra: usize,
}

struct Correlation<'a> {
    axes: [&'a Axis; 2],
    strands: SmallVec<[Strand; 8]>,
    runs: SmallVec<[Run; 16]>,
    table_len: usize,
}

impl<'a> Correlation<'a> {
    fn new(geometry: &Geometry, axes @ [y, x]: [&'a Axis; 2], row_len: usize, walk: Walk) -> Self {
        let gap = match x.interleaving() {
            (1, gap) => gap,
            _ => x.taps,
        };
        let (mut strands, mut runs, mut first) = (SmallVec::new(), SmallVec::new(), 0);
        for row in 0..y.taps {
            for phase in 0..gap.min(x.taps) {
                let taps = (x.taps - phase).div_ceil(gap);
                for input in 0..geometry.inputs {
                    runs.extend(even_blocks(taps, RUN_TAPS).map(|run| {
                        let tap = |t: usize| {
                            geometry
                                .tap_in(axes, [row, phase + (run.start + t).min(taps - 1) * gap])
                        };
                        let weights =
                            std::array::from_fn(|t| (tap(t) * geometry.inputs + input) * row_len);
                        Run { first: first + run.start, taps: run.len(), weights, input }
                    }));
                }
                strands.push(Strand { slots: [row, phase], first, extra: taps - 1 });
                first += walk.covered(x.outputs.min(walk.segment)) + taps - 1;
            }
        }
        Self { axes, strands, runs, table_len: first }
    }
}

/// Packed weights are `[tap][input][vector][lane]`, followed by one more row for the bias.
struct Depthwise<'a, T> {
    job: &'a Job<'a, T>,
    kernels: LineKernels<T>,
    per_vector: usize,
    row_len: usize,
    correlations: Vec<Correlation<'a>>,
    lanes: SmallVec<[Permutation; 4]>,
    /// What a pixel of padding points at.
    zeros: Arc<Buffer<T>>,
    ring: Option<RingSize>,
    walk: Walk,
}

impl<'a, T: Float> Depthwise<'a, T> {
    fn new(job: &'a Job<T>) -> Result<Self> {
        let (geometry, lanes) = (job.geometry, job.gemm.lanes);
        let per_vector = groups_per_vector(geometry, lanes);
        let row_len = odd_lines::<T>(geometry.groups.div_ceil(per_vector) * lanes);
        let source_lane = |input: usize, lane: usize| {
            ((lane / geometry.outputs).min(per_vector - 1) * geometry.inputs + input) as u32
        };
        let ring = RingSize::for_job(job);
        let walk = if ring.is_some() { Walk::PLAIN } else { Walk::in_place(job) };
        Ok(Self {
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
            zeros: job
                .packed(Form::Zeros, &[], || Buffer::filled(geometry.source.channels, T::ZERO))?,
            ring,
            walk,
        })
    }

    fn scratch_len(&self) -> usize {
        self.ring.map_or(0, |size| size.elements())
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
        let mut ring = self.ring.map(|size| Ring::new(job, size, scratch));
        let ([_, rows, columns], per_vector) = (geometry.grid(), self.per_vector);
        let Walk { segment, tile, .. } = self.walk;
        let segments = columns.div_ceil(segment);
        let (whole, rest) = (geometry.groups / per_vector, geometry.groups % per_vector);
        let channels = |used: usize| {
            [geometry.inputs, geometry.outputs].map(|each| [per_vector * each, used * each])
        };
        let table_len = self.correlations.iter().map(|correlation| correlation.table_len).max();
        // Filled in place, since moving it can take as long as a small layer.
        let mut table = SmallVec::<[_; 8 * SEGMENT]>::new();
        table.resize(table_len.unwrap_or(0), Ptr::NULL);
        let map = match (geometry.inputs, geometry.outputs) {
            (1, 1) => ALIKE,
            (2, 2) | (4, 4) => QUADS,
            _ => MIXED,
        };
        for unit in units {
            let at = [unit / segments / rows, unit / segments % rows, unit % segments * segment];
            for correlation in &self.correlations {
                let [y, x] = correlation.axes;
                if at[1] >= y.outputs || at[2] >= x.outputs {
                    continue;
                }
                let count = segment.min(x.outputs - at[2]);
                self.list_sources(correlation, at, count, &mut table, ring.as_mut());
                let (first, steps) = geometry.placement(correlation.axes);
                let target =
                    job.target + first + at[0] * steps[0] + at[1] * steps[1] + at[2] * steps[2];
                let streams = match self.walk.is_streamed {
                    true => self.streams(correlation, at, target),
                    false => SmallVec::new(),
                };
                let line = Line {
                    sources: &table,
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

    fn list_sources(
        &self,
        correlation: &Correlation,
        at: [usize; 3],
        count: usize,
        table: &mut [Ptr<T>],
        mut ring: Option<&mut Ring<T>>,
    ) {
        let ([y, x], image) = (correlation.axes, &self.job.geometry.source);
        let (steps, zeros) = (image.steps(), Ptr::to(&self.zeros));
        for &Strand { slots, first, extra } in &correlation.strands {
            let entries = &mut table[first..first + self.walk.covered(count) + extra];
            let (row, left) = (y.position(at[1], slots[0]) as usize, x.position(at[2], slots[1]));
            let live = inside(left, x.stride, count + extra, image.size[1]);
            if row >= image.size[0] || live.is_empty() {
                entries.fill(zeros);
                continue;
            }
            entries[..live.start].fill(zeros);
            entries[live.end..].fill(zeros);
            let column = left.wrapping_add_unsigned(live.start * x.stride) as usize;
            let pixel = self.job.source + at[0] * steps[0] + row * steps[1] + column * steps[2];
            list_pixels(pixel, x.stride * steps[2], &mut entries[live.clone()]);
            if let Some(ring) = &mut ring {
                // SAFETY: the live entries lie inside the image.
                unsafe { ring.redirect(&mut entries[live], [row, column], x.stride) };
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

/// In fours, which take half the instructions.
fn list_pixels<T: Float>(mut pixel: Ptr<T>, step: usize, entries: &mut [Ptr<T>]) {
    let (fours, rest) = entries.as_chunks_mut::<4>();
    for four in fours {
        (*four, pixel) = (std::array::from_fn(|index| pixel + index * step), pixel + 4 * step);
    }
    for entry in rest {
        (*entry, pixel) = (pixel, pixel + step);
    }
}
