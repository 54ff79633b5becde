//! Softmax and its logarithm.

use super::check;
use crate::base::{Dims, Result, resolve_axis};
use crate::storage::{Out, kernel, launch};
use crate::tensor::{Op, Step, Tensor, is_grad_enabled};

impl Tensor {
    /// `exp(x)`, scaled to add up to 1 along an axis.
    pub fn softmax(&self, axis: isize) -> Result<Self> {
        self.normalised_exp("softmax", false, axis)
    }

    /// The logarithm of [`softmax`](Self::softmax), without its underflow.
    pub fn log_softmax(&self, axis: isize) -> Result<Self> {
        self.normalised_exp("log_softmax", true, axis)
    }

    fn normalised_exp(&self, op: &'static str, log: bool, axis: isize) -> Result<Self> {
        let input = self.array();
        check::float(op, &input)?;
        let along = resolve_axis(op, axis, input.rank())?;
        let len = input.shape().get(along).copied().unwrap_or(1);
        let mut order: Dims = input.layout().order();
        order.sort_by_key(|&other| other == along);
        let (rows, output) = (input.arranged(&order)?, input.sibling(input.shape(), &order)?);
        launch(op, (&rows, Out(&output)), |backend, (x, y)| {
            kernel!(backend.softmax(log, len, x, y))
        })?;

        let step = Step::new(Op::Softmax { log, axis: along }, [self]).keep_output();
        Ok(step.finish(output, move |back| {
            let (output, grad) = (back.output()?, back.grad());
            back.each(|_| match (is_grad_enabled(), log) {
                (true, true) => grad.sub(&output.exp()?.mul(&grad.sum(&[axis], true)?)?),
                (true, false) => grad.sub(&grad.mul(&output)?.sum(&[axis], true)?)?.mul(&output),
                (false, _) => {
                    let (y, dy) = (output.array(), grad.array().arranged(&order)?);
                    let dx = y.sibling(y.shape(), &order)?;
                    launch(op, (&y, &dy, Out(&dx)), |backend, (y, dy, dx)| {
                        kernel!(backend.softmax_grad(log, len, y, dy, dx))
                    })?;
                    Ok(dx.into())
                }
            })
        }))
    }
}
