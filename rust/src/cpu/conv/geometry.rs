//! A pass of a convolution as plain correlations from a source image to a target image.
//!
//! The forward pass is one correlation. The input gradient is one of stride 1 for each phase of
//! the stride, so that no zeros are inserted and no result is written twice.

use std::ops::Range;

use smallvec::{SmallVec, smallvec};

use num_integer::gcd;

use crate::base::{ConvAxis, ParamsConv2D};

/// One axis of a correlation. Output `o` reads the source at `start + o * stride + slot * dilation`
/// for each slot below `taps`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Axis {
    pub outputs: usize,
    pub taps: usize,
    pub stride: usize,
    pub dilation: usize,
    pub start: isize,
    /// Its taps are the kernel's `first_tap + t * tap_step`.
    pub first_tap: usize,
    pub tap_step: usize,
    /// Whether the last of those taps has slot 0.
    pub flipped: bool,
    /// Its outputs are the target's `first_output + o * output_step`.
    pub first_output: usize,
    pub output_step: usize,
}

impl Axis {
    pub const UNIT: Self = Self {
        outputs: 1,
        taps: 1,
        stride: 1,
        dilation: 1,
        start: 0,
        first_tap: 0,
        tap_step: 1,
        flipped: false,
        first_output: 0,
        output_step: 1,
    };

    fn forward(axis: &ConvAxis) -> Self {
        Self {
            outputs: axis.output,
            taps: axis.kernel,
            stride: if axis.output == 1 { 1 } else { axis.stride },
            dilation: if axis.kernel == 1 { 1 } else { axis.dilation },
            start: -(axis.padding[0] as isize),
            ..Self::UNIT
        }
    }

    /// The correlations that give the gradient of a source of length `len`. Phases of the stride
    /// that no tap reaches are left out.
    fn transposed(&self, len: usize) -> Phases {
        let common = gcd(self.stride, self.dilation);
        let tap_step = self.stride / common;
        let phase = |first_tap: usize| {
            let taps = (self.taps - first_tap).div_ceil(tap_step);
            let reach = self.position(0, first_tap + (taps - 1) * tap_step);
            let first_output = reach.rem_euclid(self.stride as isize) as usize;
            (first_output < len).then(|| Self {
                outputs: (len - first_output).div_ceil(self.stride),
                taps,
                stride: 1,
                dilation: if taps == 1 { 1 } else { self.dilation / common },
                start: -reach.div_euclid(self.stride as isize),
                first_tap,
                tap_step,
                flipped: true,
                first_output,
                output_step: self.stride,
            })
        };
        (0..tap_step.min(self.taps)).filter_map(phase).collect()
    }

    #[inline(always)]
    pub fn position(&self, output: usize, slot: usize) -> isize {
        self.start + (output * self.stride + slot * self.dilation) as isize
    }

    /// The slot of its `t`-th tap. It is its own inverse.
    #[inline(always)]
    pub fn slot(&self, t: usize) -> usize {
        if self.flipped { self.taps - 1 - t } else { t }
    }

    /// The kernel's tap in a slot.
    #[inline(always)]
    pub fn tap_in(&self, slot: usize) -> usize {
        self.first_tap + self.slot(slot) * self.tap_step
    }

    /// Source positions from the first to the last that `outputs` neighbours read.
    pub fn span(&self, outputs: usize) -> usize {
        (outputs - 1) * self.stride + (self.taps - 1) * self.dilation + 1
    }

    /// Outputs that are `.0` apart slide over the same positions, as do taps that are `.1` apart.
    pub fn interleaving(&self) -> (usize, usize) {
        let common = gcd(self.stride, self.dilation);
        (self.dilation / common, self.stride / common)
    }
}

/// The indices below `count` for which `first + index * step` lies in `0..len`.
#[inline]
pub fn inside(first: isize, step: usize, count: usize, len: usize) -> Range<usize> {
    let steps_to = |bound: isize| {
        let distance = (bound - first).max(0) as usize;
        count.min(if step == 1 { distance } else { distance.div_ceil(step) })
    };
    steps_to(0)..steps_to(len as isize)
}

pub type Phases = SmallVec<[Axis; 2]>;

/// Images, channels last.
#[derive(Clone, Copy, Debug)]
pub struct Image {
    pub size: [usize; 2],
    /// Of all groups together.
    pub channels: usize,
    /// Elements between pixels. They are more than the channels in a slice of a wider image.
    pub step: usize,
}

