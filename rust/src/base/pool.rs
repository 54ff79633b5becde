//! The geometry of pooling, checked once so that kernels can trust it.

use std::ops::Range;

use super::conv::MAX_STEP;
use super::{ConvAxis, Dims, Layout, ParamsConv2D, Result, Tuple, dims, ensure};

/// The settings of a sliding pool with `D` spatial axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolOptions<const D: usize> {
    /// Taps per window.
    pub kernel: [usize; D],
    /// Input steps between neighbouring windows.
    pub stride: [usize; D],
    /// How far a window may reach past each edge; at most half the kernel.
    pub padding: [usize; D],
    /// Input steps between neighbouring taps.
    pub dilation: [usize; D],
    /// Keeps a last window that hangs over the end.
    pub ceil_mode: bool,
}

impl<const D: usize> PoolOptions<D> {
    /// Windows of this size, side by side.
    pub fn new(kernel: [usize; D]) -> Self {
        Self { kernel, stride: kernel, padding: [0; D], dilation: [1; D], ceil_mode: false }
    }
}

/// One spatial axis of a pool. An adaptive one spreads its windows evenly over the input, and
/// has its longest window as `kernel`, a dilation of 1 and no padding.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct PoolAxis {
    pub input: usize,
    pub output: usize,
    pub kernel: usize,
    /// `None` for an adaptive pool.
    pub stride: Option<usize>,
    pub dilation: usize,
    pub padding: usize,
}

impl PoolAxis {
    const UNIT: Self =
        Self { input: 1, output: 1, kernel: 1, stride: Some(1), dilation: 1, padding: 0 };

    /// The taps of window `index` that lie inside the input, and the position of the first.
    /// Under dilation there may be none.
    #[inline(always)]
    pub fn window(&self, index: usize) -> (Range<usize>, usize) {
        let Some(stride) = self.stride else {
            let start = index * self.input / self.output;
            return (0..((index + 1) * self.input).div_ceil(self.output) - start, start);
        };
        let (start, reach) = (index * stride, (self.kernel - 1) * self.dilation);
        if start >= self.padding && start + reach < self.input + self.padding {
            return (0..self.kernel, start - self.padding);
        }
        let first = self.padding.saturating_sub(start).div_ceil(self.dilation);
        let end = (self.input + self.padding - start).div_ceil(self.dilation).min(self.kernel);
        (first..end.max(first), start + first * self.dilation - self.padding)
    }

    /// The windows that start at or before `position`, and end at or after it.
    #[inline]
    pub fn covering(&self, position: usize) -> Range<usize> {
        let Some(stride) = self.stride else {
            let end = ((position + 1) * self.output).div_ceil(self.input);
            return position * self.output / self.input..end;
        };
        let (padded, reach) = (position + self.padding, (self.kernel - 1) * self.dilation);
        padded.saturating_sub(reach).div_ceil(stride)..self.output.min(padded / stride + 1)
    }

    /// The size of window `index` with its padding, but without what hangs over beyond that.
    #[inline]
    pub fn padded_len(&self, index: usize) -> usize {
        match self.stride {
            Some(stride) => self.kernel.min(self.input + 2 * self.padding - index * stride),
            None => self.window(index).0.len(),
        }
    }
}

/// A pool whose sizes are known to fit together. 1-D is 2-D of height one.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ParamsPool {
    pub batch: usize,
    pub channels: usize,
    /// That of a 3-D pool, which no kernel takes.
    depth: PoolAxis,
    /// Height, then width.
    pub axes: [PoolAxis; 2],
    /// How many spatial axes the tensors have.
    pub rank: usize,
}

