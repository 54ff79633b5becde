//! Batch normalisation of channels-last rows.
//!
//! Narrow rows are taken in groups, with the per-channel values repeated to match, so that every
//! loop is long whatever the number of channels.

use super::fold::{self, rows_per_group};
use super::host::{dense_mut, span};
use super::memory::Buffer;
use super::number::Real;
use super::threads::{self, GRAIN, share};
use crate::backend::{Bounds, NormGradients, Normalization, RunningStatistics, View, ViewMut};
use crate::base::Result;

/// The most partial sums per channel, and so the most threads that a sum can use.
const PARTS: usize = 64;
/// How many terms are added in the input's own precision.
const SHORT_SUM: usize = 16;

#[derive(Clone, Copy)]
struct Rows {
    count: usize,
    channels: usize,
    /// The elements in a group of rows.
    lanes: usize,
}

impl Rows {
    fn of(input: &View) -> Self {
        let channels = input.shape()[1];
        let count = input.numel() / channels;
        Self { count, channels, lanes: channels * rows_per_group(channels).min(count.div_ceil(4)) }
    }

    /// A value per channel, repeated over a group.
    fn repeat<T: Real>(self, value: impl Fn(usize) -> T) -> Result<Buffer<T>> {
        let mut values = Buffer::new(self.lanes)?;
        let (first, others) = values.split_at_mut(self.channels);
        first.iter_mut().enumerate().for_each(|(channel, slot)| *slot = value(channel));
        others.iter_mut().zip(first.iter().cycle()).for_each(|(slot, value)| *slot = *value);
        Ok(values)
    }

    /// Each channel's sums of `u` and of `u * d`, where `[u, d] = terms(inputs, coefficients)`.
    fn sums<T: Real, const I: usize, const C: usize>(
        self,
        inputs: [&[T]; I],
        coefficients: [&[T]; C],
        terms: impl Fn([T; I], [T; C]) -> [T; 2] + Sync,
    ) -> Result<Vec<[f64; 2]>> {
        let x = inputs[0];
        let (lanes, groups) = (self.lanes, x.len().div_ceil(self.lanes));
        let parts = (x.len() / GRAIN.max(64 * lanes)).clamp(1, PARTS);
        let part_len = (2 * lanes).next_multiple_of(16);
        let mut partial = Buffer::<f64>::new(parts * part_len)?;
        let mut short = Buffer::<T>::new(parts * part_len)?;
        let mut tasks: Vec<_> =
            partial.chunks_mut(part_len).zip(short.chunks_mut(part_len)).collect();
        threads::for_each_chunk(&mut tasks, 1, |task, sums| {
            // Last part first: the previous kernel has left the end in the cache, and the next one
            // will want the start.
            let groups = share(groups, parts - 1 - task, parts);
            let range = groups.start * lanes..x.len().min(groups.end * lanes);
            let (inputs, (totals, short)) =
                (window(inputs, range.start, range.len()), &mut sums[0]);
            totals.fill(0.0);
            accumulate(inputs, coefficients, &terms, &mut short[..2 * lanes], totals);
        });
        fold::merge_rows(&mut partial, part_len, fold::merge::<fold::Sum, f64>);
        for sums in partial[..2 * lanes].chunks_mut(lanes) {
            fold::merge_rows(sums, self.channels, fold::merge::<fold::Sum, f64>);
        }
        Ok((0..self.channels).map(|channel| [partial[channel], partial[lanes + channel]]).collect())
    }

    /// Writes `formula(inputs, coefficients)` for each element.
    fn apply<T: Real, const I: usize, const C: usize>(
        self,
        inputs: [&[T]; I],
        coefficients: [&[T]; C],
        output: ViewMut,
        formula: impl Fn([T; I], [T; C]) -> T + Sync,
    ) {
        threads::for_each_rows(dense_mut::<T>(output), self.lanes, |start, output| {
            T::vectorize(
                #[inline(always)]
                || {
                    for (group, output) in output.chunks_mut(self.lanes).enumerate() {
                        let (first, len) = (start + group * self.lanes, output.len());
                        let (inputs, coefficients) =
                            (window(inputs, first, len), window(coefficients, 0, len));
                        #[expect(clippy::needless_range_loop, reason = "drops the bounds checks")]
                        for lane in 0..len {
                            output[lane] =
                                formula(column(&inputs, lane), column(&coefficients, lane));
                        }
                    }
                },
            );
        });
    }
}

#[inline(always)]
fn column<T: Real, const N: usize>(rows: &[&[T]; N], lane: usize) -> [T; N] {
    let mut values = [T::ZERO; N];
    for row in 0..N {
        values[row] = rows[row][lane];
    }
    values
}

/// Adds some groups in the input's precision, in `short`, and then their total to `totals` in
/// double precision. Going through memory in one line is twice as fast as several rows at a time.
fn accumulate<T: Real, const I: usize, const C: usize>(
    inputs: [&[T]; I],
    coefficients: [&[T]; C],
    terms: &impl Fn([T; I], [T; C]) -> [T; 2],
    short: &mut [T],
    totals: &mut [f64],
) {
    let (len, lanes) = (inputs[0].len(), short.len() / 2);
    T::vectorize(
        #[inline(always)]
        || {
            for block in (0..len).step_by(SHORT_SUM * lanes) {
                short.fill(T::ZERO);
                for start in (block..len.min(block + SHORT_SUM * lanes)).step_by(lanes) {
                    let (first, second) = short.split_at_mut(lanes);
                    let width = lanes.min(len - start);
                    let (inputs, coefficients) =
                        (window(inputs, start, width), window(coefficients, 0, width));
                    add_group(
                        inputs,
                        coefficients,
                        terms,
                        &mut first[..width],
                        &mut second[..width],
                    );
                }
                totals.iter_mut().zip(&*short).for_each(|(total, sum)| *total += sum.cast::<f64>());
            }
        },
    );
}

