//! Ops that work along time.

use std::sync::Arc;

use super::build::{Builder, needs_all, refusal};
use super::frames::Port;
use super::stage::{Operand, Work};
use super::timing::Timing;
use crate::backend::{Divisor, Pointwise};
use crate::base::{PadMode, ResizeMode, ResizeOptions, Result};
use crate::graph::conv::Convolution;
use crate::storage::{Array, Input as Value};
use crate::tensor::{
    ConvPadding, ConvSettings, Formula, Instruction, PoolSettings, Size, Span, Tensor,
};

fn length(port: &Port) -> Size {
    Formula::Dim(port.signal, 0).into()
}

fn zeros() -> Work {
    Work::Edges([0, 0].map(|zero| Value::Scalar(zero.into())))
}

impl Builder<'_> {
    /// `None` if the op does not work along time, or cannot.
    pub fn along_time(&mut self, index: usize, op: &Instruction) -> Result<Option<Port>> {
        let (name, inputs) = (op.name(), self.step(index).inputs.clone());
        let Some(port) = inputs.iter().find_map(|&input| self.port(input)) else { return Ok(None) };
        let (time, rank) = (port.axis, port.layout.rank());
        let is_last = time + 1 == rank;
        let port = match op {
            Instruction::Slice(span) if span.axis == time => self.slice(&port, span)?,
            Instruction::Reshape { .. } if !is_last => return self.interleave(&port, index),
            Instruction::Cat { axis } if *axis == time => self.join(&port, index)?,
            Instruction::Unfold { axis, size, step } if *axis == time => {
                let (span, stride) = (*size as i64, *step as i64);
                let timing = Timing::Window { span, stride, padding: 0, ceil_mode: false };
                let (shape, dtype) = (self.shape(index), self.step(index).dtype);
                self.add(&name, (timing, vec![port], Work::Unfold), (&shape, time, dtype))?
            }
            Instruction::Pad { sides, mode, value } if time + sides.len() >= rank => {
                let mut others = sides.clone();
                let own =
                    std::mem::replace(&mut others[time + sides.len() - rank], [0.into(), 0.into()]);
                if own == [0.into(), 0.into()] {
                    return Ok(None);
                }
                if others.iter().flatten().any(|side| *side != 0.into()) {
                    return Err(refusal(
                        "pad",
                        "must extend time and other dimensions in separate calls",
                    ));
                }
                let work = match (mode, op.clone().sizes_mut().get(2 * sides.len())) {
                    (_, Some(Size::Formula(_))) => return Err(needs_all("pad")),
                    (PadMode::Constant, _) => {
                        let value = value.eval(&|_, _| 0)?;
                        Work::Edges([value; 2].map(Value::Scalar))
                    }
                    (PadMode::Circular, _) => return Err(needs_all("circular padding")),
                    _ => Work::Extend(*mode),
                };
                self.pad("pad", &port, own.map(|side| self.over_time(&side)), work)?
            }
            Instruction::MaxPool { settings, indices: false }
                if is_last && settings.kernel.len() == 1 =>
            {
                self.pool(&name, &port, settings, None)?
            }
            Instruction::AvgPool { settings, divisor } if is_last && settings.kernel.len() == 1 => {
                self.pool(&name, &port, settings, Some(*divisor))?
            }
            Instruction::Resize { sizes, options } if is_last && rank == 3 => {
                self.upsample(&port, sizes.as_deref(), options)?
            }
            // A dense layer on each frame is a convolution of one tap, whose weight is packed once.
            Instruction::Linear if !is_last => {
                let [weight, bias] = [1, 2].map(|place| inputs.get(place).copied().flatten());
                let is_signal = [weight, bias].iter().any(|&input| self.port(input).is_some());
                let (Some(Value::Array(weight)), bias) = (self.value(weight), self.value(bias))
                else {
                    return Ok(None);
                };
                match Convolution::dense(&weight, bias.as_ref().and_then(Value::array))? {
                    Some(conv) if !is_signal => self.slide(&port, conv, &self.shape(index))?,
                    _ => return Ok(None),
                }
            }
            Instruction::Conv(_) | Instruction::ConvTranspose { .. } => {
                if inputs[1..].iter().any(|&input| self.port(input).is_some()) {
                    return Err(refusal(&name, "has a weight that depends on the input"));
                }
                let [weight, bias] = [1, 2].map(|place| self.value(*inputs.get(place)?));
                let Some(Value::Array(weight)) = weight else { return Ok(None) };
                let conv = Convolution::new(op, &weight, bias.as_ref().and_then(Value::array))?;
                self.convolve(&port, conv, &self.shape(index))?
            }
            Instruction::Cumsum { axis } if *axis == time => {
                return Err(needs_all("cumsum, or the arange or flip that is made of it,"));
            }
            _ => return Ok(None),
        };
        Ok(Some(port))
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
        let work = Work::Map(Pointwise::Add, vec![Operand::Source, other]);
        port = self.add("add", (Timing::Aligned, sources, work), form)?;
        let Some(bounds) = conv.clamp else { return Ok(port) };
        let [low, high] = bounds.map(|bound| Operand::Fixed(Some(Value::Scalar(bound.into()))));
        let work = Work::Map(Pointwise::Clamp, vec![Operand::Source, low, high]);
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
        let (name, is_last) = (conv.name(), port.axis + 1 == port.layout.rank());
        if conv.is_dense {
            return if is_last { Err(needs_all(name)) } else { self.slide(port, conv, shape) };
        }
        if conv.rank() != 1 || !is_last {
            return Err(refusal(name, "is no 1-D convolution along time"));
        }
        let ConvSettings { stride, dilation, padding, .. } = &conv.settings;
        let reach = (conv.weight.shape()[2] - 1) * dilation[0];
        let sides = match padding {
            _ if conv.output_padding.is_some() => [0.into(), 0.into()],
            ConvPadding::Sides(sides) => sides[0].map(Size::from),
            ConvPadding::Causal => [reach.into(), 0.into()],
            ConvPadding::Same if stride[0] == 1 => [reach / 2, reach - reach / 2].map(Size::from),
            ConvPadding::Same => {
                use Formula::{Div, Lt, Mod, Mul, Sub};
                let past_last_start = Mod(Sub(length(port), 1.into()).into(), stride[0].into());
                let missing = Size::from(Sub(reach.into(), past_last_start.into()));
                let total = Size::from(Mul(Lt(0.into(), missing.clone()).into(), missing));
                let before = Size::from(Div(total.clone(), 2.into()));
                [before.clone(), Sub(total, before).into()]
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
        let (name, port) = (conv.name(), self.dense(port)?);
        if conv.weight.is_empty() {
            return Err(refusal(name, "has no weights"));
        }
        let ConvSettings { stride, dilation, padding, direct, .. } = &mut conv.settings;
        let (span, step) =
            (((conv.weight.shape()[2] - 1) * dilation[0] + 1) as i64, stride[0] as i64);
        let timing = match (&mut conv.output_padding, &*padding) {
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
        (*padding, *direct) = (ConvPadding::Sides(vec![[0; 2]; 2]), true);
        conv.weight = conv.weight.with_layout(conv.weight.layout().unsqueeze(3));
        conv.packed = Arc::default();
        let form = (shape, port.axis, conv.weight.dtype());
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
        let before = self.steady(&before)?.ok_or_else(late)?;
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
            let arrays = parts.iter().filter_map(|&part| self.value(part)?.array().cloned());
            let tensors: Vec<_> = arrays.map(Tensor::from).collect();
            if tensors.is_empty() {
                return Ok((0.into(), Value::Scalar(0.into())));
            }
            let joined = Tensor::cat(&tensors, port.axis as isize)?.array();
            Ok((joined.shape()[port.axis].into(), Value::Array(joined)))
        };
        let (before, after) = (edge(before)?, edge(after)?);
        self.pad("cat", port, [before.0, after.0], Work::Edges([before.1, after.1]))
    }

    fn slice(&mut self, port: &Port, span: &Span) -> Result<Port> {
        let from_start = |bound: &Size| -> Result<Size> {
            let bound = self.over_time(bound);
            match self.tried(&bound)? {
                values if values.iter().all(|&value| value >= 0) => Ok(bound),
                values if values.iter().all(|&value| value < 0) => {
                    Ok(Formula::Add(length(port), bound).into())
                }
                _ => Err(needs_all("slice")),
            }
        };
        let (start, stop) = (from_start(&span.start)?, from_start(&span.stop)?);
        let start = self.steady(&start)?.ok_or_else(|| needs_all("a slice from the end"))?;
        let timing = Timing::Slice { start: start.max(0), stop, step: span.step as i64 };
        self.reshuffle("slice", port, timing, Work::Pick)
    }

    fn pool(
        &mut self,
        op: &str,
        port: &Port,
        settings: &PoolSettings,
        divisor: Option<Divisor>,
    ) -> Result<Port> {
        let steady = |size: &Size| self.steady(&self.over_time(size))?.ok_or_else(|| needs_all(op));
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
                let ratio = |op: fn(Size, Size) -> Formula| {
                    self.steady(&op(self.over_time(size), length(port)).into())
                };
                let is_whole = ratio(Formula::Mod)? == Some(0);
                ratio(Formula::Div)?.filter(|_| is_whole)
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
        let padding = ConvPadding::Sides(vec![[factor + lead, 2 * factor - lead]]);
        let settings = ConvSettings { padding, ..Convolution::unpadded(factor, channels) };
        Convolution::new(
            &Instruction::ConvTranspose { settings, output_padding: vec![0] },
            &weight,
            None,
        )
    }
}
