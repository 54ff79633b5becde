//! Softmax over rows that fill at least one vector.
#![allow(unsafe_code)]

use crate::cpu::Isa;
use crate::cpu::number::{Number, Real};
use crate::cpu::simd::{Float, Kernels, Ptr, Vector, across, compiled_for, sum_along};

/// The most rows in a batch.
pub const BATCH: usize = 64;

/// Softmax, or its logarithm, over a batch of rows of `len`.
pub fn forward<T: Float>(log: bool, len: usize, input: &[T], output: &mut [T]) {
    let Kernel(kernel) = T::kernels(Isa::current());
    // SAFETY: the instruction set is available.
    unsafe { kernel(log, len, input, output) }
}

struct Kernel<T>(unsafe fn(bool, usize, &[T], &mut [T]));

impl<T: Float> Kernels<T> for Kernel<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(softmax::<V>)
    }
}

unsafe fn softmax<V: Vector>(log: bool, len: usize, input: &[V::Elem], output: &mut [V::Elem]) {
    let rows = output.len() / len;
    assert!(len >= V::LANES && rows <= BATCH && [input.len(), output.len()] == [rows * len; 2]);
    // The last vector of a row overlaps the one before.
    let starts =
        move || (0..len.div_ceil(V::LANES)).map(move |i| (i * V::LANES).min(len - V::LANES));
    // SAFETY: each access lies within a row of the slices.
    unsafe {
        compiled_for!(V, {
            let (mut peaks, mut sums) = ([V::Elem::ZERO; BATCH], [V::Elem::ONE; BATCH]);
            let (x, y) = (Ptr::to(input), Ptr::to_mut(output));
            // A NaN need not become the peak, since it spoils the sum.
            for (row, peak) in peaks[..rows].iter_mut().enumerate() {
                let mut most = V::load(x + row * len);
                for start in starts() {
                    most = most.max_or_other(V::load(x + row * len + start));
                }
                *peak = across(most, |a, b| if a > b { a } else { b });
            }
            for (row, &peak) in peaks[..rows].iter().enumerate() {
                for start in starts() {
                    V::load(x + row * len + start).sub(V::splat(peak)).store(y + row * len + start);
                }
            }
            for y in output.iter_mut() {
                *y = y.exp();
            }
            let y = Ptr::to_mut(output);
            for (row, sum) in sums[..rows].iter_mut().enumerate() {
                let (y, last) = (y + row * len, (len - 1) / V::LANES * V::LANES);
                let rest = V::load_up_to(y + last, len - last);
                *sum = V::Elem::from_f64(sum_along(y, last, rest, |value| value));
            }
            for sum in &mut sums[..rows] {
                *sum = if log { sum.log() } else { V::Elem::ONE / *sum };
            }
            for row in 0..rows {
                let (x, y) = (x + row * len, y + row * len);
                let (peak, sum) = (V::splat(peaks[row]), V::splat(sums[row]));
                let last = V::load(y + (len - V::LANES));
                for start in starts() {
                    let value = if start + V::LANES == len { last } else { V::load(y + start) };
                    let result =
                        if log { V::load(x + start).sub(peak).sub(sum) } else { value.mul(sum) };
                    result.store(y + start);
                }
            }
        })
    }
}
