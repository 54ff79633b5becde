//! The part of a stream that never changes, and that all streams of a model share.

use std::sync::Arc;

use parking_lot::Mutex;

use super::build::{self, Packing};
use super::signal::{Edges, Port, Signal, Work};
use super::state::State;
use super::timing::{Timing, whole};
use crate::base::{Dims, Result, ensure};
use crate::cpu::Isa;
use crate::graph::Guard;
use crate::program::{Frozen, Program};

/// For how many choices of axes and batch sizes a model remembers its pipeline.
const REMEMBERED: usize = 8;

/// Time is counted in *ticks*: the longest stretch for which every input has a whole number of
/// frames. If all inputs have one rate, a tick is one frame.
pub struct Pipeline {
    /// They begin with the inputs, and each depends only on earlier ones.
    pub signals: Vec<Signal>,
    /// Each is contiguous.
    pub inputs: Vec<Port>,
    pub outputs: Vec<Port>,
    /// Conditions on the final lengths.
    pub guards: Vec<Guard>,
    /// The most bytes that a kernel needs besides its operands.
    pub workspace: usize,
    /// Whether the values in a chunk can make a kernel fail, as an index can.
    pub may_fail: bool,
    pub packings: Vec<Packing>,
    /// After this many ticks, all strides and hops are in the same phase again.
    pub period: i64,
    pub receptive_field: usize,
    pub delay: usize,
}

/// A pipeline, and the state in which each signal starts.
pub struct Compiled {
    pub pipeline: Pipeline,
    /// It has the frames that depend on no input, such as those of a padding and what follows from
    /// them.
    pub start: State,
    /// The shapes of inputs that it was made for, whose lengths are the example's.
    pub shapes: Vec<Dims>,
    program: Arc<Program>,
    isa: Isa,
}

/// What a model has compiled for its streams, latest first.
#[derive(Default)]
pub struct Pipelines(Mutex<Vec<Arc<Compiled>>>);

impl Compiled {
    /// `shapes` must have the ranks of the model's inputs, and `axes` lie within them.
    pub fn of(model: &Frozen, axes: &[Option<usize>], shapes: Vec<Dims>) -> Result<Arc<Self>> {
        let (earlier, isa) = (model.streams().0.lock().clone(), Isa::current());
        let fits = |known: &&Arc<Self>| {
            (known.isa, &known.shapes) == (isa, &shapes) && known.pipeline.axes() == axes
        };
        if let Some(known) = earlier.iter().find(fits) {
            return Ok(known.clone());
        }
        let program = match earlier.first() {
            Some(known) => known.program.clone(),
            None => model.compile(measured_values(model), true)?.into(),
        };
        let alike = earlier.iter().filter(|known| known.isa == isa);
        let packings: Vec<_> = alike.flat_map(|known| known.pipeline.packings.clone()).collect();
        let pipeline = build::pipeline(model.graph(), &program, (axes, &shapes), &packings)?;
        let start = State::primed(&pipeline, program.device)?;
        let compiled = Arc::new(Self { pipeline, start, shapes, program, isa });
        let mut all = model.streams().0.lock();
        all.truncate(REMEMBERED - 1);
        all.insert(0, compiled.clone());
        Ok(compiled)
    }
}

/// A length is known only of a value that is a signal of its own, and so not fused away.
fn measured_values(model: &Frozen) -> Vec<usize> {
    let graph = model.graph();
    let guarded = graph.guards.iter().flat_map(|guard| guard.holds.dims());
    let measured = graph.nodes.iter().flat_map(|node| node.source.dims()).chain(guarded);
    measured.map(|(value, _)| value).chain(graph.outputs.iter().copied()).collect()
}

/// The counts of each signal's frames after some ticks.
#[derive(Clone)]
pub struct Schedule {
    /// If the inputs ended there.
    pub lengths: Vec<i64>,
    /// Those to compute.
    pub ends: Vec<i64>,
}

