//! The `Backend` of a GPU.

use super::array::address;
use super::gpu::Gpu;
use super::launch::pool::Pool;
use super::launch::*;
use crate::backend::*;
use crate::base::{DType, ParamsConv2D, ParamsPool, RandomKey, Result};

impl Backend for Gpu {
    fn computes_bfloat16(&self) -> bool {
        true
    }

    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        self.memory(bytes)
    }

    fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        upload::upload(self, bytes, &output.into())
    }

    fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        self.read(address(&input), bytes)
    }

    fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        map::copy(self, input.into(), &output.into())
    }

    fn map(&self, op: Pointwise, compute: DType, inputs: &[Source], output: ViewMut) -> Result<()> {
        map::map(self, op, compute, inputs, &output.into())
    }

    fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()> {
        reduce::reduce(self, op, &input.into(), &output.into())
    }

    fn arg_extreme(&self, largest: bool, input: View, _axis: usize, output: ViewMut) -> Result<()> {
        reduce::arg_extreme(self, largest, &input.into(), &output.into())
    }

    fn cumsum(&self, input: View, output: ViewMut) -> Result<()> {
        order::cumsum(self, &input.into(), &output.into())
    }

    fn arg_sort(&self, descending: bool, _: usize, input: View, output: ViewMut) -> Result<()> {
        order::arg_sort(self, descending, &input.into(), &output.into())
    }

    fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()> {
        index::gather(self, &input.into(), axis, &index.into(), &output.into())
    }

    fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()> {
        index::scatter(self, &input.into(), axis, &index.into(), accumulate, &output.into())
    }

    fn random(&self, distribution: Distribution, key: RandomKey, output: ViewMut) -> Result<()> {
        random::random(self, distribution, key, *output)
    }

    fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()> {
        matmul::matmul(self, a, b, bias, *output)
    }

    fn conv_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        bias: Option<View>,
        output: ViewMut,
    ) -> Result<()> {
        conv::gather(self, params, false, [input, weight], bias, *output)
    }

    fn conv_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        bias: Option<View>,
        grad_input: ViewMut,
    ) -> Result<()> {
        conv::gather(self, params, true, [grad_output, weight], bias, *grad_input)
    }

    fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        conv::weight_grad(
            self,
            params,
            [input, grad_output],
            *grad_weight,
            grad_bias.as_deref().copied(),
        )
    }

    fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()> {
        pool::pool(self, params, Pool::Max(winners.as_deref().copied()), false, input, *output)
    }

    fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        pool::pool(self, params, Pool::Max(Some(winners)), true, grad_output, *grad_input)
    }

    fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        pool::pool(self, params, Pool::Average(divisor), false, input, *output)
    }

    fn avg_pool_grad(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        pool::pool(self, params, Pool::Average(divisor), true, grad_output, *grad_input)
    }

    fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()> {
        norm::batch_statistics(self, input, eps, [*mean, *inv_std], running)
    }

    fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        bounds: Option<Bounds>,
        output: ViewMut,
    ) -> Result<()> {
        norm::batch_norm(self, input, norm, residual, bounds, *output)
    }

    fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        bounds: Option<Bounds>,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        norm::batch_norm_grad(self, input, norm, from_batch, bounds, grad_output, gradients)
    }

    fn group_norm(
        &self,
        input: View,
        eps: f64,
        affine: [Option<View>; 2],
        statistics: [ViewMut; 2],
        output: ViewMut,
    ) -> Result<()> {
        let ([weight, bias], [mean, inv_std]) = (affine, statistics.map(|view| *view));
        group_norm::group_norm(
            self,
            input,
            eps,
            Normalization { mean, inv_std, weight, bias },
            *output,
        )
    }

    fn group_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        group_norm::group_norm_grad(self, input, norm, grad_output, gradients)
    }

    fn blend(&self, taps: [Option<Taps>; 2], input: View, output: ViewMut) -> Result<()> {
        blend::blend(self, taps, input, *output)
    }

    fn local_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        output: ViewMut,
    ) -> Result<()> {
        local::run(self, local::Pass::Forward, params, [input, weight, *output])
    }

    fn local_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        local::run(self, local::Pass::InputGrad, params, [*grad_input, weight, grad_output])
    }

    fn local_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
    ) -> Result<()> {
        local::run(self, local::Pass::WeightGrad, params, [input, *grad_weight, grad_output])
    }

    fn response_norm(
        &self,
        norm: &ResponseNorm,
        input: View,
        grad_output: Option<View>,
        result: ViewMut,
    ) -> Result<()> {
        response_norm::response_norm(self, norm, input, grad_output, *result)
    }

    fn softmax(&self, log: bool, len: usize, input: View, output: ViewMut) -> Result<()> {
        softmax::softmax(self, log, len, input, None, *output)
    }

    fn softmax_grad(
        &self,
        log: bool,
        len: usize,
        output: View,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        softmax::softmax(self, log, len, output, Some(grad_output), *grad_input)
    }

    fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()> {
        random::dropout(self, p, key, input, *output)
    }

    fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()> {
        optim::sgd_step(self, options, &slots)
    }

    fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()> {
        optim::adam_step(self, options, &slots)
    }
}
