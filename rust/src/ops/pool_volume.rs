//! A 3-D pool as two 2-D ones: within each slice, and then across the slices.

use super::prelude::*;
use crate::backend::Pointwise;

/// The windows of a stage are those of these axes of the volume. `None` stands for all pixels of a
/// slice, which the stage leaves alone.
pub const WITHIN: [Option<usize>; 2] = [Some(1), Some(2)];
pub const ACROSS: [Option<usize>; 2] = [Some(0), None];

/// Views of volumes that are channels last, as the images that each stage takes.
pub struct VolumeStages {
    /// The batch, if there is one, and the channels.
    leading: Dims,
    /// The depth, height and width of the input, and of the result.
    from: [usize; 3],
    to: [usize; 3],
}

impl VolumeStages {
    pub fn new(input: &[usize], result: &[usize]) -> Self {
        let split = input.len() - 3;
        let [from, to] = [input, result].map(|shape| std::array::from_fn(|i| shape[split + i]));
        Self { leading: dims_of(&input[..split]), from, to }
    }

    fn batch_and_channels(&self) -> [usize; 2] {
        let (&channels, batch) = self.leading.split_last().expect("volumes have channels");
        [batch.iter().product(), channels]
    }

    /// The pixels in one slice of the result.
    pub fn pixels(&self) -> usize {
        self.to[1] * self.to[2]
    }

    /// The input as `(N * D, C, H, W)`.
    pub fn slices(&self, input: &Tensor) -> Result<Tensor> {
        let ([batch, channels], [depth, height, width]) = (self.batch_and_channels(), self.from);
        let volumes = input.reshaped(&[batch, channels, depth, height, width])?;
        let slices = volumes.arranged(&Layout::innermost(1, 5))?.transpose(1, 2)?;
        slices.reshaped(&[batch * depth, channels, height, width])
    }

    /// What the first stage gives, as `(N, C, D, pixels)`.
    pub fn columns(&self, pooled: &Tensor) -> Result<Tensor> {
        let [batch, channels] = self.batch_and_channels();
        pooled.reshaped(&[batch, self.from[0], channels, self.pixels()])?.transpose(1, 2)
    }

    /// What the second stage gives, in the shape of the result.
    pub fn volumes(&self, pooled: &Tensor) -> Result<Tensor> {
        pooled.reshaped(&[&self.leading[..], &self.to].concat())
    }

    /// The result if it has no pixels, which the second stage would refuse.
    pub fn nothing(&self, input: &Tensor) -> Result<Tensor> {
        self.volumes(&input.narrow(-1, 0, 0)?.duplicate()?)
    }

    /// The positions of the winners in their volumes, from those that each stage has found.
    pub fn positions(&self, within: &Tensor, across: &Tensor) -> Result<Tensor> {
        let pixels = self.pixels() as i64;
        let slices = super::pointwise(Pointwise::FloorDivide, &[across.into(), pixels.into()])?;
        // Under dilation a window may hold nothing but padding.
        let slices = slices.clamp(0, self.from[0] as i64 - 1)?;
        let starts = slices.mul((self.from[1] * self.from[2]) as i64)?;
        self.volumes(&self.columns(within)?.gather(2, &slices)?.add(&starts)?)
    }
}
