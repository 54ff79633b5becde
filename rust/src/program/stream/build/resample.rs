//! Ops that treat each of the last axes by itself, one of which may be time: padding, pools and
//! resizing.

use super::primitives::wide;
use super::{Argument, Builder, needs_all, number, operand, optional, port, refusal};
use crate::backend::{Divisor, Pointwise, Reduction};
use crate::base::{
    ConvOptions, DType, Layout, PadMode, Padding, ResizeMode, Result, Scalar, tabulate,
};
use crate::ops::{Conv, Op, Pad, Resize, Windows};
use crate::program::conv::Convolution;
use crate::program::stream::signal::{Port, Work};
use crate::program::stream::timing::Timing;
use crate::tensor::{Size, Tensor, apply};

/// For each position of a result, the positions that it is made from, with their weights.
type Table = Vec<Vec<(usize, f64)>>;

/// The windows of a pool along one axis.
#[derive(Clone, Copy)]
struct Slide {
    kernel: usize,
    stride: usize,
    dilation: usize,
    padding: usize,
    ceil_mode: bool,
}

impl Slide {
    fn span(&self) -> usize {
        (self.kernel - 1) * self.dilation + 1
    }

    /// How many windows an axis of this size has.
    fn count(&self, size: Size) -> Size {
        let spare = if self.ceil_mode { self.stride - 1 } else { 0 };
        let fitting = (size.clone() + (2 * self.padding + spare) - self.span()) / self.stride + 1;
        let starting = (size + (self.padding + self.stride - 1)) / self.stride;
        fitting.clone() - (fitting - starting).at_least(0)
    }
}

