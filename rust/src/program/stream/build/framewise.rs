//! Ops whose frames each come from the same frame of their inputs, or from nothing.

use super::primitives::{by_ops, wide};
use super::time_axis::{as_factors, time_axis};
use super::{Argument, Builder, needs_all, needs_length, number, operand, optional, port, ports};
use crate::backend::{Pointwise, Reduction};
use crate::base::{DType, Layout, Result, Spec};
use crate::cpu::stream as kernels;
use crate::ops::{Fourier, Op, ReduceOp};
use crate::program::conv::Convolution;
use crate::program::stream::signal::{Port, Work};
use crate::program::stream::timing::Timing;
use crate::tensor::{Arg, Output, apply, execute};

/// In these methods, the sizes of an op are in terms of the signals' lengths.
impl Builder<'_> {
    /// For an op that reads no running signal. It gives one if it repeats something to a length.
    pub fn timeless(&mut self, mut op: Op, operands: &[Argument], result: usize) -> Result<Port> {
        let mut lengths = vec![];
        for (axis, size) in op.sizes().into_iter().enumerate() {
            let steady = self.as_in_example(size)?;
            let old = std::mem::replace(size, steady.clone().unwrap_or(1.into()));
            lengths.extend(steady.is_none().then_some((axis, old)));
        }
        if !lengths.is_empty() && !matches!(op, Op::Full(_) | Op::Expand(_)) {
            return Err(needs_length());
        }
        let frame = match Self::constants(operands) {
            Some(mut inputs) => Port::fixed(&execute(&mut *op, &mut inputs)?[result])?,
            None => self.within_frames(op, operands, result)?,
        };
        let Some((axis, length)) = lengths.pop() else { return Ok(frame) };
        if !lengths.is_empty() || axis >= frame.rank() {
            return Err(needs_all(&self.name));
        }
        let layout = Layout::dense(frame.shape(), &frame.layout.order())?;
        let work = Work::Aligned(vec![self.copy(&frame, &layout, frame.dtype)?]);
        self.add(Timing::Filled(length), work, (layout, frame.dtype, Some(axis)))
    }

    /// For an op that reads a running signal.
    pub fn framewise(&mut self, mut op: Op, operands: &[Argument], result: usize) -> Result<Port> {
        let axis = time_axis(&op, operands).ok_or_else(|| needs_all(&self.name))?;
        let is_shape = matches!(op, Op::Expand(_));
        for (place, size) in op.sizes().into_iter().enumerate() {
            let steady =
                if is_shape && place == axis { Some(1.into()) } else { self.as_in_example(size)? };
            *size = steady.ok_or_else(|| needs_all(&self.name))?;
        }
        Ok(Port { axis: Some(axis), ..self.within_frames(op, operands, result)? })
    }

    fn within_frames(&mut self, mut op: Op, operands: &[Argument], result: usize) -> Result<Port> {
        if let Op::Pointwise(op) = op {
            return self.elementwise(op, operands);
        }
        let input = port(operands, 0)?;
        let spec = match self.infer(&mut *op, operands)? {
            Output::View(layout) => return Ok(input.with_layout(layout)),
            Output::New(spec) => spec,
            _ => return Err(needs_all(&self.name)),
        };
        // A lone number has an axis 0 as far as ops go.
        let rows =
            input.with_layout(input.layout.broadcast_to(&[1]).unwrap_or(input.layout.clone()));
        let rows = if input.rank() == 0 { &rows } else { input };
        let port = match op {
            // Whoever takes the result converts it.
            Op::Cast(_) | Op::Reshape(_) => input.clone(),
            Op::Reduce(op) => {
                let axes: Vec<_> = op.axes.iter().map(|&axis| axis as usize).collect();
                self.summary(op.name, rows, &axes, op.correction)?
            }
            Op::Softmax(op) => self.softmax(rows, op.axis as usize, op.log)?,
            Op::Cumsum(op) => {
                let (axis, total) = (op.axis as usize, Self::total(input.dtype));
                let kernel = |sizes| kernels::cumsum(total, sizes);
                self.by_rows((rows, axis), (rows.shape()[axis], [total; 2]), kernel, |x, axis| {
                    x.cumsum(axis)
                })?
            }
            Op::Argsort(op) => {
                let (axis, descending, dtype) =
                    (op.axis as usize, op.descending, wide(input.dtype));
                self.by_rows(
                    (rows, axis),
                    (rows.shape()[axis], [dtype, DType::I64]),
                    |sizes| kernels::arg_sort(descending, dtype, sizes),
                    move |x, axis| x.argsort(axis, descending),
                )?
            }
            Op::Cat(op) => self.cat(operands, op.axis as usize, &spec)?,
            Op::Overwrite(mut op) => {
                let whole = [Arg::Tensor(input.with_layout(spec.layout.clone()))];
                let Output::View(part) = self.infer(&mut op.0, &whole)? else {
                    unreachable!("a slice is a view")
                };
                let mut tasks = vec![self.copy(input, &spec.layout, spec.dtype)?];
                if part.numel() > 0 {
                    tasks.push(self.copy(port(operands, 1)?, &part, spec.dtype)?);
                }
                self.aligned(tasks, spec.layout.clone(), spec.dtype)?
            }
            Op::Gather(op) => {
                self.gather(input, op.axis as usize, port(operands, 1)?, &spec.layout.order())?
            }
            Op::IndexSelect(op) => {
                self.index_select(input, op.0.axis as usize, port(operands, 1)?)?
            }
            Op::Scatter(op) => self.scatter(
                [input, port(operands, 1)?, port(operands, 2)?],
                op.axis as usize,
                op.accumulate,
            )?,
            Op::Fourier(op) => self.fourier(op, operands, &spec)?,
            Op::GridSample(op) => self.grid_sample(op, [input, port(operands, 1)?], &spec)?,
            Op::Matmul(_) => self.matmul(input, port(operands, 1)?)?,
            Op::Linear(_) => self.linear(input, port(operands, 1)?, optional(operands, 2))?,
            Op::BatchNorm(op) => self.batch_norm(operands, op.eps)?,
            Op::GroupNorm(op) | Op::LayerNorm(op) => self.sample_norm(&op, operands)?,
            Op::Sweep(op) => return self.recur_within_frames(&op, operands, result),
            op => return self.on_axes(&op, operands, result)?.ok_or_else(|| needs_all(&self.name)),
        };
        self.reshaped(&port, spec.shape())
    }

    /// The dtype of a running sum.
    pub fn total(dtype: DType) -> DType {
        if dtype.is_float() { DType::F64 } else { DType::I64 }
    }

    fn summary(
        &mut self,
        name: ReduceOp,
        port: &Port,
        axes: &[usize],
        correction: f64,
    ) -> Result<Port> {
        let op = match name {
            ReduceOp::Sum => Reduction::Sum,
            ReduceOp::SumSquares => Reduction::SumSquares,
            ReduceOp::Prod => Reduction::Prod,
            ReduceOp::Amax => Reduction::Max,
            ReduceOp::Amin => Reduction::Min,
            ReduceOp::Mean => return self.mean(port, axes),
            ReduceOp::Var => return Ok(self.moments(port, axes, correction)?.1),
            ReduceOp::Norm => {
                let squares = self.reduce(Reduction::SumSquares, port, axes)?;
                return self.map(Pointwise::Sqrt, &[operand(&squares)]);
            }
            ReduceOp::Argmax | ReduceOp::Argmin => {
                let (port, axis) = match *axes {
                    [axis] => (port.clone(), axis),
                    _ => (self.reshaped(port, &[port.layout.numel()])?, 0),
                };
                let (largest, dtype) = (name == ReduceOp::Argmax, wide(port.dtype));
                return self.by_rows(
                    (&port, axis),
                    (1, [dtype, DType::I64]),
                    |sizes| kernels::arg_extreme(largest, dtype, sizes),
                    move |x, axis| {
                        if largest {
                            x.argmax(Some(axis), true)
                        } else {
                            x.argmin(Some(axis), true)
                        }
                    },
                );
            }
        };
        self.reduce(op, port, axes)
    }

    fn cat(&mut self, operands: &[Argument], axis: usize, result: &Spec) -> Result<Port> {
        let (mut tasks, mut start) = (vec![], 0);
        for part in ports(operands).filter(|part| part.shape()[axis] > 0) {
            let place = result.layout.slice(axis, start, part.shape()[axis], 1);
            tasks.push(self.copy(part, &place, result.dtype)?);
            start += part.shape()[axis];
        }
        self.aligned(tasks, result.layout.clone(), result.dtype)
    }

    fn fourier(&mut self, op: Fourier, operands: &[Argument], result: &Spec) -> Result<Port> {
        let (dtype, settings) =
            (result.dtype.widened(), (op.transform, op.length.int()? as usize, op.mirrored));
        let arranged = |part: &Port| self.arranged(part, &Layout::row_major(part.rank()), dtype);
        let parts = ports(operands).map(arranged).collect::<Result<Vec<_>>>()?;
        let rows = parts[0].shape().iter().rev().skip(1).product();
        let has_parts = result.rank() > parts[0].rank();
        let task = self.task(
            (parts, &result.layout),
            |_| kernels::fourier(settings, dtype, rows),
            by_ops(move |x| {
                let transformed = apply(op.clone(), &[(&x[0]).into(), x.get(1).into()])?;
                if has_parts { transformed.transpose(0, 1) } else { Ok(transformed) }
            }),
        );
        self.aligned(vec![task], result.layout.clone(), dtype)
    }

    /// A constant matrix is a dense layer, whose weight is packed once.
    fn matmul(&mut self, left: &Port, right: &Port) -> Result<Port> {
        let dense = |weight: &Port| match weight.constant() {
            Some(weight) if weight.dtype.is_float() => Convolution::dense(&weight, None),
            _ => Ok(None),
        };
        if let Some(layer) = dense(&transposed(right))? {
            return self.convolution(&layer, left, None);
        }
        if let Some(layer) = dense(left)?.filter(|_| right.rank() > 1) {
            return Ok(transposed(&self.convolution(&layer, &transposed(right), None)?));
        }
        let [left, right] = as_factors(left, right);
        let [left, right] =
            [self.cast(&left, wide(left.dtype))?, self.cast(&right, wide(right.dtype))?];
        let products = self.map(Pointwise::Mul, &[operand(&left), operand(&right)])?;
        self.reduce(Reduction::Sum, &products, &[products.rank() - 2])
    }

    fn linear(&mut self, input: &Port, weight: &Port, bias: Option<&Port>) -> Result<Port> {
        if let (Some(weight), shift @ (None | Some(Some(_)))) =
            (weight.constant(), bias.map(Port::constant))
            && let Some(layer) = Convolution::dense(&weight, shift.flatten().as_ref())?
        {
            return self.convolution(&layer, input, None);
        }
        let shape =
            [&input.shape()[..input.rank() - 1], &weight.shape()[..weight.rank() - 1]].concat();
        let products = self.matmul(input, &transposed(weight))?;
        let products = Port { axis: input.axis, ..self.reshaped(&products, &shape)? };
        let operands = [operand(&products), bias.map_or(number(0), operand)];
        match input.axis {
            Some(_) => self.framewise(Op::Pointwise(Pointwise::Add.into()), &operands, 0),
            None => self.map(Pointwise::Add, &operands),
        }
    }
}

/// With its last two axes exchanged, if it has two.
fn transposed(port: &Port) -> Port {
    let mut axes = Layout::row_major(port.rank());
    axes[port.rank().saturating_sub(2)..].reverse();
    Port { axis: port.axis.map(|axis| axes[axis]), ..port.with_layout(port.layout.permute(&axes)) }
}
