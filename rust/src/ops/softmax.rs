//! Softmax and its logarithm.

use super::prelude::*;
use super::queued;
use crate::plan::Kernel;
use crate::storage::queue::submit;

/// `exp(x)`, scaled to add up to 1 along an axis, or the logarithm of that.
#[derive(Clone, Serialize, Deserialize)]
pub struct Softmax {
    pub axis: isize,
    pub log: bool,
    /// The input's order of axes in memory, but with `axis` innermost.
    #[serde(skip)]
    order: Dims,
}

impl Softmax {
    fn row_len(&self, array: &Array) -> usize {
        array.shape().get(self.axis as usize).copied().unwrap_or(1)
    }
}

impl Operator for Softmax {
    fn name(&self) -> &str {
        if self.log { "log_softmax" } else { "softmax" }
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let input = inputs.get(0)?;
        check::float(self.name(), input)?;
        let along = resolve_axis(self.name(), self.axis, input.rank())?;
        (self.axis, self.order) = (along as isize, input.layout.order());
        self.order.sort_by_key(|&other| other == along);
        new_output(input.sibling(input.shape(), &self.order)?)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &self.order)
    }

    fn save(&self, saving: &mut Saving) {
        saving.output();
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if queued::is_on(&outputs[0]) {
            let [x, y] = [inputs.get(0)?, &outputs[0]].map(|x| queued::rows(x, self.row_len(x)));
            if submit(Kernel::Softmax { log: self.log }, &[&x?], &[&y?])? {
                return Ok(());
            }
        }
        launch(self.name(), (inputs.get(0)?, Out(&outputs[0])), |backend, (x, y)| {
            kernel!(backend.softmax(self.log, self.row_len(&outputs[0]), x, y))
        })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (output, grad, axis) = (back.output()?, back.grad(), [self.axis]);
        back.each(|_| match (is_grad_enabled(), self.log) {
            (true, true) => grad.sub(&output.exp()?.mul(&grad.sum(&axis, true)?)?),
            (true, false) => grad.sub(&grad.mul(&output)?.sum(&axis, true)?)?.mul(&output),
            (false, _) => apply(SoftmaxGrad(self.clone()), &[(&output).into(), grad.into()]),
        })
    }
}

/// The gradient of a softmax's input, from its output and the gradient of that.
#[derive(Clone)]
struct SoftmaxGrad(Softmax);

impl Operator for SoftmaxGrad {
    fn name(&self) -> &str {
        self.0.name()
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        check::same_spec(self.name(), inputs.get(1)?, inputs.get(0)?.shape(), inputs.get(0)?)?;
        self.0.infer(inputs)
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        (0..2).try_for_each(|input| inputs.arrange(input, &self.0.order))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        if postpone(self, inputs, outputs)? {
            return Ok(());
        }
        let args = (inputs.get(0)?, inputs.get(1)?, Out(&outputs[0]));
        launch(self.name(), args, |backend, (y, dy, dx)| {
            kernel!(backend.softmax_grad(self.0.log, self.0.row_len(&outputs[0]), y, dy, dx))
        })
    }
}

impl Tensor {
    /// `exp(x)`, scaled to add up to 1 along an axis.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        apply(Softmax { axis, log: false, order: Dims::new() }, &[self.into()])
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        apply(Softmax { axis, log: true, order: Dims::new() }, &[self.into()])
    }
}
