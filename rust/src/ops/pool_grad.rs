//! The gradients of pools.
//!
//! A max pool hands gradients to its winners alone, and a winner's value is the pool's output. So
//! the mask of an activation before it can be applied to the small gradient, before that is spread.

use std::sync::{Arc, Weak};

use super::pool::Geometry;
use super::prelude::*;
use super::queued;
use super::{Elementwise, pointwise};
use crate::backend::{Divisor, Pointwise};
use crate::base::ParamsPool;
use crate::storage::{Recipe, SavedArray, Storage};
use crate::tensor::execute;

/// The transpose of an average pool, or the pool again. Each is the other's gradient.
#[derive(Clone, Copy)]
pub(super) struct AvgPoolGrad {
    pub geometry: Geometry,
    pub divisor: Divisor,
    pub transposed: bool,
}

impl Operator for AvgPoolGrad {
    fn name(&self) -> &str {
        "avg_pool_grad"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let grad = inputs.get(0)?;
        check::same_spec(self.name(), grad, &self.geometry.shape(self.transposed), grad)?;
        new_output(self.geometry.maps(!self.transposed, grad)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &self.geometry.order())
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (params, input, output) = (&self.geometry.params, inputs.get(0)?, &outputs[0]);
        if input.is_empty() {
            return Out(output).fill(0);
        }
        let is_queued =
            !self.transposed && queued::pool(params, Some(self.divisor), input, outputs)?;
        if is_queued || postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let (x, y) = (check::batched(input, params.rank), check::batched(output, params.rank));
        launch("avg_pool", (&*x, Out(&y)), |backend, (x, y)| {
            kernel!(backend.avg_pool(params, self.divisor, self.transposed, x, y))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|_| apply(Self { transposed: !self.transposed, ..*self }, &[back.grad().into()]))
    }
}

/// The input of a max pool, as it was then, if it came from an activation whose gradient is a mask.
#[derive(Clone)]
pub(super) struct ActivationOutput(Weak<Storage>, Layout, u64);

pub(super) fn note_activation(saving: &mut Saving) {
    let source = saving.edge(0).and_then(|edge| edge.node.op::<Elementwise>()).map(|op| op.name);
    if let (Some(Pointwise::Relu | Pointwise::Hardtanh), Some(input)) =
        (source, saving.inputs.optional(0))
    {
        let storage = input.storage();
        saving.note(ActivationOutput(
            Arc::downgrade(storage),
            input.layout.clone(),
            storage.version(),
        ));
        saving.output();
    }
}

/// Hands the gradient of a max pool's result to the winners, which are its second input.
#[derive(Clone)]
pub(super) struct MaxPoolGrad {
    geometry: Geometry,
    /// The pool's input and output, if an activation may want to mask the gradient first.
    pooled: Option<(ActivationOutput, Arc<SavedArray>)>,
}

impl MaxPoolGrad {
    /// The gradient of the input of a pool that has saved its winners.
    pub fn gradient_of(
        geometry: Geometry,
        back: &Backward,
        activated: Option<&ActivationOutput>,
    ) -> Result<Tensor> {
        let pooled = activated.and_then(|input| {
            Some((input.clone(), SavedArray::new(back.output().ok()?.array()).into()))
        });
        let winners = back.extras().next();
        apply(Self { geometry, pooled }, &[back.grad().into(), winners.as_ref().into()])
    }
}

impl Operator for MaxPoolGrad {
    fn name(&self) -> &str {
        "max_pool_grad"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let shape = self.geometry.shape(true);
        inputs.tensors().try_for_each(|maps| check::same_spec(self.name(), maps, &shape, maps))?;
        new_output(self.geometry.maps(false, inputs.get(0)?)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &self.geometry.order())
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(&Self { pooled: None, ..*self }, inputs, outputs)? {
            return Ok(());
        }
        let deferred = DeferredMaxPoolGrad {
            op: self.clone(),
            grad: inputs.get(0)?.clone(),
            winners: inputs.get(1)?.clone(),
        };
        if self.pooled.is_some() {
            outputs[0].defer(deferred)
        } else {
            deferred.compute(Out(&outputs[0]))
        }
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (params, winners) = (&self.geometry.params, back.input(1)?);
        let [rows, columns] = params.axes;
        let planes = |maps: &Tensor, len| maps.reshaped(&[params.batch, params.channels, len]);
        let positions =
            planes(&winning_positions(params, &winners)?, rows.output * columns.output)?;
        let grad = planes(back.grad(), rows.input * columns.input)?;
        back.each(|_| grad.gather(2, &positions)?.reshaped(&winners.shape()))
    }
}

/// Turns the numbers of winning taps into row-major positions in the input.
fn winning_positions(params: &ParamsPool, winners: &Tensor) -> Result<Tensor> {
    if winners.dtype() == DType::I64 {
        return Ok(winners.clone());
    }
    let [rows, columns] = params.axes;
    let shape = [params.batch, params.channels, rows.output, columns.output];
    let taps = winners.to_dtype(DType::I64)?.reshaped(&shape)?;
    let position = |index: usize, split: Pointwise| {
        let axis = params.axes[index];
        let tap = pointwise(split, &[(&taps).into(), (columns.kernel as i64).into()])?;
        let window = Tensor::positions(&shape, 2 + index, winners.device())?;
        let start = window.mul(axis.stride.unwrap_or(1) as i64)?.sub(axis.padding as i64)?;
        tap.mul(axis.dilation as i64)?.add(&start)
    };
    let row = position(0, Pointwise::FloorDivide)?;
    row.mul(columns.input as i64)?.add(&position(1, Pointwise::Remainder)?)
}

/// The gradient of a max pool's input.
struct DeferredMaxPoolGrad {
    op: MaxPoolGrad,
    grad: Array,
    winners: Array,
}

impl DeferredMaxPoolGrad {
    fn spread(&self, grad: &Array, output: Out) -> Result<()> {
        if grad.is_empty() {
            return output.fill(0);
        }
        let params = &self.op.geometry.params;
        let [dy, winners, dx] =
            [grad, &self.winners, output.0].map(|maps| check::batched(maps, params.rank));
        launch("max_pool", (&*dy, &*winners, Out(&dx)), |backend, (dy, winners, dx)| {
            kernel!(backend.max_pool_grad(params, dy, winners, dx))
        })
    }
}

impl Recipe for DeferredMaxPoolGrad {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.grad]
    }

    fn compute(&self, output: Out) -> Result<()> {
        self.spread(&self.grad, output)
    }
}

