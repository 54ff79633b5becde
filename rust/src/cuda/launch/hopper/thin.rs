//! Layers with few input channels, such as a network's first, as layers with more.
//!
//! A small window is unfolded into one pixel, which leaves a 1x1 layer. For a larger one that would
//! take too much memory, so pixels are only widened to whole chunks. The taps along a row are then
//! one run of memory, which the kernels read as a single pixel that overlaps its neighbours.
//! Neither holds anything from outside the window, so a NaN spreads no further than it should.

use super::dense::{Dense, Images};
use super::tensor_map::{chunk, line};
use crate::base::{ConvAxis, DType, Result};
use crate::cuda::array::{DeviceArray, Divider};
use crate::cuda::gpu::{Gpu, Scratch};
use crate::cuda::jit::{Kernel, declared_in};
use crate::cuda::launch::map::{MapInput, copy, packed};

/// The elements of a small window.
const LARGEST_UNFOLDED: usize = 64;
/// The input gradient keeps a whole run for each window, so it must not be too long.
const LONGEST_RUN: usize = 256;

#[repr(C)]
struct UnfoldArgs {
    input: u64,
    output: u64,
    strides: [usize; 4],
    windows: [Divider; 2],
    size: [u32; 2],
    padding: [u32; 2],
    chunks: usize,
}

#[repr(C)]
struct OverlapArgs {
    windows: u64,
    bias: u64,
    output: u64,
    size: [Divider; 2],
    count: [u32; 2],
    padding: [u32; 2],
    elements: usize,
}

declared_in!("thin.cu": UnfoldArgs, OverlapArgs);

/// Windows that are stored as pixels, as `cuda/thin.cu` describes them.
#[derive(Clone, Copy)]
struct Windows {
    dtype: DType,
    axes: [ConvAxis; 2],
    channels: usize,
    tap_pitch: usize,
}

/// An axis whose windows are its `length` positions.
fn each(length: usize) -> ConvAxis {
    ConvAxis { input: length, output: length, ..ConvAxis::UNIT }
}

impl Windows {
    fn wide(&self) -> usize {
        let elements = self.axes[0].kernel * self.axes[1].kernel * self.tap_pitch;
        elements.next_multiple_of(chunk(self.dtype))
    }

    fn kernel(&self, function: &'static str) -> Kernel {
        let [height, width] =
            self.axes.map(|axis| format!("{}, {}, {}", axis.kernel, axis.stride, axis.dilation));
        Kernel::new(function)
            .of(self.dtype)
            .define("CHANNELS", self.channels)
            .define("TAP_PITCH", self.tap_pitch)
            .define("WIDE", self.wide())
            .define("HEIGHT", height)
            .define("WIDTH", width)
    }

    /// From `(N, C, H, W)` with any strides to a contiguous `(N, rows, columns, wide)`.
    fn unfold(&self, gpu: &Gpu, input: &DeviceArray) -> Result<Scratch> {
        let (DeviceArray { shape, strides, .. }, axes) = (input.permute(&[0, 2, 3, 1]), self.axes);
        let output =
            gpu.scratch(self.dtype, &[shape[0], axes[0].output, axes[1].output, self.wide()])?;
        let args = UnfoldArgs {
            input: input.address,
            output: output.address,
            strides: std::array::from_fn(|axis| strides[axis]),
            windows: axes.map(|axis| Divider::new(axis.output)),
            size: axes.map(|axis| axis.input as u32),
            padding: axes.map(|axis| axis.padding[0] as u32),
            chunks: output.numel() / chunk(self.dtype),
        };
        gpu.launch_over(&self.kernel("unfold"), args.chunks, &args).map(|()| output)
    }

    fn add_overlaps(&self, gpu: &Gpu, windows: u64, bias: u64, target: &DeviceArray) -> Result<()> {
        let args = OverlapArgs {
            windows,
            bias,
            output: target.address,
            size: self.axes.map(|axis| Divider::new(axis.input)),
            count: self.axes.map(|axis| axis.output as u32),
            padding: self.axes.map(|axis| axis.padding[0] as u32),
            elements: target.numel(),
        };
        gpu.launch_over(&self.kernel("add_overlaps"), args.elements, &args)
    }
}

pub struct Thin {
    /// The layer that the kernels run.
    inner: Dense,
    /// What it takes for a pixel.
    pixels: Windows,
    /// What is written of the input: those pixels, or for runs the single ones that they overlap.
    stored: Windows,
}

