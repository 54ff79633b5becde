//! Turns a program into signals, and finds how far they reach back and lag behind.

use super::frames::{Frames, Port};
use super::stage::{Signal, Work};
use super::timing::{Timing, whole};
use crate::base::{DType, Dims, Error, Result, ensure, error};
use crate::graph::{Graph, Guard};
use crate::program::{Frozen, Kernel, Program, Step, Value};
use crate::tensor::{Arg, Size, Tensor};

/// What depends on the input's length is judged by trying it: on a run of long inputs, which shows
/// every phase of the strides, and on one that is longer by far.
const LONG: i64 = 1 << 24;
const PHASES: i64 = 4096;
const ENDLESS: i64 = 1 << 36;

pub struct Plan {
    /// The first is the input, and each depends only on earlier ones.
    pub signals: Vec<Signal>,
    pub outputs: Vec<Port>,
    /// Conditions on the final lengths.
    pub guards: Vec<Guard>,
    pub receptive_field: usize,
    pub delay: usize,
}

impl Plan {
    /// For an input whose shape is `shape`, apart from its length along `axis`.
    pub fn new(model: &Frozen, program: &Program, shape: &[usize], axis: usize) -> Result<Self> {
        let dtype = program.steps[0].dtype;
        let zeros = [Tensor::zeros(shape, dtype, program.device)?.array()];
        let shapes = &model.known(&zeros)?.shapes;
        let values = program.run(&zeros, shapes, true)?;
        let trials = (LONG..LONG + PHASES).chain([ENDLESS]).map(|length| vec![length]).collect();
        let mut builder = Builder {
            program,
            shapes,
            values,
            ports: vec![],
            signals: vec![],
            trials,
            guards: vec![],
        };
        let input = Port::whole(0, axis, shape)?;
        let frames = Frames::new(input.layout.numel(), dtype, program.device)?;
        let (timing, work, port) = (Timing::Input, Work::Input, input.clone());
        builder.signals.push(Signal { timing, sources: vec![], work, frames, port });
        builder.ports.push(Some(input));
        for (index, step) in program.steps.iter().enumerate().skip(1) {
            let port = builder.lower(index, step)?;
            builder.ports.push(port);
        }
        builder.finish(model.graph())
    }

    /// Finds each signal's length for an input of `total` samples.
    pub fn measure(&self, total: i64, lengths: &mut [i64]) -> Result<()> {
        lengths[0] = total;
        for (index, signal) in self.signals.iter().enumerate().skip(1) {
            lengths[index] = signal.timing.length(signal.shortest(lengths), lengths)?;
        }
        Ok(())
    }

    /// Follows one frame back to the input.
    fn reach(&self, output: &Port, frame: i64) -> i64 {
        let mut spans = vec![[i64::MAX, i64::MIN]; self.signals.len()];
        spans[output.signal] = [frame; 2];
        for (index, signal) in self.signals.iter().enumerate().rev() {
            let [first, last] = spans[index];
            if first <= last && matches!(signal.work, Work::Recur(_)) {
                return isize::MAX as i64;
            }
            for port in signal.sources.iter().filter(|_| first <= last) {
                let span = &mut spans[port.signal];
                span[0] = span[0].min(signal.timing.sources(first)[0]);
                span[1] = span[1].max(signal.timing.sources(last)[1]);
            }
        }
        spans[0][1].saturating_sub(spans[0][0]).saturating_add(1).max(0)
    }

    /// How many samples of an input with these lengths are past the time of the next output frame.
    fn lag(&self, output: &Port, lengths: &[i64]) -> i64 {
        // Input samples per frame, as a fraction. A filled signal has no say.
        let (mut ready, mut hops) = (vec![lengths[0]], vec![Some([1.0, 1.0])]);
        for (signal, &length) in self.signals.iter().zip(lengths).skip(1) {
            ready.push(signal.timing.ready(signal.shortest(&ready), length));
            let hop = signal.sources.iter().find_map(|port| hops[port.signal]);
            hops.push(hop.map(|[samples, frames]: [f64; 2]| match signal.timing {
                Timing::Window { stride, .. } | Timing::Slice { step: stride, .. } => {
                    [samples * stride as f64, frames]
                }
                Timing::Spread { stride, .. } => [samples, frames * stride as f64],
                _ => [samples, frames],
            }));
        }
        let time = |[samples, frames]: [f64; 2]| ready[output.signal] as f64 * samples / frames;
        hops[output.signal].map_or(0, |hop| lengths[0] - time(hop) as i64)
    }
}

pub struct Builder<'a> {
    pub program: &'a Program,
    /// Every value, for an input of zeros. Those that are no signal hold for any input.
    values: Vec<Value>,
    shapes: &'a [Dims],
    ports: Vec<Option<Port>>,
    pub signals: Vec<Signal>,
    /// For some lengths of the input, the length of every signal.
    pub trials: Vec<Vec<i64>>,
    guards: Vec<Guard>,
}

pub fn refusal(op: &str, why: &str) -> Error {
    error!(Unsupported, "stream: {op} {why}")
}

pub fn needs_all(op: &str) -> Error {
    refusal(op, "needs the whole signal; stream the part of the model that comes before it")
}

pub fn needs_length() -> Error {
    needs_all("an op on the length, such as x / x.shape[-1],")
}

