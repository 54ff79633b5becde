//! How the new frames of each signal are computed.

use std::ops::Range;

use super::frames::{Frames, Port};
use super::recurrent::Recurrent;
use super::timing::{Timing, div_ceil};
use crate::backend::Divisor;
use crate::base::{PadMode, PoolOptions, Result};
use crate::ops::{AvgPool, ConvPadding, MaxPool, Op};
use crate::program::Value;
use crate::program::conv::Convolution;
use crate::storage::{Array, Out};
use crate::tensor::{Arg, Inputs, execute, execute_into};

pub struct Signal {
    pub timing: Timing,
    pub sources: Vec<Port>,
    pub work: Work,
    pub frames: Frames,
    /// Its frames as the result of the op that makes them.
    pub port: Port,
}

pub enum Operand {
    /// The next of the signal's sources.
    Source,
    Fixed(Value),
}

/// A fixed array has the rank of the result, and size 1 along time unless it is an edge.
#[expect(clippy::large_enum_variant, reason = "most are ops")]
pub enum Work {
    Input,
    Fill(Value),
    /// Copies the frames that the timing selects.
    Pick,
    /// Copies each window into a new last axis.
    Unfold,
    /// Makes several frames of each, from parts of it that are this many elements apart; 0 repeats.
    Unpack(usize),
    /// Puts these around the source.
    Edges([Value; 2]),
    /// Makes the edges from the source itself.
    Extend(PadMode),
    /// A 2-D convolution of the image that the frames make. A second source is its residual.
    Conv(Box<Convolution>),
    /// `divisor` is `None` for a max pool.
    Pool {
        dilation: i64,
        divisor: Option<Divisor>,
    },
    Recur(Box<Recurrent>),
    /// One result of an op that keeps to its own frame. It allocates unless it writes anywhere.
    Apply(Op, usize, Vec<Operand>),
}

fn write(to: &Array, value: &Value) -> Result<()> {
    match value {
        Arg::Absent => Ok(()),
        Arg::Number(number) => Out(to).fill(number.value()),
        Arg::Tensor(array) => Out(to).copy_from(&array.broadcast_to("stream", to.shape())?),
    }
}

impl Signal {
    /// The least of a number that each signal has, among its sources.
    pub fn shortest(&self, lengths: &[i64]) -> i64 {
        self.sources.iter().map(|port| lengths[port.signal]).min().unwrap_or(0)
    }

    /// Computes its frames up to `end`, from the signals before it.
    pub fn advance(&mut self, earlier: &[Self], end: i64) -> Result<()> {
        self.frames.reserve(end)?;
        let new = self.frames.done..end;
        let source = |index: usize, frames: Range<i64>| {
            let port = &self.sources[index];
            earlier[port.signal].frames.view(port, frames)
        };
        let from = || &earlier[self.sources[0].signal].frames;
        let output = || self.frames.view(&self.port, new.clone());
        let operands = |operands: &[Operand]| -> Inputs<Array> {
            let mut sources = (0..).map(|index| Arg::Tensor(source(index, new.clone())));
            let value = |operand: &Operand| match operand {
                Operand::Source => sources.next().unwrap_or(Arg::Absent),
                Operand::Fixed(value) => value.clone(),
            };
            operands.iter().map(value).collect()
        };
        match &self.work {
            Work::Input => {}
            Work::Fill(value) => write(&output(), value)?,
            Work::Pick => {
                let [first, next] = [0, 1].map(|j| self.timing.sources(new.start + j)[0]);
                let picked = from().strided(&self.sources[0], first, end - new.start, next - first);
                Out(&output()).copy_from(&picked)?;
            }
            Work::Unfold => {
                let [[first, last], [next, _]] = [0, 1].map(|j| self.timing.sources(new.start + j));
                let starts = from().strided(&self.sources[0], first, end - new.start, next - first);
                let mut windows = starts.layout.clone();
                windows.shape.push((last + 1 - first) as usize);
                windows.strides.push(from().size);
                Out(&output()).copy_from(&starts.with_layout(windows))?;
            }
            Work::Unpack(step) => self.unpack(from(), new, *step)?,
            Work::Edges(_) | Work::Extend(_) => self.pad(from(), new)?,
            Work::Conv(_) => self.convolve(earlier, new)?,
            Work::Recur(_) => self.recur(source(0, new.clone()), new)?,
            Work::Pool { dilation, divisor } => self.pool(from(), new, *dilation, *divisor)?,
            Work::Apply(op, _, inputs) if op.writes_anywhere() => {
                execute_into(&mut *op.clone(), &mut operands(inputs), &output())?
            }
            Work::Apply(op, result, inputs) => {
                Out(&output())
                    .copy_from(&execute(&mut *op.clone(), &mut operands(inputs))?[*result])?;
            }
        }
        self.frames.done = end;
        Ok(())
    }

    fn unpack(&self, from: &Frames, new: Range<i64>, step: usize) -> Result<()> {
        let Timing::Spread { stride, .. } = self.timing else { unreachable!("unpacking spreads") };
        for first in new.start..new.end.min(new.start + stride) {
            let count = div_ceil(new.end - first, stride);
            let mut part = self.sources[0].clone();
            part.layout.offset += (first % stride) as usize * step;
            let source = from.view(&part, first / stride..first / stride + count);
            Out(&self.frames.strided(&self.port, first, count, stride)).copy_from(&source)?;
        }
        Ok(())
    }

