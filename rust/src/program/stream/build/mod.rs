//! Turns a program into signals. Each op is written in the few primitives that streams have.

mod convolution;
mod framewise;
mod norms;
mod primitives;
mod recurrent;
mod resample;
mod reshape;
mod temporal;
mod time_axis;

pub use convolution::Packing;

use super::bounds::{ENDLESS, LONG, PHASES, Trials, next_step};
use super::plan::Plan;
use super::signal::{Home, Port, Routine, Signal, Work};
use super::timing::{Timing, whole};
use crate::base::{DType, Device, Dims, Error, ErrorKind, Layout, Result, ensure, error};
use crate::graph::{Graph, Guard};
use crate::ops::Op;
use crate::program::{Kernel, Program, Step};
use crate::tensor::{Arg, Operator, Size};

/// A value of the graph.
type Operand = Arg<Port>;

struct Builder<'a> {
    /// Of every value, for the example's lengths.
    shapes: Vec<Dims>,
    values: Vec<Operand>,
    signals: Vec<Signal>,
    trials: Trials,
    steps: Vec<i64>,
    guards: Vec<Guard>,
    may_fail: bool,
    /// The weights that other plans have packed, and those that this one uses.
    packed: &'a [Packing],
    packings: Vec<Packing>,
    device: Device,
    /// The op that is being lowered.
    name: String,
}

/// For inputs of these shapes, apart from their lengths along these axes.
pub fn plan(
    graph: &Graph,
    program: &Program,
    (axes, shapes): (&[Option<usize>], &[Dims]),
    packed: &[Packing],
) -> Result<Plan> {
    let mut builder = Builder {
        shapes: graph.shapes(shapes, program.device)?,
        values: vec![],
        signals: vec![],
        trials: (LONG..LONG + PHASES).chain([ENDLESS]).map(|ticks| (ticks, vec![])).collect(),
        steps: vec![],
        guards: vec![],
        may_fail: false,
        packed,
        packings: vec![],
        device: program.device,
        name: "an input".into(),
    };
    let inputs = builder.inputs(axes, &program.steps)?;
    for (index, step) in program.steps.iter().enumerate().skip(inputs.len()) {
        let value = builder.lower(index, step).map_err(|error| located(error, graph, index))?;
        builder.values.push(value);
    }
    builder.finish(graph, inputs)
}

/// Adds the user's own op and line to a refusal.
fn located(error: Error, graph: &Graph, node: usize) -> Error {
    let (message, origin) = (error.to_string(), graph.origins.get(node));
    let (Some(why), Some(Some((op, place))), ErrorKind::Unsupported) =
        (message.strip_prefix("stream: "), origin, error.kind())
    else {
        return error;
    };
    let within = op.iter().filter(|op| !why.starts_with(*op)).map(|op| format!("in {op}, "));
    error!(Unsupported, "stream: {}{why} (at {place})", within.collect::<String>())
}

fn refusal(op: &str, why: &str) -> Error {
    error!(Unsupported, "stream: {op} {why}")
}

fn needs_all(op: &str) -> Error {
    refusal(op, "needs the whole signal; stream the part of the model that comes before it")
}

fn needs_length() -> Error {
    needs_all("an op on the length, such as x / x.shape[-1],")
}

fn gcd(a: usize, b: usize) -> usize {
    if b == 0 { a } else { gcd(b, a % b) }
}

/// An input that must be a tensor.
fn port(operands: &[Operand], index: usize) -> Result<&Port> {
    optional(operands, index).ok_or_else(|| error!(Value, "an op lacks its input {index}"))
}

fn optional(operands: &[Operand], index: usize) -> Option<&Port> {
    operands.get(index)?.tensor()
}

fn ports(operands: &[Operand]) -> impl Iterator<Item = &Port> + Clone {
    operands.iter().filter_map(Arg::tensor)
}

fn number(value: impl Into<Size>) -> Operand {
    Arg::Number(value.into())
}

fn operand(port: &Port) -> Operand {
    Arg::Tensor(port.clone())
}

