//! The private thread pool.
//!
//! Waking a sleeping thread takes longer than a small kernel. So the caller works on its own job
//! and never waits for a worker to arrive, and a worker looks for the next job for a moment before
//! it lets rayon put it to sleep. Tasks go to threads in no fixed way: to get the same bits on any
//! number of threads, a kernel must cut its sums by shape alone.
#![allow(unsafe_code)]

mod board;
mod crew;
mod errand;
mod job;
mod placement;
mod pool;

use std::cell::Cell;
use std::ops::Range;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, OnceLock};

use self::crew::Crew;
pub use self::errand::{Errand, finish_errands, finish_errands_except};
use self::job::{Job, Task};
use self::pool::Pool;
use super::host::Plain;
use super::scratch::Scratch;
use super::team::Team;
use crate::base::{Result, ensure};

/// How many elements make a cheap loop worth a task of its own.
pub const GRAIN: usize = 1 << 15;
const MAX_THREADS: usize = 1024;

/// 0 until it is set or first needed.
static THREADS: AtomicUsize = AtomicUsize::new(0);

/// Who helps with the jobs of a thread.
#[derive(Clone, Copy)]
enum Place {
    /// It runs no task, and has the pool.
    Outside,
    /// It runs a task, and has nobody.
    Alone,
    /// It runs a large task, which ends before the crew does.
    Leading(*const Crew),
}

thread_local! {
    static PLACE: Cell<Place> = const { Cell::new(Place::Outside) };
    static IN_ERRAND: Cell<bool> = const { Cell::new(false) };
}

/// How many threads an op may use, its caller's included. By default that is as many CPUs as
/// the process may use.
pub fn num_threads() -> usize {
    match PLACE.get() {
        Place::Outside => {}
        Place::Alone => return 1,
        // SAFETY: see `Place`.
        Place::Leading(crew) => return unsafe { (*crew).size() },
    }
    if let Some(team) = Team::lent() {
        return team.size.clamp(1, MAX_THREADS);
    }
    if THREADS.load(Relaxed) == 0 {
        let cpus = std::thread::available_parallelism().map_or(1, usize::from);
        _ = THREADS.compare_exchange(0, cpus.min(MAX_THREADS), Relaxed, Relaxed);
    }
    THREADS.load(Relaxed)
}

/// Sets how many threads an op may use. Results do not depend on it.
pub fn set_num_threads(count: usize) -> Result<()> {
    ensure!(
        (1..=MAX_THREADS).contains(&count),
        Value,
        "set_num_threads: got {count}, but the number must be from 1 to {MAX_THREADS}"
    );
    THREADS.store(count, Relaxed);
    Ok(())
}

/// Part `index` of `0..len` cut into `parts` ranges of nearly equal length.
#[inline]
pub fn share(len: usize, index: usize, parts: usize) -> Range<usize> {
    let start = |index: usize| len / parts * index + index.min(len % parts);
    start(index)..start(index + 1)
}

/// Runs `task(0..count)`. A single task runs on the spot, as do all of a thread that has no help.
pub fn for_each(count: usize, task: impl Fn(usize) + Sync) {
    run(count, &task, false);
}

/// Runs `task(index, chunk)` on each run of `len` items.
pub fn for_each_chunk<T: Send>(items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let count = items.len().div_ceil(len);
    let chunks = Chunks::new(items, len);
    // SAFETY: each index is run once.
    for_each(count, |index| task(index, unsafe { chunks.get(index) }));
}

/// Shares out `0..count`, which stands for `work` elements, in ranges of about a `GRAIN`.
#[inline]
pub fn for_each_range(count: usize, work: usize, task: &(dyn Fn(Range<usize>) + Sync)) {
    match (work / GRAIN).min(count) {
        0 | 1 => task(0..count),
        tasks => for_each(tasks, |index| task(share(count, index, tasks))),
    }
}

/// Runs `task(start, rows)` on runs of whole rows of `len` items, about a `GRAIN` at a time.
pub fn for_each_rows<T: Send>(items: &mut [T], len: usize, task: impl Fn(usize, &mut [T]) + Sync) {
    let len = GRAIN.next_multiple_of(len);
    for_each_chunk(items, len, |index, rows| task(index * len, rows));
}

/// Runs tasks that can fail, and returns one of their errors.
pub fn try_for_each(count: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    try_run(count, task, false)
}

/// Like `try_for_each`, for tasks whose kernels can use threads themselves. They get those that
/// would idle, so `num_threads` may change while one runs.
pub fn for_each_large(count: usize, task: &(dyn Fn(usize) -> Result<()> + Sync)) -> Result<()> {
    // A helper must fetch the data from another core, which pays only if many would idle.
    try_run(count, task, leaves_threads_idle(count))
}

