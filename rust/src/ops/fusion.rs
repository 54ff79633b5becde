//! Batch norm, residual add and ReLU in one pass over memory, for models written the ordinary way.
//!
//! Only values are deferred. The graph still has a node for each op, so hooks, recordings and second
//! derivatives see what they would see without fusion, and the bits are the same.

use std::sync::Arc;

use super::elementwise::map;
use super::prelude::*;
use crate::backend::{Bounds, Normalization, Pointwise, View};
use crate::storage::{Input, Recipe};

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

/// The batch norm that `op` adds a residual to, with that residual.
fn sum(op: Pointwise, inputs: &Inputs<Array>) -> Option<Normalized> {
    let (Pointwise::Add, [Arg::Tensor(a), Arg::Tensor(b)]) = (op, &inputs.args[..]) else {
        return None;
    };
    [(a, b), (b, a)].into_iter().find_map(|(main, residual)| {
        let normalized = main.recipe::<Normalized>().filter(|recipe| recipe.residual.is_none())?;
        let fits = (residual.dtype, residual.device) == (main.dtype, main.device)
            && residual.layout.matches(&main.layout);
        let (input, affine) = (normalized.input.clone(), normalized.affine.clone());
        fits.then(|| Normalized { input, affine, residual: Some(residual.clone()) })
    })
}

/// The batch norm that `op` clamps, and the bounds.
fn clamp(op: Pointwise, inputs: &Inputs<Array>) -> Option<(Arc<Normalized>, Bounds)> {
    let bounds = match (op, &inputs.args[..]) {
        (Pointwise::Relu, _) => Bounds { low: 0.0, high: None },
        (Pointwise::Hardtanh, [_, Arg::Number(low), Arg::Number(high)]) => {
            let [low, high] = [low, high].map(|bound| bound.value().to_f64());
            (low < high).then_some(Bounds { low, high: Some(high) })?
        }
        _ => return None,
    };
    Some((inputs.optional(0)?.recipe()?, bounds))
}

/// Whether `op` can join the pass of the op before it.
pub fn applies(op: Pointwise, inputs: &Inputs<Array>) -> bool {
    clamp(op, inputs).is_some() || sum(op, inputs).is_some()
}

/// Runs or defers `op` as part of the op before it. Returns whether that could be done.
pub fn run(op: Pointwise, inputs: &Inputs<Array>, output: &Array) -> Result<bool> {
    let fits = |norm: &Normalized| {
        norm.input.layout.matches(&output.layout) && norm.input.dtype == output.dtype
    };
    if let Some(sum) = sum(op, inputs).filter(fits) {
        return output.defer(sum).map(|()| true);
    }
    match clamp(op, inputs).filter(|(normalized, _)| fits(normalized)) {
        Some((normalized, bounds)) => normalized.run(Some(bounds), Out(output)).map(|()| true),
        None => Ok(false),
    }
}

/// The gradient of a clamp that follows a batch norm. It takes the gradient and the output of the
/// clamp. Its result is deferred, since the norm's gradient kernel can apply the mask itself.
#[derive(Clone)]
pub struct ClampGrad {
    pub bounds: Bounds,
    pub affine: Arc<Affine>,
}

pub fn note_clamp(op: Pointwise, saving: &mut Saving) {
    if let Some((normalized, bounds)) = clamp(op, saving.inputs)
        && normalized.residual.is_none()
    {
        saving.note(ClampGrad { bounds, affine: normalized.affine.clone() });
    }
}

/// `None` unless [`note_clamp`] found a batch norm, and the backward pass is not being recorded.
pub fn clamp_gradient(back: &Backward) -> Option<Result<Gradients>> {
    let mask = back.note::<ClampGrad>().filter(|_| !is_grad_enabled())?;
    Some(back.each(|_| apply(mask.clone(), &[back.grad().into(), (&back.output()?).into()])))
}

impl Operator for ClampGrad {
    fn name(&self) -> &str {
        "batch_norm"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let clamped = inputs.get(1)?;
        check::same_spec(self.name(), inputs.get(0)?, clamped.shape(), clamped)?;
        new_output(clamped.dense(clamped.dtype)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &Layout::innermost(1, inputs.get(0)?.rank()))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (grad, clamped) = (inputs.get(0)?.clone(), inputs.get(1)?.clone());
        outputs[0].defer(DeferredClampGrad { mask: self.clone(), grad, clamped })
    }
}

/// The gradient of a batch norm's output, on its way back from the activation that clamped it.
pub struct DeferredClampGrad {
    pub mask: ClampGrad,
    pub grad: Array,
    clamped: Array,
}

impl Recipe for DeferredClampGrad {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.grad, &self.clamped]
    }

    fn compute(&self, output: Out) -> Result<()> {
        let Bounds { low, high } = self.mask.bounds;
        let op = high.map_or(Pointwise::ReluGrad, |_| Pointwise::HardtanhGrad);
        let limits = high.into_iter().flat_map(|high| [low, high].map(|x| Input::Scalar(x.into())));
        let arrays = [&self.grad, &self.clamped].map(|array| Input::Array(array.clone()));
        map(op, self.grad.dtype, &arrays.into_iter().chain(limits).collect::<Vec<_>>(), output)
    }
}
