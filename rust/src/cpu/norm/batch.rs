//! Batch normalisation.

use std::iter::repeat_n;

use super::rows::Rows;
use crate::backend::{Activation, NormGradients, Normalization, RunningStatistics, View, ViewMut};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::host::{dense_mut, rows, rows_mut, span, with_float};
use crate::cpu::memory::Buffer;
use crate::cpu::number::{Number, Real};

fn rows_of(input: &View) -> Rows {
    Rows::new(input.numel() / input.shape()[1], input.shape()[1])
}

/// The mean, `inv_std * weight`, and the bias.
fn coefficients<T: Real>(rows: Rows, norm: &Normalization) -> Result<[Buffer<T>; 3]> {
    let (mean, inv_std) = (span::<T>(&norm.mean), span::<T>(&norm.inv_std));
    let [weight, bias] = [norm.weight, norm.bias].map(|values| values.as_ref().map(span::<T>));
    let scale = rows.repeat(|i| inv_std[i] * weight.map_or(T::ONE, |weight| weight[i]))?;
    Ok([rows.repeat(|i| mean[i])?, scale, rows.repeat(|i| bias.map_or(T::ZERO, |bias| bias[i]))?])
}

#[inline(always)]
fn normalize<T: Real>(x: T, [mean, scale, bias]: [T; 3]) -> T {
    (x - mean) * scale + bias
}

/// A missing bound is NaN, which no value reaches.
#[derive(Clone, Copy)]
struct Limits<T>(T, T);

impl<T: Real> Limits<T> {
    fn new(activation: Option<Activation>) -> Self {
        let bounds = activation.map(|own| own.bounds().expect("only a GPU gets others"));
        let limit = |bound: Option<f64>| T::from_f64(bound.unwrap_or(f64::NAN));
        Self(limit(bounds.map(|bounds| bounds.low)), limit(bounds.and_then(|bounds| bounds.high)))
    }

    #[inline(always)]
    fn clamp(self, value: T) -> T {
        let raised = if value <= self.0 { self.0 } else { value };
        if raised >= self.1 { self.1 } else { raised }
    }

    #[inline(always)]
    fn gate(self, value: T, gradient: T) -> T {
        if (value <= self.0) | (value >= self.1) { T::ZERO } else { gradient }
    }
}

/// From each channel's mean, and the sum of its `count` squared deviations.
fn store_statistics<T: Real>(
    moments: impl Iterator<Item = [f64; 2]>,
    count: usize,
    eps: f64,
    results: [ViewMut; 2],
    running: Option<RunningStatistics>,
) {
    let ([means, inv_stds], count) = (results.map(dense_mut::<T>), count as f64);
    let mut running =
        running.map(|old| (dense_mut::<T>(old.mean), dense_mut::<T>(old.variance), old.momentum));
    for (channel, [mean, spread]) in moments.enumerate() {
        means[channel] = T::from_f64(mean);
        inv_stds[channel] = T::from_f64(1.0 / (spread / count + eps).sqrt());
        if let Some((means, variances, momentum)) = &mut running {
            for (old, new) in [(means, mean), (variances, spread / (count - 1.0))] {
                let kept = (1.0 - *momentum) * old[channel].cast::<f64>();
                old[channel] = T::from_f64(kept + *momentum * new);
            }
        }
    }
}

