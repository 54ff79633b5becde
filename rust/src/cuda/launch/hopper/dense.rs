//! The three passes of a layer without groups, whose channels fill whole chunks.

use super::tensor_map::{TensorMap, TensorMaps, WindowAxis, chunk, line};
use super::tiles::{Choice, Splitting, WgmmaProduct};
use crate::base::{ConvAxis, DType, Result};
use crate::cuda::array::{DeviceArray, Divider};
use crate::cuda::function::ArgsLayout;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs, c_type};
use crate::cuda::launch::reduce::sum_splits;

#[repr(C)]
struct HopperArgs {
    /// Of the source and the other operand.
    maps: TensorMaps,
    bias: u64,
    output: u64,
    grid: [Divider; 2],
    images: u32,
    windows: u32,
    target_size: [u32; 2],
    tiles: u32,
    splits: u32,
    unused: [u32; 10],
}

#[repr(transparent)]
struct GatherArgs(HopperArgs);

#[repr(transparent)]
struct WeightGradArgs(HopperArgs);

impl KernelArgs for GatherArgs {
    const DECLARED: (&str, &str) = ("hopper_gather.cu", "HopperArgs");
    const LAYOUT: ArgsLayout = TensorMaps::LAYOUT;
}

impl KernelArgs for WeightGradArgs {
    const DECLARED: (&str, &str) = ("hopper_weight_grad.cu", "HopperArgs");
    const LAYOUT: ArgsLayout = TensorMaps::LAYOUT;
}

/// What windows are read from.
#[derive(Clone, Copy)]
pub struct Images {
    pub address: u64,
    /// Between pixels, rows and images, unless they are dense.
    pub pitches: Option<[usize; 3]>,
}

impl Images {
    pub fn dense(address: u64) -> Self {
        Self { address, pitches: None }
    }
}

#[derive(Clone, Copy)]
pub struct Dense {
    pub dtype: DType,
    pub batch: usize,
    /// Of the input and the output.
    pub channels: [usize; 2],
    pub axes: [ConvAxis; 2],
}

/// The windows of one phase. `Axis` in `cuda/hopper_gather.cu` has the same formulas.
fn window_axis(axis: ConvAxis, backward: bool) -> WindowAxis {
    let ConvAxis { input, output, kernel, stride, dilation, padding: [padding, _] } = axis;
    if !backward {
        return WindowAxis { size: input, count: output, step: stride, lower: -(padding as i64) };
    }
    let lower = (padding as i64 - ((kernel - 1) * dilation) as i64).div_euclid(stride as i64);
    WindowAxis { size: output, count: input.div_ceil(stride), step: 1, lower }
}

/// Whether TMA can sweep this axis in every pass, and could at any other length.
fn is_within_limits(axis: ConvAxis) -> bool {
    let reach = (axis.kernel - 1) * axis.dilation;
    // A tap's offset has 8 bits.
    if reach > 255 || axis.stride > 8 || axis.padding.iter().any(|&padding| padding > 1024) {
        return false;
    }
    let of_length = |input: usize| {
        let output = (input + axis.padding[0] + axis.padding[1] - reach - 1) / axis.stride + 1;
        ConvAxis { input, output, ..axis }
    };
    let mut axes = (256..256 + axis.stride).map(of_length).chain([axis]);
    axes.all(|axis| {
        [false, true].iter().all(|&backward| window_axis(axis, backward).is_within_limits())
    })
}

impl Dense {
    pub fn fits(&self) -> bool {
        let Self { dtype, batch, channels: [inputs, outputs], axes: [down, along] } = *self;
        // Tiles overhang, and the phases of the input gradient round its size up.
        let shapes = [
            [batch, down.input + down.stride, along.input + along.stride, inputs],
            [batch, down.output, along.output, outputs],
            [outputs, down.kernel, along.kernel, inputs.next_multiple_of(line(dtype))],
        ];
        let count = |shape: &[usize; 4]| shape.iter().fold(1, |n: usize, &m| n.saturating_mul(m));
        self.channels.iter().all(|channels| channels.is_multiple_of(chunk(dtype)))
            && self.axes.into_iter().all(is_within_limits)
            && shapes.iter().all(|shape| count(shape) < 1 << 31)
    }

    fn taps(&self) -> usize {
        self.axes[0].kernel * self.axes[1].kernel
    }

    /// Of the source and the target.
    fn channels(&self, backward: bool) -> [usize; 2] {
        let [inputs, outputs] = self.channels;
        if backward { [outputs, inputs] } else { [inputs, outputs] }
    }

