//! Recurrent layers and running sums, which carry states from chunk to chunk.

use super::{Argument, Builder, needs_all, optional, port, ports, refusal};
use crate::backend::RecurrentSizes;
use crate::base::{DType, Layout, Result};
use crate::cpu::stream::{self as kernels, Call, Steps};
use crate::ops::Sweep;
use crate::program::stream::signal::{Home, Port, Routine, Task, Work};
use crate::program::stream::timing::Timing;
use crate::storage::{Array, Out};
use crate::tensor::{Arg, Tensor, execute};

impl Builder<'_> {
    /// Adds a signal whose task updates some states, which are its later inputs. Each starts as a
    /// port that has no time.
    fn with_states(
        &mut self,
        (input, starts): (Port, &[&Port]),
        (layout, dtype): (Layout, DType),
        routine: Routine,
    ) -> Result<Port> {
        let (mut inputs, mut states) = (vec![input], vec![]);
        for start in starts {
            let own = Layout::contiguous(start.shape())?;
            states.push((self.signals.len(), self.copy(start, &own, dtype)?));
            inputs.push(self.add(Timing::Held, Work::Aligned(vec![]), (own, dtype, None))?);
        }
        let result =
            self.aligned(vec![Task { inputs, output: layout.clone(), routine }], layout, dtype)?;
        let signal = self.signals.last_mut().expect("it was just added");
        signal.waits |= starts.iter().any(|start| matches!(start.home, Home::Signal(_)));
        signal.states = states;
        Ok(result)
    }

    pub fn running_sum(&mut self, port: &Port) -> Result<Port> {
        let dtype = Self::total(port.dtype);
        let input = self.arranged(port, &Layout::row_major(port.rank()), dtype)?;
        let zeros = self.broadcast(&self.scalar(0.into(), dtype)?, port.shape())?;
        let routine = match self.has_kernels() {
            true => Routine::Cpu(kernels::running_sum(dtype, port.layout.numel())),
            false => Routine::Ops(Box::new(|x, output, _| {
                let sums =
                    Tensor::from(x[0].clone()).cumsum(0)?.add(&Tensor::from(x[1].clone()))?;
                Out(output).copy_from(&sums.array())?;
                Out(&frame(&x[1], 0)).copy_from(&frame(output, output.shape()[0] - 1))
            })),
        };
        self.with_states((input, &[&zeros]), (Layout::contiguous(port.shape())?, dtype), routine)
    }

    pub fn recur(&mut self, op: &Sweep, operands: &[Argument], result: usize) -> Result<Port> {
        if port(operands, 0)?.axis != Some(0)
            || ports(operands).skip(1).any(|port| port.axis.is_some())
        {
            let why = "must run along the stream's time, from fixed states and weights; see dim=";
            return Err(refusal(&self.name, why));
        }
        if op.reverse {
            return Err(needs_all(&format!("a bidirectional {}", self.name)));
        }
        let (given, layout, routine) = self.sweep(op, operands, result, Steps::Frames)?;
        let (starts, dtype): (Vec<_>, _) = (ports(&operands[1..3]).collect(), given.dtype);
        self.with_states((given, &starts), (layout, dtype), routine)
    }

    /// Whether a sequence has the steps of an input `(L, N, C)` whose batch was taken for time.
    pub fn is_misled(&self, sequence: &Port) -> bool {
        let input = optional(&self.values, 0).filter(|input| input.axis == Some(1));
        input.is_some_and(|input| input.shape()[0] > 1 && input.shape()[0] == sequence.shape()[0])
    }

    /// For a layer that runs along another axis, such as frequency, and has time as its batch.
    pub fn recur_within_frames(
        &mut self,
        op: &Sweep,
        operands: &[Argument],
        result: usize,
    ) -> Result<Port> {
        let steps = Steps::Within { count: port(operands, 0)?.shape()[0], reverse: op.reverse };
        let (given, layout, routine) = self.sweep(op, operands, result, steps)?;
        let (dtype, mut inputs) = (given.dtype, vec![given]);
        for state in ports(&operands[1..3]) {
            inputs.push(self.arranged(state, &[0, 1], dtype)?);
        }
        self.aligned(vec![Task { inputs, output: layout.clone(), routine }], layout, dtype)
    }

    /// The contiguous sequence, the layout of the result, and what computes that.
    fn sweep(
        &mut self,
        op: &Sweep,
        operands: &[Argument],
        result: usize,
        steps: Steps,
    ) -> Result<(Port, Layout, Routine)> {
        if result > 0 {
            return Err(needs_all(&format!("the last state of {}", self.name)));
        }
        let unfixed = || refusal(&self.name, "has a weight that depends on the input");
        let weights = Self::constants(&operands[Sweep::FIRST_WEIGHT..]).ok_or_else(unfixed)?;
        let (given, hidden) = (port(operands, 0)?, port(operands, 1)?.shape()[1]);
        let dtype = if self.has_kernels() { given.dtype.widened() } else { given.dtype };
        let given = self.arranged(given, &[0, 1, 2], dtype)?;
        let &[count, batch, gates] = given.shape() else {
            unreachable!("a sequence has three axes")
        };
        let routine = if self.has_kernels() {
            let feedback = self.pack(weights.get(0)?, weights.optional(1), (1, false))?;
            let projection =
                weights.optional(2).map(|x| self.pack(x, None, (1, false))).transpose()?;
            let units = gates / op.cell.gates();
            let sizes = RecurrentSizes {
                cell: op.cell,
                units,
                projection: projection.as_ref().and(Some(hidden)),
            };
            Routine::Cpu(kernels::recurrence((sizes, steps, batch), feedback, projection))
        } else {
            let (op, weights, has_cell) =
                (op.clone(), weights.args, optional(operands, 2).is_some());
            Routine::Ops(Box::new(move |x, output, _: &Call| {
                launch((&op, &weights, has_cell), steps, x, output)
            }))
        };
        Ok((given, Layout::contiguous(&[count, batch, hidden])?, routine))
    }
}

fn frame(frames: &Array, index: usize) -> Array {
    frames.with_layout(frames.layout.slice(0, index, 1, 1).without(&[0]))
}

/// The form of a sweep for a GPU.
fn launch(
    (op, weights, has_cell): (&Sweep, &[Arg<Array>], bool),
    steps: Steps,
    x: &[Array],
    output: &Array,
) -> Result<()> {
    let is_within = matches!(steps, Steps::Within { .. });
    // Frames are steps, or else they join the batch.
    let sequence = |all: &Array| {
        all.with_layout(all.layout.permute(if is_within { &[1, 0, 2, 3] } else { &[0, 1, 2, 3] }))
    };
    let state = |all: &Array| match *all.shape() {
        [frames, batch, size] if is_within => all.reshaped(&[frames * batch, size]),
        _ => Ok(frame(all, 0)),
    };
    let (given, output) = (sequence(&x[0]), sequence(output));
    let &[count, outer, inner, gates] = given.shape() else { unreachable!("frames add an axis") };
    let cell = if has_cell { Arg::Tensor(state(&x[2])?) } else { Arg::Absent };
    let first = [
        Arg::Tensor(given.reshaped(&[count, outer * inner, gates])?),
        Arg::Tensor(state(&x[1])?),
        cell,
    ];
    let results =
        execute(&mut op.clone(), &mut first.into_iter().chain(weights.iter().cloned()).collect())?;
    for (all, last) in x[1..].iter().zip(&results[1..]).filter(|_| !is_within) {
        Out(&frame(all, 0)).copy_from(last)?;
    }
    Out(&output).copy_from(&results[0].reshaped(output.shape())?)
}
