//! The inputs of a block of outputs, addressed as `origin + output offset + tap offset`.
//!
//! That holds for the source itself wherever a block stays clear of the padding. Otherwise its
//! inputs are copied, with the zeros written out.

use super::blocks::Block;
use super::geometry::{Axis, Image, inside};
use crate::cpu::gemm::{Dim, Gemm, PrefetchRun};
use crate::cpu::simd::{Float, Ptr};

pub type Runs<T> = smallvec::SmallVec<[PrefetchRun<T>; 16]>;

#[derive(Clone, Copy)]
pub struct Window<T> {
    pub origin: Ptr<T>,
    /// Elements between the inputs of neighbouring images, output rows and output columns.
    pub output_steps: [usize; 3],
    /// Elements between the inputs of neighbouring slots, down and across.
    pub slot_steps: [usize; 2],
}

impl<T: Float> Window<T> {
    /// The source itself, unless the block reads padding.
    pub fn in_place(
        source: Ptr<T>,
        image: &Image,
        axes: [&Axis; 2],
        block: &Block,
    ) -> Option<Self> {
        let steps = image.steps();
        let mut origin = source + block.0[0].start * steps[0];
        for (index, axis) in axes.into_iter().enumerate() {
            let outputs = &block.0[1 + index];
            let first = usize::try_from(axis.position(outputs.start, 0)).ok()?;
            if first + axis.span(outputs.len()) > image.size[index] {
                return None;
            }
            origin = origin + first * steps[1 + index];
        }
        let [y, x] = axes;
        Some(Self {
            origin,
            output_steps: [steps[0], y.stride * steps[1], x.stride * steps[2]],
            slot_steps: [y.dilation * steps[1], x.dilation * steps[2]],
        })
    }
}

/// How a copy holds one axis: as all the positions in its span or, if a large stride or dilation
/// would leave most of those unused, as one run of outputs for each slot.
#[derive(Clone, Copy)]
struct StagedAxis {
    unfolded: bool,
    len: usize,
    /// Positions between neighbouring outputs, and between neighbouring slots.
    output_step: usize,
    slot_step: usize,
}

impl StagedAxis {
    fn new(axis: &Axis, outputs: usize) -> Self {
        let span = axis.span(outputs);
        if span <= outputs * axis.taps {
            Self { unfolded: false, len: span, output_step: axis.stride, slot_step: axis.dilation }
        } else {
            Self { unfolded: true, len: outputs * axis.taps, output_step: 1, slot_step: outputs }
        }
    }

    /// The number of runs to copy, their length, and the source positions between their elements.
    fn runs(&self, axis: &Axis, outputs: usize) -> (usize, usize, usize) {
        if self.unfolded { (axis.taps, outputs, axis.stride) } else { (1, axis.span(outputs), 1) }
    }
}

/// The layout of the copies for blocks up to some size.
pub struct Staging<'a> {
    axes: [&'a Axis; 2],
    staged: [StagedAxis; 2],
    images: usize,
    pixel_step: usize,
}

