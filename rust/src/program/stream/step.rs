//! Computes the new frames of every signal in turn.
#![allow(unsafe_code)]

use std::ops::Range;
use std::slice::from_ref;

use super::pipeline::Pipeline;
use super::signal::{Edges, Home, Launch, Port, Routine, Signal, Task, Work};
use super::state::State;
use super::timing::Timing;
use crate::base::{Layout, Result};
use crate::cpu::stream::{Call, Frames, MAX_INPUTS, flush_subnormals};
use crate::storage::Array;

/// Where the frames of the inputs come from, and those of the outputs go.
pub trait Exchange {
    /// Writes these frames of an input, or the one of a control, to `place` in the state.
    fn fill(&mut self, state: &State, input: usize, frames: Range<i64>, place: usize)
    -> Result<()>;

    /// Takes these frames of an output from `place`.
    fn drain(
        &mut self,
        state: &State,
        output: usize,
        frames: Range<i64>,
        place: usize,
    ) -> Result<()>;
}

/// For the frames that come before any input, and so before any output.
pub struct Silence;

impl Exchange for Silence {
    fn fill(&mut self, _: &State, _: usize, _: Range<i64>, _: usize) -> Result<()> {
        Ok(())
    }

    fn drain(&mut self, _: &State, _: usize, _: Range<i64>, _: usize) -> Result<()> {
        Ok(())
    }
}

/// The part of its first input that a task reads.
struct Read {
    frames: Range<i64>,
    /// How many frames it moves on for each result.
    hop: i64,
    /// For an input that has its own frames inside: the elements before the first, and between two.
    inside: [usize; 2],
}

impl Read {
    fn new(frames: Range<i64>, hop: i64) -> Self {
        Self { frames, hop, inside: [0; 2] }
    }
}

/// Frames of a port. The place counts from the start of the state's memory or of a constant's.
#[derive(Clone, Copy)]
struct Span {
    place: usize,
    step: usize,
}

/// The work on one signal.
struct Stage<'a> {
    pipeline: &'a Pipeline,
    state: &'a State,
    may_use_pool: bool,
}

impl State {
    /// Takes the controls, and computes what follows from them alone.
    pub fn hold(
        &mut self,
        pipeline: &Pipeline,
        exchange: &mut dyn Exchange,
        may_use_pool: bool,
    ) -> Result<()> {
        let _flush = flush_subnormals();
        let stage = Stage { pipeline, state: self, may_use_pool };
        for (index, _) in pipeline.signals.iter().enumerate().filter(|(_, signal)| signal.is_held())
        {
            match index < pipeline.inputs.len() {
                true => exchange.fill(self, index, 0..1, self.queues[index].place(&(0..1)))?,
                false => stage.compute(index, 0..1)?,
            }
        }
        Ok(())
    }

    /// Computes each signal up to its end, for which there must be no shortfall.
    pub fn advance(
        &mut self,
        pipeline: &Pipeline,
        ends: &[i64],
        exchange: &mut dyn Exchange,
        may_use_pool: bool,
    ) -> Result<()> {
        let _flush = flush_subnormals();
        for (index, (signal, &end)) in pipeline.signals.iter().zip(ends).enumerate() {
            if signal.is_held() {
                continue;
            }
            let new = self.queues[index].done..end;
            if !new.is_empty() {
                self.reserve(index, end)?;
                let is_borrowed = signal.lender.is_some_and(|lender| {
                    let first = signal.timing.sources(new.start)[0];
                    self.borrow(index, lender, first..first + new.end - new.start)
                });
                let place = self.queues[index].place(&new);
                match index < pipeline.inputs.len() {
                    _ if is_borrowed => {}
                    true => exchange.fill(self, index, new.clone(), place)?,
                    false => {
                        Stage { pipeline, state: self, may_use_pool }.compute(index, new.clone())?
                    }
                }
                self.queues[index].done = end;
                for &output in &signal.outputs {
                    exchange.drain(self, output, new.clone(), place)?;
                }
            }
            // Its readers all come later, and each says what it still needs.
            let done = self.queues[index].done;
            self.queues[index].oldest = done;
            for (place, &source) in signal.sources.iter().enumerate() {
                let queue = &mut self.queues[source];
                queue.oldest = queue.oldest.min(signal.needs_from(place, done, queue.done));
            }
            for &source in &signal.last_reads {
                self.vacate(source)?;
            }
        }
        Ok(())
    }
}

