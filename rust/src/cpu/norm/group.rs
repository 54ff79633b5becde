//! Group normalisation. Each sample is summed by channel, as a batch is for batch norm, and stays in
//! the cache from one pass to the next.

use parking_lot::Mutex;

use super::rows::Rows;
use super::{layer, layer_grad};
use crate::backend::{NormGradients, Normalization, View, ViewMut};
use crate::base::Result;
use crate::cpu::Cpu;
use crate::cpu::fold;
use crate::cpu::host::{dense_mut, span, with_float};
use crate::cpu::memory::Buffer;
use crate::cpu::number::{Number, Real};
use crate::cpu::threads::{self, GRAIN};

/// Up to this many elements, a sample of one group is faster as a row of layer norm.
const LONGEST_ROW: usize = 4096;

/// The input and the per-channel values of one call.
#[derive(Clone, Copy)]
pub struct Groups<'a, T> {
    pub x: &'a [T],
    pub positions: usize,
    pub groups: usize,
    pub members: usize,
    pub weight: &'a [T],
}

impl<'a, T: Real> Groups<'a, T> {
    /// The weight must come from `per_channel`.
    fn new(input: &View<'a>, weight: &'a [T]) -> Self {
        let [positions, groups, members] = sample_shape(input);
        Self { x: span(input), positions, groups, members, weight }
    }

    pub fn channels(&self) -> usize {
        self.groups * self.members
    }

    fn sample_len(&self) -> usize {
        self.positions * self.channels()
    }

    /// Runs `task(sample, part)` for each.
    fn each_sample<P: Send>(
        &self,
        parts: impl Iterator<Item = P>,
        task: impl Fn(usize, &mut P) -> Result<()> + Sync,
    ) -> Result<()> {
        let parts: Vec<_> = parts.map(Mutex::new).collect();
        let each = GRAIN.div_ceil(self.sample_len());
        let can_share_a_sample = self.sample_len() >= 2 * GRAIN;
        let run = if can_share_a_sample { threads::for_each_large } else { threads::try_for_each };
        run(parts.len().div_ceil(each), &|index| {
            let mut samples = index * each..parts.len().min((index + 1) * each);
            samples.try_for_each(|sample| task(sample, &mut parts[sample].lock()))
        })
    }
}

/// The positions, groups and members that the kernels take. Each element of a row is a channel.
fn sample_shape(input: &View) -> [usize; 3] {
    match *input.shape() {
        [_, positions, 1, members] if positions * members <= LONGEST_ROW => {
            [1, 1, positions * members]
        }
        [_, positions, groups, members] => [positions, groups, members],
        [_, members] => [1, 1, members],
        _ => unreachable!("two or four axes"),
    }
}

/// The values for each channel of `sample_shape`, or `absent` for all.
fn per_channel<T: Real>(values: Option<View>, input: &View, absent: T) -> Result<Buffer<T>> {
    let [_, groups, members] = sample_shape(input);
    let mut copy = Buffer::filled(groups * members, absent)?;
    if let Some(values) = values.as_ref().map(span) {
        copy.chunks_mut(values.len()).for_each(|position| position.copy_from_slice(values));
    }
    Ok(copy)
}