/// Runs an activation's gradient `op`, if its first operand is still to be routed. Returns whether
/// it has.
pub(super) fn mask(op: Pointwise, inputs: &Inputs<Array>, output: &Array) -> Result<bool> {
    let (
        Pointwise::ReluGrad | Pointwise::HardtanhGrad,
        [Arg::Tensor(grad), Arg::Tensor(activated), limits @ ..],
    ) = (op, &inputs.args[..])
    else {
        return Ok(false);
    };
    let Some(deferred) = grad.recipe::<DeferredMaxPoolGrad>() else { return Ok(false) };
    let Some((ActivationOutput(storage, layout, version), pooled)) = &deferred.op.pooled else {
        return Ok(false);
    };
    let fits = (storage.as_ptr(), layout) == (Arc::as_ptr(activated.storage()), &activated.layout)
        && activated.storage().version() == *version
        && limits.iter().all(|limit| limit.tensor().is_none())
        && (output.layout.matches(&grad.layout) && output.dtype == grad.dtype);
    let Some(pooled) = pooled.get().filter(|_| fits) else { return Ok(false) };
    let small =
        [deferred.grad.clone(), pooled].map(Arg::Tensor).into_iter().chain(limits.iter().cloned());
    let masked = execute(&mut Elementwise::from(op), &mut small.collect())?;
    deferred.spread(&masked[0].arranged(&deferred.op.geometry.order())?, Out(output)).map(|()| true)
}
