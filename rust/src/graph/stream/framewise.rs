//! Ops whose frames each come from the same frame of their inputs, or from nothing.

use super::build::{Builder, needs_all, refusal};
use super::frames::Port;
use super::stage::{Operand, Work};
use super::timing::Timing;
use crate::base::{DType, Layout, Result};
use crate::graph::eval::Call;
use crate::storage::Input as Value;
use crate::tensor::{Instruction, Size};

impl Builder<'_> {
    /// For an op that reads no signal. It gives one if it repeats something to a signal's length.
    pub fn fill(&mut self, index: usize, op: &Instruction) -> Result<Option<Port>> {
        let (name, mut op) = (op.name(), op.clone());
        let mut lengths = vec![];
        for (axis, size) in op.sizes_mut().into_iter().enumerate() {
            let size = self.over_time(size);
            if self.steady(&size)?.is_none() {
                lengths.push((axis, size));
            }
        }
        let Some((axis, length)) = lengths.pop() else { return Ok(None) };
        let (shape, dtype) = (self.shape(index), self.step(index).dtype);
        let (Instruction::Full { .. } | Instruction::Expand { .. }, Some(Value::Array(example))) =
            (op, self.value(Some(index)))
        else {
            return Err(needs_all("an op on the length, such as x / x.shape[-1],"));
        };
        if !lengths.is_empty() || axis >= shape.len() || shape[axis] == 0 {
            return Err(needs_all(&name));
        }
        let frame = Value::Array(example.with_layout(example.layout().slice(axis, 0, 1, 1)));
        let stage = (Timing::Filled(length), vec![], Work::Fill(frame));
        self.add(&name, stage, (&shape, axis, dtype)).map(Some)
    }

    pub fn framewise(&mut self, index: usize, op: &Instruction) -> Result<Port> {
        let (name, inputs) = (op.name(), self.step(index).inputs.clone());
        let sources: Vec<_> = inputs.iter().filter_map(|&input| self.port(input)).collect();
        let axis = self.time_axis(index, op, &sources).ok_or_else(|| needs_all(&name))?;
        let (mut shape, dtype) = (self.shape(index), self.step(index).dtype);
        shape[axis] = 1;

        let mut op = op.clone();
        let is_shape = matches!(op, Instruction::Reshape { .. } | Instruction::Expand { .. });
        for (place, size) in op.sizes_mut().into_iter().enumerate() {
            let steady = if is_shape && place == axis {
                Some(1)
            } else {
                self.steady(&self.over_time(size))?
            };
            *size = Size::Fixed(steady.ok_or_else(|| needs_all(&name))?);
        }
        if let Some(view) = self.view(&op, &sources[0], &shape, axis)? {
            return Ok(view);
        }

        let operand = |&input: &Option<usize>| match self.port(input) {
            Some(_) => Operand::Source,
            None => Operand::Fixed(self.value(input)),
        };
        let operands = inputs.iter().map(operand).collect();
        let has_dtype = |&input: &Option<usize>| {
            self.value(input).as_ref().and_then(Value::array).is_none_or(|x| x.dtype() == dtype)
        };
        let work = match op {
            Instruction::Pointwise { name } if dtype.is_float() && inputs.iter().all(has_dtype) => {
                Work::Map(name, operands)
            }
            Instruction::Cat { axis } => Work::Cat(axis),
            Instruction::Cast => Work::Pick,
            op => Work::Other(op, operands),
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
    fn view(
        &mut self,
        op: &Instruction,
        source: &Port,
        shape: &[usize],
        axis: usize,
    ) -> Result<Option<Port>> {
        let (mut signal, mut layout) = (source.signal, source.layout.clone());
        match op {
            Instruction::Reshape { .. } => {
                if layout.reshape(shape).is_none() {
                    Port { signal, layout, .. } = self.dense(source)?;
                }
                layout =
                    layout.reshape(shape).ok_or_else(|| refusal("reshape", "changes a frame"))?;
            }
            Instruction::Permute { .. }
            | Instruction::Expand { .. }
            | Instruction::Slice(_)
            | Instruction::Select { .. }
            | Instruction::Unfold { .. } => {
                let frames = &self.signals[signal].frames;
                let (dtype, device) = (frames.dtype(), self.program.device);
                let frame = crate::storage::Array::empty(
                    Layout::contiguous(&[frames.size])?,
                    dtype,
                    device,
                )?;
                let inputs = [Some(Value::Array(frame.with_layout(layout.clone())))];
                let shown = Call { inputs: &inputs, dim: &|_, _| 0, dtype, device }.eval(op)?;
                layout = shown.array().map_or(layout, |array| array.layout().clone());
            }
            _ => return Ok(None),
        }
        Ok(Some(Port { signal, axis, layout }))
    }

    /// Where time is in the result, unless the op mixes frames.
    fn time_axis(&self, index: usize, op: &Instruction, sources: &[Port]) -> Option<usize> {
        use Instruction as I;
        let (inputs, shape) = (&self.step(index).inputs, self.shape(index));
        let (time, rank) = (sources[0].axis, sources[0].layout.rank());
        let only_first = sources.len() == 1 && self.port(inputs[0]).is_some();
        let all_alike = sources.len() == inputs.len() && sources.iter().all(|s| s.axis == time);
        // Counted from the end, as broadcasting does.
        let aligned = (time + shape.len()).checked_sub(rank);
        let keep_if = |holds: bool| holds.then_some(time);
        match op {
            I::Pointwise { .. } => {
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
            I::Cast => Some(time),
            I::Expand { .. } => aligned,
            I::Permute { axes } => axes.iter().position(|&axis| axis == time),
            I::Reshape { sizes } => {
                let before = self.shape(inputs[0]?);
                let outer: usize = before[..time].iter().product();
                let fits = |&axis: &usize| {
                    shape[axis] == before[time] && shape[..axis].iter().product::<usize>() == outer
                };
                // A signal of one frame fits several axes.
                let is_fixed = |&axis: &usize| {
                    sizes[axis] != Size::Fixed(-1) && self.over_time(&sizes[axis]).dims().is_empty()
                };
                (0..shape.len()).filter(fits).min_by_key(is_fixed)
            }
            I::Reduce { axes, keep, .. } => {
                let dropped = axes.iter().filter(|&&axis| !keep && axis < time).count();
                (!axes.is_empty() && !axes.contains(&time)).then(|| time - dropped)
            }
            I::Select { axis, .. } => (*axis != time).then(|| time - usize::from(*axis < time)),
            I::Slice(span) => keep_if(span.axis != time),
            I::Overwrite(span) => keep_if(span.axis != time && all_alike),
            I::Softmax { axis, .. }
            | I::Cumsum { axis }
            | I::Argsort { axis, .. }
            | I::Unfold { axis, .. }
            | I::Cat { axis }
            | I::Gather { axis }
            | I::Scatter { axis, .. } => keep_if(*axis != time && all_alike),
            I::IndexSelect { axis } if only_first => keep_if(*axis != time),
            I::IndexSelect { axis } => (sources.len() == 1).then_some(*axis),
            I::Pad { sides, .. } => {
                let own = (time + sides.len()).checked_sub(rank).map(|place| &sides[place]);
                keep_if(own.is_none_or(|sides| *sides == [Size::Fixed(0), Size::Fixed(0)]))
            }
            I::BatchNorm { .. } => keep_if(only_first && time != 1 && inputs.get(3)?.is_some()),
            I::GroupNorm { .. } => keep_if(only_first && time == 0),
            I::LayerNorm { axes, .. } => keep_if(only_first && time + axes < rank),
            I::Linear | I::Matmul if only_first => {
                keep_if(time + 1 < rank && self.shape(inputs[1]?).len() <= 2)
            }
            I::Matmul => keep_if(
                sources.len() == 1
                    && time + 1 == rank
                    && self.shape(inputs[0]?).len() == 2
                    && rank > 1,
            ),
            I::MaxPool { settings, indices: false } | I::AvgPool { settings, .. } => {
                let own = (time + settings.kernel.len()).checked_sub(rank);
                let is_unit = |size: &Size| *size == Size::Fixed(1);
                keep_if(
                    own.is_none_or(|i| {
                        is_unit(&settings.kernel[i]) && is_unit(&settings.stride[i])
                    }),
                )
            }
            _ => None,
        }
    }
}
