//! The geometry of a convolution, checked once so that kernels can trust it.

use super::{Dims, Layout, Result, Tuple, dims, error};

/// The largest stride, dilation or padding. It keeps index arithmetic far from overflow.
pub(super) const MAX_STEP: usize = i32::MAX as usize;

/// The zeros around the input of a convolution with `D` spatial axes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Padding<const D: usize> {
    /// `[before, after]` for each axis.
    Sides([[usize; 2]; D]),
    /// Enough for `ceil(input / stride)` outputs. An odd zero goes at the end.
    Same,
    /// All of it in front, so that no output sees a later input. 1-D only.
    Causal,
}

impl<const D: usize> From<usize> for Padding<D> {
    fn from(each_side: usize) -> Self {
        Self::Sides([[each_side; 2]; D])
    }
}

/// Which family of kernels computes a convolution.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum ConvAlgorithm {
    /// Whichever is expected to be fastest for the shape.
    #[default]
    Auto,
    /// Plain sums of products: an output depends on its own window alone, to the bit.
    Direct,
    /// Plain sums as an implicit matrix product, which takes every shape.
    Gemm,
    /// Plain sums with whole groups in a vector, for groups of a few channels. Like the families
    /// below, it acts as `Auto` on shapes that it does not take.
    Depthwise,
    /// Plain sums arranged for results of a few channels.
    Thin,
    /// Winograd's fewer multiplications, for `f32` kernels whose windows overlap.
    Winograd,
    /// Block-Toeplitz matrices, for wide `f32` kernels with a few channels.
    Toeplitz,
}

/// The settings of a convolution with `D` spatial axes, before they meet any shape.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ConvOptions<const D: usize> {
    /// Input steps between neighbouring outputs.
    pub stride: [usize; D],
    /// Zeros around the input. A transposed convolution crops this much from its output.
    pub padding: Padding<D>,
    /// Input steps between neighbouring taps.
    pub dilation: [usize; D],
    /// Independent slices of the channels.
    pub groups: usize,
}

impl<const D: usize> Default for ConvOptions<D> {
    fn default() -> Self {
        Self { stride: [1; D], padding: 0.into(), dilation: [1; D], groups: 1 }
    }
}

/// One spatial axis: output `o` reads the inputs `o * stride + tap * dilation - padding[0]`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub struct ConvAxis {
    /// Length of the input.
    pub input: usize,
    /// Length of the output. The mirror of a transposed convolution may have room for more.
    pub output: usize,
    /// Number of taps.
    pub kernel: usize,
    /// Input steps between neighbouring outputs.
    pub stride: usize,
    /// Input steps between neighbouring taps.
    pub dilation: usize,
    /// Zeros before and after the input.
    pub padding: [usize; 2],
}

impl ConvAxis {
    pub(crate) const UNIT: Self =
        Self { input: 1, output: 1, kernel: 1, stride: 1, dilation: 1, padding: [0; 2] };

    pub(crate) fn is_pointwise(&self) -> bool {
        (self.kernel, self.stride, self.padding[0], self.output) == (1, 1, 0, self.input)
    }
}

/// A convolution over `D` spatial axes whose sizes are known to fit together.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct ParamsConv<const D: usize> {
    batch: usize,
    in_channels: usize,
    out_channels: usize,
    groups: usize,
    axes: [ConvAxis; D],
    algorithm: ConvAlgorithm,
}

/// A checked convolution over `(N, C, L)`.
pub type ParamsConv1D = ParamsConv<1>;
/// A checked convolution over `(N, C, H, W)`.
pub type ParamsConv2D = ParamsConv<2>;

impl ParamsConv2D {
    /// A dense layer, as one tap on a row of pixels. No size may be 0.
    pub(crate) fn dense(pixels: usize, in_channels: usize, out_channels: usize) -> Self {
        let axes = [ConvAxis::UNIT, ConvAxis { input: pixels, output: pixels, ..ConvAxis::UNIT }];
        let algorithm = ConvAlgorithm::Direct;
        Self { batch: 1, in_channels, out_channels, groups: 1, axes, algorithm }
    }

