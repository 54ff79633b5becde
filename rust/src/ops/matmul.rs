//! Matrix products.

use super::prelude::*;
use super::queued;
use crate::base::broadcast_shapes;

/// The shape of the product of two shapes.
fn product_shape(left: &[usize], right: &[usize]) -> Result<Dims> {
    let inner = right.get(right.len().saturating_sub(2));
    ensure!(
        inner.is_some() && left.last() == inner,
        Value,
        "matmul: cannot multiply shapes {} and {}; the first needs as many columns as the second \
         has rows",
        Tuple(left),
        Tuple(right)
    );
    let (left_batch, left) = left.split_at(left.len().saturating_sub(2));
    let (right_batch, right) = right.split_at(right.len().saturating_sub(2));
    let mut shape = broadcast_shapes("matmul", left_batch, right_batch)?;
    shape.extend(left[..left.len() - 1].iter().chain(&right[1..]).copied());
    Ok(shape)
}

/// Any tensor as one matrix, whose columns are its last axis.
fn as_rows(shape: &[usize]) -> [usize; 2] {
    [shape[..shape.len() - 1].iter().product(), shape[shape.len() - 1]]
}

/// Copies the first input if its rows cannot pass for one matrix, so that its gradient need not.
fn arrange_rows(inputs: &mut Inputs<Array>) -> Result<()> {
    let layout = &inputs.get(0)?.layout;
    match layout.reshape(&as_rows(&layout.shape)) {
        Some(_) => Ok(()),
        None => inputs.arrange(0, &Layout::row_major(layout.rank())),
    }
}

/// Multiplies the rows of `left` by one matrix, or else matrix by matrix. `left` is the first
/// input, and a third is the bias.
fn multiply(
    op: &dyn Operator,
    inputs: &Inputs<Array>,
    right: &Array,
    outputs: &[Array],
) -> Result<()> {
    let (left, bias, output) = (inputs.get(0)?, inputs.optional(2), &outputs[0]);
    if left.is_empty() {
        return Out(output).fill_channels(bias, output.rank() - 1);
    }
    let batch = &output.shape()[..output.rank().saturating_sub(2)];
    let stack = |array: &Array| {
        if right.rank() == 2 {
            let [rows, columns] = as_rows(array.shape());
            return array.reshaped(&[1, rows, columns]);
        }
        let matrix = &array.shape()[array.rank() - 2..];
        let all = array.broadcast_to("matmul", &[batch, matrix].concat())?;
        all.reshaped(&[batch.iter().product(), matrix[0], matrix[1]])
    };
    let (left, right, output) = (stack(left)?, stack(right)?, stack(output)?);
    if queued::is_on(&output) && queued::matmul([&left, &right, &output], bias)? {
        return Ok(());
    }
    if postpone(op, inputs, outputs)? {
        return Ok(());
    }
    let args = (&left, &right, bias, Out(&output));
    launch("matmul", args, |backend, (a, b, bias, y)| kernel!(backend.matmul(a, b, bias, y)))
}

fn flipped(matrices: &Tensor) -> Result<Tensor> {
    matrices.transpose(-2, -1)
}

/// `aᵀ b`, summed over all rows of both. `by_columns` gives it the layout of a transposed matrix.
fn outer_sum(a: &Tensor, b: &Tensor, by_columns: bool) -> Result<Tensor> {
    let rows =
        |x: &Tensor| if x.rank() == 2 { Ok(x.clone()) } else { x.reshaped(&as_rows(&x.shape())) };
    match by_columns {
        true => flipped(&flipped(&rows(b)?)?.matmul(&rows(a)?)?),
        false => flipped(&rows(a)?)?.matmul(&rows(b)?),
    }
}

fn is_by_columns(matrices: &Spec) -> bool {
    matches!(matrices.layout.strides[..], [.., down, across] if down < across)
}

/// The matrix product over the last two axes; the others broadcast.
#[derive(Clone, Serialize, Deserialize)]
pub struct Matmul {
    /// Whether the second operand lies transposed. Its gradient then does too, and needs no copy.
    #[serde(skip)]
    by_columns: bool,
}