#[inline(always)]
fn window<T, const N: usize>(mut rows: [&[T]; N], start: usize, len: usize) -> [&[T]; N] {
    for row in &mut rows {
        *row = &row[start..][..len];
    }
    rows
}

#[inline(always)]
fn add_group<T: Real, const I: usize, const C: usize>(
    inputs: [&[T]; I],
    coefficients: [&[T]; C],
    terms: &impl Fn([T; I], [T; C]) -> [T; 2],
    first: &mut [T],
    second: &mut [T],
) {
    for lane in 0..first.len() {
        let [u, d] = terms(column(&inputs, lane), column(&coefficients, lane));
        (first[lane], second[lane]) = (first[lane] + u, second[lane] + u * d);
    }
}

pub fn batch_statistics<T: Real>(
    input: View,
    eps: f64,
    mean: ViewMut,
    inv_std: ViewMut,
    running: Option<RunningStatistics>,
) -> Result<()> {
    let (rows, x) = (Rows::of(&input), span::<T>(&input));
    let count = rows.count as f64;
    // Sums about a point near the mean keep their digits. A few rows nearly always give one.
    let samples = [0, 1, 2, 3].map(|i| (2 * i + 1) * rows.count / 9 * rows.channels);
    let guess =
        |channel: usize| samples.map(|row| x[row + channel].cast::<f64>() / 4.0).iter().sum();
    let mut center = rows.repeat(|channel| T::from_f64(guess(channel)))?;
    let moments = |center: &[T]| rows.sums([x], [center], |[x], [center]| [x - center; 2]);
    let mut sums = moments(&center)?;
    if sums.iter().any(|[sum, squares]| sum * sum > 0.9 * count * squares) {
        center = rows.repeat(|i| T::from_f64(center[i].cast::<f64>() + sums[i][0] / count))?;
        sums = moments(&center)?;
    }
    let (means, inv_stds) = (dense_mut::<T>(mean), dense_mut::<T>(inv_std));
    let mut running =
        running.map(|old| (dense_mut::<T>(old.mean), dense_mut::<T>(old.variance), old.momentum));
    for (channel, [sum, squares]) in sums.into_iter().enumerate() {
        let mean = center[channel].cast::<f64>() + sum / count;
        let spread = (squares - sum * sum / count).clamp(0.0, f64::INFINITY);
        means[channel] = T::from_f64(mean);
        inv_stds[channel] = T::from_f64(1.0 / (spread / count + eps).sqrt());
        if let Some((means, variances, momentum)) = &mut running {
            for (old, new) in [(means, mean), (variances, spread / (count - 1.0))] {
                let kept = (1.0 - *momentum) * old[channel].cast::<f64>();
                old[channel] = T::from_f64(kept + *momentum * new);
            }
        }
    }
    Ok(())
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
    fn new(bounds: Option<Bounds>) -> Self {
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

pub fn batch_norm<T: Real>(
    input: View,
    norm: Normalization,
    residual: Option<View>,
    bounds: Option<Bounds>,
    output: ViewMut,
) -> Result<()> {
    let (rows, x, limits) = (Rows::of(&input), span::<T>(&input), Limits::new(bounds));
    let affine = coefficients::<T>(rows, &norm)?;
    let affine = affine.each_ref().map(|values| &**values);
    match residual.as_ref().map(span::<T>) {
        Some(skip) => rows.apply([x, skip], affine, output, move |[x, skip], affine| {
            limits.clamp(normalize(x, affine) + skip)
        }),
        None => {
            rows.apply([x], affine, output, move |[x], affine| limits.clamp(normalize(x, affine)))
        }
    }
    Ok(())
}

pub fn batch_norm_grad<T: Real>(
    input: View,
    norm: Normalization,
    from_batch: bool,
    bounds: Option<Bounds>,
    grad_output: View,
    gradients: NormGradients,
) -> Result<()> {
    let (rows, inputs) = (Rows::of(&input), [span::<T>(&input), span::<T>(&grad_output)]);
    let ([mean, scale, shift], limits) = (coefficients::<T>(rows, &norm)?, Limits::new(bounds));
    let inv_std = |channel: usize| span::<T>(&norm.inv_std)[channel].cast::<f64>();
    let sums = rows.sums(inputs, [&mean, &scale, &shift], move |[x, g], affine| {
        [limits.gate(normalize(x, affine), g), x - affine[0]]
    })?;
    let (weight, bias) = (dense_mut::<T>(gradients.weight), dense_mut::<T>(gradients.bias));
    for (channel, [sum, product]) in sums.iter().enumerate() {
        weight[channel] = T::from_f64(product * inv_std(channel));
        bias[channel] = T::from_f64(*sum);
    }
    let Some(output) = gradients.input else { return Ok(()) };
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
    rows.apply(inputs, coefficients, output, move |[x, g], [mean, scale, shift, level, slope]| {
        (limits.gate(normalize(x, [mean, scale, shift]), g) - level - (x - mean) * slope) * scale
    });
    Ok(())
}