impl Schedule {
    pub fn new(pipeline: &Pipeline) -> Self {
        Self { lengths: vec![0; pipeline.signals.len()], ends: vec![0; pipeline.signals.len()] }
    }

    /// For inputs that go on.
    pub fn update(&mut self, pipeline: &Pipeline, ticks: i64) -> Result<()> {
        for (index, signal) in pipeline.signals.iter().enumerate() {
            let length = match signal.length(ticks, &self.lengths) {
                // A formula may divide by a length, which only the empty input makes 0.
                Err(_) if ticks == 0 => 0,
                length => length?,
            };
            self.lengths[index] = length;
            self.ends[index] =
                if ticks == 0 && signal.waits { 0 } else { signal.ready(length, &self.ends) };
        }
        Ok(())
    }

    /// For inputs that end, if the model takes that many ticks at all.
    pub fn finish(&mut self, pipeline: &Pipeline, ticks: i64) -> Result<()> {
        self.update(pipeline, ticks)?;
        let lengths = &self.lengths;
        let mut outputs = pipeline.outputs.iter().filter_map(Port::running);
        if ticks == 0 || outputs.all(|output| lengths[output] <= 0) {
            return Ok(());
        }
        let samples = ticks * pipeline.samples_per_tick();
        let unfit = format_args!("stream: the model does not take a signal of {samples} samples");
        for (signal, &length) in pipeline.signals.iter().zip(lengths) {
            let source = signal.sources.first().map_or(0, |&source| lengths[source]);
            let is_long_enough = match signal.timing {
                Timing::Pad { before, margin, .. } => {
                    let is_mirror = matches!(signal.work, Work::Pad(_, Edges::Reflect));
                    let read = if is_mirror { length - before - source + 1 } else { margin[1] };
                    ensure!(
                        read <= margin[1] || read > source,
                        Value,
                        "{unfit}: a padding reflects more frames than the stream keeps"
                    );
                    length >= 0 && source >= margin[0].max(read)
                }
                Timing::Window { .. } => length > 0,
                Timing::Spread { .. } => length > 0 && source > 0,
                _ => length >= 0,
            };
            ensure!(is_long_enough, Value, "{unfit}: it is too short");
            let own = signal.own_length(ticks, lengths)?;
            for other in signal.beside().iter().map(|&source| lengths[source]).chain([own]) {
                ensure!(
                    other == length,
                    Value,
                    "{unfit}: branches of {length} and {other} frames meet"
                );
            }
        }
        for Guard { holds, reason } in &pipeline.guards {
            ensure!(whole(holds, lengths)? != 0, Value, "{unfit}: {reason}");
        }
        self.ends.copy_from_slice(lengths);
        Ok(())
    }

    /// For each signal, the first frame that is still needed once these are computed.
    pub fn oldest(&self, pipeline: &Pipeline) -> Vec<i64> {
        let mut oldest = self.ends.clone();
        for (index, signal) in pipeline.signals.iter().enumerate() {
            if signal.is_held() {
                oldest[index] = 0;
            }
            for (place, &source) in signal.sources.iter().enumerate() {
                let needed = signal.needs_from(place, self.ends[index], self.ends[source]);
                oldest[source] = oldest[source].min(needed);
            }
        }
        oldest
    }
}

impl Pipeline {
    pub fn axes(&self) -> Vec<Option<usize>> {
        self.inputs.iter().map(|port| port.axis).collect()
    }

    /// The frames of an input in each tick, unless it is a control.
    pub fn frames_per_tick(&self, input: usize) -> Option<i64> {
        if let Timing::Input(frames) = self.signals[input].timing { Some(frames) } else { None }
    }

    /// Those of the first input that runs along time.
    pub fn samples_per_tick(&self) -> i64 {
        (0..self.inputs.len()).find_map(|input| self.frames_per_tick(input)).unwrap_or(1)
    }
}