/// In these methods, the sizes of an op are in terms of the signals' lengths.
impl Builder<'_> {
    /// `None` for an op of another kind. Convolutions treat all their axes at once.
    pub fn on_axes(
        &mut self,
        op: &Op,
        operands: &[Argument],
        result: usize,
    ) -> Result<Option<Port>> {
        let input = port(operands, 0)?;
        Ok(Some(match op {
            Op::Pad(pad) => self.pad(input, pad)?,
            Op::MaxPool(pool) | Op::AdaptiveMaxPool(pool)
                if result == usize::from(pool.indices) =>
            {
                self.pool(input, &pool.windows, None)?
            }
            Op::AvgPool(pool) | Op::AdaptiveAvgPool(pool) => {
                self.pool(input, &pool.windows, pool.divisor.or(Some(Divisor::Inside)))?
            }
            Op::Resize(resize) => self.resize(input, resize)?,
            Op::Conv(conv) | Op::ConvTranspose(conv) => {
                let bias = optional(operands, 2).map(Port::constant);
                let (Some(weight), None | Some(Some(_))) = (port(operands, 1)?.constant(), &bias)
                else {
                    return Err(refusal(&self.name, "has a weight that depends on the input"));
                };
                let conv = Convolution::new(conv.clone(), &weight, bias.flatten().as_ref())?;
                self.convolution(&conv, input, None)?
            }
            _ => return Ok(None),
        }))
    }

    /// A size of another axis than time, or a setting.
    fn fixed_size(&mut self, size: &Size) -> Result<i64> {
        self.as_in_example(size)?
            .and_then(|size| size.constant())
            .ok_or_else(|| needs_all(&self.name))
    }

    fn pad(&mut self, port: &Port, Pad { sides, mode, value }: &Pad) -> Result<Port> {
        let value = self.as_in_example(value)?.ok_or_else(|| needs_all("pad"))?.value();
        let mut result = port.clone();
        for (axis, [before, after]) in (port.rank() - sides.len()..).zip(sides) {
            if Some(axis) == port.axis {
                result = self.pad_time(&result, [before.clone(), after.clone()], *mode, value)?;
                continue;
            }
            let amounts = [self.fixed_size(before)?, self.fixed_size(after)?];
            result = match mode {
                _ if amounts == [0; 2] => result,
                PadMode::Constant => self.pad_constant(&result, axis, amounts, value)?,
                _ => {
                    // The op itself says where each element comes from.
                    let positions =
                        Tensor::arange(0, port.shape()[axis] as i64, 1, DType::I64, self.device)?;
                    let pad =
                        Pad { sides: vec![amounts.map(Size::from)], mode: *mode, value: 0.into() };
                    let positions = apply(pad, &[(&positions).into()])?;
                    self.index_select(&result, axis, &Port::fixed(&positions.array())?)?
                }
            };
        }
        Ok(result)
    }

    fn pad_constant(
        &mut self,
        port: &Port,
        axis: usize,
        [before, after]: [i64; 2],
        value: Scalar,
    ) -> Result<Port> {
        let (mut shape, size) = (port.layout.shape.clone(), port.shape()[axis] as i64);
        shape[axis] = (before + size + after) as usize;
        let (layout, value) =
            (Layout::dense(&shape, &port.layout.order())?, self.scalar(value, port.dtype)?);
        let [start, end] =
            [before, before + size].map(|at| at.clamp(0, shape[axis] as i64) as usize);
        if start == end {
            // Nothing of the input is left, but reading it gives the result its timing. The value
            // then overwrites that copy.
            let first = port.with_layout(port.layout.slice(axis, 0, 1, 1));
            let copies = [&first, &value].map(|from| self.copy(from, &layout, port.dtype));
            return self.aligned(copies.into_iter().collect::<Result<_>>()?, layout, port.dtype);
        }
        let kept = port.with_layout(port.layout.slice(
            axis,
            (start as i64 - before) as usize,
            end - start,
            1,
        ));
        let mut tasks = vec![];
        for (from, part) in [(&kept, start..end), (&value, 0..start), (&value, end..shape[axis])] {
            if !part.is_empty() {
                tasks.push(self.copy(
                    from,
                    &layout.slice(axis, part.start, part.len(), 1),
                    port.dtype,
                )?);
            }
        }
        self.aligned(tasks, layout, port.dtype)
    }

    /// Makes each position along an axis the largest or the weighted sum of some others.
    fn blend(&mut self, port: &Port, axis: usize, table: &Table, op: Reduction) -> Result<Port> {
        let (size, taps) =
            (port.shape()[axis], table.iter().map(Vec::len).max().unwrap_or(0).max(1));
        // Short rows are filled up from one more position, which changes no result.
        let source = match table.iter().any(|row| row.len() < taps) {
            true => self.pad_constant(port, axis, [0, 1], neutral(op))?,
            false => port.clone(),
        };
        let entry = |at: usize| {
            table[at % table.len()].get(at / table.len()).copied().unwrap_or((size, 1.0))
        };
        let (positions, weights): (Vec<_>, Vec<_>) =
            (0..taps * table.len()).map(entry).map(|(at, weight)| (at as i64, weight)).unzip();
        // The taps are a new first axis.
        let mut spread = vec![1; port.rank() + 1];
        (spread[0], spread[axis + 1]) = (taps, table.len());
        let mut shape = [&[taps], source.shape()].concat();
        let source = self.broadcast(&source, &shape)?;
        shape[axis + 1] = table.len();
        let positions =
            Port::fixed(&Tensor::from_slice(&positions, &spread)?.to_device(self.device)?.array())?;
        let order: Vec<_> =
            [0].into_iter().chain(port.layout.order().iter().map(|axis| axis + 1)).collect();
        let mut result =
            self.gather(&source, axis + 1, &self.broadcast(&positions, &shape)?, &order)?;
        if weights.iter().any(|&weight| weight != 1.0) {
            let weights =
                Tensor::from_slice(&weights, &spread)?.to(wide(port.dtype), self.device)?;
            result = self.map(
                Pointwise::Mul,
                &[operand(&result), operand(&Port::fixed(&weights.array())?)],
            )?;
        }
        if taps > 1 {
            result = self.reduce(op, &result, &[0])?;
        }
        Ok(result.with_layout(result.layout.without(&[0])))
    }

    /// A max pool has no divisor.
    fn pool(&mut self, port: &Port, windows: &Windows, divisor: Option<Divisor>) -> Result<Port> {
        let op = if divisor.is_some() { Reduction::Sum } else { Reduction::Max };
        let weighted = |positions: Vec<usize>, padded: usize| {
            let weight = match divisor {
                Some(Divisor::Inside) => 1.0 / positions.len() as f64,
                Some(Divisor::Padded) => 1.0 / padded as f64,
                _ => 1.0,
            };
            positions.into_iter().map(|at| (at, weight)).collect()
        };
        let mut result = port.clone();
        for (place, axis) in (port.rank() - windows.rank()..port.rank()).enumerate() {
            let (size, is_time) = (port.shape()[axis], Some(axis) == port.axis);
            let table: Table = match windows {
                Windows::Adaptive { sizes } if is_time => {
                    match self.whole_steady(&(sizes[place].clone() - Self::length(port)))? {
                        Some(0) => continue,
                        _ => return Err(needs_all(&self.name)),
                    }
                }
                Windows::Adaptive { sizes } => {
                    let count = self.fixed_size(&sizes[place])? as usize;
                    let window = |at: usize| at * size / count..((at + 1) * size).div_ceil(count);
                    (0..count).map(|at| weighted(window(at).collect(), window(at).len())).collect()
                }
                Windows::Sliding(own) => {
                    let slide = Slide {
                        kernel: self.fixed_size(&own.kernel[place])? as usize,
                        stride: self.fixed_size(&own.stride[place])? as usize,
                        dilation: own.dilation[place],
                        padding: own.padding[place],
                        ceil_mode: own.ceil_mode,
                    };
                    if [slide.kernel, slide.stride] == [1, 1] {
                        continue;
                    }
                    if is_time {
                        result = self.pool_time(&result, slide, op, divisor)?;
                        continue;
                    }
                    let window = |at: usize| {
                        let taps =
                            (0..slide.kernel).map(|tap| at * slide.stride + tap * slide.dilation);
                        let inside = taps.filter_map(|at| at.checked_sub(slide.padding));
                        let padded = slide.kernel.min(size + 2 * slide.padding - at * slide.stride);
                        weighted(inside.filter(|&at| at < size).collect(), padded)
                    };
                    (0..slide.count(size.into()).int()? as usize).map(window).collect()
                }
            };
            result = self.blend(&result, axis, &table, op)?;
        }
        match divisor {
            Some(Divisor::Fixed(count)) => {
                self.map(Pointwise::Div, &[operand(&result), number(count)])
            }
            _ => Ok(result),
        }
    }

    fn pool_time(
        &mut self,
        port: &Port,
        slide: Slide,
        op: Reduction,
        divisor: Option<Divisor>,
    ) -> Result<Port> {
        let (length, padding) = (Self::length(port), Size::from(slide.padding));
        let overhang = match slide.ceil_mode {
            true => {
                (slide.count(length.clone()) - 1) * slide.stride + slide.span()
                    - &length
                    - 2 * slide.padding
            }
            false => 0.into(),
        };
        let (overhang, margins) = (overhang.at_least(0), [padding.clone(), padding.clone()]);
        let sides = [padding.clone(), padding + &overhang];
        let fold = |builder: &mut Self, port: &Port, sides: [Size; 2]| -> Result<Port> {
            let padded = builder.pad_time(port, sides, PadMode::Constant, neutral(op))?;
            let (taps, mut order) = (port.rank(), port.layout.order());
            order.insert(0, taps);
            let windows =
                builder.unfold(&padded, [slide.kernel, slide.stride, slide.dilation], &order)?;
            let folded = builder.reduce(op, &windows, &[taps])?;
            Ok(folded.with_layout(folded.layout.without(&[taps])))
        };
        let result = fold(self, port, sides.clone())?;
        let counts = match divisor {
            None | Some(Divisor::Fixed(_)) => return Ok(result),
            Some(Divisor::Padded) if !slide.ceil_mode => number(slide.kernel),
            Some(_) if slide.padding == 0 && !slide.ceil_mode => number(slide.kernel),
            // The same sums of a signal of ones count the elements of each window.
            Some(divisor) => {
                let (one, layout) =
                    (self.scalar(1.into(), result.dtype)?, Layout::contiguous(&[1])?);
                let work = Work::Aligned(vec![self.copy(&one, &layout, one.dtype)?]);
                let ones = self.add(Timing::Filled(length), work, (layout, one.dtype, Some(0)))?;
                operand(&match divisor {
                    Divisor::Padded => {
                        let ones = self.pad_time(&ones, margins, PadMode::Constant, 1.into())?;
                        fold(self, &ones, [0.into(), overhang])?
                    }
                    _ => fold(self, &ones, sides)?,
                })
            }
        };
        self.map(Pointwise::Div, &[operand(&result), counts])
    }

    fn resize(&mut self, port: &Port, op: &Resize) -> Result<Port> {
        let mut result = port.clone();
        for (place, axis) in (2..port.rank()).enumerate() {
            let mut own = op.clone();
            own.sizes =
                op.sizes.as_ref().map(|sizes| sizes[place..=place].iter().cloned().collect());
            own.options.scales = op.options.scales.as_ref().map(|scales| vec![scales[place]]);
            if Some(axis) == port.axis {
                result = self.upsample(&result, &own)?;
                continue;
            }
            for size in own.sizes.iter_mut().flatten() {
                *size = self.fixed_size(size)?.into();
            }
            let table = table_of(&own, port.shape()[axis])?;
            let is_same = table.len() == port.shape()[axis]
                && (0..).zip(&table).all(|(at, row)| *row == [(at, 1.0)]);
            if !is_same {
                result = self.blend(&result, axis, &table, Reduction::Sum)?;
            }
        }
        Ok(result)
    }

    /// `op` is for the time axis alone.
    fn upsample(&mut self, port: &Port, op: &Resize) -> Result<Port> {
        let factor = match (op.sizes.as_deref(), op.options.scales.as_deref()) {
            (Some([size]), _) => {
                let factor = self.tried(&(size.clone() / Self::length(port)))?[0];
                let excess = self.whole_steady(&(size.clone() - Self::length(port) * factor))?;
                (excess == Some(0)).then_some(factor as usize)
            }
            (_, Some(&[scale])) => (scale.fract() == 0.0).then_some(scale as usize),
            _ => None,
        };
        match (factor, op.options.mode) {
            (Some(1), _) => Ok(port.clone()),
            (Some(factor @ 2..), ResizeMode::Nearest | ResizeMode::NearestExact) => {
                self.unpack(&self.broadcast(port, &[&[factor], port.shape()].concat())?)
            }
            (Some(factor @ 2..), ResizeMode::Linear) if !op.options.align_corners => {
                let padded =
                    self.pad_time(port, [1.into(), 1.into()], PadMode::Replicate, 0.into())?;
                let padded = self.cast(&padded, wide(port.dtype))?;
                let channels =
                    Port { axis: Some(2), ..self.reshaped(&padded, &[1, port.layout.numel(), 1])? };
                let result =
                    self.convolution(&self.triangles(&channels, factor)?, &channels, None)?;
                Ok(Port { axis: port.axis, ..self.reshaped(&result, port.shape())? })
            }
            _ => Err(refusal(
                "interpolate",
                "streams only as nearest or linear upsampling of time by a whole factor, without \
                 align_corners",
            )),
        }
    }

    /// Linear upsampling of a signal that has one more frame at each end, as a transposed
    /// convolution.
    fn triangles(&self, port: &Port, factor: usize) -> Result<Convolution> {
        let (channels, lead) = (port.shape()[1], factor / 2);
        let tap = |tap: usize| 1.0 - ((tap as f64 - lead as f64 + 0.5) / factor as f64 - 0.5).abs();
        let taps = tabulate(factor.saturating_mul(2), tap)?;
        let weight = Tensor::from_slice(&taps, &[1, 1, taps.len()])?
            .to(port.dtype, self.device)?
            .expanded(&[channels, 1, taps.len()])?
            .contiguous()?
            .array();
        let padding = Padding::Sides([[factor + lead, 2 * factor - lead]]);
        let options = ConvOptions { stride: [factor], padding, dilation: [1], groups: channels };
        Convolution::new(Conv::new(&options, Some([0])), &weight, None)
    }
}

fn neutral(op: Reduction) -> Scalar {
    if op == Reduction::Max { f64::NEG_INFINITY.into() } else { 0.into() }
}

/// The weights of a resize of one axis, from what it makes of each single 1 among zeros.
fn table_of(op: &Resize, size: usize) -> Result<Table> {
    const AT_ONCE: usize = 64;
    let mut table = Table::new();
    for first in (0..size).step_by(AT_ONCE) {
        let count = AT_ONCE.min(size - first);
        let ones: Vec<_> =
            (0..count * size).map(|at| f64::from(at % size == first + at / size)).collect();
        let responses =
            apply(op.clone(), &[(&Tensor::from_slice(&ones, &[1, count, size])?).into()])?;
        let len = responses.shape()[2];
        table.resize(len, vec![]);
        for (at, weight) in
            responses.to_vec::<f64>()?.into_iter().enumerate().filter(|(_, x)| *x != 0.0)
        {
            table[at % len].push((first + at / len, weight));
        }
    }
    Ok(table)
}
