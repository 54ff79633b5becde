//! Pooled host memory.
//!
//! The system allocator unmaps large blocks, and faulting them back in can cost more than the
//! kernel that fills them. So large blocks are cut from segments that stay mapped, by best fit,
//! and merge again when freed. A segment goes back once it has long been unused, or is too small.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System, alloc, dealloc};
use std::collections::{BTreeMap, BTreeSet};
use std::hint::black_box;
use std::marker::PhantomData;
use std::ops::{Deref, DerefMut};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::exact::{Check, Exact};
use super::host::Plain;
use crate::backend::Memory;
use crate::base::{PerProcess, Result, error};

/// One cache line, and one AVX-512 vector.
pub(super) const ALIGN: usize = 64;
/// Smaller blocks come from the system allocator, which keeps them mapped.
const POOLED_FROM: usize = 16 << 10;
const SEGMENT: usize = 64 << 20;
pub(super) const HUGE_PAGE: usize = 2 << 20;
const KEEP_UNUSED: Duration = Duration::from_secs(10);

static HEAP: PerProcess<Mutex<Heap>> = PerProcess::new(Mutex::default);

/// Aligned bytes that hold anything.
pub struct Block {
    address: usize,
    len: usize,
    origin: Origin,
}

enum Origin {
    /// The start of the allocation. Aligning by hand keeps to the allocator's fast path.
    System(usize),
    Pool,
    Exact {
        _allocation: Box<Exact>,
    },
}

impl Block {
    pub fn new(bytes: usize) -> Result<Self> {
        let block = bytes.checked_next_multiple_of(ALIGN).and_then(|len| {
            if let Some(check) = Check::wanted() {
                let (address, exact) = Exact::new(check, bytes)?;
                let origin = Origin::Exact { _allocation: Box::new(exact) };
                return Some(Self { address, len, origin });
            }
            if len < POOLED_FROM {
                // SAFETY: the size is not 0.
                let start = nonzero(unsafe { alloc(small(len)) })?;
                let address = start.next_multiple_of(ALIGN);
                return Some(Self { address, len, origin: Origin::System(start) });
            }
            // An odd number of lines keeps equal tensors from starting in the same cache set.
            let len = len | ALIGN;
            Some(Self { address: HEAP.get().lock().take(len)?, len, origin: Origin::Pool })
        });
        block.ok_or_else(|| error!(Memory, "cannot allocate {bytes} bytes on the CPU"))
    }
}

impl Memory for Block {
    fn address(&self) -> *mut u8 {
        self.address as *mut u8
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        match self.origin {
            // SAFETY: `new` allocated this with the same size and alignment.
            Origin::System(start) => unsafe { dealloc(start as *mut u8, small(self.len)) },
            Origin::Pool => HEAP.get().lock().give_back(self.address, self.len),
            Origin::Exact { .. } => {}
        }
    }
}

/// A kernel's temporary array, aligned to a cache line. It starts out holding anything.
pub struct Buffer<T> {
    block: Block,
    len: usize,
    element: PhantomData<T>,
}

impl<T: Plain> Buffer<T> {
    pub fn new(len: usize) -> Result<Self> {
        let block = Block::new(len.saturating_mul(size_of::<T>()))?;
        Ok(Self { block, len, element: PhantomData })
    }

    pub fn filled(len: usize, value: T) -> Result<Self> {
        let mut buffer = Self::new(len)?;
        buffer.fill(value);
        Ok(buffer)
    }
}

impl<T: Plain> Deref for Buffer<T> {
    type Target = [T];

    fn deref(&self) -> &[T] {
        // SAFETY: the block holds `len` aligned elements. Any bits are a valid `Plain`, and the
        // compiler cannot know that they were never written (see `nonzero`).
        unsafe { std::slice::from_raw_parts(self.block.address().cast(), self.len) }
    }
}

impl<T: Plain> DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        // SAFETY: as in `deref`, and the buffer owns the block.
        unsafe { std::slice::from_raw_parts_mut(self.block.address().cast(), self.len) }
    }
}

/// Gives unused segments back to the system, for when that has run out of memory.
pub fn release_spare_memory() {
    HEAP.get().lock().starve();
}

/// How many of `count` blocks of this size the system could give now.
pub fn room_for(count: usize, bytes: usize) -> usize {
    let starts: Vec<_> = (0..count).map_while(|_| map_segment(bytes)).collect();
    // SAFETY: each was just mapped.
    starts.iter().for_each(|&start| unsafe { unmap_segment(start, bytes) });
    starts.len()
}

/// The address of a new allocation. It is hidden from the compiler, which must then take the
/// bytes as written by somebody, and not as undefined.
fn nonzero(address: *mut u8) -> Option<usize> {
    Some(black_box(address) as usize).filter(|&address| address != 0)
}

/// Room to align a block of `len < POOLED_FROM` bytes.
fn small(len: usize) -> Layout {
    Layout::array::<u8>(len + ALIGN).expect("a small size")
}

/// Straight from the system: a global allocator may go to lengths to avoid failing.
pub(super) fn map_segment(len: usize) -> Option<usize> {
    let layout = Layout::from_size_align(len.max(1), HUGE_PAGE).ok()?;
    // SAFETY: the size is not 0.
    let start = nonzero(unsafe { System.alloc(layout) })?;
    #[cfg(target_os = "linux")]
    // SAFETY: the range is ours, and the advice changes no contents.
    unsafe {
        libc::madvise(start as *mut _, len, libc::MADV_HUGEPAGE)
    };
    Some(start)
}

