//! Memory on a device, strided arrays over it, and the one way to run a kernel on them.

mod array;
mod backend;
mod deferred;
mod generator;
mod launch;
mod mirror;
mod parts;
pub mod queue;
mod saved;
mod usage;

pub use array::Array;
pub(crate) use backend::kernel;
pub use backend::{Allocation, Backend};
pub use deferred::{LazyCopy, Recipe};
pub use generator::Generator;
pub use launch::{Input, Out, launch, launch_as_stored, launch_widened};
pub use mirror::Loan;
pub use parts::launch_parts;
pub use saved::SavedArray;
pub use usage::Usage;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, OnceLock, Weak};

use parking_lot::{Mutex, RwLock};

use crate::base::{DType, Device, Layout, Result, ensure};

/// Whose memory a storage wraps.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Owner {
    Faltung,
    /// Another library's, which may change it without taking the lock or raising the version.
    Foreign {
        read_only: bool,
    },
}

/// Bytes that never move or resize.
pub struct Storage {
    /// Empty until it is needed, if it was made while its thread queued, or for a deferred value.
    memory: OnceLock<Allocation>,
    bytes: usize,
    device: Device,
    backend: Backend,
    owner: Owner,
    lock: RwLock<()>,
    /// Raised by every write, under the lock.
    version: AtomicU64,
    /// How many tensors show this memory. Values kept for a backward pass do not count.
    handles: AtomicUsize,
    /// How often its address is in the hands of another library.
    loans: AtomicUsize,
    /// The storage that it is a rearranged copy of. Tensors that still show that are about to follow.
    predecessor: OnceLock<Weak<Storage>>,
    /// The layout of that one and its own, while the strides that the program last got are the old.
    pub outdated_layout: Mutex<Option<Box<[Layout; 2]>>>,
    saved_slots: saved::SavedSlots,
    mirrors: mirror::Mirrors,
    deferral: deferred::Deferral,
    writers: Mutex<queue::Writers>,
}

impl Storage {
    pub fn new(
        memory: Allocation,
        bytes: usize,
        device: Device,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        Self::of(memory.into(), bytes, device, owner)
    }

    /// For memory that no other library sees.
    fn on_host(memory: Allocation, bytes: usize) -> Result<Arc<Self>> {
        Self::new(memory, bytes, Device::Cpu, Owner::Faltung)
    }

    fn of(
        memory: OnceLock<Allocation>,
        bytes: usize,
        device: Device,
        owner: Owner,
    ) -> Result<Arc<Self>> {
        let storage = Arc::new(Self {
            memory,
            bytes,
            device,
            backend: Backend::of(device)?,
            owner,
            lock: RwLock::new(()),
            version: AtomicU64::new(0),
            handles: AtomicUsize::new(0),
            loans: AtomicUsize::new(0),
            predecessor: OnceLock::new(),
            outdated_layout: None.into(),
            saved_slots: Default::default(),
            mirrors: Default::default(),
            deferral: Default::default(),
            writers: Default::default(),
        });
        usage::note_new(&storage);
        Ok(storage)
    }

    /// Its first byte, once it has been settled.
    fn address(&self) -> *mut u8 {
        self.memory.get().expect("a storage is settled before it is used").address()
    }

    pub fn bytes(&self) -> usize {
        self.bytes
    }

    /// Whether all elements of this layout lie inside it.
    pub fn holds(&self, layout: &Layout, dtype: DType) -> bool {
        layout.numel() == 0 || layout.end() * dtype.size() <= self.bytes
    }

    pub fn owner(&self) -> Owner {
        self.owner
    }

    pub fn version(&self) -> u64 {
        self.version.load(Relaxed)
    }

    pub fn handles(&self) -> &AtomicUsize {
        &self.handles
    }

    /// How many tensors and loans refer to it, including those that move here on their next use.
    pub fn handle_count(&self) -> usize {
        let predecessor = self.predecessor.get().and_then(Weak::upgrade);
        self.handles.load(Relaxed) + predecessor.map_or(0, |old| old.handles.load(Relaxed))
    }

    fn check_writable(&self, op: &str) -> Result<()> {
        ensure!(
            self.owner != Owner::Foreign { read_only: true },
            Value,
            "{op}: the tensor shares read-only memory; write to a clone()"
        );
        self.check_unmirrored(op)
    }
}
