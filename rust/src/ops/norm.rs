//! Batch normalisation.

use std::sync::Arc;

use smallvec::smallvec;

use super::check;
use super::fusion::{Affine, Masked, Normalized};
use crate::backend::{NormGradients, RunningStatistics};
use crate::base::{DType, Dims, Layout, Result, Tuple, bail, ensure};
use crate::storage::{Array, Out, kernel, launch};
use crate::tensor::{Backward, Gradients, Op, Step, Tensor, is_grad_enabled};

const OP: &str = "batch_norm";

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
        let BatchNormOptions { weight, bias, running, training, eps, .. } = *options;
        let (running_mean, running_var) = running.unzip();
        let input = self.channels_last()?;
        let source = input.array();
        check::float(OP, &source)?;
        let &[_, channels, ..] = source.shape() else {
            bail!(Value, "{OP}: expected shape (N, C, ...), but got {}", Tuple(source.shape()));
        };
        ensure!(eps >= 0.0, Value, "{OP}: eps must not be negative, but is {eps}");
        let per_channel = |name, values: Option<&Self>| {
            let Some(values) = values.map(Self::array) else { return Ok(None) };
            check::channels(OP, &source, name, &values, channels)?;
            check::same_or_widened(OP, &source, name, &values)?;
            match values.dtype() {
                DType::BF16 => values.converted(DType::F32, values.device()).map(Some),
                _ => values.contiguous().map(Some),
            }
        };
        let inputs = [Some(&input), weight, bias, running_mean, running_var];
        let step = Step::new(Op::BatchNorm { training, eps }, inputs);
        let step = step.keep(0, &[0, 1, 2]).keep(1, &[0]);
        let snapshot = |values: Option<Array>| values.map(|values| values.copied(&[0])).transpose();
        let scale = snapshot(per_channel("weight", weight)?)?;
        let shift = snapshot(per_channel("bias", bias)?)?;
        let history = per_channel("running mean", running_mean)?
            .zip(per_channel("running variance", running_var)?);

        let [mean, inv_std] = match history {
            _ if training => measure(&source, history, options)?,
            Some((mean, variance)) => {
                [mean.copied(&[0])?, Self::from(variance).add(eps)?.rsqrt()?.array()]
            }
            None => bail!(Value, "{OP}: outside training, the running statistics are needed"),
        };
        let affine = Arc::new(Affine { mean, inv_std, weight: scale, bias: shift });
        let output = source.empty_like(source.dtype())?;
        let output = output.deferred(Normalized {
            input: source,
            affine: affine.clone(),
            residual: None,
        })?;

        let rule = Rule { affine, from_batch: training, eps };
        Ok(step.finish(output, move |back| {
            if is_grad_enabled() { rule.composed_grad(back) } else { rule.fused_grad(back) }
        }))
    }
}

/// The batch's mean and inverse deviation. Moves the running statistics, of which `history` is a
/// dense form.
fn measure(
    input: &Array,
    history: Option<(Array, Array)>,
    options: &BatchNormOptions,
) -> Result<[Array; 2]> {
    let BatchNormOptions { momentum, eps, .. } = *options;
    let channels = input.shape()[1];
    let per_channel =
        || Array::empty(Layout::contiguous(&[channels])?, input.dtype().widened(), input.device());
    let [mean, inv_std] = [per_channel()?, per_channel()?];
    if input.is_empty() {
        return Ok([mean, inv_std]);
    }
    ensure!(
        input.layout().numel() > channels,
        Value,
        "{OP}: training needs more than one value per channel, but the input has shape {}; use \
             a larger batch, drop_last=True or eval()",
        Tuple(input.shape())
    );
    let mut running = None;
    if let Some((mean, variance)) = &history {
        ensure!(
            !(mean.overlaps(variance) || mean.overlaps(input) || variance.overlaps(input)),
            Value,
            "{OP}: the running statistics must not share memory with each other or the input"
        );
        running = Some((mean.writable(OP)?, variance.writable(OP)?));
    }
    launch(
        OP,
        (input, Out(&mean), Out(&inv_std), running),
        |backend, (x, mean, inv_std, running)| {
            let running =
                running.map(|(mean, variance)| RunningStatistics { mean, variance, momentum });
            kernel!(backend.batch_statistics(x, eps, mean, inv_std, running))
        },
    )?;
    if let (Some((mean, variance)), Some(homes)) = (history, options.running) {
        homes.0.array().writable(OP)?.copy_from(&mean)?;
        homes.1.array().writable(OP)?.copy_from(&variance)?;
    }
    Ok([mean, inv_std])
}

