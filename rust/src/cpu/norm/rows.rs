//! Sums and formulas for each channel of channels-last rows.
//!
//! Narrow rows are taken in groups, with the per-channel values repeated to match, so that every
//! loop is long whatever the number of channels.

use crate::base::Result;
use crate::cpu::fold::{self, rows_per_group};
use crate::cpu::isa::vectorize;
use crate::cpu::memory::Buffer;
use crate::cpu::number::Real;
use crate::cpu::threads::{self, GRAIN, share};

/// The most partial sums per channel, and so the most threads that a sum can use.
pub const PARTS: usize = 64;
/// How many terms are added in the input's own precision.
pub const SHORT_SUM: usize = 16;

#[derive(Clone, Copy)]
pub struct Rows {
    pub count: usize,
    channels: usize,
    /// The elements in a group of rows.
    lanes: usize,
}

impl Rows {
    pub fn new(count: usize, channels: usize) -> Self {
        Self { count, channels, lanes: channels * rows_per_group(channels).min(count.div_ceil(4)) }
    }

    /// A value per channel, repeated over a group.
    pub fn repeat<T: Real>(self, value: impl Fn(usize) -> T) -> Result<Buffer<T>> {
        let mut values = Buffer::new(self.lanes)?;
        let (first, others) = values.split_at_mut(self.channels);
        first.iter_mut().enumerate().for_each(|(channel, slot)| *slot = value(channel));
        others.chunks_mut(self.channels).for_each(|row| row.copy_from_slice(first));
        Ok(values)
    }

    /// Each channel's sums of `u` and of `u * d`, where `[u, d] = terms(inputs, coefficients)`.
    pub fn sums<T: Real, const I: usize, const C: usize>(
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

    /// Each channel's mean, and the sum of its squared deviations.
    pub fn moments<T: Real>(self, x: &[T]) -> Result<Vec<[f64; 2]>> {
        let count = self.count as f64;
        // Sums about a point near the mean keep their digits. A few rows nearly always give one.
        let samples = [0, 1, 2, 3].map(|i| (2 * i + 1) * self.count / 9 * self.channels);
        let guess =
            |channel: usize| samples.map(|row| x[row + channel].cast::<f64>() / 4.0).iter().sum();
        let mut center = self.repeat(|channel| T::from_f64(guess(channel)))?;
        let about = |center: &[T]| self.sums([x], [center], |[x], [center]| [x - center; 2]);
        let mut sums = about(&center)?;
        if sums.iter().any(|[sum, squares]| sum * sum > 0.9 * count * squares) {
            center = self.repeat(|i| T::from_f64(center[i].cast::<f64>() + sums[i][0] / count))?;
            sums = about(&center)?;
        }
        for ([sum, squares], center) in sums.iter_mut().zip(&*center) {
            *squares = (*squares - *sum * *sum / count).clamp(0.0, f64::INFINITY);
            *sum = center.cast::<f64>() + *sum / count;
        }
        Ok(sums)
    }

    /// Writes `formula(inputs, coefficients)` for each element.
    pub fn apply<T: Real, const I: usize, const C: usize>(
        self,
        inputs: [&[T]; I],
        coefficients: [&[T]; C],
        output: &mut [T],
        formula: impl Fn([T; I], [T; C]) -> T + Sync,
    ) {
        threads::for_each_rows(output, self.lanes, |start, output| {
            vectorize!(T, {
                for (group, output) in output.chunks_mut(self.lanes).enumerate() {
                    let (first, len) = (start + group * self.lanes, output.len());
                    let (inputs, coefficients) =
                        (window(inputs, first, len), window(coefficients, 0, len));
                    #[expect(clippy::needless_range_loop, reason = "drops the bounds checks")]
                    for lane in 0..len {
                        output[lane] = formula(column(&inputs, lane), column(&coefficients, lane));
                    }
                }
            });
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
    vectorize!(T, {
        for block in (0..len).step_by(SHORT_SUM * lanes) {
            short.fill(T::ZERO);
            for start in (block..len.min(block + SHORT_SUM * lanes)).step_by(lanes) {
                let (first, second) = short.split_at_mut(lanes);
                let width = lanes.min(len - start);
                let (inputs, coefficients) =
                    (window(inputs, start, width), window(coefficients, 0, width));
                add_group(inputs, coefficients, terms, &mut first[..width], &mut second[..width]);
            }
            totals.iter_mut().zip(&*short).for_each(|(total, sum)| *total += sum.cast::<f64>());
        }
    });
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
