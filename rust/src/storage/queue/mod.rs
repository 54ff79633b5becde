//! Kernels that wait until their results are needed, so that a plan can fuse them.
//!
//! While a thread queues, its new arrays have no memory. A kernel that plans know leaves a task in
//! its outputs instead of running. Whatever else touches such an array runs the queue first, and so
//! does a write to anything that a task reads. So no program can tell, apart from rounding.

mod capture;
mod execution;
mod flush;
mod log;
mod opaque;
mod task_graph;
mod underway;
mod updates;

pub use capture::{Captured, is_capturing};
pub use opaque::Opaque;

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use smallvec::SmallVec;

use self::flush::Demand;
use self::log::Log;
use super::{Array, Storage};
use crate::base::{DType, Device, Result, Spec, error};
use crate::plan::Kernel;

/// The elements below which a kernel might as well run at once.
const SMALLEST: usize = 8 << 10;
/// How a thread queues.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum Queueing {
    /// Another library may write its memory at any time, so what reads that runs at once.
    Own,
    /// No other library writes to its memory until the scope ends.
    Shared,
    /// Nothing runs: the inputs have no values yet.
    Capture,
}

impl Queueing {
    /// Whether every write to a storage is noticed, so that work on it can wait.
    fn trusts(self, storage: &Storage) -> bool {
        !storage.changes_unnoticed() || (self != Self::Own && !storage.is_mirrored())
    }
}

enum Action {
    Fusible(Kernel),
    Opaque(Opaque),
}

impl Action {
    /// Whether all threads must meet before it, so that no fusion is lost if a plan ends there.
    fn is_barrier(&self) -> bool {
        match self {
            Self::Fusible(kernel) => kernel.takes_sums(),
            Self::Opaque(_) => true,
        }
    }
}

/// The task that gives some storages their values.
struct Queued {
    /// Later tasks have larger numbers.
    sequence: u64,
    action: Action,
    inputs: SmallVec<[Array; 3]>,
    /// Weak, so that a result which nobody holds is never computed.
    outputs: SmallVec<[(Weak<Storage>, Spec); 1]>,
}

/// The tasks that write a storage which has no memory yet.
#[derive(Default)]
pub struct Writers {
    tasks: SmallVec<[Arc<Queued>; 1]>,
    /// Whether its value is complete. Until then the op that made it may queue more parts.
    is_sealed: bool,
    /// How many of its bytes they write.
    covered: usize,
}

thread_local! {
    static QUEUEING: Cell<Option<Queueing>> = const { Cell::new(None) };
    static LOG: RefCell<Log> = RefCell::default();
}

/// How this thread queues, if it does.
#[inline]
pub fn current() -> Option<Queueing> {
    QUEUEING.get()
}

/// Whether a new storage of this size goes without memory until that is needed.
#[inline]
pub(super) fn defers_allocation(bytes: usize, device: Device) -> bool {
    /// So many bytes are allocated at once, so that a failure is reported by the right op.
    const DOUBTFUL: u64 = 64 << 30;
    let suits = |mode| match mode {
        Queueing::Capture => device == Device::Cpu,
        _ => (bytes as u64) < DOUBTFUL,
    };
    bytes > 0 && current().is_some_and(suits)
}

/// Runs `body` in a mode, and leaves the queue as it is.
pub fn in_mode<R>(mode: Option<Queueing>, body: impl FnOnce() -> R) -> R {
    struct Outer(Option<Queueing>);
    impl Drop for Outer {
        fn drop(&mut self) {
            QUEUEING.set(self.0);
        }
    }
    let _outer = Outer(QUEUEING.replace(mode));
    body()
}

/// Makes this thread queue, or not, and returns how it did before.
pub fn switch(mode: Option<Queueing>) -> Option<Queueing> {
    QUEUEING.replace(mode)
}

/// Runs what this thread has queued.
pub fn finish() -> Result<()> {
    let flushed = || flush::run_with(Demand::Handles, updates::finish_ready);
    updates::make_room().and(flushed()).and(updates::finish())
}

/// Queues a kernel whose operands are as [`Kernel`] describes them. `false` if it must run now.
pub fn submit(kernel: Kernel, inputs: &[&Array], outputs: &[&Array]) -> Result<bool> {
    let Some(mode) = current() else { return Ok(false) };
    inputs.iter().try_for_each(|input| input.storage().finish_aliased_updates())?;
    let can_wait = |input: &&Array| {
        let storage = input.storage();
        (input.dtype == DType::F32 || (kernel.takes_sums() && std::ptr::eq(*input, inputs[0])))
            && mode.trusts(storage)
            && outputs.iter().all(|output| !Arc::ptr_eq(storage, output.storage()))
    };
    let all = || inputs.iter().chain(outputs);
    let pays = all().any(|x| x.is_queued())
        || match mode {
            // A later part may be queued, and then this one must be too.
            Queueing::Capture => outputs.iter().any(|x| x.own_bytes() < x.storage().bytes),
            _ => all().any(|x| x.layout.numel() >= SMALLEST),
        };
    let are_open = || outputs.iter().all(|output| output.takes_task());
    if !(pays && all().all(|x| x.is_plain()) && inputs.iter().all(can_wait) && are_open()) {
        return Ok(false);
    }
    push(Action::Fusible(kernel), inputs, outputs)
}

/// Whether opaque work on these arrays can wait in the queue, and would otherwise have to wait for it.
pub fn takes_opaque<'a>(
    mut inputs: impl Iterator<Item = &'a Array> + Clone,
    outputs: &[Array],
) -> bool {
    current().is_some_and(|mode| mode != Queueing::Capture)
        && inputs.clone().any(Array::is_queued)
        && inputs.all(|input| input.is_plain() && !input.storage().changes_unnoticed())
        && outputs.iter().all(|output| output.is_plain() && output.is_whole_and_unallocated())
}

