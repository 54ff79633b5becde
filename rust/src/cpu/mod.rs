//! The CPU backend.

mod blend;
mod conv;
mod exact;
mod float_mode;
mod fold;
mod formulas;
mod gemm;
mod host;
mod index;
mod isa;
mod local;
mod map;
mod math;
mod memory;
mod norm;
mod number;
mod optim;
mod order;
mod pool;
mod random;
mod reduce;
mod response_norm;
mod simd;
mod softmax;
#[cfg(test)]
mod tests;
mod threads;
mod tile;

pub use isa::Isa;
pub use memory::release_spare_memory;
pub use threads::{num_threads, set_num_threads};

use self::host::with_float;
use crate::backend::*;
use crate::base::{DType, ParamsConv2D, ParamsPool, RandomKey, Result};

pub struct Cpu;

#[allow(unused_variables)]
impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::Block::new(bytes)?))
    }

    fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        map::upload(bytes, output);
        Ok(())
    }

    fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        map::download(input, bytes);
        Ok(())
    }

    fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        map::copy(input, output);
        Ok(())
    }

    fn map(&self, op: Pointwise, compute: DType, inputs: &[Source], output: ViewMut) -> Result<()> {
        map::map(op, compute.widened(), inputs, output);
        Ok(())
    }

    fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()> {
        reduce::reduce(op, input, output)
    }

    fn arg_extreme(&self, largest: bool, input: View, axis: usize, output: ViewMut) -> Result<()> {
        order::arg_extreme(largest, input, axis, output);
        Ok(())
    }

    fn cumsum(&self, input: View, output: ViewMut) -> Result<()> {
        order::cumsum(input, output);
        Ok(())
    }

    fn arg_sort(&self, descending: bool, first: usize, input: View, output: ViewMut) -> Result<()> {
        order::arg_sort(descending, first, input, output)
    }

    fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()> {
        index::gather(input, axis, index, output)
    }

    fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()> {
        index::scatter(input, axis, index, accumulate, output)
    }

    fn random(&self, distribution: Distribution, key: RandomKey, output: ViewMut) -> Result<()> {
        random::random(distribution, key, output);
        Ok(())
    }

    fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()> {
        gemm::matmul(Isa::current(), a, b, bias, output)
    }

    fn conv_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        bias: Option<View>,
        output: ViewMut,
    ) -> Result<()> {
        conv::forward(params, input, weight, bias, output)
    }

    fn conv_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        bias: Option<View>,
        grad_input: ViewMut,
    ) -> Result<()> {
        conv::input_grad(params, grad_output, weight, bias, grad_input)
    }

    fn conv_fused(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        fusion: ConvFusion,
        output: ViewMut,
    ) -> Result<()> {
        conv::fused(params, input, weight, fusion, output)
    }

    fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        conv::weight_grad(params, input, grad_output, grad_weight, grad_bias)
    }

    fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()> {
        with_float!(input.dtype(), T => pool::max_pool::<T>(params, input, output, winners))
    }

    fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        with_float!(grad_output.dtype(), T => {
            pool::max_pool_grad::<T>(params, grad_output, winners, grad_input)
        })
    }

    fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => pool::avg_pool::<T>(params, divisor, input, output))
    }

    fn avg_pool_grad(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        with_float!(grad_output.dtype(), T => {
            pool::avg_pool_grad::<T>(params, divisor, grad_output, grad_input)
        })
    }

    fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            norm::batch_statistics::<T>(input, eps, mean, inv_std, running)
        })
    }

    fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        bounds: Option<Bounds>,
        output: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => norm::batch_norm::<T>(input, norm, residual, bounds, output))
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
        with_float!(input.dtype(), T => {
            norm::batch_norm_grad::<T>(input, norm, from_batch, bounds, grad_output, gradients)
        })
    }

    fn group_norm(
        &self,
        input: View,
        eps: f64,
        affine: [Option<View>; 2],
        statistics: [ViewMut; 2],
        output: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => norm::group_norm::<T>(input, eps, affine, statistics, output))
    }

    fn group_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        with_float!(input.dtype(), T => norm::group_norm_grad::<T>(input, norm, grad_output, gradients))
    }

    fn blend(&self, taps: [Option<Taps>; 2], input: View, output: ViewMut) -> Result<()> {
        with_float!(input.dtype(), T => blend::blend::<T>(taps, input, output))
    }

    fn local_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        output: ViewMut,
    ) -> Result<()> {
        local::forward(Isa::current(), params, input, weight, output)
    }

    fn local_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        local::input_grad(Isa::current(), params, grad_output, weight, grad_input)
    }

    fn local_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
    ) -> Result<()> {
        local::weight_grad(Isa::current(), params, input, grad_output, grad_weight)
    }

    fn response_norm(
        &self,
        norm: &ResponseNorm,
        input: View,
        grad_output: Option<View>,
        result: ViewMut,
    ) -> Result<()> {
        response_norm::response_norm(norm, input, grad_output, result)
    }

    fn softmax(&self, log: bool, len: usize, input: View, output: ViewMut) -> Result<()> {
        softmax::softmax(log, len, input, output);
        Ok(())
    }

    fn softmax_grad(
        &self,
        log: bool,
        len: usize,
        output: View,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        softmax::softmax_grad(log, len, output, grad_output, grad_input);
        Ok(())
    }

    fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()> {
        random::dropout(p, key, input, output);
        Ok(())
    }

    fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()> {
        optim::sgd_step(options, slots);
        Ok(())
    }

    fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()> {
        optim::adam_step(options, slots);
        Ok(())
    }
}
