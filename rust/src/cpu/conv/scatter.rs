//! For results of few channels, which would leave most lanes of the direct kernel idle.
//!
//! It runs a correlation backwards. A matrix product turns each pixel of the job's target into a
//! whole patch of its source, with taps times channels as columns, and the patches are added up.

use std::ops::Range;

use super::blocks::{Block, Blocks};
use super::geometry::{Axis, Geometry};
use super::job::{Job, run_tasks};
use crate::base::Result;
use crate::cpu::gemm::{
    Dim, Epilogue, MAX_DEPTH, PrefetchRun, Product, Start, TILE_ROWS, even_blocks, strided,
    wanted_tasks,
};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Kernels, MAX_LANES, Ptr, Vector, compiled_for, odd_lines};

/// Patches that are made at once.
const PATCHES: usize = 4 * TILE_ROWS;
/// Elements of a task's sums, which stay in the second-level cache.
const CANVAS: usize = 64 << 10;

/// Whether a geometry of one correlation can be run backwards.
pub fn accepts(geometry: &Geometry) -> bool {
    let is_compact = |axis: &Axis| axis.dilation == 1 && axis.stride <= axis.taps;
    geometry.groups == 1 && !geometry.has_gaps() && geometry.axes().into_iter().all(is_compact)
}

/// Reads the job's target and writes its source, which the bias is for.
pub fn run<T: Float>(job: &Job<T>) -> Result<()> {
    let (geometry, axes @ [y, x]) = (job.geometry, job.geometry.axes());
    let Geometry { batch, inputs, outputs, source, .. } = *geometry;
    let columns = y.taps * x.taps * inputs;
    let patch_step = odd_lines::<T>(columns);
    let mut weights = Buffer::<T>::new(outputs.saturating_mul(patch_step))?;
    let weights = Ptr::to_mut(&mut weights);
    for slot in 0..y.taps * x.taps {
        let from = job.weights.first
            + geometry.tap_in(axes, [slot / x.taps, slot % x.taps]) * job.weights.tap_step;
        let dims = [
            Dim::ONE,
            Dim::new(outputs, job.weights.output_step, patch_step),
            Dim::new(inputs, job.weights.input_step, 1),
        ];
        // SAFETY: one tap goes to its columns of `[output][slot][input]`.
        unsafe { job.gemm.rearrange(from, weights + slot * inputs, dims) };
    }

    // Blocks repeat the patches on their borders, so they are kept large.
    let (wanted, [height, width]) = (wanted_tasks(geometry.work()), source.size);
    let across = width.div_ceil((CANVAS / inputs / height.min(8 * y.taps)).max(8 * x.taps));
    let down = height.div_ceil((CANVAS / inputs / width.div_ceil(across)).max(8 * y.taps));
    let more =
        |parts: usize, others: usize, most: usize| parts.max(wanted.div_ceil(2 * others).min(most));
    let down = more(down, batch * across, height / (4 * y.taps));
    let across = more(across, batch * down, width / (8 * x.taps));
    let blocks = Blocks::cut([batch, height, width], [batch, down, across]);
    let [_, rows, row_len] = blocks.largest();
    let row_step = (row_len + 2 * x.taps) * inputs + MAX_LANES;
    let scatter = Scatter { job, weights, patch_step, row_step, add: T::kernels(job.isa) };
    let len = (rows + 2 * y.taps).saturating_mul(row_step).saturating_add(PATCHES * patch_step);
    run_tasks(wanted, blocks.count(), len, &|task, scratch| scatter.run(&blocks.get(task), scratch))
}

struct Scatter<'a, T> {
    job: &'a Job<'a, T>,
    weights: Ptr<T>,
    patch_step: usize,
    /// Of the canvas, which is a block of the source with a margin of one kernel all round.
    row_step: usize,
    add: AddPatches<T>,
}

/// The outputs whose windows touch some positions.
fn touching(axis: &Axis, positions: &Range<usize>) -> Range<usize> {
    let first_from = |position: isize| {
        ((position - axis.start).max(0) as usize).div_ceil(axis.stride).min(axis.outputs)
    };
    first_from(positions.start as isize + 1 - axis.taps as isize)
        ..first_from(positions.end as isize)
}

