//! A 3-D convolution as one kernel for each pass, which only a GPU has.

use super::conv_planar::Epilogue;
use super::conv_volume::Volumetric;
use super::prelude::*;
use crate::backend::ConvFusion;
use crate::storage::Backend;

impl Volumetric {
    /// The kernel's tiles are 16 channels wide, so a depthwise layer is better off with the 2-D
    /// depthwise kernel, tap by tap. That rounds each partial sum, so only float32 may take it.
    pub(super) fn has_whole_kernel(&self, operand: &Array) -> bool {
        let channels = [self.plane.in_channels(), self.plane.out_channels()];
        let is_depthwise = self.plane.groups() > 1 && channels == [self.plane.groups(); 2];
        operand.device != Device::Cpu && !(is_depthwise && operand.dtype == DType::F32)
    }

    pub(super) fn whole_activations(
        &self,
        transposed: bool,
        [source, weight]: [&Array; 2],
        bias: Option<&Array>,
        Epilogue { residual, clamp, .. }: Epilogue,
        output: &Array,
    ) -> Result<()> {
        let args = (source, weight, bias, residual, Out(output));
        launch(self.op, args, |backend, (x, w, bias, residual, y)| {
            let Backend::Cuda(gpu) = backend else { unreachable!("only a GPU has the kernel") };
            let fusion =
                ConvFusion { transposed, bias, residual, clamp, activation: None, packed: None };
            gpu.conv_3d(&self.plane.with_depth(self.depth), x, w, fusion, y)
        })
    }

    pub(super) fn whole_weight_grad(
        &self,
        [input, grad]: [&Array; 2],
        of_weight: &Array,
        of_bias: Option<&Array>,
    ) -> Result<()> {
        let args = (input, grad, Out(of_weight), of_bias.map(Out));
        launch(self.op, args, |backend, (x, dy, dw, db)| {
            let Backend::Cuda(gpu) = backend else { unreachable!("only a GPU has the kernel") };
            gpu.conv_3d_weight_grad(&self.plane.with_depth(self.depth), x, dy, dw, db)
        })
    }
}
