//! Work that the pool does while its owner goes on with something else.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::pool::Pool;
use super::{IN_ERRAND, has_workers, pause};
use crate::base::{PerProcess, Result, profile};
use crate::cpu::float_mode::FloatMode;
use crate::cpu::team::Team;

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// The errands of all threads that may not be finished.
static OPEN: PerProcess<Mutex<Vec<Arc<State>>>> = PerProcess::new(Mutex::default);

struct State {
    /// Whoever takes it runs it.
    work: Mutex<Option<Work>>,
    float_mode: FloatMode,
    outcome: OnceLock<Mutex<std::thread::Result<Result<()>>>>,
}

impl State {
    fn run_unless_begun(&self) {
        // A forked child must not touch the lock, which a late worker may have held.
        let work = (!self.is_done()).then(|| self.work.lock().take());
        let Some(work) = work.flatten() else { return };
        let (_mode, outer) = (self.float_mode.enter(), IN_ERRAND.replace(true));
        _ = self.outcome.set(catch_unwind(AssertUnwindSafe(work)).into());
        IN_ERRAND.set(outer);
    }

    fn is_done(&self) -> bool {
        self.outcome.get().is_some()
    }

    fn finish(&self) {
        self.run_unless_begun();
        if let Some(pool) = (!self.is_done() && has_workers()).then(Pool::current).flatten() {
            pool.stand_in(|| self.is_done());
        }
        let mut spins = 0;
        while !self.is_done() {
            pause(&mut spins);
        }
    }
}

/// Work that has run by the time that this is dropped.
pub struct Errand(Arc<State>);

impl Errand {
    /// Without a worker to spare, the work waits for the first thread that needs it done. So it does
    /// under a profile, which sees one thread.
    pub fn start(work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        let state = Arc::new(State {
            work: Mutex::new(Some(Box::new(work))),
            float_mode: FloatMode::current(),
            outcome: OnceLock::new(),
        });
        let mut open = OPEN.get().lock();
        open.retain(|other| !other.is_done());
        open.push(state.clone());
        drop(open);
        if has_workers() && Team::lent().is_none() && !profile::is_on() {
            let state = state.clone();
            let run = Box::new(move || state.run_unless_begun());
            if let Some(pool) = Pool::current() {
                pool.post_solo(run);
            }
        }
        Self(state)
    }

    /// Helps with what is left of it, and passes on its error or panic.
    pub fn finish(&self) -> Result<()> {
        self.0.finish();
        let mut outcome = self.0.outcome.wait().lock();
        std::mem::replace(&mut *outcome, Ok(Ok(()))).unwrap_or_else(|panic| resume_unwind(panic))
    }
}

impl Drop for Errand {
    fn drop(&mut self) {
        self.0.finish();
    }
}

/// Finishes the errands that any thread has started. Their owners still get the outcomes.
pub fn finish_errands() {
    let open = OPEN.get().lock().clone();
    open.iter().for_each(|state| state.finish());
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;
    use crate::base::error;
    use crate::cpu::for_each;

    fn counting(count: &Arc<AtomicUsize>) -> Errand {
        let count = count.clone();
        Errand::start(move || {
            (0..10).for_each(|_| for_each(10, |_| _ = count.fetch_add(1, Relaxed)));
            Ok(())
        })
    }

    #[test]
    fn it_has_run_once_whoever_ends_it() {
        let owner = || {
            let count = Arc::default();
            for round in 1..200 {
                let errand = counting(&count);
                match round % 3 {
                    0 => errand.finish().unwrap(),
                    1 => finish_errands(),
                    _ => drop(errand),
                }
                assert_eq!(count.load(Relaxed), 100 * round);
            }
        };
        std::thread::scope(|scope| (0..3).for_each(|_| _ = scope.spawn(owner)));
    }

    #[test]
    fn only_the_owner_gets_an_error_or_a_panic() {
        let failing = Errand::start(|| Err(error!(Memory, "mine")));
        let panicking = Errand::start(|| panic!("mine"));
        finish_errands();
        assert_eq!(failing.finish().unwrap_err().to_string(), "mine");
        assert!(catch_unwind(AssertUnwindSafe(|| panicking.finish())).is_err());
    }
}
