//! Batch normalisation.

use super::channels::{ChannelPass, ChannelPlan};
use super::map::in_cuda;
use crate::backend::{
    Activation, NormGradients, Normalization, Pointwise, RunningStatistics, View, ViewMut,
};
use crate::base::{DType, Result};
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct StatisticsArgs {
    plan: ChannelPlan,
    input: u64,
    results: [u64; 2],
    running: [u64; 2],
    eps: f64,
    momentum: f64,
}

#[repr(C)]
struct NormArgs {
    plan: ChannelPlan,
    arrays: [u64; 9],
    numbers: [f64; 2],
}

declared_in!("norm.cu": StatisticsArgs, NormArgs);

/// The dtype of an activation, and its shape as a matrix with a column for each channel.
fn matrix(input: &View) -> (DType, [usize; 2]) {
    (input.dtype(), [input.numel() / input.shape()[1], input.shape()[1]])
}

fn norm_kernel(function: &'static str, extra: bool, activation: Option<Activation>) -> Kernel {
    // Both formulas are given two numbers, and name those that they use.
    let row = |op: Pointwise, operands: usize| {
        let unused = ", T".repeat(operands + 2 - op.inputs().len());
        format!("(T {}{unused}) {{ return {}; }}", op.inputs().join(", T "), in_cuda(op.formula()))
    };
    let kernel = Kernel::new(function).define("EXTRA", extra);
    match activation {
        Some(Activation { op, gradient, .. }) => {
            kernel.define("ACTIVATION", row(op, 1)).define("GRADIENT", row(gradient, 2))
        }
        None => kernel,
    }
}

/// What the kernels after the statistics work on, as `NormArgs` in `cuda/norm.cu` describes it.
struct Operands<'a> {
    input: View<'a>,
    other: Option<View<'a>>,
    output: Option<View<'a>>,
    norm: Normalization<'a>,
    sums: [Option<View<'a>>; 2],
    activation: Option<Activation>,
}

impl Operands<'_> {
    fn addresses(&self) -> [u64; 9] {
        let Self { input, other, output, norm, sums: [dw, db], .. } = *self;
        let Normalization { mean, inv_std, weight, bias } = norm;
        [Some(input), other, output, Some(mean), Some(inv_std), weight, bias, dw, db]
            .map(|view| address_or_null(view.as_ref()))
    }

    fn pass<'a>(&self, gpu: &'a Gpu, function: &'static str, extra: bool) -> ChannelPass<'a> {
        let kernel = norm_kernel(function, extra, self.activation);
        let streams = 1 + usize::from(self.other.is_some());
        ChannelPass::new(gpu, kernel, matrix(&self.input), streams, &self.addresses())
    }

    fn args(&self, plan: ChannelPlan) -> NormArgs {
        let numbers = self.activation.map_or([0.0; 2], |activation| activation.numbers);
        NormArgs { plan, arrays: self.addresses(), numbers }
    }
}

impl Gpu {
    pub fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()> {
        let (kernel, running) = (norm_kernel("batch_statistics", false, None), running.as_ref());
        ChannelPass::new(self, kernel, matrix(&input), 1, &[address(&input)]).sum(2, |plan| {
            StatisticsArgs {
                plan,
                input: address(&input),
                results: [address(&mean), address(&inv_std)],
                running: [running.map(|old| &*old.mean), running.map(|old| &*old.variance)]
                    .map(address_or_null),
                eps,
                momentum: running.map_or(0.0, |old| old.momentum),
            }
        })
    }

    pub fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        activation: Option<Activation>,
        output: ViewMut,
    ) -> Result<()> {
        let (other, output) = (residual, Some(*output));
        let operands = Operands { input, other, output, norm, sums: [None; 2], activation };
        operands.pass(self, "batch_norm", residual.is_some()).run(|plan| operands.args(plan))
    }

    pub fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        activation: Option<Activation>,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        let (other, output) = (Some(grad_output), gradients.input.as_deref().copied());
        let sums = [Some(*gradients.weight), Some(*gradients.bias)];
        let operands = Operands { input, other, output, norm, sums, activation };
        operands.pass(self, "batch_norm_sums", false).sum(2, |plan| operands.args(plan))?;
        if output.is_none() {
            return Ok(());
        }
        operands.pass(self, "batch_norm_grad", from_batch).run(|plan| operands.args(plan))
    }
}
