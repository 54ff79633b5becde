//! Runs a model on signals that arrive in chunks.
//!
//! `build` turns a program into a `Pipeline`: a list of signals, each with kernels that were set up for
//! its frames. A stream is that shared pipeline and a `State` of its own, which has a queue for each
//! signal. After a chunk, every signal gets the frames that its sources now settle, and each queue
//! drops what no reader needs any more.

mod bounds;
mod build;
mod pipeline;
mod samples;
mod saved;
mod signal;
mod state;
mod step;
mod tensors;
mod timing;

use std::sync::Arc;

pub use pipeline::Pipelines;
use pipeline::{Compiled, Pipeline, Schedule};
pub use samples::{Samples, SamplesMut};
use state::State;
use step::Exchange;

use super::Frozen;
use crate::base::{DType, Device, Dims, Result, Tuple, ensure, error};
use crate::cpu::stream::Frames;
use crate::storage::queue;
use crate::tensor::observer::observe;

/// Longer chunks are taken in pieces of so many samples, so that the queues stay small.
const MOST_SAMPLES: i64 = 2048;
/// No count of frames overflows within so many samples, which last for centuries.
const LONGEST_SIGNAL: i64 = 1 << 50;

/// A model that takes its inputs in chunks of any length, and keeps its state between them.
///
/// The results of the pushes and of the flush, joined along time, are the model's result for the
/// whole input. All streams of one [`Frozen`] model share its weights.
///
/// ```no_run
/// use faltung::{Device, Frozen, Stream};
///
/// // The model takes audio `(1, 1, time)` and two knobs `(1, 2)`.
/// let model = Frozen::from_bytes(&std::fs::read("amplifier.safetensors")?, Device::Cpu)?;
/// let mut stream = Stream::new(&model, &[Some(2), None])?;
/// stream.prepare(64)?;
///
/// // From here on, nothing allocates.
/// let (block, knobs, mut result) = ([0f32; 64], [0.5f32, 1.0], [0f32; 64]);
/// let frames = stream.push_into([&block[..], &knobs[..]], [&mut result[..]])?[0];
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
pub struct Stream {
    model: Frozen,
    compiled: Arc<Compiled>,
    state: State,
    /// The state before the present chunk, if a chunk can fail halfway.
    backup: Option<State>,
    /// The longest chunk that it was prepared for, in ticks.
    longest: Option<i64>,
    schedule: Schedule,
    /// For each output, the first frame that the present call gives, and how many it gives.
    firsts: Vec<i64>,
    counts: Vec<usize>,
    /// The caller's memory during a call: each input and then each output, with its frames as the
    /// step.
    lent: Vec<Frames>,
}

/// A stream writes its frames over and over, which no pipeline or recording can follow.
fn at_once<R>(body: impl FnOnce() -> R) -> R {
    observe(None, || queue::in_mode(None, body))
}

impl Stream {
    /// `time_axes` has the axis along which each input of the model runs, or `None` for a
    /// *control*: an input without time, which comes whole with each chunk. Inputs whose lengths
    /// differed in the example must keep that ratio in each chunk.
    pub fn new(model: &Frozen, time_axes: &[Option<usize>]) -> Result<Self> {
        let shapes = model.inputs().into_iter().map(|(_, shape)| shape.into()).collect();
        Self::for_shapes(model, time_axes, shapes)
    }

    fn for_shapes(model: &Frozen, axes: &[Option<usize>], shapes: Vec<Dims>) -> Result<Self> {
        let (count, got) = (shapes.len(), axes.len());
        ensure!(
            count == got,
            Unsupported,
            "stream: the model has {count} inputs, but a time axis or none is given for {got}"
        );
        ensure!(axes.iter().any(Option::is_some), Value, "stream: no input has a time axis");
        for (shape, axis) in shapes.iter().zip(axes).filter_map(|(x, axis)| Some((x, (*axis)?))) {
            let own = Tuple(shape);
            ensure!(axis < shape.len(), Index, "stream: shape {own} has no dimension {axis}");
        }
        at_once(|| {
            let compiled = Compiled::of(model, axes, shapes)?;
            Self::resuming(model, &compiled, &compiled.start, &compiled.start.capacities())
        })
    }

