//! Convolutions whose groups are too small to fill a tile of a matrix product.

use super::map::{aligned, packed};
use super::reduce::sum_splits;
use crate::backend::View;
use crate::base::{ParamsConv2D, Result};
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null};
use crate::cuda::experimental;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct GroupsArgs {
    source: u64,
    other: u64,
    bias: u64,
    output: u64,
    groups: Divider,
    height: Divider,
    width: Divider,
    source_size: [u32; 2],
    padding: [u32; 2],
    threads: u32,
    target_width: u32,
    pixels: u32,
    span: u32,
}

declared_in!("small_groups.cu": GroupsArgs);

/// For a layer whose offsets fit 32 bits, and the pass that writes `target`.
pub fn suits(params: &ParamsConv2D, target: &View) -> bool {
    experimental()
        && target.dtype().size() <= 4
        && params.groups() >= 4
        && channels(params, false).iter().all(|count| [1, 2, 4, 8].contains(count))
        && params.axes().iter().all(|axis| axis.stride <= 8)
        && address(target).is_multiple_of(16)
}

/// Of a group's source and target.
fn channels(params: &ParamsConv2D, backward: bool) -> [usize; 2] {
    let mut counts = [params.in_channels(), params.out_channels()].map(|all| all / params.groups());
    counts.rotate_left(backward.into());
    counts
}

/// The kernel, and its arguments but for the addresses and the spans.
fn plan(
    function: &'static str,
    params: &ParamsConv2D,
    (source, backward): (&View, bool),
    strip: usize,
) -> (Kernel, GroupsArgs) {
    let (axes, [source_channels, target_channels]) = (params.axes(), channels(params, backward));
    let [down, along] =
        axes.map(|axis| format!("{}, {}, {}", axis.kernel, axis.stride, axis.dilation));
    let kernel = Kernel::new(function)
        .storing(source.dtype())
        .define("SOURCE", source_channels)
        .define("TARGET", target_channels)
        .define("BACKWARD", backward)
        .define("STRIP", strip)
        .define("HEIGHT", down)
        .define("WIDTH", along);
    let mut sizes = [axes.map(|axis| axis.input), axes.map(|axis| axis.output)];
    sizes.rotate_left(backward.into());
    let [source_size, [height, width]] = sizes;
    let (rows, strips) = (params.batch() * height, width.div_ceil(strip));
    let args = GroupsArgs {
        source: 0,
        other: 0,
        bias: 0,
        output: 0,
        groups: Divider::new(params.groups()),
        height: Divider::new(height),
        width: Divider::new(strips),
        source_size: source_size.map(|size| size as u32),
        padding: axes.map(|axis| axis.padding[0] as u32),
        threads: (rows * strips * params.groups()) as u32,
        target_width: width as u32,
        pixels: (rows * width) as u32,
        span: 0,
    };
    (kernel, args)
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
    let ([inputs, outputs], weight) = (channels(params, false), DeviceArray::from(weight));
    let grouped = weight.strided(
        &[&[params.groups(), outputs], &weight.shape[1..]].concat(),
        &[&[outputs * weight.strides[0]], &*weight.strides].concat(),
    );
    let weight =
        packed(gpu, grouped.permute(if backward { &[3, 4, 1, 0, 2] } else { &[3, 4, 2, 0, 1] }))?;
    let strip = if inputs.max(outputs) == 8 { 4 } else { 8 };
    let (kernel, args) = plan("groups_gather", params, (&source, backward), strip);
    let (source, bias) = (aligned(gpu, source)?, address_or_null(bias.as_ref()));
    let (source, other, output) = (source.address, weight.address, address(&target));
    let args = GroupsArgs { source, other, bias, output, ..args };
    gpu.launch_over(&kernel, args.threads as usize, &args)
}

pub fn weight_grad(
    gpu: &Gpu,
    params: &ParamsConv2D,
    [input, grad]: [View; 2],
    target: View,
) -> Result<()> {
    let (kernel, args) = plan("groups_weight_grad", params, (&input, false), 1);
    let (input, grad) = (aligned(gpu, input)?, aligned(gpu, grad)?);
    let [down, along] = params.axes();
    let (each, pixels) = (params.groups() * down.kernel * along.kernel, args.pixels as usize);
    // Enough threads to fill the GPU, with enough pixels each to outweigh their partial sums.
    let span = pixels.div_ceil((1024 * gpu.properties.multiprocessors).div_ceil(each)).max(64);
    let splits = pixels.div_ceil(span);
    let args = GroupsArgs { threads: (each * splits) as u32, span: span as u32, ..args };
    sum_splits(gpu, splits, &DeviceArray::from(target).permute(&[0, 2, 3, 1]), |output| {
        let args = GroupsArgs { source: input.address, other: grad.address, output, ..args };
        gpu.launch_over(&kernel, each * splits, &args)
    })
}