    /// Frames past the source's last are only asked for once it has ended.
    fn pad(&self, from: &Frames, new: Range<i64>) -> Result<()> {
        let Timing::Pad { before, .. } = self.timing else { unreachable!("edges are padding") };
        let (port, len) = (&self.sources[0], from.done);
        let [start, end] = [before, before + len].map(|at| at.clamp(new.start, new.end));
        let output = |frames| self.frames.view(&self.port, frames);
        if start < end {
            Out(&output(start..end)).copy_from(&from.view(port, start - before..end - before))?;
        }
        for (side, edge) in [new.start..start, end..new.end].into_iter().enumerate() {
            match &self.work {
                _ if edge.is_empty() => {}
                Work::Edges(edges) => match &edges[side] {
                    Arg::Tensor(array) => {
                        let first = (edge.start - [0, before + len][side]) as usize;
                        let count = (edge.end - edge.start) as usize;
                        let part = array.layout.slice(port.axis, first, count, 1);
                        Out(&output(edge)).copy_from(&array.with_layout(part))?;
                    }
                    number => write(&output(edge), number)?,
                },
                work => {
                    for frame in edge {
                        let place = match work {
                            Work::Extend(PadMode::Reflect) if side == 0 => before - frame,
                            Work::Extend(PadMode::Reflect) => 2 * (len - 1) - (frame - before),
                            _ => [0, len - 1][side],
                        };
                        Out(&output(frame..frame + 1))
                            .copy_from(&from.view(port, place..place + 1))?;
                    }
                }
            }
        }
        Ok(())
    }

    fn convolve(&mut self, earlier: &[Self], new: Range<i64>) -> Result<()> {
        let Work::Conv(conv) = &mut self.work else { unreachable!("the caller has matched it") };
        let from = &earlier[self.sources[0].signal].frames;
        let end = (self.timing.sources(new.end - 1)[1] + 1).min(from.done);
        let start = self.timing.sources(new.start)[0].clamp(0, end - 1);
        let (rows, columns) = (conv.weight.shape()[0], conv.weight.shape()[1] * conv.op.groups);
        let mut channels = [columns, rows];
        // These source frames spread further than the new ones, and cropping leaves the rest undone.
        if let Timing::Spread { span, stride, crop } = self.timing
            && let (ConvPadding::Sides(sides), Some(extra)) =
                (&mut conv.op.padding, &mut conv.op.output_padding)
        {
            let beyond = (end - 1) * stride + span - (new.end + crop[0]);
            sides[0] = [(new.start + crop[0] - start * stride) as usize, beyond.max(0) as usize];
            extra[0] = (-beyond).max(0) as usize;
            channels.reverse();
        }
        let input = from.image(start..end, channels[0]);
        let image = |port: &Port| earlier[port.signal].frames.image(new.clone(), channels[1]);
        let mut inputs =
            [input].into_iter().chain(self.sources.get(1).map(image)).map(Arg::Tensor).collect();
        execute_into(&mut **conv, &mut inputs, &self.frames.image(new, channels[1]))
    }

    fn recur(&mut self, source: Array, new: Range<i64>) -> Result<()> {
        let Work::Recur(layer) = &mut self.work else { unreachable!("the caller has matched it") };
        let results = layer.advance(source, new.start == 0)?;
        Out(&self.frames.view(&self.port, new)).copy_from(&results)
    }

    fn pool(
        &self,
        from: &Frames,
        new: Range<i64>,
        dilation: i64,
        divisor: Option<Divisor>,
    ) -> Result<()> {
        let Timing::Window { span, stride, padding, .. } = self.timing else {
            unreachable!("a pool has a window")
        };
        // Whole windows go together. One that hangs over an edge goes alone, cut to size.
        let whole_end = ((from.done + padding - span).div_euclid(stride) + 1).min(new.end);
        let mut frame = new.start;
        while frame < new.end {
            let [first, last] = self.timing.sources(frame);
            let count = if first >= 0 { (whole_end - frame).max(1) } else { 1 };
            let start = if first < 0 { first.rem_euclid(dilation) } else { first };
            let taps = (last.min(from.done - 1) - start).div_euclid(dilation) + 1;
            let output = self.frames.image(frame..frame + count, self.frames.size);
            frame += count;
            if taps < 1 {
                Out(&output).fill(f64::NEG_INFINITY)?;
                continue;
            }
            let end = start + (count - 1) * stride + (taps - 1) * dilation + 1;
            let input = from.image(start..end, from.size);
            let [kernel, stride, dilation] =
                [taps, stride, dilation].map(|size| [size as usize, 1]);
            let options = PoolOptions { stride, dilation, ..PoolOptions::new(kernel) };
            let (windows, mut inputs) =
                ((&options).into(), [Arg::Tensor(input)].into_iter().collect());
            let divisor = divisor.map(|divisor| match divisor {
                Divisor::Padded => Divisor::Fixed(span.min(from.done + padding - first)),
                other => other,
            });
            match divisor {
                Some(_) => execute_into(&mut AvgPool::new(windows, divisor), &mut inputs, &output)?,
                None => execute_into(&mut MaxPool::new(windows, false), &mut inputs, &output)?,
            }
        }
        Ok(())
    }
}
