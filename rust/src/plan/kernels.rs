//! Calls the CPU's kernel for a task, or for its part of a tile.
#![allow(unsafe_code)]

use super::task::{Kernel, Place, Task};
use crate::backend::{ConvFusion, PackedWeights, Pointwise, Reduction, Source, View, ViewMut};
use crate::base::{DType, ParamsConv2D, ParamsPool, Result};
use crate::cpu::Cpu;

/// # Safety
/// The place must lie within the memory that starts at `address`, which must stay readable.
pub unsafe fn view(address: usize, Place { layout, dtype, .. }: &Place) -> View<'_> {
    let first = (address + layout.offset * dtype.size()) as *mut u8;
    // SAFETY: the caller's promise.
    unsafe { View::new(first, *dtype, &layout.shape, &layout.strides) }
}

/// A sum that `is_partial` is not divided.
///
/// # Safety
/// `params` and `views` must be those of the task or of a part of it, and the outputs the caller's alone.
pub unsafe fn run(
    task: &Task,
    params: Option<&ParamsConv2D>,
    views: &[View],
    packed: Option<&PackedWeights>,
    is_partial: bool,
) -> Result<()> {
    let (inputs, outputs) = views.split_at(task.inputs.len());
    // SAFETY: the caller's promise, and each output is taken once.
    let output = |index: usize| unsafe { ViewMut::new(outputs[index]) };
    let params = || params.expect("a task with windows has parameters");
    let affine = |has_weight: bool| {
        let (weight, bias) = inputs[1..].split_at(usize::from(has_weight));
        [weight, bias].map(|values| values.first().copied())
    };
    match &task.kernel {
        Kernel::Chain(chain) => Cpu.chain(chain, inputs, output(0)),
        Kernel::Conv(conv) => {
            let fusion = ConvFusion {
                transposed: conv.transposed,
                bias: conv.has_bias.then(|| inputs[2]),
                residual: conv.has_residual.then(|| inputs[inputs.len() - 1]),
                clamp: conv.clamp.map(|bounds| bounds.map(|bound| bound.0)),
                activation: conv.activation,
                packed,
            };
            Cpu.conv(params(), inputs[0], inputs[1], fusion, output(0))
        }
        Kernel::WeightGrad(_) => {
            let bias = (outputs.len() > 1).then(|| output(1));
            Cpu.conv_weight_grad(params(), inputs[0], inputs[1], output(0), bias)
        }
        Kernel::Pool { divisor: None, .. } => {
            let winners = (outputs.len() > 1).then(|| output(1));
            Cpu.max_pool(&ParamsPool::like(params()), inputs[0], output(0), winners)
        }
        Kernel::Pool { divisor: Some(divisor), .. } => {
            Cpu.avg_pool(&ParamsPool::like(params()), *divisor, false, inputs[0], output(0))
        }
        Kernel::Matmul => Cpu.matmul(inputs[0], inputs[1], None, output(0)),
        Kernel::Softmax { log } => Cpu.softmax(*log, inputs[0].shape()[1], inputs[0], output(0)),
        Kernel::LayerNorm { eps, has_weight } => {
            Cpu.group_norm(inputs[0], eps.0, affine(*has_weight), [output(1), output(2)], output(0))
        }
        Kernel::Sums { divisor } => {
            Cpu.reduce(Reduction::Sum, inputs[0], output(0))?;
            // SAFETY: the caller's promise.
            unsafe { divide(outputs[0], if is_partial { 1 } else { *divisor }) }
        }
        Kernel::Moments => Cpu.moments(inputs[0], output(0)),
        Kernel::GradientSums => Cpu.gradient_sums([inputs[0], inputs[1], inputs[2]], output(0)),
        Kernel::Statistics { count, members, eps, has_weight } => {
            Cpu.statistics_of_moments(
                inputs[0],
                [*count, *members],
                eps.0,
                affine(*has_weight),
                output(0),
            );
            Ok(())
        }
        Kernel::NormGradients { count } => {
            let factors = (inputs[1], inputs.get(2).copied());
            Cpu.gradients_of_sums(inputs[0], *count, factors, [0, 1, 2].map(output));
            Ok(())
        }
        Kernel::Opaque(_) => unreachable!("the plan's owner runs it"),
    }
}

/// # Safety
/// The sums must be the caller's alone.
pub unsafe fn divide(sums: View, divisor: usize) -> Result<()> {
    if divisor == 1 {
        return Ok(());
    }
    let operands = [Source::View(sums), Source::Scalar((divisor as f64).into())];
    // SAFETY: the caller's promise, and `map` may read its own output.
    Cpu.map(Pointwise::Div, DType::F32, &operands, unsafe { ViewMut::new(sums) })
}
