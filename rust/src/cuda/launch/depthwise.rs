//! Convolutions with one channel per group.

use super::map::packed;
use super::reduce::sum_splits;
use crate::backend::View;
use crate::base::{ConvAxis, DType, ParamsConv2D, Result};
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null, is_aligned};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

const THREADS: usize = 128;

#[repr(C)]
struct DepthwiseAxis {
    tiles: Divider,
    residues: Divider,
    /// The source's size, the target's, the dilation and the padding.
    sizes: [u32; 4],
}

#[repr(C)]
struct DepthwiseArgs {
    source: u64,
    other: u64,
    bias: u64,
    output: u64,
    axes: [DepthwiseAxis; 2],
    vectors: Divider,
    tiles: u32,
    channels: u32,
    lanes: u32,
    splits: u32,
}

declared_in!("depthwise.cu": DepthwiseArgs);

/// Whether the kernel takes this layer, whose weights it must hold in registers.
pub fn suits(params: &ParamsConv2D, dtype: DType) -> bool {
    let axes = params.axes();
    dtype.widened() == DType::F32
        && [params.in_channels(), params.out_channels()] == [params.groups(); 2]
        && axes[0].kernel * axes[1].kernel <= 81
        && axes.iter().all(|axis| axis.stride == 1 || (axis.stride <= 4 && axis.dilation == 1))
}

/// A kernel and its arguments, but for the addresses.
struct DepthwisePlan {
    kernel: Kernel,
    args: DepthwiseArgs,
    vectors: usize,
}

impl DepthwisePlan {
    fn new(
        function: &'static str,
        params: &ParamsConv2D,
        dtype: DType,
        backward: bool,
        addresses: &[u64],
    ) -> Self {
        let (axes, channels) = (params.axes(), params.groups());
        let taps = axes[0].kernel * axes[1].kernel;
        let fits = |&lanes: &usize| {
            channels.is_multiple_of(lanes)
                && lanes * taps <= if lanes == 4 { 36 } else { 98 }
                && addresses.iter().all(|&address| is_aligned(address, dtype, lanes))
        };
        let lanes = [4, 2].into_iter().find(fits).unwrap_or(1);
        let flat = axes[0].kernel == 1 && axes[0].stride == 1;
        let targets = if flat { [1, 8] } else { [2, 4] };
        let tile = [0, 1].map(|index| (targets[index] / axes[index].stride).max(1));
        let kernel = Kernel::new(function)
            .storing(dtype)
            .threads(THREADS)
            .define("BACKWARD", backward)
            .define("VEC", lanes)
            .define("KERNEL_H", axes[0].kernel)
            .define("KERNEL_W", axes[1].kernel)
            .define("STRIDE_H", axes[0].stride)
            .define("STRIDE_W", axes[1].stride)
            .define("TILE_H", tile[0])
            .define("TILE_W", tile[1]);
        let mut tiles = params.batch();
        let axes = [0, 1].map(|index| {
            let ConvAxis { input, output, stride, dilation, padding: [padding, _], .. } =
                axes[index];
            let tile = tile[index];
            let [source, target, shift, covered] = if backward {
                [output, input, padding % stride, tile * stride]
            } else {
                [input, output, 0, tile]
            };
            let residues = dilation.min(target);
            let count = (target + shift).div_ceil(covered * dilation) * residues;
            tiles *= count;
            let sizes = [source, target, dilation, padding].map(|size| size as u32);
            DepthwiseAxis { tiles: Divider::new(count), residues: Divider::new(residues), sizes }
        });
        let args = DepthwiseArgs {
            source: addresses[0],
            other: addresses[1],
            bias: 0,
            output: 0,
            axes,
            vectors: Divider::new(channels / lanes),
            tiles: tiles as u32,
            channels: channels as u32,
            lanes: 0,
            splits: 0,
        };
        Self { kernel, args, vectors: channels / lanes }
    }
}

/// The forward pass, or if `backward` the input gradient.
pub fn gather(
    gpu: &Gpu,
    params: &ParamsConv2D,
    backward: bool,
    [source, weight]: [View; 2],
    bias: Option<View>,
    target: View,
) -> Result<()> {
    let weight = packed(gpu, DeviceArray::from(weight).permute(&[1, 2, 3, 0]))?;
    let (bias, output) = (address_or_null(bias.as_ref()), address(&target));
    let addresses = [address(&source), weight.address, bias, output];
    let DepthwisePlan { kernel, args, vectors } =
        DepthwisePlan::new("depthwise_gather", params, source.dtype(), backward, &addresses);
    gpu.launch_over(&kernel, args.tiles as usize * vectors, &DepthwiseArgs { bias, output, ..args })
}

pub fn weight_grad(
    gpu: &Gpu,
    params: &ParamsConv2D,
    sources: [View; 2],
    grad_weight: View,
) -> Result<()> {
    let addresses = sources.each_ref().map(address);
    let DepthwisePlan { kernel, args, vectors } =
        DepthwisePlan::new("depthwise_weight_grad", params, grad_weight.dtype(), false, &addresses);
    let wastes_little = |&lanes: &usize| 8 * vectors.next_multiple_of(lanes) <= 9 * vectors;
    let lanes = [32, 16, 8, 4, 2].into_iter().find(wastes_little).unwrap_or(1);
    let (strips, rounds) =
        (vectors.div_ceil(lanes), (args.tiles as usize).div_ceil(THREADS / lanes));
    let splits = (gpu.full_load() / strips).min(rounds / 4).max(1);
    sum_splits(gpu, splits, &DeviceArray::from(grad_weight).permute(&[1, 2, 3, 0]), |output| {
        let args = DepthwiseArgs { output, lanes: lanes as u32, splits: splits as u32, ..args };
        gpu.launch(&kernel, strips * splits, &args)
    })
}
