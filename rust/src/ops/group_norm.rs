//! Normalisation within each sample: group, instance and layer norm.

use smallvec::smallvec;

use super::check;
use crate::backend::{NormGradients, Normalization};
use crate::base::{DType, Layout, Result, Tuple, ensure};
use crate::storage::{Array, Out, kernel, launch};
use crate::tensor::{Backward, Gradients, Instruction, Op, Step, Tensor, is_grad_enabled, trace};

impl Tensor {
    /// Gives each of `groups` runs of channels, in each sample of `(N, C, ...)`, zero mean and unit
    /// variance. `None` makes each channel a group. The weight and the bias are per channel.
    pub fn group_norm(
        &self,
        groups: Option<usize>,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let (op, shape) = (groups.map_or("instance_norm", |_| "group_norm"), self.shape());
        let count = groups.or(shape.get(1).map(|&channels| channels.max(1))).unwrap_or(1);
        ensure!(
            count > 0 && shape.len() >= 2 && shape[1].is_multiple_of(count),
            Value,
            "{op}: expected (N, C, ...) with C a multiple of {count}, but got shape {}",
            Tuple(&shape)
        );
        check_affine(op, self, &shape[1..2], [weight, bias])?;
        let describe = || Instruction::GroupNorm { groups, eps };
        trace::as_one(describe, &[Some(self), weight, bias], || {
            Rule { op, groups: count, eps }.apply(self, [weight, bias])
        })
    }

    /// Gives the last `axes` axes zero mean and unit variance. The weight and the bias have their
    /// shape.
    pub fn layer_norm(
        &self,
        axes: usize,
        weight: Option<&Self>,
        bias: Option<&Self>,
        eps: f64,
    ) -> Result<Self> {
        let (op, shape) = ("layer_norm", self.shape());
        let rank = shape.len();
        ensure!((1..=rank).contains(&axes), Value, "{op}: cannot take {axes} of {rank} dimensions");
        let (leading, last) = shape.split_at(rank - axes);
        check_affine(op, self, last, [weight, bias])?;
        trace::as_one(
            || Instruction::LayerNorm { axes, eps },
            &[Some(self), weight, bias],
            || {
                let flat = |values: Option<&Self>| values.map(|all| all.flatten(0, -1)).transpose();
                let rows = self.reshaped(&[leading, last].map(|sizes| sizes.iter().product()))?;
                let affine = [flat(weight)?, flat(bias)?];
                let rule = Rule { op, groups: 1, eps };
                rule.apply(&rows, affine.each_ref().map(Option::as_ref))?.reshaped(&shape)
            },
        )
    }
}

fn check_affine(
    op: &str,
    input: &Tensor,
    shape: &[usize],
    affine: [Option<&Tensor>; 2],
) -> Result<()> {
    check::float(op, &input.array())?;
    for (name, values) in ["weight", "bias"].into_iter().zip(affine) {
        let Some(values) = values.map(Tensor::array) else { continue };
        check::same_device(op, &input.array(), name, &values)?;
        let (wanted, given) = (Tuple(shape), Tuple(values.shape()));
        ensure!(
            values.shape() == shape,
            Value,
            "{op}: {name} must have shape {wanted}, but has {given}"
        );
    }
    Ok(())
}

#[derive(Clone, Copy)]
struct Rule {
    op: &'static str,
    groups: usize,
    eps: f64,
}

impl Rule {
    /// It computes in the widest dtype, and at least in float32. Only float64 widens the result.
    fn apply(self, input: &Tensor, affine: [Option<&Tensor>; 2]) -> Result<Tensor> {
        let dtypes = affine.into_iter().flatten().chain([input]).map(Tensor::dtype);
        let dtype = dtypes.fold(DType::F32, DType::max);
        let [weight, bias] = affine.map(|values| values.map(|all| all.to_dtype(dtype)).transpose());
        let output = self.run(&input.to_dtype(dtype)?.channels_last()?, weight?, bias?)?;
        output.to_dtype(if dtype == DType::F64 { dtype } else { input.dtype() })
    }

    /// Channels-last activations as `(samples, positions, groups, members)`.
    fn grouped(self, activations: &Array) -> Result<Array> {
        let (shape, offset) = (activations.shape(), activations.layout().offset);
        let sizes = [shape[0], shape[2..].iter().product(), self.groups, shape[1] / self.groups];
        Ok(activations.with_layout(Layout { offset, ..Layout::contiguous(&sizes)? }))
    }

