//! One GPU: its stream, memory and kernels.
//!
//! Work is queued and not waited for. Only reading back waits, so that is also where a kernel's
//! failure shows.

use std::ops::Deref;
use std::sync::OnceLock;

use parking_lot::Mutex;

use super::array::{DeviceArray, address};
use super::buffering::Buffering;
use super::capture;
use super::driver::{Context, Driver, Properties};
use super::jit::{Jit, Kernel, KernelArgs};
use super::memory::{DeviceMemory, MemoryPool};
use super::queue::Queue;
use crate::backend::{Memory, View, index_error};
use crate::base::{DType, Layout, Result, bail};

/// The size of `Fault` in `cuda/index.cu`: a flag, the index, the axis and its size.
const FAULT_BYTES: usize = 32;

/// Each is opened on first use, and never closed.
static GPUS: OnceLock<Vec<Mutex<Option<&Gpu>>>> = OnceLock::new();

pub struct Gpu {
    pub context: &'static Context,
    pub queue: &'static Queue,
    pub pool: &'static MemoryPool,
    pub properties: Properties,
    pub jit: &'static Jit,
    fault: DeviceMemory,
    /// Whether a kernel that can write `fault` was queued since it was last read.
    may_have_faulted: Mutex<bool>,
}

impl Gpu {
    pub fn get(ordinal: usize) -> Result<&'static Self> {
        let driver = Driver::get()?;
        let gpus = GPUS.get_or_init(|| (0..driver.device_count).map(|_| None.into()).collect());
        if ordinal >= gpus.len() {
            driver.device(ordinal)?;
        }
        let mut slot = gpus[ordinal].lock();
        match *slot {
            Some(gpu) => Ok(gpu),
            None => Ok(*slot.insert(Box::leak(Box::new(Self::open(driver, ordinal)?)))),
        }
    }

    pub fn opened() -> impl Iterator<Item = &'static Self> {
        let ours = GPUS.get().filter(|_| Driver::get().is_ok());
        ours.into_iter().flatten().filter_map(|slot| *slot.lock())
    }

    fn open(driver: &Driver, ordinal: usize) -> Result<Self> {
        let properties = driver.properties(ordinal)?;
        let context = &*Box::leak(Box::new(Context::new(ordinal)?));
        let jit = &*Box::leak(Box::new(Jit::new(context, &properties)?));
        let queue = &*Box::leak(Box::new(Queue::new(context, &properties)));
        let pool = &*Box::leak(Box::new(MemoryPool::new(queue, &properties)?));
        let fault = pool.allocate(FAULT_BYTES)?;
        queue.upload(&[0; FAULT_BYTES], fault.address)?;
        Ok(Self { context, queue, pool, properties, jit, fault, may_have_faulted: false.into() })
    }

    pub fn launch<A: KernelArgs>(&self, kernel: &Kernel, blocks: usize, args: &A) -> Result<()> {
        self.queue.launch(&self.jit.prepare(kernel, blocks, args)?)
    }

    /// From where suits the way in which this thread's launches run.
    pub fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>> {
        Ok(match capture::allocate(self, bytes)? {
            Some(block) => Box::new(block),
            None if Buffering::is_on() => Box::new(self.pool.allocate_recycled(bytes)?),
            None => Box::new(self.pool.allocate(bytes)?),
        })
    }

    /// Launches a kernel with a thread per item.
    pub fn launch_over(&self, kernel: &Kernel, items: usize, args: &impl KernelArgs) -> Result<()> {
        self.launch(kernel, kernel.blocks_for(items), args)
    }

    /// Enough blocks to keep every multiprocessor busy.
    pub fn full_load(&self) -> usize {
        4 * self.properties.multiprocessors
    }

    /// A contiguous temporary that holds anything.
    pub fn scratch(&self, dtype: DType, shape: &[usize]) -> Result<Scratch> {
        let Layout { shape, strides, .. } = Layout::contiguous(shape)?;
        let memory = self.allocate(shape.iter().product::<usize>() * dtype.size())?;
        let array = DeviceArray { address: memory.address() as u64, dtype, shape, strides };
        Ok(Scratch { array, _memory: Some(memory) })
    }

    /// Runs `launch` with the address at which kernels note an index that is out of range.
    pub fn with_fault_record(&self, launch: impl FnOnce(u64) -> Result<()>) -> Result<()> {
        let outcome = launch(self.fault.address);
        *self.may_have_faulted.lock() = true;
        outcome
    }

    pub fn download(&self, input: View, bytes: &mut [u8]) -> Result<()> {
        capture::forbid(
            "reads a value back from the GPU, as item(), tolist(), cpu(), print() and `if tensor` \
             do; return the tensor, and read it after the call",
        )?;
        self.queue.download(address(&input), bytes)?;
        self.report_fault()
    }

    pub fn synchronize(&self) -> Result<()> {
        capture::forbid("waits for the GPU; call synchronize() after it")?;
        self.queue.synchronize()?;
        self.report_fault()
    }

    /// Readies the stream for another library.
    pub fn share_stream(&self) -> Result<()> {
        capture::forbid("hands work on the GPU to another library")?;
        self.queue.share()
    }

    fn report_fault(&self) -> Result<()> {
        let (mut pending, mut record) = (self.may_have_faulted.lock(), [[0; 8]; FAULT_BYTES / 8]);
        if std::mem::take(&mut *pending) {
            self.queue.download(self.fault.address, record.as_flattened_mut())?;
        }
        let [raised, index, axis, size] = record.map(i64::from_ne_bytes);
        if raised != 0 {
            self.queue.upload(&[0; FAULT_BYTES], self.fault.address)?;
            let cause = index_error(index, axis as usize, size as usize);
            bail!(Index, "{cause} (in an op that ran earlier on cuda:{})", self.context.ordinal);
        }
        Ok(())
    }
}

/// An array, with the memory that was allocated for it, if any.
pub struct Scratch {
    array: DeviceArray,
    _memory: Option<Box<dyn Memory>>,
}

impl From<DeviceArray> for Scratch {
    fn from(array: DeviceArray) -> Self {
        Self { array, _memory: None }
    }
}

impl Deref for Scratch {
    type Target = DeviceArray;

    fn deref(&self) -> &DeviceArray {
        &self.array
    }
}
