//! The three passes of a convolution: which kernel runs them, and the implicit matrix products.
//!
//! The choice depends on the layer and not on the size of its input, short of tensors that need
//! 64-bit offsets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::hopper::Hopper;
use super::map::packed;
use super::product::{Fragments, Launch, Product, ProductPlan, chunk};
use super::reduce::{reduce, sum_splits};
use super::{depthwise, long_filter, small_groups};
use crate::backend::{ConvFusion, Pointwise, Reduction, Source, View, ViewMut};
use crate::base::{ConvAxis, DType, ParamsConv2D, Result};
use crate::cuda::array::{Array, Divider, address, address_or_null, is_aligned};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

static TF32: AtomicBool = AtomicBool::new(true);

/// Lets float32 convolutions round their operands to TF32, which tensor cores multiply much
/// faster, or makes them keep full precision. It is on at first, and holds for the whole process.
pub fn set_tf32(enabled: bool) {
    TF32.store(enabled, Relaxed);
}

/// Whether float32 convolutions may use TF32.
pub fn tf32() -> bool {
    TF32.load(Relaxed)
}

#[derive(Clone, Copy)]
#[repr(C)]
struct Filter {
    groups: u32,
    source_channels: u32,
    target_channels: u32,
    /// The kernel's size, the stride, the dilation and the tap step.
    steps: [[u32; 2]; 4],
}

#[repr(C)]
struct ConvArgs {
    plan: ProductPlan,
    filter: Filter,
    pixels: u32,
    source: u64,
    other: u64,
    bias: u64,
    output: u64,
    source_size: [usize; 2],
    target_size: [usize; 2],
    padding: [usize; 2],
    grid: [Divider; 2],
}

declared_in!("conv.cu": ConvArgs);

/// A convolution as a gather from a source to a target, which `backward` swaps.
struct Geometry {
    backward: bool,
    axes: [ConvAxis; 2],
    groups: usize,
    /// Per group: the source's, then the target's.
    channels: [usize; 2],
    taps: usize,
    /// The windows along each axis, and in the whole batch, in one phase.
    grid: [usize; 2],
    pixels: usize,
    narrow: bool,
}

impl Geometry {
    fn new(params: &ParamsConv2D, backward: bool) -> Self {
        let (axes, groups) = (params.axes(), params.groups());
        let mut channels = [params.in_channels() / groups, params.out_channels() / groups];
        channels.rotate_left(backward.into());
        let grid =
            axes.map(|axis| if backward { axis.input.div_ceil(axis.stride) } else { axis.output });
        let (taps, pixels) = (axes[0].kernel * axes[1].kernel, params.batch() * grid[0] * grid[1]);
        Self { backward, axes, groups, channels, taps, grid, pixels, narrow: is_narrow(params) }
    }

    fn uses_tensor_cores(&self, gpu: &Gpu, dtype: DType) -> bool {
        let worthwhile = self.channels[0] * self.channels[1] >= 16;
        (dtype == DType::BF16 || (dtype == DType::F32 && tf32()))
            && gpu.properties.capability >= (8, 0)
            && self.narrow
            && worthwhile
    }

    fn filter(&self) -> Filter {
        let each = |value: fn(ConvAxis) -> usize| self.axes.map(|axis| value(axis) as u32);
        let tap_step = |axis: ConvAxis| axis.stride / gcd(axis.stride, axis.dilation);
        let [groups, source_channels, target_channels] =
            [self.groups, self.channels[0], self.channels[1]].map(|count| count as u32);
        let steps = [each(|a| a.kernel), each(|a| a.stride), each(|a| a.dilation), each(tap_step)];
        Filter { groups, source_channels, target_channels, steps }
    }

    fn specialize(&self, kernel: Kernel, tensor_cores: bool) -> Kernel {
        let kernel = kernel.define("BACKWARD", self.backward);
        if !tensor_cores {
            return kernel;
        }
        let Filter { groups, source_channels, target_channels, steps } = self.filter();
        let steps = steps.map(|[height, width]| format!("{{{height}, {width}}}")).join(", ");
        kernel.define(
            "FILTER",
            format_args!("{{{groups}, {source_channels}, {target_channels}, {steps}}}"),
        )
    }