impl Image {
    pub fn dense(size: [usize; 2], channels: usize) -> Self {
        Self { size, channels, step: channels }
    }

    /// Elements between images, rows and pixels.
    #[inline(always)]
    pub fn steps(&self) -> [usize; 3] {
        let row = self.size[1] * self.step;
        [self.size[0] * row, row, self.step]
    }
}

#[derive(Clone, Debug)]
pub struct Geometry {
    pub batch: usize,
    pub groups: usize,
    /// Channels of one group in the source.
    pub inputs: usize,
    /// Channels of one group in the target.
    pub outputs: usize,
    pub kernel: [usize; 2],
    pub source: Image,
    pub target: Image,
    /// Each pair of a vertical and a horizontal phase is one correlation.
    pub phases: [Phases; 2],
}

impl Geometry {
    pub fn forward(params: &ParamsConv2D) -> Self {
        let (mut batch, mut axes) = (params.batch(), params.axes());
        // Kernels like long rows, so let the axes that the kernel ignores become one.
        if axes[0].is_pointwise() {
            batch *= axes[0].input;
            (axes[0].input, axes[0].output) = (1, 1);
            if axes[1].is_pointwise() {
                axes[1].input *= std::mem::replace(&mut batch, 1);
                axes[1].output = axes[1].input;
            }
        } else if axes[1].is_pointwise() && axes[1].input == 1 {
            axes.reverse();
        }
        let groups = params.groups();
        Self {
            batch,
            groups,
            inputs: params.in_channels() / groups,
            outputs: params.out_channels() / groups,
            kernel: axes.map(|axis| axis.kernel),
            source: Image::dense(axes.map(|axis| axis.input), params.in_channels()),
            target: Image::dense(axes.map(|axis| axis.output), params.out_channels()),
            phases: axes.map(|axis| smallvec![Axis::forward(&axis)]),
        }
    }

    /// From the target of this forward pass back to its source.
    pub fn transposed(&self) -> Self {
        Self {
            inputs: self.outputs,
            outputs: self.inputs,
            source: self.target,
            target: self.source,
            phases: [0, 1].map(|axis| self.phases[axis][0].transposed(self.source.size[axis])),
            ..*self
        }
    }

    pub fn correlations(&self) -> impl Iterator<Item = [&Axis; 2]> + Clone {
        self.phases[0].iter().flat_map(|y| self.phases[1].iter().map(move |x| [y, x]))
    }

    /// The first correlation, which for a forward pass is the only one.
    pub fn axes(&self) -> [&Axis; 2] {
        [&self.phases[0][0], &self.phases[1][0]]
    }

    /// Whether there is room between the pixels of either image.
    pub fn has_gaps(&self) -> bool {
        [self.source, self.target].iter().any(|image| image.step != image.channels)
    }

    pub fn taps(&self) -> usize {
        self.kernel[0] * self.kernel[1]
    }

    /// The number of the kernel's tap in a pair of slots.
    #[inline(always)]
    pub fn tap_in(&self, [y, x]: [&Axis; 2], slots: [usize; 2]) -> usize {
        y.tap_in(slots[0]) * self.kernel[1] + x.tap_in(slots[1])
    }

    /// Images, and the most rows and columns that any correlation has.
    pub fn grid(&self) -> [usize; 3] {
        let most = |phases: &Phases| phases.iter().map(|axis| axis.outputs).max().unwrap_or(0);
        [self.batch, most(&self.phases[0]), most(&self.phases[1])]
    }

    pub fn pixels(&self) -> usize {
        self.grid().iter().product()
    }

    pub fn weights(&self) -> usize {
        self.groups * self.outputs * self.inputs * self.taps()
    }

    /// Multiply-adds of the plain sums, roughly.
    pub fn work(&self) -> usize {
        self.pixels().saturating_mul(self.weights())
    }

    /// Whether the correlations together write every pixel of the target.
    pub fn covers_target(&self) -> bool {
        let written = |phases: &Phases| phases.iter().map(|axis| axis.outputs).sum::<usize>();
        self.phases.each_ref().map(written) == self.target.size
    }

    /// The offset in the target of a correlation's first output, and the steps between its images,
    /// rows and columns.
    #[inline]
    pub fn placement(&self, [y, x]: [&Axis; 2]) -> (usize, [usize; 3]) {
        let [image, row, pixel] = self.target.steps();
        let first = y.first_output * row + x.first_output * pixel;
        (first, [image, y.output_step * row, x.output_step * pixel])
    }
}
