//! Sampling at the positions of a grid, where each frame has its own images or positions.

use super::Builder;
use super::primitives::by_ops;
use crate::base::{Layout, Result, Spec, dims_of};
use crate::cpu::stream as kernels;
use crate::ops::GridSample;
use crate::program::stream::signal::{Port, Routine, Task};
use crate::tensor::apply;

impl Builder<'_> {
    pub fn grid_sample(
        &mut self,
        op: GridSample,
        [images, grid]: [&Port; 2],
        result: &Spec,
    ) -> Result<Port> {
        let (dtype, rank) = (result.dtype.widened(), result.rank());
        let images = self.arranged(images, &Layout::innermost(1, rank), dtype)?;
        let grid = self.arranged(grid, &Layout::row_major(rank), dtype)?;
        let (sampling, positions) = (op.sampling, grid.layout.numel() / (rank - 2));
        let routine = if self.has_kernels() && GridSample::can_number(images.shape()) {
            Routine::Cpu(kernels::grid_sample(sampling, dtype, dims_of(images.shape()), positions))
        } else {
            Routine::Ops(Box::new(by_ops(move |x| {
                let (images, grid) = (x[0].flatten(0, 1)?, x[1].flatten(0, 1)?);
                let sampled = apply(op.clone(), &[(&images).into(), (&grid).into()])?;
                sampled.reshaped(&[&x[0].shape()[..2], &sampled.shape()[1..]].concat())
            })))
        };
        let task = Task { inputs: vec![images, grid], output: result.layout.clone(), routine };
        self.aligned(vec![task], result.layout.clone(), dtype)
    }
}
