//! The gradient of an activation that a max pool follows, without a pass over the large tensors.
//!
//! A pool hands gradients to its winners alone, and a winner's value is the pool's output. So the
//! activation's mask can be applied to the small gradient, before it is spread.

use std::sync::{Arc, Weak};

use super::Operand;
use crate::backend::Pointwise;
use crate::base::{Layout, ParamsPool, Result};
use crate::storage::{Array, Out, Recipe, Storage, kernel, launch};
use crate::tensor::Tensor;

/// The values of a max pool's forward pass, as they were then.
#[derive(Clone)]
pub struct Pooled {
    input: (Weak<Storage>, Layout, u64),
    output: (Array, u64),
}

impl Pooled {
    /// `None` unless the input comes from an activation whose gradient is a mask of its output.
    pub fn after_activation(input: &Tensor, output: &Array) -> Option<Self> {
        let (made_by, input) = (input.edge()?.node.name.clone(), input.array());
        let storage = input.storage();
        [Pointwise::Relu, Pointwise::Hardtanh].iter().any(|op| op.name() == made_by).then(|| Self {
            input: (Arc::downgrade(storage), input.layout().clone(), storage.version()),
            output: (output.clone(), output.storage().version()),
        })
    }

    fn was_of(&self, input: &Array) -> bool {
        let (storage, layout, version) = &self.input;
        (storage.as_ptr(), layout) == (Arc::as_ptr(input.storage()), input.layout())
            && input.storage().version() == *version
            && self.output.0.storage().version() == self.output.1
    }
}

/// The gradient of a max pool's input.
pub struct Routed {
    pub params: ParamsPool,
    pub grad: Array,
    pub winners: Array,
    pub pooled: Option<Pooled>,
}

impl Routed {
    fn spread(&self, grad: &Array, output: Out) -> Result<()> {
        if grad.is_empty() {
            return output.fill(0);
        }
        launch("max_pool", (grad, &self.winners, output), |backend, (dy, winners, dx)| {
            kernel!(backend.max_pool_grad(&self.params, dy, winners, dx))
        })
    }
}

impl Recipe for Routed {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.grad]
    }

    fn compute(&self, output: Out) -> Result<()> {
        self.spread(&self.grad, output)
    }
}

/// Runs an activation's gradient `op`, if its first operand is still to be routed.
pub fn mask(op: Pointwise, operands: &[Operand]) -> Result<Option<Array>> {
    let [Operand::Tensor(grad), Operand::Tensor(activated), limits @ ..] = operands else {
        return Ok(None);
    };
    let grad = grad.array();
    let Some(routed) = grad.recipe::<Routed>() else { return Ok(None) };
    let Some(pooled) = routed.pooled.as_ref().filter(|pooled| pooled.was_of(&activated.array()))
    else {
        return Ok(None);
    };
    if limits.iter().any(|limit| limit.tensor().is_some()) {
        return Ok(None);
    }
    let small = [&routed.grad, &pooled.output.0].map(|array| Tensor::from(array.clone()));
    let operands: Vec<_> = small.iter().map(Operand::from).chain(limits.iter().copied()).collect();
    let masked = super::pointwise(op, &operands)?.channels_last()?.array();
    let output = grad.empty_like(grad.dtype())?;
    routed.spread(&masked, Out(&output)).map(|()| Some(output))
}
