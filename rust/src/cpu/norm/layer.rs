//! Group normalisation of samples with one position, as in layer norm: each group is one row.
#![allow(unsafe_code)]

use super::group::Groups;
use crate::cpu::Isa;
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, MAX_LANES, Ptr, Vector, compiled_for, sum_along};
use crate::cpu::threads::{self, GRAIN};

/// If a mean's square is so many times the variance plus `eps`, the rounding of its sum would show.
const OFF_CENTER: f64 = 16.0;
/// Each step passes over a batch of rows, so that no row waits for its own sums. A batch has at
/// most so many rows, and stays in the first-level cache.
const BATCH: usize = 16;
const BATCH_ELEMENTS: usize = 2048;

pub fn normalize<T: Float>(
    call: Groups<T>,
    eps: f64,
    bias: &[T],
    [means, inv_stds]: [&mut [T]; 2],
    output: &mut [T],
) {
    let (len, rows) = (call.members, GRAIN.div_ceil(call.members));
    let statistics = means.chunks_mut(rows).zip(inv_stds.chunks_mut(rows));
    let parts = statistics.zip(output.chunks_mut(rows * len)).enumerate();
    let mut tasks: Vec<_> = parts
        .map(|(task, ((means, inv_stds), output))| Task {
            x: &call.x[task * rows * len..][..output.len()],
            len,
            eps,
            affine: [call.weight, bias],
            first_channel: task * rows % call.groups * len,
            statistics: [means, inv_stds],
            output,
        })
        .collect();
    let Kernel(kernel) = T::kernels(Isa::current());
    // SAFETY: the instruction set is available.
    threads::for_each_chunk(&mut tasks, 1, |_, task| unsafe { kernel(&mut task[0]) });
}

/// Some rows of `len`, which take the weights and biases of the groups in turn.
struct Task<'a, T> {
    x: &'a [T],
    len: usize,
    eps: f64,
    affine: [&'a [T]; 2],
    first_channel: usize,
    statistics: [&'a mut [T]; 2],
    output: &'a mut [T],
}

struct Kernel<T>(unsafe fn(&mut Task<T>));

impl<T: Float> Kernels<T> for Kernel<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(normalize_rows::<V>)
    }
}

unsafe fn normalize_rows<V: Vector>(task: &mut Task<V::Elem>) {
    let Task { x, len, eps, affine: [weight, bias], first_channel, .. } = *task;
    let ([means, inv_stds], output) = (&mut task.statistics, &mut *task.output);
    assert!([x.len(), output.len()] == [means.len() * len; 2] && weight.len() == bias.len());
    // SAFETY: each access lies within a row of the slices.
    unsafe {
        compiled_for!(V, {
            let (mut x, mut y, mut channel) = (Ptr::to(x), Ptr::to_mut(output), first_channel);
            let (loops, batch) = (RowLoops::<V>::new(len), (BATCH_ELEMENTS / len).clamp(1, BATCH));
            for (means, inv_stds) in means.chunks_mut(batch).zip(inv_stds.chunks_mut(batch)) {
                let mut variances = [0.0; BATCH];
                for (row, mean) in means.iter_mut().enumerate() {
                    *mean = V::Elem::from_f64(loops.mean::<false>(x + row * len, V::Elem::ZERO));
                }
                for (row, (mean, variance)) in means.iter_mut().zip(&mut variances).enumerate() {
                    let (x, center) = (x + row * len, mean.cast::<f64>());
                    *variance = loops.mean::<true>(x, *mean);
                    if center * center > OFF_CENTER * (*variance + eps) {
                        *mean = V::Elem::from_f64(center + loops.mean::<false>(x, *mean));
                        *variance = loops.mean::<true>(x, *mean);
                    }
                }
                for (inv_std, variance) in inv_stds.iter_mut().zip(variances) {
                    *inv_std = V::Elem::from_f64(1.0 / (variance + eps).sqrt());
                }
                for (&mean, &inv_std) in means.iter().zip(&*inv_stds) {
                    let affine = [Ptr::to(&weight[channel..][..len]), Ptr::to(&bias[channel..])];
                    loops.write(x, [mean, inv_std], affine, y);
                    (x, y) = (x + len, y + len);
                    channel = if channel + len == weight.len() { 0 } else { channel + len };
                }
            }
        })
    }
}

/// The loops along rows of one length. Their methods need that many elements at every address.
struct RowLoops<V> {
    /// Where the last vector starts, and how many lanes it has.
    last: usize,
    last_lanes: usize,
    /// One in those lanes, and zero in the others.
    used: V,
    /// What each element counts for in a mean.
    share: f64,
}

impl<V: Vector> RowLoops<V> {
    #[inline(always)]
    unsafe fn new(len: usize) -> Self {
        let last = (len - 1) / V::LANES * V::LANES;
        // SAFETY: the caller vouches for the instruction set, and the array holds any vector.
        let used = unsafe { V::load_up_to(Ptr::to(&[V::Elem::ONE; MAX_LANES]), len - last) };
        Self { last, last_lanes: len - last, used, share: 1.0 / len as f64 }
    }

    /// The mean of the deviations from `center`, or of their squares.
    #[inline(always)]
    unsafe fn mean<const SQUARES: bool>(&self, x: Ptr<V::Elem>, center: V::Elem) -> f64 {
        // SAFETY: loads stop at the end of the row.
        unsafe {
            let center = V::splat(center);
            let rest = V::load_up_to(x + self.last, self.last_lanes).sub(center.mul(self.used));
            let rest = if SQUARES { rest.mul(rest) } else { rest };
            let term = |value: V| match SQUARES {
                true => value.sub(center).mul(value.sub(center)),
                false => value.sub(center),
            };
            sum_along(x, self.last, rest, term) * self.share
        }
    }

    #[inline(always)]
    unsafe fn write(
        &self,
        x: Ptr<V::Elem>,
        [mean, inv_std]: [V::Elem; 2],
        [weight, bias]: [Ptr<V::Elem>; 2],
        y: Ptr<V::Elem>,
    ) {
        // SAFETY: loads and stores stop at the end of the row.
        unsafe {
            let (mean, inv_std) = (V::splat(mean), V::splat(inv_std));
            macro_rules! write {
                ($at:expr, $count:expr) => {
                    let standard = V::load_up_to(x + $at, $count).sub(mean).mul(inv_std);
                    let weight = V::load_up_to(weight + $at, $count);
                    let result = V::load_up_to(bias + $at, $count).add_product(standard, weight);
                    result.store_up_to(y + $at, $count);
                };
            }
            for vector in 0..self.last / V::LANES {
                write!(vector * V::LANES, V::LANES);
            }
            write!(self.last, self.last_lanes);
        }
    }
}