/// # Safety
/// `map_segment(len)` must have returned `start`, and nothing may use it any more.
pub(super) unsafe fn unmap_segment(start: usize, len: usize) {
    // SAFETY: the caller's promise; the layout was valid when it was allocated.
    unsafe {
        System.dealloc(start as *mut u8, Layout::from_size_align_unchecked(len.max(1), HUGE_PAGE));
    }
}

struct Segment {
    len: usize,
    /// Since when all of it has been free.
    unused_since: Option<Instant>,
}

#[derive(Default)]
struct Heap {
    segments: BTreeMap<usize, Segment>,
    /// The free ranges, as start to length and as `(length, start)`.
    by_start: BTreeMap<usize, usize>,
    by_len: BTreeSet<(usize, usize)>,
    /// Whether the system has refused memory since it last gave a whole segment. The rest of the
    /// process may then need what is freed, so none is kept.
    starved: bool,
}

impl Heap {
    fn take(&mut self, len: usize) -> Option<usize> {
        let fit = self.by_len.range((len, 0)..).next().copied();
        let (room, start) = fit.or_else(|| self.grow(len))?;
        self.unlist(start, room);
        if room > len {
            self.list(start + len, room - len);
        }
        if let Some(segment) = self.segments.get_mut(&start) {
            segment.unused_since = None;
        }
        Some(start)
    }

    fn give_back(&mut self, mut start: usize, mut len: usize) {
        let Some((&first, segment)) = self.segments.range(..=start).next_back() else { return };
        let end = first + segment.len;
        if start >= end {
            // The block was inherited through a fork, and belongs to the parent's heap.
            return;
        }
        if let Some(&after) = self.by_start.get(&(start + len)).filter(|_| start + len < end) {
            self.unlist(start + len, after);
            len += after;
        }
        if let Some((&before, &room)) = self.by_start.range(first..start).next_back()
            && before + room == start
        {
            self.unlist(before, room);
            (start, len) = (before, room + len);
        }
        self.list(start, len);
        let now = Instant::now();
        if len == end - first {
            self.segments.insert(first, Segment { len, unused_since: Some(now) });
        }
        let starved = self.starved;
        self.release(|since| starved || now - since > KEEP_UNUSED);
    }

    fn starve(&mut self) {
        self.starved = true;
        self.release(|_| true);
    }

    /// Adds a segment with room for `len` bytes, and returns its length and start.
    fn grow(&mut self, len: usize) -> Option<(usize, usize)> {
        self.starve();
        let least = len.checked_next_multiple_of(HUGE_PAGE)?;
        let (len, start) = [least.max(SEGMENT), least]
            .into_iter()
            .find_map(|len| Some((len, map_segment(len)?)))?;
        self.starved = len < SEGMENT;
        self.segments.insert(start, Segment { len, unused_since: None });
        self.list(start, len);
        Some((len, start))
    }

    fn release(&mut self, is_due: impl Fn(Instant) -> bool) {
        let Self { segments, by_start, by_len, .. } = self;
        segments.retain(|&start, segment| {
            let due = segment.unused_since.is_some_and(&is_due);
            if due {
                by_start.remove(&start);
                by_len.remove(&(segment.len, start));
                // SAFETY: `grow` allocated the segment, and all of it is free.
                unsafe { unmap_segment(start, segment.len) };
            }
            !due
        });
    }

    fn list(&mut self, start: usize, len: usize) {
        self.by_start.insert(start, len);
        self.by_len.insert((len, start));
    }

    fn unlist(&mut self, start: usize, len: usize) {
        self.by_start.remove(&start);
        self.by_len.remove(&(len, start));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::base::ErrorKind;

    #[test]
    fn freed_neighbours_merge_and_are_reused() {
        let (mut heap, len) = (Heap::default(), 1 << 20);
        let blocks = [(); 3].map(|()| heap.take(len).unwrap());
        for index in [0, 2, 1] {
            heap.give_back(blocks[index], len);
        }
        assert_eq!(heap.by_len.len(), 1);
        assert_eq!(heap.take(SEGMENT), Some(blocks[0]));
    }

    #[test]
    fn ever_larger_blocks_do_not_pile_up() {
        let mut heap = Heap::default();
        for len in (1..5).map(|step| SEGMENT + step * HUGE_PAGE) {
            let block = heap.take(len).unwrap();
            heap.give_back(block, len);
        }
        assert_eq!(heap.segments.len(), 1);
    }

    #[test]
    fn nothing_is_kept_once_the_system_has_refused() {
        let mut heap = Heap::default();
        let block = heap.take(1 << 20).unwrap();
        assert_eq!(heap.take(1 << 60), None);
        heap.give_back(block, 1 << 20);
        assert!(heap.segments.is_empty());
    }

    #[test]
    fn an_impossible_size_is_an_error() {
        for bytes in [1 << 60, usize::MAX] {
            assert_eq!(Block::new(bytes).err().unwrap().kind(), ErrorKind::Memory);
        }
    }
}
