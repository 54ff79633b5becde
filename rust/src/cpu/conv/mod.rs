//! The three passes of a convolution.
#![allow(unsafe_code)]

mod blocks;
mod cost;
mod depthwise;
mod direct;
mod direct_grad;
mod dispatch;
mod geometry;
mod job;
mod partial_sums;
mod plan;
mod pointwise_grad;
mod scatter;
#[cfg(test)]
mod tests;
mod toeplitz;
mod window;
mod winograd;

use self::geometry::Geometry;
use self::job::{Job, Weights};
use self::plan::{Algorithm, Pass, Problem};
use super::float_mode::flush_subnormals;
use super::gemm::{Dim, Epilogue, Gemm};
use super::host::with_float;
use super::memory::Buffer;
use super::simd::{Float, Ptr};
use super::{Cpu, Isa};
use crate::backend::{ConvFusion, View, ViewMut};
use crate::base::{ParamsConv2D, Result};

impl Cpu {
    /// A convolution or its transpose, and what follows it. In all three passes the activations are
    /// channels last, the weight is 4-D with any strides, and the bias is contiguous. On the CPU the
    /// activations may also be some channels of wider ones, and of any rank from 2.
    pub fn conv(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        fusion: ConvFusion,
        output: ViewMut,
    ) -> Result<()> {
        let (pass, input, output) = match fusion.transposed {
            false => (Pass::Forward, input, *output),
            true => (Pass::InputGrad, *output, input),
        };
        Call { pass, params, input, output, weight, bias: fusion.bias, fusion: Some(fusion) }.run()
    }

    /// The gradients of a convolution's weight, contiguous or channels last, and of its bias.
    pub fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        let (weight, bias) = (*grad_weight, grad_bias.as_deref().copied());
        let (pass, output) = (Pass::WeightGrad, grad_output);
        Call { pass, params, input, output, weight, bias, fusion: None }.run()
    }
}

fn pixel_step(images: &View) -> usize {
    let (shape, strides) = (images.shape(), images.strides());
    let innermost = (0..shape.len()).rfind(|&axis| axis != 1 && shape[axis] > 1);
    innermost.map_or(shape[1], |axis| strides[axis])
}

/// The tensors of a pass, or their gradients, named by their place in the forward pass.
struct Call<'a> {
    pass: Pass,
    params: &'a ParamsConv2D,
    input: View<'a>,
    output: View<'a>,
    weight: View<'a>,
    bias: Option<View<'a>>,
    fusion: Option<ConvFusion<'a>>,
}

impl Call<'_> {
    fn run(&self) -> Result<()> {
        let choose = |problem: &Problem| problem.choose_for(self.params);
        with_float!(self.input.dtype(), T => self.run_as::<T>(Isa::current(), &choose))
    }

    /// `isa` must be available.
    fn run_as<T: Float>(&self, isa: Isa, choose: &dyn Fn(&Problem) -> Algorithm) -> Result<()> {
        let _flush = flush_subnormals();
        let (weights, _copy) = self.weights::<T>(isa)?;
        let mut geometry = Geometry::forward(self.params);
        (geometry.source.step, geometry.target.step) =
            (pixel_step(&self.input), pixel_step(&self.output));
        let (images, bias) =
            ([Ptr::of(&self.input), Ptr::of(&self.output)], self.bias.as_ref().map(Ptr::of));
        // SAFETY: the views match the parameters, and those that the pass writes are exclusive.
        let mut job = unsafe { Job::new(isa, &geometry, images, weights, bias) };
        if let Some(ConvFusion { transposed, residual, clamp, activation, packed, .. }) =
            self.fusion
        {
            let (results, residual) =
                (images[usize::from(!transposed)], residual.as_ref().map(Ptr::of));
            job.epilogue = Epilogue::new(results, residual, clamp).followed_by(activation, isa);
            job.kept = packed;
        }
        dispatch::run(&job, self.pass, choose)
    }

    /// The weights with their taps on one axis, for which odd strides need a copy.
    fn weights<T: Float>(&self, isa: Isa) -> Result<(Weights<T>, Option<Buffer<T>>)> {
        let four = |values: &[usize]| <[usize; 4]>::try_from(values).expect("a 4-D weight");
        let [outputs, inputs, height, width] = four(self.weight.shape());
        let [mut output_step, mut input_step, row_step, mut tap_step] = four(self.weight.strides());
        let (mut first, mut copy) = (Ptr::of(&self.weight), None);
        if width == 1 {
            tap_step = row_step;
        } else if height > 1 && row_step != width * tap_step {
            assert!(self.pass != Pass::WeightGrad, "a weight gradient is dense");
            let (gemm, taps): (Gemm<T>, _) = (T::kernels(isa), height * width);
            let to = Ptr::to_mut(copy.insert(Buffer::new(self.weight.numel())?));
            let dims = [
                Dim::new(inputs, input_step, taps),
                Dim::new(height, row_step, width),
                Dim::new(width, tap_step, 1),
            ];
            for output in 0..outputs {
                // SAFETY: one filter of the view goes to its place in the buffer.
                unsafe {
                    gemm.rearrange(first + output * output_step, to + output * inputs * taps, dims)
                };
            }
            (first, output_step, input_step, tap_step) = (to, inputs * taps, taps, 1);
        }
        let group_step = outputs / self.params.groups() * output_step;
        Ok((Weights { first, group_step, output_step, input_step, tap_step }, copy))
    }
}
