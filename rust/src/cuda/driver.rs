//! The CUDA driver, loaded on first use, and one context and stream per device.
#![allow(unsafe_code)]

use std::ffi::CStr;
use std::ptr::null_mut;
use std::sync::OnceLock;
use std::sync::atomic::{AtomicBool, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUdevice_attribute as Attribute, CUresult};

use crate::base::{Error, PerProcess, Result, bail, ensure};

/// CUDA 12.0, which came with driver 525.
const OLDEST_VERSION: i32 = 12_000;

/// The driver, once it has started.
pub struct Driver {
    /// The newest CUDA that it supports, as `1000 * major + 10 * minor`.
    pub version: i32,
    pub device_count: usize,
}

impl Driver {
    pub fn get() -> Result<&'static Self> {
        static DRIVER: PerProcess<OnceLock<Result<Driver>>> = PerProcess::new(OnceLock::new);
        DRIVER.get().get_or_init(Self::start).as_ref().map_err(Error::clone)
    }

    fn start() -> Result<Self> {
        /// A forked child inherits this, but not `DRIVER`.
        static STARTED: AtomicBool = AtomicBool::new(false);
        ensure!(cfg!(target_os = "linux"), Device, "faltung uses GPUs on Linux only");
        ensure!(
            !STARTED.load(Relaxed),
            Device,
            "CUDA cannot be used in a forked child once its parent has used it; start the child \
             with 'spawn' or 'forkserver', or keep it on the CPU"
        );
        let (mut version, mut count) = (0, 0);
        // SAFETY: the library is NVIDIA's, and is known to be there before anything calls into it.
        // The calls write to locals.
        unsafe {
            ensure!(
                sys::is_culib_present(),
                Device,
                "no NVIDIA driver is installed (libcuda.so.1)"
            );
            check("reading the driver's version", sys::cuDriverGetVersion(&mut version))?;
            ensure!(
                version >= OLDEST_VERSION,
                Device,
                "the NVIDIA driver supports CUDA {}.{}, but 12.0 is needed; update to driver 525 \
                 or later",
                version / 1000,
                version % 1000 / 10
            );
            let status = sys::cuInit(0);
            if status != CUresult::CUDA_ERROR_NO_DEVICE {
                check("starting the NVIDIA driver", status)?;
                STARTED.store(true, Relaxed);
                check("counting the GPUs", sys::cuDeviceGetCount(&mut count))?;
            }
        }
        ensure!(count > 0, Device, "the NVIDIA driver finds no GPU (is CUDA_VISIBLE_DEVICES set?)");
        Ok(Self { version, device_count: count as usize })
    }

    pub fn properties(&self, ordinal: usize) -> Result<Properties> {
        let device = self.device(ordinal)?;
        let attribute = |attribute| {
            let mut value = 0;
            // SAFETY: writes to a local.
            let status = unsafe { sys::cuDeviceGetAttribute(&mut value, attribute, device) };
            check("querying the GPU", status).map(|()| value as usize)
        };
        let (mut name, mut total_memory) = ([0u8; 256], 0);
        // SAFETY: both write to locals, and the name leaves its last zero alone.
        unsafe {
            check("querying the GPU", sys::cuDeviceGetName(name.as_mut_ptr().cast(), 255, device))?;
            check("querying the GPU", sys::cuDeviceTotalMem_v2(&mut total_memory, device))?;
        }
        Ok(Properties {
            name: CStr::from_bytes_until_nul(&name).unwrap_or_default().to_string_lossy().into(),
            capability: (
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR)?,
                attribute(Attribute::CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR)?,
            ),
            total_memory,
            multiprocessors: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT)?,
            shared_memory: attribute(
                Attribute::CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN,
            )?,
            has_pools: attribute(Attribute::CU_DEVICE_ATTRIBUTE_MEMORY_POOLS_SUPPORTED)? != 0,
        })
    }

    pub fn device(&self, ordinal: usize) -> Result<sys::CUdevice> {
        let (count, mut device) = (self.device_count, 0);
        ensure!(
            ordinal < count,
            Device,
            "got GPU {ordinal}, but the last one is cuda:{}",
            count - 1
        );
        // SAFETY: writes to a local.
        check("opening the GPU", unsafe { sys::cuDeviceGet(&mut device, ordinal as i32) })?;
        Ok(device)
    }
}

