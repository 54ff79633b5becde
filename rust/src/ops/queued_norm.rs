//! Batch norm as tasks of the queue. Its sums can then be fused with the kernel that makes its
//! input, and its elementwise part with the kernel that reads its result.

use super::elementwise::map;
use super::fusion::Affine;
use super::prelude::*;
use super::queued::{is_on, pixels};
use crate::backend::{Constant, Pointwise};
use crate::plan::Kernel;
use crate::storage::queue::submit;
use crate::storage::{Input, Recipe};

/// Queues a kernel that gives two rows of sums.
fn sums(kernel: Kernel, inputs: &[&Array]) -> Result<Option<Array>> {
    let like = inputs[0];
    let sums = Array::allocate(like.sibling(&[2, like.shape()[1]], &[0, 1])?.of(DType::F64))?;
    Ok(submit(kernel, inputs, &[&sums])?.then_some(sums))
}

/// One row of a matrix.
pub fn row(matrix: &Array, row: usize) -> Array {
    matrix.with_layout(matrix.layout.slice(0, row, 1, 1).without(&[0]))
}

/// Moves a running statistic towards that of a batch.
struct Follow {
    batch: Array,
    momentum: f64,
}

impl Recipe for Follow {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.batch]
    }

    fn compute(&self, running: Out) -> Result<()> {
        let [old, new] = [running.0, &self.batch].map(|values| Input::Array(values.clone()));
        let [kept, taken] = [1.0 - self.momentum, self.momentum].map(|x| Input::Scalar(x.into()));
        map(Pointwise::WeightedSum, DType::F32, &[old, kept, new, taken], running)
    }
}

/// Fills the six rows of `statistics`, as [`Kernel::Statistics`] lists them, and normalises by them.
pub fn normalize_by_batch(
    input: &Array,
    affine: [Option<&Array>; 2],
    eps: f64,
    results: [&Array; 2],
) -> Result<bool> {
    normalize_in_groups(input, 1, affine, eps, results)
}

/// Like `normalize_by_batch`, where each run of `members` channels shares its statistics.
fn normalize_in_groups(
    input: &Array,
    members: usize,
    [weight, bias]: [Option<&Array>; 2],
    eps: f64,
    [output, statistics]: [&Array; 2],
) -> Result<bool> {
    let is_dense = weight.iter().chain(&bias).all(|values| values.layout.is_contiguous());
    let rows = (is_on(input) && is_dense).then(|| pixels(input, 1));
    let Some(rows) = rows.flatten() else { return Ok(false) };
    let Some(moments) = sums(Kernel::Moments, &[&rows])? else { return Ok(false) };
    let (count, has_weight) = (rows.shape()[0], weight.is_some());
    let kernel = Kernel::Statistics { count, members, eps: Constant(eps), has_weight };
    let inputs = [&moments].into_iter().chain(weight).chain(bias).collect_few::<[_; 3]>();
    if !submit(kernel, &inputs, &[statistics])? {
        return Ok(false);
    }
    let [mean, bias, scale] = [0, 3, 4].map(|index| row(statistics, index));
    apply_row(Pointwise::Normalize, &[input, &mean, &scale, &bias], output).map(|()| true)
}

/// The group norm of one sample is a batch norm whose channels share their statistics. It also gives
/// the mean and the inverse deviation of each group.
pub fn normalize_sample(
    input: &Array,
    affine: [Option<&Array>; 2],
    eps: f64,
    [output, means, inv_stds]: [&Array; 3],
) -> Result<bool> {
    let (channels, groups) = (input.shape()[1], means.shape()[1]);
    let (statistics, members) =
        (Array::allocate(input.sibling(&[6, channels], &[0, 1])?)?, channels / groups);
    if !normalize_in_groups(input, members, affine, eps, [output, &statistics])? {
        return Ok(false);
    }
    for (index, saved) in [means, inv_stds].into_iter().enumerate() {
        let own = statistics.layout.slice(0, index, 1, 1).slice(1, 0, groups, members);
        Out(saved).copy_from(&statistics.with_layout(own))?;
    }
    Ok(true)
}

/// Moves the running mean and variance towards these `statistics`.
pub fn follow(statistics: &Array, running: [Out; 2], momentum: f64) -> Result<()> {
    let mut pairs = running.into_iter().zip([0, 5]);
    pairs.try_for_each(|(Out(running), index)| {
        running.update_later(Follow { batch: row(statistics, index), momentum })
    })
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

fn scale(affine: &Affine) -> Result<Array> {
    let Some(weight) = &affine.weight else { return Ok(affine.inv_std.clone()) };
    let scale = Array::allocate(affine.mean.dense(DType::F32)?)?;
    let factors = [&affine.inv_std, weight].map(|x| Input::Array(x.clone()));
    map(Pointwise::Mul, DType::F32, &factors, Out(&scale)).map(|()| scale)
}

/// By statistics that are known.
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
    let factors = Array::allocate(sums.sibling(&[3, sums.shape()[1]], &[0, 1])?.of(DType::F32))?;
    let inputs = [&sums, &affine.inv_std].into_iter().chain(&affine.weight).collect_few::<[_; 3]>();
    let kernel = Kernel::NormGradients { count: of_input.shape()[0] };
    if !submit(kernel, &inputs, &[&outputs[0], &outputs[1], &factors])? {
        return Ok(false);
    }
    let [level, slope, scale] = [0, 1, 2].map(|index| row(&factors, index));
    match outputs.get(2) {
        None => {}
        Some(output) if from_batch => {
            let absorbed = Array::allocate(output.spec().clone())?;
            apply_row(Pointwise::Normalize, &[input, &affine.mean, &slope, &level], &absorbed)?;
            apply_row(Pointwise::ScaledSub, &[grad, &absorbed, &scale], output)?;
        }
        Some(output) => apply_row(Pointwise::Mul, &[grad, &scale], output)?,
    }
    Ok(true)
}
