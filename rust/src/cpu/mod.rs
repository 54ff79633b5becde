//! The CPU backend.

mod float_mode;
mod host;
mod isa;
mod memory;
mod threads;

pub use isa::Isa;
pub use threads::{num_threads, set_num_threads};

use crate::backend::*;
use crate::base::{DType, ParamsConv2D, ParamsPool, RandomKey, Result};

pub struct Cpu;

#[allow(unused_variables)]
impl Backend for Cpu {
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(Box::new(memory::Block::new(bytes)?))
    }

    fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        todo!()
    }

    fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        todo!()
    }

    fn copy(&self, input: Source, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn map(&self, op: Pointwise, compute: DType, inputs: &[Source], output: ViewMut) -> Result<()> {
        todo!()
    }

    fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn arg_extreme(&self, largest: bool, input: View, axis: usize, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn cumsum(&self, input: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn arg_sort(&self, descending: bool, input: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn random(&self, distribution: Distribution, key: RandomKey, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn conv_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        bias: Option<View>,
        output: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn conv_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        bias: Option<View>,
        grad_input: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()> {
        todo!()
    }

    fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()> {
        todo!()
    }

    fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn avg_pool_grad(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()> {
        todo!()
    }

    fn batch_norm(&self, input: View, norm: Normalization, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        todo!()
    }

    fn softmax(&self, log: bool, len: usize, input: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn softmax_grad(
        &self,
        log: bool,
        len: usize,
        output: View,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        todo!()
    }

    fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()> {
        todo!()
    }

    fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()> {
        todo!()
    }

    fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()> {
        todo!()
    }
}
