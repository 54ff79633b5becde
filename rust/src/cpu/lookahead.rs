//! Memory that a thread will need next, which its kernels fetch little by little while they compute.
//!
//! A kernel that only moves data waits for memory, and one that computes leaves memory idle. Whoever
//! runs both kinds in turn names the data of the next turn here, so that the two overlap.

use std::cell::RefCell;
use std::ops::Range;

use smallvec::SmallVec;

use super::simd::prefetch_far;

pub const LINE: usize = 64;

/// Addresses, which need not exist. The last run is fetched first.
pub type Runs = SmallVec<[Range<usize>; 8]>;

thread_local!(static WANTED: RefCell<Runs> = const { RefCell::new(Runs::new_const()) });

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
    run: Range<usize>,
    /// Whether there may be more runs.
    is_open: bool,
}

impl Lookahead {
    pub const NONE: Self = Self { run: 0..0, is_open: false };

    #[inline]
    pub fn new() -> Self {
        let mut ahead = Self::NONE;
        ahead.advance();
        ahead
    }

    #[inline(never)]
    fn advance(&mut self) {
        let next = WANTED.try_with(|runs| runs.borrow_mut().pop()).ok().flatten();
        (self.is_open, self.run) = (next.is_some(), next.unwrap_or(0..0));
    }

    #[inline(always)]
    pub fn is_open(&self) -> bool {
        self.is_open
    }

    /// The start and the number of up to so many bytes for the caller to fetch, if any are left.
    #[inline(always)]
    pub fn take(&mut self, bytes: usize) -> Option<(usize, usize)> {
        if self.is_open && self.run.is_empty() {
            self.advance();
        }
        let (start, bytes) = (self.run.start, bytes.min(self.run.len()));
        self.run.start += bytes;
        self.is_open.then_some((start, bytes))
    }

    /// Fetches as much as memory delivers in so many cycles.
    #[inline(always)]
    pub fn fetch(&mut self, cycles: usize) {
        const CYCLES_PER_LINE: usize = 24;
        /// More at once would fill the queue of misses, and stall.
        const MOST: usize = 16;
        let lines = cycles.div_ceil(CYCLES_PER_LINE).min(MOST);
        if let Some((start, bytes)) = self.take(lines * LINE) {
            (0..bytes.div_ceil(LINE)).for_each(|line| prefetch_far(start + line * LINE));
        }
    }
}

impl Drop for Lookahead {
    #[inline]
    fn drop(&mut self) {
        if self.is_open && !self.run.is_empty() {
            _ = WANTED.try_with(|runs| runs.borrow_mut().push(self.run.clone()));
        }
    }
}
