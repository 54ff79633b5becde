//! Device memory, from a pool that the driver keeps in the order of our stream.
#![allow(unsafe_code)]

use std::ptr::null_mut;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

use cudarc::driver::sys::{self, CUmemPool_attribute as Attribute};
use parking_lot::{Mutex, MutexGuard};

use super::driver::{Context, Driver, Properties};
use super::free_list::FreeList;
use super::queue::Queue;
use crate::backend::Memory;
use crate::base::{ErrorKind, Result, bail};

/// The free list may always hold this much, if the GPU can spare it.
const SMALL_FREE_LIST: usize = 8 << 20;

/// How a GPU's memory is used, in bytes.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct MemoryUse {
    /// Held by tensors.
    pub allocated: usize,
    /// The most that `allocated` has been since the peak was last reset.
    pub peak: usize,
    /// Held by the pool, whether in use or not.
    pub reserved: usize,
    /// Held by no program.
    pub free: usize,
}

pub struct MemoryPool {
    queue: &'static Queue,
    context: &'static Context,
    /// Null where the driver has no pools, as on some virtual GPUs.
    handle: sys::CUmemoryPool,
    capacity: usize,
    free_list: Mutex<FreeList>,
    allocated: AtomicUsize,
    peak: AtomicUsize,
}

// SAFETY: the driver's handles may be used from any thread.
unsafe impl Send for MemoryPool {}
// SAFETY: as above.
unsafe impl Sync for MemoryPool {}

impl MemoryPool {
    pub fn new(queue: &'static Queue, device: &Properties) -> Result<Self> {
        let (context, mut handle) = (queue.context, null_mut());
        if device.has_pools {
            let properties = sys::CUmemPoolProps {
                allocType: sys::CUmemAllocationType::CU_MEM_ALLOCATION_TYPE_PINNED,
                handleTypes: sys::CUmemAllocationHandleType::CU_MEM_HANDLE_TYPE_NONE,
                location: sys::CUmemLocation {
                    type_: sys::CUmemLocationType::CU_MEM_LOCATION_TYPE_DEVICE,
                    id: context.ordinal as i32,
                },
                win32SecurityAttributes: null_mut(),
                reserved: [0; 64],
            };
            // By default a pool gives its spare memory back at every synchronisation.
            let (threshold, mut never) = (Attribute::CU_MEMPOOL_ATTR_RELEASE_THRESHOLD, u64::MAX);
            // SAFETY: the pointers are to locals of the types that the driver expects.
            unsafe {
                let doing = "creating a memory pool";
                context.call(doing, || sys::cuMemPoolCreate(&mut handle, &properties))?;
                context.call(doing, || {
                    sys::cuMemPoolSetAttribute(handle, threshold, (&raw mut never).cast())
                })?;
            }
        }
        Ok(Self {
            queue,
            context,
            handle,
            capacity: device.total_memory,
            free_list: Mutex::default(),
            allocated: 0.into(),
            peak: 0.into(),
        })
    }

    pub fn allocate(&'static self, bytes: usize) -> Result<DeviceMemory> {
        let address = match self.try_allocate(bytes)? {
            Some(address) => Some(address),
            None => self.release_spare().and_then(|()| self.try_allocate(bytes))?,
        };
        let Some(address) = address else {
            let (MemoryUse { allocated, free, .. }, ordinal) =
                (self.usage()?, self.context.ordinal);
            bail!(
                Memory,
                "cannot allocate {bytes} bytes on cuda:{ordinal}: {free} are free, and tensors \
                 hold {allocated}"
            );
        };
        Ok(self.count(address, bytes))
    }

    /// For buffered launches. It comes from the free list if it can, and goes back there.
    pub fn allocate_recycled(&'static self, bytes: usize) -> Result<DeviceMemory> {
        let found = self.free_list()?.take(bytes);
        let mut memory = match found {
            Some(address) => self.count(address, bytes),
            None => self.allocate(bytes)?,
        };
        memory.is_recycled = true;
        Ok(memory)
    }

