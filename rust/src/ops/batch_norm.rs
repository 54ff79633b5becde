//! Batch normalisation.

use std::sync::Arc;

use super::elementwise::map;
use super::fusion::{Affine, DeferredActivationGrad, Normalized};
use super::prelude::*;
use super::queued_norm;
use crate::backend::{NormGradients, Pointwise, RunningStatistics};
use crate::storage::Input;

const OP: &str = "batch_norm";
/// With fewer rows than this, batch norm's own kernel is faster: a layer norm gives each to a thread.
const FEWEST_ROWS: usize = 8;

/// What a batch norm takes besides its input. Each tensor has one value per channel, and the
/// input's dtype or, if that is bfloat16, float32.
#[derive(Clone, Copy, Debug)]
pub struct BatchNormOptions<'a> {
    /// Scales the normalised values.
    pub weight: Option<&'a Tensor>,
    /// Shifts them.
    pub bias: Option<&'a Tensor>,
    /// The running mean and variance: updated in training, and used otherwise.
    pub running: Option<(&'a Tensor, &'a Tensor)>,
    /// Normalises by the batch's own statistics.
    pub training: bool,
    /// The batch's share in the new running statistics.
    pub momentum: f64,
    /// Added to the variance.
    pub eps: f64,
}

impl Default for BatchNormOptions<'_> {
    fn default() -> Self {
        Self { weight: None, bias: None, running: None, training: true, momentum: 0.1, eps: 1e-5 }
    }
}

impl Tensor {
    /// Gives each channel of `(N, C, ...)` zero mean and unit variance, then scales and shifts it.
    pub fn batch_norm(&self, options: &BatchNormOptions) -> Result<Self> {
        let BatchNormOptions { weight, bias, running, training, momentum, eps } = *options;
        ensure!(
            training || running.is_some(),
            Value,
            "{OP}: outside training, the running statistics are needed"
        );
        if self.is_normalized_by_rows(options) {
            let mut rows = self.layer_norm(1, None, None, eps)?;
            if let Some(weight) = weight {
                rows = rows.mul(&weight.unsqueeze(1)?)?;
            }
            if let Some(bias) = bias {
                rows = rows.add(&bias.unsqueeze(1)?)?;
            }
            return Ok(rows);
        }
        let (mean, variance) = running.unzip();
        let op = BatchNorm {
            eps,
            momentum: running.filter(|_| training).map(|_| momentum),
            ..Default::default()
        };
        apply(op, &[self.into(), weight.into(), bias.into(), mean.into(), variance.into()])
    }

    /// Whether each channel is one contiguous row, which a layer norm takes without a transpose.
    /// That is how weights are standardised. Only valid arguments count, so errors stay the same.
    fn is_normalized_by_rows(&self, options: &BatchNormOptions) -> bool {
        if options.running.is_some()
            || self.rank() != 3
            || self.sizes().iter().any(Size::has_formula)
        {
            return false;
        }
        let (layout, dtype) = (self.layout(), self.dtype());
        let fits = |values: &&Self| {
            (values.dtype(), values.device()) == (dtype, self.device())
                && values.shape()[..] == layout.shape[1..2]
        };
        matches!(layout.shape[..], [1, rows, len] if rows >= FEWEST_ROWS && len > 1)
            && matches!(dtype, DType::F32 | DType::F64)
            && layout.strides[2] == 1
            && options.eps >= 0.0
            && [options.weight, options.bias].iter().flatten().all(fits)
    }
}

/// Takes the activations, weight, bias, mean and variance. Without the last two it uses the batch's
/// own. It saves the mean, the inverse deviation and copies of the weight and the bias as rows. Two
/// more rows serve the queue.
#[derive(Clone, Default, Serialize, Deserialize)]
pub struct BatchNorm {
    pub eps: f64,
    /// If present, it uses the batch's statistics, and moves those that it is given towards them.
    #[serde(skip)]
    momentum: Option<f64>,
    #[serde(skip)]
    from_batch: bool,
    /// Whether there is a weight, and a bias.
    #[serde(skip)]
    is_given: [bool; 2],
}

impl BatchNorm {
    fn affine(&self, saved: &Array) -> Affine {
        let (row, [weight, bias]) = (|index| queued_norm::row(saved, index), self.is_given);
        Affine {
            mean: row(0),
            inv_std: row(1),
            weight: weight.then(|| row(2)),
            bias: bias.then(|| row(3)),
        }
    }

