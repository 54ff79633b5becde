//! Max and average pooling over `D` spatial axes, sliding or adaptive. The batch axis is optional.

use super::routed::{Pooled, Routed};
use super::{check, pointwise};
use crate::backend::{Divisor, Pointwise};
use crate::base::{DType, Layout, ParamsPool, PoolOptions, Result, Tuple, ensure};
use crate::storage::{Array, Out, Recipe, kernel, launch};
use crate::tensor::{Instruction, Op, Size, Step, Tensor, trace};

/// The name of the 1-D or 2-D form of an op.
macro_rules! named {
    ($op:literal, $D:ident) => {
        [concat!($op, "1d"), concat!($op, "2d")][const {
            assert!($D == 1 || $D == 2);
            $D - 1
        }]
    };
}

impl Tensor {
    /// The largest element of each window, or its first NaN. Padding never wins.
    pub fn max_pool<const D: usize>(&self, options: &PoolOptions<D>) -> Result<Self> {
        let op = named!("max_pool", D);
        let params = ParamsPool::sliding(op, &self.shape(), options)?;
        let describe = || Instruction::MaxPool { settings: options.into(), indices: false };
        trace::as_one(describe, &[Some(self)], || {
            self.batched(D + 2, |input| Ok(max_pool(op, params, input, false)?.0))
        })
    }

    /// Like [`max_pool`](Self::max_pool), with the row-major position of each winner in its map.
    pub fn max_pool_with_indices<const D: usize>(
        &self,
        options: &PoolOptions<D>,
    ) -> Result<(Self, Self)> {
        let op = named!("max_pool", D);
        let describe = |indices| Instruction::MaxPool { settings: options.into(), indices };
        self.with_winners(op, ParamsPool::sliding(op, &self.shape(), options)?, describe)
    }

    /// The largest elements of `size` evenly spread windows, and their positions.
    pub fn adaptive_max_pool<const D: usize>(&self, size: [usize; D]) -> Result<(Self, Self)> {
        let op = named!("adaptive_max_pool", D);
        let describe = |indices| Instruction::AdaptiveMaxPool { sizes: Size::each(&size), indices };
        self.with_winners(op, ParamsPool::adaptive(op, &self.shape(), size)?, describe)
    }

    /// The mean of each window.
    pub fn avg_pool<const D: usize>(
        &self,
        options: &PoolOptions<D>,
        divisor: Divisor,
    ) -> Result<Self> {
        let op = named!("avg_pool", D);
        let dilation = options.dilation;
        ensure!(
            dilation == [1; D],
            Unsupported,
            "{op}: got dilation {}, but takes none",
            Tuple(&dilation)
        );
        ensure!(divisor != Divisor::Fixed(0), Value, "{op}: the divisor must not be 0");
        let params = ParamsPool::sliding(op, &self.shape(), options)?;
        let describe = || Instruction::AvgPool { settings: options.into(), divisor };
        trace::as_one(describe, &[Some(self)], || {
            self.batched(D + 2, |input| avg_pool(op, params, divisor, false, input))
        })
    }

    /// The means of `size` evenly spread windows.
    pub fn adaptive_avg_pool<const D: usize>(&self, size: [usize; D]) -> Result<Self> {
        let op = named!("adaptive_avg_pool", D);
        let params = ParamsPool::adaptive(op, &self.shape(), size)?;
        let describe = || Instruction::AdaptiveAvgPool { sizes: Size::each(&size) };
        trace::as_one(describe, &[Some(self)], || {
            if size == [1; D] {
                check::float(op, &self.array())?;
                return self.mean(&[-1, -2][..D], true);
            }
            self.batched(D + 2, |input| avg_pool(op, params, Divisor::Inside, false, input))
        })
    }

    fn with_winners(
        &self,
        op: &'static str,
        params: ParamsPool,
        describe: impl Fn(bool) -> Instruction,
    ) -> Result<(Self, Self)> {
        let (output, winners) = trace::muted(|| self.output_and_winners(op, params))?;
        trace::note_whole(|| describe(false), &[Some(self)], &output);
        trace::note_whole(|| describe(true), &[Some(self)], &winners);
        Ok((output, winners))
    }

    fn output_and_winners(&self, op: &'static str, params: ParamsPool) -> Result<(Self, Self)> {
        let mut winners = None;
        let output = self.batched(params.rank + 2, |input| {
            let output;
            (output, winners) = max_pool(op, params, input, true)?;
            Ok(output)
        })?;
        let winners = winners.expect("the winners were asked for");
        // The gradient rule has the originals, and must not see what the caller does to these.
        let winners = Self::from(winners).duplicate()?.reshaped(&output.shape())?;
        Ok((output, winners))
    }
}