    /// A depthwise layer, for axes that are known to fit.
    pub(crate) fn depthwise(batch: usize, channels: usize, axes: [ConvAxis; 2]) -> Self {
        Self { batch, groups: channels, axes, ..Self::dense(1, channels, channels) }
    }

    /// The 3-D convolution that this is one slice of.
    pub(crate) fn with_depth(self, depth: ConvAxis) -> ParamsConv<3> {
        let Self { batch, in_channels, out_channels, groups, axes, algorithm } = self;
        let axes = [depth, axes[0], axes[1]];
        ParamsConv { batch, in_channels, out_channels, groups, axes, algorithm }
    }
}

/// Why some sizes do not fit, before the op and its arguments are added to the message.
type Checked<T> = std::result::Result<T, String>;

fn require(holds: bool, otherwise: impl FnOnce() -> String) -> Checked<()> {
    if holds { Ok(()) } else { Err(otherwise()) }
}

impl<const D: usize> ParamsConv<D> {
    /// Checks an input `(N, C, ...)` or `(C, ...)` against a weight `(O, C / groups, ...)`.
    pub fn new(input: &[usize], weight: &[usize], options: &ConvOptions<D>) -> Result<Self> {
        Self::forward(input, weight, options)
            .map_err(|why| options.explain("conv", input, weight, &why))?
            .addressable()
    }

    /// Checks a transposed convolution with a weight `(C, O / groups, ...)`, and describes its
    /// mirror: the ordinary convolution from its output to its input.
    pub fn transposed(
        input: &[usize],
        weight: &[usize],
        options: &ConvOptions<D>,
        output_padding: [usize; D],
    ) -> Result<Self> {
        Self::mirror(input, weight, options, output_padding)
            .map_err(|why| options.explain("conv_transpose", input, weight, &why))?
            .addressable()
    }

    fn forward(input: &[usize], weight: &[usize], options: &ConvOptions<D>) -> Checked<Self> {
        let (mut params, channels, sizes) = Self::from_weight(input, weight, options)?;
        require(channels == params.in_channels, || {
            format!("the input has {channels} channels, but {} are needed", params.in_channels)
        })?;
        for (index, axis) in params.axes.iter_mut().enumerate() {
            let reach = (axis.kernel - 1) * axis.dilation;
            axis.input = sizes[index];
            axis.padding = match options.padding {
                Padding::Sides(sides) => sides[index],
                Padding::Causal => [reach, 0],
                Padding::Same => {
                    let last_start = (axis.input - 1) / axis.stride * axis.stride;
                    let total = (last_start + reach + 1).saturating_sub(axis.input);
                    [total / 2, total - total / 2]
                }
            };
            let padded = axis.input + axis.padding[0] + axis.padding[1];
            require(padded > reach, || {
                format!("the padded input has size {padded}, but the kernel spans {}", reach + 1)
            })?;
            axis.output = (padded - reach - 1) / axis.stride + 1;
        }
        Ok(params)
    }

    fn mirror(
        input: &[usize],
        weight: &[usize],
        options: &ConvOptions<D>,
        output_padding: [usize; D],
    ) -> Checked<Self> {
        let (mut params, channels, sizes) = Self::from_weight(input, weight, options)?;
        require(channels == params.out_channels, || {
            format!("the input has {channels} channels, but {} are needed", params.out_channels)
        })?;
        let Padding::Sides(sides) = options.padding else {
            return Err("the padding must be given in numbers".into());
        };
        for (index, axis) in params.axes.iter_mut().enumerate() {
            let extra = output_padding[index];
            require(extra < axis.stride.max(axis.dilation), || {
                format!("output_padding {extra} must be less than the stride or the dilation")
            })?;
            (axis.output, axis.padding) = (sizes[index], sides[index]);
            let full = (axis.output - 1)
                .checked_mul(axis.stride)
                .and_then(|start| start.checked_add((axis.kernel - 1) * axis.dilation + extra + 1))
                .ok_or("the output is too large")?;
            let cropped = axis.padding[0] + axis.padding[1];
            require(full > cropped, || {
                format!("the padding crops {cropped} from an output of size {full}")
            })?;
            axis.input = full - cropped;
        }
        Ok(params)
    }