/// Whether so many equal tasks would leave more than a ninth of the threads' time unused.
pub fn leaves_threads_idle(count: usize) -> bool {
    8 * count.next_multiple_of(num_threads()) > 9 * count
}

/// Whether the pool's workers are this thread's to use.
fn has_workers() -> bool {
    matches!(PLACE.get(), Place::Outside) && num_threads() > 1
}

/// Like `for_each`, and lends each task `len` aligned elements that hold anything.
pub fn for_each_with_scratch<T: Plain>(
    count: usize,
    len: usize,
    task: impl Fn(usize, &mut [T]) + Sync,
) -> Result<()> {
    try_for_each(count, &|index| Scratch::new(len).map(|mut scratch| task(index, &mut scratch)))
}

/// `for_each_chunk` and `for_each_with_scratch` in one.
pub fn for_each_chunk_with_scratch<T: Send, S: Plain>(
    items: &mut [T],
    len: usize,
    scratch_len: usize,
    task: impl Fn(usize, &mut [T], &mut [S]) + Sync,
) -> Result<()> {
    let count = items.len().div_ceil(len);
    let chunks = Chunks::new(items, len);
    for_each_with_scratch(count, scratch_len, |index, scratch| {
        // SAFETY: each index is run once.
        task(index, unsafe { chunks.get(index) }, scratch);
    })
}

/// A slice that threads take disjoint chunks of.
struct Chunks<'a, T> {
    items: *mut [T],
    len: usize,
    borrow: std::marker::PhantomData<&'a mut [T]>,
}

// SAFETY: each chunk goes to one thread at a time.
unsafe impl<T: Send> Sync for Chunks<'_, T> {}

impl<'a, T> Chunks<'a, T> {
    fn new(items: &'a mut [T], len: usize) -> Self {
        Self { items, len, borrow: std::marker::PhantomData }
    }

    /// # Safety
    /// The chunk must exist, and not be in use.
    unsafe fn get(&self, index: usize) -> &'a mut [T] {
        let start = index * self.len;
        let len = self.len.min(self.items.len() - start);
        // SAFETY: the range is inside the slice, and the caller has it alone.
        unsafe { std::slice::from_raw_parts_mut(self.items.cast::<T>().add(start), len) }
    }
}

fn try_run(
    count: usize,
    task: &(dyn Fn(usize) -> Result<()> + Sync),
    has_crews: bool,
) -> Result<()> {
    let failure = OnceLock::new();
    let noting = |index| {
        if let Err(error) = task(index) {
            _ = failure.set(error);
        }
    };
    run(count, &noting, has_crews);
    failure.into_inner().map_or(Ok(()), Err)
}

fn run(count: usize, task: &Task, has_crews: bool) {
    let threads = if count < 2 { 1 } else { num_threads() };
    if threads == 1 {
        return (0..count).for_each(task);
    }
    let width = if has_crews { threads } else { count.min(threads) };
    // SAFETY: the job is finished before this returns, and nothing in between can panic.
    let job = Arc::new(unsafe { Job::new(task, count, width, has_crews) });
    if let Place::Leading(crew) = PLACE.get() {
        // SAFETY: see `Place`.
        unsafe { (*crew).board.post(&job) };
        job.work(0);
    } else if !Team::run(width, &|rank| job.work(rank)) {
        Pool::current().inspect(|pool| pool.post(&job));
        job.work(0);
    }
    job.finish();
}

/// Spins, and now and then yields in case the awaited thread needs this very CPU.
fn pause(spins: &mut u32) {
    *spins = spins.wrapping_add(1);
    if spins.is_multiple_of(256) { std::thread::yield_now() } else { std::hint::spin_loop() }
}

#[cfg(test)]
mod tests {
    use std::panic::catch_unwind;

    use super::*;

    #[test]
    fn concurrent_callers_each_get_every_task_run_once() {
        std::thread::scope(|scope| {
            for caller in 0..4 {
                scope.spawn(move || {
                    for len in 0..200 {
                        let mut counts = vec![caller; len];
                        for_each_chunk(&mut counts, 3, |_, c| c.iter_mut().for_each(|n| *n += 1));
                        assert_eq!(counts, vec![caller + 1; len]);
                    }
                });
            }
        });
    }

    #[test]
    fn a_panic_reaches_the_caller_and_spares_the_pool() {
        assert!(catch_unwind(|| for_each(64, |index| assert_ne!(index, 63))).is_err());
        let sum = AtomicUsize::new(0);
        for_each(64, |index| _ = sum.fetch_add(index, Relaxed));
        assert_eq!(sum.into_inner(), 63 * 32);
    }
}