    fn run(self, input: &Tensor, weight: Option<Tensor>, bias: Option<Tensor>) -> Result<Tensor> {
        let step = Step::new(Op::Untraced(self.op), [Some(input), weight.as_ref(), bias.as_ref()]);
        let (step, source) = (step.keep(0, &[0, 1, 2]).keep(1, &[0]), input.array());
        let output = source.sibling(source.shape(), &Layout::innermost(1, source.rank()))?;
        let per_group = || source.sibling(&[source.shape()[0], self.groups], &[0, 1]);
        let statistics = [per_group()?, per_group()?];
        if !source.is_empty() {
            let (x, y) = (self.grouped(&source)?, self.grouped(&output)?);
            let (weight, bias) = (dense(weight.as_ref())?, dense(bias.as_ref())?);
            let results = (Out(&statistics[0]), Out(&statistics[1]), Out(&y));
            let args = (&x, weight.as_ref(), bias.as_ref(), results);
            launch(self.op, args, |backend, (x, weight, bias, (mean, inv_std, y))| {
                kernel!(backend.group_norm(x, self.eps, [weight, bias], [mean, inv_std], y))
            })?;
        }
        Ok(step.finish(output, move |back| {
            if is_grad_enabled() || back.grad().numel() == 0 {
                return self.composed_grad(back);
            }
            self.fused_grad(back, &statistics)
        }))
    }

    fn fused_grad(self, back: &Backward, [mean, inv_std]: &[Array; 2]) -> Result<Gradients> {
        let (input, weight) = (back.input(0)?.array(), dense(back.optional_input(1)?.as_ref())?);
        let order = Layout::innermost(1, input.rank());
        let of_input = back.needed[0].then(|| input.sibling(input.shape(), &order)).transpose()?;
        let per_channel = || input.sibling(&input.shape()[1..2], &[0]);
        let (of_weight, of_bias) = (per_channel()?, per_channel()?);
        let (x, dy) =
            (self.grouped(&input)?, self.grouped(&back.grad().array().arranged(&order)?)?);
        let dx = of_input.as_ref().map(|of_input| self.grouped(of_input)).transpose()?;
        let results = (dx.as_ref().map(Out), Out(&of_weight), Out(&of_bias));
        let args = (&x, (mean, inv_std, weight.as_ref()), &dy, results);
        launch(self.op, args, |backend, (x, (mean, inv_std, weight), dy, results)| {
            let norm = Normalization { mean, inv_std, weight, bias: None };
            let (input, weight, bias) = results;
            kernel!(backend.group_norm_grad(x, norm, dy, NormGradients { input, weight, bias }))
        })?;
        Ok(smallvec![of_input.map(Tensor::from), Some(of_weight.into()), Some(of_bias.into())])
    }

    /// The same gradients in ordinary ops, for a backward pass that is itself recorded.
    fn composed_grad(self, back: &Backward) -> Result<Gradients> {
        let (input, within) = (back.input(0)?, [2, 3]);
        let shape = input.shape();
        let sizes = [shape[0], self.groups, shape[1] / self.groups, shape[2..].iter().product()];
        let (x, grad) = (input.reshaped(&sizes)?, back.grad().reshaped(&sizes)?);
        let inv_std = x.var(&within, 0.0, true)?.add(self.eps)?.rsqrt()?;
        let normalised = x.sub(&x.mean(&within, true)?)?.mul(&inv_std)?;
        back.each(|which| match which {
            0 => {
                let grad = match back.optional_input(1)? {
                    Some(weight) => grad.mul(&weight.reshaped(&[sizes[1], sizes[2], 1])?)?,
                    None => grad.clone(),
                };
                let absorbed = normalised.mul(&grad.mul(&normalised)?.mean(&within, true)?)?;
                let free = grad.sub(&grad.mean(&within, true)?)?.sub(&absorbed)?;
                free.mul(&inv_std)?.reshaped(&shape)
            }
            1 => grad.mul(&normalised)?.sum(&[0, 3], false)?.reshaped(&shape[1..2]),
            _ => grad.sum(&[0, 3], false)?.reshaped(&shape[1..2]),
        })
    }
}

fn dense(values: Option<&Tensor>) -> Result<Option<Array>> {
    values.map(|values| values.array().contiguous()).transpose()
}
