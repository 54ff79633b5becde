//! Blocks with no spare bytes, for finding a kernel's overruns, which a pool would hide.
//!
//! `FALTUNG_CHECK_MEMORY` switches them on for a process. They are slow, and for tests only.
#![allow(unsafe_code)]

use std::alloc::{GlobalAlloc, Layout, System};
use std::sync::LazyLock;

/// How an access outside a block is noticed.
#[derive(Clone, Copy)]
pub enum Check {
    /// By valgrind or a sanitiser, to which each block is one allocation.
    Tool,
    /// By a fault: the block ends, or starts, at a page that cannot be touched.
    #[cfg(unix)]
    Fence { in_front: bool },
}

impl Check {
    #[inline]
    pub fn wanted() -> Option<Self> {
        static WANTED: LazyLock<Option<Check>> =
            LazyLock::new(|| match std::env::var("FALTUNG_CHECK_MEMORY").ok()?.as_str() {
                #[cfg(unix)]
                side @ ("start" | "end") => Some(Check::Fence { in_front: side == "start" }),
                "tool" => Some(Check::Tool),
                _ => None,
            });
        *WANTED
    }
}

/// The allocation behind a block.
pub struct Exact {
    start: usize,
    len: usize,
    check: Check,
}

impl Exact {
    /// The largest alignment that an element needs.
    const ALIGN: usize = 8;
    /// A whole number of pages on any system.
    #[cfg(unix)]
    const FENCE: usize = 64 << 10;

    /// Also gives the block's address, which is aligned for any element whose size divides `bytes`.
    #[cold]
    pub fn new(check: Check, bytes: usize) -> Option<(usize, Self)> {
        match check {
            Check::Tool => {
                let layout = Layout::from_size_align(bytes.max(1), Self::ALIGN).ok()?;
                // SAFETY: the size is not 0. A global allocator might round it up, or recycle the block.
                let start = unsafe { System.alloc(layout) } as usize;
                (start != 0).then(|| (start, Self { start, len: layout.size(), check }))
            }
            #[cfg(unix)]
            Check::Fence { in_front } => {
                let open = bytes.max(1).checked_next_multiple_of(Self::FENCE)?;
                let len = open.checked_add(2 * Self::FENCE)?;
                let flags = libc::MAP_PRIVATE | libc::MAP_ANON;
                // SAFETY: a new mapping, of which only the part between the fences is written.
                unsafe {
                    let start =
                        libc::mmap(std::ptr::null_mut(), len, libc::PROT_NONE, flags, -1, 0);
                    if start == libc::MAP_FAILED {
                        return None;
                    }
                    let mapping = Self { start: start as usize, len, check };
                    let first = start.byte_add(Self::FENCE);
                    if libc::mprotect(first, open, libc::PROT_READ | libc::PROT_WRITE) != 0 {
                        return None;
                    }
                    let block = first.cast::<u8>().add(if in_front { 0 } else { open - bytes });
                    // NaN, so that a value that nobody wrote shows in a result.
                    block.write_bytes(0xff, bytes);
                    Some((block as usize, mapping))
                }
            }
        }
    }
}

impl Drop for Exact {
    fn drop(&mut self) {
        let Self { start, len, check } = *self;
        // SAFETY: `new` made this allocation in the same way, and its block is gone.
        unsafe {
            match check {
                Check::Tool => {
                    System.dealloc(
                        start as *mut u8,
                        Layout::from_size_align_unchecked(len, Self::ALIGN),
                    );
                }
                #[cfg(unix)]
                Check::Fence { .. } => _ = libc::munmap(start as *mut _, len),
            }
        }
    }
}
