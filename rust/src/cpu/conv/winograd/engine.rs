//! Moves tiles and weights to and from the schemes' points, one axis after the other.

use std::ops::Range;

use super::scheme::{MAX_POINTS, Scheme};
use super::sweep::{Options, Side, Sweep, Transform, Transforms};
use super::tiling::{Piece, Table, Tiling};
use crate::cpu::conv::geometry::Axis;
use crate::cpu::conv::job::Job;
use crate::cpu::gemm::{Stored, share_in_units};
use crate::cpu::simd::{Float, MAX_LANES, Ptr, odd_lines};

/// The most channels that are transformed at once. No panel is wider.
pub const CHUNK: usize = 64;
/// Elements that hold a tile between its two axes.
const HALFWAY: usize = MAX_POINTS * MAX_POINTS * CHUNK;

/// `channels` in nearly equal chunks, cut at whole vectors.
pub fn chunks(channels: usize) -> impl ExactSizeIterator<Item = Range<usize>> + Clone {
    let count = channels.div_ceil(CHUNK);
    (0..count).map(move |index| share_in_units(channels, MAX_LANES, index, count))
}

fn strided<T: Float>(first: Ptr<T>, step: usize) -> Table<T> {
    std::array::from_fn(|point| first + point * step)
}

/// Where transformed inputs lie: `[point][piece][chunk][tile][channel]`.
#[derive(Clone, Copy)]
pub struct DataLayout {
    pub tile_step: usize,
    pub chunk_step: usize,
    pub piece_step: usize,
    pub point_step: usize,
}

impl DataLayout {
    pub fn new<T: Float>(
        tiling: &Tiling,
        channels: usize,
        tiles: usize,
        across_tiles: bool,
    ) -> Self {
        let widest =
            chunks(channels).next().map_or(0, |chunk| chunk.len()).next_multiple_of(MAX_LANES);
        let tile_step = if across_tiles { odd_lines::<T>(widest) } else { widest };
        let piece_step = chunks(channels).len() * tiles * tile_step;
        let point_step = odd_lines::<T>(tiling.pieces.len().saturating_mul(piece_step));
        Self { tile_step, chunk_step: tiles * tile_step, piece_step, point_step }
    }
}

/// A thread's own memory for the transforms.
pub struct Workspace<T> {
    halfway: Table<T>,
    /// Takes the results that nobody wants.
    spare: Ptr<T>,
}

/// One correlation of one group.
pub struct Engine<'a, T> {
    pub job: &'a Job<'a, T>,
    pub tiling: Tiling<'a>,
    transforms: [Transforms<T>; 2],
    zeros: Ptr<T>,
}

/// The length of the longest run that stands in for padding, or takes unwanted results.
pub fn spare_len<T: Float>(job: &Job<T>) -> usize {
    let geometry = job.geometry;
    let weights = geometry.inputs.min(CHUNK) * job.panel_width();
    geometry.inputs.max(geometry.outputs).max(weights).next_multiple_of(MAX_LANES)
}

impl<T: Float> Workspace<T> {
    pub fn len(job: &Job<T>) -> usize {
        HALFWAY + spare_len(job)
    }

    /// Takes its memory from the front of `scratch`, and returns the rest.
    pub fn new(job: &Job<T>, scratch: &mut [T]) -> (Self, Ptr<T>) {
        assert!(scratch.len() >= Self::len(job));
        let first = Ptr::to_mut(scratch);
        (Self { halfway: strided(first, CHUNK), spare: first + HALFWAY }, first + Self::len(job))
    }
}

impl<'a, T: Float> Engine<'a, T> {
    pub fn new(job: &'a Job<T>, axes: [&Axis; 2], schemes: [Scheme; 2], zeros: &'a [T]) -> Self {
        assert!(zeros.len() >= spare_len(job));
        let tiling = Tiling::new(job.geometry, axes, schemes);
        let transforms = tiling.axes.map(|axis| Transforms::new(job.isa, axis.scheme));
        Self { job, tiling, transforms, zeros: Ptr::to(zeros) }
    }