    /// What both directions share. Also returns the input's channels and spatial sizes.
    fn from_weight<'a>(
        input: &'a [usize],
        weight: &[usize],
        options: &ConvOptions<D>,
    ) -> Checked<(Self, usize, &'a [usize])> {
        require(input.len() == D + 1 || input.len() == D + 2, || {
            format!("the input must have {} dimensions, or {} without a batch", D + 2, D + 1)
        })?;
        require(weight.len() == D + 2, || format!("the weight must have {} dimensions", D + 2))?;
        Layout::check_size(input).and(Layout::check_size(weight)).map_err(|e| e.to_string())?;
        options.check()?;
        let (leading, sizes) = input.split_at(input.len() - D);
        require(!sizes.contains(&0), || "the input must not have a spatial size of 0".into())?;
        require(weight[2..].iter().all(|size| (1..=MAX_STEP).contains(size)), || {
            format!("each kernel size must be from 1 to {MAX_STEP}")
        })?;
        let groups = options.groups;
        require(weight[0].is_multiple_of(groups), || {
            format!("the weight's {} filters do not divide into {groups} groups", weight[0])
        })?;
        let causal = options.padding == Padding::Causal;
        let params = Self {
            batch: if leading.len() == 2 { leading[0] } else { 1 },
            in_channels: weight[1].saturating_mul(groups),
            out_channels: weight[0],
            groups,
            axes: std::array::from_fn(|index| ConvAxis {
                kernel: weight[2 + index],
                stride: options.stride[index],
                dilation: options.dilation[index],
                ..ConvAxis::UNIT
            }),
            algorithm: if causal { ConvAlgorithm::Direct } else { ConvAlgorithm::Auto },
        };
        Ok((params, leading[leading.len() - 1], sizes))
    }

    fn addressable(self) -> Result<Self> {
        Layout::check_size(&self.input_shape())?;
        Layout::check_size(&self.output_shape())?;
        Ok(self)
    }

    /// Asks for an algorithm, unless one is already required, as it is by causal padding.
    pub fn with_algorithm(self, algorithm: ConvAlgorithm) -> Self {
        if self.algorithm == ConvAlgorithm::Auto { Self { algorithm, ..self } } else { self }
    }

    /// Number of samples; 1 for an unbatched input.
    pub fn batch(&self) -> usize {
        self.batch
    }

    /// Input channels of all groups together.
    pub fn in_channels(&self) -> usize {
        self.in_channels
    }

    /// Output channels of all groups together.
    pub fn out_channels(&self) -> usize {
        self.out_channels
    }

    /// Independent slices of the channels.
    pub fn groups(&self) -> usize {
        self.groups
    }

    /// The spatial axes, in the order of depth, height and width.
    pub fn axes(&self) -> [ConvAxis; D] {
        self.axes
    }

    /// The algorithm asked for.
    pub fn algorithm(&self) -> ConvAlgorithm {
        self.algorithm
    }

    pub(crate) fn input_shape(&self) -> Dims {
        self.shape([self.batch, self.in_channels], |axis| axis.input)
    }

    pub(crate) fn output_shape(&self) -> Dims {
        self.shape([self.batch, self.out_channels], |axis| axis.output)
    }

    pub(crate) fn weight_shape(&self) -> Dims {
        self.shape([self.out_channels, self.in_channels / self.groups], |axis| axis.kernel)
    }

    fn shape(&self, leading: [usize; 2], size: impl Fn(&ConvAxis) -> usize) -> Dims {
        dims(D + 2, |axis| if axis < 2 { leading[axis] } else { size(&self.axes[axis - 2]) })
    }

    /// The same with other sizes along the batch and one axis, which the caller has made to fit.
    pub(crate) fn resized(mut self, batch: usize, index: usize, axis: ConvAxis) -> Self {
        (self.batch, self.axes[index]) = (batch, axis);
        self
    }

    pub(crate) fn with_batch(self, batch: usize) -> Self {
        Self { batch, ..self }
    }

    /// The same for other numbers of input channels, output channels and groups.
    pub(crate) fn with_channels(self, [in_channels, out_channels, groups]: [usize; 3]) -> Self {
        Self { in_channels, out_channels, groups, ..self }
    }

    /// Whether each output pixel comes from its own input pixel alone.
    pub(crate) fn is_pointwise(&self) -> bool {
        self.axes.iter().all(ConvAxis::is_pointwise)
    }

    /// The form that kernels take, in which 1-D is 2-D of height one. Of 3-D it is one slice.
    pub(crate) fn planar(&self) -> ParamsConv2D {
        const { assert!(1 <= D && D <= 3) };
        let Self { batch, in_channels, out_channels, groups, axes, algorithm } = *self;
        let axes = [D.checked_sub(2).map_or(ConvAxis::UNIT, |rows| axes[rows]), axes[D - 1]];
        ParamsConv { batch, in_channels, out_channels, groups, axes, algorithm }
    }
}

