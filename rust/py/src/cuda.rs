//! The GPUs, their memory and their streams.

use std::path::PathBuf;
use std::sync::{Mutex, MutexGuard, PoisonError};

use faltung::cuda::{self, Buffering, Outline};
use faltung::internal::{self, Recording};
use pyo3::prelude::*;

use crate::call::{functions, run};
use crate::callback::call_python;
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
    #[pyo3(signature = (tensors, /))]
    fn new(py: Python, tensors: Vec<T>) -> PyResult<Self> {
        run(py, || Ok(Self(Recording::new(T::unwrap_all(tensors))?.into())))
    }

    fn resume(&self, py: Python) -> PyResult<()> {
        run(py, || self.lock().resume())
    }

    fn pause(&self, py: Python) -> PyResult<()> {
        run(py, || self.lock().pause())
    }

    fn close(&self, py: Python) -> PyResult<Option<&'static str>> {
        run(py, || self.lock().close())
    }

    fn take_outline(&self, py: Python) -> PyResult<CudaOutline> {
        run(py, || self.lock().take_outline().map(CudaOutline))
    }

    fn is_current(&self, py: Python) -> PyResult<bool> {
        run(py, || Ok(self.lock().is_current()))
    }

    #[pyo3(signature = (part, /))]
    fn replay(&self, py: Python, part: usize) -> PyResult<()> {
        run(py, || self.lock().replay(part))
    }
}

/// What a recording launched.
#[pyclass(frozen, module = "faltung._native")]
struct CudaOutline(Outline);

#[pymethods]
impl CudaOutline {
    #[pyo3(signature = (other, /))]
    fn matches(&self, other: &Self) -> bool {
        self.0.matches(&other.0)
    }
}

const BUFFERING: [Buffering; 3] = [Buffering::Off, Buffering::Short, Buffering::Long];

/// Opens a scope in which this thread's launches are buffered: 1 for short command buffers, and 2
/// for long ones. Returns the number to end it with.
#[pyfunction]
#[pyo3(signature = (level, /))]
fn cuda_begin_buffering(level: usize) -> usize {
    BUFFERING[level.min(2)].begin() as usize
}

#[pyfunction]
#[pyo3(signature = (previous, /))]
fn cuda_end_buffering(py: Python, previous: usize) -> PyResult<()> {
    match BUFFERING[previous.min(2)].restore() {
        true => run(py, cuda::submit),
        false => Ok(()),
    }
}

#[pyfunction]
fn cuda_graph_launches() -> u64 {
    cuda::graph_launches()
}

/// Calls `work` with a GPU's context current, and waits for what it queued on the default stream.
/// Returns its status.
#[pyfunction]
#[pyo3(signature = (index, work, /))]
fn cuda_with_context(py: Python, index: usize, work: Py<PyAny>) -> PyResult<i32> {
    run(py, || cuda::with_context(index, || call_python(&work, ())))?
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
    classes: CudaRecording, CudaOutline;
    others: cuda_begin_buffering, cuda_end_buffering, cuda_graph_launches, cuda_with_context,
        cuda_tf32, cuda_experimental;

    fn cuda_set_experimental(enabled: bool) -> () {
        cuda::set_experimental(enabled);
        Ok(())
    }

    fn cuda_force_tile(number: Option<usize>) -> () {
        cuda::force_tile(number)
    }

    fn cuda_situation(tensors: Vec<T>) -> u64 {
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