    /// The most channels for one transform. With a single axis, none need be kept halfway.
    fn longest_run(&self) -> usize {
        if self.tiling.axes[0].scheme == Scheme::PLAIN { usize::MAX } else { CHUNK }
    }

    /// Transforms a run of channels of a table, across and then down. `options` are for the
    /// sweep that reads the first table, and for the one that writes the second.
    #[inline]
    unsafe fn transform(
        &self,
        workspace: &Workspace<T>,
        which: impl Fn(&Transforms<T>) -> Transform<T>,
        [(from, from_offset), (to, to_offset)]: [(&Table<T>, usize); 2],
        len: usize,
        [reading, writing]: [Options<T>; 2],
    ) -> bool {
        let [down, across] = self.transforms.each_ref().map(which);
        let side = |table, steps, offset| Side { table, steps, offset };
        let from = side(&from[..], [across.inputs, 1], from_offset);
        let to = side(&to[..], [1, across.outputs], to_offset);
        // SAFETY: the caller vouches for both tables, and the workspace holds a tile of a chunk.
        unsafe {
            if down.inputs == 1 {
                let options = Options { ahead: reading.ahead.max(writing.ahead), ..writing };
                return (across.kernel)(&Sweep {
                    from,
                    to: Side { steps: [0, 1], ..to },
                    lines: 1,
                    len,
                    options,
                });
            }
            let halfway = side(&workspace.halfway[..], [across.outputs, 1], 0);
            (across.kernel)(&Sweep {
                from,
                to: halfway,
                lines: down.inputs,
                len,
                options: Options { whole: true, ..reading },
            });
            let halfway = Side { steps: to.steps, ..halfway };
            (down.kernel)(&Sweep {
                from: halfway,
                to,
                lines: across.outputs,
                len,
                options: writing,
            })
        }
    }

    /// Transforms the inputs of some tiles; `to` is the place of the first.
    ///
    /// # Safety
    /// The tiles must exist, and their places in the layout must be the caller's alone.
    pub unsafe fn spread_inputs(
        &self,
        workspace: &Workspace<T>,
        tiles: Range<usize>,
        to: Ptr<T>,
        layout: &DataLayout,
    ) {
        let (mut pixels, to) =
            (self.tiling.input_pixels(self.job.source, self.zeros), strided(to, layout.point_step));
        let options = [Options { ahead: self.tiling.ahead()[0], ..Options::NONE }, Options::NONE];
        let chunks: smallvec::SmallVec<[_; 8]> = chunks(self.job.geometry.inputs).collect();
        for (index, tile) in self.tiling.tiles_in(tiles).enumerate() {
            for (number, piece) in self.tiling.pieces.iter().enumerate() {
                let (from, first) = self.tiling.inputs(tile, piece, &mut pixels);
                let mut offset = index * layout.tile_step + number * layout.piece_step;
                for chunk in &chunks {
                    let sides = [(from, first + chunk.start), (&to, offset)];
                    // SAFETY: the table lists source pixels, and the caller vouches for `to`.
                    unsafe {
                        self.transform(workspace, |t| t.from_data, sides, chunk.len(), options)
                    };
                    offset += layout.chunk_step;
                }
            }
        }
    }

    /// Transforms some tiles of the target's gradient to `[point][panel][tile][panel width]`.
    ///
    /// # Safety
    /// As for `spread_inputs`.
    pub unsafe fn spread_gradient(
        &self,
        workspace: &Workspace<T>,
        tiles: Range<usize>,
        to: Ptr<T>,
        [point_step, panel_step]: [usize; 2],
    ) {
        let (mut pixels, to) =
            (self.tiling.output_pixels(self.job.target, self.zeros), strided(to, point_step));
        let options = [
            Options { ahead: self.tiling.ahead()[1], ..Options::NONE },
            Options { panel_step, ..Options::NONE },
        ];
        let (outputs, width) = (self.job.geometry.outputs, self.job.panel_width());
        let chunk_step = CHUNK / self.job.gemm.tile_columns * panel_step;
        for (index, tile) in self.tiling.tiles_in(tiles).enumerate() {
            let (from, corner) = self.tiling.outputs(tile, &mut pixels);
            for first in (0..outputs).step_by(CHUNK) {
                let sides =
                    [(from, corner + first), (&to, first / CHUNK * chunk_step + index * width)];
                // SAFETY: the table lists pixels of the target, and the caller vouches for `to`.
                unsafe {
                    self.transform(
                        workspace,
                        |t| t.from_outputs,
                        sides,
                        CHUNK.min(outputs - first),
                        options,
                    )
                };
            }
        }
    }

