//! Fetches what is needed next, little by little, while a product keeps the processor busy.

use crate::cpu::lookahead::Lookahead;
use crate::cpu::simd::{Float, Ptr};

/// A run of memory to fetch. It need not exist.
#[derive(Clone, Copy)]
pub struct PrefetchRun<T> {
    pub from: Ptr<T>,
    pub len: usize,
}

/// A walk through some runs, and then through what the thread looks ahead to.
pub struct Prefetcher<'a, T> {
    runs: &'a [PrefetchRun<T>],
    current: PrefetchRun<T>,
    /// Elements for each turn of the kernel's inner loop.
    pace: usize,
    later: Lookahead,
}

impl<'a, T: Float> Prefetcher<'a, T> {
    /// For so many tiles of `turns` each. `idle` is any address that is cached already.
    #[inline]
    pub fn new(runs: &'a [PrefetchRun<T>], tiles: usize, turns: usize, idle: Ptr<T>) -> Self {
        let len: usize = runs.iter().map(|run| run.len).sum();
        // A run starts with a new tile, so each may leave one partly unused.
        let turns = (tiles + 1).saturating_sub(runs.len()).max(1) * turns.max(1);
        let later = Lookahead::new();
        let pace = if later.is_open() { usize::MAX } else { len.div_ceil(turns) };
        Self { runs, current: PrefetchRun { from: idle, len: 0 }, pace, later }
    }

    /// Where the next tile starts, and its elements for each turn, which are at most `most`.
    #[inline(always)]
    pub fn next_tile(&mut self, turns: usize, most: usize) -> (Ptr<T>, usize) {
        let pace = self.pace.min(most);
        if self.current.len == 0 {
            let Some(&run) = self.runs.split_off_first() else {
                let later = self.later.take(pace * turns * size_of::<T>());
                let Some((start, bytes)) = later else { return (self.current.from, 0) };
                return (Ptr::NULL.elsewhere(start), bytes / size_of::<T>() / turns.max(1));
            };
            self.current = run;
        }
        let PrefetchRun { from, len } = self.current;
        let taken = len.min(pace * turns);
        self.current = PrefetchRun { from: from + taken, len: len - taken };
        (from, pace)
    }
}
