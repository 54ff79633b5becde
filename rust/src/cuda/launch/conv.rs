//! The three passes of a convolution: which kernel runs them.
//!
//! The choice depends on the layer and not on the size of its input, short of tensors that need
//! 64-bit offsets.

use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use super::hopper::Hopper;
use super::implicit_conv::{self, is_narrow};
use super::reduce::reduce;
use super::{depthwise, long_filter, small_groups};
use crate::backend::{ConvFusion, Pointwise, Reduction, Source, View, ViewMut};
use crate::base::{ParamsConv, ParamsConv2D, Result};
use crate::cuda::array::DeviceArray;
use crate::cuda::gpu::Gpu;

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

impl Gpu {
    pub fn conv(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        fusion: ConvFusion,
        output: ViewMut,
    ) -> Result<()> {
        let (ConvFusion { transposed, bias, .. }, sources) = (fusion, [input, weight]);
        let (narrow, dtype) = (is_narrow(params), input.dtype());
        if let Some(layer) = Hopper::plan(self, params, &output) {
            layer.gather(self, transposed, sources, bias, *output)
        } else if narrow && depthwise::suits(params, dtype) {
            depthwise::gather(self, params, transposed, sources, bias, *output)
        } else if narrow && long_filter::suits(params, dtype) {
            long_filter::gather(self, params, transposed, sources, bias, *output)
        } else if narrow && small_groups::suits(params, &output) {
            small_groups::gather(self, params, transposed, sources, bias, *output)
        } else {
            implicit_conv::gather(self, params, transposed, sources, bias, *output)
        }?;
        self.conv_epilogue(fusion, output)
    }

    /// Like `conv`, with a third axis.
    pub fn conv_3d(
        &self,
        params: &ParamsConv<3>,
        input: View,
        weight: View,
        fusion: ConvFusion,
        output: ViewMut,
    ) -> Result<()> {
        let ConvFusion { transposed, bias, .. } = fusion;
        implicit_conv::gather(self, params, transposed, [input, weight], bias, *output)?;
        self.conv_epilogue(fusion, output)
    }

    fn conv_epilogue(&self, fusion: ConvFusion, mut output: ViewMut) -> Result<()> {
        assert!(fusion.activation.is_none(), "only the CPU's plans fuse activations");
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
        self.conv_bias_grad(grad_output, grad_bias)?;
        let (sources, grad_weight) = ([input, grad_output], *grad_weight);
        let (narrow, dtype) = (is_narrow(params), input.dtype());
        if let Some(layer) = Hopper::plan(self, params, &grad_weight) {
            layer.weight_grad(self, sources, grad_weight)
        } else if narrow && depthwise::suits(params, dtype) {
            depthwise::weight_grad(self, params, sources, grad_weight)
        } else if narrow && long_filter::suits(params, dtype) {
            long_filter::weight_grad(self, params, sources, grad_weight)
        } else if narrow && small_groups::suits(params, &grad_weight) {
            small_groups::weight_grad(self, params, sources, grad_weight)
        } else {
            implicit_conv::weight_grad(self, params, sources, grad_weight)
        }
    }

    /// Like `conv_weight_grad`, with a third axis.
    pub fn conv_3d_weight_grad(
        &self,
        params: &ParamsConv<3>,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        self.conv_bias_grad(grad_output, grad_bias)?;
        implicit_conv::weight_grad(self, params, [input, grad_output], *grad_weight)
    }

    fn conv_bias_grad(&self, grad_output: View, grad_bias: Option<ViewMut>) -> Result<()> {
        let Some(grad_bias) = grad_bias else { return Ok(()) };
        let channels = grad_bias.numel();
        let pixels = grad_output.numel() / channels;
        let gradients = DeviceArray::from(grad_output).strided(&[pixels, channels], &[channels, 1]);
        let sums = DeviceArray::from(grad_bias).strided(&[1, channels], &[0, 1]);
        reduce(self, Reduction::Sum, &gradients, &sums)
    }
}
