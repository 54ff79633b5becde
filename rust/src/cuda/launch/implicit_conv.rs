//! The three passes of a convolution over two or three axes, as implicit matrix products.

use num_integer::gcd;

use super::conv::tf32;
use super::map::packed;
use super::product::{Access, Product, ProductLaunch, ProductPlan, chunk};
use super::reduce::sum_splits;
use crate::backend::View;
use crate::base::{ConvAxis, DType, Dims, ParamsConv, Result};
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null, is_aligned};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs};

#[derive(Clone, Copy)]
#[repr(C)]
struct Filter<const D: usize> {
    groups: u32,
    source_channels: u32,
    target_channels: u32,
    /// The kernel's size, the stride, the dilation and the tap step.
    steps: [[u32; D]; 4],
}

#[repr(C)]
struct ConvArgs<const D: usize> {
    plan: ProductPlan,
    filter: Filter<D>,
    pixels: u32,
    source: u64,
    other: u64,
    bias: u64,
    output: u64,
    source_size: [usize; D],
    target_size: [usize; D],
    padding: [usize; D],
    grid: [Divider; D],
}

impl<const D: usize> KernelArgs for ConvArgs<D> {
    const DECLARED: (&str, &str) = ("conv.cu", "ConvArgs");
}

/// A convolution as a gather from a source to a target, which `backward` swaps.
struct Gather<const D: usize> {
    backward: bool,
    axes: [ConvAxis; D],
    groups: usize,
    /// Per group: the source's, then the target's.
    channels: [usize; 2],
    taps: usize,
    /// The windows along each axis, and in the whole batch, in one phase.
    grid: [usize; D],
    pixels: usize,
    narrow: bool,
}

impl<const D: usize> Gather<D> {
    fn new(params: &ParamsConv<D>, backward: bool) -> Self {
        let (axes, groups) = (params.axes(), params.groups());
        let mut channels = [params.in_channels() / groups, params.out_channels() / groups];
        channels.rotate_left(backward.into());
        let grid =
            axes.map(|axis| if backward { axis.input.div_ceil(axis.stride) } else { axis.output });
        let taps = axes.iter().map(|axis| axis.kernel).product();
        let pixels = params.batch() * grid.iter().product::<usize>();
        Self { backward, axes, groups, channels, taps, grid, pixels, narrow: is_narrow(params) }
    }

    fn uses_tensor_cores(&self, gpu: &Gpu, dtype: DType) -> bool {
        let worthwhile = self.channels[0] * self.channels[1] >= 16;
        (dtype == DType::BF16 || (dtype == DType::F32 && tf32()))
            && gpu.properties.capability >= (8, 0)
            && self.narrow
            && worthwhile
    }

    fn filter(&self) -> Filter<D> {
        let each = |value: fn(ConvAxis) -> usize| self.axes.map(|axis| value(axis) as u32);
        let tap_step = |axis: ConvAxis| axis.stride / gcd(axis.stride, axis.dilation);
        let [groups, source_channels, target_channels] =
            [self.groups, self.channels[0], self.channels[1]].map(|count| count as u32);
        let steps = [each(|a| a.kernel), each(|a| a.stride), each(|a| a.dilation), each(tap_step)];
        Filter { groups, source_channels, target_channels, steps }
    }

    fn specialize(&self, kernel: Kernel, tensor_cores: bool) -> Kernel {
        let kernel = kernel.define("AXES", D).define("BACKWARD", self.backward);
        if !tensor_cores {
            return kernel;
        }
        let Filter { groups, source_channels, target_channels, steps } = self.filter();
        let list = |values: [u32; D]| format!("{{{}}}", values.map(|n| n.to_string()).join(", "));
        let steps = steps.map(list).join(", ");
        kernel.define(
            "FILTER",
            format_args!("{{{groups}, {source_channels}, {target_channels}, {steps}}}"),
        )
    }

    fn args(&self, plan: ProductPlan, [source, other, bias, output]: [u64; 4]) -> ConvArgs<D> {
        let mut sizes = [self.axes.map(|axis| axis.input), self.axes.map(|axis| axis.output)];
        sizes.rotate_left(self.backward.into());
        ConvArgs {
            plan,
            filter: self.filter(),
            pixels: self.pixels as u32,
            source,
            other,
            bias,
            output,
            source_size: sizes[0],
            target_size: sizes[1],
            padding: self.axes.map(|axis| axis.padding[0]),
            grid: self.grid.map(Divider::new),
        }
    }
}