impl Cpu {
    /// Normalises contiguous `(samples, positions, groups, members)`, never `BF16`, over positions
    /// and members. The weight and the bias have a value for each group and member. `statistics`
    /// gets the mean and the inverse deviation for each sample and group. The CPU also takes
    /// `(samples, members)`.
    pub fn group_norm(
        &self,
        input: View,
        eps: f64,
        [weight, bias]: [Option<View>; 2],
        statistics: [ViewMut; 2],
        output: ViewMut,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let (weight, bias) =
                (per_channel(weight, &input, T::ONE)?, per_channel(bias, &input, T::ZERO)?);
            let call @ Groups { x, positions, groups, members, .. } = Groups::new(&input, &weight);
            let ([means, inv_stds], output) =
                (statistics.map(dense_mut::<T>), dense_mut::<T>(output));
            if positions == 1 {
                layer::normalize(call, eps, &bias, [means, inv_stds], output);
                return Ok(());
            }
            let (rows, len) = (Rows::new(positions, call.channels()), call.sample_len());
            let statistics = means.chunks_mut(groups).zip(inv_stds.chunks_mut(groups));
            call.each_sample(
                statistics.zip(output.chunks_mut(len)),
                |sample, ((means, inv_stds), output)| {
                    let x = &x[sample * len..][..len];
                    for (group, moments) in rows.moments(x)?.chunks(members).enumerate() {
                        // Taken about the first channel's, so that equal means give that mean.
                        let [first, _] = moments[0];
                        let offsets = moments.iter().map(|[own, _]| own - first);
                        let mean = first + offsets.sum::<f64>() / members as f64;
                        let about = |[own, spread]: &[f64; 2]| {
                            spread / positions as f64 + (own - mean).powi(2)
                        };
                        let variance = moments.iter().map(about).sum::<f64>() / members as f64;
                        means[group] = T::from_f64(mean);
                        inv_stds[group] = T::from_f64(1.0 / (variance + eps).sqrt());
                    }
                    let mean = rows.repeat(|channel| means[channel / members])?;
                    let scale =
                        rows.repeat(|channel| inv_stds[channel / members] * weight[channel])?;
                    let shift = rows.repeat(|channel| bias[channel])?;
                    rows.apply(
                        [x],
                        [&mean, &scale, &shift],
                        output,
                        |[x], [mean, scale, shift]| (x - mean) * scale + shift,
                    );
                    Ok(())
                },
            )
        })
    }

    /// The gradients of `group_norm`, given its statistics and weight.
    pub fn group_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            let weight = per_channel(norm.weight, &input, T::ONE)?;
            let (call, g) = (Groups::new(&input, &weight), span::<T>(&grad_output));
            let statistics = [norm.mean, norm.inv_std].map(|view| span::<T>(&view));
            let sum = if call.positions == 1 { layer_grad::gradients } else { sample_gradients };
            let mut sums = sum(call, statistics, g, gradients.input.map(dense_mut::<T>))?;
            fold::merge_rows(&mut sums, 2 * call.channels(), fold::merge::<fold::Sum, f64>);
            let results = [gradients.bias, gradients.weight].map(dense_mut::<T>);
            for (results, sums) in results.into_iter().zip(sums.chunks_mut(call.channels())) {
                fold::merge_rows(sums, results.len(), fold::merge::<fold::Sum, f64>);
                results.iter_mut().zip(sums).for_each(|(result, sum)| *result = T::from_f64(*sum));
            }
            Ok(())
        })
    }
}

/// Writes the input's gradient, and returns rows that add up to those of the bias and the weight.
fn sample_gradients<T: Real>(
    call: Groups<T>,
    [means, inv_stds]: [&[T]; 2],
    g: &[T],
    grad_input: Option<&mut [T]>,
) -> Result<Buffer<f64>> {
    let (Groups { x, positions, groups, members, weight }, len) = (call, call.sample_len());
    let (rows, channels) = (Rows::new(positions, call.channels()), call.channels());
    let mut affine = Buffer::<f64>::new(x.len() / len * 2 * channels)?;
    let mut outputs = grad_input.map(|output| output.chunks_mut(len));
    let parts = affine.chunks_mut(2 * channels);
    let parts = parts.map(|sums| (sums, outputs.as_mut().and_then(Iterator::next)));
    call.each_sample(parts, |sample, (affine, output)| {
        let inputs = [x, g].map(|all| &all[sample * len..][..len]);
        let own = |values: &[T], channel: usize| values[sample * groups + channel / members];
        let mean = rows.repeat(|channel| own(means, channel))?;
        let sums = rows.sums(inputs, [&mean], |[x, g], [mean]| [g, x - mean])?;
        let mut absorbed = vec![[0.0; 2]; groups];
        for (channel, [sum, product]) in sums.into_iter().enumerate() {
            let inv_std = own(inv_stds, channel).cast::<f64>();
            (affine[channel], affine[channels + channel]) = (sum, product * inv_std);
            let share = weight[channel].cast::<f64>() / (positions * members) as f64;
            absorbed[channel / members][0] += share * sum;
            absorbed[channel / members][1] += share * product * inv_std * inv_std;
        }
        let Some(output) = output else { return Ok(()) };
        let scaled = |which: usize| {
            rows.repeat(|i| T::from_f64(absorbed[i / members][which]) * own(inv_stds, i))
        };
        let (scale, level, slope) =
            (rows.repeat(|i| weight[i] * own(inv_stds, i))?, scaled(0)?, scaled(1)?);
        let coefficients = [&*mean, &scale, &level, &slope];
        rows.apply(inputs, coefficients, output, |[x, g], [mean, scale, level, slope]| {
            g * scale - level - (x - mean) * slope
        });
        Ok(())
    })?;
    Ok(affine)
}
