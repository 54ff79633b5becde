//! Recurrent layers, which carry their states from chunk to chunk.

use super::build::{Builder, needs_all, refusal};
use super::frames::Port;
use super::stage::Work;
use super::timing::Timing;
use crate::base::Result;
use crate::ops::Sweep;
use crate::program::Value;
use crate::storage::Array;
use crate::tensor::{Arg, Inputs, Operator, execute};

pub struct Recurrent {
    op: Sweep,
    /// The op's inputs after the sequence: the first states, and the weights.
    fixed: Vec<Value>,
    /// The states after the last frame so far.
    states: Vec<Array>,
}

impl Recurrent {
    /// The results for the next frames, which may be the first of a signal.
    pub fn advance(&mut self, frames: Array, is_start: bool) -> Result<Array> {
        let mut inputs: Inputs<Array> =
            [Arg::Tensor(frames)].into_iter().chain(self.fixed.iter().cloned()).collect();
        if !is_start {
            for (input, state) in inputs.args[1..].iter_mut().zip(&self.states) {
                *input = Arg::Tensor(state.clone());
            }
        }
        let mut results = execute(&mut self.op, &mut inputs)?;
        self.states.clear();
        self.states.extend(results.drain(1..));
        Ok(results.remove(0))
    }
}

impl Builder<'_> {
    pub fn recur(&mut self, index: usize, op: &Sweep) -> Result<Port> {
        let (name, step) = (op.name(), self.step(index));
        let (sequence, others) = (self.port(step.inputs[0]), &step.inputs[1..]);
        let is_fixed = others.iter().all(|&input| self.port(input).is_none());
        let Some(port) = sequence.filter(|port| port.axis == 0 && is_fixed) else {
            let why = "must run along the stream's time, from fixed states and weights; see dim=";
            return Err(refusal(name, why));
        };
        if op.reverse {
            return Err(needs_all(&format!("a bidirectional {name}")));
        }
        if step.result > 0 {
            return Err(needs_all(&format!("the last state of {name}")));
        }
        let fixed = others.iter().map(|&input| self.value(input)).collect();
        let work = Work::Recur(Box::new(Recurrent { op: op.clone(), fixed, states: vec![] }));
        let form = (&self.shape(index)[..], 0, step.dtype);
        self.add(name, (Timing::Aligned, vec![port], work), form)
    }
}
