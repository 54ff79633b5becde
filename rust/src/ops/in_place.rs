//! Writes into existing tensors.
//!
//! As a rule a kernel simply writes. If a gradient is recorded the op runs out of place, and then:
//! - a tensor whose memory nobody else sees is pointed at the result, which costs no copy;
//! - any other has the result copied in, and its base gets a history that includes the write.
//!
//! Either way, what earlier ops saved for their gradients stays as it was.

use super::Operand;
use super::elementwise::map;
use super::prelude::*;
use super::queued;
use super::strided::view_history;
use crate::backend::Pointwise;
use crate::storage::{Input, Recipe};
use crate::tensor::{Edge, observer};

/// The second input, a tensor or a number, in the shape and dtype of the first.
#[derive(Clone)]
struct Assign;

impl Operator for Assign {
    fn name(&self) -> &str {
        "copy"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let target = inputs.get(0)?;
        match &inputs.args[1] {
            Arg::Number(value) => check::fits("fill_", value.value(), target.dtype)?,
            _ => _ = inputs.get(1)?.broadcast_layout("copy_", target.shape())?,
        }
        new_output(target.dense(target.dtype)?)
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let output = &outputs[0];
        match &inputs.args[1] {
            Arg::Number(value) => Out(output).fill(value.value()),
            _ => Out(output).copy_from(&inputs.get(1)?.broadcast_to("copy_", output.shape())?),
        }
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(
            |input| if input == 0 { back.grad().zeros_like() } else { Ok(back.grad().clone()) },
        )
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let target = inputs.get(0)?;
        let (sizes, dtype, device) = (target.sizes(), target.dtype(), target.device());
        one(match &inputs.args[1] {
            Arg::Number(value) => Tensor::filled(sizes, Some(value.clone()), dtype, device),
            _ => inputs.get(1)?.to(dtype, device)?.expand_to(sizes),
        })
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeInputs
    }
}

/// Adds a term to what an array holds.
struct Increment(Array);

impl Recipe for Increment {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.0]
    }

    fn compute(&self, total: Out) -> Result<()> {
        let terms = [total.0, &self.0].map(|values| Input::Array(values.clone()));
        map(Pointwise::Add, DType::F32, &terms, total)
    }
}

impl Tensor {
    /// Adds a term of its own shape and dtype. If that is still queued, the addition waits too, since
    /// running the queue for each parameter's gradient would leave nothing to fuse.
    pub(crate) fn accumulate(&self, term: Self) -> Result<()> {
        let total = self.array();
        let is_plain = queued::is_on(&total) && !is_grad_enabled() && !observer::is_observed();
        let fits = |term: &Array| term.is_queued() && term.shape() == total.shape();
        match if is_plain && term.inspect(fits) { term.into_unique() } else { Err(term) } {
            Ok(own) => total.writable("add")?.0.update_later(Increment(own.array())),
            Err(term) => self.add_in_place(&term),
        }
    }