impl<T: Float> Scatter<'_, T> {
    fn run(&self, block: &Block, scratch: &mut [T]) {
        let Self { job, patch_step, row_step, .. } = *self;
        let (geometry, [y, x], [images, rows, columns]) =
            (job.geometry, job.geometry.axes(), &block.0);
        let (inputs, steps) = (geometry.inputs, geometry.target.steps());
        let (patches, canvas) = scratch.split_at_mut(PATCHES * patch_step);
        canvas[..(rows.len() + 2 * y.taps) * row_step].fill(T::ZERO);
        let (patches, canvas) = (Ptr::to_mut(patches), Ptr::to_mut(canvas));
        let inner = canvas + y.taps * row_step + x.taps * inputs;
        let pixels = Dim::new(columns.len(), 0, inputs);
        if let Some(bias) = job.bias {
            // SAFETY: the block lies within the canvas.
            unsafe {
                job.gemm.rearrange(
                    bias,
                    inner,
                    [Dim::new(rows.len(), 0, row_step), pixels, Dim::new(inputs, 1, 1)],
                )
            };
        }

        let (c_rows, depth) =
            (strided(PATCHES, patch_step), strided(geometry.outputs.min(MAX_DEPTH), 1));
        let margin = |axis: &Axis, output, first: usize| {
            (axis.position(output, 0) + axis.taps as isize) as usize - first
        };
        let across = touching(x, columns);
        let mut pixels =
            touching(y, rows).flat_map(|i| across.clone().map(move |j| (i, j))).peekable();
        let (mut a_rows, mut places) = ([0; PATCHES], [0; PATCHES]);
        while pixels.peek().is_some() {
            let mut count = 0;
            for (i, j) in pixels.by_ref().take(PATCHES) {
                a_rows[count] = images.start * steps[0] + i * steps[1] + j * steps[2];
                places[count] =
                    margin(y, i, rows.start) * row_step + margin(x, j, columns.start) * inputs;
                count += 1;
            }
            for run in even_blocks(geometry.outputs, MAX_DEPTH) {
                let product = Product {
                    a: job.target + run.start,
                    a_rows: &a_rows[..count],
                    depth: &depth[..run.len()],
                    in_fours: true,
                    b: self.weights + run.start * patch_step,
                    b_step: patch_step,
                    b_panel_step: job.gemm.tile_columns,
                    columns: (y.taps * x.taps * inputs).next_multiple_of(job.gemm.lanes),
                    c: patches,
                    c_rows: &c_rows[..count],
                    c_panel_step: job.gemm.tile_columns,
                    epilogue: &Epilogue::NONE,
                    start: Start::of_block(None, run.start, 0),
                    ahead: &[PrefetchRun {
                        from: job.target + a_rows[count - 1] + steps[2] + run.start * PATCHES,
                        len: run.len() * PATCHES,
                    }],
                };
                // SAFETY: the rows are pixels of the target, and the rest has whole vectors.
                unsafe { (job.gemm.multiply)(&product) };
            }
            let patches = Patches {
                first: patches,
                step: patch_step,
                size: [y.taps, x.taps * inputs],
                canvas,
                row_step,
                places: &places[..count],
            };
            // SAFETY: a window that touches the block lies within the margin.
            unsafe { (self.add.0)(&patches) };
        }

        let steps = geometry.source.steps();
        let dims = [
            Dim::ONE,
            Dim::new(rows.len(), row_step, steps[1]),
            Dim::new(columns.len() * inputs, 1, 1),
        ];
        // SAFETY: this task alone has the block of the source.
        unsafe { job.gemm.rearrange(inner, job.source + block.corner(steps), dims) };
    }
}

/// Dense patches, each to be added at its place on a canvas. To use it, every row of a patch must
/// be valid on the canvas up to the end of its last vector.
struct Patches<'a, T> {
    first: Ptr<T>,
    step: usize,
    size: [usize; 2],
    canvas: Ptr<T>,
    row_step: usize,
    places: &'a [usize],
}

struct AddPatches<T>(unsafe fn(&Patches<T>));

impl<T: Float> Kernels<T> for AddPatches<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(add_patches::<V>)
    }
}

unsafe fn add_patches<V: Vector>(patches: &Patches<V::Elem>) {
    let Patches { first, step, size: [rows, len], canvas, row_step, places } = *patches;
    // SAFETY: the accesses are those that the caller's patches describe.
    unsafe {
        compiled_for!(V, {
            for (index, &place) in places.iter().enumerate() {
                for i in (0..len).step_by(V::LANES) {
                    let (mut from, mut to) = (first + index * step + i, canvas + place + i);
                    for _ in 0..rows {
                        V::load(to).add(V::load_up_to(from, len - i)).store(to);
                        (from, to) = (from + len, to + row_step);
                    }
                }
            }
        })
    }
}
