//! Tensors or numbers as arguments, and what their results look like.

use std::borrow::Borrow;
use std::cmp::Ordering;

use crate::base::{DType, Dims, Layout, Scalar};
use crate::tensor::{Arg, Tensor};

/// An argument that may be a tensor or a number.
#[derive(Clone, Copy, Debug)]
pub enum Operand<'a> {
    /// A tensor, which broadcasts.
    Tensor(&'a Tensor),
    /// A number, which takes the width of the tensors beside it.
    Scalar(Scalar),
}

impl<'a> From<&'a Tensor> for Operand<'a> {
    fn from(tensor: &'a Tensor) -> Self {
        Self::Tensor(tensor)
    }
}

impl<T: Into<Scalar>> From<T> for Operand<'_> {
    fn from(value: T) -> Self {
        Self::Scalar(value.into())
    }
}

impl<'a> From<Operand<'a>> for Arg<&'a Tensor> {
    fn from(operand: Operand<'a>) -> Self {
        match operand {
            Operand::Tensor(tensor) => Self::Tensor(tensor),
            Operand::Scalar(value) => Self::Number(value.into()),
        }
    }
}

/// The dtype that operands promote to. As in PyTorch, the highest category wins, and within it a
/// tensor with axes outranks one without, which outranks a number.
pub fn result_type(operands: &[Operand]) -> DType {
    let args: Vec<Arg<&Tensor>> = operands.iter().map(|&operand| operand.into()).collect();
    promoted(&args, |tensor| (tensor.dtype(), tensor.rank()))
}

/// [`result_type`], where `describe` gives the dtype and rank of a tensor.
pub fn promoted<T>(operands: &[Arg<T>], describe: impl Fn(&T) -> (DType, usize)) -> DType {
    let claims = operands.iter().filter_map(|operand| match operand {
        Arg::Tensor(tensor) => Some(describe(tensor)).map(|(dtype, rank)| (dtype, 1 + rank.min(1))),
        Arg::Number(number) => Some((number.value().default_dtype(), 0)),
        Arg::Absent => None,
    });
    let rank = |(dtype, standing): (DType, usize)| (dtype.category(), standing);
    let winner = claims.reduce(|a, b| match rank(a).cmp(&rank(b)) {
        Ordering::Less => b,
        Ordering::Equal => (a.0.promoted(b.0), a.1),
        Ordering::Greater => a,
    });
    winner.map_or(DType::F32, |(dtype, _)| dtype)
}

/// The order of axes for a result made from inputs of its rank. It follows the input that spreads
/// over the most axes, and channels last wins a tie, since a convolution is likely to come next.
pub(super) fn result_order<L: Borrow<Layout>>(
    rank: usize,
    inputs: impl Iterator<Item = L>,
) -> Dims {
    let mut best: Option<((usize, bool), L)> = None;
    for input in inputs {
        let layout = input.borrow();
        let spreads = |axis: &usize| layout.shape[*axis] > 1 && layout.strides[*axis] > 0;
        let channels_last = rank > 2 && spreads(&1) && layout.strides[1] == 1;
        let claim = ((0..rank).filter(spreads).count(), channels_last);
        if best.as_ref().is_none_or(|(best_claim, _)| claim > *best_claim) {
            best = Some((claim, input));
        }
    }
    best.map_or_else(|| Layout::row_major(rank), |(_, input)| input.borrow().order())
}
