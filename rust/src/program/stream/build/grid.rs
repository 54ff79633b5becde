//! Sampling at the positions of a grid, where each frame has its own images or positions.

use super::Builder;
use super::primitives::by_ops;
use crate::base::{Layout, Result, Spec, dims_of};
use crate::cpu::stream as kernels;
use crate::ops::GridSample;
use crate::program::stream::signal::Port;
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
        let task = self.task(
            (vec![images, grid], &result.layout),
            |x| kernels::grid_sample(sampling, dtype, dims_of(x[0].shape()), positions),
            by_ops(move |x| {
                let (images, grid) = (x[0].flatten(0, 1)?, x[1].flatten(0, 1)?);
                let sampled = apply(op.clone(), &[(&images).into(), (&grid).into()])?;
                sampled.reshaped(&[&x[0].shape()[..2], &sampled.shape()[1..]].concat())
            }),
        );
        self.aligned(vec![task], result.layout.clone(), dtype)
    }
}
