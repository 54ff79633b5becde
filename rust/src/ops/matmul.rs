//! Matrix products.

use super::check;
use crate::base::{Layout, Result, Tuple, broadcast_shapes, ensure};
use crate::storage::{Array, Out, kernel, launch};
use crate::tensor::{Instruction, Op, Step, Tensor, trace};

impl Tensor {
    /// The matrix product over the last two axes; the others broadcast. A 1-D operand is a row on
    /// the left and a column on the right, and that axis is left out of the result.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        trace::as_one(|| Instruction::Matmul, &[Some(self), Some(other)], || self.times(other))
    }

    fn times(&self, other: &Self) -> Result<Self> {
        let (left, right) = (self.shape(), other.shape());
        let inner = right.get(right.len().saturating_sub(2));
        ensure!(
            inner.is_some() && left.last() == inner,
            Value,
            "matmul: cannot multiply shapes {} and {}; the first needs as many columns as the \
             second has rows",
            Tuple(&left),
            Tuple(&right)
        );
        check::same_dtype("matmul", &self.array(), "other operand", &other.array())?;
        match (left.len(), right.len()) {
            (_, 1) => self.matmul(&other.unsqueeze(1)?)?.squeeze(&[-1]),
            (1, _) => self.unsqueeze(0)?.matmul(other)?.squeeze(&[-2]),
            _ if !self.dtype().is_float() => {
                let products = self.unsqueeze(-1)?.mul(&other.unsqueeze(-3)?)?;
                products.sum(&[-2], false)?.to_dtype(self.dtype())
            }
            (_, 2) => self.rows_times(other, None),
            (left_rank, right_rank) => {
                let (left_batch, left_matrix) = left.split_at(left_rank - 2);
                let (right_batch, right_matrix) = right.split_at(right_rank - 2);
                let batch = broadcast_shapes("matmul", left_batch, right_batch)?;
                let stacked = |tensor: &Self, matrix: &[usize]| {
                    tensor.expanded(&[&batch, matrix].concat())?.flatten(0, -3)
                };
                product(&stacked(self, left_matrix)?, &stacked(other, right_matrix)?, None)?
                    .reshaped(&[&batch[..], &[left_matrix[0], right_matrix[1]]].concat())
            }
        }
    }

    /// `self @ weight.T + bias` over the last axis, for a weight of shape `(out, in)`.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        let (input, matrix) = (self.array(), weight.array());
        ensure!(
            (1..=2).contains(&matrix.rank()) && input.shape().last() == matrix.shape().last(),
            Value,
            "linear: an input of shape {} does not fit a weight of shape {}; their last sizes must \
             be equal",
            Tuple(input.shape()),
            Tuple(matrix.shape())
        );
        check::float("linear", &input)?;
        check::same_dtype("linear", &input, "weight", &matrix)?;
        bias.map_or(Ok(()), |bias| check::same_dtype("linear", &input, "bias", &bias.array()))?;
        trace::as_one(
            || Instruction::Linear,
            &[Some(self), Some(weight), bias],
            || {
                let columns = weight.transpose(0, -1)?;
                match bias {
                    Some(bias) if matrix.rank() == 2 && bias.shape()[..] == matrix.shape()[..1] => {
                        self.rows_times(&columns, Some(bias))
                    }
                    Some(bias) => {
                        let output = self.matmul(&columns)?;
                        bias.array().broadcast_to("linear (bias)", &output.shape())?;
                        output.add(bias)
                    }
                    None => self.matmul(&columns),
                }
            },
        )
    }

    /// Multiplies every row along the last axis by one matrix.
    fn rows_times(&self, matrix: &Self, bias: Option<&Self>) -> Result<Self> {
        let shape = self.shape();
        let (leading, width) = shape.split_at(shape.len() - 1);
        if leading.len() == 1 {
            return product(self, matrix, bias);
        }
        let rows = self.reshaped(&[leading.iter().product(), width[0]])?;
        product(&rows, matrix, bias)?.reshaped(&[leading, &matrix.shape()[1..]].concat())
    }
}

/// The product of two matrices, or of two equally long stacks of them.
fn product(a: &Tensor, b: &Tensor, bias: Option<&Tensor>) -> Result<Tensor> {
    let step = Step::new(Op::Matmul, [Some(a), Some(b), bias]).keep(0, &[1]).keep(1, &[0]);
    let (left, right) = (a.array(), b.array());
    let (rank, offsets) = (left.rank(), bias.map(|bias| bias.array().contiguous()).transpose()?);
    let shape = [&left.shape()[..rank - 1], &right.shape()[rank - 1..]].concat();
    let output = left.sibling(&shape, &Layout::row_major(rank))?;
    if left.is_empty() {
        Out(&output).fill_channels(offsets.as_ref(), rank - 1)?;
    } else {
        let stack = |array: &Array| match rank {
            2 => array.with_layout(array.layout().unsqueeze(0)),
            _ => array.clone(),
        };
        let args = (&stack(&left), &stack(&right), offsets.as_ref(), Out(&stack(&output)));
        launch("matmul", args, |backend, (a, b, bias, output)| {
            kernel!(backend.matmul(a, b, bias, output))
        })?;
    }

    let by_columns = right.layout().strides[rank - 2] < right.layout().strides[rank - 1];
    Ok(step.finish(output, move |back| {
        let (grad, flipped) = (back.grad(), |matrix: &Tensor| matrix.transpose(-2, -1));
        back.each(|input| match input {
            0 => product(grad, &flipped(&back.input(1)?)?, None),
            // A transposed weight gets its gradient in its own layout, and so needs no copy.
            1 if by_columns => flipped(&product(&flipped(grad)?, &back.input(0)?, None)?),
            1 => product(&flipped(&back.input(0)?)?, grad, None),
            _ => Ok(grad.clone()),
        })
    }))
}
