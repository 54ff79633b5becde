//! Batch norm as tasks of the queue. Its sums can then be fused with the kernel that makes its
//! input, and its elementwise part with the kernel that reads its result.

use super::elementwise::map;
use super::fusion::Affine;
use super::prelude::*;
use super::queued::{is_on, pixels};
use crate::backend::Pointwise;
use crate::plan::Kernel;
use crate::storage::queue::submit;
use crate::storage::{Backend, Input};

/// Queues a kernel that gives two rows of sums.
fn sums(kernel: Kernel, inputs: &[&Array]) -> Result<Option<Array>> {
    let like = inputs[0];
    let sums = Array::allocate(like.sibling(&[2, like.shape()[1]], &[0, 1])?.of(DType::F64))?;
    Ok(submit(kernel, inputs, &[&sums])?.then_some(sums))
}

pub fn moments(input: &Array) -> Result<Option<Array>> {
    match is_on(input).then(|| pixels(input, 1)).flatten() {
        Some(rows) => sums(Kernel::Moments, &[&rows]),
        None => Ok(None),
    }
}

/// Applies a row of the table to activations, and to values for each channel.
fn apply_row(op: Pointwise, operands: &[&Array], output: &Array) -> Result<()> {
    let spread = |&operand: &&Array| {
        let column = (2..output.rank()).fold(operand.layout.clone(), |all, _| all.unsqueeze(1));
        let shaped = if operand.rank() == 1 { &operand.with_layout(column) } else { operand };
        shaped.broadcast_to(op.name(), output.shape()).map(Input::Array)
    };
    let operands: SmallVec<[_; 4]> = operands.iter().map(spread).try_collect_few()?;
    map(op, DType::F32, &operands, Out(output))
}

/// One value for each channel, in memory that nobody else writes.
fn per_channel(affine: &Affine) -> Result<Array> {
    let values = Array::allocate(affine.mean.dense(DType::F32)?)?;
    values.materialize().map(|()| values)
}

fn scale(affine: &Affine) -> Result<Array> {
    let Some(weight) = &affine.weight else { return Ok(affine.inv_std.clone()) };
    let (scale, factors) =
        (per_channel(affine)?, [&affine.inv_std, weight].map(|x| Input::Array(x.clone())));
    map(Pointwise::Mul, DType::F32, &factors, Out(&scale)).map(|()| scale)
}

pub fn normalize(input: &Array, affine: &Affine, output: &Array) -> Result<bool> {
    if !is_on(input) {
        return Ok(false);
    }
    let (mean, scale) = (&affine.mean, &scale(affine)?);
    match &affine.bias {
        Some(bias) => apply_row(Pointwise::Normalize, &[input, mean, scale, bias], output)?,
        None => apply_row(Pointwise::ScaledSub, &[input, mean, scale], output)?,
    }
    Ok(true)
}

/// `outputs` are the gradients of the weight, the bias and perhaps the input.
pub fn gradients(
    [input, grad]: [&Array; 2],
    affine: &Affine,
    from_batch: bool,
    outputs: &[Array],
) -> Result<bool> {
    let rows = is_on(input).then(|| pixels(grad, 1).zip(pixels(input, 1)));
    let Some((of_grad, of_input)) = rows.flatten() else { return Ok(false) };
    let Some(sums) = sums(Kernel::GradientSums, &[&of_grad, &of_input, &affine.mean])? else {
        return Ok(false);
    };
    let (level, slope) = (per_channel(affine)?, per_channel(affine)?);
    let results = (Out(&outputs[0]), Out(&outputs[1]), Out(&level), Out(&slope));
    launch(
        "batch_norm",
        (&sums, &affine.inv_std, results),
        |backend, (sums, inv_std, results)| {
            let Backend::Cpu(cpu) = backend else { unreachable!("only the CPU queues") };
            cpu.gradients_of_sums(sums, of_input.shape()[0], inv_std, results.into());
            Ok(())
        },
    )?;
    match outputs.get(2) {
        None => {}
        Some(output) if from_batch => {
            let absorbed = Array::allocate(output.spec().clone())?;
            apply_row(Pointwise::Normalize, &[input, &affine.mean, &slope, &level], &absorbed)?;
            apply_row(Pointwise::ScaledSub, &[grad, &absorbed, &scale(affine)?], output)?;
        }
        Some(output) => apply_row(Pointwise::Mul, &[grad, &scale(affine)?], output)?,
    }
    Ok(true)
}