    fn count(&'static self, address: u64, bytes: usize) -> DeviceMemory {
        self.peak.fetch_max(self.allocated.fetch_add(bytes, Relaxed) + bytes, Relaxed);
        DeviceMemory { pool: self, address, bytes, is_recycled: false }
    }

    /// `None` if there is no room.
    fn try_allocate(&self, bytes: usize) -> Result<Option<u64>> {
        if bytes > self.capacity {
            return Ok(None);
        }
        if let Some(address) = self.queue.reclaim(bytes)? {
            return Ok(Some(address));
        }
        let (mut address, bytes) = (0, bytes.max(1));
        // SAFETY: the handles are live, and the address is a local.
        let outcome = self.context.call("allocating", || unsafe {
            if self.handle.is_null() {
                sys::cuMemAlloc_v2(&mut address, bytes)
            } else {
                sys::cuMemAllocFromPoolAsync(&mut address, bytes, self.handle, self.context.stream)
            }
        });
        match outcome {
            Err(error) if error.kind() == ErrorKind::Memory => Ok(None),
            other => other.map(|()| Some(address)),
        }
    }

    /// Fails in a forked child, where the lock may be held for good.
    fn free_list(&self) -> Result<MutexGuard<'_, FreeList>> {
        Driver::get().map(|_| self.free_list.lock())
    }

    /// Keeps a block for later graphs. A list that outgrows its share starts afresh, which also
    /// rids it of sizes that no longer occur. The share follows the peak, or a small model with ever
    /// new shapes would come to hold gigabytes.
    fn recycle(&self, address: u64, bytes: usize) {
        let Ok(mut list) = self.free_list() else { return };
        list.insert(address, bytes);
        let share = (4 * self.peak.load(Relaxed)).max(SMALL_FREE_LIST);
        if list.bytes() > share.min(self.queue.most_idle_bytes) {
            self.free_all(list);
        }
    }

    fn free_all(&self, mut list: MutexGuard<FreeList>) {
        let blocks = std::mem::take(&mut *list).into_blocks();
        drop(list);
        blocks.for_each(|(address, bytes)| self.queue.free(address, bytes));
    }

    /// Waits for queued work, and gives back all memory that is not in use.
    pub fn release_spare(&self) -> Result<()> {
        self.free_all(self.free_list()?);
        self.queue.release_spare()?;
        if self.handle.is_null() {
            return Ok(());
        }
        // SAFETY: the pool is live.
        self.context
            .call("trimming the memory pool", || unsafe { sys::cuMemPoolTrimTo(self.handle, 0) })
    }

    pub fn usage(&self) -> Result<MemoryUse> {
        let (doing, allocated) = ("measuring memory", self.allocated.load(Relaxed));
        let mut reserved = (allocated + self.free_list()?.bytes()) as u64;
        let (mut free, mut total) = (0, 0);
        // SAFETY: the pointers are to locals of the types that the driver writes.
        unsafe {
            self.context.call(doing, || sys::cuMemGetInfo_v2(&mut free, &mut total))?;
            if !self.handle.is_null() {
                let attribute = Attribute::CU_MEMPOOL_ATTR_RESERVED_MEM_CURRENT;
                let value = (&raw mut reserved).cast();
                self.context
                    .call(doing, || sys::cuMemPoolGetAttribute(self.handle, attribute, value))?;
            }
        }
        Ok(MemoryUse {
            allocated,
            peak: self.peak.load(Relaxed),
            reserved: reserved as usize,
            free,
        })
    }

    pub fn reset_peak(&self) {
        self.peak.store(self.allocated.load(Relaxed), Relaxed);
    }
}

/// Device memory. Work that is queued before it is dropped can still use it.
pub struct DeviceMemory {
    pool: &'static MemoryPool,
    pub address: u64,
    pub bytes: usize,
    /// Whether it goes to the free list.
    is_recycled: bool,
}

impl Memory for DeviceMemory {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Memory for Arc<DeviceMemory> {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for DeviceMemory {
    fn drop(&mut self) {
        self.pool.allocated.fetch_sub(self.bytes, Relaxed);
        match self.is_recycled {
            true => self.pool.recycle(self.address, self.bytes),
            false => self.pool.queue.free(self.address, self.bytes),
        }
    }
}
