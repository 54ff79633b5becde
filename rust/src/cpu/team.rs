//! Running kernels on another library's OpenMP threads.
//!
//! Those threads spin for a long time after each job of their own. Ours would have to fight them
//! for the cores, so it is better to give them the work.
#![allow(unsafe_code)]

use std::cell::Cell;
use std::ffi::{c_uint, c_void};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

/// `GOMP_parallel`, which the runtimes of GCC, LLVM and Intel all have. It takes a function, its
/// argument, a number of threads and flags.
pub type Parallel = unsafe extern "C" fn(extern "C" fn(*mut c_void), *mut c_void, c_uint, c_uint);

/// The threads that one caller's ops use.
#[derive(Clone, Copy)]
pub struct Team {
    /// How many, the caller included.
    pub size: usize,
    /// Without it, they come from the crate's own pool.
    pub parallel: Option<Parallel>,
}

thread_local!(static LENT: Cell<Option<Team>> = const { Cell::new(None) });

impl Team {
    /// Gives this thread's ops a team, or takes it away.
    ///
    /// # Safety
    /// `parallel` must do what `GOMP_parallel` does.
    pub unsafe fn lend(team: Option<Self>) {
        LENT.set(team);
    }

    pub(super) fn lent() -> Option<Self> {
        LENT.get()
    }

    /// Calls `work` with the rank 0, and with higher ones below `ranks` as threads arrive. It must
    /// not panic. `false` if this thread has no OpenMP team.
    pub(super) fn run(ranks: usize, work: &(dyn Fn(usize) + Sync)) -> bool {
        extern "C" fn call(member: *mut c_void) {
            // SAFETY: it is the pointer that `run` passed, which waits for every member.
            unsafe { (*member.cast::<&(dyn Fn() + Sync)>())() }
        }

        let Some(Self { size, parallel: Some(parallel) }) = LENT.get() else { return false };
        let (caller, arrived) = (LENT.with(|own| own.as_ptr().addr()), AtomicUsize::new(1));
        let mut member: &(dyn Fn() + Sync) = &|| {
            // The caller keeps the first rank, whose share of the data is in its cache.
            let is_caller = LENT.with(|own| own.as_ptr().addr()) == caller;
            let rank = if is_caller { 0 } else { arrived.fetch_add(1, Relaxed) };
            if rank < ranks {
                work(rank);
            }
        };
        // SAFETY: the promise of `lend`. A smaller team would make GCC's runtime end threads.
        unsafe { parallel(call, (&raw mut member).cast(), size as c_uint, 0) };
        true
    }
}

#[cfg(test)]
pub(super) mod tests {
    use super::*;
    use crate::cpu::threads;

    thread_local!(static CALLS: Cell<usize> = const { Cell::new(0) });

    unsafe extern "C" fn parallel(
        function: extern "C" fn(*mut c_void),
        argument: *mut c_void,
        threads: c_uint,
        _: c_uint,
    ) {
        CALLS.set(CALLS.get() + 1);
        let address = argument.expose_provenance();
        std::thread::scope(|scope| {
            for _ in 1..threads {
                scope.spawn(move || function(std::ptr::with_exposed_provenance_mut(address)));
            }
            function(argument);
        });
    }

    /// Lends this thread so many threads, whatever other tests do with the pool.
    pub fn with_team<R>(size: usize, body: impl FnOnce() -> R) -> R {
        // SAFETY: the function above keeps the contract.
        unsafe { Team::lend(Some(Team { size, parallel: Some(parallel) })) };
        let result = body();
        LENT.set(None);
        result
    }

    #[test]
    fn a_lent_team_runs_every_task_once() {
        with_team(5, || {
            for len in [2, 3, 100] {
                let mut counts = vec![0; len];
                threads::for_each_chunk(&mut counts, 1, |_, count| count[0] += 1);
                assert_eq!(counts, vec![1; len]);
            }
            assert_eq!((threads::num_threads(), CALLS.get()), (5, 3));
        });
    }
}