impl Builder<'_> {
    fn inputs(&mut self, axes: &[Option<usize>], steps: &[Step]) -> Result<Vec<Port>> {
        let lengths = axes.iter().zip(&self.shapes).filter_map(|(axis, x)| Some(x[(*axis)?]));
        let ticks = lengths.fold(0, gcd).max(1);
        for (index, &axis) in axes.iter().enumerate() {
            let mut shape = self.shapes[index].clone();
            let length = axis.map(|axis| std::mem::replace(&mut shape[axis], 1));
            let timing =
                length.map_or(Timing::Held, |length| Timing::Input((length / ticks) as i64));
            let frame = (Layout::contiguous(&shape)?, steps[index].dtype, axis);
            let port = self.add(timing, Work::Aligned(vec![]), frame)?;
            self.values.push(Arg::Tensor(port));
        }
        Ok(ports(&self.values).cloned().collect())
    }

    fn lower(&mut self, index: usize, step: &Step) -> Result<Operand> {
        let value = |input: &Option<usize>| input.map_or(Arg::Absent, |x| self.values[x].clone());
        let operands: Vec<_> = step.inputs.iter().map(value).collect();
        let port = match &step.kernel {
            Kernel::Known(Arg::Tensor(array)) => Port::fixed(array)?,
            Kernel::Known(Arg::Number(size)) | Kernel::Number(size) => {
                let size = self.as_in_example(&self.over_time(size))?;
                return size.map(Arg::Number).ok_or_else(needs_length);
            }
            Kernel::Conv(conv) => {
                self.name = conv.name().into();
                self.convolution(conv, port(&operands, 0)?, optional(&operands, 1))?
            }
            Kernel::Plain(op) => {
                let mut op = op.clone();
                op.sizes().into_iter().for_each(|size| *size = self.over_time(size));
                self.name = op.name().into();
                self.plain(op, &operands, step, self.shapes[index].clone())?
            }
            _ => return Ok(Arg::Absent),
        };
        self.cast(&port, step.dtype).map(Arg::Tensor)
    }

    /// The sizes of the op are in terms of the signals' lengths, and `shape` is that of its result.
    fn plain(&mut self, op: Op, operands: &[Operand], step: &Step, shape: Dims) -> Result<Port> {
        if ports(operands).all(|port| port.axis.is_none()) {
            return self.timeless(op, operands, step.result);
        }
        match &op {
            Op::Reshape(op) => self.reshape(port(operands, 0)?, op, &shape),
            _ => match self.along_time(&op, operands, step.result)? {
                Some(port) => Ok(port),
                None => self.framewise(op, operands, step.result),
            },
        }
    }

    fn finish(mut self, graph: &Graph, inputs: Vec<Port>) -> Result<Plan> {
        for Guard { holds, reason } in &graph.guards {
            self.require(self.over_time(holds), reason)?;
        }
        self.name = "an output".into();
        let mut outputs = vec![];
        for &value in &graph.outputs {
            let port = self.values[value].tensor().filter(|port| port.axis.is_some()).cloned();
            let refused = || located(refusal("an output", "does not run along time"), graph, value);
            let port = self.contiguous(&port.ok_or_else(refused)?)?;
            let signal = &mut self.signals[port.running().expect("it has a time axis")];
            signal.waits = true;
            signal.outputs.push(outputs.len());
            outputs.push(port);
        }
        self.assign_slots();
        let tasks = self.signals.iter().flat_map(|signal| signal.work.tasks());
        let workspace = tasks.fold(0, |most, task| match &task.routine {
            Routine::Cpu(kernel) => kernel.workspace().max(most),
            Routine::Ops(_) => most,
        });
        let Self { signals, guards, may_fail, packings, trials, steps, .. } = self;
        let (receptive_field, delay) = (0, 0);
        let mut plan = Plan {
            signals,
            inputs,
            outputs,
            guards,
            workspace,
            may_fail,
            packings,
            steps,
            receptive_field,
            delay,
        };
        plan.measure(&trials)?;
        Ok(plan)
    }

    /// Gives a slot to each signal that no reader looks back on. The one freed last is the warmest.
    fn assign_slots(&mut self) {
        let mut last_readers: Vec<_> = (0..self.signals.len()).map(Some).collect();
        for (index, signal) in self.signals.iter().enumerate() {
            for (place, &source) in signal.sources.iter().enumerate() {
                let is_kept = place == 0 && signal.timing.looks_back();
                last_readers[source] = last_readers[source].and(Some(index)).filter(|_| !is_kept);
            }
        }
        let (mut free, mut count) = (vec![], 0..);
        for (index, last_reader) in last_readers.into_iter().enumerate() {
            if let Some(reader) = last_reader.filter(|_| !self.signals[index].is_held()) {
                self.signals[index].slot = free.pop().or_else(|| count.next());
                self.signals[reader].last_reads.push(index);
            }
            free.extend(
                self.signals[index].last_reads.iter().filter_map(|&x| self.signals[x].slot),
            );
        }
    }

    /// A size in terms of the signals' lengths alone. Its present value is the example's.
    fn over_time(&self, size: &Size) -> Size {
        size.substituted(&mut |value, axis| {
            let (port, now) = (self.values[value].tensor(), self.shapes[value][axis]);
            let signal = port.filter(|port| port.axis == Some(axis)).and_then(Port::running);
            signal.map_or(now.into(), |signal| Size::dim(signal, 0, now))
        })
    }

    /// The values that a size in terms of lengths takes, from long inputs to an endless one.
    fn tried(&self, size: &Size) -> Result<Vec<i64>> {
        self.trials.values().map(|lengths| whole(size, lengths)).collect()
    }

    fn lengths_after(&self, ticks: i64) -> Result<Vec<i64>> {
        let mut lengths = Vec::with_capacity(self.signals.len());
        for signal in &self.signals {
            lengths.push(signal.length(ticks, &lengths)?);
        }
        Ok(lengths)
    }

    /// From now on, also tries an input at which a size in terms of lengths has just grown. The run
    /// of long inputs may fall between two hops.
    fn try_step(&mut self, size: &Size) -> Result<()> {
        let step = next_step(LONG, |ticks| whole(size, &self.lengths_after(ticks)?))?;
        self.trials.insert(step, self.lengths_after(step)?);
        self.steps.push(step);
        Ok(())
    }

    /// Refuses a condition on lengths that no long input meets, and checks any other at the end.
    fn require(&mut self, holds: Size, reason: &str) -> Result<()> {
        // A product of lengths may overflow for the endless input.
        let is_met = |lengths: &Vec<i64>| whole(&holds, lengths).is_ok_and(|holds| holds != 0);
        ensure!(
            self.trials.values().any(is_met),
            Unsupported,
            "stream: the model must take a signal of any length, but {reason}"
        );
        if holds.has_formula() {
            self.guards.push(Guard { holds, reason: reason.into() });
        }
        Ok(())
    }

    /// The value of a size in terms of lengths, if that is the same for all long inputs. The stream
    /// then refuses a shorter input that gives another, as one may for `min(length, 100)`.
    fn steady(&mut self, size: &Size) -> Result<Option<Size>> {
        if !size.has_formula() {
            return Ok(Some(size.clone()));
        }
        let values =
            self.trials.values().map(|lengths| size.evaluate(&|signal, _| lengths[signal]));
        let values = values.collect::<Result<Vec<_>>>()?;
        let steady = values.iter().all(|&value| value == values[0]).then(|| Size::from(values[0]));
        let reason = "a size in the model has another value than for a long one";
        let guard = |value| Guard { holds: size.equals(value), reason: reason.into() };
        self.guards.extend(steady.as_ref().map(guard));
        Ok(steady)
    }

    /// The value of a whole size that must not depend on the length.
    fn whole_steady(&mut self, size: &Size) -> Result<Option<i64>> {
        Ok(self.steady(size)?.and_then(|size| size.constant()))
    }

    /// Like `steady`, for a size of the graph that has decided some of the example's values or
    /// shapes.
    fn as_in_example(&mut self, size: &Size) -> Result<Option<Size>> {
        Ok(self
            .steady(size)?
            .filter(|steady| !size.has_formula() || steady.value() == size.value()))
    }

    /// That of a running port.
    fn length(port: &Port) -> Size {
        Size::dim(port.running().expect("it has a time axis"), 0, 0)
    }

    /// Adds a signal whose frames have this dense layout, dtype and time axis.
    fn add(
        &mut self,
        timing: Timing,
        work: Work,
        (layout, dtype, axis): (Layout, DType, Option<usize>),
    ) -> Result<Port> {
        let inputs: Vec<_> = work.tasks().into_iter().flat_map(|task| &task.inputs).collect();
        if layout.numel() == 0 || inputs.iter().any(|port| port.layout.numel() == 0) {
            return Err(refusal(&self.name, "has frames without elements"));
        }
        let is_control = |port: &&Port| match port.home {
            Home::Signal(signal) => port.axis.is_none() && self.follows_controls(signal),
            Home::Fixed(_) => false,
        };
        let signal = Signal {
            sources: inputs.iter().filter_map(|port| port.running()).collect(),
            waits: !matches!(timing, Timing::Held) && inputs.iter().any(is_control),
            timing,
            work,
            states: vec![],
            size: layout.numel(),
            dtype,
            outputs: vec![],
            slot: None,
            last_reads: vec![],
        };
        let index = self.signals.len();
        for (&ticks, lengths) in &mut self.trials {
            lengths.push(signal.length(ticks, lengths)?);
        }
        // It must keep up with its sources, or their queues would grow for ever.
        let [long, endless] = [LONG, ENDLESS].map(|ticks| &self.trials[&ticks]);
        let keeps_up = |(place, &source): (usize, &usize)| {
            let read =
                if place == 0 { signal.timing.sources(endless[index])[0] } else { endless[index] };
            endless[source].saturating_sub(read).abs() <= LONG
        };
        let grows = self.trials.values().is_sorted_by_key(|lengths| lengths[index])
            && endless[index] > long[index];
        if !(signal.is_held() || (grows && signal.sources.iter().enumerate().all(keeps_up))) {
            return Err(needs_all(&self.name));
        }
        self.signals.push(signal);
        Ok(Port { home: Home::Signal(index), axis, layout, dtype })
    }

    /// Whether a held signal gets its frame with each chunk. The others are states.
    fn follows_controls(&self, signal: usize) -> bool {
        let is_input = |port: &Port| matches!(port.home, Home::Signal(own) if own == signal);
        !self.signals[signal].work.tasks().is_empty() || ports(&self.values).any(is_input)
    }
}
