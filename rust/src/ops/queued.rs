//! Offers the work of ops to the queue. Each function returns `false` if it must be done now.

use super::conv_planar::Epilogue;
use super::prelude::*;
use crate::backend::{Chain, Constant, Divisor, Link, Pointwise, Term};
use crate::base::{ParamsConv2D, ParamsPool, PoolAxis};
use crate::plan::{self, Kernel, is_pixels};
use crate::storage::Input;
use crate::storage::queue::{self, submit};

/// Whether a task that gives this array might be queued.
#[inline]
pub fn is_on(output: &Array) -> bool {
    queue::current().is_some()
        && (output.dtype, output.device) == (DType::F32, Device::Cpu)
        && !output.is_empty()
}

/// The array as a matrix whose columns are this axis, if it lies as [`Kernel`] needs its pixels.
pub fn pixels(array: &Array, axis: usize) -> Option<Array> {
    let layout = array.layout.permute(&Layout::innermost(axis, array.rank()));
    let columns = array.shape()[axis];
    let rows = layout.reshape(&[layout.numel().checked_div(columns)?, columns])?;
    is_pixels(&rows).then(|| array.with_layout(rows))
}

/// A dense array as a matrix with rows of `len`, in the order of its memory.
pub fn rows(array: &Array, len: usize) -> Result<Array> {
    let layout = Layout::contiguous(&[array.layout.numel() / len, len])?;
    Ok(array.with_layout(Layout { offset: array.layout.offset, ..layout }))
}

pub fn map(op: Pointwise, inputs: &[Input], output: &Array) -> Result<bool> {
    let (mut arrays, mut terms) = (SmallVec::<[&Array; 4]>::new(), SmallVec::new());
    for input in inputs {
        terms.push(match input {
            Input::Scalar(value) => Term::Number(Constant(value.to_f64())),
            Input::Array(array) => {
                let known = arrays.iter().position(|other| other.coincides(array));
                Term::Input(known.unwrap_or_else(|| {
                    arrays.push(array);
                    arrays.len() - 1
                }))
            }
        });
    }
    let chain = Chain { links: vec![Link { op, terms }] };
    Ok(!arrays.is_empty() && submit(Kernel::Chain(chain), &arrays, &[output])?)
}

/// Repeats each element, along the axes on which the output is a whole multiple of the input. As a
/// copy of a broadcast view, it can merge with the tasks around it.
pub fn repeat(input: &Array, output: &Array) -> Result<bool> {
    /// Shorter runs move faster by other kernels.
    const LEAST_RUN: usize = 8;
    let grows = |&axis: &usize| output.shape()[axis] != input.shape()[axis];
    let inner = output.layout.order().into_iter().rev().take_while(|axis| !grows(axis));
    if !is_on(output) || inner.map(|axis| output.shape()[axis]).product::<usize>() < LEAST_RUN {
        return Ok(false);
    }
    let (mut from, mut to) = (input.layout.clone(), output.layout.clone());
    for axis in (0..input.rank()).rev().filter(grows) {
        let (len, step) = (from.shape[axis], to.strides[axis]);
        let count = to.shape[axis] / len;
        (to.shape[axis], to.strides[axis]) = (len, count * step);
        for (layout, stride) in [(&mut from, 0), (&mut to, step)] {
            layout.shape.insert(axis + 1, count);
            layout.strides.insert(axis + 1, stride);
        }
    }
    submit(Kernel::Chain(Chain::default()), &[&input.with_layout(from)], &[&output.with_layout(to)])
}

/// The channels of the activations are their axis 1.
pub fn conv(
    params: ParamsConv2D,
    transposed: bool,
    [source, weight, output]: [&Array; 3],
    bias: Option<&Array>,
    Epilogue { residual, clamp, packed }: Epilogue,
) -> Result<bool> {
    let Some((source, output)) = pixels(source, 1).zip(pixels(output, 1)) else { return Ok(false) };
    let like_output =
        |x: &Array| x.with_layout(Layout { offset: x.layout.offset, ..output.layout.clone() });
    let residual = residual.map(like_output);
    let groups = params.groups();
    if params.is_pointwise() && [params.in_channels(), params.out_channels()] == [groups; 2] {
        let factors = weight.with_layout(weight.layout.without(&[1, 2, 3]));
        return scale_channels([&source, &factors], [bias, residual.as_ref()], clamp, &output);
    }
    let conv = plan::Conv {
        params,
        transposed,
        has_bias: bias.is_some(),
        has_residual: residual.is_some(),
        clamp: clamp.map(|bounds| bounds.map(Constant)),
        activation: None,
        packed: packed.cloned().map(plan::Packed),
    };
    let inputs = [&source, weight].into_iter().chain(bias).chain(&residual).collect_few::<[_; 4]>();
    submit(Kernel::Conv(conv), &inputs, &[&output])
}

