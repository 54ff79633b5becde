//! Runs a model on a signal that arrives in chunks.
//!
//! Each value that runs along time is a queue of frames. After a chunk, every op computes the
//! frames that its sources now settle, and each queue drops what no reader needs any more.

mod build;
mod frames;
mod framewise;
mod recurrent;
mod stage;
mod temporal;
mod timing;

use std::sync::Arc;

use build::Plan;
use timing::{Timing, whole};

use super::{Frozen, Program};
use crate::base::{Dims, Layout, Result, Tuple, ensure};
use crate::graph::Guard;
use crate::storage::{Array, Out, queue};
use crate::tensor::Tensor;
use crate::tensor::observer::observe;

/// Longer chunks are taken in pieces, so that the queues stay small.
const MOST_FRAMES: usize = 2048;

/// A 1-D model that takes its input in chunks of any length, and keeps its state between them.
///
/// The results of [`push`](Self::push) and [`flush`](Self::flush), joined along time, are the
/// model's result for the whole input. [`Frozen::stream`] makes one.
pub struct Stream {
    model: Frozen,
    program: Arc<Program>,
    plan: Plan,
    /// For each signal, its length if the input ended now.
    lengths: Vec<i64>,
    /// For each output, how many frames have been handed out.
    emitted: Vec<i64>,
}

/// A stream writes its frames over and over, which no plan can follow.
fn at_once<R>(body: impl FnOnce() -> R) -> R {
    queue::in_mode(None, body)
}

impl Stream {
    pub(super) fn new(model: Frozen, axis: usize) -> Result<Self> {
        let inputs = model.inputs();
        let count = inputs.len();
        ensure!(count == 1, Unsupported, "stream: the model must have one input, but has {count}");
        let shape = &inputs[0].1;
        ensure!(
            axis < shape.len(),
            Index,
            "stream: shape {} has no dimension {axis}",
            Tuple(shape)
        );
        // A length is known only of a value that is a signal of its own, and so not fused away.
        let graph = model.graph();
        let guarded = graph.guards.iter().flat_map(|guard| guard.holds.dims());
        let measured = graph.nodes.iter().flat_map(|node| node.source.dims()).chain(guarded);
        let wanted = measured.map(|(value, _)| value).chain(graph.outputs.iter().copied());
        let program = model.compile(wanted.collect(), true)?.into();
        Self::for_shape(model, program, shape, axis)
    }

    fn for_shape(
        model: Frozen,
        program: Arc<Program>,
        shape: &[usize],
        axis: usize,
    ) -> Result<Self> {
        let plan = observe(None, || at_once(|| Plan::new(&model, &program, shape, axis)))?;
        let (lengths, emitted) = (vec![0; plan.signals.len()], vec![0; plan.outputs.len()]);
        Ok(Self { model, program, plan, lengths, emitted })
    }

    /// Takes the next chunk, and gives for each output the frames that it settles, if any.
    ///
    /// The first chunk of a signal decides the batch size.
    pub fn push(&mut self, chunk: &Tensor) -> Result<Vec<Tensor>> {
        chunk.check_readable("a stream")?;
        at_once(|| self.take(&chunk.array()))
    }

    fn take(&mut self, chunk: &Array) -> Result<Vec<Tensor>> {
        self.accept(chunk)?;
        let axis = self.plan.signals[0].port.axis;
        let len = chunk.shape()[axis];
        for first in (0..len).step_by(MOST_FRAMES) {
            let count = MOST_FRAMES.min(len - first);
            let input = &mut self.plan.signals[0];
            let new = input.frames.done..input.frames.done + count as i64;
            input.frames.reserve(new.end)?;
            let piece = chunk.with_layout(chunk.layout.slice(axis, first, count, 1));
            Out(&input.frames.view(&input.port, new.clone())).copy_from(&piece)?;
            input.frames.done = new.end;
            self.plan.measure(new.end, &mut self.lengths)?;
            self.advance(false)?;
        }
        self.emit()
    }

    /// Ends the signal, gives the frames that waited for its end, and resets the stream.
    pub fn flush(&mut self) -> Result<Vec<Tensor>> {
        let rest = at_once(|| self.finish().and_then(|()| self.emit()));
        self.reset();
        rest
    }

    /// Forgets the signal so far.
    pub fn reset(&mut self) {
        self.plan.signals.iter_mut().for_each(|signal| signal.frames.clear());
        self.emitted.fill(0);
    }

    /// The most input samples that one output frame can depend on, from its first to its last.
    /// After a recurrent layer, which forgets nothing, it is `isize::MAX`.
    pub fn receptive_field(&self) -> usize {
        self.plan.receptive_field
    }

    /// How many input samples past its own time an output frame waits for, at most.
    pub fn delay(&self) -> usize {
        self.plan.delay
    }

