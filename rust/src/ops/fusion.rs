//! Batch norm, residual add and ReLU in one pass over memory, for models written the ordinary way.
//!
//! Only values are deferred. The graph still has a node for each op, so hooks, traces and second
//! derivatives see what they would see without fusion, and the bits are the same.

use std::sync::Arc;

use super::{Operand, routed};
use crate::backend::{Bounds, Normalization, Pointwise, Source, View};
use crate::base::{Layout, Result};
use crate::storage::{Array, Out, Recipe, kernel, launch};
use crate::tensor::{Step, Tensor, is_grad_enabled};

/// The per-channel values of one batch norm call. Nobody else can write them.
pub struct Affine {
    pub mean: Array,
    pub inv_std: Array,
    pub weight: Option<Array>,
    pub bias: Option<Array>,
}

impl Affine {
    pub fn args(&self) -> (&Array, &Array, Option<&Array>, Option<&Array>) {
        (&self.mean, &self.inv_std, self.weight.as_ref(), self.bias.as_ref())
    }

    pub fn views<'a>(
        views: (View<'a>, View<'a>, Option<View<'a>>, Option<View<'a>>),
    ) -> Normalization<'a> {
        let (mean, inv_std, weight, bias) = views;
        Normalization { mean, inv_std, weight, bias }
    }
}

/// The output of a batch norm, perhaps with a residual added.
pub struct Normalized {
    pub input: Array,
    pub affine: Arc<Affine>,
    pub residual: Option<Array>,
}

impl Normalized {
    fn run(&self, bounds: Option<Bounds>, output: Out) -> Result<()> {
        let args = (&self.input, self.affine.args(), self.residual.as_ref(), output);
        launch("batch_norm", args, |backend, (x, affine, residual, y)| {
            kernel!(backend.batch_norm(x, Affine::views(affine), residual, bounds, y))
        })
    }
}

impl Recipe for Normalized {
    fn sources(&self) -> Vec<&Array> {
        [&self.input].into_iter().chain(&self.residual).collect()
    }

    fn compute(&self, output: Out) -> Result<()> {
        self.run(None, output)
    }
}

/// The gradient of a batch norm's output, on its way back from the activation that clamped it.
pub struct Masked {
    /// The gradient of the activation's output, and that output.
    pub grad: Array,
    clamped: Array,
    pub bounds: Bounds,
    pub affine: Arc<Affine>,
}

impl Recipe for Masked {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.grad, &self.clamped]
    }

    fn compute(&self, output: Out) -> Result<()> {
        let (op, limits) = gradient_of(self.bounds);
        launch(op.name(), (&self.grad, &self.clamped, output), |backend, (grad, y, output)| {
            let limits = limits.iter().map(|&limit| Source::Scalar(limit.into()));
            let inputs: Vec<_> = [grad, y].map(Source::View).into_iter().chain(limits).collect();
            kernel!(backend.map(op, grad.dtype(), &inputs, output))
        })
    }
}

/// The kernel of a clamp's gradient, and the numbers that it takes.
fn gradient_of(bounds: Bounds) -> (Pointwise, Vec<f64>) {
    match bounds.high {
        Some(high) => (Pointwise::HardtanhGrad, vec![bounds.low, high]),
        None => (Pointwise::ReluGrad, vec![]),
    }
}

/// The result of an elementwise op that joined the pass of another.
pub struct Fused {
    pub output: Array,
    /// If the batch norm can work out the activation's gradient from its own input.
    pub clamp: Option<Clamp>,
}

pub struct Clamp(Bounds, Arc<Affine>);

/// Runs or defers `op` as part of the op before it, if both are of a kind that can be joined.
pub fn fuse(op: Pointwise, operands: &[Operand]) -> Result<Option<Fused>> {
    use Operand::{Scalar, Tensor};
    let (input, bounds) = match (op, operands) {
        (Pointwise::Add, [Tensor(a), Tensor(b)]) => {
            let (a, b) = (a.array(), b.array());
            let sum = with_residual(&a, &b).or_else(|| with_residual(&b, &a));
            let defer =
                |sum| Ok(Fused { output: a.empty_like(a.dtype())?.deferred(sum)?, clamp: None });
            return sum.map(defer).transpose();
        }
        (Pointwise::ReluGrad | Pointwise::HardtanhGrad, _) => {
            return Ok(routed::mask(op, operands)?.map(|output| Fused { output, clamp: None }));
        }
        (Pointwise::Relu, [Tensor(input)]) => (input, Bounds { low: 0.0, high: None }),
        (Pointwise::Hardtanh, [Tensor(input), Scalar(low), Scalar(high)])
            if low.to_f64() < high.to_f64() =>
        {
            (input, Bounds { low: low.to_f64(), high: Some(high.to_f64()) })
        }
        _ => return Ok(None),
    };
    let input = input.array();
    let Some(normalized) = input.recipe::<Normalized>() else { return Ok(None) };
    let output = input.empty_like(input.dtype())?;
    normalized.run(Some(bounds), Out(&output))?;
    let clamp = normalized.residual.is_none().then(|| Clamp(bounds, normalized.affine.clone()));
    Ok(Some(Fused { output, clamp }))
}

fn with_residual(main: &Array, residual: &Array) -> Option<Normalized> {
    let normalized = main.recipe::<Normalized>().filter(|recipe| recipe.residual.is_none())?;
    let fits = (residual.dtype(), residual.device()) == (main.dtype(), main.device())
        && residual.layout().matches(main.layout());
    fits.then(|| Normalized {
        input: normalized.input.clone(),
        affine: normalized.affine.clone(),
        residual: Some(residual.clone()),
    })
}

impl Clamp {
    /// Finishes the activation's step, with a rule that leaves its work to the batch norm's.
    pub fn record(self, step: Step, output: Array) -> Tensor {
        let Self(bounds, affine) = self;
        step.keep_output().finish(output, move |back| {
            back.each(|_| {
                let clamped = back.output()?;
                if is_grad_enabled() {
                    let (op, limits) = gradient_of(bounds);
                    let tensors = [back.grad(), &clamped].map(Operand::from);
                    let limits = limits.into_iter().map(Operand::from);
                    return super::pointwise(
                        op,
                        &tensors.into_iter().chain(limits).collect::<Vec<_>>(),
                    );
                }
                let clamped = clamped.array();
                let grad = back.grad().array().arranged(&Layout::innermost(1, clamped.rank()))?;
                let masked = clamped.empty_like(clamped.dtype())?;
                Ok(masked
                    .deferred(Masked { grad, clamped, bounds, affine: affine.clone() })?
                    .into())
            })
        })
    }
}