impl<const D: usize> ConvOptions<D> {
    fn check(&self) -> Checked<()> {
        let mut steps = self.stride.iter().chain(&self.dilation).chain([&self.groups]);
        require(steps.all(|step| (1..=MAX_STEP).contains(step)), || {
            format!("stride, dilation and groups must be from 1 to {MAX_STEP}")
        })?;
        match self.padding {
            Padding::Sides(sides) => {
                require(sides.iter().flatten().all(|&p| p <= MAX_STEP), || {
                    format!("the padding must be at most {MAX_STEP}")
                })
            }
            Padding::Causal => require(D == 1, || "causal padding is for 1-D input only".into()),
            Padding::Same => Ok(()),
        }
    }

    fn explain(&self, op: &str, input: &[usize], weight: &[usize], why: &str) -> super::Error {
        let padding = match self.padding {
            Padding::Sides(sides) if sides.iter().all(|[before, after]| before == after) => {
                Tuple(&sides.map(|[before, _]| before)).to_string()
            }
            Padding::Sides(sides) => format!("{:?}", sides.map(|[before, after]| (before, after))),
            Padding::Same => "'same'".into(),
            Padding::Causal => "'causal'".into(),
        };
        error!(
            Value,
            "{op}{D}d: {why} (input {}, weight {}, stride {}, padding {padding}, dilation {}, \
             groups {})",
            Tuple(input),
            Tuple(weight),
            Tuple(&self.stride),
            Tuple(&self.dilation),
            self.groups
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_kernel_wider_than_the_input_names_both_sizes() {
        let options = ConvOptions { stride: [4], dilation: [3], ..Default::default() };
        let message = ParamsConv1D::new(&[1, 1, 6], &[1, 1, 3], &options).unwrap_err().to_string();
        assert!(message.starts_with("conv1d: the padded input has size 6, but the kernel spans 7"));
    }

    #[test]
    fn same_padding_puts_the_odd_zero_last() {
        for (stride, output) in [(1, 3), (2, 2)] {
            let options =
                ConvOptions { stride: [stride], padding: Padding::Same, ..Default::default() };
            let [axis] = ParamsConv1D::new(&[1, 3], &[1, 1, 2], &options).unwrap().axes();
            assert_eq!((axis.padding, axis.output), ([0, 1], output));
        }
    }

    #[test]
    fn extreme_settings_are_errors() {
        for value in [0, usize::MAX] {
            let base = ConvOptions::<2>::default();
            for options in [
                ConvOptions { stride: [1, value], ..base },
                ConvOptions { dilation: [value, 1], ..base },
                ConvOptions { groups: value, ..base },
            ] {
                assert!(ParamsConv2D::new(&[1, 2, 5, 5], &[2, 2, 3, 3], &options).is_err());
                assert!(
                    ParamsConv::transposed(&[2, 5, 5], &[2, 2, 3, 3], &options, [0; 2]).is_err()
                );
            }
        }
    }
}
