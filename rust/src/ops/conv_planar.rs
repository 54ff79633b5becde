//! Hands a pass of a convolution over a batch of images to its kernel, or to the queue.

use std::sync::Arc;

use super::prelude::*;
use super::queued;
use crate::backend::{ConvFusion, PackedWeights};
use crate::base::ParamsConv2D;

/// What a convolution with a fixed weight does to its sums: it adds the residual, then clamps.
#[derive(Clone, Copy, Default)]
pub struct Epilogue<'a> {
    /// Laid out like the output.
    pub residual: Option<&'a Array>,
    pub clamp: Option<[f64; 2]>,
    pub packed: Option<&'a Arc<PackedWeights>>,
}

/// Its weights are 4-D and not empty, and its activations are dense and channels last.
pub struct Planar {
    pub op: &'static str,
    pub params: ParamsConv2D,
}

impl Planar {
    pub fn activations(
        &self,
        transposed: bool,
        [source, weight]: [&Array; 2],
        bias: Option<&Array>,
        epilogue: Epilogue,
        output: &Array,
    ) -> Result<()> {
        if queued::is_on(output)
            && queued::conv(self.params, transposed, [source, weight, output], bias, epilogue)?
        {
            return Ok(());
        }
        let Epilogue { residual, clamp, packed } = epilogue;
        let args = (source, weight, bias, residual, Out(output));
        launch(self.op, args, |backend, (x, w, bias, residual, y)| {
            let packed = packed.map(|forms| &**forms);
            let fusion = ConvFusion { transposed, bias, residual, clamp, activation: None, packed };
            kernel!(backend.conv(&self.params, x, w, fusion, y))
        })
    }

    pub fn weight_grad(
        &self,
        [input, grad]: [&Array; 2],
        of_weight: &Array,
        of_bias: Option<&Array>,
    ) -> Result<()> {
        if queued::is_on(of_weight) {
            let results = [of_weight].into_iter().chain(of_bias).collect_few::<[_; 2]>();
            if queued::weight_grad(self.params, [input, grad], &results)? {
                return Ok(());
            }
        }
        let args = (input, grad, Out(of_weight), of_bias.map(Out));
        launch(self.op, args, |backend, (x, dy, dw, db)| {
            kernel!(backend.conv_weight_grad(&self.params, x, dy, dw, db))
        })
    }
}