    /// The memory that its queues hold.
    #[doc(hidden)]
    pub fn buffered_bytes(&self) -> usize {
        self.plan.signals.iter().map(|signal| signal.frames.bytes()).sum()
    }

    /// Checks a chunk before anything changes.
    fn accept(&mut self, chunk: &Array) -> Result<()> {
        let input = &self.plan.signals[0];
        let (dtype, device, axis) = (input.frames.dtype(), self.model.device(), input.port.axis);
        ensure!(chunk.dtype == dtype, Type, "stream: takes {dtype}, but got {}", chunk.dtype);
        ensure!(
            chunk.device == device,
            Device,
            "stream: the model is on {device}, but the chunk on {}",
            chunk.device
        );
        let frame = &input.port.layout.shape;
        let differs = |other: usize| other != axis && chunk.shape()[other] != frame[other];
        if chunk.rank() == frame.len() && !(0..frame.len()).any(differs) {
            return Ok(());
        }
        let size =
            |other: usize| if other == axis { "any".into() } else { frame[other].to_string() };
        ensure!(
            chunk.rank() == frame.len() && !(1..frame.len()).any(differs) && input.frames.done == 0,
            Value,
            "stream: expected a chunk of shape {}, but got {}; only the first chunk of a signal \
             may change the batch size",
            Tuple(&(0..frame.len()).map(size).collect::<Vec<String>>()),
            Tuple(chunk.shape())
        );
        let mut shape = Dims::from_slice(chunk.shape());
        shape[axis] = self.model.inputs()[0].1[axis];
        *self = Self::for_shape(self.model.clone(), self.program.clone(), &shape, axis)?;
        Ok(())
    }

    fn advance(&mut self, ended: bool) -> Result<()> {
        let signals = &mut self.plan.signals;
        for (index, &length) in self.lengths.iter().enumerate().skip(1) {
            let (earlier, [signal, ..]) = signals.split_at_mut(index) else { break };
            let present = signal.sources.iter().map(|port| earlier[port.signal].frames.done).min();
            let end =
                if ended { length } else { signal.timing.ready(present.unwrap_or(0), length) };
            if end > signal.frames.done {
                observe(None, || signal.advance(earlier, end))?;
            }
        }
        self.release();
        Ok(())
    }

    /// Marks the frames that no reader needs any more.
    fn release(&mut self) {
        let signals = &mut self.plan.signals;
        for index in 0..signals.len() {
            let (earlier, [signal, ..]) = signals.split_at_mut(index) else { break };
            signal.frames.keep = signal.frames.done;
            for port in &signal.sources {
                let source = &mut earlier[port.signal].frames;
                source.keep =
                    source.keep.min(signal.timing.needs_from(signal.frames.done, source.done));
            }
        }
        for (port, &emitted) in self.plan.outputs.iter().zip(&self.emitted) {
            let frames = &mut signals[port.signal].frames;
            frames.keep = frames.keep.min(emitted);
        }
    }

    fn emit(&mut self) -> Result<Vec<Tensor>> {
        let mut outputs = Vec::with_capacity(self.emitted.len());
        for (port, &emitted) in self.plan.outputs.iter().zip(&self.emitted) {
            let frames = &self.plan.signals[port.signal].frames;
            let new = frames.view(port, emitted..frames.done);
            outputs.push(new.copied(&Layout::row_major(new.rank()))?.into());
        }
        for (port, emitted) in self.plan.outputs.iter().zip(&mut self.emitted) {
            *emitted = self.plan.signals[port.signal].frames.done;
        }
        self.release();
        Ok(outputs)
    }

    /// Computes the last frames, if the model takes an input of this length at all.
    fn finish(&mut self) -> Result<()> {
        let (Plan { signals, outputs, guards, .. }, lengths) = (&self.plan, &self.lengths);
        let total = signals[0].frames.done;
        if total == 0 || outputs.iter().all(|port| lengths[port.signal] <= 0) {
            return Ok(());
        }
        let unfit = format!("stream: the model does not take a signal of {total} samples");
        for (signal, &length) in signals.iter().zip(lengths) {
            let shortest = signal.shortest(lengths);
            let least = match signal.timing {
                Timing::Pad { margin, .. } => margin[0].max(margin[1]),
                _ => 0,
            };
            ensure!(length > 0 && shortest >= least, Value, "{unfit}: it is too short");
            for other in signal.sources.iter().map(|port| lengths[port.signal]) {
                ensure!(
                    other == shortest,
                    Value,
                    "{unfit}: branches of {shortest} and {other} frames meet"
                );
            }
        }
        for Guard { holds, reason } in guards {
            ensure!(whole(holds, lengths)? != 0, Value, "{unfit}: {reason}");
        }
        self.advance(true)
    }
}