    fn resuming(
        model: &Frozen,
        compiled: &Arc<Compiled>,
        state: &State,
        capacities: &[usize],
    ) -> Result<Self> {
        let (pipeline, outputs) = (&compiled.pipeline, compiled.pipeline.outputs.len());
        Ok(Self {
            model: model.clone(),
            compiled: compiled.clone(),
            state: state.resized(pipeline, capacities)?,
            backup: pipeline.may_fail.then(|| state.resized(pipeline, capacities)).transpose()?,
            longest: None,
            schedule: Schedule::new(pipeline),
            firsts: vec![0; outputs],
            counts: vec![0; outputs],
            lent: vec![Frames::NONE; pipeline.inputs.len() + outputs],
        })
    }

    /// A stream that goes on from the same point of the signal, and is prepared like this one.
    pub fn try_clone(&self) -> Result<Self> {
        let capacities = self.state.capacities();
        let copy =
            at_once(|| Self::resuming(&self.model, &self.compiled, &self.state, &capacities))?;
        Ok(Self { longest: self.longest, ..copy })
    }

    /// Gets all memory for chunks of up to so many samples, and runs each kernel once. The signal
    /// goes on where it was.
    ///
    /// From then on the stream works on the calling thread alone. On the CPU,
    /// [`push_into`](Self::push_into), [`flush_into`](Self::flush_into) and [`reset`](Self::reset)
    /// then make no allocation, take no lock and make no system call, unless they fail. A longer
    /// chunk is taken in pieces.
    pub fn prepare(&mut self, longest_chunk: usize) -> Result<()> {
        ensure!(
            longest_chunk > 0,
            Value,
            "stream: the longest chunk must have at least one sample"
        );
        let longest = self.ticks_in(longest_chunk.min(MOST_SAMPLES as usize));
        let (demand, mut capacities) = (self.pipeline().demand(longest)?, self.state.capacities());
        for (capacity, frames) in capacities.iter_mut().zip(demand.held) {
            // The spare half saves moving the frames after each chunk.
            *capacity = frames.saturating_add(frames / 2).max(*capacity);
        }
        at_once(|| {
            let present = self.state.resized(self.pipeline(), &self.state.live_frames())?;
            self.resize(&capacities)?;
            self.longest = Some(longest);
            self.rehearse(longest)?;
            self.state.assign(&present)
        })
    }

    /// Forgets the signal so far.
    pub fn reset(&mut self) {
        let (state, start) = (&mut self.state, &self.compiled.start);
        // Only a GPU can fail to copy, and then the next chunk fails too.
        _ = match state.device() {
            Device::Cpu => state.assign(start),
            _ => at_once(|| state.assign(start)),
        };
    }

    /// The most input samples that one output frame can depend on, from its first to its last.
    /// After a recurrent layer or a running sum, which forget nothing, it is `isize::MAX`.
    pub fn receptive_field(&self) -> usize {
        self.pipeline().receptive_field
    }

    /// How many input samples past its own time an output frame waits for, at most.
    pub fn delay(&self) -> usize {
        self.pipeline().delay
    }

    /// For each output: its dtype, the shape of one frame, and its time axis, which has size 1
    /// there.
    pub fn outputs(&self) -> Vec<(DType, Vec<usize>, usize)> {
        let outputs = self.pipeline().outputs.iter();
        outputs.map(|port| (port.dtype, port.shape().to_vec(), port.axis.unwrap_or(0))).collect()
    }

    /// For each output, a number of frames that neither a flush nor a push of up to so many samples
    /// exceeds.
    pub fn most_frames(&self, longest_chunk: usize) -> Result<Vec<usize>> {
        let longest = self.ticks_in(longest_chunk.min(LONGEST_SIGNAL as usize));
        let new = self.pipeline().demand(longest)?.new;
        Ok(self.pipeline().outputs.iter().filter_map(|port| Some(new[port.running()?])).collect())
    }

    /// The memory that its queues hold.
    #[doc(hidden)]
    pub fn buffered_bytes(&self) -> usize {
        self.state.queue_bytes()
    }

    fn pipeline(&self) -> &Pipeline {
        &self.compiled.pipeline
    }

