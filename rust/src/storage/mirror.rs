//! Memory that is lent to other libraries, and copies that must act as shared memory.
//!
//! NumPy writes without telling. So while either of two mirrored arrays is lent, each use compares
//! both with the values that they last agreed on, and copies the one that has changed.

use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Weak};

use parking_lot::Mutex;

use super::{Array, Out, Owner, Storage};
use crate::base::{Result, Spec, ensure};

/// Two arrays of one shape and dtype, which stand for the same elements.
struct Mirror {
    sides: [(Weak<Storage>, Spec); 2],
    /// Whether this crate refuses to write one side for as long as a tensor shows the other.
    refuses_writes: bool,
    last_sync: Mutex<LastSync>,
}

/// What both sides had when they last agreed.
enum LastSync {
    /// The hash of their values, while either is lent.
    Digest(u64),
    /// Their versions, while neither is lent. A write then ends the mirror, since no tensor will
    /// use the other side again.
    Versions([u64; 2]),
}

fn versions(sides: [&Array; 2]) -> [u64; 2] {
    sides.map(|side| side.storage().version())
}

/// The mirrors that a storage is a side of.
#[derive(Default)]
pub struct Mirrors {
    /// Quicker to ask than the list.
    any: AtomicBool,
    list: Mutex<Vec<Arc<Mirror>>>,
}

impl Mirror {
    fn arrays(&self) -> Option<[Array; 2]> {
        let [a, b] = self.sides.each_ref().map(|(storage, spec)| {
            Some(Array::new(storage.upgrade()?, spec.layout.clone(), spec.dtype))
        });
        Some([a?, b?])
    }

    fn reconcile(&self) -> Result<()> {
        // Its own kernels come back here, and find the lock taken.
        let (Some(mut last_sync), Some([a, b])) = (self.last_sync.try_lock(), self.arrays()) else {
            return Ok(());
        };
        let is_lent = a.storage().is_lent() || b.storage().is_lent();
        if matches!(*last_sync, LastSync::Versions(then) if !is_lent || then != versions([&a, &b]))
        {
            return Ok(());
        }
        let digests = [a.digest()?, b.digest()?];
        let first_is_newer = !matches!(*last_sync, LastSync::Digest(then) if then == digests[0]);
        let (newer, older) = if first_is_newer { (&a, &b) } else { (&b, &a) };
        if digests[0] != digests[1] {
            older.check_distinct("a write through NumPy")?;
            Out(older).copy_from(newer)?;
        }
        *last_sync = match is_lent {
            true => LastSync::Digest(digests[usize::from(!first_is_newer)]),
            false => LastSync::Versions(versions([&a, &b])),
        };
        Ok(())
    }
}

impl Array {
    /// Ties it to a copy of itself.
    pub fn mirror(&self, copy: &Self, refuses_writes: bool) -> Result<()> {
        let arrays = [self, copy];
        let sides = arrays.map(|side| (Arc::downgrade(side.storage()), side.spec().clone()));
        let last_sync = LastSync::Versions(versions(arrays)).into();
        let mirror = Arc::new(Mirror { sides, refuses_writes, last_sync });
        for Mirrors { any, list } in arrays.map(|side| &side.storage().mirrors) {
            let mut list = list.lock();
            if list.len() == list.capacity() {
                list.retain(|old| old.sides.iter().all(|(side, _)| side.strong_count() > 0));
            }
            list.push(mirror.clone());
            any.store(true, Relaxed);
        }
        mirror.reconcile()
    }
}

impl Storage {
    /// Whether another library may read or write it at any time.
    pub fn is_lent(&self) -> bool {
        self.owner != Owner::Faltung || self.loans.load(Relaxed) > 0
    }

    /// Whether it is lent, or follows a storage that may be.
    pub(super) fn changes_unnoticed(&self) -> bool {
        self.is_lent() || self.is_mirrored()
    }

    pub(super) fn is_mirrored(&self) -> bool {
        self.mirrors.any.load(Relaxed)
    }

    /// Readies it for another library, for good.
    pub fn lend(self: &Arc<Self>) -> Result<()> {
        self.loans.fetch_add(1, Relaxed);
        self.settle(true)?;
        self.backend.submit()
    }

    fn mirrors(&self) -> Vec<Arc<Mirror>> {
        if self.mirrors.any.load(Relaxed) { self.mirrors.list.lock().clone() } else { vec![] }
    }

    /// Carries what was written to it, or to a mirror of it, over to the other.
    #[inline]
    pub(super) fn reconcile(&self) -> Result<()> {
        if self.mirrors.any.load(Relaxed) { self.reconcile_all() } else { Ok(()) }
    }

    #[cold]
    fn reconcile_all(&self) -> Result<()> {
        self.mirrors().iter().try_for_each(|mirror| mirror.reconcile())
    }

    pub(super) fn check_unmirrored(&self, op: &str) -> Result<()> {
        let mirrors = self.mirrors();
        let sides = mirrors.iter().filter(|mirror| mirror.refuses_writes).flat_map(|m| &m.sides);
        let mut others = sides.filter_map(|(side, _)| side.upgrade());
        ensure!(
            others.all(|other| std::ptr::eq(&*other, self) || other.handle_count() == 0),
            Value,
            "{op}: view() had to copy this data, and the other tensor would miss the write; call \
             contiguous() before view(), or use reshape() if a copy will do"
        );
        Ok(())
    }
}

/// An array that another library may use until this is dropped. It counts as a handle.
pub struct Loan(Array);

impl Loan {
    pub(crate) fn new(array: Array) -> Result<Self> {
        array.storage().handles.fetch_add(1, Relaxed);
        let loan = Self(array);
        loan.0.storage().lend().map(|()| loan)
    }

    /// The shape, strides, dtype and device.
    pub fn spec(&self) -> &Spec {
        &self.0
    }

    /// The address of the first element.
    pub fn address(&self) -> *mut u8 {
        self.0.address()
    }

    /// Whether the memory was itself lent read-only.
    pub fn is_read_only(&self) -> bool {
        self.0.storage().owner == Owner::Foreign { read_only: true }
    }
}

impl Drop for Loan {
    fn drop(&mut self) {
        let storage = self.0.storage();
        storage.loans.fetch_sub(1, Relaxed);
        storage.handles.fetch_sub(1, Relaxed);
        // A failure shows again when the mirror is next used.
        _ = storage.reconcile();
    }
}