    /// The running mean and variance, if it moves them.
    fn targets<'a>(&self, inputs: &'a Inputs<Array>) -> Result<Option<[Out<'a>; 2]>> {
        let input = inputs.get(0)?;
        let targets = self.momentum.and(inputs.optional(3).zip(inputs.optional(4)));
        let Some((mean, variance)) = targets else { return Ok(None) };
        ensure!(
            !(mean.overlaps(variance) || mean.overlaps(input) || variance.overlaps(input)),
            Value,
            "{OP}: the running statistics must not share memory with each other or the input"
        );
        // A call outside training may have kept them.
        [mean, variance].iter().try_for_each(|target| target.storage().unshare_saved())?;
        Ok(Some([mean.writable(OP)?, variance.writable(OP)?]))
    }

    /// Finds the batch's mean and inverse deviation, and moves the running statistics.
    fn measure(&self, input: &Array, affine: &Affine, targets: Option<[Out; 2]>) -> Result<()> {
        let dense = |Out(target): &Out| match target.dtype == affine.mean.dtype {
            true => target.contiguous(),
            false => target.converted(affine.mean.dtype, target.device),
        };
        let history = match &targets {
            Some([mean, variance]) => Some([dense(mean)?, dense(variance)?]),
            None => None,
        };
        let running = history.as_ref().map(|[mean, variance]| (Out(mean), Out(variance)));
        let args = (input, Out(&affine.mean), Out(&affine.inv_std), running);
        launch(OP, args, |backend, (x, mean, inv_std, running)| {
            let running = running.zip(self.momentum);
            let running = running.map(|((mean, variance), momentum)| RunningStatistics {
                mean,
                variance,
                momentum,
            });
            kernel!(backend.batch_statistics(x, self.eps, mean, inv_std, running))
        })?;
        let mut moved = targets.into_iter().flatten().zip(history.iter().flatten());
        moved.try_for_each(|(target, values)| target.copy_from(values))
    }
}

/// The saved rows, without the padding that aligns them.
fn unpadded(saved: &Array, channels: usize) -> Array {
    saved.with_layout(saved.layout.slice(1, 0, channels, 1))
}

impl Operator for BatchNorm {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, eps) = (inputs.get(0)?, self.eps);
        check::float(OP, input)?;
        let &[_, channels, ..] = input.shape() else {
            bail!(Value, "{OP}: expected shape (N, C, ...), but got {}", Tuple(input.shape()));
        };
        ensure!(eps >= 0.0, Value, "{OP}: eps must not be negative, but is {eps}");
        for (index, name) in (1..).zip(["weight", "bias", "running mean", "running variance"]) {
            let Some(values) = inputs.optional(index) else { continue };
            check::channels(OP, input, name, values, channels)?;
            check::same_or_widened(OP, input, name, values)?;
        }
        self.from_batch =
            self.momentum.is_some() || inputs.optional(3).and(inputs.optional(4)).is_none();
        self.is_given = [1, 2].map(|index| inputs.optional(index).is_some());
        ensure!(
            !self.from_batch || input.is_empty() || input.layout.numel() > channels,
            Value,
            "{OP}: training needs more than one value per channel, but the input has shape {}; use \
             a larger batch, drop_last=True or eval()",
            Tuple(input.shape())
        );
        let result = input.sibling(input.shape(), &Layout::innermost(1, input.rank()))?;
        // Each row starts as aligned as memory of its own would.
        let rows = input.sibling(&[6, channels.next_multiple_of(16)], &[0, 1])?;
        Ok(smallvec![Output::New(result), Output::Saved(rows.of(input.dtype.widened()))])
    }

    fn obstacle(&self) -> Option<String> {
        self.momentum.map(|_| check::in_training(OP))
    }

    fn has_state(&self) -> bool {
        self.momentum.is_some()
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(0, &Layout::innermost(1, inputs.get(0)?.rank()))
    }

    fn save(&self, saving: &mut Saving) {
        (0..if self.from_batch { 3 } else { 5 })
            .for_each(|input| _ = saving.input(input, &[0, 1, 2, 3, 4]));
    }

    fn defers(&self) -> bool {
        true
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let input = inputs.get(0)?.clone();
        let saved = unpadded(&outputs[1], input.shape()[1]);
        let measures = self.from_batch && !input.is_empty();
        let targets = if measures { self.targets(inputs)? } else { None };
        let (given, results) = ([1, 2].map(|index| inputs.optional(index)), [&outputs[0], &saved]);
        if measures && queued_norm::normalize_by_batch(&input, given, self.eps, results)? {
            let moved = targets.zip(self.momentum);
            return moved.map_or(Ok(()), |(targets, by)| queued_norm::follow(&saved, targets, by));
        }
        let affine = self.affine(&saved);
        saved.materialize()?;
        for (index, copy) in [(1, &affine.weight), (2, &affine.bias)] {
            copy.iter().try_for_each(|copy| Out(copy).copy_from(inputs.get(index)?))?;
        }
        if !self.from_batch {
            Out(&affine.mean).copy_from(inputs.get(3)?)?;
            let (sum, dtype) = (&affine.inv_std, affine.inv_std.dtype);
            let terms = [Input::Array(inputs.get(4)?.clone()), Input::Scalar(self.eps.into())];
            map(Pointwise::Add, dtype, &terms, Out(sum))?;
            map(Pointwise::Rsqrt, dtype, &[Input::Array(sum.clone())], Out(sum))?;
        } else if measures {
            self.measure(&input, &affine, targets)?;
        }
        if queued_norm::normalize(&input, &affine, &outputs[0])? {
            return Ok(());
        }
        outputs[0].defer(Normalized { input, affine: affine.into(), residual: None })
    }

    fn gradient(&self, back: &Backward) -> Result<Gradients> {
        if is_grad_enabled() {
            return back.through_decomposition();
        }
        let (input, saved) =
            (back.input(0)?, back.extras().next().expect("infer has asked for it"));
        let affine = Arc::new(self.affine(&unpadded(&saved.array(), input.layout().shape[1])));
        let mut op =
            BatchNormGrad { affine, from_batch: self.from_batch, of_input: back.needed[0] };
        let mut results = apply_all(&mut op, &[(&input).into(), back.grad().into()])?.into_iter();
        let (of_weight, of_bias) = (results.next(), results.next());
        Ok(smallvec![results.next(), of_weight, of_bias])
    }

    fn decompose(&self, inputs: &Inputs<Tensor>) -> Result<Results> {
        one(inputs.get(0)?.in_widened(|input| {
            let axes: Vec<_> = (0..input.rank() as isize).filter(|&axis| axis != 1).collect();
            let column = |values: &Tensor| {
                axes[1..]
                    .iter()
                    .try_fold(values.to_dtype(input.dtype())?, |all, _| all.unsqueeze(-1))
            };
            let (mean, variance) = match self.from_batch {
                true => (input.mean(&axes, true)?, input.var(&axes, 0.0, true)?),
                false => (column(inputs.get(3)?)?, column(inputs.get(4)?)?),
            };
            let [weight, bias] = [1, 2].map(|index| inputs.optional(index).map(column).transpose());
            input.standardized(&mean, &variance, self.eps, [weight?, bias?])
        }))
    }

    fn nominal_order(&self) -> NominalOrder {
        NominalOrder::LikeImages
    }
}