/// What the gradient of one call needs.
struct Rule {
    affine: Arc<Affine>,
    from_batch: bool,
    eps: f64,
}

impl Rule {
    fn fused_grad(&self, back: &Backward) -> Result<Gradients> {
        let (input, grad) = (back.input(0)?.array(), back.grad().channels_last()?.array());
        let masked =
            grad.recipe::<Masked>().filter(|masked| Arc::ptr_eq(&masked.affine, &self.affine));
        let (grad, bounds) = masked.as_ref().map_or((&grad, None), |m| (&m.grad, Some(m.bounds)));
        let of_input = back.needed[0].then(|| input.empty_like(input.dtype())).transpose()?;
        let per_channel = || self.affine.mean.empty_like(input.dtype().widened());
        let (of_weight, of_bias) = (per_channel()?, per_channel()?);
        if input.is_empty() {
            Out(&of_weight).fill(0)?;
            Out(&of_bias).fill(0)?;
        } else {
            let results = (of_input.as_ref().map(Out), Out(&of_weight), Out(&of_bias));
            let args = (&input, self.affine.args(), grad, results);
            launch(OP, args, |backend, (x, affine, dy, (input, weight, bias))| {
                let (norm, results) =
                    (Affine::views(affine), NormGradients { input, weight, bias });
                kernel!(backend.batch_norm_grad(x, norm, self.from_batch, bounds, dy, results))
            })?;
        }
        Ok(smallvec![of_input.map(Tensor::from), Some(of_weight.into()), Some(of_bias.into())])
    }

    /// The same gradients in ordinary ops, for a backward pass that is itself recorded.
    fn composed_grad(&self, back: &Backward) -> Result<Gradients> {
        let dtype = self.affine.mean.dtype();
        let (input, grad) = (back.input(0)?.to_dtype(dtype)?, back.grad().to_dtype(dtype)?);
        let axes: Vec<_> = (0..input.rank() as isize).filter(|&axis| axis != 1).collect();
        let column: Dims =
            self.affine.mean.shape().iter().copied().chain(axes[1..].iter().map(|_| 1)).collect();
        let spread = |values: &Array| Tensor::from(values.clone()).reshaped(&column);
        let (mean, inv_std) = match self.from_batch {
            true => {
                (input.mean(&axes, true)?, input.var(&axes, 0.0, true)?.add(self.eps)?.rsqrt()?)
            }
            false => (spread(&self.affine.mean)?, spread(&self.affine.inv_std)?),
        };
        let normalised = input.sub(&mean)?.mul(&inv_std)?;
        let along_input = grad.mul(&normalised)?;
        back.each(|which| match which {
            0 => {
                let mut free = grad.clone();
                if self.from_batch {
                    let absorbed = normalised.mul(&along_input.mean(&axes, true)?)?;
                    free = grad.sub(&grad.mean(&axes, true)?)?.sub(&absorbed)?;
                }
                match back.optional_input(1)? {
                    Some(weight) => free.mul(&inv_std.mul(&weight.reshaped(&column)?)?),
                    None => free.mul(&inv_std),
                }
            }
            1 => along_input.sum(&axes, false),
            2 => grad.sum(&axes, false),
            _ => bail!(Autograd, "{OP}: the running statistics have no gradient; detach() them"),
        })
    }
}
