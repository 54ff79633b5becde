//! Values that are computed when they are first needed.
//!
//! An op that is usually followed by another can leave a recipe in its output. If the follower
//! knows the recipe, one kernel does the work of both and the value in between never reaches
//! memory. Anything else that touches the value computes it first, and so does any write to what
//! the recipe reads, so no program can tell the difference.

use std::any::Any;
use std::cell::Cell;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::{Acquire, Release};
use std::sync::{Arc, Weak};

use parking_lot::{Mutex, ReentrantMutex};
use smallvec::SmallVec;

use super::{Array, Out, Storage};
use crate::base::{CollectFew, DType, Device, Layout, Result};

/// How to compute a value.
pub trait Recipe: Any + Send + Sync {
    /// The arrays that it reads and that somebody else could write.
    fn sources(&self) -> Vec<&Array>;

    fn compute(&self, output: Out) -> Result<()>;
}

struct Pending {
    recipe: Arc<dyn Recipe>,
    layout: Layout,
    dtype: DType,
}

/// A storage's own pending recipe, and the storages whose recipes read it.
#[derive(Default)]
pub struct Deferral {
    is_pending: AtomicBool,
    /// Other threads wait here while one computes, and its own launch finds nothing left to do.
    pending: ReentrantMutex<Cell<Option<Box<Pending>>>>,
    /// The storages whose recipes or tasks read this one.
    dependents: Mutex<SmallVec<[Weak<Storage>; 2]>>,
    /// Whether an op has been given this storage in place of a lazy copy.
    backs_lazy_copy: AtomicBool,
}

impl Storage {
    pub(super) fn is_pending(&self) -> bool {
        self.deferral.is_pending.load(Acquire)
    }

    /// Computes what must be computed before it is read, or also written.
    #[inline]
    pub(super) fn settle(self: &Arc<Self>, for_writing: bool) -> Result<()> {
        if self.is_unallocated() {
            self.materialize()?;
        }
        if self.is_pending() {
            self.compute()?;
        }
        self.finish_aliased_updates()?;
        self.reconcile()?;
        // Computing a deferred value changes nothing that anybody has seen.
        if for_writing && !self.is_pending() { self.release_readers() } else { Ok(()) }
    }

    fn compute(self: &Arc<Self>) -> Result<()> {
        let slot = self.deferral.pending.lock();
        let Some(pending) = slot.take() else { return Ok(()) };
        let output = Array::new(self.clone(), pending.layout.clone(), pending.dtype);
        if let Err(error) = pending.recipe.compute(Out(&output)) {
            slot.set(Some(pending));
            return Err(error);
        }
        self.deferral.is_pending.store(false, Release);
        Ok(())
    }

    /// Before a write: copies or computes every value that still depends on the old contents.
    fn release_readers(&self) -> Result<()> {
        // The program may have kept a copy, or the memory from before a rearrangement.
        if self.deferral.backs_lazy_copy.load(Acquire) || self.predecessor.get().is_some() {
            self.unshare_saved()?;
        }
        if self.is_lent() {
            self.release_borrowers()?;
        }
        let listed = self.deferral.dependents.lock();
        // A parameter lists the many results of earlier steps, and copying each would wait for memory.
        let alive: SmallVec<[_; 2]> =
            listed.iter().filter(|x| x.strong_count() > 0).cloned().collect_few();
        let has_had_readers = !listed.is_empty();
        drop(listed);
        if has_had_readers {
            self.release_pool()?;
        }
        alive.iter().filter_map(Weak::upgrade).try_for_each(|other| other.settle(false))
    }

    /// Notes that another storage's value is still to be computed from this one.
    pub(super) fn add_dependent(&self, other: &Arc<Self>) {
        let waits = |other: Arc<Self>| other.is_pending() || other.is_unallocated();
        let mut dependents = self.deferral.dependents.lock();
        if dependents.len() == dependents.capacity() {
            dependents.retain(|other| other.upgrade().is_some_and(waits));
        }
        dependents.push(Arc::downgrade(other));
    }
}

impl Array {
    /// Makes this new array the value of a recipe.
    pub fn defer(&self, recipe: impl Recipe) -> Result<()> {
        let sources: Vec<_> = recipe.sources().into_iter().map(Array::storage).collect();
        // One kernel on widened copies would skip the rounding of the value in between.
        let is_widened = self.storage().backend.widens(self.dtype);
        if is_widened || sources.iter().any(|source| source.changes_unnoticed()) {
            return recipe.compute(Out(self));
        }
        for source in sources {
            // Recipes never wait on each other, or computing one could recurse without limit.
            source.settle(false)?;
            source.add_dependent(self.storage());
        }
        // On the CPU, a task could claim a storage that has no memory.
        if self.device == Device::Cpu {
            self.materialize()?;
        }
        self.set_recipe(recipe)
    }

    pub(super) fn set_recipe(&self, recipe: impl Recipe) -> Result<()> {
        let (layout, dtype, deferral) = (self.layout.clone(), self.dtype, &self.storage().deferral);
        let slot = deferral.pending.lock();
        // Another thread may just have left an update here.
        self.storage().compute()?;
        slot.set(Some(Box::new(Pending { recipe: Arc::new(recipe), layout, dtype })));
        deferral.is_pending.store(true, Release);
        Ok(())
    }

    /// Whether it has not been computed yet.
    pub fn is_deferred(&self) -> bool {
        self.storage().is_pending() || self.is_queued()
    }

    /// Its recipe, if it has not been computed yet and is of this kind.
    pub fn recipe<R: Recipe>(&self) -> Option<Arc<R>> {
        self.pending(|layout| *layout == self.layout)
    }

    fn pending<R: Recipe>(&self, fits: impl FnOnce(&Layout) -> bool) -> Option<Arc<R>> {
        if !self.storage().is_pending() {
            return None;
        }
        let slot = self.storage().deferral.pending.lock();
        let pending = slot.take()?;
        let recipe = fits(&pending.layout).then(|| pending.recipe.clone());
        slot.set(Some(pending));
        (recipe? as Arc<dyn Any + Send + Sync>).downcast().ok()
    }

    /// If it is part of a [`LazyCopy`], the same elements of what that copies.
    pub fn original(&self) -> Option<Self> {
        let LazyCopy(original) = &*self.pending(|_| true)?;
        original.storage().deferral.backs_lazy_copy.store(true, Release);
        let offset = original.layout.offset + self.layout.offset;
        Some(original.with_layout(Layout { offset, ..self.layout.clone() }))
    }
}

/// A copy of a dense array in the same layout. Ops read the original until either is written.
pub struct LazyCopy(pub Array);

impl Recipe for LazyCopy {
    fn sources(&self) -> Vec<&Array> {
        vec![&self.0]
    }

    fn compute(&self, output: Out) -> Result<()> {
        output.copy_from(&self.0)
    }
}