    /// Transforms a piece of `[tap][len]` to `[point][len]`, given with their steps.
    ///
    /// # Safety
    /// Both must be valid, and `len` at most a chunk of panel rows.
    pub unsafe fn spread_weights(
        &self,
        workspace: &Workspace<T>,
        piece: &Piece,
        (taps, tap_step): (Ptr<T>, usize),
        (to, point_step): (Ptr<T>, usize),
        len: usize,
    ) {
        let (mut from, to) = ([Ptr::NULL; _], strided(to, point_step));
        self.tiling.list_taps(piece, [taps, self.zeros], tap_step, &mut from);
        for first in (0..len).step_by(self.longest_run()) {
            let sides = [(&from, first), (&to, first)];
            // SAFETY: the caller's promise.
            unsafe {
                self.transform(
                    workspace,
                    |t| t.from_taps,
                    sides,
                    self.longest_run().min(len - first),
                    [Options::NONE; 2],
                )
            };
        }
    }

    /// The transpose of `spread_weights`.
    ///
    /// # Safety
    /// As for that.
    pub unsafe fn collect_weights(
        &self,
        workspace: &Workspace<T>,
        piece: &Piece,
        (from, point_step): (Ptr<T>, usize),
        (taps, tap_step): (Ptr<T>, usize),
        len: usize,
        accumulate: bool,
    ) {
        let (from, mut to) = (strided(from, point_step), [Ptr::NULL; _]);
        self.tiling.list_taps(piece, [taps, workspace.spare], tap_step, &mut to);
        let options = [Options::NONE, Options { accumulate, ..Options::NONE }];
        for first in (0..len).step_by(self.longest_run()) {
            let sides = [(&from, first), (&to, first)];
            // SAFETY: the caller's promise.
            unsafe {
                self.transform(
                    workspace,
                    |t| t.to_taps,
                    sides,
                    self.longest_run().min(len - first),
                    options,
                )
            };
        }
    }

    /// Turns products `[point][tile][channel]`, with the given steps, into up to `CHUNK` channels
    /// of the target. Returns whether all are finite.
    ///
    /// # Safety
    /// The products must be valid, and those channels of the tiles the caller's alone.
    pub unsafe fn collect_outputs(
        &self,
        workspace: &Workspace<T>,
        tiles: Range<usize>,
        channels: Range<usize>,
        from: Ptr<T>,
        [point_step, tile_step]: [usize; 2],
    ) -> bool {
        let (from, mut finite) = (strided(from, point_step), true);
        let mut pixels = self.tiling.output_pixels(self.job.target, workspace.spare);
        let bias = self.job.bias.map(|bias| bias + channels.start);
        let options =
            [Options::NONE, Options { ahead: self.tiling.ahead()[1], bias, ..Options::NONE }];
        for (index, tile) in self.tiling.tiles_in(tiles).enumerate() {
            let (to, corner) = self.tiling.outputs(tile, &mut pixels);
            let sides = [(&from, index * tile_step), (to, corner + channels.start)];
            // SAFETY: the caller's promise.
            finite &= unsafe {
                self.transform(workspace, |t| t.to_outputs, sides, channels.len(), options)
            };
            if !self.job.epilogue.is_none() {
                let [y, x] = self.transforms.each_ref().map(|each| each.to_outputs.outputs);
                for runs in to[..y * x].split(|run| run.raw() == workspace.spare.raw()) {
                    let stored =
                        Stored { runs, offset: corner + channels.start, len: channels.len() };
                    // SAFETY: these are the results that were just written to the target.
                    unsafe { (self.job.gemm.finish)(&self.job.epilogue, &stored) };
                }
            }
        }
        finite
    }
}
