//! Batch norm, residual add and activation in one pass over memory, for models written the ordinary way.
//!
//! Only values are deferred. The graph still has a node for each op, so hooks, recordings and second
//! derivatives see what they would see without fusion, and the bits are the same.

use std::sync::Arc;

use super::elementwise::map;
use super::prelude::*;
use crate::backend::{Activation, Normalization, Pointwise, View};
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
    fn run(&self, activation: Option<Activation>, output: Out) -> Result<()> {
        let args = (&self.input, self.affine.args(), self.residual.as_ref(), output);
        launch("batch_norm", args, |backend, (x, affine, residual, y)| {
            kernel!(backend.batch_norm(x, Affine::views(affine), residual, activation, y))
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

/// The batch norm whose kernel can apply `op`, and that as an activation.
fn activated(op: Pointwise, inputs: &Inputs<Array>) -> Option<(Arc<Normalized>, Activation)> {
    let mut numbers = [0.0; 2];
    for (number, arg) in numbers.iter_mut().zip(&inputs.args[1..]) {
        let Arg::Number(given) = arg else { return None };
        *number = given.value().to_f64();
    }
    let (activation, input) = (Activation::new(op, numbers)?, inputs.optional(0)?);
    let normalized = input.recipe::<Normalized>()?;
    // Any but a clamp needs its input for the gradient, and only a GPU's kernels work that out again.
    let can_recompute_input = input.device != Device::Cpu && normalized.residual.is_none();
    (activation.bounds().is_some() || can_recompute_input).then_some((normalized, activation))
}

/// Whether `op` can join the pass of the op before it.
pub fn applies(op: Pointwise, inputs: &Inputs<Array>) -> bool {
    activated(op, inputs).is_some() || sum(op, inputs).is_some()
}

/// Runs or defers `op` as part of the op before it. Returns whether that could be done.
pub fn run(op: Pointwise, inputs: &Inputs<Array>, output: &Array) -> Result<bool> {
    let fits = |norm: &Normalized| {
        norm.input.layout.matches(&output.layout) && norm.input.dtype == output.dtype
    };
    if let Some(sum) = sum(op, inputs).filter(fits) {
        return output.defer(sum).map(|()| true);
    }
    match activated(op, inputs).filter(|(normalized, _)| fits(normalized)) {
        Some((normalized, activation)) => {
            normalized.run(Some(activation), Out(output)).map(|()| true)
        }
        None => Ok(false),
    }
}

/// The gradient of an activation that follows a batch norm. It takes the gradient, and a clamp's
/// output or else the norm's input. Its result is deferred, since the norm's gradient kernel can
/// work it out itself.
#[derive(Clone)]
pub struct ActivationGrad {
    pub activation: Activation,
    pub affine: Arc<Affine>,
}

pub fn note_activation(op: Pointwise, saving: &mut Saving) {
    if let Some((normalized, activation)) = activated(op, saving.inputs)
        && normalized.residual.is_none()
    {
        saving.note(ActivationGrad { activation, affine: normalized.affine.clone() });
    }
}

/// `None` if [`note_activation`] found no batch norm, if the backward pass is being recorded, or if
/// the gradient needs the norm's output and that has been computed.
pub fn activation_gradient(back: &Backward) -> Result<Option<Gradients>> {
    let Some(op) = back.note::<ActivationGrad>().filter(|_| !is_grad_enabled()) else {
        return Ok(None);
    };
    let value = match op.activation.bounds() {
        Some(_) => Some(back.output()?),
        // Once the norm's output has been computed, its input may have changed.
        None => back.input(0)?.array().recipe::<Normalized>().map(|own| own.input.clone().into()),
    };
    let gradients =
        |value: Tensor| back.each(|_| apply(op.clone(), &[back.grad().into(), (&value).into()]));
    value.map(gradients).transpose()
}

impl Operator for ActivationGrad {
    fn name(&self) -> &str {
        "batch_norm"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let value = inputs.get(1)?;
        check::same_spec(self.name(), inputs.get(0)?, value.shape(), value)?;
        new_output(value.dense(value.dtype)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &Layout::innermost(1, inputs.get(0)?.rank()))
    }

    fn defers(&self) -> bool {
        true
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (grad, value) = (inputs.get(0)?.clone(), inputs.get(1)?.clone());
        outputs[0].defer(DeferredActivationGrad { op: self.clone(), grad, value })
    }
}

/// The gradient of a batch norm's output, on its way back from the activation.
pub struct DeferredActivationGrad {
    pub op: ActivationGrad,
    pub grad: Array,
    value: Array,
}

impl Recipe for DeferredActivationGrad {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.grad, &self.value]
    }

    fn compute(&self, output: Out) -> Result<()> {
        let (ActivationGrad { activation, affine }, mut value) = (&self.op, self.value.clone());
        if activation.bounds().is_none() {
            let normalized = Normalized { input: value, affine: affine.clone(), residual: None };
            value = Array::allocate(output.0.spec().clone())?;
            normalized.compute(Out(&value))?;
        }
        let numbers = activation.numbers.map(|number| Input::Scalar(number.into()));
        let operands = [self.grad.clone(), value].map(Input::Array).into_iter().chain(numbers);
        let operands: Vec<_> = operands.take(activation.gradient.inputs().len()).collect();
        map(activation.gradient, self.grad.dtype, &operands, output)
    }
}