impl Cpu {
    /// Each channel's mean and `1 / sqrt(variance + eps)`, accurate even if the mean dwarfs the
    /// spread. In the batch norm kernels activations are channels last, of any rank from 2, and
    /// per-channel values are contiguous. There are at least two values per channel.
    pub fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let rows = rows_of(&input);
            let moments = rows.moments(span::<T>(&input))?.into_iter();
            store_statistics::<T>(moments, rows.count, eps, [mean, inv_std], running);
            Ok(())
        })
    }

    /// From the `moments` of `count` rows, six rows of float32: the mean, `inv_std`, the weight, the
    /// bias, `inv_std * weight` and the unbiased variance. Each run of `members` channels is pooled.
    pub fn statistics_of_moments(
        &self,
        moments: View,
        [count, members]: [usize; 2],
        eps: f64,
        affine: [Option<View>; 2],
        output: ViewMut,
    ) {
        let ([sums, squares], count) = (rows::<f64, 2>(&moments), (count * members) as f64);
        let [means, inv_stds, weights, biases, scales, variances] = rows_mut::<f32, 6>(output);
        for (copy, given, absent) in [(&mut *weights, affine[0], 1.0), (biases, affine[1], 0.0)] {
            match given {
                Some(values) => copy.copy_from_slice(span(&values)),
                None => copy.fill(absent),
            }
        }
        let pool = |of: &[f64]| {
            of.chunks(members).flat_map(|run| repeat_n(run.iter().sum(), members)).collect()
        };
        let pooled: Option<[Vec<f64>; 2]> = (members > 1).then(|| [sums, squares].map(pool));
        let [sums, squares] = pooled.as_ref().map_or([sums, squares], |[a, b]| [a, b]);
        for channel in 0..sums.len() {
            let mean = sums[channel] / count;
            let spread = (squares[channel] - sums[channel] * mean).clamp(0.0, f64::INFINITY);
            means[channel] = mean as f32;
            inv_stds[channel] = (1.0 / (spread / count + eps).sqrt()) as f32;
            scales[channel] = inv_stds[channel] * weights[channel];
            variances[channel] = (spread / (count - 1.0)) as f32;
        }
    }

    /// From the `gradient_sums` of `count` rows: the gradients of the weight and the bias, and the three
    /// rows that make the input's `(grad - level - (x - mean) * slope) * scale`.
    pub fn gradients_of_sums(
        &self,
        sums: View,
        count: usize,
        (inv_std, weight): (View, Option<View>),
        [of_weight, of_bias, terms]: [ViewMut; 3],
    ) {
        let ([sums, products], weight) = (rows::<f64, 2>(&sums), weight.as_ref().map(span::<f32>));
        let [of_weight, of_bias] = [of_weight, of_bias].map(dense_mut::<f32>);
        let [level, slope, scale] = rows_mut::<f32, 3>(terms);
        for (channel, &inv_std) in span::<f32>(&inv_std).iter().enumerate() {
            let (sum, product) = (sums[channel], products[channel] * f64::from(inv_std));
            (of_weight[channel], of_bias[channel]) = (product as f32, sum as f32);
            level[channel] = (sum / count as f64) as f32;
            slope[channel] = (product * f64::from(inv_std) / count as f64) as f32;
            scale[channel] = inv_std * weight.map_or(1.0, |weight| weight[channel]);
        }
    }

    /// Normalises each channel, then adds the residual, then applies the activation.
    pub fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        activation: Option<Activation>,
        output: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let (rows, x, limits) = (rows_of(&input), span::<T>(&input), Limits::new(activation));
            let affine = coefficients::<T>(rows, &norm)?;
            let (affine, output) =
                (affine.each_ref().map(|values| &**values), dense_mut::<T>(output));
            match residual.as_ref().map(span::<T>) {
                Some(skip) => rows.apply([x, skip], affine, output, move |[x, skip], affine| {
                    limits.clamp(normalize(x, affine) + skip)
                }),
                None => rows.apply([x], affine, output, move |[x], affine| {
                    limits.clamp(normalize(x, affine))
                }),
            }
            Ok(())
        })
    }

    /// The gradients of `batch_norm`. If `from_batch`, the statistics were the input's own, and
    /// its gradient flows through them too. With an `activation`, `grad_output` is the gradient
    /// after that, without a residual. Its input is worked out again to the bit.
    pub fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        activation: Option<Activation>,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let (rows, inputs) = (rows_of(&input), [span::<T>(&input), span::<T>(&grad_output)]);
            let ([mean, scale, shift], limits) =
                (coefficients::<T>(rows, &norm)?, Limits::new(activation));
            let inv_std = |channel: usize| span::<T>(&norm.inv_std)[channel].cast::<f64>();
            let sums = rows.sums(inputs, [&mean, &scale, &shift], move |[x, g], affine| {
                [limits.gate(normalize(x, affine), g), x - affine[0]]
            })?;
            let (weight, bias) = (dense_mut::<T>(gradients.weight), dense_mut::<T>(gradients.bias));
            for (channel, [sum, product]) in sums.iter().enumerate() {
                weight[channel] = T::from_f64(product * inv_std(channel));
                bias[channel] = T::from_f64(*sum);
            }
            let Some(output) = gradients.input.map(dense_mut::<T>) else { return Ok(()) };
            if !from_batch {
                rows.apply(inputs, [&mean, &scale, &shift], output, move |[x, g], affine| {
                    limits.gate(normalize(x, affine), g) * affine[1]
                });
                return Ok(());
            }
            let count = rows.count as f64;
            let level = rows.repeat(|i| T::from_f64(sums[i][0] / count))?;
            let slope = rows.repeat(|i| T::from_f64(sums[i][1] * inv_std(i).powi(2) / count))?;
            let coefficients = [&*mean, &scale, &shift, &level, &slope];
            rows.apply(
                inputs,
                coefficients,
                output,
                move |[x, g], [mean, scale, shift, level, slope]| {
                    (limits.gate(normalize(x, [mean, scale, shift]), g)
                        - level
                        - (x - mean) * slope)
                        * scale
                },
            );
            Ok(())
        })
    }
}