/// Whether 32 bits hold every offset and coordinate, with room for a tile to overhang.
pub fn is_narrow<const D: usize>(params: &ParamsConv<D>) -> bool {
    let shapes = [params.input_shape(), params.output_shape(), params.weight_shape()];
    let reach =
        |axis: &ConvAxis| axis.input + axis.padding[0] + axis.padding[1] + 16 * axis.dilation;
    shapes.iter().all(|shape| shape.iter().product::<usize>() < 1 << 31)
        && params.axes().iter().all(|axis| reach(axis) < 1 << 30)
}

/// The same array with one axis moved to the end.
fn innermost(array: &DeviceArray, axis: usize) -> DeviceArray {
    let others = (0..array.shape.len()).filter(|&other| other != axis);
    array.permute(&others.chain([axis]).collect::<Dims>())
}

/// The forward pass, or if `backward` the input gradient.
pub fn gather<const D: usize>(
    gpu: &Gpu,
    params: &ParamsConv<D>,
    backward: bool,
    [source, weight]: [View; 2],
    bias: Option<View>,
    target: View,
) -> Result<()> {
    let (layer, dtype) = (Gather::new(params, backward), source.dtype());
    let Gather { groups, channels: [source_channels, columns], taps, pixels: rows, narrow, .. } =
        layer;
    let mut grouped = DeviceArray::from(weight);
    grouped.shape[0] /= groups;
    grouped.strides.insert(0, grouped.strides[0] * grouped.shape[0]);
    grouped.shape.insert(0, groups);
    let weight = packed(gpu, innermost(&grouped, if backward { 1 } else { 2 }))?;
    let tensor_cores = layer.uses_tensor_cores(gpu, dtype);
    let access = Access {
        along_depth: [true; 2],
        chunks: [chunk(address(&source), dtype, &[source_channels]); 2],
        pairs: columns.is_multiple_of(2) && is_aligned(address(&target), dtype, 2),
    };
    let phases = params.axes().map(|axis| if backward { axis.stride.min(axis.input) } else { 1 });
    let (slices, depth) = (groups * phases.iter().product::<usize>(), taps * source_channels);
    let product = Product {
        dtype,
        slices,
        rows,
        columns,
        depth,
        narrow,
        splittable: false,
        is_strided: false,
        tensor_cores,
        access,
    };
    let ProductLaunch { kernel, blocks, plan, .. } = product.plan(gpu, "conv_gather")?;
    let addresses =
        [address(&source), weight.address, address_or_null(bias.as_ref()), address(&target)];
    let kernel = layer.specialize(kernel, tensor_cores);
    gpu.launch(&kernel, blocks, &layer.args(plan, addresses))
}

pub fn weight_grad<const D: usize>(
    gpu: &Gpu,
    params: &ParamsConv<D>,
    [input, grad_output]: [View; 2],
    grad_weight: View,
) -> Result<()> {
    let (layer, dtype) = (Gather::new(params, false), input.dtype());
    let Gather { groups: slices, channels: [in_channels, columns], pixels: depth, narrow, .. } =
        layer;
    let tensor_cores = layer.uses_tensor_cores(gpu, dtype);
    let access = Access {
        along_depth: [false; 2],
        chunks: [(input, in_channels), (grad_output, columns)]
            .map(|(view, channels)| chunk(address(&view), dtype, &[channels])),
        pairs: false,
    };
    let rows = layer.taps * in_channels;
    let product = Product {
        dtype,
        slices,
        rows,
        columns,
        depth,
        narrow,
        splittable: true,
        is_strided: false,
        tensor_cores,
        access,
    };
    let ProductLaunch { kernel, blocks, splits, plan } = product.plan(gpu, "conv_weight_grad")?;
    let kernel = layer.specialize(kernel, tensor_cores).define("PARTIAL", true);
    sum_splits(gpu, splits, &innermost(&grad_weight.into(), 1), |partial| {
        let addresses = [address(&input), address(&grad_output), 0, partial];
        gpu.launch(&kernel, blocks, &layer.args(plan, addresses))
    })
}
