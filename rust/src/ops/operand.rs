//! Tensors or numbers as arguments, and what their results look like.

use crate::base::{DType, Dims, Layout, Scalar};
use crate::storage::Array;
use crate::tensor::Tensor;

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

impl<'a> Operand<'a> {
    pub(super) fn tensor(self) -> Option<&'a Tensor> {
        if let Self::Tensor(tensor) = self { Some(tensor) } else { None }
    }

    pub(super) fn scalar(self) -> Option<Scalar> {
        if let Self::Scalar(value) = self { Some(value) } else { None }
    }
}

/// The dtype that operands promote to. As in PyTorch, the highest category wins, and within it a
/// tensor with axes outranks one without, which outranks a number.
pub fn result_type(operands: &[Operand]) -> DType {
    let claims = operands.iter().map(|operand| match operand {
        Operand::Tensor(tensor) => (tensor.dtype(), 1 + tensor.rank().min(1)),
        Operand::Scalar(value) => (value.default_dtype(), 0),
    });
    let winner = claims.max_by_key(|&(dtype, standing)| (dtype.category(), standing, dtype));
    winner.map_or(DType::F32, |(dtype, _)| dtype)
}

/// The order of axes for a result made from inputs of its rank. It follows the input that spreads
/// over the most axes, and channels last wins a tie, since a convolution is likely to come next.
pub(super) fn result_order<'a>(rank: usize, inputs: impl Iterator<Item = &'a Array>) -> Dims {
    let mut best: Option<((usize, bool), &Layout)> = None;
    for layout in inputs.map(Array::layout) {
        let spreads = |axis: &usize| layout.shape[*axis] > 1 && layout.strides[*axis] > 0;
        let channels_last = rank > 2 && spreads(&1) && layout.strides[1] == 1;
        let claim = ((0..rank).filter(spreads).count(), channels_last);
        if best.is_none_or(|(best_claim, _)| claim > best_claim) {
            best = Some((claim, layout));
        }
    }
    best.map_or_else(|| Layout::row_major(rank), |(_, layout)| layout.order())
}
