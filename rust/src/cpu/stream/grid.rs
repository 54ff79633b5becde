//! Sampling at the positions of a grid, within frames.

use super::{Call, Kernel};
use crate::base::{DType, Dims, Result, Sampling};
use crate::cpu::grid::Sampler;
use crate::cpu::number::Real;

/// Takes frames of images of this shape and of a grid, laid out as for `Cpu::grid_sample`.
/// `positions` counts those of all samples.
pub fn grid_sample(
    sampling: Sampling,
    dtype: DType,
    shape: Dims,
    positions: usize,
) -> Box<dyn Kernel> {
    match dtype {
        DType::F64 => Box::new(Grid { sampling, zeros: vec![0f64; shape[1]], shape, positions }),
        _ => Box::new(Grid { sampling, zeros: vec![0f32; shape[1]], shape, positions }),
    }
}

struct Grid<T> {
    sampling: Sampling,
    zeros: Vec<T>,
    shape: Dims,
    positions: usize,
}

impl<T: Real> Kernel for Grid<T> {
    unsafe fn run(&self, call: &Call) -> Result<()> {
        let Self { sampling, ref zeros, ref shape, positions } = *self;
        if positions * shape[1] == 0 {
            return Ok(());
        }
        for frame in 0..call.count() {
            // SAFETY: the caller's frames are dense, and have these lengths.
            let (images, grid, output) = unsafe {
                (
                    call.inputs[0].read(frame, shape.iter().product()),
                    call.inputs[1].read(frame, positions * (shape.len() - 2)),
                    call.output.write(frame, positions * shape[1]),
                )
            };
            Sampler { sampling, shape, images, grid, zeros }.sample(0, output);
        }
        Ok(())
    }
}
