//! 1-D filters of one channel each, which are too long for the depthwise kernel's registers.

use super::reduce::sum_splits;
use crate::backend::View;
use crate::base::{DType, ParamsConv2D, Result};
use crate::cuda::array::{DeviceArray, Divider, address, address_or_null};
use crate::cuda::experimental;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, c_type, declared_in};

const THREADS: usize = 64;
const RUN: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Rows {
    data: u64,
    row_stride: usize,
    channel_stride: usize,
    step: isize,
}

#[repr(C)]
struct CorrelateArgs {
    signal: Rows,
    filter: Rows,
    output: Rows,
    bias: u64,
    channels: Divider,
    tiles: Divider,
    parts: Divider,
    shift: isize,
    length: usize,
    terms: usize,
    span: usize,
    outputs: usize,
}

declared_in!("long_filter.cu": CorrelateArgs);

pub fn suits(params: &ParamsConv2D, dtype: DType) -> bool {
    let [down, along] = params.axes();
    experimental()
        && dtype.size() <= 4
        && [params.in_channels(), params.out_channels()] == [params.groups(); 2]
        && (down.kernel, down.stride, down.padding, down.output) == (1, 1, [0; 2], down.input)
        && (along.stride, along.dilation) == (1, 1)
}

/// What the three passes differ in.
struct Correlation {
    signal: (Rows, usize),
    filter: (Rows, usize),
    shift: isize,
    outputs: usize,
    /// The terms of a block.
    span: usize,
}

/// The rows of a channels-last view, and their length.
fn rows(view: &View) -> (Rows, usize) {
    let (channels, length) = (view.shape()[1], view.shape()[view.shape().len() - 1]);
    let step = channels as isize;
    (Rows { data: address(view), row_stride: length * channels, channel_stride: 1, step }, length)
}

impl Correlation {
    fn launch(
        self,
        gpu: &Gpu,
        params: &ParamsConv2D,
        [stored, out]: [DType; 2],
        bias: u64,
        output: Rows,
    ) -> Result<()> {
        let Self { signal: (signal, length), filter: (filter, terms), shift, outputs, span } = self;
        let counts = [params.groups(), outputs.div_ceil(THREADS * RUN), terms.div_ceil(span)];
        let [channels, tiles, parts] = counts.map(Divider::new);
        let kernel = Kernel::new("correlate").threads(THREADS).storing(stored);
        let kernel = kernel.define("OUT", c_type(out)).define("RUN", RUN);
        let args = CorrelateArgs {
            signal,
            filter,
            output,
            bias,
            channels,
            tiles,
            parts,
            shift,
            length,
            terms,
            span,
            outputs,
        };
        let rows = params.batch() * params.axes()[0].input;
        gpu.launch(&kernel, rows * counts.iter().product::<usize>(), &args)
    }
}

/// The forward pass, or if `backward` the input gradient, which reads the filter from its end.
pub fn gather(
    gpu: &Gpu,
    params: &ParamsConv2D,
    backward: bool,
    [source, weight]: [View; 2],
    bias: Option<View>,
    target: View,
) -> Result<()> {
    let (along, dtype, strides) = (params.axes()[1], source.dtype(), weight.strides());
    let (data, step) = (address(&weight), strides[3] as isize);
    let mut filter = Rows { data, row_stride: 0, channel_stride: strides[0], step };
    let mut shift = -(along.padding[0] as isize);
    if backward {
        filter.data += ((along.kernel - 1) * strides[3] * dtype.size()) as u64;
        (filter.step, shift) = (-step, 1 - along.kernel as isize - shift);
    }
    let ((output, outputs), span) = (rows(&target), along.kernel);
    let correlation =
        Correlation { signal: rows(&source), filter: (filter, span), shift, outputs, span };
    correlation.launch(gpu, params, [dtype; 2], address_or_null(bias.as_ref()), output)
}

pub fn weight_grad(
    gpu: &Gpu,
    params: &ParamsConv2D,
    [input, grad]: [View; 2],
    target: View,
) -> Result<()> {
    let ([down, along], channels) = (params.axes(), params.groups());
    let (lines, taps) = (params.batch() * down.input, along.kernel);
    let blocks = lines * channels * taps.div_ceil(THREADS * RUN);
    let wanted_parts = (32 * gpu.properties.multiprocessors).div_ceil(blocks);
    let span = along.output.div_ceil(wanted_parts).next_multiple_of(256);
    let shift = -(along.padding[0] as isize);
    let correlation =
        Correlation { signal: rows(&input), filter: rows(&grad), shift, outputs: taps, span };
    sum_splits(gpu, lines * along.output.div_ceil(span), &DeviceArray::from(target), |data| {
        let output = Rows { data, row_stride: channels * taps, channel_stride: taps, step: 1 };
        correlation.launch(gpu, params, [input.dtype(), DType::F32], 0, output)
    })
}
