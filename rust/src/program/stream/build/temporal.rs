//! Ops that move frames along time.

use super::time_axis::time_axis;
use super::{Argument, Builder, needs_all, optional, port, ports, refusal};
use crate::base::{Layout, PadMode, Result, Scalar};
use crate::ops::{Op, Slice};
use crate::program::stream::signal::{Edges, Port, Task, Work};
use crate::program::stream::timing::{Timing, whole};
use crate::tensor::Size;

/// In these methods, the sizes of an op are in terms of the signals' lengths.
impl Builder<'_> {
    /// `None` if the op does not work along time, or cannot. Some operand must run along time.
    pub fn along_time(
        &mut self,
        op: &Op,
        operands: &[Argument],
        result: usize,
    ) -> Result<Option<Port>> {
        let Some(input) = optional(operands, 0) else { return Ok(None) };
        let time = ports(operands).find_map(|port| port.axis);
        let is_time = |axis: isize| Some(axis as usize) == time;
        Ok(Some(match op {
            Op::Slice(slice) if is_time(slice.axis) => self.slice(input, slice)?,
            Op::Cat(cat) if is_time(cat.axis) => self.join(op, operands)?,
            Op::Unfold(unfold) if is_time(unfold.axis) => self.unfold(
                input,
                [unfold.size, unfold.step, 1],
                &Layout::row_major(input.rank() + 1),
            )?,
            Op::Cumsum(cumsum) if is_time(cumsum.axis) => self.running_sum(input)?,
            Op::Sweep(sweep) if time_axis(op, operands).is_none() || self.is_misled(input) => {
                self.recur(sweep, operands, result)?
            }
            _ => return self.on_axes(op, operands, result),
        }))
    }

    /// Adds a signal whose frames are copies of those of `port`.
    fn moved(
        &mut self,
        port: &Port,
        timing: Timing,
        work: impl FnOnce(Task) -> Work,
    ) -> Result<Port> {
        let layout = frame_like(port)?;
        let work = work(self.copy(port, &layout, port.dtype)?);
        self.add(timing, work, (layout, port.dtype, port.axis))
    }

    pub fn pad_time(
        &mut self,
        port: &Port,
        sides: [Size; 2],
        mode: PadMode,
        value: Scalar,
    ) -> Result<Port> {
        let edges = match mode {
            _ if sides == [0.into(), 0.into()] => return Ok(port.clone()),
            PadMode::Constant => {
                let (value, frame) = (self.scalar(value, port.dtype)?, frame_like(port)?);
                let edge = || self.copy(&value, &frame, port.dtype).map(|task| Some((task, 0)));
                Edges::Given([edge()?, edge()?].into())
            }
            PadMode::Reflect => Edges::Reflect,
            PadMode::Replicate => Edges::Replicate,
            PadMode::Circular => return Err(needs_all("circular padding")),
        };
        self.between(port, sides, edges)
    }

    fn between(&mut self, port: &Port, [before, after]: [Size; 2], edges: Edges) -> Result<Port> {
        let why = "pads the start by an amount that depends on the signal's length";
        let before = self.whole_steady(&before)?.ok_or_else(|| refusal(&self.name, why))?;
        // A padding up to a least length is widest for the shortest input.
        let shortest = self.lengths_after(1).and_then(|lengths| whole(&after, &lengths));
        let most = self.tried(&after)?.into_iter().chain(shortest).max().unwrap_or(0);
        let margin = [before, most].map(|amount| match edges {
            Edges::Reflect if amount > 0 => amount + 1,
            Edges::Reflect | Edges::Replicate => 1,
            Edges::Given(_) => 0,
        });
        self.moved(port, Timing::Pad { before, after, margin }, |task| Work::Pad(task, edges))
    }

    /// A signal between frames that have no time of their own.
    fn join(&mut self, cat: &Op, operands: &[Argument]) -> Result<Port> {
        let is_running =
            |operand: &Argument| operand.tensor().is_some_and(|port| port.axis.is_some());
        let &[before, after] = &operands.split(is_running).collect::<Vec<_>>()[..] else {
            return Err(needs_all("cat along time"));
        };
        let (port, time) =
            (port(operands, before.len())?, port(operands, before.len())?.axis.unwrap_or(0));
        let dtype = ports(operands).fold(port.dtype, |dtype, part| dtype.promoted(part.dtype));
        let (port, mut sides, mut edges) =
            (self.cast(port, dtype)?, [0.into(), 0.into()], [None, None]);
        for (side, parts) in [before, after].into_iter().enumerate() {
            if ports(parts).any(|part| part.shape()[time] > 0) {
                let edge = self.timeless(cat.clone(), parts, 0)?;
                let first = edge.with_layout(edge.layout.slice(time, 0, 1, 1));
                let task = self.copy(&first, &frame_like(&port)?, dtype)?;
                (sides[side], edges[side]) =
                    (edge.shape()[time].into(), Some((task, edge.layout.strides[time])));
            }
        }
        self.between(&port, sides, Edges::Given(edges.into()))
    }

    fn slice(&mut self, port: &Port, span: &Slice) -> Result<Port> {
        let mut from_start = |bound: &Size| -> Result<Size> {
            match self.tried(bound)? {
                values if values.iter().all(|&value| value >= 0) => Ok(bound.clone()),
                values if values.iter().all(|&value| value < 0) => Ok(Self::length(port) + bound),
                _ => Err(needs_all("slice")),
            }
        };
        let (start, stop) = (from_start(&span.start)?, from_start(&span.stop)?);
        let start = self.whole_steady(&start)?.ok_or_else(|| needs_all("a slice from the end"))?;
        self.moved(
            port,
            Timing::Slice { start: start.max(0), stop, step: span.step as i64 },
            Work::Pick,
        )
    }
}

/// The dense layout that is nearest to the port's.
fn frame_like(port: &Port) -> Result<Layout> {
    Layout::dense(port.shape(), &port.layout.order())
}
