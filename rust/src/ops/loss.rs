//! Losses against class indices.

use super::check;
use crate::base::{DType, Dims, ErrorKind, Result, Tuple, ensure, error};
use crate::tensor::Tensor;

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
        let axis = self.class_axis("cross_entropy", target, options)?;
        self.in_widened(|scores| {
            scores.log_softmax(axis as isize)?.class_loss("cross_entropy", axis, target, options)
        })
    }

    /// Like [`cross_entropy`](Self::cross_entropy), for log-probabilities.
    pub fn nll_loss(&self, target: &Self, options: &ClassLossOptions) -> Result<Self> {
        let axis = self.class_axis("nll_loss", target, options)?;
        self.in_widened(|logs| logs.class_loss("nll_loss", axis, target, options))
    }

    /// Checks the arguments, and finds the axis of the classes.
    fn class_axis(&self, op: &str, target: &Self, options: &ClassLossOptions) -> Result<usize> {
        let (input, dtype) = (self.array(), target.dtype());
        check::float(op, &input)?;
        ensure!(
            matches!(dtype, DType::I64 | DType::U8),
            Type,
            "{op}: class indices must be int64, not {dtype}; use long()"
        );
        ensure!(input.rank() > 0, Value, "{op}: the input needs a dimension for the classes");
        let axis = usize::from(input.rank() > 1);
        let expected = input.layout().without(&[axis]).shape;
        ensure!(
            target.shape() == expected,
            Value,
            "{op}: an input of shape {} needs a target of shape {}, not {}",
            Tuple(input.shape()),
            Tuple(&expected),
            Tuple(&target.shape())
        );
        if let Some(weight) = options.weight {
            check::per_channel(op, &input, "weight", &weight.array(), input.shape()[axis])?;
        }
        let smoothing = options.label_smoothing;
        ensure!(
            (0.0..=1.0).contains(&smoothing),
            Value,
            "{op}: label_smoothing {smoothing} is not from 0 to 1"
        );
        Ok(axis)
    }

    fn class_loss(
        &self,
        op: &str,
        axis: usize,
        target: &Self,
        options: &ClassLossOptions,
    ) -> Result<Self> {
        let (shape, along) = (self.shape(), axis as isize);
        let counts = target.ne(options.ignore_index)?;
        let classes = counts.choose(&target.to_dtype(DType::I64)?, 0)?.unsqueeze(along)?;
        let weighted = match options.weight {
            Some(weight) => {
                let column: Dims =
                    (0..shape.len()).map(|i| if i == axis { shape[i] } else { 1 }).collect();
                Some(weight.to_dtype(self.dtype())?.reshaped(&column)?.expanded(&shape)?)
            }
            None => None,
        };
        let of_target = |values: &Self| {
            let picked = values.gather(along, &classes).map_err(|cause| match cause.kind() {
                ErrorKind::Index => {
                    error!(
                        Index,
                        "{op}: targets must be below {} classes or ignore_index ({cause})",
                        shape[axis]
                    )
                }
                _ => cause,
            });
            picked?.squeeze(&[along])
        };

        let weights = weighted.as_ref().map(of_target).transpose()?;
        let mut scores = of_target(self)?;
        if let Some(weights) = &weights {
            scores = scores.mul(weights)?;
        }
        if options.label_smoothing > 0.0 {
            let all = weighted.map_or_else(|| Ok(self.clone()), |weight| self.mul(&weight))?;
            let spread = all.mean(&[along], false)?.mul(options.label_smoothing)?;
            scores = scores.mul(1.0 - options.label_smoothing)?.add(&spread)?;
        }
        let losses = counts.choose(&scores.neg()?, 0)?;
        match options.reduction {
            LossReduction::None => Ok(losses),
            LossReduction::Sum => losses.sum(&[], false),
            LossReduction::Mean => {
                let shares =
                    weights.map_or_else(|| Ok(counts.clone()), |w| counts.choose(&w, 0))?;
                losses.sum(&[], false)?.div(&shares.sum(&[], false)?)
            }
        }
    }
}
