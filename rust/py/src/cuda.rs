//! The GPUs, their memory and their streams.

use std::path::PathBuf;

use faltung::cuda;
use pyo3::prelude::*;

use crate::call::functions;

#[pyfunction]
fn cuda_tf32() -> bool {
    cuda::tf32()
}

functions! {
    others: cuda_tf32;

    fn cuda_set_tf32(enabled: bool) -> () {
        cuda::set_tf32(enabled);
        Ok(())
    }

    fn cuda_set_package_folders(folders: Vec<PathBuf>) -> () {
        cuda::set_package_folders(folders);
        Ok(())
    }

    fn cuda_device_count() -> usize {
        cuda::device_count()
    }

    fn cuda_nvrtc_version() -> (i32, i32) {
        cuda::nvrtc_version()
    }

    fn cuda_properties(index: usize) -> (String, usize, usize, usize, usize) {
        let gpu = cuda::properties(index)?;
        Ok((gpu.name, gpu.capability.0, gpu.capability.1, gpu.total_memory, gpu.multiprocessors))
    }

    fn cuda_synchronize(index: usize) -> () {
        cuda::synchronize(index)
    }

    fn cuda_memory_use(index: usize) -> (usize, usize, usize, usize) {
        cuda::memory_use(index).map(|bytes| (bytes.allocated, bytes.peak, bytes.reserved, bytes.free))
    }

    fn cuda_reset_peak_memory(index: usize) -> () {
        cuda::reset_peak_memory(index)
    }

    fn cuda_release_spare_memory() -> () {
        cuda::release_spare_memory()
    }

    fn cuda_stream(index: usize) -> usize {
        cuda::stream(index)
    }

    fn cuda_hand_over(index: usize, stream: usize) -> () {
        // SAFETY: DLPack makes the consumer answer for the handle that it passes.
        #[allow(unsafe_code)]
        unsafe {
            cuda::hand_over(index, stream)
        }
    }
}
