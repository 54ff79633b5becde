//! Reverse-mode differentiation. It walks the graph that ops recorded, and knows none of them.

mod accumulate;
mod engine;

use std::sync::{Arc, Weak};

use engine::{Goal, Pass};

use crate::base::{Result, Spec, Tuple, ensure};
use crate::tensor::{
    Arg, Backward, Edge, Gradients, Inputs, Operator, Output, Outputs, Results, Saving, Tensor,
    apply_all,
};

/// What becomes of the graph in a backward pass.
#[derive(Clone, Copy, Debug, Default)]
pub struct BackwardOptions {
    /// Keeps the values that ops saved, so that another pass can follow.
    pub retain_graph: bool,
    /// Records the pass itself, so that its gradients can be differentiated.
    pub create_graph: bool,
}

/// A tensor to differentiate, and its own gradient. That may be left out for a single number.
pub type Root<'a> = (&'a Tensor, Option<&'a Tensor>);

/// Adds the gradients of `roots` to the [`grad`](Tensor::grad) of `inputs`, or of every leaf that
/// they depend on if there are no `inputs`.
pub fn backward(roots: &[Root], inputs: &[Tensor], options: BackwardOptions) -> Result<()> {
    inputs.iter().try_for_each(Tensor::retain_grad)?;
    let goal =
        if inputs.is_empty() { Goal::Leaves } else { Goal::Collect(edges("backward", inputs)?) };
    Pass::run(seeds("backward", roots)?, goal, options).map(drop)
}

/// The gradients of `roots` with respect to `inputs`: `None` where they do not depend on one.
/// Nothing else is computed, and no tensor's [`grad`](Tensor::grad) changes.
pub fn grad(
    roots: &[Root],
    inputs: &[Tensor],
    options: BackwardOptions,
) -> Result<Vec<Option<Tensor>>> {
    Pass::run(seeds("grad", roots)?, Goal::Return(edges("grad", inputs)?), options)
}

/// Returns `outputs` as the results of one op on `inputs`, with a gradient rule of your own.
///
/// The rule gets one optional gradient per output and one flag per input, which says whether its
/// gradient is needed. It returns one optional gradient per input.
pub fn custom_op(
    name: &str,
    inputs: &[Tensor],
    outputs: &[Tensor],
    rule: impl Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync + 'static,
) -> Result<Vec<Tensor>> {
    // An output in an input's memory is copied, or a write to it would miss the input's history.
    let own = |output: &Tensor| match output.detach() {
        output if inputs.iter().any(|input| input.array().overlaps(&output.array())) => {
            output.duplicate()
        }
        output => Ok(output),
    };
    let outputs = outputs.iter().map(own).collect::<Result<Vec<_>>>()?;
    let args: Vec<Arg<_>> = inputs.iter().chain(&outputs).map(Arg::from).collect();
    let rule: Arc<CustomRule> = Arc::new(rule);
    let mut op = Custom { name: name.into(), arity: inputs.len(), rule: Arc::downgrade(&rule) };
    Ok(apply_all(&mut op, &args)?.into_vec())
}

type CustomRule = dyn Fn(&[Option<Tensor>], &[bool]) -> Result<Vec<Option<Tensor>>> + Send + Sync;

/// Takes its inputs, and then its results, which have been computed already.
#[derive(Clone)]
struct Custom {
    name: String,
    arity: usize,
    /// It may hold memory, so its owner is among what the op saves, which a backward pass frees.
    rule: Weak<CustomRule>,
}

impl Operator for Custom {
    fn name(&self) -> &str {
        &self.name
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        Ok((self.arity..inputs.args.len()).map(Output::Alias).collect())
    }

    fn save(&self, saving: &mut Saving) {
        saving.note(self.rule.upgrade());
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let rule = self.rule.upgrade().expect("it has been saved");
        let gradients = rule(back.grads, &back.needed[..self.arity])?;
        let (name, got, arity) = (&self.name, gradients.len(), self.arity);
        ensure!(got == arity, Autograd, "{name}: returned {got} gradients for {arity} inputs");
        Ok(gradients.into())
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        Ok(inputs.tensors().skip(self.arity).cloned().collect())
    }
}

impl Tensor {
    /// Adds the gradient of this single number to the [`grad`](Self::grad) of every leaf.
    pub fn backward(&self) -> Result<()> {
        backward(&[(self, None)], &[], BackwardOptions::default())
    }
}

fn edges(op: &str, inputs: &[Tensor]) -> Result<Vec<Edge>> {
    inputs.iter().map(|input| input.required_edge(op)).collect()
}

fn seeds(op: &str, roots: &[Root]) -> Result<Vec<(Edge, Tensor)>> {
    let seed = |&(root, grad): &Root| {
        let root = root.snapshot(true);
        let (edge, shape) = (root.required_edge(op)?, root.shape());
        let Some(grad) = grad else {
            ensure!(
                root.numel() == 1,
                Autograd,
                "{op}: a tensor of shape {} needs an explicit gradient; or reduce it to one number \
                 with sum() or mean()",
                Tuple(&shape)
            );
            return Ok((edge, Tensor::full(&shape, 1, root.dtype(), root.device())?));
        };
        ensure!(
            grad.shape() == shape,
            Value,
            "{op}: got a gradient of shape {} for a tensor of shape {}",
            Tuple(&grad.shape()),
            Tuple(&shape)
        );
        Ok((edge, grad.clone()))
    };
    roots.iter().map(seed).collect()
}