impl ParamsPool {
    pub fn sliding<const D: usize>(
        op: &str,
        input: &[usize],
        options: &PoolOptions<D>,
    ) -> Result<Self> {
        let PoolOptions { kernel, stride, padding, dilation, ceil_mode } = *options;
        ensure!(
            [kernel, stride, dilation].iter().flatten().all(|step| (1..=MAX_STEP).contains(step)),
            Value,
            "{op}: kernel size {}, stride {} and dilation {} must be from 1 to {MAX_STEP}",
            Tuple(&kernel),
            Tuple(&stride),
            Tuple(&dilation)
        );
        Self::build::<D>(op, input, |index, size| {
            let (kernel, stride) = (kernel[index], stride[index]);
            let (padding, dilation) = (padding[index], dilation[index]);
            ensure!(
                padding <= kernel / 2,
                Value,
                "{op}: padding {padding} is more than half the kernel size {kernel}"
            );
            let (padded, span) = (size + 2 * padding, (kernel - 1) * dilation + 1);
            let room = padded + if ceil_mode { stride - 1 } else { 0 };
            ensure!(
                room >= span,
                Value,
                "{op}: the padded input has size {padded}, but the window spans {span} (input {})",
                Tuple(input)
            );
            // No window starts in the padding at the end.
            let output = ((room - span) / stride + 1).min((size + padding).div_ceil(stride));
            Ok(PoolAxis { input: size, output, kernel, stride: Some(stride), dilation, padding })
        })
    }

    pub fn adaptive<const D: usize>(op: &str, input: &[usize], output: [usize; D]) -> Result<Self> {
        Self::build::<D>(op, input, |index, size| {
            let output = output[index];
            Layout::check_size(&[size, output])?;
            let kernel = size.min(size.div_ceil(output.max(1)) + 1);
            Ok(PoolAxis { input: size, output, kernel, stride: None, ..PoolAxis::UNIT })
        })
    }

    fn build<const D: usize>(
        op: &str,
        input: &[usize],
        axis: impl Fn(usize, usize) -> Result<PoolAxis>,
    ) -> Result<Self> {
        ensure!(
            (input.len() == D + 1 || input.len() == D + 2)
                && !input[input.len() - D..].contains(&0),
            Value,
            "{op}: expected an input of {} dimensions, or {} without a batch, and no spatial size \
             of 0, but got shape {}",
            D + 2,
            D + 1,
            Tuple(input)
        );
        let (leading, sizes) = input.split_at(input.len() - D);
        let mut axes = [PoolAxis::UNIT; 3];
        for (index, &size) in sizes.iter().enumerate() {
            axes[3 - D + index] = axis(index, size)?;
        }
        let batch = if leading.len() == 2 { leading[0] } else { 1 };
        let [depth, axes @ ..] = axes;
        Ok(Self { batch, channels: leading[leading.len() - 1], depth, axes, rank: D })
    }

    /// The depthwise convolution with the same windows, unless the pool is adaptive.
    pub(crate) fn as_conv(&self) -> Option<ParamsConv2D> {
        let convert = |PoolAxis { input, output, kernel, stride, dilation, padding }| {
            Some(ConvAxis {
                input,
                output,
                kernel,
                stride: stride?,
                dilation,
                padding: [padding; 2],
            })
        };
        let [rows, columns] = self.axes.map(convert);
        Some(ParamsConv2D::depthwise(self.batch, self.channels, [rows?, columns?]))
    }

    /// The reverse of `as_conv`. It knows only the padding in front, so `padded_len` means nothing.
    pub(crate) fn like(conv: &ParamsConv2D) -> Self {
        let convert =
            |ConvAxis { input, output, kernel, stride, dilation, padding: [padding, _] }| {
                PoolAxis { input, output, kernel, stride: Some(stride), dilation, padding }
            };
        let (batch, channels, axes) = (conv.batch(), conv.in_channels(), conv.axes().map(convert));
        Self { batch, channels, depth: PoolAxis::UNIT, axes, rank: 2 }
    }

    pub fn input_shape(&self) -> Dims {
        self.shape(|axis| axis.input)
    }

    pub fn output_shape(&self) -> Dims {
        self.shape(|axis| axis.output)
    }

    fn shape(&self, size: impl Fn(&PoolAxis) -> usize) -> Dims {
        dims(2 + self.rank, |axis| match axis {
            0 => self.batch,
            1 => self.channels,
            2 if self.rank == 3 => size(&self.depth),
            _ => size(&self.axes[axis - self.rank]),
        })
    }
}
