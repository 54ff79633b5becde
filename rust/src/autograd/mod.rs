//! Reverse-mode differentiation. It walks the graph that ops recorded, and knows none of them.

mod accumulate;
mod engine;

use engine::{Goal, Pass};

use crate::base::{Result, Tuple, ensure};
use crate::tensor::{Edge, Instruction, Op, Step, Tensor, trace};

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
    let own = |output: &Tensor| match output.array() {
        array if inputs.iter().any(|input| input.array().overlaps(&array)) => {
            array.copied(&array.layout().order())
        }
        array => Ok(array),
    };
    let (name, arrays) = (name.to_owned(), outputs.iter().map(own).collect::<Result<_>>()?);
    let step = Step::new(Op::Custom(name.clone()), inputs).holding_memory();
    let results = step.finish_many(arrays, false, move |back| {
        let gradients = rule(back.grads, back.needed)?;
        let (got, needed) = (gradients.len(), back.needed.len());
        ensure!(got == needed, Autograd, "{name}: returned {got} gradients for {needed} inputs");
        Ok(gradients.into())
    });
    for (result, output) in results.iter().zip(outputs) {
        trace::note_whole(|| Instruction::Cast, &[Some(output)], result);
    }
    Ok(results)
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
