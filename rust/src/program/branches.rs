//! Decides a `where` on a single value before the program runs, so that a plan can leave out the
//! branch that is not taken. An ONNX If on an input, such as a sample rate, is recorded as one.

use super::{Kernel, Program, Step};
use crate::backend::Pointwise;
use crate::base::{Dims, Result};
use crate::ops::Op;
use crate::storage::Array;

/// The most conditions that are decided. Each doubles the plans that a model may need.
const MOST_CONDITIONS: usize = 3;

/// The values that serve as conditions, each with whether it holds.
pub type Outcomes = Vec<(usize, bool)>;

/// The part of a program that computes its conditions from inputs of one element.
pub struct Conditions(Program);

impl Conditions {
    pub fn of(program: &Program) -> Self {
        let (mut steps, mut wanted) = (Vec::<Step>::new(), vec![]);
        let mut varies = vec![];
        for step in &program.steps {
            let is_kept = |&input: &usize| !matches!(steps[input].kernel, Kernel::Unused);
            let condition = step.condition().filter(|value| is_kept(value) && varies[*value]);
            wanted.extend(condition.filter(|value| !wanted.contains(value)));
            let reads_inputs = step.inputs.iter().flatten().any(|&input| varies[input]);
            varies.push(reads_inputs || matches!(step.kernel, Kernel::Input));
            let is_single = step.shape.iter().all(|&size| size == 1)
                && step.inputs.iter().flatten().all(is_kept);
            let kernel = match &step.kernel {
                Kernel::Input if is_single => Kernel::Input,
                Kernel::Known(value) if is_single => Kernel::Known(value.clone()),
                Kernel::Number(size) => Kernel::Number(size.clone()),
                Kernel::Plain(op) if is_single => Kernel::Plain(op.clone()),
                _ => Kernel::Unused,
            };
            let (inputs, shape) = (step.inputs.clone(), step.shape.clone());
            steps.push(Step { kernel, inputs, shape, last_reads: vec![], ..*step });
        }
        wanted.truncate(MOST_CONDITIONS);
        steps.truncate(wanted.iter().max().map_or(0, |last| last + 1));
        let mut conditions = Program { steps, wanted, device: program.device };
        conditions.drop_unused();
        Self(conditions)
    }

    /// A condition that has more than one element for these inputs stays open.
    pub fn decide(&self, inputs: &[Array], shapes: &[Dims]) -> Result<Outcomes> {
        let values = self.0.run(inputs, shapes, &[])?;
        let single = |&value: &usize| {
            let array = values[value].tensor().filter(|array| array.layout.numel() == 1)?;
            Some(array.item().map(|item| (value, item.to_f64() != 0.0)))
        };
        self.0.wanted.iter().filter_map(single).collect()
    }
}

impl Step {
    fn condition(&self) -> Option<usize> {
        match &self.kernel {
            Kernel::Plain(Op::Pointwise(op)) if op.name == Pointwise::Where => self.inputs[0],
            _ => None,
        }
    }

    /// Which of its operands it picks, if it is a `where` that has been decided.
    pub(super) fn branch_taken(&self, outcomes: &[(usize, bool)]) -> Option<usize> {
        let condition = self.condition()?;
        let &(_, holds) = outcomes.iter().find(|(value, _)| *value == condition)?;
        Some(if holds { 1 } else { 2 })
    }
}