    fn ticks_in(&self, samples: usize) -> i64 {
        samples.div_ceil(self.pipeline().samples_per_tick() as usize) as i64
    }

    /// The ticks of a chunk, from the frames that it has of each input.
    fn ticks_of(&self, frames: impl Fn(usize) -> usize) -> Result<i64> {
        let (pipeline, mut ticks) = (self.pipeline(), None);
        for input in 0..pipeline.inputs.len() {
            let Some(each) = pipeline.frames_per_tick(input) else { continue };
            let given = frames(input) as i64;
            if *ticks.get_or_insert(given / each) * each != given {
                let signals = (0..pipeline.inputs.len())
                    .filter_map(|x| Some((pipeline.frames_per_tick(x)?, frames(x))));
                let (ratio, lengths): (Vec<_>, Vec<_>) = signals.unzip();
                let (ratio, lengths) = (Tuple(&ratio), Tuple(&lengths));
                return Err(error!(
                    Value,
                    "stream: the signals' lengths must be a multiple of {ratio}, as in the example, \
                     but are {lengths}"
                ));
            }
        }
        Ok(ticks.unwrap_or(0))
    }

    fn resize(&mut self, capacities: &[usize]) -> Result<()> {
        let pipeline = &self.compiled.pipeline;
        let backup =
            self.backup.as_ref().map(|backup| backup.resized(pipeline, capacities)).transpose()?;
        (self.state, self.backup) = (self.state.resized(pipeline, capacities)?, backup);
        Ok(())
    }

    /// Counts the frames that so many more ticks give. The signal does not change.
    fn expect(&mut self, ticks: i64) -> Result<()> {
        let total = self.state.ticks.saturating_add(ticks);
        ensure!(total <= LONGEST_SIGNAL, Value, "stream: the signal is too long");
        self.schedule.update(&self.compiled.pipeline, total).map(|()| self.count())
    }

    /// Like `expect`, for the end of the signal.
    fn expect_end(&mut self) -> Result<()> {
        self.schedule.finish(&self.compiled.pipeline, self.state.ticks).map(|()| self.count())
    }

    fn count(&mut self) {
        let outputs = self.compiled.pipeline.outputs.iter().filter_map(|port| port.running());
        for (output, signal) in outputs.enumerate() {
            self.firsts[output] = self.state.queues[signal].done;
            self.counts[output] =
                (self.schedule.ends[signal] - self.firsts[output]).max(0) as usize;
        }
    }

    /// Takes the chunk that it expects. One that fails leaves the signal as it was.
    fn take(&mut self, ticks: i64, exchange: &mut dyn Exchange) -> Result<()> {
        self.backup.iter_mut().try_for_each(|backup| backup.assign(&self.state))?;
        let outcome = self.take_pieces(ticks, exchange);
        if let (Err(_), Some(backup)) = (&outcome, &self.backup) {
            self.state.assign(backup)?;
        }
        outcome
    }

    fn take_pieces(&mut self, ticks: i64, exchange: &mut dyn Exchange) -> Result<()> {
        self.state.hold(&self.compiled.pipeline, exchange, self.longest.is_none())?;
        let piece = self.longest.unwrap_or_else(|| self.ticks_in(MOST_SAMPLES as usize));
        let end = self.state.ticks + ticks;
        while self.state.ticks < end {
            let next = end.min(self.state.ticks + piece);
            if ticks > piece {
                self.schedule.update(&self.compiled.pipeline, next)?;
            }
            self.advance(exchange)?;
            self.state.ticks = next;
        }
        Ok(())
    }

    /// Computes the last frames that it expects, and starts afresh.
    fn take_end(&mut self, exchange: &mut dyn Exchange) -> Result<()> {
        let outcome = self.advance(exchange);
        self.reset();
        outcome
    }

    fn advance(&mut self, exchange: &mut dyn Exchange) -> Result<()> {
        if let Some(capacities) = self.state.shortfall(&self.schedule.ends) {
            at_once(|| self.resize(&capacities))?;
        }
        self.state.advance(
            &self.compiled.pipeline,
            &self.schedule.ends,
            exchange,
            self.longest.is_none(),
        )
    }
}