/// What a GPU is.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Properties {
    /// The product's name.
    pub name: String,
    /// The compute capability: major, then minor.
    pub capability: (usize, usize),
    /// Bytes of memory.
    pub total_memory: usize,
    /// Streaming multiprocessors.
    pub multiprocessors: usize,
    /// The most bytes that a block can have.
    pub(super) shared_memory: usize,
    pub(super) has_pools: bool,
}

/// Turns a status of the driver into an error that says what was being done.
pub fn check(doing: &str, status: CUresult) -> Result<()> {
    let Err(failure) = status.result() else { return Ok(()) };
    match (status, failure.error_string()) {
        (CUresult::CUDA_ERROR_OUT_OF_MEMORY, _) => {
            bail!(Memory, "the GPU ran out of memory while {doing}")
        }
        (CUresult::CUDA_ERROR_STUB_LIBRARY, _) => bail!(
            Device,
            "the libcuda.so that was loaded is the toolkit's stub, not the driver; take its \
             folder, 'stubs', out of LD_LIBRARY_PATH"
        ),
        (_, text) => {
            let text = text.unwrap_or(c"an unknown error").to_string_lossy();
            bail!(Device, "CUDA failed while {doing}: {text} (error {})", status as u32)
        }
    }
}

/// A device's primary context, which other libraries share, and the stream of all our work on it.
pub struct Context {
    pub ordinal: usize,
    pub stream: sys::CUstream,
    handle: sys::CUcontext,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for Context {}
// SAFETY: as above.
unsafe impl Sync for Context {}

impl Context {
    pub fn new(ordinal: usize) -> Result<Self> {
        let device = Driver::get()?.device(ordinal)?;
        let (mut context, mut stream) =
            (Self { ordinal, stream: null_mut(), handle: null_mut() }, null_mut());
        // SAFETY: writes the handle, which is then retained for good.
        check("opening the GPU", unsafe {
            sys::cuDevicePrimaryCtxRetain(&mut context.handle, device)
        })?;
        // A blocking stream keeps in order with the default stream, which PyTorch and CuPy use.
        // SAFETY: writes to a local.
        context.call("creating a stream", || unsafe { sys::cuStreamCreate(&mut stream, 0) })?;
        Ok(Self { stream, ..context })
    }

    /// Calls the driver with this context current, and leaves the thread's own as it was.
    pub fn call(&self, doing: &str, call: impl FnOnce() -> CUresult) -> Result<()> {
        Driver::get()?;
        let mut current = null_mut();
        // SAFETY: the driver runs in this process, the handle is live, and the rest are locals.
        unsafe {
            check(doing, sys::cuCtxGetCurrent(&mut current))?;
            if current == self.handle {
                return check(doing, call());
            }
            check(doing, sys::cuCtxPushCurrent_v2(self.handle))?;
            let status = call();
            check(doing, status).and(check(doing, sys::cuCtxPopCurrent_v2(&mut current)))
        }
    }

    /// Runs `body` with this context current, and waits for the default stream.
    pub fn lend<R>(&self, body: impl FnOnce() -> R) -> Result<R> {
        let mut result = None;
        self.call("running another library's work", || {
            result = Some(body());
            // SAFETY: null stands for the default stream of the current context.
            unsafe { sys::cuStreamSynchronize(null_mut()) }
        })?;
        Ok(result.expect("the call was made"))
    }

    pub fn synchronize(&self) -> Result<()> {
        // SAFETY: the stream is live.
        self.call("running queued work", || unsafe { sys::cuStreamSynchronize(self.stream) })
    }

    /// Makes another stream of this context wait for the work queued so far.
    ///
    /// # Safety
    /// `stream` must be a live stream's handle, or one of CUDA's two special values.
    pub unsafe fn hand_over(&self, stream: sys::CUstream) -> Result<()> {
        let (doing, mut event) = ("ordering two streams", null_mut());
        let flags = sys::CUevent_flags::CU_EVENT_DISABLE_TIMING as u32;
        // SAFETY: the caller's promise. The driver keeps a destroyed event until it has happened.
        unsafe {
            self.call(doing, || sys::cuEventCreate(&mut event, flags))?;
            let ordered = self
                .call(doing, || sys::cuEventRecord(event, self.stream))
                .and_then(|()| self.call(doing, || sys::cuStreamWaitEvent(stream, event, 0)));
            ordered.and(self.call(doing, || sys::cuEventDestroy_v2(event)))
        }
    }
}