impl<'a> Staging<'a> {
    pub fn new(axes: [&'a Axis; 2], size: [usize; 3], pixel_step: usize) -> Self {
        let staged = [StagedAxis::new(axes[0], size[1]), StagedAxis::new(axes[1], size[2])];
        Self { axes, staged, images: size[0], pixel_step }
    }

    /// Elements of a copy.
    pub fn len(&self) -> usize {
        (self.images * self.staged[0].len)
            .saturating_mul(self.staged[1].len)
            .saturating_mul(self.pixel_step)
    }

    /// How a copy at `origin` is addressed.
    pub fn window<T>(&self, origin: Ptr<T>) -> Window<T> {
        let ([y, x], pixel) = (self.staged, self.pixel_step);
        let row = x.len * pixel;
        Window {
            origin,
            output_steps: [y.len * row, y.output_step * row, x.output_step * pixel],
            slot_steps: [y.slot_step * row, x.slot_step * pixel],
        }
    }

    /// Copies the first `channels` of the block's inputs.
    ///
    /// # Safety
    /// `source` must have those channels for every pixel of `image`, the block must be within the
    /// size that this was made for, and `to` must have room for `len()` elements.
    pub unsafe fn copy<T: Float>(
        &self,
        gemm: &Gemm<T>,
        (source, image): (Ptr<T>, &Image),
        channels: usize,
        block: &Block,
        to: Ptr<T>,
    ) {
        let ([y, x], [images, rows, columns]) = (self.axes, &block.0);
        let ([image_step, row_step, source_pixel], pixel) = (image.steps(), self.pixel_step);
        let (y_runs, height, y_step) = self.staged[0].runs(y, rows.len());
        let (x_runs, width, x_step) = self.staged[1].runs(x, columns.len());
        let row = self.staged[1].len * pixel;
        for (index, n) in images.clone().enumerate() {
            for i in 0..y_runs {
                let top = y.position(rows.start, i);
                let live_rows = inside(top, y_step, height, image.size[0]);
                let to = to + (index * self.staged[0].len + i * self.staged[0].slot_step) * row;
                // SAFETY: the rows lie within the copy.
                unsafe {
                    to.clear(live_rows.start * row);
                    (to + live_rows.end * row).clear((height - live_rows.end) * row);
                }
                for j in 0..x_runs {
                    let left = x.position(columns.start, j);
                    let live = inside(left, x_step, width, image.size[1]);
                    let to = to + j * self.staged[1].slot_step * pixel;
                    for gap in
                        [0..live.start, live.end..width].into_iter().filter(|g| !g.is_empty())
                    {
                        for r in live_rows.clone() {
                            // SAFETY: the pixels lie within the copy.
                            unsafe { (to + r * row + gap.start * pixel).clear(gap.len() * pixel) };
                        }
                    }
                    if live_rows.is_empty() || live.is_empty() {
                        continue;
                    }
                    let top = top.wrapping_add_unsigned(live_rows.start * y_step) as usize;
                    let left = left.wrapping_add_unsigned(live.start * x_step) as usize;
                    let from = source + n * image_step + top * row_step + left * source_pixel;
                    let dims = [
                        Dim::new(live_rows.len(), y_step * row_step, row),
                        Dim::new(live.len(), x_step * source_pixel, pixel),
                        Dim::new(channels, 1, 1),
                    ];
                    // SAFETY: the live pixels lie within both the source and the copy.
                    unsafe {
                        gemm.rearrange(from, to + live_rows.start * row + live.start * pixel, dims)
                    };
                }
            }
        }
    }
}

/// Adds the runs of an image that hold some images, rows and columns, in all channels.
pub fn list_ahead<T: Float>(first: Ptr<T>, image: &Image, block: &Block, runs: &mut Runs<T>) {
    let ([images, rows, columns], steps) = (block.size(), image.steps());
    let (first, len) = (first + block.corner(steps), columns * steps[2]);
    if images > 1 || len == steps[1] {
        runs.push(PrefetchRun { from: first, len: (images - 1) * steps[0] + rows * steps[1] });
    } else {
        runs.extend((0..rows.min(8)).map(|row| PrefetchRun { from: first + row * steps[1], len }));
    }
}

/// The pixels of the source that a block reads, unless they lie far apart.
pub fn inputs_of(image: &Image, axes: [&Axis; 2], block: &Block) -> Option<Block> {
    let range = |index: usize| {
        let (axis, outputs) = (axes[index], &block.0[1 + index]);
        let (first, span) = (axis.position(outputs.start, 0), axis.span(outputs.len()));
        let live = inside(first, 1, span, image.size[index]);
        let start = first.wrapping_add_unsigned(live.start) as usize;
        (span <= outputs.len() * axis.taps && !live.is_empty()).then(|| start..start + live.len())
    };
    Some(Block([block.0[0].clone(), range(0)?, range(1)?]))
}