/// Channels-last memory on the device of `like`.
fn allocate(like: &Array, shape: &[usize], dtype: DType) -> Result<Array> {
    Array::empty(Layout::dense(shape, &Layout::innermost(1, shape.len()))?, dtype, like.device())
}

pub(super) fn max_pool(
    op: &'static str,
    params: ParamsPool,
    input: &Tensor,
    with_positions: bool,
) -> Result<(Tensor, Option<Array>)> {
    let input = input.channels_last()?;
    let (source, shape) = (input.array(), params.output_shape());
    check::float(op, &source)?;
    let step = Step::new(Op::MaxPool, [&input]).holding_memory();
    let taps = params.axes[0].kernel * params.axes[1].kernel;
    let naming = if with_positions || taps > 256 { DType::I64 } else { DType::U8 };
    let winners = (with_positions || step.needs(0)).then(|| allocate(&source, &shape, naming));
    let (winners, output) = (winners.transpose()?, allocate(&source, &shape, source.dtype())?);
    launch(op, (&source, Out(&output), winners.as_ref().map(Out)), |backend, (x, y, winners)| {
        kernel!(backend.max_pool(&params, x, y, winners))
    })?;
    let kept = winners.clone();
    let pooled = step.needs(0).then(|| Pooled::after_activation(&input, &output)).flatten();
    let output = step.finish(output, move |back| {
        let winners = kept.as_ref().expect("winners are kept when a gradient is recorded");
        back.each(|_| max_pool_grad(params, back.grad(), winners, pooled.clone()))
    });
    Ok((output, winners))
}

pub(super) fn max_pool_grad(
    params: ParamsPool,
    grad: &Tensor,
    winners: &Array,
    pooled: Option<Pooled>,
) -> Result<Tensor> {
    let grad = grad.channels_last()?;
    let routed = Routed { params, grad: grad.array(), winners: winners.clone(), pooled };
    let output = allocate(&routed.grad, &params.input_shape(), routed.grad.dtype())?;
    let output = match routed.pooled {
        Some(_) => output.deferred(routed)?,
        None => routed.compute(Out(&output)).map(|()| output)?,
    };
    let winners = winners.clone();
    Ok(Step::new(Op::MaxPoolGrad, [&grad]).holding_memory().finish(output, move |back| {
        let positions = winning_positions(&params, &winners.clone().into())?.flatten(2, -1)?;
        back.each(|_| back.grad().flatten(2, -1)?.gather(2, &positions)?.reshaped(winners.shape()))
    }))
}

/// Turns the numbers of winning taps into row-major positions in the input.
fn winning_positions(params: &ParamsPool, winners: &Tensor) -> Result<Tensor> {
    if winners.dtype() == DType::I64 {
        return Ok(winners.clone());
    }
    let [rows, columns] = params.axes;
    let shape = [params.batch, params.channels, rows.output, columns.output];
    let taps = winners.to_dtype(DType::I64)?.reshaped(&shape)?;
    let position = |index: usize, split: Pointwise| {
        let axis = params.axes[index];
        let tap = pointwise(split, &[(&taps).into(), (columns.kernel as i64).into()])?;
        let window = Tensor::positions(&shape, 2 + index, winners.device())?;
        let start = window.mul(axis.stride.unwrap_or(1) as i64)?.sub(axis.padding as i64)?;
        tap.mul(axis.dilation as i64)?.add(&start)
    };
    let row = position(0, Pointwise::FloorDivide)?;
    row.mul(columns.input as i64)?.add(&position(1, Pointwise::Remainder)?)
}

/// Average pooling, or its transpose. Each is the other's gradient.
fn avg_pool(
    op: &'static str,
    params: ParamsPool,
    divisor: Divisor,
    transposed: bool,
    input: &Tensor,
) -> Result<Tensor> {
    let input = input.channels_last()?;
    let source = input.array();
    check::float(op, &source)?;
    let (shape, step) = match transposed {
        false => (params.output_shape(), Op::AvgPool),
        true => (params.input_shape(), Op::AvgPoolGrad),
    };
    let output = allocate(&source, &shape, source.dtype())?;
    if source.is_empty() {
        Out(&output).fill(0)?;
    } else {
        launch(op, (&source, Out(&output)), |backend, (x, y)| match transposed {
            false => kernel!(backend.avg_pool(&params, divisor, x, y)),
            true => kernel!(backend.avg_pool_grad(&params, divisor, x, y)),
        })?;
    }
    Ok(Step::new(step, [&input]).finish(output, move |back| {
        back.each(|_| avg_pool(op, params, divisor, !transposed, back.grad()))
    }))
}
