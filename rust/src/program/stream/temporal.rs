//! Ops that work along time.

use std::sync::Arc;

use super::build::{Builder, needs_all, refusal};
use super::frames::Port;
use super::stage::{Operand, Work};
use super::timing::Timing;
use crate::backend::{Divisor, Pointwise};
use crate::base::{ConvOptions, PadMode, Padding, ResizeMode, ResizeOptions, Result};
use crate::ops::{Conv, ConvPadding, Op, Pad, Slice, Sliding, Windows};
use crate::program::Value;
use crate::program::conv::Convolution;
use crate::storage::Array;
use crate::tensor::{Arg, Operator, Size, Tensor};

fn zeros() -> Work {
    Work::Edges([0, 0].map(|zero| Arg::Number(zero.into())))
}

fn elementwise(op: Pointwise, operands: Vec<Operand>) -> Work {
    Work::Apply(Op::Pointwise(op.into()), 0, operands)
}

/// In these methods, the sizes of an op are in terms of the signals' lengths.
impl Builder<'_> {
    /// `None` if the op does not work along time, or cannot.
    pub fn along_time(&mut self, index: usize, op: &Op) -> Result<Option<Port>> {
        let (name, inputs) = (op.name(), self.step(index).inputs.clone());
        let Some(port) = inputs.iter().find_map(|&input| self.port(input)) else { return Ok(None) };
        let (time, rank, dtype) = (port.axis, port.layout.rank(), self.step(index).dtype);
        let (is_last, is_time) = (time + 1 == rank, |axis: isize| axis == time as isize);
        let is_line = |windows: &Windows| {
            is_last && windows.sliding().is_some_and(|own| own.kernel.len() == 1)
        };
        let fixed = |place: usize| self.value(inputs.get(place).copied().flatten());
        let has_moving_weights = inputs.iter().skip(1).any(|&input| self.port(input).is_some());
        let port = match op {
            Op::Slice(slice) if is_time(slice.axis) => self.slice(&port, slice)?,
            Op::Reshape(_) if !is_last => return self.interleave(&port, index),
            Op::Cat(cat) if is_time(cat.axis) => self.join(&port, index)?,
            Op::Unfold(unfold) if is_time(unfold.axis) => {
                let (span, stride) = (unfold.size as i64, unfold.step as i64);
                let timing = Timing::Window { span, stride, padding: 0, ceil_mode: false };
                self.add(
                    name,
                    (timing, vec![port], Work::Unfold),
                    (&self.shape(index), time, dtype),
                )?
            }
            Op::Pad(Pad { sides, mode, value }) if time + sides.len() >= rank => {
                let (mut others, none) = (sides.clone(), [0, 0].map(Size::from));
                let own = std::mem::replace(&mut others[time + sides.len() - rank], none.clone());
                if own == none {
                    return Ok(None);
                }
                if others.iter().any(|side| *side != none) {
                    return Err(refusal(
                        "pad",
                        "must extend time and other dimensions in separate calls",
                    ));
                }
                let work = match mode {
                    _ if value.has_formula() => return Err(needs_all("pad")),
                    PadMode::Constant => {
                        Work::Edges([value; 2].map(|value| Arg::Number(value.clone())))
                    }
                    PadMode::Circular => return Err(needs_all("circular padding")),
                    _ => Work::Extend(*mode),
                };
                self.pad("pad", &port, own, work)?
            }
            Op::MaxPool(pool) if is_line(&pool.windows) && dtype.is_float() => {
                self.pool(name, &port, &pool.windows, None)?
            }
            Op::AvgPool(pool) if is_line(&pool.windows) => {
                self.pool(name, &port, &pool.windows, pool.divisor.or(Some(Divisor::Inside)))?
            }
            Op::Resize(resize) if is_last && rank == 3 => {
                self.upsample(&port, resize.sizes.as_deref(), &resize.options)?
            }
            // A dense layer on each frame is a convolution of one tap, whose weight is packed once.
            Op::Linear(_) if !is_last && !has_moving_weights => {
                let Arg::Tensor(weight) = fixed(1) else { return Ok(None) };
                let Some(conv) = Convolution::dense(&weight, fixed(2).tensor())? else {
                    return Ok(None);
                };
                self.slide(&port, conv, &self.shape(index))?
            }
            Op::Conv(conv) | Op::ConvTranspose(conv) => {
                let (Arg::Tensor(weight), false) = (fixed(1), has_moving_weights) else {
                    return Err(refusal(name, "has a weight that depends on the input"));
                };
                let conv = Convolution::new(conv.clone(), &weight, fixed(2).tensor())?;
                self.convolve(&port, conv, &self.shape(index))?
            }
            Op::Sweep(sweep) => self.recur(index, sweep)?,
            Op::Cumsum(cumsum) if is_time(cumsum.axis) => {
                return Err(needs_all("cumsum, or the arange or flip that is made of it,"));
            }
            _ => return Ok(None),
        };
        Ok(Some(port))
    }

    /// The value of a whole size that must not depend on the length.
    fn whole_steady(&mut self, size: &Size) -> Result<Option<i64>> {
        Ok(self.steady(size)?.and_then(|size| size.constant()))
    }

    /// Beside a window, the residual runs early or late, and is added in a signal of its own.
    pub fn convolution(&mut self, index: usize, conv: &Convolution) -> Result<Port> {
        let (inputs, shape) = (self.step(index).inputs.clone(), self.shape(index));
        let unlike =
            || refusal(conv.name(), "is added to something that does not run along time with it");
        let port = self.port(inputs[0]).ok_or_else(unlike)?;
        let Some(residual) = inputs[1] else { return self.convolve(&port, conv.clone(), &shape) };
        let mut port = self.convolve(&port, conv.unclamped(), &shape)?;
        if let Some(other) = self.port(Some(residual))
            && self.add_inside(&port, other, conv.clamp)
        {
            return Ok(port);
        }
        let form = (&shape[..], port.axis, self.step(index).dtype);
        let (sources, other) = match self.port(Some(residual)) {
            Some(other) if other.axis == port.axis => (vec![port, other], Operand::Source),
            None if self.shape(residual)[port.axis] == 1 => {
                (vec![port], Operand::Fixed(self.value(Some(residual))))
            }
            _ => return Err(unlike()),
        };
        let work = elementwise(Pointwise::Add, vec![Operand::Source, other]);
        port = self.add("add", (Timing::Aligned, sources, work), form)?;
        let Some(bounds) = conv.clamp else { return Ok(port) };
        let [low, high] = bounds.map(|bound| Operand::Fixed(Arg::Number(bound.into())));
        let work = elementwise(Pointwise::Clamp, vec![Operand::Source, low, high]);
        self.add("clamp", (Timing::Aligned, vec![port], work), form)
    }

    /// Hands a residual to the convolution that gives `port`, if that reads one frame for each of
    /// its own, and the frames are laid out alike.
    fn add_inside(&mut self, port: &Port, residual: Port, clamp: Option<[f64; 2]>) -> bool {
        let fits = (residual.axis, &residual.layout) == (port.axis, &port.layout)
            && self.signals[residual.signal].frames.size == port.layout.numel()
            && self.trials.iter().all(|lengths| lengths[residual.signal] == lengths[port.signal]);
        let signal = &mut self.signals[port.signal];
        match (&signal.timing, &mut signal.work) {
            (Timing::Window { span: 1, stride: 1, .. }, Work::Conv(conv)) if fits => {
                (signal.timing, conv.clamp) = (Timing::Aligned, clamp);
                signal.sources.push(residual);
                true
            }
            _ => false,
        }
    }

    fn convolve(&mut self, port: &Port, conv: Convolution, shape: &[usize]) -> Result<Port> {
        let (name, is_last) = (&conv.name().to_owned(), port.axis + 1 == port.layout.rank());
        if conv.is_dense {
            return if is_last { Err(needs_all(name)) } else { self.slide(port, conv, shape) };
        }
        if conv.rank() != 1 || !is_last {
            return Err(refusal(name, "is no 1-D convolution along time"));
        }
        let Conv { stride, dilation, padding, output_padding, .. } = &conv.op;
        let reach = (conv.weight.shape()[2] - 1) * dilation[0];
        let sides = match padding {
            _ if output_padding.is_some() => [0.into(), 0.into()],
            ConvPadding::Sides(sides) => sides[0].map(Size::from),
            ConvPadding::Causal => [reach.into(), 0.into()],
            ConvPadding::Same if stride[0] == 1 => [reach / 2, reach - reach / 2].map(Size::from),
            ConvPadding::Same => {
                let past_last_start = (port.length() - 1).modulo(stride[0]);
                let total = (Size::from(reach) - past_last_start).at_least(0);
                [total.clone() / 2, total.clone() - total / 2]
            }
        };
        let padded = match sides == [0.into(), 0.into()] {
            true => port.clone(),
            false => {
                self.pad(&format!("{name} with padding='same' and a stride"), port, sides, zeros())?
            }
        };
        self.slide(&padded, conv, shape)
    }

    /// Runs a 1-D convolution down the image that the frames make. Unless it is transposed, its
    /// padding is left out.
    fn slide(&mut self, port: &Port, mut conv: Convolution, shape: &[usize]) -> Result<Port> {
        let (name, port) = (&conv.name().to_owned(), self.dense(port)?);
        if conv.weight.is_empty() {
            return Err(refusal(name, "has no weights"));
        }
        let Conv { stride, dilation, padding, direct, output_padding, .. } = &mut conv.op;
        let (span, step) =
            (((conv.weight.shape()[2] - 1) * dilation[0] + 1) as i64, stride[0] as i64);
        let timing = match (output_padding, &*padding) {
            (Some(extra), ConvPadding::Sides(sides)) => {
                let crop = [sides[0][0] as i64, sides[0][1] as i64 - extra[0] as i64];
                extra.push(0);
                Timing::Spread { span, stride: step, crop }
            }
            _ => Timing::Window { span, stride: step, padding: 0, ceil_mode: false },
        };
        stride.push(1);
        dilation.push(1);
        // Fast algorithms would mix a frame with others that happen to be in its chunk.
        (*padding, *direct) = (ConvPadding::Sides([[0; 2]; 2].into()), true);
        conv.weight = conv.weight.with_layout(conv.weight.layout.unsqueeze(3));
        (conv.packed, conv.is_dense) = (Arc::default(), false);
        let form = (shape, port.axis, conv.weight.dtype);
        self.add(name, (timing, vec![port], Work::Conv(Box::new(conv))), form)
    }

    /// Adds a signal whose frames are like those of its only source.
    fn reshuffle(&mut self, op: &str, port: &Port, timing: Timing, work: Work) -> Result<Port> {
        let form = (&port.layout.shape[..], port.axis, self.signals[port.signal].frames.dtype());
        self.add(op, (timing, vec![port.clone()], work), form)
    }

    fn pad(
        &mut self,
        op: &str,
        port: &Port,
        [before, after]: [Size; 2],
        work: Work,
    ) -> Result<Port> {
        let late =
            || refusal(op, "pads the start by an amount that depends on the signal's length");
        let before = self.whole_steady(&before)?.ok_or_else(late)?;
        let most = self.tried(&after)?.into_iter().max().unwrap_or(0);
        let margin = [before, most].map(|amount| match work {
            Work::Extend(PadMode::Reflect) if amount > 0 => amount + 1,
            Work::Extend(_) => 1,
            _ => 0,
        });
        self.reshuffle(op, port, Timing::Pad { before, after, margin }, work)
    }

    /// For a reshape that only merges time with the next axis, as sub-pixel upsampling does.
    fn interleave(&mut self, port: &Port, index: usize) -> Result<Option<Port>> {
        let (mut merged, time) = (self.shape(self.step(index).inputs[0].unwrap_or(0)), port.axis);
        let factor = merged.remove(time + 1);
        merged[time] *= factor;
        if factor < 2 || merged != self.shape(index) {
            return Ok(None);
        }
        let part = Port { layout: port.layout.without(&[time + 1]), ..port.clone() };
        let timing = Timing::Spread { span: factor as i64, stride: factor as i64, crop: [0; 2] };
        self.reshuffle("reshape", &part, timing, Work::Unpack(port.layout.strides[time + 1]))
            .map(Some)
    }

    /// A signal between fixed frames.
    fn join(&mut self, port: &Port, index: usize) -> Result<Port> {
        let (inputs, dtype) = (self.step(index).inputs.clone(), self.step(index).dtype);
        let parts: Vec<_> = inputs.split(|&input| self.port(input).is_some()).collect();
        let (&[before, after], true) =
            (&parts[..], self.signals[port.signal].frames.dtype() == dtype)
        else {
            return Err(needs_all("cat along time"));
        };
        let edge = |parts: &[Option<usize>]| -> Result<(Size, Value)> {
            let arrays = parts.iter().filter_map(|&part| self.value(part).tensor().cloned());
            let tensors: Vec<_> = arrays.map(Tensor::from).collect();
            if tensors.is_empty() {
                return Ok((0.into(), Arg::Number(0.into())));
            }
            let joined = Tensor::cat(&tensors, port.axis as isize)?.array();
            Ok((joined.shape()[port.axis].into(), Arg::Tensor(joined)))
        };
        let (before, after) = (edge(before)?, edge(after)?);
        self.pad("cat", port, [before.0, after.0], Work::Edges([before.1, after.1]))
    }

    fn slice(&mut self, port: &Port, span: &Slice) -> Result<Port> {
        let from_start = |bound: &Size| -> Result<Size> {
            match self.tried(bound)? {
                values if values.iter().all(|&value| value >= 0) => Ok(bound.clone()),
                values if values.iter().all(|&value| value < 0) => Ok(port.length() + bound),
                _ => Err(needs_all("slice")),
            }
        };
        let (start, stop) = (from_start(&span.start)?, from_start(&span.stop)?);
        let start = self.whole_steady(&start)?.ok_or_else(|| needs_all("a slice from the end"))?;
        let timing = Timing::Slice { start: start.max(0), stop, step: span.step as i64 };
        self.reshuffle("slice", port, timing, Work::Pick)
    }

    fn pool(
        &mut self,
        op: &str,
        port: &Port,
        windows: &Windows,
        divisor: Option<Divisor>,
    ) -> Result<Port> {
        let settings: &Sliding = windows.sliding().ok_or_else(|| needs_all(op))?;
        let mut steady = |size: &Size| self.whole_steady(size)?.ok_or_else(|| needs_all(op));
        let (kernel, stride) = (steady(&settings.kernel[0])?, steady(&settings.stride[0])?);
        let (padding, dilation) = (settings.padding[0] as i64, settings.dilation[0] as i64);
        let span = (kernel - 1) * dilation + 1;
        let timing = Timing::Window { span, stride, padding, ceil_mode: settings.ceil_mode };
        let port = self.dense(port)?;
        self.reshuffle(op, &port, timing, Work::Pool { dilation, divisor })
    }

    fn upsample(
        &mut self,
        port: &Port,
        sizes: Option<&[Size]>,
        options: &ResizeOptions,
    ) -> Result<Port> {
        let factor = match (sizes, options.scales.as_deref()) {
            (Some([size]), _) => {
                let is_whole = self.whole_steady(&size.modulo(port.length()))? == Some(0);
                self.whole_steady(&(size.clone() / port.length()))?.filter(|_| is_whole)
            }
            (_, Some(&[scale])) => (scale.fract() == 0.0).then_some(scale as i64),
            _ => None,
        };
        let unfit = || {
            let why = "streams only as nearest or linear upsampling by a whole factor, without align_corners";
            refusal("interpolate", why)
        };
        let stride = factor.filter(|_| !options.align_corners).ok_or_else(unfit)?;
        match options.mode {
            ResizeMode::Nearest | ResizeMode::NearestExact => {
                let timing = Timing::Spread { span: stride, stride, crop: [0; 2] };
                self.reshuffle("interpolate", port, timing, Work::Unpack(0))
            }
            ResizeMode::Linear => {
                let sides = [1.into(), 1.into()];
                let padded =
                    self.pad("interpolate", port, sides, Work::Extend(PadMode::Replicate))?;
                let conv = self.triangles(port, stride as usize)?;
                self.slide(&padded, conv, &port.layout.shape)
            }
            ResizeMode::Cubic => Err(unfit()),
        }
    }

    /// Linear upsampling of a signal that has one more frame at each end, as a transposed convolution.
    fn triangles(&self, port: &Port, factor: usize) -> Result<Convolution> {
        let (channels, lead) = (port.layout.shape[1], factor / 2);
        let tap = |tap: usize| 1.0 - ((tap as f64 - lead as f64 + 0.5) / factor as f64 - 0.5).abs();
        let taps: Vec<_> = (0..2 * factor).map(tap).collect();
        let weight: Array = Tensor::from_slice(&taps, &[1, 1, taps.len()])?
            .to(self.signals[port.signal].frames.dtype(), self.program.device)?
            .expanded(&[channels, 1, taps.len()])?
            .contiguous()?
            .array();
        let padding = Padding::Sides([[factor + lead, 2 * factor - lead]]);
        let options = ConvOptions { stride: [factor], padding, dilation: [1], groups: channels };
        Convolution::new(Conv::new(&options, Some([0])), &weight, None)
    }
}
