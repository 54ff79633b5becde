//! Batch normalisation: sums per channel, and formulas for the elementwise kernel.

use super::fold::{FoldPlan, fold};
use super::map::{Formula, Input, apply};
use crate::backend::{Bounds, NormGradients, Normalization, RunningStatistics, View, ViewMut};
use crate::base::{DType, Result};
use crate::cuda::array::{Array, address, address_or_null, is_aligned};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Args, Kernel, declared_in};

#[repr(C)]
struct StatisticsArgs {
    plan: FoldPlan,
    input: u64,
    results: [u64; 2],
    running: [u64; 2],
    count: f64,
    eps: f64,
    momentum: f64,
}

#[repr(C)]
struct NormSumsArgs {
    plan: FoldPlan,
    arrays: [u64; 8],
    limits: [f64; 2],
}

declared_in!("norm.cu": StatisticsArgs, NormSumsArgs);

const NORMALIZE: Formula = Formula {
    inputs: &["x", "mean", "inv_std", "weight", "bias", "low", "high", "residual"],
    text: "bounded(normalized<OUT>(x, mean, inv_std, weight, bias) + residual, low, high)",
};
const FIXED_GRADIENT: Formula = Formula {
    inputs: &["x", "mean", "inv_std", "weight", "bias", "low", "high", "g"],
    text: "gated(g, normalized<OUT>(x, mean, inv_std, weight, bias), low, high) \
           * (inv_std * weight)",
};
const BATCH_GRADIENT: Formula = Formula {
    inputs: &["x", "mean", "inv_std", "weight", "bias", "low", "high", "g", "dw", "db", "share"],
    text: "(gated(g, normalized<OUT>(x, mean, inv_std, weight, bias), low, high) \
           - share * (db + (x - mean) * inv_std * dw)) * (inv_std * weight)",
};

/// A missing bound is NaN.
fn limits(bounds: Option<Bounds>) -> [f64; 2] {
    [bounds.map(|b| b.low), bounds.and_then(|b| b.high)].map(|bound| bound.unwrap_or(f64::NAN))
}

/// An activation as a matrix with a column per channel.
#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    channels: usize,
}

impl Rows {
    fn of(input: &View) -> Self {
        Self { count: input.numel() / input.shape()[1], channels: input.shape()[1] }
    }

    fn matrix(self, view: View) -> Array {
        Array::from(view).strided(&[self.count, self.channels], &[self.channels, 1])
    }

    fn per_channel(self, view: View) -> Input {
        Input::Array(Array::from(view).strided(&[self.count, self.channels], &[0, 1]))
    }

    /// Runs a kernel of `norm.cu` over these activations. bfloat16 is read four channels at a
    /// time, or too few bytes would be in flight to keep the memory busy.
    fn sum<A: Args>(
        self,
        gpu: &Gpu,
        function: &'static str,
        activations: &[View],
        args: impl Fn(FoldPlan) -> A,
    ) -> Result<()> {
        let dtype = activations[0].dtype();
        let packs = dtype == DType::BF16
            && self.channels.is_multiple_of(4)
            && activations.iter().all(|view| is_aligned(address(view), dtype, 4));
        let lanes = if packs { 4 } else { 1 };
        let kernel = Kernel::new(function).storing(dtype).define("VEC", lanes);
        fold(gpu, &kernel, [self.channels / lanes, self.count], 16 * lanes, false, args)
    }

    /// The inputs that all three formulas start with.
    fn inputs(
        self,
        x: View,
        norm: Normalization,
        bounds: Option<Bounds>,
        next: Input,
    ) -> [Input; 8] {
        let scalar = |value: f64| Input::Scalar(value.into());
        let or = |view: Option<View>, absent| view.map_or(scalar(absent), |v| self.per_channel(v));
        let [mean, inv_std] = [norm.mean, norm.inv_std].map(|view| self.per_channel(view));
        let [low, high] = limits(bounds).map(scalar);
        let x = Input::Array(self.matrix(x));
        [x, mean, inv_std, or(norm.weight, 1.0), or(norm.bias, 0.0), low, high, next]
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
        let (rows, running) = (Rows::of(&input), running.as_ref());
        rows.sum(self, "batch_statistics", &[input], |plan| StatisticsArgs {
            plan,
            input: address(&input),
            results: [address(&mean), address(&inv_std)],
            running: [running.map(|old| &*old.mean), running.map(|old| &*old.variance)]
                .map(address_or_null),
            count: rows.count as f64,
            eps,
            momentum: running.map_or(0.0, |old| old.momentum),
        })
    }

    pub fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        bounds: Option<Bounds>,
        output: ViewMut,
    ) -> Result<()> {
        let rows = Rows::of(&input);
        let nothing = Input::Scalar((-0.0).into());
        let residual = residual.map_or(nothing, |view| Input::Array(rows.matrix(view)));
        let inputs = rows.inputs(input, norm, bounds, residual);
        apply::<8, 9>(self, NORMALIZE, input.dtype(), inputs, &rows.matrix(*output))
    }

    pub fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        bounds: Option<Bounds>,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        let (rows, dtype) = (Rows::of(&input), input.dtype());
        let [x, g, mean, inv_std, dw, db] =
            [input, grad_output, norm.mean, norm.inv_std, *gradients.weight, *gradients.bias]
                .map(Some);
        let arrays = [x, g, mean, inv_std, norm.weight, norm.bias, dw, db]
            .map(|view| address_or_null(view.as_ref()));
        let limits = limits(bounds);
        rows.sum(self, "batch_norm_sums", &[input, grad_output], |plan| NormSumsArgs {
            plan,
            arrays,
            limits,
        })?;

        let Some(output) = gradients.input.map(|output| rows.matrix(*output)) else {
            return Ok(());
        };
        let inputs = rows.inputs(input, norm, bounds, Input::Array(rows.matrix(grad_output)));
        if !from_batch {
            return apply::<8, 9>(self, FIXED_GRADIENT, dtype, inputs, &output);
        }
        let [x, mean, inv_std, weight, bias, low, high, g] = inputs;
        let [dw, db] = [gradients.weight, gradients.bias].map(|sums| rows.per_channel(*sums));
        let share = Input::Scalar((1.0 / rows.count as f64).into());
        let inputs = [x, mean, inv_std, weight, bias, low, high, g, dw, db, share];
        apply::<11, 12>(self, BATCH_GRADIENT, dtype, inputs, &output)
    }
}
