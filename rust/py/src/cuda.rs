//! The GPUs, their memory and their streams.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use faltung::cuda;
use faltung::internal::{self, Recording};
use pyo3::prelude::*;

use crate::call::{functions, run};
use crate::tensor::T;

/// One run of a step, which can be replayed as CUDA graphs.
#[pyclass(frozen, module = "faltung._native")]
struct CudaRecording(Mutex<Recording>);

impl CudaRecording {
    fn lock(&self) -> MutexGuard<'_, Recording> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

#[pymethods]
impl CudaRecording {
    #[new]
    #[pyo3(signature = (tensors, strict, /))]
    fn new(py: Python, tensors: Vec<T>, strict: bool) -> PyResult<Self> {
        run(py, || Ok(Self(Recording::new(T::unwrap_all(tensors), strict)?.into())))
    }

    fn resume(&self, py: Python) -> PyResult<()> {
        run(py, || self.lock().resume())
    }

    fn pause(&self, py: Python) -> PyResult<()> {
        run(py, || self.lock().pause())
    }

    fn close(&self, py: Python) -> PyResult<Option<String>> {
        run(py, || self.lock().close())
    }

    fn digest(&self, py: Python) -> PyResult<u128> {
        run(py, || self.lock().digest())
    }

    fn is_current(&self, py: Python) -> PyResult<bool> {
        run(py, || Ok(self.lock().is_current()))
    }

    fn build(&self, py: Python) -> PyResult<()> {
        run(py, || self.lock().build())
    }

    #[pyo3(signature = (part, /))]
    fn replay(&self, py: Python, part: usize) -> PyResult<()> {
        run(py, || self.lock().replay(part))
    }
}

#[pyfunction]
fn cuda_tf32() -> bool {
    cuda::tf32()
}

#[pyfunction]
fn cuda_experimental() -> bool {
    cuda::experimental()
}

functions! {
    classes: CudaRecording;
    others: cuda_tf32, cuda_experimental;

    fn cuda_set_experimental(enabled: bool) -> () {
        cuda::set_experimental(enabled);
        Ok(())
    }

    fn cuda_force_tile(number: Option<usize>) -> () {
        cuda::force_tile(number)
    }

    fn cuda_situation(tensors: Vec<T>) -> (u64, bool) {
        Ok(internal::situation(&T::unwrap_all(tensors)))
    }

    fn cuda_compile_in_background() -> () {
        cuda::compile_in_background();
        Ok(())
    }

    fn cuda_finish_compiling() -> () {
        cuda::finish_compiling();
        Ok(())
    }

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
