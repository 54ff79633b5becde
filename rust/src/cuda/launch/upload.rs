//! Copies from the host, as work that a replay can repeat.

use super::map::{MapInput, copy};
use crate::backend::ViewMut;
use crate::base::Result;
use crate::cuda::array::DeviceArray;
use crate::cuda::capture;
use crate::cuda::gpu::Gpu;

impl Gpu {
    pub fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()> {
        upload(self, bytes, &output.into())
    }
}

/// Fills a dense array. A capture keeps the bytes on the device, and copies them from there.
pub fn upload(gpu: &Gpu, bytes: &[u8], output: &DeviceArray) -> Result<()> {
    match capture::constant(gpu, bytes)? {
        Some(address) => {
            copy(gpu, MapInput::Array(DeviceArray { address, ..output.clone() }), output)
        }
        None => gpu.queue.upload(bytes, output.address),
    }
}
