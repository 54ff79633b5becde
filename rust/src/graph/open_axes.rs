//! Which sizes of a recorded value may differ for other inputs.
//!
//! The others, such as the channels that a weight decides, are plain numbers to the recorded code.
//! Calling an axis open is always right, so an op needs no entry here.

use super::Source;
use crate::ops::{Op, Windows};
use crate::tensor::Size;

/// For each axis of a value, its size if that is the same for all inputs.
pub type FixedSizes = Vec<Option<usize>>;

/// For a result of this shape.
pub fn fixed_sizes(source: &Source, inputs: &[&FixedSizes], shape: &[usize]) -> FixedSizes {
    let is_plain = source.dims().is_empty();
    let is_settled = is_plain && inputs.iter().all(|input| !input.contains(&None));
    let is_fixed = |axis| {
        is_settled
            || matches!(source, Source::Op(op) if is_fixed(op, is_plain, inputs, axis, shape.len()))
    };
    (0..shape.len()).map(|axis| is_fixed(axis).then_some(shape[axis])).collect()
}

fn is_fixed(op: &Op, is_plain: bool, inputs: &[&FixedSizes], axis: usize, rank: usize) -> bool {
    let first = |axis: usize| inputs[0][axis].is_some();
    let weight = || !inputs[1].contains(&None);
    let given =
        |sizes: &[Size]| sizes[axis + sizes.len() - rank].constant().is_some_and(|size| size >= 0);
    // Counted from the end, as broadcasting does.
    let mut aligned =
        inputs.iter().filter_map(|input| Some(input[(axis + input.len()).checked_sub(rank)?]));
    let pooled = |windows: &Windows| match windows {
        Windows::Adaptive { sizes } if axis + sizes.len() >= rank => given(sizes),
        _ => first(axis) && (is_plain || axis + windows.rank() < rank),
    };
    match op {
        Op::Pointwise(_) => {
            aligned.clone().all(|size| size.is_some())
                || aligned.any(|size| size.is_some_and(|size| size != 1))
        }
        Op::Cat(_) => aligned.all(|size| size.is_some()),
        Op::Cast(_) | Op::Softmax(_) | Op::BatchNorm(_) | Op::GroupNorm(_) | Op::LayerNorm(_) => {
            first(axis)
        }
        Op::Slice(slice) => first(axis) && (is_plain || axis != slice.axis as usize),
        Op::Pad(pad) => first(axis) && (is_plain || axis + pad.sides.len() < rank),
        Op::Resize(_) => first(axis) && (is_plain || axis < 2),
        Op::GridSample(_) if axis < 2 => first(axis),
        Op::GridSample(_) => inputs[1][axis - 1].is_some(),
        Op::MaxPool(pool) | Op::AdaptiveMaxPool(pool) => pooled(&pool.windows),
        Op::AvgPool(pool) | Op::AdaptiveAvgPool(pool) => pooled(&pool.windows),
        Op::Conv(conv) | Op::ConvTranspose(conv) => {
            weight() && (axis + conv.stride.len() + 1 == rank || first(axis))
        }
        Op::Linear(_) if inputs[1].len() == 2 => {
            if axis + 1 == rank {
                weight()
            } else {
                first(axis)
            }
        }
        // The weights decide the features, which come last.
        Op::Sweep(_) if axis + 1 == rank => inputs[2..].iter().all(|x| x.last() != Some(&None)),
        Op::Sweep(_) => first(axis + 3 - rank),
        Op::Reduce(reduce) if reduce.keep => reduce.axes.contains(&(axis as isize)) || first(axis),
        Op::Permute(permute) => first(permute.axes[axis] as usize),
        Op::Reshape(reshape) => given(&reshape.sizes),
        Op::Expand(expand) => given(&expand.sizes),
        Op::Full(full) => given(&full.sizes),
        _ => false,
    }
}
