//! Memory that a thread will need next, which its kernels fetch little by little while they compute.
//!
//! A kernel that only moves data waits for memory, and one that computes leaves memory idle. Whoever
//! runs both kinds in turn names the data of the next turn here, so that the two overlap.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::LazyLock;

use smallvec::SmallVec;

use crate::base::{LINE, prefetch, prefetch_far};

/// Addresses, which need not exist. The last run is fetched first.
pub type Runs = SmallVec<[Range<usize>; 8]>;

thread_local!(static WANTED: RefCell<Runs> = const { RefCell::new(Runs::new_const()) });

/// Whether a core can wait for a hundred lines at once, as AMD's can from Zen 5 on. Others stall at
/// 10 to 24, unless the lines go only to the second-level cache. Zen 5 drops many prefetches
/// into that cache.
pub static TAKES_MANY_MISSES: LazyLock<bool> = LazyLock::new(is_zen_5_or_later);

#[cfg(target_arch = "x86_64")]
#[allow(unsafe_code, unused_unsafe, reason = "`__cpuid` is safe only in newer versions of Rust")]
fn is_zen_5_or_later() -> bool {
    use std::arch::x86_64::__cpuid;
    // SAFETY: every x86-64 processor has both leaves.
    let (vendor, signature) = unsafe { (__cpuid(0).ebx.to_le_bytes(), __cpuid(1).eax) };
    let family = ((signature >> 8) & 0xf) + ((signature >> 20) & 0xff);
    &vendor == b"Auth" && family >= 0x1a
}

#[cfg(not(target_arch = "x86_64"))]
fn is_zen_5_or_later() -> bool {
    false
}

/// Runs `body` while this thread looks ahead to these runs, the first one first. With none it
/// goes on as it did.
pub fn during<R>(mut runs: Runs, body: impl FnOnce() -> R) -> R {
    if runs.is_empty() {
        return body();
    }
    runs.reverse();
    let outer = WANTED.replace(runs);
    let result = body();
    WANTED.set(outer);
    result
}

/// A kernel's hold on the run that is being fetched. What it leaves goes back.
pub struct Lookahead {
    /// It ends at 0 once there are no more runs.
    run: Range<usize>,
}

/// Its result fits two registers. Fetching one from memory would wait for the last kernel's stores.
#[inline(never)]
fn next_run() -> Range<usize> {
    WANTED.try_with(|runs| runs.borrow_mut().pop()).ok().flatten().unwrap_or(0..0)
}

impl Lookahead {
    #[inline]
    pub fn new() -> Self {
        Self { run: next_run() }
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.run.end != 0
    }

    /// The start and the number of up to so many bytes for the caller to fetch, if any are left.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Option<(usize, usize)> {
        if self.is_open() && self.run.is_empty() {
            self.run = next_run();
        }
        let (start, bytes) = (self.run.start, bytes.min(self.run.len()));
        self.run.start += bytes;
        self.is_open().then_some((start, bytes))
    }

    /// Fetches as much as memory delivers in so many cycles.
    #[inline(always)]
    pub fn fetch(&mut self, cycles: usize) {
        if !self.is_open() {
            return;
        }
        let is_near = *TAKES_MANY_MISSES;
        // More than `most` at once would fill the queue of misses, and stall.
        let paced =
            |cycles_per_line: usize, most: usize| cycles.div_ceil(cycles_per_line).min(most);
        let lines = if is_near { paced(8, 32) } else { paced(24, 16) };
        let Some((start, bytes)) = self.take(lines * LINE) else { return };
        for line in (start..start + bytes).step_by(LINE) {
            if is_near { prefetch(line as *const u8) } else { prefetch_far(line) }
        }
    }
}

impl Drop for Lookahead {
    #[inline]
    fn drop(&mut self) {
        if !self.run.is_empty() {
            _ = WANTED.try_with(|runs| runs.borrow_mut().push(self.run.clone()));
        }
    }
}