    fn args(&self, plan: ProductPlan, [source, other, bias, output]: [u64; 4]) -> ConvArgs {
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
fn is_narrow(params: &ParamsConv2D) -> bool {
    let shapes = [params.input_shape(), params.output_shape(), params.weight_shape()];
    let reach =
        |axis: &ConvAxis| axis.input + axis.padding[0] + axis.padding[1] + 16 * axis.dilation;
    shapes.iter().all(|shape| shape.iter().product::<usize>() < 1 << 31)
        && params.axes().iter().all(|axis| reach(axis) < 1 << 30)
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// The forward pass, or if `backward` the input gradient.
fn gather(
    gpu: &Gpu,
    params: &ParamsConv2D,
    backward: bool,
    [source, weight]: [View; 2],
    bias: Option<View>,
    target: View,
) -> Result<()> {
    if let Some(layer) = Hopper::plan(gpu, params, &target) {
        return layer.gather(gpu, backward, [source, weight], bias, target);
    }
    let (geometry, dtype) = (Geometry::new(params, backward), source.dtype());
    if geometry.narrow && depthwise::suits(params, dtype) {
        return depthwise::gather(gpu, params, backward, [source, weight], bias, target);
    }
    if geometry.narrow && long_filter::suits(params, dtype) {
        return long_filter::gather(gpu, params, backward, [source, weight], bias, target);
    }
    if geometry.narrow && small_groups::suits(params, &target) {
        return small_groups::gather(gpu, params, backward, [source, weight], bias, target);
    }
    let Geometry {
        groups, channels: [source_channels, columns], taps, pixels: rows, narrow, ..
    } = geometry;
    let weight = Array::from(weight);
    let (shape, strides) = (&weight.shape, &weight.strides);
    let grouped = weight.strided(
        &[groups, shape[0] / groups, shape[1], shape[2], shape[3]],
        &[strides[0] * (shape[0] / groups), strides[0], strides[1], strides[2], strides[3]],
    );
    let weight =
        packed(gpu, grouped.permute(if backward { &[0, 2, 3, 4, 1] } else { &[0, 1, 3, 4, 2] }))?;
    let tensor_cores = geometry.uses_tensor_cores(gpu, dtype).then(|| Fragments {
        along_depth: [true; 2],
        chunks: [chunk(address(&source), dtype, &[source_channels]); 2],
        pairs: columns.is_multiple_of(2) && is_aligned(address(&target), dtype, 2),
    });
    let phases = params.axes().map(|axis| if backward { axis.stride.min(axis.input) } else { 1 });
    let (slices, depth) = (groups * phases[0] * phases[1], taps * source_channels);
    let product =
        Product { dtype, slices, rows, columns, depth, narrow, splittable: false, tensor_cores };
    let Launch { kernel, blocks, plan, .. } = product.plan(gpu, "conv_gather")?;
    let addresses =
        [address(&source), weight.address, address_or_null(bias.as_ref()), address(&target)];
    gpu.launch(
        &geometry.specialize(kernel, tensor_cores.is_some()),
        blocks,
        &geometry.args(plan, addresses),
    )
}

impl Gpu {
    pub fn conv(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        fusion: ConvFusion,
        mut output: ViewMut,
    ) -> Result<()> {
        gather(self, params, fusion.transposed, [input, weight], fusion.bias, *output)?;
        let (sums, dtype) = (Source::View(*output), output.dtype());
        if let Some(residual) = fusion.residual {
            self.map(Pointwise::Add, dtype, &[sums, Source::View(residual)], output.reborrow())?;
        }
        let Some(bounds) = fusion.clamp else { return Ok(()) };
        let [low, high] = bounds.map(|bound| Source::Scalar(bound.into()));
        self.map(Pointwise::Clamp, dtype, &[sums, low, high], output)
    }

    pub fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        let grad_weight = *grad_weight;
        let (geometry, dtype) = (Geometry::new(params, false), input.dtype());
        let Geometry {
            groups: slices,
            channels: [in_channels, columns],
            taps,
            pixels: depth,
            narrow,
            ..
        } = geometry;
        if let Some(grad_bias) = grad_bias {
            let channels = params.out_channels();
            let gradients = Array::from(grad_output).strided(&[depth, channels], &[channels, 1]);
            reduce(
                self,
                Reduction::Sum,
                &gradients,
                &Array::from(grad_bias).strided(&[1, channels], &[0, 1]),
            )?;
        }
        if let Some(layer) = Hopper::plan(self, params, &grad_weight) {
            return layer.weight_grad(self, [input, grad_output], grad_weight);
        }
        if narrow && depthwise::suits(params, dtype) {
            return depthwise::weight_grad(self, params, [input, grad_output], grad_weight);
        }
        if narrow && long_filter::suits(params, dtype) {
            return long_filter::weight_grad(self, params, [input, grad_output], grad_weight);
        }
        if narrow && small_groups::suits(params, &grad_weight) {
            return small_groups::weight_grad(self, params, [input, grad_output], grad_weight);
        }
        let tensor_cores = geometry.uses_tensor_cores(self, dtype).then(|| Fragments {
            along_depth: [false; 2],
            chunks: [(input, in_channels), (grad_output, columns)]
                .map(|(view, channels)| chunk(address(&view), dtype, &[channels])),
            pairs: false,
        });
        let rows = taps * in_channels;
        let product =
            Product { dtype, slices, rows, columns, depth, narrow, splittable: true, tensor_cores };
        let Launch { kernel, blocks, splits, plan } = product.plan(self, "conv_weight_grad")?;
        let kernel = geometry.specialize(kernel, tensor_cores.is_some()).define("PARTIAL", true);
        sum_splits(self, splits, &Array::from(grad_weight).permute(&[0, 2, 3, 1]), |partial| {
            let addresses = [address(&input), address(&grad_output), 0, partial];
            self.launch(&kernel, blocks, &geometry.args(plan, addresses))
        })
    }
}
