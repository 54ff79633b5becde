//! Memory on a device, strided arrays over it, and the one way to run a kernel on them.

mod array;
mod backend;
mod deferred;
mod generator;
mod launch;
mod usage;

pub use array::Array;
pub use backend::Backend;
pub(crate) use backend::kernel;
pub use deferred::Recipe;
pub use generator::Generator;
pub use launch::{Input, Out, launch, launch_as_stored, launch_widened};
pub use usage::Usage;

use std::sync::atomic::Ordering::Relaxed;
use std::sync::atomic::{AtomicU64, AtomicUsize};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, RwLock};

use crate::backend::Memory;
use crate::base::{Device, Result, ensure};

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
    memory: Box<dyn Memory>,
    bytes: usize,
    device: Device,
    backend: Backend,
    owner: Owner,
    lock: RwLock<()>,
    /// Raised by every write, under the lock.
    version: AtomicU64,
    /// How many tensors show this memory. Values kept for a backward pass do not count.
    handles: AtomicUsize,
    /// Copies that stand in for views of this storage, or the storage that this stands in for.
    mirrors: Mutex<Vec<Weak<Storage>>>,
    deferral: deferred::Deferral,
}

impl Storage {
    pub fn new(
        memory: Box<dyn Memory>,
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
            mirrors: Mutex::default(),
            deferral: Default::default(),
        });
        usage::note_new(&storage);
        Ok(storage)
    }

    pub fn bytes(&self) -> usize {
        self.bytes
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

    /// Refuses writes to either storage for as long as a tensor shows the other.
    pub fn mirror(a: &Arc<Self>, b: &Arc<Self>) {
        for (one, other) in [(a, b), (b, a)] {
            let mut mirrors = one.mirrors.lock();
            mirrors.retain(|mirror| mirror.strong_count() > 0);
            mirrors.push(Arc::downgrade(other));
        }
    }

    fn check_writable(&self, op: &str) -> Result<()> {
        ensure!(
            self.owner != Owner::Foreign { read_only: true },
            Value,
            "{op}: the tensor shares read-only memory; write to a clone()"
        );
        let mirrors = self.mirrors.lock().clone();
        ensure!(
            mirrors.iter().filter_map(Weak::upgrade).all(|other| other.handles.load(Relaxed) == 0),
            Value,
            "{op}: view() had to copy this data, and the other tensor would miss the write; call \
             contiguous() before view(), or use reshape() if a copy will do"
        );
        Ok(())
    }
}
