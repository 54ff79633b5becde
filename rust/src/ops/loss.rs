//! Losses against class indices.

use super::pointwise;
use super::prelude::*;
use crate::backend::Pointwise;
use crate::base::ErrorKind;

/// How the losses of a batch are combined.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum LossReduction {
    /// Their mean, weighted by the class weights.
    #[default]
    Mean,
    /// Their sum.
    Sum,
    /// Not at all.
    None,
}

/// The settings of a loss against class indices.
#[derive(Clone, Copy, Debug)]
pub struct ClassLossOptions<'a> {
    /// One factor per class.
    pub weight: Option<&'a Tensor>,
    /// Targets of this value count for nothing.
    pub ignore_index: i64,
    /// How the losses of a batch are combined.
    pub reduction: LossReduction,
    /// The share of each target that is spread evenly over all classes.
    pub label_smoothing: f64,
}

impl Default for ClassLossOptions<'_> {
    fn default() -> Self {
        Self {
            weight: None,
            ignore_index: -100,
            reduction: LossReduction::Mean,
            label_smoothing: 0.0,
        }
    }
}

impl Tensor {
    /// The cross-entropy of scores `(N, C, ...)` or `(C)` against class indices `(N, ...)` or `()`.
    pub fn cross_entropy(&self, target: &Self, options: &ClassLossOptions) -> Result<Self> {
        self.class_loss(true, target, options)
    }

    /// Like [`cross_entropy`](Self::cross_entropy), for log-probabilities.
    pub fn nll_loss(&self, target: &Self, options: &ClassLossOptions) -> Result<Self> {
        self.class_loss(false, target, options)
    }

    fn class_loss(
        &self,
        takes_scores: bool,
        target: &Self,
        options: &ClassLossOptions,
    ) -> Result<Self> {
        let ClassLossOptions { weight, ignore_index, reduction, label_smoothing } = *options;
        let options = ClassLossOptions { weight: None, ignore_index, reduction, label_smoothing };
        apply(ClassLoss { takes_scores, options }, &[self.into(), target.into(), weight.into()])
    }
}

/// Takes the scores or log-probabilities, the targets and perhaps the weights of the classes.
#[derive(Clone)]
struct ClassLoss {
    takes_scores: bool,
    options: ClassLossOptions<'static>,
}

impl Operator for ClassLoss {
    fn name(&self) -> &str {
        if self.takes_scores { "cross_entropy" } else { "nll_loss" }
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (op, input, target) = (self.name(), inputs.get(0)?, inputs.get(1)?);
        check::float(op, input)?;
        ensure!(
            matches!(target.dtype, DType::I64 | DType::U8),
            Type,
            "{op}: class indices must be int64, not {}; use long()",
            target.dtype
        );
        ensure!(input.rank() > 0, Value, "{op}: the input needs a dimension for the classes");
        let axis = usize::from(input.rank() > 1);
        let expected = input.layout.without(&[axis]).shape;
        ensure!(
            target.layout.shape == expected,
            Value,
            "{op}: an input of shape {} needs a target of shape {}, not {}",
            Tuple(input.shape()),
            Tuple(&expected),
            Tuple(target.shape())
        );
        if let Some(weight) = inputs.optional(2) {
            check::per_channel(op, input, "weight", weight, input.shape()[axis])?;
        }
        let smoothing = self.options.label_smoothing;
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            Value,
            "{op}: label_smoothing {smoothing} is not from 0 to 1"
        );
        let shape =
            if self.options.reduction == LossReduction::None { expected } else { Dims::new() };
        new_output(input.sibling(&shape, &Layout::row_major(shape.len()))?)
    }

    fn has_kernel(&self, _: &Inputs<&Spec>) -> bool {
        false
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        let (input, target) = (inputs.get(0)?, inputs.get(1)?);
        let axis = usize::from(input.rank() > 1);
        let mut sizes = input.sizes();
        sizes.remove(axis);
        for (own, other) in sizes.iter().zip(&target.sizes()) {
            own.equals(other).holds("a loss needs a target for each prediction");
        }
        one(input.in_widened(|input| match self.takes_scores {
            true => self.picked(&input.log_softmax(axis as isize)?, axis, inputs),
            false => self.picked(input, axis, inputs),
        }))
    }
}

impl ClassLoss {
    /// The loss of these log-probabilities.
    fn picked(&self, input: &Tensor, axis: usize, inputs: &Inputs<Tensor>) -> Result<Tensor> {
        let (op, options, along) = (self.name(), &self.options, axis as isize);
        let target = inputs.get(1)?.unsqueeze(along)?;
        let counts = target.ne(options.ignore_index)?;
        let classes = counts.choose(&target.to_dtype(DType::I64)?, 0)?;
        let spread = |weight: &Tensor| {
            let sizes = input.sizes();
            let column =
                (0..sizes.len()).map(|i| if i == axis { sizes[i].clone() } else { 1.into() });
            weight.to_dtype(input.dtype())?.regrouped(column.collect())?.expand_to(sizes.clone())
        };
        let weighted = inputs.optional(2).map(spread).transpose()?;
        let of_target = |values: &Tensor| {
            values.gather(along, &classes).map_err(|cause| match cause.kind() {
                ErrorKind::Index => {
                    error!(
                        Index,
                        "{op}: targets must be below {} classes or ignore_index ({cause})",
                        input.shape()[axis]
                    )
                }
                _ => cause,
            })
        };

        let weights = weighted.as_ref().map(of_target).transpose()?;
        let mut scores = of_target(input)?;
        if let Some(weights) = &weights {
            scores = scores.mul(weights)?;
        }
        if options.label_smoothing > 0.0 {
            let all = weighted.map_or_else(|| Ok(input.clone()), |weight| input.mul(&weight))?;
            let spread = all.mean(&[along], true)?.mul(options.label_smoothing)?;
            scores = scores.mul(1.0 - options.label_smoothing)?.add(&spread)?;
        }
        if options.reduction == LossReduction::Mean {
            let shares = weights.map_or_else(|| Ok(counts.clone()), |w| counts.choose(&w, 0))?;
            let [total, share] =
                [counts.choose(&scores, 0)?, shares].map(|all| all.sum(&[], false));
            // `-total / share`, in one op.
            return pointwise(
                Pointwise::Addcdiv,
                &[0.into(), (&total?).into(), (&share?).into(), (-1).into()],
            );
        }
        let losses = counts.choose(&scores.neg()?, 0)?;
        if options.reduction == LossReduction::Sum {
            losses.sum(&[], false)
        } else {
            losses.squeeze(&[along])
        }
    }
}