/// A convolution of one tap that keeps its channels apart is a chain.
fn scale_channels(
    factors: [&Array; 2],
    terms: [Option<&Array>; 2],
    clamp: Option<[f64; 2]>,
    output: &Array,
) -> Result<bool> {
    let operands = factors.into_iter().chain(terms.into_iter().flatten());
    let inputs =
        operands.map(|x| x.broadcast_to("conv", output.shape())).collect::<Result<Vec<_>>>()?;
    let mut links =
        vec![Link { op: Pointwise::Mul, terms: smallvec![Term::Input(0), Term::Input(1)] }];
    for input in 2..inputs.len() {
        links.push(Link {
            op: Pointwise::Add,
            terms: smallvec![Term::Link(input - 2), Term::Input(input)],
        });
    }
    if let Some([low, high]) = clamp.map(|bounds| bounds.map(|bound| Term::Number(Constant(bound))))
    {
        links.push(Link {
            op: Pointwise::Clamp,
            terms: smallvec![Term::Link(links.len() - 1), low, high],
        });
    }
    submit(Kernel::Chain(Chain { links }), &inputs.iter().collect::<Vec<_>>(), &[output])
}

/// The largest of each window, or with a divisor their mean. The outputs are as [`Kernel::Pool`]
/// lists them, and all maps are dense with channels last.
pub fn pool(
    params: &ParamsPool,
    divisor: Option<Divisor>,
    input: &Array,
    outputs: &[Array],
) -> Result<bool> {
    let is_plain = is_on(&outputs[0]) && outputs[1..].iter().all(|taps| taps.dtype == DType::U8);
    let Some(windows) = is_plain.then(|| params.as_conv()).flatten() else { return Ok(false) };
    let is_whole = |axis: &PoolAxis| axis.padded_len(axis.output - 1) == axis.kernel;
    let divisor = match divisor {
        // A band does not know where the padding of the whole image ends.
        Some(Divisor::Padded) if !params.axes.iter().all(is_whole) => return Ok(false),
        Some(Divisor::Padded) => {
            Some(Divisor::Fixed(params.axes.iter().map(|axis| axis.kernel as i64).product()))
        }
        other => other,
    };
    let as_pixels = |maps| rows(maps, params.channels);
    let outputs: SmallVec<[_; 2]> = outputs.iter().map(as_pixels).try_collect_few()?;
    let outputs: SmallVec<[_; 2]> = outputs.iter().collect_few();
    submit(Kernel::Pool { windows, divisor }, &[&as_pixels(input)?], &outputs)
}

pub fn weight_grad(
    params: ParamsConv2D,
    [input, grad]: [&Array; 2],
    outputs: &[&Array],
) -> Result<bool> {
    match pixels(input, 1).zip(pixels(grad, 1)) {
        Some((input, grad)) => submit(Kernel::WeightGrad(params), &[&input, &grad], outputs),
        None => Ok(false),
    }
}

/// A product of stacks of matrices. One of two matrices alone is a pass of a dense layer.
pub fn matmul([left, right, output]: [&Array; 3], bias: Option<&Array>) -> Result<bool> {
    /// With fewer rows, packing the other matrix costs more than the product.
    const FEW_ROWS: usize = 16;
    let (&[batch, rows, depth], columns) = (left.shape(), output.shape()[2]) else {
        unreachable!("stacks have three axes")
    };
    if batch == 1 && rows.min(depth) < FEW_ROWS {
        return Ok(false);
    }
    if batch > 1 {
        return Ok(bias.is_none() && submit(Kernel::Matmul, &[left, right], &[output])?);
    }
    let [left, right, output] =
        [left, right, output].map(|x| x.with_layout(x.layout.without(&[0])));
    let flipped = |matrix: &Array| matrix.with_layout(matrix.layout.permute(&[1, 0]));
    let as_weight = |matrix: &Array| matrix.with_layout(matrix.layout.unsqueeze(2).unsqueeze(3));
    if is_pixels(&left.layout) {
        let params = ParamsConv2D::dense(rows, depth, columns);
        return conv(
            params,
            false,
            [&left, &as_weight(&flipped(&right)), &output],
            bias,
            Epilogue::default(),
        );
    }
    let params = ParamsConv2D::dense(depth, columns, rows);
    Ok(bias.is_none() && weight_grad(params, [&right, &flipped(&left)], &[&as_weight(&output)])?)
}

/// Sums over the axes on which `output` has size 1, if they lie together, outside the innermost.
pub fn sums(input: &Array, output: &Array, divisor: usize) -> Result<bool> {
    let order = input.layout.order();
    let axes = order.iter().copied().filter(|&axis| input.shape()[axis] > 1);
    let (mut sizes, mut part) = ([1; 3], 0);
    for axis in axes {
        part = match (part, output.shape()[axis] == 1) {
            (0, false) => 0,
            (0 | 1, true) => 1,
            (_, false) => 2,
            (_, true) => return Ok(false),
        };
        sizes[part] *= input.shape()[axis];
    }
    let shaped = |array: &Array, shape: &[usize]| {
        array.layout.permute(&order).reshape(shape).map(|layout| array.with_layout(layout))
    };
    match shaped(input, &sizes).zip(shaped(output, &[sizes[0], 1, sizes[2]])) {
        Some((input, output)) if part == 2 && input.layout.strides[2] == 1 => {
            submit(Kernel::Sums { divisor }, &[&input], &[&output])
        }
        _ => Ok(false),
    }
}
