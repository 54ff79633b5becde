//! Moves the ops around a convolution into it: zero padding before it, and after it batch norm, a
//! residual add and an activation that clamps. A dense layer counts as a convolution, and
//! gates become one op too.

use super::conv::Convolution;
use super::{Kernel, Program, Step, Value};
use crate::backend::Pointwise;
use crate::base::{DType, Device, PadMode, Result};
use crate::ops::{ConvPadding, Op, Pad};
use crate::storage::Array;
use crate::tensor::{Arg, Size, Tensor};

pub fn convolutions(program: &mut Program) -> Result<()> {
    let readers = sole_readers(program);
    // Only the CPU packs weights, and a GPU would round a convolution's operands to TF32.
    let (steps, takes_dense) = (&mut program.steps, program.device == Device::Cpu);
    for first in 0..steps.len() {
        let Some(mut fusion) = Fusion::start(steps, first, takes_dense)? else { continue };
        fusion.absorb_padding(steps);
        let mut last = first;
        while let Some(next) = readers[last] {
            if !fusion.absorb(steps, last, &steps[next])? {
                break;
            }
            (steps[last].kernel, steps[last].inputs) = (Kernel::Unused, vec![]);
            last = next;
        }
        // It runs in the place of the last op, by when the residual is there.
        steps[last].inputs = vec![Some(fusion.input), fusion.residual];
        steps[last].kernel = Kernel::Conv(Box::new(fusion.conv));
    }
    Ok(())
}

/// Joins `x * sigmoid(b)`, and `tanh(x) * sigmoid(b)`.
pub fn gates(program: &mut Program) {
    let readers = sole_readers(program);
    for index in 0..program.steps.len() {
        let (steps, dtype) = (&program.steps, program.steps[index].dtype);
        let operands = |value: usize, op: Pointwise| match &steps[value].kernel {
            Kernel::Plain(Op::Pointwise(own)) if own.name == op => {
                let inputs = steps[value].inputs.iter().copied();
                inputs.map(|input| input.filter(|&input| steps[input].dtype == dtype)).collect()
            }
            _ => None::<Vec<usize>>,
        };
        let inside = |value: usize, op| {
            operands(value, op).filter(|_| readers[value] == Some(index))?.first().copied()
        };
        let Some(&[a, b]) = operands(index, Pointwise::Mul).as_deref() else { continue };
        let gated = |[x, gate]: [usize; 2]| Some((x, inside(gate, Pointwise::Sigmoid)?));
        let Some((x, gate)) = gated([a, b]).or_else(|| gated([b, a])) else { continue };
        let (name, x) = match inside(x, Pointwise::Tanh) {
            Some(x) => (Pointwise::TanhGate, x),
            None => (Pointwise::Gate, x),
        };
        let step = &mut program.steps[index];
        step.kernel = Kernel::Plain(Op::Pointwise(name.into()));
        step.inputs = vec![Some(x), Some(gate)];
    }
}

/// For each value, the one step that reads it, if nothing else needs it.
fn sole_readers(program: &Program) -> Vec<Option<usize>> {
    let (mut readers, mut uses) = (vec![None; program.steps.len()], vec![0; program.steps.len()]);
    program.wanted.iter().for_each(|&value| uses[value] += 2);
    for (index, step) in program.steps.iter().enumerate() {
        for &input in step.inputs.iter().flatten() {
            (readers[input], uses[input]) = (Some(index), uses[input] + 1);
        }
    }
    readers.into_iter().zip(uses).map(|(reader, uses)| reader.filter(|_| uses == 1)).collect()
}

/// The inputs of a step from the second on, if all that are given are constants.
fn constants(steps: &[Step], step: &Step) -> Option<Vec<Value>> {
    let known =
        |input: &Option<usize>| input.map_or(Some(Arg::Absent), |i| steps[i].known().cloned());
    step.inputs.iter().skip(1).map(known).collect()
}

struct Fusion {
    conv: Convolution,
    input: usize,
    residual: Option<usize>,
}

impl Fusion {
    fn start(steps: &[Step], index: usize, takes_dense: bool) -> Result<Option<Self>> {
        let step = &steps[index];
        let Kernel::Plain(op) = &step.kernel else { return Ok(None) };
        let known = constants(steps, step);
        let (Some(&Some(input)), Some([Arg::Tensor(weight), bias])) =
            (step.inputs.first(), known.as_deref())
        else {
            return Ok(None);
        };
        let bias = bias.tensor();
        let conv = match op {
            Op::Conv(conv) | Op::ConvTranspose(conv) => {
                Some(Convolution::new(conv.clone(), weight, bias)?)
            }
            Op::Linear(_) if takes_dense => Convolution::dense(weight, bias)?,
            _ => None,
        };
        Ok(conv.map(|conv| Self { conv, input, residual: None }))
    }