impl Builder<'_> {
    fn lower(&mut self, index: usize, step: &Step) -> Result<Option<Port>> {
        let from_signal = step.inputs.iter().any(|&input| self.port(input).is_some());
        match &step.kernel {
            Kernel::Conv(conv) if from_signal => self.convolution(index, conv).map(Some),
            Kernel::Plain(op) => {
                let mut op = op.clone();
                op.sizes().into_iter().for_each(|size| *size = self.over_time(size));
                if !from_signal {
                    return self.fill(index, op);
                }
                match self.along_time(index, &op)? {
                    Some(port) => Ok(Some(port)),
                    None => self.framewise(index, op).map(Some),
                }
            }
            Kernel::Number(size) => {
                self.as_in_example(&self.over_time(size))?.map(|_| None).ok_or_else(needs_length)
            }
            _ => Ok(None),
        }
    }

    fn finish(mut self, graph: &Graph) -> Result<Plan> {
        for Guard { holds, reason } in &graph.guards {
            let holds = self.over_time(holds);
            ensure!(
                self.tried(&holds)?.iter().any(|&holds| holds != 0),
                Unsupported,
                "stream: the model must take a signal of any length, but {reason}"
            );
            if holds.has_formula() {
                self.guards.push(Guard { holds, reason: reason.clone() });
            }
        }
        let outputs = graph.outputs.iter().map(|&output| self.port(Some(output)));
        let outputs = outputs.collect::<Option<Vec<_>>>();
        let outputs = outputs.ok_or_else(|| refusal("an output", "does not run along time"))?;
        let (signals, guards) = (self.signals, self.guards);
        let mut plan = Plan { signals, outputs, guards, receptive_field: 0, delay: 0 };
        for output in &plan.outputs {
            let first = self.trials[0][output.signal];
            let reach = (first..first + PHASES).map(|frame| plan.reach(output, frame)).max();
            let phases = self.trials[..PHASES as usize].iter();
            let lag = phases.map(|lengths| plan.lag(output, lengths)).max();
            plan.receptive_field = plan.receptive_field.max(reach.unwrap_or(0) as usize);
            plan.delay = plan.delay.max(lag.unwrap_or(0).max(0) as usize);
        }
        Ok(plan)
    }

    pub fn step(&self, index: usize) -> &Step {
        &self.program.steps[index]
    }

    /// `None` if the value is no signal.
    pub fn port(&self, value: Option<usize>) -> Option<Port> {
        self.ports[value?].clone()
    }

    pub fn value(&self, value: Option<usize>) -> Value {
        value.map_or(Arg::Absent, |value| self.values[value].clone())
    }

    /// The shape of a value, with any length along time.
    pub fn shape(&self, value: usize) -> Vec<usize> {
        self.shapes[value].to_vec()
    }

    /// A size in terms of the signals' lengths alone. Its present value is the example's.
    pub fn over_time(&self, size: &Size) -> Size {
        size.substituted(&mut |value, axis| match &self.ports[value] {
            Some(port) if port.axis == axis => Size::dim(port.signal, 0, self.shapes[value][axis]),
            _ => self.shapes[value][axis].into(),
        })
    }

    /// The values that a size in terms of lengths takes, from long inputs to an endless one.
    pub fn tried(&self, size: &Size) -> Result<Vec<i64>> {
        self.trials.iter().map(|lengths| whole(size, lengths)).collect()
    }

    /// The value of a size in terms of lengths, if that is the same for all long inputs. The stream
    /// then refuses a shorter input that gives another, as one may for `min(length, 100)`.
    pub fn steady(&mut self, size: &Size) -> Result<Option<Size>> {
        if !size.has_formula() {
            return Ok(Some(size.clone()));
        }
        let values = self.trials.iter().map(|lengths| size.evaluate(&|signal, _| lengths[signal]));
        let values = values.collect::<Result<Vec<_>>>()?;
        let steady = values.iter().all(|&value| value == values[0]).then(|| Size::from(values[0]));
        let reason = "a size in the model has another value than for a long one";
        let guard = |value| Guard { holds: size.equals(value), reason: reason.into() };
        self.guards.extend(steady.as_ref().map(guard));
        Ok(steady)
    }

    /// Like `steady`, for a size of the graph that has decided some of the example's values or shapes.
    pub fn as_in_example(&mut self, size: &Size) -> Result<Option<Size>> {
        Ok(self
            .steady(size)?
            .filter(|steady| !size.has_formula() || steady.value() == size.value()))
    }

    /// Adds a signal, whose frames have `shape` apart from the time axis.
    pub fn add(
        &mut self,
        op: &str,
        (timing, sources, work): (Timing, Vec<Port>, Work),
        (shape, axis, dtype): (&[usize], usize, DType),
    ) -> Result<Port> {
        let (index, device) = (self.signals.len(), self.program.device);
        let port = Port::whole(index, axis, shape)?;
        if port.layout.numel() == 0 {
            return Err(refusal(op, "gives frames without elements"));
        }
        let frames = Frames::new(port.layout.numel(), dtype, device)?;
        let signal = Signal { timing, sources, work, frames, port: port.clone() };
        for lengths in &mut self.trials {
            lengths.push(signal.timing.length(signal.shortest(lengths), lengths)?);
        }
        // It must keep up with its sources, or their queues would grow for ever.
        let [long, endless] = [0, PHASES as usize].map(|trial| &self.trials[trial]);
        let unread =
            signal.shortest(endless).saturating_sub(signal.timing.sources(endless[index])[0]);
        let grows = self.trials.is_sorted_by_key(|lengths| lengths[index]);
        let is_filled = signal.sources.is_empty();
        if !grows || endless[index] == long[index] || (!is_filled && unread.abs() > LONG) {
            return Err(needs_all(op));
        }
        self.signals.push(signal);
        Ok(port)
    }
}