/// From the activations and the gradient of the result, those of the weight, the bias and perhaps
/// the activations.
#[derive(Clone)]
struct BatchNormGrad {
    affine: Arc<Affine>,
    from_batch: bool,
    of_input: bool,
}

impl Operator for BatchNormGrad {
    fn name(&self) -> &str {
        OP
    }

    fn infer(&mut self, inputs: &Inputs<&Spec>) -> Result<Outputs> {
        let (input, per_channel) = (*inputs.get(0)?, self.affine.mean.spec());
        check::same_spec(OP, inputs.get(1)?, input.shape(), input)?;
        let results = [per_channel, per_channel].into_iter().chain(self.of_input.then_some(input));
        results.map(|like| like.dense(like.dtype).map(Output::New)).try_collect_few()
    }

    fn arrange(&self, inputs: &mut Inputs<Array>) -> Result<()> {
        inputs.arrange(1, &Layout::innermost(1, inputs.get(0)?.rank()))
    }

    fn run(&self, inputs: &Inputs<Array>, outputs: &[Array]) -> Result<()> {
        let (input, grad) = (inputs.get(0)?, inputs.get(1)?);
        if input.is_empty() {
            return outputs.iter().try_for_each(|output| Out(output).fill(0));
        }
        if queued_norm::gradients([input, grad], &self.affine, self.from_batch, outputs)? {
            return Ok(());
        }
        let deferred = grad
            .recipe::<DeferredActivationGrad>()
            .filter(|own| own.op.affine.mean.coincides(&self.affine.mean));
        let (grad, activation) =
            deferred.as_ref().map_or((grad, None), |own| (&own.grad, Some(own.op.activation)));
        let results = (outputs.get(2).map(Out), Out(&outputs[0]), Out(&outputs[1]));
        launch(
            OP,
            (input, self.affine.args(), grad, results),
            |backend, (x, affine, dy, results)| {
                let (norm, (input, weight, bias)) = (Affine::views(affine), results);
                let results = NormGradients { input, weight, bias };
                kernel!(backend.batch_norm_grad(x, norm, self.from_batch, activation, dy, results))
            },
        )
    }
}

impl Tensor {
    /// What every norm does with its statistics, its weight and its bias, in ordinary ops.
    pub(super) fn standardized(
        &self,
        mean: &Self,
        variance: &Self,
        eps: f64,
        [weight, bias]: [Option<Self>; 2],
    ) -> Result<Self> {
        let plain = self.sub(mean)?.mul(&variance.add(eps)?.rsqrt()?)?;
        let scaled = weight.map_or(Ok(plain.clone()), |weight| plain.mul(&weight))?;
        bias.map_or(Ok(scaled.clone()), |bias| scaled.add(&bias))
    }
}
