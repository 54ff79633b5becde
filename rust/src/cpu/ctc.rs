//! The sums over paths of connectionist temporal classification.
//!
//! The logarithms are kept in float64, since the gradient is made of their differences. Those
//! differences are small, so their exponentials need only the precision of the scores.

use std::iter::zip;

use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::isa::vectorize;
use super::number::{Number, Real};
use super::threads;
use crate::backend::ctc::{BEFORE, NEVER};
use crate::backend::{View, ViewMut};
use crate::base::Result;

/// For each symbol, the largest sum that leads to it, and how the three ways compare with that.
#[inline(always)]
fn ways<T: Real>(earlier: &[f64], may_skip: &[u8], peaks: &mut [f64], shares: &mut [T]) {
    let len = may_skip.len();
    let (skips, steps, stays) = (&earlier[..len], &earlier[1..=len], &earlier[BEFORE..][..len]);
    let ([stayed, stepped, skipped], peaks) = (thirds(shares, len), &mut peaks[..len]);
    let larger = |a: f64, b: f64| if a > b { a } else { b };
    for at in 0..len {
        let skip = if may_skip[at] != 0 { skips[at] } else { NEVER };
        peaks[at] = larger(larger(stays[at], steps[at]), skip);
        stayed[at] = T::from_f64(stays[at] - peaks[at]);
        stepped[at] = T::from_f64(steps[at] - peaks[at]);
        skipped[at] = T::from_f64(skip - peaks[at]);
    }
    shares.iter_mut().for_each(|share| *share = share.exp());
}

#[inline(always)]
fn thirds<T>(shares: &mut [T], len: usize) -> [&mut [T]; 3] {
    shares.get_disjoint_mut([0..len, len..2 * len, 2 * len..3 * len]).expect("they lie apart")
}

/// Fills a row of `sums` for the start and for each frame of `scores`.
fn advance<T: Real>(scores: &[T], may_skip: &[u8], sums: &mut [f64], shares: &mut [T]) {
    let (len, mut rows) = (may_skip.len(), sums.chunks_exact_mut(BEFORE + may_skip.len()));
    let mut earlier = rows.next().expect("there is a row for the start");
    earlier.fill(NEVER);
    earlier[BEFORE] = 0.0;
    vectorize!(T, {
        for (scores, row) in zip(scores.chunks_exact(len), rows) {
            row[..BEFORE].fill(NEVER);
            let sums = &mut row[BEFORE..][..len];
            ways(earlier, may_skip, sums, shares);
            let [stayed, stepped, skipped] = thirds(shares, len);
            for at in 0..len {
                let total = stayed[at] + stepped[at] + skipped[at];
                sums[at] += total.log().cast::<f64>() + scores[at].cast::<f64>();
            }
            earlier = row;
        }
    });
}

/// Hands the gradient of the last sums back along the ways. That of a frame's sums is also that of
/// its scores.
fn retreat<T: Real>(sums: &[f64], may_skip: &[u8], last: &[f64], of_scores: &mut [T]) {
    let len = may_skip.len();
    let (mut grad, mut peaks, mut shares) = (last.to_vec(), vec![0.0; len], vec![T::ZERO; 3 * len]);
    vectorize!(T, {
        let frames = zip(of_scores.chunks_exact_mut(len), sums.chunks_exact(BEFORE + len));
        for (of_scores, earlier) in frames.rev() {
            ways(earlier, may_skip, &mut peaks, &mut shares);
            let ([stayed, stepped, skipped], each) = (thirds(&mut shares, len), &mut peaks[..len]);
            for at in 0..len {
                of_scores[at] = T::from_f64(grad[at]);
                let [stay, step, skip] = [stayed[at], stepped[at], skipped[at]];
                each[at] =
                    grad[at] / (stay.cast::<f64>() + step.cast::<f64>() + skip.cast::<f64>());
                grad[at] = each[at] * stay.cast::<f64>();
            }
            for (distance, shares) in [(1, stepped), (2, skipped)] {
                let distance = distance.min(len);
                for (grad, (each, share)) in
                    zip(&mut grad, zip(&each[distance..], &shares[distance..]))
                {
                    *grad += each * share.cast::<f64>();
                }
            }
        }
    });
}

/// The frames of each sample that count, out of `most`.
fn lengths<'a>(frames: &View<'a>, most: usize) -> impl Fn(usize) -> usize + 'a {
    let frames = span::<i64>(frames);
    move |sample| frames[sample].clamp(0, most as i64) as usize
}

impl Cpu {
    /// Takes scores `(samples, frames, symbols)`, whether a path may skip to each symbol, and the
    /// frames of each sample. Gives the logarithm of the sum over the paths that end at each
    /// symbol, and the sums `(samples, 1 + frames, BEFORE + symbols)` for the gradient. Both are
    /// float64. All views are contiguous and not empty.
    pub fn ctc_paths(&self, inputs: [View; 3], results: [ViewMut; 2]) -> Result<()> {
        let [scores, may_skip, frames] = &inputs;
        let &[_, most, len] = scores.shape() else { unreachable!("three axes") };
        let (may_skip, frames, row) = (span::<u8>(may_skip), lengths(frames, most), BEFORE + len);
        let [ends, sums] = results.map(dense_mut::<f64>);
        let mut samples: Vec<_> =
            zip(ends.chunks_mut(len), sums.chunks_mut((1 + most) * row)).collect();
        with_float!(scores.dtype(), T => {
            let scores = span::<T>(scores);
            threads::for_each_chunk_with_scratch(&mut samples, 1, 3 * len, |sample, parts, shares| {
                let ((ends, sums), frames) = (&mut parts[0], frames(sample));
                let scores = &scores[sample * most * len..][..frames * len];
                advance(scores, &may_skip[sample * len..][..len], sums, &mut shares[..3 * len]);
                ends.copy_from_slice(&sums[frames * row + BEFORE..][..len]);
                sums[(1 + frames) * row..].fill(NEVER);
            })
        })
    }

    /// The gradient of the scores. Takes the sums of `ctc_paths` in place of them, and then the
    /// gradient of its result.
    pub fn ctc_paths_grad(&self, inputs: [View; 4], of_scores: ViewMut) -> Result<()> {
        let [sums, may_skip, frames, grad] = &inputs;
        let &[_, most, len] = of_scores.shape() else { unreachable!("three axes") };
        let (may_skip, frames) = (span::<u8>(may_skip), lengths(frames, most));
        let [sums, grad] = [sums, grad].map(span::<f64>);
        with_float!(of_scores.dtype(), T => {
            threads::for_each_chunk(dense_mut::<T>(of_scores), most * len, |sample, of_scores| {
                let (used, unused) = of_scores.split_at_mut(frames(sample) * len);
                let (sums, own) = (&sums[sample * (1 + most) * (BEFORE + len)..], sample * len);
                retreat(sums, &may_skip[own..][..len], &grad[own..][..len], used);
                unused.fill(T::ZERO);
            });
        });
        Ok(())
    }
}
