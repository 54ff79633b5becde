//! NVIDIA GPUs.
//!
//! The driver and NVRTC are loaded when a GPU is first asked for, so the crate builds and runs
//! without either. Tensors on `Device::Cuda` need nothing from this module.

mod arena;
mod array;
mod buffering;
mod cache;
pub(crate) mod capture;
mod compilers;
mod driver;
mod free_list;
mod function;
mod gpu;
mod graph;
mod jit;
mod launch;
mod memory;
mod nvrtc;
mod outline;
mod queue;
mod staging;
mod switch;

#[doc(hidden)]
pub use buffering::{Buffering, submit};
pub use driver::Properties;
pub(crate) use gpu::Gpu;
pub use graph::graph_launches;
pub use jit::compile_in_background;
pub use launch::{force_tile, set_tf32, tf32};
pub use memory::MemoryUse;
pub use nvrtc::set_package_folders;
#[doc(hidden)]
pub use outline::Outline;
pub use switch::{experimental, set_experimental};

use self::driver::Driver;
use self::nvrtc::Nvrtc;
use crate::base::Result;

/// How many GPUs there are, or why none can be used.
pub fn device_count() -> Result<usize> {
    let driver = Driver::get()?;
    Nvrtc::get()?.target(driver.properties(0)?.capability)?;
    Ok(driver.device_count)
}

/// Describes a GPU.
pub fn properties(ordinal: usize) -> Result<Properties> {
    Driver::get()?.properties(ordinal)
}

/// The major and minor version of the NVRTC in use.
pub fn nvrtc_version() -> Result<(i32, i32)> {
    Ok(Nvrtc::get()?.version)
}

/// Waits for all work queued on a GPU, and reports any of it that failed.
pub fn synchronize(ordinal: usize) -> Result<()> {
    Gpu::get(ordinal)?.synchronize()
}

/// Waits until no kernel is being compiled.
#[doc(hidden)]
pub fn finish_compiling() {
    Gpu::opened().for_each(|gpu| gpu.jit.finish_compiling());
}

/// How a GPU's memory is used.
pub fn memory_use(ordinal: usize) -> Result<MemoryUse> {
    Gpu::get(ordinal)?.pool.usage()
}

/// Starts `MemoryUse::peak` afresh.
pub fn reset_peak_memory(ordinal: usize) -> Result<()> {
    Gpu::get(ordinal).map(|gpu| gpu.pool.reset_peak())
}

/// Gives the memory that no tensor uses back to the driver, on every GPU that has been used.
pub fn release_spare_memory() -> Result<()> {
    Gpu::opened().try_for_each(|gpu| gpu.pool.release_spare())
}

/// The handle of the stream that all work on a GPU is queued on.
pub fn stream(ordinal: usize) -> Result<usize> {
    let gpu = Gpu::get(ordinal)?;
    gpu.share_stream().map(|()| gpu.context.stream as usize)
}

/// Runs `body`, in which another library queues work on a GPU's default stream, and waits for that
/// work. Meanwhile the GPU's primary context is current, which is how NCCL learns its device.
#[doc(hidden)]
pub fn with_context<R>(ordinal: usize, body: impl FnOnce() -> R) -> Result<R> {
    let gpu = Gpu::get(ordinal)?;
    gpu.share_stream()?;
    gpu.context.lend(body)
}

/// Makes another library's stream wait for the work queued so far on a GPU.
///
/// # Safety
/// `stream` must be the handle of a live stream of that GPU, 1 for the legacy default stream, or 2
/// for the thread's default stream.
#[allow(unsafe_code)]
pub unsafe fn hand_over(ordinal: usize, stream: usize) -> Result<()> {
    let gpu = Gpu::get(ordinal)?;
    gpu.share_stream()?;
    // SAFETY: the caller's promise.
    unsafe { gpu.context.hand_over(stream as _) }
}
