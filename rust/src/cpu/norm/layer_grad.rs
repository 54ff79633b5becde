//! The gradients of layer norm, and of any group norm whose samples have one position.

use super::group::Groups;
use super::rows::{PARTS, SHORT_SUM};
use crate::base::Result;
use crate::cpu::fold;
use crate::cpu::isa::vectorize;
use crate::cpu::memory::Buffer;
use crate::cpu::number::Real;
use crate::cpu::threads::{self, GRAIN};

#[inline(always)]
fn mean<T: Real>(row: &[T]) -> f64 {
    fold::long_row::<fold::Sum, T>(row) / row.len() as f64
}

/// Writes the input's gradient, and returns rows that add up to those of the bias and the weight.
pub fn gradients<T: Real>(
    call: Groups<T>,
    statistics: [&[T]; 2],
    g: &[T],
    grad_input: Option<&mut [T]>,
) -> Result<Buffer<f64>> {
    let (channels, samples) = (call.channels(), call.x.len() / call.channels());
    let each = samples.div_ceil(PARTS).max(GRAIN / channels).max(SHORT_SUM / 2);
    let mut affine = Buffer::filled(samples.div_ceil(each) * 2 * channels, 0.0)?;
    let mut outputs = grad_input.map(|output| output.chunks_mut(each * channels));
    let parts = affine.chunks_mut(2 * channels);
    let mut tasks: Vec<_> =
        parts.map(|sums| (sums, outputs.as_mut().and_then(Iterator::next))).collect();
    let scratch = 2 * channels + 2 * call.members;
    threads::for_each_chunk_with_scratch(&mut tasks, 1, scratch, |task, parts, scratch| {
        let ((totals, output), (short, terms)) =
            (&mut parts[0], scratch.split_at_mut(2 * channels));
        let (first, end) = (task * each, samples.min((task + 1) * each));
        vectorize!(T, {
            for start in (first..end).step_by(SHORT_SUM) {
                short.fill(T::ZERO);
                for sample in start..end.min(start + SHORT_SUM) {
                    let output = output.as_mut().map(|all| &mut all[(sample - first) * channels..]);
                    sample_gradient(call, statistics, g, sample, short, terms, output);
                }
                totals.iter_mut().zip(&*short).for_each(|(to, sum)| *to += sum.cast::<f64>());
            }
        });
    })?;
    Ok(affine)
}

#[inline(always)]
fn sample_gradient<T: Real>(
    call: Groups<T>,
    [means, inv_stds]: [&[T]; 2],
    g: &[T],
    sample: usize,
    affine: &mut [T],
    terms: &mut [T],
    mut output: Option<&mut [T]>,
) {
    let (len, (of_bias, of_weight)) = (call.members, affine.split_at_mut(call.channels()));
    let (plain, along) = terms.split_at_mut(len);
    for group in 0..call.groups {
        let (row, first) = (sample * call.groups + group, group * len);
        let (center, scale) = (means[row], inv_stds[row]);
        let (x, g) = (&call.x[row * len..][..len], &g[row * len..][..len]);
        let sums = [&mut of_bias[first..][..len], &mut of_weight[first..][..len]];
        let [of_bias, of_weight] = sums;
        let weight = &call.weight[first..][..len];
        add_row([x, g, weight], [center, scale], of_bias, of_weight, plain, &mut along[..len]);
        let Some(output) = &mut output else { continue };
        let level = T::from_f64(mean(plain));
        let slope = T::from_f64(mean(along)) * scale;
        let output = &mut output[first..][..len];
        (0..len).for_each(|i| output[i] = (plain[i] - level - (x[i] - center) * slope) * scale);
    }
}

/// Each result is an argument of its own, which tells the compiler that none overlaps another.
#[inline(always)]
fn add_row<T: Real>(
    [x, g, weight]: [&[T]; 3],
    [center, scale]: [T; 2],
    of_bias: &mut [T],
    of_weight: &mut [T],
    plain: &mut [T],
    along: &mut [T],
) {
    for i in 0..x.len() {
        let product = g[i] * ((x[i] - center) * scale);
        (of_bias[i], of_weight[i]) = (of_bias[i] + g[i], of_weight[i] + product);
        (plain[i], along[i]) = (g[i] * weight[i], product * weight[i]);
    }
}
