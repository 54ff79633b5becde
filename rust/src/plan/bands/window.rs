//! How the rows of a convolution's result depend on those of its source.

use std::ops::Range;

use crate::base::{ConvAxis, ParamsConv2D};
use crate::plan::task::{Kernel, Task};

/// The axis of a convolution that bands cut. That is the width if the images are one row high.
#[derive(Clone, Copy)]
pub struct Window {
    along: usize,
    axis: ConvAxis,
    is_transposed: bool,
}

impl Window {
    /// `None` if all pixels of the task are alike.
    pub fn of(task: &Task) -> Option<Self> {
        let axes = task.params().filter(|params| !params.is_pointwise())?.axes();
        let along = usize::from(axes[0].input.max(axes[0].output) == 1);
        let is_transposed = matches!(&task.kernel, Kernel::Conv(conv) if conv.transposed);
        Some(Self { along, axis: axes[along], is_transposed })
    }

    /// Turns a source and a result into the input and output that parameters name, and back.
    fn oriented<T>(&self, [first, second]: [T; 2]) -> [T; 2] {
        if self.is_transposed { [second, first] } else { [first, second] }
    }

    fn reach(&self) -> usize {
        (self.axis.kernel - 1) * self.axis.dilation
    }

    /// The rows of the source, and of the result.
    pub fn rows(&self) -> [usize; 2] {
        self.oriented([self.axis.input, self.axis.output])
    }

    /// Whether a row of the result needs others than the same row of the source.
    pub fn slides(&self) -> bool {
        !self.axis.is_pointwise()
    }

    /// Whether every band of the result has one of the source, from which it is a convolution.
    pub fn takes_bands(&self) -> bool {
        self.axis.padding.iter().all(|&side| side <= self.reach())
            && (!self.is_transposed || self.axis.stride <= self.reach() + 1)
    }

    /// The rows of the source that some of the result need.
    pub fn source_of(&self, rows: &Range<usize>) -> Range<usize> {
        let ConvAxis { stride, padding: [before, _], .. } = self.axis;
        let (first, last) = match self.is_transposed {
            true => (
                (rows.start + before).saturating_sub(self.reach()).div_ceil(stride),
                (rows.end - 1 + before) / stride,
            ),
            false => (
                (rows.start * stride).saturating_sub(before),
                ((rows.end - 1) * stride + self.reach()).saturating_sub(before),
            ),
        };
        let bottom = self.rows()[0] - 1;
        first.min(bottom)..last.min(bottom) + 1
    }

    /// The convolution from some rows of the source to some of the result.
    pub fn between(
        &self,
        params: ParamsConv2D,
        images: usize,
        rows: &[Range<usize>; 2],
    ) -> ParamsConv2D {
        let ([input, output], axis) = (self.oriented(rows.each_ref()), self.axis);
        // The CPU's kernels never look at the padding behind.
        let padding = [axis.padding[0] + input.start - output.start * axis.stride, axis.padding[1]];
        let axis = ConvAxis { input: input.len(), output: output.len(), padding, ..axis };
        params.resized(images, self.along, axis)
    }
}