    /// Overwrites its values with a number, or with a tensor that broadcasts to its shape.
    pub fn copy_from<'a>(&self, source: impl Into<Operand<'a>>) -> Result<()> {
        self.assign(source.into().into())
    }

    /// [`copy_from`](Self::copy_from), for a number that may have a formula.
    #[doc(hidden)]
    pub fn assign(&self, source: Arg<&Self>) -> Result<()> {
        self.write(Assign, &[self.into(), source], |_| false)
    }

    /// Gives it the result of an op whose first input it is, and whose `run` takes that as its
    /// output too. `is_faster_apart` says whether the op would rather have new memory.
    pub(super) fn write(
        &self,
        mut op: impl Operator,
        args: &[Arg<&Self>],
        is_faster_apart: impl FnOnce(&Inputs<Array>) -> bool,
    ) -> Result<()> {
        let mut inputs: Inputs<Array> = args.iter().map(|arg| arg.map(|x| x.array())).collect();
        let target = inputs.get(0)?.clone();
        let outputs = op.infer(&inputs.specs())?;
        let Output::New(result) = &outputs[0] else {
            bail!(Value, "{}: has no form in place", op.name())
        };
        check_target(op.name(), result, &target)?;
        target.writable(op.name())?;

        let mut tensors = args.iter().filter_map(Arg::tensor);
        let has_history =
            is_grad_enabled() && target.dtype.is_float() && tensors.any(|x| x.requires_grad());
        if has_history || observer::is_observed() || (is_faster_apart(&inputs) && self.is_alone()) {
            let name = op.name().to_owned();
            return self.commit_write(
                &name,
                &apply(op, args)?.to_dtype(target.dtype)?,
                has_history,
            );
        }
        for arg in &mut inputs.args[1..] {
            if let Arg::Tensor(array) = arg
                && array.overlaps(&target)
                && !array.coincides(&target)
            {
                *array = array.copied(&array.layout.order())?;
            }
        }
        op.run(&inputs, &[target])
    }

    /// Takes on the values of `result`, and perhaps its history.
    fn commit_write(&self, op: &str, result: &Self, with_history: bool) -> Result<()> {
        let whole = with_history.then(|| self.rewritable_base(op)).transpose()?;
        let (target, values) = (self.array(), result.array());
        check_target(op, &values, &target)?;
        if let Some(observer) = observer::current() {
            observer.before_write(self, result)?;
        } else if self.is_alone() {
            self.adopt(result, false)?;
            if with_history {
                self.set_edge(result.edge());
            }
            return Ok(());
        }
        let Some(whole) = whole else { return target.writable(op)?.copy_from(&values) };
        whole.writable(op)?;
        target.storage().unshare_saved()?;
        target.writable(op)?.copy_from(&values)?;
        let owner = self.history_owner().unwrap_or_else(|| self.clone());
        let (outer, window) = Layout::rebased(&whole.layout, &target.layout);
        let edge = match owner.is(self) {
            true => result.edge(),
            false => Edge::derive(Splice { outer, window }, &[&owner, result], &whole),
        };
        owner.rewrite_history(edge, view_history);
        Ok(())
    }

    /// The memory of the tensor whose history a write to this one changes, if that may change.
    fn rewritable_base(&self, op: &str) -> Result<Array> {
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
        Ok(owner.array())
    }
}

fn check_target(op: &str, result: &Spec, target: &Spec) -> Result<()> {
    ensure!(
        result.dtype.category() <= target.dtype.category(),
        Type,
        "{op}_: the result is {}, and cannot be stored in a tensor of {}",
        result.dtype,
        target.dtype
    );
    ensure!(
        result.shape() == target.shape(),
        Value,
        "{op}_: the result has shape {}, and cannot be stored in a tensor of shape {}",
        Tuple(result.shape()),
        Tuple(target.shape())
    );
    let (here, there) = (target.device, result.device);
    ensure!(here == there, Device, "{op}_: got tensors on {here} and {there}");
    Ok(())
}

/// The history of a base, after its second input was written over a window of its memory.
#[derive(Clone)]
struct Splice {
    outer: Layout,
    window: Layout,
}

impl Operator for Splice {
    fn name(&self) -> &str {
        "copy"
    }

    fn infer(&mut self, _: &Inputs<&Spec>) -> Result<Outputs> {
        Ok(smallvec![Output::Alias(0)])
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let (Self { outer, window }, grad) = (self, back.grad());
        let memory = Tensor::zeros(&[outer.end().max(window.end())], grad.dtype(), grad.device())?;
        memory.strided(outer.clone())?.copy_from(grad)?;
        let written = memory.strided(window.clone())?;
        let of_part = written.duplicate()?;
        written.copy_from(0)?;
        back.each(
            |input| if input == 0 { memory.strided(outer.clone()) } else { Ok(of_part.clone()) },
        )
    }
}
