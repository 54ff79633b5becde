//! The depth of a 3-D convolution: which slices of the source each slice of the target reads.

use std::ops::Range;

use crate::base::ConvAxis;

/// Slices of the target that are evenly spaced, and read the source through the same taps.
#[derive(Clone, Copy)]
pub struct Phase {
    /// They are `first + i * step`, for each `i` below `count`.
    pub first: usize,
    pub step: usize,
    pub count: usize,
    /// Its taps are the kernel's `first_tap + t * tap_step`, for each `t` below `taps`.
    pub first_tap: usize,
    pub tap_step: usize,
    pub taps: usize,
    /// Through tap `t`, its slice `i` reads the source at `start + i * stride + t * dilation`.
    start: i64,
    pub stride: usize,
    dilation: i64,
}

impl Phase {
    pub fn forward(axis: &ConvAxis) -> Self {
        Self {
            first: 0,
            step: 1,
            count: axis.output,
            first_tap: 0,
            tap_step: 1,
            taps: axis.kernel,
            start: -(axis.padding[0] as i64),
            stride: axis.stride,
            dilation: axis.dilation as i64,
        }
    }

    /// One for each phase of the stride that a tap reaches, so that no zeros are inserted.
    pub fn transposed(axis: &ConvAxis) -> Vec<Self> {
        let ConvAxis { input, kernel, stride, dilation, padding: [before, _], .. } = *axis;
        let returns = |taps: &usize| (taps * dilation).is_multiple_of(stride);
        let tap_step = (1..kernel).find(returns).unwrap_or(kernel);
        let phase = |first_tap: usize| {
            let reach = (first_tap * dilation) as i64 - before as i64;
            let first = reach.rem_euclid(stride as i64) as usize;
            (first < input).then(|| Self {
                first,
                step: stride,
                count: (input - first).div_ceil(stride),
                first_tap,
                tap_step,
                taps: (kernel - first_tap).div_ceil(tap_step),
                start: -reach.div_euclid(stride as i64),
                stride: 1,
                dilation: -((tap_step * dilation / stride) as i64),
            })
        };
        (0..tap_step).filter_map(phase).collect()
    }

    /// The same for some of its slices.
    pub fn part(&self, slices: Range<usize>) -> Self {
        let start = self.start + (slices.start * self.stride) as i64;
        Self { first: self.first + slices.start * self.step, count: slices.len(), start, ..*self }
    }

    /// The same through one of its taps.
    pub fn through(&self, tap: usize) -> Self {
        let start = self.start + tap as i64 * self.dilation;
        Self { first_tap: self.first_tap + tap * self.tap_step, taps: 1, start, ..*self }
    }

    /// Its slices whose first tap lies inside a source of `len` slices, and the first that they read.
    pub fn inside(&self, len: usize) -> (Range<usize>, usize) {
        let before = |bound: i64| {
            ((bound - self.start).max(0) as usize).div_ceil(self.stride).min(self.count)
        };
        let slices = before(0)..before(len as i64);
        let first = self.start + (slices.start * self.stride) as i64;
        (slices, first.max(0) as usize)
    }
}