    fn absorb_padding(&mut self, steps: &[Step]) {
        let (pad, rank) = (&steps[self.input], self.conv.rank());
        let amounts = |Pad { sides, .. }: &Pad| -> Option<Vec<usize>> {
            let small =
                |side: &Size| side.constant().filter(|side| (0..0x1000_0000).contains(side));
            sides.iter().flatten().map(|side| Some(small(side)? as usize)).collect()
        };
        if let Kernel::Plain(Op::Pad(op @ Pad { sides, mode: PadMode::Constant, value })) =
            &pad.kernel
            && let (ConvPadding::Sides(own), None) =
                (&mut self.conv.op.padding, &self.conv.op.output_padding)
            && let ([Some(input)], Some(amounts)) = (&pad.inputs[..], amounts(op))
            && sides.len() <= rank
            && !self.conv.is_dense
            && !value.has_formula()
            && value.value().to_f64() == 0.0
        {
            for (own, extra) in
                own.as_flattened_mut().iter_mut().rev().zip(amounts.into_iter().rev())
            {
                *own = own.saturating_add(extra);
            }
            self.input = *input;
        }
    }

    /// Takes in `step`, which reads `value`, the result so far.
    fn absorb(&mut self, steps: &[Step], value: usize, step: &Step) -> Result<bool> {
        let (Kernel::Plain(op), result) = (&step.kernel, &steps[value]) else { return Ok(false) };
        if self.conv.clamp.is_some() || (step.dtype, &step.shape) != (result.dtype, &result.shape) {
            return Ok(false);
        }
        let batched_rank = if self.conv.is_dense { 2 } else { self.conv.rank() + 2 };
        let known = constants(steps, step).filter(|_| step.inputs[0] == Some(value));
        match (op, &step.inputs[..], known.as_deref()) {
            (Op::BatchNorm(norm), _, Some([scale, shift, mean, variance]))
                if self.residual.is_none() && step.shape.len() == batched_rank =>
            {
                self.fold([scale, shift, mean, variance].map(Arg::tensor), norm.eps)
            }
            (Op::Pointwise(op), &[Some(a), Some(b)], _) if op.name == Pointwise::Add => {
                let other = if a == value { b } else { a };
                let fits = self.residual.is_none()
                    && steps[other].known().is_none()
                    && (steps[other].dtype, &steps[other].shape) == (step.dtype, &step.shape);
                if fits {
                    self.residual = Some(other);
                }
                Ok(fits)
            }
            (Op::Pointwise(op), _, Some(bounds)) => {
                self.conv.clamp = clamp_bounds(op.name, bounds);
                Ok(self.conv.clamp.is_some())
            }
            _ => Ok(false),
        }
    }

    /// Folds in a batch norm with this weight, bias, mean and variance, in double precision.
    fn fold(&mut self, values: [Option<&Array>; 4], eps: f64) -> Result<bool> {
        let wide = |array: &Array| Tensor::from(array.clone()).to_dtype(DType::F64);
        let [scale, shift, mean, variance] = values.map(|values| values.map(wide).transpose());
        let (Some(mean), Some(variance)) = (mean?, variance?) else { return Ok(false) };
        let mut factor = variance.add(eps)?.rsqrt()?;
        if let Some(scale) = scale? {
            factor = factor.mul(&scale)?;
        }
        let Convolution { weight, bias, op, .. } = &mut self.conv;
        let centred = match bias {
            Some(bias) => wide(bias)?.sub(&mean)?,
            None => mean.neg()?,
        };
        let mut offset = centred.mul(&factor)?;
        if let Some(shift) = shift? {
            offset = offset.add(&shift)?;
        }
        // By group, the output channels are the first axis of the weight, or if transposed the second.
        let (groups, columns) = (op.groups as isize, weight.shape()[1] as isize);
        if weight.is_empty() || groups < 1 {
            return Ok(false);
        }
        let grouped = [groups, weight.shape()[0] as isize / groups, columns, -1];
        let spread =
            if op.output_padding.is_some() { [groups, 1, -1, 1] } else { [groups, -1, 1, 1] };
        let scaled = wide(weight)?.reshape(&grouped)?.mul(&factor.reshape(&spread)?)?;
        *bias = Some(offset.to_dtype(weight.dtype)?.array().contiguous()?);
        *weight = scaled.to_dtype(weight.dtype)?.reshaped(weight.shape())?.array();
        Ok(true)
    }
}

/// The bounds of an activation that only clamps.
fn clamp_bounds(op: Pointwise, numbers: &[Value]) -> Option<[f64; 2]> {
    let number = |value: &Value| match value {
        Arg::Number(number) => Some(number.value().to_f64()),
        _ => None,
    };
    let bounds = match (op, numbers) {
        (Pointwise::Relu, []) => [0.0, f64::INFINITY],
        (Pointwise::ClampMin, [low]) => [number(low)?, f64::INFINITY],
        (Pointwise::ClampMax, [high]) => [f64::NEG_INFINITY, number(high)?],
        (Pointwise::Clamp | Pointwise::Hardtanh, [low, high]) => [number(low)?, number(high)?],
        _ => return None,
    };
    (bounds[0] <= bounds[1]).then_some(bounds)
}
