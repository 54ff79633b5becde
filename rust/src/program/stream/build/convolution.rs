//! Convolutions and dense layers, which become filters.

use super::{Builder, needs_all, number, operand, refusal};
use crate::backend::Pointwise;
use crate::base::{DType, Dims, Layout, PadMode, Result};
use crate::cpu::stream::{Call, Filter, FilterAxis, Geometry, Weights};
use crate::ops::{ConvPadding, Op};
use crate::program::conv::Convolution;
use crate::program::stream::signal::{Port, Routine, Task, Work};
use crate::program::stream::timing::Timing;
use crate::storage::{Array, Out};
use crate::tensor::{Arg, Size, execute};

/// Packed weights, and what they were made from.
#[derive(Clone)]
pub struct Packing {
    weight: Array,
    bias: Option<Array>,
    /// The groups, and whether it is transposed.
    kind: (usize, bool),
    weights: Weights,
}

impl Builder<'_> {
    /// Packs a weight `(rows, columns, taps..)`, unless a pipeline of this model already has.
    pub fn pack(
        &mut self,
        weight: &Array,
        bias: Option<&Array>,
        kind: (usize, bool),
    ) -> Result<Weights> {
        let fits = |known: &&Packing| {
            let has_bias = match (&known.bias, bias) {
                (Some(own), Some(bias)) => own.coincides(bias),
                (own, bias) => own.is_none() && bias.is_none(),
            };
            known.weight.coincides(weight) && has_bias && known.kind == kind
        };
        let sizes = [weight.shape()[0], weight.shape()[1], weight.shape()[2..].iter().product()];
        macro_rules! pack {
            ($make:path) => {{
                let shifts = bias.map(Array::to_values).transpose()?.unwrap_or_default();
                $make(&weight.to_values()?, &shifts, (sizes, kind.0, kind.1))?
            }};
        }
        let weights = match self.packings.iter().chain(self.packed).find(fits) {
            Some(known) => known.weights.clone(),
            None if weight.dtype == DType::F64 => pack!(Weights::double),
            None => pack!(Weights::single),
        };
        let (weight, bias) = (weight.clone(), bias.cloned());
        self.packings.push(Packing { weight, bias, kind, weights: weights.clone() });
        Ok(weights)
    }

    /// Its result may be wider than its input.
    pub fn convolution(
        &mut self,
        conv: &Convolution,
        input: &Port,
        residual: Option<&Port>,
    ) -> Result<Port> {
        let channels = input.rank() - 1 - if conv.is_dense { 0 } else { conv.rank() };
        if input.axis == Some(channels) {
            return Err(needs_all(&self.name));
        }
        if conv.weight.is_empty() {
            return Err(refusal(&self.name, "has no weights"));
        }
        let dtype = if self.has_kernels() { input.dtype.widened() } else { input.dtype };
        let order = Layout::innermost(channels, input.rank());
        let are_adjacent = input.shape()[channels] == 1 || input.layout.strides[channels] == 1;
        let mut input = match are_adjacent && input.dtype == dtype {
            true => input.clone(),
            false => self.copied(input, &order, dtype)?,
        };
        let mut conv = conv.clone();
        let (mut axes, timing) = self.slide(&mut conv, &mut input, channels)?;

        let (rows, columns) = (conv.weight.shape()[0], conv.weight.shape()[1]);
        let (groups, transposed) = (conv.op.groups, conv.op.output_padding.is_some());
        let mut shape: Dims = axes.iter().map(|axis| axis.sizes[1]).collect();
        shape[channels] = if transposed { columns * groups } else { rows };
        let layout = Layout::dense(&shape, &order)?;
        for (index, axis) in axes.iter_mut().enumerate() {
            axis.strides = [input.layout.strides[index], layout.strides[index]];
        }
        axes.remove(channels);
        let time = input.axis.map(|axis| axis - usize::from(axis > channels));

        let (axis, mut inputs) = (input.axis, vec![input]);
        let is_alike =
            |port: &&Port| axis.is_some() && (port.axis, port.shape()) == (axis, &shape[..]);
        if let Some(port) = residual.filter(is_alike) {
            let fills =
                port.running().is_some_and(|signal| self.signals[signal].size == layout.numel());
            inputs.push(if fills {
                self.arranged(port, &order, dtype)?
            } else {
                self.copied(port, &order, dtype)?
            });
        }
        let apart = residual.filter(|_| inputs.len() == 1);
        let later_clamp = conv.clamp.take_if(|_| apart.is_some());
        let routine = if self.has_kernels() {
            let weights = self.pack(&conv.weight, conv.bias.as_ref(), (groups, transposed))?;
            Routine::Cpu(Filter::kernel(&Geometry { axes, time, transposed }, weights, conv.clamp))
        } else {
            let spread = if let Timing::Spread { span, stride, crop } = timing {
                Some([span, stride, crop[0]])
            } else {
                None
            };
            Routine::Ops(Box::new(move |inputs, output, call| {
                launch(&conv, (axis, spread), inputs, output, call)
            }))
        };
        let work = Work::Filter(Task { inputs, output: layout.clone(), routine });
        let mut result = self.add(timing, work, (layout, dtype, axis))?;
        if let Some(other) = apart {
            let (add, operands) =
                (Op::Pointwise(Pointwise::Add.into()), [operand(&result), operand(other)]);
            result = match result.axis.or(other.axis) {
                Some(_) => self.framewise(add, &operands, 0)?,
                None => self.timeless(add, &operands, 0)?,
            };
        }
        match later_clamp {
            Some([low, high]) => {
                self.map(Pointwise::Clamp, &[operand(&result), number(low), number(high)])
            }
            None => Ok(result),
        }
    }

    /// How the filter moves along each axis, apart from the strides in memory, and its timing. The
    /// convolution is left with plain amounts of padding, and none along time unless it is
    /// transposed.
    fn slide(
        &mut self,
        conv: &mut Convolution,
        input: &mut Port,
        channels: usize,
    ) -> Result<(Vec<FilterAxis>, Timing)> {
        let mut axes: Vec<_> =
            input.shape().iter().map(|&size| FilterAxis::plain(size, [0; 2])).collect();
        let mut timing = if input.axis.is_some() { Timing::Aligned } else { Timing::Held };
        let mut all_sides = smallvec::SmallVec::new();
        for (place, axis) in axes.iter_mut().skip(channels + 1).enumerate() {
            let (op, is_time) = (&conv.op, input.axis == Some(channels + 1 + place));
            (axis.kernel, axis.stride, axis.dilation) =
                (conv.weight.shape()[2 + place], op.stride[place], op.dilation[place]);
            let (span, stride) = ((axis.kernel - 1) * axis.dilation + 1, axis.stride);
            let mut sides = match &op.padding {
                ConvPadding::Sides(sides) => sides[place].map(Size::from),
                ConvPadding::Causal => [(span - 1).into(), 0.into()],
                ConvPadding::Same => {
                    let size = if is_time && stride > 1 {
                        Self::length(input)
                    } else {
                        axis.sizes[0].into()
                    };
                    let total = (Size::from(span - 1) - (size - 1).modulo(stride)).at_least(0);
                    [total.clone() / 2, total.clone() - total / 2]
                }
            };
            let extra = op.output_padding.as_ref().map(|extra| extra[place]);
            if is_time && extra.is_none() && (sides[1].has_formula() || !self.has_kernels()) {
                self.name +=
                    if sides[1].has_formula() { " with padding='same' and a stride" } else { "" };
                let amounts = std::mem::replace(&mut sides, [0.into(), 0.into()]);
                *input = self.pad_time(input, amounts, PadMode::Constant, 0.into())?;
            }
            let [before, after] = [sides[0].int()?, sides[1].int()?];
            let (span, stride) = (span as i64, stride as i64);
            let own = match extra {
                Some(extra) => {
                    Timing::Spread { span, stride, crop: [before, after - extra as i64] }
                }
                None => Timing::Window { span, stride, padding: [before, after] },
            };
            axis.padding = before as usize;
            all_sides.push([before as usize, after as usize]);
            match is_time {
                true if [span, stride, before, after] == [1, 1, 0, 0] && extra.is_none() => {}
                true => timing = own,
                false => axis.sizes[1] = own.length(axis.sizes[0] as i64, &[])? as usize,
            }
        }
        if !conv.is_dense {
            // Fast algorithms would mix a frame with others that happen to be in its chunk.
            (conv.op.padding, conv.op.direct) = (ConvPadding::Sides(all_sides), true);
        }
        Ok((axes, timing))
    }
}

