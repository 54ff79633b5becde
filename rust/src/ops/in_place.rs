//! Writes into existing tensors.
//!
//! Without gradients a kernel simply writes. With them the op runs out of place, and then:
//! - a tensor whose memory nobody else sees is pointed at the result, which costs no copy and
//!   leaves intact whatever earlier ops kept;
//! - any other has the result copied in, and its base gets a history that includes the write.

use super::slice::view_history;
use super::{Operand, check};
use crate::base::{Layout, Result, ensure, error};
use crate::storage::{Array, Out};
use crate::tensor::{Edge, Op, Step, Tensor, is_grad_enabled, trace};

impl Tensor {
    /// Overwrites its values with a number, or with a tensor that broadcasts to its shape.
    pub fn copy_from<'a>(&self, source: impl Into<Operand<'a>>) -> Result<()> {
        let source = source.into();
        let write = |target: Out| match source {
            Operand::Tensor(source) => {
                let source = source.array().broadcast_to("copy_", target.0.shape())?;
                target.copy_from(&source)
            }
            Operand::Scalar(value) => {
                check::fits("fill_", value, target.0.dtype())?;
                target.fill(value)
            }
        };
        let step = || Step::new(Op::Assign(source.scalar()), [Some(self), source.tensor()]);
        let target = self.array();
        let out = target.writable("copy_")?;
        trace::before_write(self)?;
        if !self.records_write(&[source]) {
            return write(out).map(|()| step().finish_in_place());
        }
        let result = target.empty_like(target.dtype())?;
        write(Out(&result))?;
        let result = step().finish(result, |back| {
            back.each(
                |input| if input == 0 { back.grad().zeros_like() } else { Ok(back.grad().clone()) },
            )
        });
        self.take_on("copy_", &result)
    }

    /// Whether writing a function of these operands into it must be recorded.
    pub(super) fn records_write(&self, operands: &[Operand]) -> bool {
        let mut tensors = operands.iter().filter_map(|operand| operand.tensor()).chain([self]);
        is_grad_enabled() && self.dtype().is_float() && tensors.any(Self::requires_grad)
    }

    /// Its present value, in memory that a recorded write to it will leave alone.
    pub(super) fn before_write(&self) -> Result<Self> {
        if self.is_alone() { Ok(self.clone()) } else { self.duplicate() }
    }

    /// Takes on the values and history of `result`, a new tensor of its shape, dtype and device.
    pub(super) fn take_on(&self, op: &str, result: &Self) -> Result<()> {
        let owner = self.history_owner().ok_or_else(|| {
            error!(
                Autograd,
                "{op}: this view was made under no_grad, so a write to it cannot be recorded; \
                 make the view and the write in the same mode"
            )
        })?;
        ensure!(
            !(owner.requires_grad() && owner.is_leaf()),
            Autograd,
            "{op}: a leaf that requires a gradient, or a view of one, cannot be changed in place \
             while gradients are recorded; use no_grad, or change a clone()"
        );
        let (is_view, whole) = (!owner.is(self), owner.array());
        drop(owner);
        Step::new(Op::Assign(None), [self, result]).finish_in_place();

        if self.is_alone() {
            self.move_to(result.array(), false);
            self.set_edge(result.edge());
            return Ok(());
        }
        whole.writable(op)?;
        let target = self.array();
        Out(&target).copy_from(&result.array())?;
        let owner = self.history_owner().unwrap_or_else(|| self.clone());
        let edge =
            if is_view { splice(&owner, &whole, target.layout(), result) } else { result.edge() };
        owner.rewrite_history(edge, view_history);
        Ok(())
    }
}

/// The history of `base`, whose memory is `whole`, after `part` was written over a window of it.
fn splice(base: &Tensor, whole: &Array, window: &Layout, part: &Tensor) -> Option<Edge> {
    let (outer, window) = Layout::rebased(whole.layout(), window);
    Step::new(Op::Assign(None), [base, part]).into_edge(whole, move |back| {
        let grad = back.grad();
        let memory = Tensor::zeros(&[outer.end().max(window.end())], grad.dtype(), grad.device())?;
        memory.strided(outer.clone()).copy_from(grad)?;
        let written = memory.strided(window.clone());
        let of_part = written.duplicate()?;
        written.copy_from(0)?;
        back.each(|input| {
            Ok(if input == 0 { memory.strided(outer.clone()) } else { of_part.clone() })
        })
    })
}