impl Thin {
    pub fn new(layer: Dense) -> Option<Self> {
        let Dense { dtype, batch, channels: [channels, outputs], axes: [down, along] } = layer;
        let wide = channels.next_multiple_of(chunk(dtype));
        if wide == channels && (2 * channels > line(dtype) || along.kernel == 1) {
            return None;
        }
        let whole = Windows { dtype, axes: layer.axes, channels, tap_pitch: channels };
        let (pixels, stored, inner_down) = if whole.wide() <= LARGEST_UNFOLDED {
            (whole, whole, each(down.output))
        } else {
            let pixels = Windows { axes: [each(down.input), along], tap_pitch: wide, ..whole };
            let is_run = along.dilation == 1 || along.kernel == 1;
            if !is_run || pixels.wide().max(along.stride) > LONGEST_RUN {
                return None;
            }
            let output = (along.output - 1) * along.stride + along.kernel;
            let row = ConvAxis { output, padding: along.padding, ..each(along.input) };
            (pixels, Windows { axes: [each(down.input), row], ..pixels }, down)
        };
        let axes = [inner_down, each(along.output)];
        let inner = Dense { channels: [pixels.wide(), outputs], axes, ..layer };
        let reach = |axis: ConvAxis| axis.input + axis.padding[0] + axis.padding[1];
        let row = reach(along).max(stored.axes[1].output).saturating_mul(wide);
        let fits = inner.fits() && row.saturating_mul(batch * reach(down)) < 1 << 31;
        fits.then_some(Self { inner, pixels, stored })
    }

    /// The inner layer's input, and the memory that it lies in.
    fn input(&self, gpu: &Gpu, input: &DeviceArray) -> Result<(Images, Scratch)> {
        let Windows { axes: [down, along], channels, .. } = self.stored;
        // That of a 1-D layer has no height.
        let input = input.strided(
            &[self.inner.batch, channels, down.input, along.input],
            &[down.input * along.input * channels, 1, along.input * channels, channels],
        );
        let stored = self.stored.unfold(gpu, &input)?;
        let step = self.pixels.axes[1].stride / along.stride;
        let pitches = [step * stored.strides[2], stored.strides[1], stored.strides[0]];
        Ok((Images { address: stored.address, pitches: Some(pitches) }, stored))
    }

    /// The inner layer's weight, as `[output channel][tap][1][input channel]`.
    fn weight(&self, gpu: &Gpu, weight: &DeviceArray) -> Result<Scratch> {
        let axes = [0, 1].map(|index| {
            let (input, kernel) = (weight.shape[2 + index], self.pixels.axes[index].kernel);
            ConvAxis { input, output: input / kernel, kernel, ..ConvAxis::UNIT }
        });
        Windows { axes, ..self.pixels }.unfold(gpu, weight)
    }

    pub fn forward(
        &self,
        gpu: &Gpu,
        input: &DeviceArray,
        weight: &DeviceArray,
        bias: u64,
        output: &DeviceArray,
    ) -> Result<()> {
        let (weight, (images, _memory)) = (self.weight(gpu, weight)?, self.input(gpu, input)?);
        self.inner.gather(gpu, false, images, weight.address, bias, output)
    }

    /// Finds the gradient of the inner layer's pixels, and adds them up where they overlap.
    pub fn input_grad(
        &self,
        gpu: &Gpu,
        grad: u64,
        weight: &DeviceArray,
        bias: u64,
        target: &DeviceArray,
    ) -> Result<()> {
        let Dense { batch, channels: [wide, _], axes: [down, along], .. } = self.inner;
        let unfolded = self.weight(gpu, weight)?;
        let weight = packed(gpu, unfolded.permute(&[3, 1, 2, 0]))?;
        let windows = gpu.scratch(DType::F32, &[batch, down.input, along.input, wide])?;
        self.inner.gather(gpu, true, Images::dense(grad), weight.address, 0, &windows)?;
        self.pixels.add_overlaps(gpu, windows.address, bias, target)
    }

    /// The target's axes are the output channels, the taps and the input channels.
    pub fn weight_grad(
        &self,
        gpu: &Gpu,
        input: &DeviceArray,
        grad: u64,
        target: &DeviceArray,
    ) -> Result<()> {
        let (images, _memory) = self.input(gpu, input)?;
        let Dense { channels: [wide, outputs], axes: [down, _], .. } = self.inner;
        let sums = gpu.scratch(DType::F32, &[outputs, down.kernel, 1, wide])?;
        self.inner.weight_grad(gpu, images, grad, &sums)?;
        let tap = self.pixels.tap_pitch;
        let strides = [sums.strides[0], target.shape[2] * tap, tap, 1];
        copy(gpu, MapInput::Array(sums.strided(&target.shape, &strides)), target)
    }
}
