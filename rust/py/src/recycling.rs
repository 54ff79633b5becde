//! Lists of small freed allocations, from which a thread takes its next ones.
//!
//! A training step frees thousands of objects at once, and makes as many again after kernels have
//! pushed them out of the caches. The system's allocator then waits for memory several times in each
//! call. A list knows which allocation comes next, and fetches it ahead.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::cell::Cell;
use std::ptr::null_mut;

use faltung::internal::prefetch_bytes;

/// Sizes are rounded up to a multiple of this, and there is a list for each of the first so many.
const UNIT: usize = 16;
const SIZES: usize = 64;
/// The most bytes in one list.
const ROOM: usize = 256 << 10;

thread_local! {
    // They have no destructor, since registering one may call the allocator.
    static LISTS: [List; SIZES] = const { [const { List::closed() }; SIZES] };
    static OWNER: Owner = Owner::open();
}

/// Lets this thread keep what it frees. Only the first call counts.
#[inline]
pub fn start() {
    _ = OWNER.try_with(|_| ());
}

/// Frees what this thread has kept, and keeps no more. Even a few allocations can lie all over a large
/// heap, which the system then cannot use for anything else.
#[cold]
pub fn stop() {
    for layout in (1..=SIZES).map(layout_of) {
        with_list(layout, |list| {
            while let Some(address) = list.pop(layout.size()) {
                // SAFETY: the system gave it for this layout, and only the list had it.
                unsafe { System.dealloc(address, layout) };
            }
            list.room.set(0);
        });
    }
}

/// What the system is asked for in place of `layout`, if allocations of that are recycled.
#[inline]
fn rounded(layout: Layout) -> Option<Layout> {
    let is_small = layout.size() <= SIZES * UNIT && layout.align() <= UNIT;
    is_small.then(|| layout_of(layout.size().div_ceil(UNIT)))
}

#[inline]
fn layout_of(units: usize) -> Layout {
    Layout::from_size_align(units * UNIT, UNIT).expect("a small size")
}

#[inline]
fn with_list<R>(rounded: Layout, body: impl FnOnce(&List) -> R) -> R {
    LISTS.with(|lists| body(&lists[rounded.size() / UNIT - 1]))
}

/// Allocations of one size, of which each starts with the address of the next.
struct List {
    first: Cell<*mut u8>,
    /// The bytes that it may still take.
    room: Cell<usize>,
}

impl List {
    const fn closed() -> Self {
        Self { first: Cell::new(null_mut()), room: Cell::new(0) }
    }

    #[inline]
    fn pop(&self, size: usize) -> Option<*mut u8> {
        let first = Some(self.first.get()).filter(|first| !first.is_null())?;
        // SAFETY: `push` has written the address there.
        let next = unsafe { first.cast::<*mut u8>().read() };
        self.first.set(next);
        self.room.set(self.room.get() + size);
        if !next.is_null() {
            prefetch_bytes(next, size);
        }
        Some(first)
    }

    /// Returns whether it had room.
    ///
    /// # Safety
    /// The allocation must be the system's, of the list's size, and no longer in use.
    #[inline]
    unsafe fn push(&self, address: *mut u8, size: usize) -> bool {
        let Some(room) = self.room.get().checked_sub(size) else { return false };
        self.room.set(room);
        // SAFETY: a unit has the size and the alignment for an address.
        unsafe { address.cast::<*mut u8>().write(self.first.replace(address)) };
        true
    }
}

/// Opens the lists of its thread, and closes them when that ends.
struct Owner;

impl Owner {
    fn open() -> Self {
        LISTS.with(|lists| lists.iter().for_each(|list| list.room.set(ROOM)));
        Self
    }
}

impl Drop for Owner {
    fn drop(&mut self) {
        stop();
    }
}

pub struct Recycler;

// SAFETY: every allocation is the system's, for the rounded layout if there is one. A list holds only
// those that were freed, and hands each out once.
unsafe impl GlobalAlloc for Recycler {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        let small = rounded(layout);
        let recycled = small.and_then(|small| with_list(small, |list| list.pop(small.size())));
        // SAFETY: the caller's promise.
        recycled.unwrap_or_else(|| unsafe { System.alloc(small.unwrap_or(layout)) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        unsafe { System.alloc_zeroed(rounded(layout).unwrap_or(layout)) }
    }

    #[inline]
    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promises, which include that the new layout is valid.
        unsafe {
            let wanted = Layout::from_size_align_unchecked(size, layout.align());
            if rounded(layout).or(rounded(wanted)).is_none() {
                return System.realloc(address, layout, size);
            }
            let moved = self.alloc(wanted);
            if !moved.is_null() {
                moved.copy_from_nonoverlapping(address, size.min(layout.size()));
                self.dealloc(address, layout);
            }
            moved
        }
    }

    #[inline]
    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        let small = rounded(layout);
        // SAFETY: the caller's promise, and the system gave it for this same layout.
        unsafe {
            if !small.is_some_and(|small| with_list(small, |list| list.push(address, small.size())))
            {
                System.dealloc(address, small.unwrap_or(layout));
            }
        }
    }
}
