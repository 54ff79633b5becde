//! How a depthwise layer cuts its rows into lines and tiles. That never depends on the threads.

use super::line::{TILE_PIXELS, WIDE_PIXELS};
use crate::cpu::conv::job::Job;
use crate::cpu::simd::Float;

/// The outputs of a line of narrow tiles, in a long row.
pub const SEGMENT: usize = 64;
/// The elements from which the operands are unlikely to be in the core's own caches.
const STREAMED_FROM: usize = 200_000;
/// With so few taps, a layer that is streamed waits for memory, and wide tiles only crowd the cache.
const FEW_TAPS: usize = 9;

#[derive(Clone, Copy)]
pub struct Walk {
    /// The outputs of a tile, and the most of a line.
    pub tile: usize,
    pub segment: usize,
    /// Whether tiles fetch the operands of later ones.
    pub is_streamed: bool,
}

impl Walk {
    pub const PLAIN: Self = Self { tile: TILE_PIXELS, segment: SEGMENT, is_streamed: false };

    /// For a source that is read where it lies.
    pub fn in_place<T: Float>(job: &Job<T>) -> Self {
        let (geometry, [.., columns]) = (job.geometry, job.geometry.grid());
        let image = geometry.source.steps()[0].max(geometry.target.steps()[0]);
        let is_streamed = geometry.batch * image >= STREAMED_FROM;
        let has_registers = job.gemm.tile_columns > 2 * job.gemm.lanes;
        // Wide tiles are about an eighth faster for each pixel, the spare ones included.
        let fits =
            7 * columns.next_multiple_of(WIDE_PIXELS) < 8 * columns.next_multiple_of(TILE_PIXELS);
        let is_wide = has_registers
            && fits
            && [geometry.inputs, geometry.outputs] == [1, 1]
            && (!is_streamed || geometry.taps() > FEW_TAPS);
        let tile = if is_wide { WIDE_PIXELS } else { TILE_PIXELS };
        // Whole rows can take over most of the table of the row above.
        let segment =
            if columns <= 3 * SEGMENT && geometry.kernel[0] > 1 { 3 * SEGMENT } else { SEGMENT };
        Self { tile, segment: segment.next_multiple_of(tile), is_streamed }
    }

    /// The outputs that the tiles of a line reach. A part of a vector always has narrow tiles.
    pub fn covered(&self, count: usize) -> usize {
        count.next_multiple_of(self.tile).max(count.next_multiple_of(TILE_PIXELS))
    }
}
