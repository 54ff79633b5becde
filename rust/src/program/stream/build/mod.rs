//! Turns a program into signals. Each op is written in the few primitives that streams have.

mod convolution;
mod framewise;
mod grid;
mod lengths;
mod norms;
mod primitives;
mod recurrent;
mod resample;
mod reshape;
mod temporal;
mod time_axis;

pub use convolution::Packing;

use num_integer::gcd;

use self::lengths::Trials;
use super::pipeline::Pipeline;
use super::signal::{Home, Port, Routine, Signal, Work};
use super::timing::Timing;
use crate::base::{DType, Device, Dims, Error, ErrorKind, Layout, Result, error};
use crate::graph::{Graph, Guard};
use crate::ops::Op;
use crate::program::{Kernel, Program, Step};
use crate::tensor::{Arg, Operator, Size};

/// A value of the graph.
type Argument = Arg<Port>;

struct Builder<'a> {
    /// Of every value, for the example's lengths.
    shapes: Vec<Dims>,
    values: Vec<Argument>,
    signals: Vec<Signal>,
    trials: Trials,
    guards: Vec<Guard>,
    may_fail: bool,
    /// The weights that other pipelines have packed, and those that this one uses.
    packed: &'a [Packing],
    packings: Vec<Packing>,
    device: Device,
    /// The op that is being lowered.
    name: String,
}

/// For inputs of these shapes, apart from their lengths along these axes.
pub fn pipeline(
    graph: &Graph,
    program: &Program,
    (axes, shapes): (&[Option<usize>], &[Dims]),
    packed: &[Packing],
) -> Result<Pipeline> {
    let mut builder = Builder {
        shapes: graph.shapes(shapes, program.device)?,
        values: vec![],
        signals: vec![],
        trials: Trials::default(),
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

/// An input that must be a tensor.
fn port(operands: &[Argument], index: usize) -> Result<&Port> {
    optional(operands, index).ok_or_else(|| error!(Value, "an op lacks its input {index}"))
}

fn optional(operands: &[Argument], index: usize) -> Option<&Port> {
    operands.get(index)?.tensor()
}

fn ports(operands: &[Argument]) -> impl Iterator<Item = &Port> + Clone {
    operands.iter().filter_map(Arg::tensor)
}

fn number(value: impl Into<Size>) -> Argument {
    Arg::Number(value.into())
}

fn operand(port: &Port) -> Argument {
    Arg::Tensor(port.clone())
}

impl Builder<'_> {
    fn inputs(&mut self, axes: &[Option<usize>], steps: &[Step]) -> Result<Vec<Port>> {
        let lengths = axes.iter().zip(&self.shapes).filter_map(|(axis, x)| Some(x[(*axis)?]));
        let ticks = lengths.fold(0, gcd).max(1);
        self.trials.example = ticks as i64;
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

    fn lower(&mut self, index: usize, step: &Step) -> Result<Argument> {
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
    fn plain(&mut self, op: Op, operands: &[Argument], step: &Step, shape: Dims) -> Result<Port> {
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

    fn finish(mut self, graph: &Graph, inputs: Vec<Port>) -> Result<Pipeline> {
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
        let Self { signals, guards, may_fail, packings, trials, .. } = self;
        let (receptive_field, delay) = (0, 0);
        let mut pipeline = Pipeline {
            signals,
            inputs,
            outputs,
            guards,
            workspace,
            may_fail,
            packings,
            period: trials.period,
            receptive_field,
            delay,
        };
        pipeline.measure()?;
        Ok(pipeline)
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
        for index in (0..self.signals.len()).rev() {
            let lender = self.signals[index].cropped_source(&self.signals);
            if let Some((lender, reader)) = lender.zip(last_readers[index]) {
                self.signals[index].lender = Some(lender);
                last_readers[lender] = last_readers[lender].map(|own| own.max(reader));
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
            lender: None,
            last_reads: vec![],
        };
        let index = self.push(signal)?;
        Ok(Port { home: Home::Signal(index), axis, layout, dtype })
    }

    /// Whether a held signal gets its frame with each chunk. The others are states.
    fn follows_controls(&self, signal: usize) -> bool {
        let is_input = |port: &Port| matches!(port.home, Home::Signal(own) if own == signal);
        !self.signals[signal].work.tasks().is_empty() || ports(&self.values).any(is_input)
    }
}
