//! Fourier transforms of rows, by rustfft and realfft.

use std::any::Any;
use std::sync::Arc;

use realfft::{ComplexToReal, RealFftPlanner, RealToComplex};
use rustfft::num_complex::Complex;
use rustfft::{Fft, FftNum, FftPlanner};

use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::threads::{self, GRAIN};
use crate::backend::{Transform, View, ViewMut};
use crate::base::{DType, Recent, Result};

const FITS: &str = "the lengths are the plan's, and real frequencies are real";

pub(super) enum Plan<T> {
    Complex(Arc<dyn Fft<T>>),
    FromReal(Arc<dyn RealToComplex<T>>),
    ToReal(Arc<dyn ComplexToReal<T>>),
}

static PLANS: Recent<(Transform, usize, DType), Arc<dyn Any + Send + Sync>> = Recent::new();

impl Cpu {
    /// Transforms each row of contiguous real and imaginary `parts`, for signals of `len` samples.
    /// A complex output has all real parts first. If `mirrored`, the frequencies of a real signal
    /// that have a mirror image count twice.
    pub fn fourier(
        &self,
        (transform, len, mirrored): (Transform, usize, bool),
        parts: [Option<View>; 2],
        output: ViewMut,
    ) -> Result<()> {
        let (dtype, width) = (output.dtype(), output.shape()[output.shape().len() - 1]);
        with_float!(dtype, T => {
            let make = || Ok((Arc::new(Plan::<T>::new(transform, len)) as _, 8 * len * dtype.size()));
            let plan = PLANS.get_or_make((transform, len, dtype), make)?;
            let plan: &Plan<T> = plan.downcast_ref().expect("the key has the dtype");
            let parts = parts.map(|part| part.map_or(&[][..], |view| span::<T>(&view)));
            let (output, rows) = (dense_mut::<T>(output), GRAIN.div_ceil(4 * len));
            let real_len = if transform == Transform::ToReal { output.len() } else { output.len() / 2 };
            let (real, imaginary) = output.split_at_mut(real_len);
            let mut imaginary = imaginary.chunks_mut(rows * width);
            let with_imaginary = |real| [real, imaginary.next().unwrap_or_default()];
            let mut tasks: Vec<_> = real.chunks_mut(rows * width).map(with_imaginary).collect();
            let twice = if mirrored { 2.0 } else { 1.0 };
            threads::for_each_chunk(&mut tasks, 1, |task, outputs| {
                let mut room = vec![Complex::new(0.0, 0.0); plan.room()];
                plan.run(task * rows, parts, &mut outputs[0], twice, &mut room);
            });
        });
        Ok(())
    }
}

impl<T: FftNum> Plan<T> {
    pub fn new(transform: Transform, len: usize) -> Self {
        match transform {
            Transform::Forward => Self::Complex(FftPlanner::new().plan_fft_forward(len)),
            Transform::Inverse => Self::Complex(FftPlanner::new().plan_fft_inverse(len)),
            Transform::FromReal => Self::FromReal(RealFftPlanner::new().plan_fft_forward(len)),
            Transform::ToReal => Self::ToReal(RealFftPlanner::new().plan_fft_inverse(len)),
        }
    }

    /// How many values `run` needs to work in.
    pub fn room(&self) -> usize {
        match self {
            Self::Complex(fft) => fft.len() + fft.get_inplace_scratch_len(),
            Self::FromReal(fft) => 2 * fft.complex_len() + fft.get_scratch_len(),
            Self::ToReal(fft) => fft.complex_len() + fft.get_scratch_len(),
        }
    }

    /// Fills the outputs, from row `first` of the inputs on. `factor` is for mirrored frequencies.
    pub fn run(
        &self,
        first: usize,
        parts: [&[T]; 2],
        [real, imaginary]: &mut [&mut [T]; 2],
        factor: T,
        room: &mut [Complex<T>],
    ) {
        match self {
            Self::Complex(fft) => {
                let (len, (values, scratch)) = (fft.len(), room.split_at_mut(fft.len()));
                let rows = real.chunks_mut(len).zip(imaginary.chunks_mut(len));
                // Rows that are handed over together may round by their place among them.
                for (row, (real, imaginary)) in (first..).zip(rows) {
                    join(parts.map(|part| &part[row * len..]), values);
                    fft.process_with_scratch(values, scratch);
                    split(values, real, imaginary);
                }
            }
            Self::FromReal(fft) => {
                let (len, bins) = (fft.len(), fft.complex_len());
                let (values, rest) = room.split_at_mut(bins);
                let (pairs, scratch) = rest.split_at_mut(bins);
                let (samples, inputs) =
                    (&mut parts_of(pairs)[..len], parts[0][first * len..].chunks(len));
                for ((real, imaginary), input) in
                    real.chunks_mut(bins).zip(imaginary.chunks_mut(bins)).zip(inputs)
                {
                    samples.copy_from_slice(input);
                    fft.process_with_scratch(samples, values, scratch).expect(FITS);
                    scale_mirrored(values, len, factor);
                    split(values, real, imaginary);
                }
            }
            Self::ToReal(fft) => {
                let (len, bins) = (fft.len(), fft.complex_len());
                let (values, scratch) = room.split_at_mut(bins);
                for (row, samples) in (first..).zip(real.chunks_mut(len)) {
                    join(parts.map(|part| &part[row * bins..]), values);
                    // realfft adds the mirror images by itself.
                    scale_mirrored(values, len, factor / (T::one() + T::one()));
                    values[0].im = T::zero();
                    values[if len.is_multiple_of(2) { bins - 1 } else { 0 }].im = T::zero();
                    fft.process_with_scratch(values, samples, scratch).expect(FITS);
                }
            }
        }
    }
}

#[allow(unsafe_code)]
fn parts_of<T>(values: &mut [Complex<T>]) -> &mut [T] {
    // SAFETY: a complex number is laid out as an array of its two parts.
    unsafe { std::slice::from_raw_parts_mut(values.as_mut_ptr().cast(), 2 * values.len()) }
}

fn join<T: Copy>([real, imaginary]: [&[T]; 2], values: &mut [Complex<T>]) {
    for (value, (&re, &im)) in values.iter_mut().zip(real.iter().zip(imaginary)) {
        *value = Complex::new(re, im);
    }
}

fn split<T: Copy>(values: &[Complex<T>], real: &mut [T], imaginary: &mut [T]) {
    for (value, (re, im)) in values.iter().zip(real.iter_mut().zip(imaginary)) {
        (*re, *im) = (value.re, value.im);
    }
}

fn scale_mirrored<T: FftNum>(values: &mut [Complex<T>], len: usize, factor: T) {
    if factor != T::one() {
        values[1..len.div_ceil(2)].iter_mut().for_each(|value| *value = value.scale(factor));
    }
}
