//! Layers with few input channels, such as a network's first.
//!
//! Once a pixel is widened to whole chunks, the taps along a row are one run of memory. The kernels
//! read that run as a single pixel, which overlaps its neighbours. It holds nothing from outside
//! the window, so a NaN spreads no further than it should.

use super::dense::{Dense, Images};
use super::tensor_map::{chunk, line};
use crate::base::{ConvAxis, DType, Result};
use crate::cuda::array::{Array, Divider};
use crate::cuda::gpu::{Gpu, Scratch};
use crate::cuda::jit::{Kernel, declared_in};
use crate::cuda::launch::map::{Input, copy, packed};

/// The input gradient keeps a whole run for each window, so it must not be too long.
const LONGEST_RUN: usize = 256;

#[repr(C)]
struct WidenArgs {
    input: u64,
    output: u64,
    strides: [usize; 4],
    height: Divider,
    wide_width: Divider,
    chunks: u32,
    width: u32,
    padding: u32,
    unused: u32,
}

#[repr(C)]
struct OverlapArgs {
    windows: u64,
    bias: u64,
    output: u64,
    width: Divider,
    stride: Divider,
    elements: u32,
    count: u32,
    taps: u32,
    padding: u32,
}

declared_in!("thin.cu": WidenArgs, OverlapArgs);

pub struct Thin {
    /// The layer over runs.
    inner: Dense,
    along: ConvAxis,
    channels: usize,
    wide: usize,
    /// The pixels of a widened row.
    row: usize,
}

impl Thin {
    pub fn new(layer: Dense) -> Option<Self> {
        let Dense { dtype, batch, channels: [channels, outputs], axes: [down, along] } = layer;
        let wide = channels.next_multiple_of(chunk(dtype));
        let (run, count) = (along.kernel * wide, along.output);
        let is_thin = wide != channels || (2 * channels <= line(dtype) && along.kernel > 1);
        let is_run = along.dilation == 1 || along.kernel == 1;
        if !is_thin || !is_run || run > LONGEST_RUN || along.stride > LONGEST_RUN {
            return None;
        }
        let runs = ConvAxis {
            input: count,
            output: count,
            kernel: 1,
            stride: 1,
            dilation: 1,
            padding: [0; 2],
        };
        let inner = Dense { channels: [run, outputs], axes: [down, runs], ..layer };
        let row = (count - 1) * along.stride + along.kernel;
        let longest = row.max(along.input + along.padding[0]).saturating_mul(wide);
        let fits = inner.fits() && longest.saturating_mul(batch * down.input) < 1 << 31;
        fits.then_some(Self { inner, along, channels, wide, row })
    }

    fn kernel(&self, function: &'static str) -> Kernel {
        let kernel = Kernel::new(function).of(self.inner.dtype);
        kernel.define("CHANNELS", self.channels).define("WIDE", self.wide)
    }

    /// From `(N, C, H, W)` with any strides to a contiguous `(N, H, row, wide)`.
    fn widen(&self, gpu: &Gpu, input: &Array, padding: usize, row: usize) -> Result<Scratch> {
        let Array { shape, strides, .. } = input.permute(&[0, 2, 3, 1]);
        let output = gpu.scratch(input.dtype, &[shape[0], shape[1], row, self.wide])?;
        let chunks = output.numel() / chunk(input.dtype);
        let args = WidenArgs {
            input: input.address,
            output: output.address,
            strides: std::array::from_fn(|axis| strides[axis]),
            height: Divider::new(shape[1]),
            wide_width: Divider::new(row),
            chunks: chunks as u32,
            width: shape[2] as u32,
            padding: padding as u32,
            unused: 0,
        };
        gpu.launch_over(&self.kernel("widen"), chunks, &args).map(|()| output)
    }

    /// The input's runs, and the memory that they lie in.
    fn runs(&self, gpu: &Gpu, input: &Array) -> Result<(Images, Scratch)> {
        let (channels, height, width) = (self.channels, self.inner.axes[0].input, self.along.input);
        // That of a 1-D layer has no height.
        let input = input.strided(
            &[self.inner.batch, channels, height, width],
            &[height * width * channels, 1, width * channels, channels],
        );
        let wide = self.widen(gpu, &input, self.along.padding[0], self.row)?;
        let row = self.row * self.wide;
        let pitches = [self.along.stride * self.wide, row, row * height];
        Ok((Images { address: wide.address, pitches: Some(pitches) }, wide))
    }

    pub fn forward(
        &self,
        gpu: &Gpu,
        input: &Array,
        weight: &Array,
        bias: u64,
        output: &Array,
    ) -> Result<()> {
        let (runs, _memory) = self.runs(gpu, input)?;
        let weight = self.widen(gpu, weight, 0, self.along.kernel)?;
        self.inner.gather(gpu, false, runs, weight.address, bias, output)
    }

    /// Finds the gradient of each run, and adds them up where they overlap.
    pub fn input_grad(
        &self,
        gpu: &Gpu,
        grad: u64,
        weight: &Array,
        bias: u64,
        target: &Array,
    ) -> Result<()> {
        let (Dense { batch, channels: [run, _], axes: [down, _], .. }, along) =
            (self.inner, self.along);
        let wide = self.widen(gpu, weight, 0, along.kernel)?;
        let weight = packed(gpu, wide.permute(&[2, 3, 1, 0]))?;
        let windows = gpu.scratch(DType::F32, &[batch, down.input, along.output, run])?;
        self.inner.gather(gpu, true, Images::dense(grad), weight.address, 0, &windows)?;
        let args = OverlapArgs {
            windows: windows.address,
            bias,
            output: target.address,
            width: Divider::new(along.input),
            stride: Divider::new(along.stride),
            elements: target.numel() as u32,
            count: along.output as u32,
            taps: along.kernel as u32,
            padding: along.padding[0] as u32,
        };
        gpu.launch_over(&self.kernel("add_overlaps"), target.numel(), &args)
    }

    pub fn weight_grad(&self, gpu: &Gpu, input: &Array, grad: u64, target: &Array) -> Result<()> {
        let (runs, _memory) = self.runs(gpu, input)?;
        let wide = gpu.scratch(DType::F32, &[&target.shape[..3], &[self.wide]].concat())?;
        self.inner.weight_grad(gpu, runs, grad, &wide)?;
        copy(gpu, Input::Array(wide.strided(&target.shape, &wide.strides)), target)
    }
}
