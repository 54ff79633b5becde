//! Fourier transforms of the rows of contiguous frames.

use rustfft::FftNum;
use rustfft::num_complex::Complex;

use super::{Call, Kernel};
use crate::backend::Transform;
use crate::base::{DType, Result};
use crate::cpu::fourier::Plan;
use crate::cpu::host::with_float;

struct Spectrum<T> {
    plan: Plan<T>,
    /// The elements in a frame of the real and the imaginary parts, for the input and the output.
    sizes: [[usize; 2]; 2],
    factor: T,
}

/// Like `Cpu::fourier`, for frames of this many rows.
pub fn fourier(
    (transform, len, mirrored): (Transform, usize, bool),
    dtype: DType,
    rows: usize,
) -> Box<dyn Kernel> {
    let (samples, bins) = (rows * len, rows * (len / 2 + 1));
    let sizes = match transform {
        Transform::FromReal => [[samples, 0], [bins; 2]],
        Transform::ToReal => [[bins; 2], [samples, 0]],
        Transform::Forward | Transform::Inverse => [[samples; 2]; 2],
    };
    with_float!(dtype, T => {
        let factor = if mirrored { 2.0 } else { 1.0 };
        Box::new(Spectrum::<T> { plan: Plan::new(transform, len), sizes, factor })
    })
}

impl<T: FftNum> Kernel for Spectrum<T> {
    fn workspace(&self) -> usize {
        self.plan.room() * size_of::<Complex<T>>()
    }

    unsafe fn run(&self, call: &Call) -> Result<()> {
        let [from, to] = self.sizes;
        // SAFETY: the frames are contiguous, and the workspace has this room, and holds numbers.
        unsafe {
            let room = std::slice::from_raw_parts_mut(call.workspace.cast(), self.plan.room());
            for frame in 0..call.count() {
                let parts = [0, 1].map(|part| match from[part] {
                    0 => &[][..],
                    len => call.inputs[part].read(frame, len),
                });
                let (real, imaginary) = call.output.write(frame, to[0] + to[1]).split_at_mut(to[0]);
                self.plan.run(0, parts, &mut [real, imaginary], self.factor, room);
            }
        }
        Ok(())
    }
}