impl Operator for Matmul {
    fn name(&self) -> &str {
        "matmul"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (left, right) = (inputs.get(0)?, inputs.get(1)?);
        let shape = product_shape(left.shape(), right.shape())?;
        check::same_dtype("matmul", left, "other operand", right)?;
        self.by_columns = is_by_columns(right);
        new_output(left.sibling(&shape, &Layout::row_major(shape.len()))?)
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        inputs.tensors().all(|operand| operand.rank() > 1 && operand.dtype.is_float())
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        if inputs.get(1)?.rank() == 2 { arrange_rows(inputs) } else { Ok(()) }
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[1]).input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        multiply(self, inputs, inputs.get(1)?, outputs)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        let grad = back.grad();
        back.each(|input| {
            let (other, shape) = (back.input(1 - input)?, back.input_shape(input));
            // One matrix that served the whole batch gets its gradient from one product.
            let is_shared = shape[..shape.len() - 2].iter().all(|&size| size == 1);
            let sums = match (input, is_shared) {
                (0, true) if other.rank() > 2 => {
                    outer_sum(&flipped(grad)?, &flipped(&other)?, false)?
                }
                (0, _) => return grad.matmul(&flipped(&other)?),
                (_, true) => outer_sum(&other, grad, self.by_columns)?,
                _ if self.by_columns => return flipped(&flipped(grad)?.matmul(&other)?),
                _ => return flipped(&other)?.matmul(grad),
            };
            if shape.len() == 2 { Ok(sums) } else { sums.reshaped(shape) }
        })
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (left, right) = (inputs.get(0)?, inputs.get(1)?);
        one(match (left.rank(), right.rank()) {
            (_, 1) => left.matmul(&right.unsqueeze(1)?)?.squeeze(&[-1]),
            (1, _) => left.unsqueeze(0)?.matmul(right)?.squeeze(&[-2]),
            _ => left
                .unsqueeze(-1)?
                .mul(&right.unsqueeze(-3)?)?
                .sum(&[-2], false)?
                .to_dtype(left.dtype()),
        })
    }
}

/// `input @ weight.T + bias` over the last axis.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct Linear {
    #[serde(skip)]
    by_columns: bool,
}

impl Operator for Linear {
    fn name(&self) -> &str {
        "linear"
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, weight) = (inputs.get(0)?, inputs.get(1)?);
        ensure!(
            (1..=2).contains(&weight.rank()) && input.shape().last() == weight.shape().last(),
            Value,
            "linear: an input of shape {} does not fit a weight of shape {}; their last sizes must \
             be equal",
            Tuple(input.shape()),
            Tuple(weight.shape())
        );
        check::float("linear", input)?;
        check::same_dtype("linear", input, "weight", weight)?;
        let [rows, outputs] = [input, weight].map(|x| &x.shape()[..x.rank() - 1]);
        let shape: Dims = rows.iter().chain(outputs).copied().collect();
        if let Some(bias) = inputs.optional(2) {
            check::same_dtype("linear", input, "bias", bias)?;
            bias.broadcast_layout("linear (bias)", &shape)?;
        }
        self.by_columns = is_by_columns(weight);
        new_output(input.sibling(&shape, &Layout::row_major(shape.len()))?)
    }

    fn has_kernel(&self, inputs: &Inputs<&Spec>) -> bool {
        let outputs = inputs.optional(1).map(|weight| &weight.shape()[..weight.rank() - 1]);
        outputs.is_some_and(|outputs| {
            outputs.len() == 1 && inputs.optional(2).is_none_or(|bias| bias.shape() == outputs)
        })
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        arrange_rows(inputs).and_then(|()| inputs.arrange(2, &[0]))
    }

    fn save(&self, saving: &mut Saving) {
        saving.input(0, &[1]).input(1, &[0]);
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let weight = inputs.get(1)?;
        let columns = weight.with_layout(weight.layout.permute(&[1, 0]));
        multiply(self, inputs, &columns, outputs)
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        back.each(|input| match input {
            0 => back.grad().matmul(&back.input(1)?),
            1 => outer_sum(back.grad(), &back.input(0)?, self.by_columns),
            _ => Ok(back.grad().clone()),
        })
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let product = inputs.get(0)?.matmul(&inputs.get(1)?.transpose(0, -1)?)?;
        one(inputs.optional(2).map_or(Ok(product.clone()), |bias| product.add(bias)))
    }
}

impl Tensor {
    /// The matrix product over the last two axes; the others broadcast. A 1-D operand is a row on
    /// the left and a column on the right, and that axis is left out of the result.
    pub fn matmul(&self, other: &Self) -> Result<Self> {
        apply(Matmul { by_columns: false }, &[self.into(), other.into()])
    }

    /// `self @ weight.T + bias` over the last axis, for a weight of shape `(out, in)`.
    pub fn linear(&self, weight: &Self, bias: Option<&Self>) -> Result<Self> {
        apply(Linear::default(), &[self.into(), weight.into(), bias.into()])
    }
}
