//! Values that a gradient rule reads later, and that must not have changed by then.

use std::sync::{Arc, Weak};

use parking_lot::Mutex;
use smallvec::SmallVec;

use super::{Array, Storage};
use crate::base::Result;

/// An array, with the version that its storage must still have.
type Slot = Mutex<(Array, u64)>;

/// The saved arrays that lie in one storage.
pub type SavedSlots = Mutex<SmallVec<[Weak<Slot>; 2]>>;

/// An array that autograd has saved, with a check that nothing has written to it since.
pub struct SavedArray(Arc<Slot>);

impl SavedArray {
    pub fn new(array: Array) -> Self {
        let storage = array.storage().clone();
        let slot = Arc::new(Mutex::new((array, storage.version())));
        let mut saved_slots = storage.saved_slots.lock();
        if saved_slots.len() == saved_slots.capacity() {
            saved_slots.retain(|slot| slot.strong_count() > 0);
        }
        saved_slots.push(Arc::downgrade(&slot));
        Self(slot)
    }

    /// `None` if its storage has been written since.
    pub fn get(&self) -> Option<Array> {
        let (array, version) = &*self.0.lock();
        (array.storage().version() == *version).then(|| array.clone())
    }

    /// The storage that it lies in now, and that storage's version.
    pub fn stamp(&self) -> (Arc<Storage>, u64) {
        let storage = self.0.lock().0.storage().clone();
        (storage.clone(), storage.version())
    }
}

impl Storage {
    /// Copies the saved arrays in it to memory of their own, so that a write leaves them alone.
    pub fn unshare_saved(&self) -> Result<()> {
        let slots = std::mem::take(&mut *self.saved_slots.lock());
        for saved in slots.iter().filter_map(Weak::upgrade).map(SavedArray) {
            let Some(array) = saved.get() else { continue };
            let copy = array.copied(&array.layout.order())?;
            let version = copy.storage().version();
            if saved.get().is_some() {
                // `array` outlives the lock, so nothing is freed under it.
                *saved.0.lock() = (copy, version);
            }
        }
        Ok(())
    }
}