    fn windows(&self, backward: bool) -> usize {
        self.axes.iter().map(|&axis| window_axis(axis, backward).count).product::<usize>()
            * self.batch
    }

    fn kernel(&self, function: &'static str, backward: bool, choice: Choice) -> Kernel {
        let [source, target] = self.channels(backward);
        let [height, width] =
            self.axes.map(|ConvAxis { kernel, stride, dilation, padding, .. }| {
                format!("{kernel}, {stride}, {dilation}, {}", padding[0])
            });
        let kernel = choice.tile.configure(Kernel::new(function).of(self.dtype));
        let kernel = kernel.define("SOURCE", source).define("TARGET", target);
        kernel.define("HEIGHT", height).define("WIDTH", width)
    }

    /// Without a bias or an output. `lines` are the windows of one load.
    fn args(
        &self,
        gpu: &Gpu,
        backward: bool,
        (source, lines): (Images, usize),
        other: TensorMap,
        choice: Choice,
    ) -> Result<HopperArgs> {
        let ([channels, _], window_axes) =
            (self.channels(backward), self.axes.map(|axis| window_axis(axis, backward)));
        let row = channels * window_axes[1].size;
        let memory =
            (source.address, source.pitches.unwrap_or([channels, row, row * window_axes[0].size]));
        let target_size = self.axes.map(|axis| if backward { axis.input } else { axis.output });
        let sizes = [self.batch, channels];
        let source = TensorMap::windows(gpu, self.dtype, memory, sizes, window_axes, lines)?;
        Ok(HopperArgs {
            maps: TensorMaps::new([source, other]),
            bias: 0,
            output: 0,
            grid: window_axes.map(|window_axis| Divider::new(window_axis.count)),
            images: self.batch as u32,
            windows: self.windows(backward) as u32,
            target_size: target_size.map(|size| size as u32),
            tiles: choice.tiles as u32,
            splits: choice.splits as u32,
            unused: [0; 10],
        })
    }

    /// `weights` are `[target channel][tap][source channel]`. The target may be of floats.
    pub fn gather(
        &self,
        gpu: &Gpu,
        backward: bool,
        source: Images,
        weights: u64,
        bias: u64,
        target: &DeviceArray,
    ) -> Result<()> {
        let [channels, columns] = self.channels(backward);
        let product = WgmmaProduct {
            rows: self.windows(backward),
            columns,
            matrices: if backward { self.axes[0].stride * self.axes[1].stride } else { 1 },
            steps: self.taps() * channels.div_ceil(line(self.dtype)),
            sum_size: target.dtype.size(),
            transposes: false,
            splitting: Splitting::Never,
        };
        let choice = product.choose(gpu.properties.multiprocessors);
        let sizes = [channels, self.taps(), columns];
        let memory = (weights, [channels, channels * self.taps()]);
        let map = TensorMap::boxes(gpu, self.dtype, memory, sizes, choice.tile.columns)?;
        let args = self.args(gpu, backward, (source, choice.tile.rows), map, choice)?;
        let kernel = self
            .kernel("hopper_gather", backward, choice)
            .define("BACKWARD", backward)
            .define("BIASED", bias != 0)
            .define("OUT", c_type(target.dtype));
        let args = GatherArgs(HopperArgs { bias, output: target.address, ..args });
        gpu.launch(&kernel, choice.tiles.min(choice.slots), &args)
    }

    /// The target's axes are the output channels, the taps and the input channels.
    pub fn weight_grad(
        &self,
        gpu: &Gpu,
        input: Images,
        grad: u64,
        target: &DeviceArray,
    ) -> Result<()> {
        let ([channels, columns], line) = (self.channels, line(self.dtype));
        let product = WgmmaProduct {
            rows: self.taps() * channels.next_multiple_of(line),
            columns,
            matrices: 1,
            steps: self.windows(false).div_ceil(line),
            sum_size: DType::F32.size(),
            transposes: self.dtype == DType::F32,
            splitting: Splitting::InSecondPass,
        };
        let choice = product.choose(gpu.properties.multiprocessors);
        let (memory, sizes) = ((grad, [columns; 2]), [columns, 1, self.windows(false)]);
        let map = TensorMap::boxes(gpu, self.dtype, memory, sizes, line)?;
        let args = self.args(gpu, false, (input, line), map, choice)?;
        let kernel = self.kernel("hopper_weight_grad", false, choice);
        sum_splits(gpu, choice.splits, target, |output| {
            let args = WeightGradArgs(HopperArgs { output, ..args });
            gpu.launch(&kernel, choice.tiles * choice.splits, &args)
        })
    }
}