impl Stage<'_> {
    #[inline(always)]
    fn compute(&self, index: usize, new: Range<i64>) -> Result<()> {
        let signal = &self.pipeline.signals[index];
        if new.start == 0 {
            self.start_states(signal)?;
        }
        let read =
            || signal.timing.sources(new.start)[0]..signal.timing.sources(new.end - 1)[1] + 1;
        let (tasks, frames, hop, factor) = match &signal.work {
            Work::Aligned(tasks) => (&tasks[..], new.clone(), 1, 1),
            Work::Pick(task) => (from_ref(task), read(), signal.timing.rate()[0], 1),
            Work::Unpack(task, factor) => (from_ref(task), read(), 1, *factor),
            Work::Filter(task) => {
                let present = signal.sources.first().map_or(1, |&x| self.state.queues[x].done);
                // A GPU's transposed convolution needs a frame even where no tap meets one.
                let (wanted, least) = (read(), matches!(signal.timing, Timing::Spread { .. }));
                let end = wanted.end.min(present).max(0);
                (from_ref(task), wanted.start.min(end - i64::from(least)).max(0)..end, 1, 1)
            }
            Work::Pad(body, edges) => return self.pad(signal, (body, edges), index, new),
        };
        for task in tasks {
            self.run(task, Read::new(frames.clone(), hop), index, new.clone(), factor)?;
        }
        Ok(())
    }

    #[inline(never)]
    fn start_states(&self, signal: &Signal) -> Result<()> {
        let mut states = signal.states.iter();
        states.try_for_each(|(state, task)| self.run(task, Read::new(0..1, 1), *state, 0..1, 1))
    }

    /// Frames past the source's last are only asked for once it has ended.
    #[inline(never)]
    fn pad(
        &self,
        signal: &Signal,
        (body, edges): (&Task, &Edges),
        index: usize,
        new: Range<i64>,
    ) -> Result<()> {
        let Timing::Pad { before, .. } = signal.timing else { unreachable!("edges are padding") };
        let len = self.state.queues[signal.sources[0]].done;
        let [start, end] = [before, before + len].map(|at| at.clamp(new.start, new.end));
        if start < end {
            self.run(body, Read::new(start - before..end - before, 1), index, start..end, 1)?;
        }
        let one = |frame: i64| Read::new(frame..frame + 1, 0);
        for (side, mut edge) in [new.start..start, end..new.end].into_iter().enumerate() {
            match edges {
                _ if edge.is_empty() => {}
                Edges::Given(edges) => {
                    let (task, step) = edges[side].as_ref().expect("an edge has frames");
                    let first = (edge.start - [0, before + len][side]) as usize;
                    self.run(
                        task,
                        Read { inside: [first * step, *step], ..one(0) },
                        index,
                        edge,
                        1,
                    )?;
                }
                Edges::Replicate => self.run(body, one([0, len - 1][side]), index, edge, 1)?,
                Edges::Reflect => edge.try_for_each(|frame| {
                    let mirrored = [before - frame, 2 * (len - 1) + before - frame][side];
                    self.run(body, one(mirrored), index, frame..frame + 1, 1)
                })?,
            }
        }
        Ok(())
    }

    #[inline(always)]
    fn locate(&self, port: &Port, read: &Read) -> Span {
        let (place, step) = match port.home {
            Home::Fixed(_) => (0, read.inside[1]),
            Home::Signal(signal) if port.axis.is_none() => {
                (self.state.queues[signal].place(&(0..1)), read.inside[1])
            }
            Home::Signal(signal) => {
                let queue = &self.state.queues[signal];
                assert!(read.frames.end <= queue.done, "a frame is computed before it is read");
                (queue.place(&read.frames), read.hop as usize * self.pipeline.signals[signal].size)
            }
        };
        Span { place: place + read.inside[0] * port.dtype.size(), step }
    }

    /// Fills these frames of the target, `factor` at a time.
    #[inline(always)]
    fn run(
        &self,
        task: &Task,
        first: Read,
        target: usize,
        frames: Range<i64>,
        factor: i64,
    ) -> Result<()> {
        let Signal { size, dtype, .. } = self.pipeline.signals[target];
        let to =
            Span { place: self.state.queues[target].place(&frames), step: factor as usize * size };
        let mut call = Call {
            frames: if factor == 1 { frames } else { first.frames.clone() },
            window: first.frames.clone(),
            inputs: [Frames::NONE; MAX_INPUTS],
            output: Frames {
                address: self.state.address(to.place + task.output.offset * dtype.size()),
                step: to.step,
            },
            workspace: self.state.workspace(),
            may_use_pool: self.may_use_pool,
        };
        let kernel = match &task.routine {
            Routine::Cpu(kernel) => kernel,
            Routine::Ops(launch) => {
                return self.launch((task, launch), &first, (target, to), &call);
            }
        };
        call.inputs[0] = self.frames(&task.inputs[0], &first);
        for (input, port) in call.inputs.iter_mut().zip(&task.inputs).skip(1) {
            *input = self.frames(port, &Read::new(call.frames.clone(), 1));
        }
        // SAFETY: the queues have vouched for the frames, which have the layouts that the kernel
        // was made for. The target is no input, and constants are never written.
        unsafe { kernel.run(&call) }
    }

    #[inline(always)]
    fn frames(&self, port: &Port, read: &Read) -> Frames {
        let Span { place, step } = self.locate(port, read);
        let start = match &port.home {
            Home::Signal(_) => self.state.address(0),
            Home::Fixed(array) => {
                array.address().wrapping_sub(array.layout.offset * array.dtype.size())
            }
        };
        Frames { address: start.wrapping_add(place + port.layout.offset * port.dtype.size()), step }
    }

    #[inline(never)]
    fn launch(
        &self,
        (task, launch): (&Task, &Launch),
        first: &Read,
        (target, to): (usize, Span),
        call: &Call,
    ) -> Result<()> {
        let (Signal { dtype, work, .. }, aligned) =
            (&self.pipeline.signals[target], Read::new(call.frames.clone(), 1));
        let array = |(index, port)| {
            let span = self.locate(port, if index == 0 { first } else { &aligned });
            let is_window = index == 0 && matches!(work, Work::Filter(_));
            self.array(port, span, if is_window { &call.window } else { &call.frames })
        };
        let inputs: Vec<_> = task.inputs.iter().enumerate().map(array).collect();
        launch(
            &inputs,
            &self.state.array(to.place, repeated(&task.output, to, &call.frames), *dtype),
            call,
        )
    }

    fn array(&self, port: &Port, span: Span, frames: &Range<i64>) -> Array {
        let mut layout = repeated(&port.layout, span, frames);
        match &port.home {
            Home::Signal(_) => self.state.array(span.place, layout, port.dtype),
            Home::Fixed(array) => {
                layout.offset += span.place / port.dtype.size();
                array.with_layout(layout)
            }
        }
    }
}

/// The layout of one frame, with the frames along a new first axis.
fn repeated(frame: &Layout, span: Span, frames: &Range<i64>) -> Layout {
    let mut layout = frame.unsqueeze(0);
    (layout.shape[0], layout.strides[0]) = ((frames.end - frames.start) as usize, span.step);
    layout
}
