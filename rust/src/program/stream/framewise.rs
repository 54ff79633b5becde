//! Ops whose frames each come from the same frame of their inputs, or from nothing.

use super::build::{Builder, needs_all, needs_length, refusal};
use super::frames::Port;
use super::stage::{Operand, Work};
use super::timing::Timing;
use crate::base::{DType, Result, Spec};
use crate::ops::{Op, Windows};
use crate::tensor::{Arg, Output, Size};

/// In these methods, the sizes of an op are in terms of the signals' lengths.
impl Builder<'_> {
    /// For an op that reads no signal. It gives one if it repeats something to a signal's length.
    pub fn fill(&mut self, index: usize, mut op: Op) -> Result<Option<Port>> {
        let mut lengths = vec![];
        for (axis, size) in op.sizes().into_iter().enumerate() {
            if self.as_in_example(size)?.is_none() {
                lengths.push((axis, size.clone()));
            }
        }
        let Some((axis, length)) = lengths.pop() else { return Ok(None) };
        let (shape, dtype) = (self.shape(index), self.step(index).dtype);
        let (Op::Full(_) | Op::Expand(_), Arg::Tensor(example)) = (&op, self.value(Some(index)))
        else {
            return Err(needs_length());
        };
        if !lengths.is_empty() || axis >= shape.len() || shape[axis] == 0 {
            return Err(needs_all(op.name()));
        }
        let frame = Arg::Tensor(example.with_layout(example.layout.slice(axis, 0, 1, 1)));
        let stage = (Timing::Filled(length), vec![], Work::Fill(frame));
        self.add(op.name(), stage, (&shape, axis, dtype)).map(Some)
    }

    pub fn framewise(&mut self, index: usize, mut op: Op) -> Result<Port> {
        let (name, inputs) = (op.name().to_owned(), self.step(index).inputs.clone());
        let sources: Vec<_> = inputs.iter().filter_map(|&input| self.port(input)).collect();
        let axis = self.time_axis(index, &op, &sources).ok_or_else(|| needs_all(&name))?;
        let (mut shape, dtype) = (self.shape(index), self.step(index).dtype);
        shape[axis] = 1;

        let is_shape = matches!(op, Op::Reshape(_) | Op::Expand(_));
        for (place, size) in op.sizes().into_iter().enumerate() {
            let steady =
                if is_shape && place == axis { Some(1.into()) } else { self.as_in_example(size)? };
            *size = steady.ok_or_else(|| needs_all(&name))?;
        }
        if let Some(view) = self.view(&mut op, &sources[0], axis)? {
            return Ok(view);
        }

        let operand = |&input: &Option<usize>| match self.port(input) {
            Some(_) => Operand::Source,
            None => Operand::Fixed(self.value(input)),
        };
        let work = match op {
            Op::Cast(_) => Work::Pick,
            op => Work::Apply(op, self.step(index).result, inputs.iter().map(operand).collect()),
        };
        self.add(&name, (Timing::Aligned, sources, work), (&shape, axis, dtype))
    }

    /// The same frames, filling a signal of their own in row-major order.
    pub fn dense(&mut self, port: &Port) -> Result<Port> {
        let frames = &self.signals[port.signal].frames;
        if port.layout.is_contiguous() && port.layout.numel() == frames.size {
            return Ok(port.clone());
        }
        let form: (_, _, DType) = (&port.layout.shape[..], port.axis, frames.dtype());
        self.add("copy", (Timing::Aligned, vec![port.clone()], Work::Pick), form)
    }

    /// For an op that only shows its input's frames in another way.
    fn view(&mut self, op: &mut Op, source: &Port, axis: usize) -> Result<Option<Port>> {
        use Op::{Expand, Permute, Reshape, Select, Slice, Unfold};
        if !matches!(op, Reshape(_) | Permute(_) | Expand(_) | Slice(_) | Select(_) | Unfold(_)) {
            return Ok(None);
        }
        let (dtype, device) = (self.signals[source.signal].frames.dtype(), self.program.device);
        let mut shown = |port: &Port| -> Result<Option<Port>> {
            let frame = Spec { layout: port.layout.clone(), dtype, device };
            Ok(match op.infer(&[Arg::Tensor(&frame)].into_iter().collect())?.remove(0) {
                Output::View(layout) => Some(Port { signal: port.signal, axis, layout }),
                _ => None,
            })
        };
        match shown(source)? {
            None => shown(&self.dense(source)?)?
                .ok_or_else(|| refusal("reshape", "changes a frame"))
                .map(Some),
            view => Ok(view),
        }
    }

    /// Where time is in the result, unless the op mixes frames.
    fn time_axis(&self, index: usize, op: &Op, sources: &[Port]) -> Option<usize> {
        let (inputs, shape) = (&self.step(index).inputs, self.shape(index));
        let (time, rank) = (sources[0].axis, sources[0].layout.rank());
        let only_first = sources.len() == 1 && self.port(inputs[0]).is_some();
        let all_alike = sources.len() == inputs.len() && sources.iter().all(|s| s.axis == time);
        // Counted from the end, as broadcasting does.
        let aligned = (time + shape.len()).checked_sub(rank);
        let keep_if = |holds: bool| holds.then_some(time);
        let across = |axis: isize| keep_if(axis != time as isize && all_alike);
        let unpooled = |windows: &Windows| {
            let own = windows.sliding()?;
            let place = (time + own.kernel.len()).checked_sub(rank);
            keep_if(place.is_none_or(|i| [&own.kernel[i], &own.stride[i]] == [&Size::from(1); 2]))
        };
        match op {
            Op::Pointwise(_) => {
                let broadcasts = |&input: &usize| {
                    let own = self.shape(input);
                    let axis = (own.len() + time).checked_sub(rank);
                    match self.port(Some(input)) {
                        Some(port) => axis == Some(port.axis),
                        None => axis.is_none_or(|axis| own[axis] == 1),
                    }
                };
                aligned.filter(|_| inputs.iter().flatten().all(broadcasts))
            }
            Op::Cast(_) => Some(time),
            Op::Expand(_) => aligned,
            Op::Permute(op) => op.axes.iter().position(|&axis| axis == time as isize),
            Op::Reshape(op) => {
                let before = self.shape(inputs[0]?);
                let outer: usize = before[..time].iter().product();
                let fits = |&axis: &usize| {
                    shape[axis] == before[time] && shape[..axis].iter().product::<usize>() == outer
                };
                // A signal of one frame fits several axes.
                let is_fixed =
                    |&axis: &usize| op.sizes[axis].constant().is_some_and(|size| size != -1);
                (0..shape.len()).filter(fits).min_by_key(is_fixed)
            }
            Op::Reduce(op) => {
                let dropped =
                    op.axes.iter().filter(|&&axis| !op.keep && axis < time as isize).count();
                (!op.axes.is_empty() && !op.axes.contains(&(time as isize))).then(|| time - dropped)
            }
            Op::Select(op) => {
                across(op.axis).map(|time| time - usize::from(op.axis < time as isize))
            }
            Op::Slice(op) => across(op.axis),
            Op::Overwrite(op) => across(op.0.axis),
            Op::Softmax(op) => across(op.axis),
            Op::Fourier(_) => aligned.filter(|_| {
                time + 1 < rank
                    && sources.len() == inputs.iter().flatten().count()
                    && sources.iter().all(|source| source.axis == time)
            }),
            Op::Cumsum(op) => across(op.axis),
            Op::Argsort(op) => across(op.axis),
            Op::Unfold(op) => across(op.axis),
            Op::Cat(op) => across(op.axis),
            Op::Gather(op) => across(op.axis),
            Op::Scatter(op) => across(op.axis),
            Op::IndexSelect(op) if only_first => keep_if(op.0.axis != time as isize),
            Op::IndexSelect(op) => (sources.len() == 1).then_some(op.0.axis as usize),
            Op::Pad(op) => {
                let own = (time + op.sides.len()).checked_sub(rank).map(|place| &op.sides[place]);
                keep_if(own.is_none_or(|sides| *sides == [0, 0].map(Size::from)))
            }
            Op::BatchNorm(_) => keep_if(only_first && time != 1 && inputs.get(3)?.is_some()),
            Op::GroupNorm(_) => keep_if(only_first && time == 0),
            Op::LayerNorm(op) => keep_if(only_first && time + op.axes? < rank),
            Op::Linear(_) | Op::Matmul(_) if only_first => {
                keep_if(time + 1 < rank && self.shape(inputs[1]?).len() <= 2)
            }
            Op::Matmul(_) => keep_if(
                sources.len() == 1
                    && time + 1 == rank
                    && self.shape(inputs[0]?).len() == 2
                    && rank > 1,
            ),
            Op::MaxPool(op) if self.step(index).dtype.is_float() => unpooled(&op.windows),
            Op::AvgPool(op) => unpooled(&op.windows),
            _ => None,
        }
    }
}