/// Its outputs must be new.
pub fn submit_opaque(work: Opaque, inputs: &[&Array], outputs: &[&Array]) -> Result<()> {
    push(Action::Opaque(work), inputs, outputs).map(|is_taken| assert!(is_taken))
}

/// `false` if the queue has run the earlier parts of the output meanwhile, perhaps on another
/// thread. Several outputs must all be new.
fn push(action: Action, inputs: &[&Array], outputs: &[&Array]) -> Result<bool> {
    static TASKS: AtomicU64 = AtomicU64::new(0);
    if !is_capturing() && LOG.with_borrow(|log| log.is_due(&action)) {
        let handed_over = LOG.with_borrow(|log| log.outputs.len());
        updates::make_room()?;
        flush::run(Demand::Later)?;
        LOG.with_borrow_mut(|log| log.handed_over = handed_over);
    }
    for input in inputs {
        if input.is_queued() { input.storage().seal() } else { input.materialize()? }
    }
    let task = Arc::new(Queued {
        sequence: TASKS.fetch_add(1, Relaxed),
        action,
        inputs: inputs.iter().copied().cloned().collect(),
        outputs: outputs.iter().map(|x| (Arc::downgrade(x.storage()), x.spec().clone())).collect(),
    });
    for output in outputs {
        let mut writers = output.storage().writers();
        if writers.is_sealed {
            return Ok(false);
        }
        writers.tasks.push(task.clone());
        writers.covered += output.own_bytes();
        output.storage().version.fetch_add(1, Relaxed);
    }
    let results = || outputs.iter().map(|output| output.storage());
    if is_capturing() {
        LOG.with_borrow_mut(|log| log.held.extend(results().cloned()));
        return Ok(true);
    }
    LOG.with_borrow_mut(|log| log.add(&task.action, inputs, outputs));
    // Last, since from here on another thread's write to an input finds the outputs.
    for input in inputs {
        results().for_each(|result| input.storage().add_dependent(result));
    }
    Ok(true)
}

impl Storage {
    #[inline]
    pub(super) fn is_unallocated(&self) -> bool {
        self.memory.get().is_none()
    }

    fn writers(&self) -> parking_lot::MutexGuard<'_, Writers> {
        self.writers.lock()
    }

    fn is_queued(&self) -> bool {
        self.is_unallocated() && {
            let writers = self.writers();
            // The input of a captured plan has a value to come, and no task.
            !writers.tasks.is_empty() || (writers.is_sealed && is_capturing())
        }
    }

    /// Its tasks. Since they may now run, it takes no more.
    fn sealed_tasks(&self) -> SmallVec<[Arc<Queued>; 1]> {
        let mut writers = self.writers();
        writers.is_sealed |= !writers.tasks.is_empty();
        writers.tasks.clone()
    }

    /// Later writes to it run at once.
    pub(super) fn seal(&self) {
        if self.is_unallocated() {
            self.writers().is_sealed = true;
        }
    }

    /// Gives it memory, and its value if that is queued.
    #[cold]
    pub(super) fn materialize(self: &Arc<Self>) -> Result<()> {
        match self.is_queued() {
            true if is_capturing() => {
                Err(error!(Unsupported, "a value is read before its plan runs"))
            }
            true => flush::run(Demand::One(self)),
            false if self.is_unallocated() => {
                _ = self.memory.set(self.backend.allocate(self.bytes)?);
                Ok(())
            }
            false => Ok(()),
        }
    }

    fn meets(&self, bytes: &Range<usize>) -> bool {
        let start = self.address() as usize;
        bytes.start < start + self.bytes && start < bytes.end
    }

    /// Before a write: finishes what the pool is computing from it, so that this is not done again.
    pub(super) fn release_pool(&self) -> Result<()> {
        flush::finish_underway(|underway| underway.uses(self))
    }

    /// Before a write to another library's memory, which other storages may show too.
    #[cold]
    pub(super) fn release_borrowers(&self) -> Result<()> {
        match LOG.try_with(|log| log.borrow().borrowed.iter().any(|bytes| self.meets(bytes))) {
            Ok(true) => flush::run(Demand::Queued),
            _ => Ok(()),
        }
    }
}

impl Array {
    fn is_plain(&self) -> bool {
        self.device == Device::Cpu && !self.is_empty() && !self.storage().is_pending()
    }

    fn own_bytes(&self) -> usize {
        self.layout.numel() * self.dtype.size()
    }

    /// Whether a task may write it. A plan has no order among the writers of one storage, so an op
    /// that overwrites a part of its result must do that at once.
    fn takes_task(&self) -> bool {
        let storage = self.storage();
        storage.is_unallocated() && {
            let writers = storage.writers();
            !writers.is_sealed && writers.covered + self.own_bytes() <= storage.bytes
        }
    }

    /// Whether it is all of a storage that has neither memory nor a value to come.
    pub fn is_whole_and_unallocated(&self) -> bool {
        self.takes_task()
            && self.own_bytes() == self.storage().bytes
            && !self.storage().is_pending()
    }

    /// Whether a task is yet to give it its value.
    pub fn is_queued(&self) -> bool {
        self.storage().is_queued()
    }

    /// Makes sure that it has memory, so that kernels which write it run at once.
    pub fn materialize(&self) -> Result<()> {
        self.storage().settle(false)
    }
}