/// The form for a GPU. `spread` has the span, the stride and the first crop of a transposed
/// convolution along time.
fn launch(
    conv: &Convolution,
    (time, spread): (Option<usize>, Option<[i64; 3]>),
    inputs: &[Array],
    output: &Array,
    Call { frames, window, .. }: &Call,
) -> Result<()> {
    let along_time = |array: &Array| {
        let mut axes = Layout::row_major(array.rank());
        axes.swap(0, time.map_or(0, |time| time + 1));
        array.with_layout(array.layout.permute(&axes[1..]))
    };
    let mut conv = conv.clone();
    // The window spreads further than the new frames, and cropping leaves the rest undone.
    if let (Some([span, stride, crop]), ConvPadding::Sides(sides), Some(extra)) =
        (spread, &mut conv.op.padding, &mut conv.op.output_padding)
    {
        let place = time.unwrap_or(0) + sides.len() + 1 - output.rank();
        let beyond = (window.end - 1) * stride + span - (frames.end + crop);
        sides[place] =
            [(frames.start + crop - window.start * stride) as usize, beyond.max(0) as usize];
        extra[place] = (-beyond).max(0) as usize;
    }
    let mut inputs = inputs.iter().map(along_time).map(Arg::Tensor).collect();
    Out(&along_time(output)).copy_from(&execute(&mut conv, &mut inputs)?[0])
}
