//! Memory that is put aside for when the system has no more.
//!
//! Tensors and scratch buffers report a failed allocation, but Rust aborts if one of an op's small
//! ones fails. So the allocator then frees the reserve, which lets the op finish, and later ops
//! raise `MemoryError` until the reserve can be had again. It is never touched, and so costs only
//! address space.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::ptr::null_mut;
use std::sync::atomic::AtomicPtr;
use std::sync::atomic::Ordering::{AcqRel, Relaxed};

use faltung::internal::release_spare_memory;
use faltung::{Error, ErrorKind};

use crate::recycling::{self, Recycler};

const RESERVE: Layout = Layout::new::<[u8; 16 << 20]>();

/// Null until the first op, and once it is spent.
static HELD: AtomicPtr<u8> = AtomicPtr::new(null_mut());

/// Makes sure that an op can start.
#[inline]
pub fn ensure() -> faltung::Result<()> {
    if HELD.load(Relaxed).is_null() { refill() } else { Ok(()) }
}

#[cold]
fn refill() -> faltung::Result<()> {
    // SAFETY: the size is not 0.
    let take = || Some(unsafe { System.alloc(RESERVE) }).filter(|fresh| !fresh.is_null());
    let fresh = take().or_else(|| {
        release_spare_memory();
        recycling::stop();
        take()
    });
    fresh.map(hold).ok_or_else(|| Error::new(ErrorKind::Memory, "the process is out of memory"))
}

/// Frees the reserve, and puts `fresh` in its place.
fn hold(fresh: *mut u8) {
    let old = HELD.swap(fresh, AcqRel);
    if !old.is_null() {
        // SAFETY: `refill` allocated it, and the swap gave it to this thread alone.
        unsafe { System.dealloc(old, RESERVE) }
    }
}

#[inline]
fn or_from_reserve(attempt: impl Fn() -> *mut u8) -> *mut u8 {
    let address = attempt();
    if !address.is_null() {
        return address;
    }
    hold(null_mut());
    attempt()
}

struct WithReserve;

#[global_allocator]
static ALLOCATOR: WithReserve = WithReserve;

// SAFETY: every call is the other allocator's, and one that failed changed nothing and may be
// made again.
unsafe impl GlobalAlloc for WithReserve {
    #[inline]
    unsafe fn alloc(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_from_reserve(|| unsafe { Recycler.alloc(layout) })
    }

    #[inline]
    unsafe fn alloc_zeroed(&self, layout: Layout) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_from_reserve(|| unsafe { Recycler.alloc_zeroed(layout) })
    }

    #[inline]
    unsafe fn realloc(&self, address: *mut u8, layout: Layout, size: usize) -> *mut u8 {
        // SAFETY: the caller's promise.
        or_from_reserve(|| unsafe { Recycler.realloc(address, layout, size) })
    }

    #[inline]
    unsafe fn dealloc(&self, address: *mut u8, layout: Layout) {
        // SAFETY: the caller's promise.
        unsafe { Recycler.dealloc(address, layout) }
    }
}
