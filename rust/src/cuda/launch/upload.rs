//! Copies from the host, as work that a graph can hold.

use super::map::{Input, copy};
use crate::backend::ViewMut;
use crate::base::Result;
use crate::cuda::array::Array;
use crate::cuda::gpu::Gpu;
use crate::cuda::tape;

impl Gpu {
    pub fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        upload(self, bytes, &output.into())
    }
}

/// Fills a dense array. A graph keeps the bytes on the device, and copies them from there.
pub fn upload(gpu: &Gpu, bytes: &[u8], output: &Array) -> Result<()> {
    match tape::constant(gpu.pool, bytes)? {
        Some(address) => copy(gpu, Input::Array(Array { address, ..output.clone() }), output),
        None => gpu.queue.upload(bytes, output.address),
    }
}
