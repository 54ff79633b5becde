//! Work that the pool does while its owner goes on with something else.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::{Arc, OnceLock};

use parking_lot::Mutex;

use super::pool::Pool;
use super::{IN_ERRAND, has_workers, pause};
use crate::base::{PerProcess, Result, ensure, profile};
use crate::cpu::float_mode::FloatMode;
use crate::cpu::team::Team;

type Work = Box<dyn FnOnce() -> Result<()> + Send>;

/// The errands of all threads that may not be finished.
static OPEN: PerProcess<Mutex<Vec<Arc<State>>>> = PerProcess::new(Mutex::default);

struct State {
    /// Whoever takes it runs it.
    work: Mutex<Option<Work>>,
    float_mode: FloatMode,
    outcome: OnceLock<Outcome>,
}

struct Outcome {
    is_success: bool,
    /// Its owner takes it.
    result: Mutex<std::thread::Result<Result<()>>>,
}

impl State {
    fn run_unless_begun(&self) {
        // A forked child must not touch the lock, which a late worker may have held.
        let work = (!self.is_done()).then(|| self.work.lock().take());
        let Some(work) = work.flatten() else { return };
        let (_mode, outer) = (self.float_mode.enter(), IN_ERRAND.replace(true));
        let result = catch_unwind(AssertUnwindSafe(work));
        let is_success = matches!(result, Ok(Ok(())));
        _ = self.outcome.set(Outcome { is_success, result: result.into() });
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
    /// The first thread that needs the work done runs it, once what it comes `after` has succeeded.
    pub fn new(after: Option<&Self>, work: impl FnOnce() -> Result<()> + Send + 'static) -> Self {
        let earlier = after.map(|errand| errand.0.clone());
        let work = move || {
            if let Some(earlier) = earlier {
                earlier.finish();
                ensure!(earlier.outcome.wait().is_success, Value, "an earlier kernel has failed");
            }
            work()
        };
        let state = Arc::new(State {
            work: Mutex::new(Some(Box::new(work))),
            float_mode: FloatMode::current(),
            outcome: OnceLock::new(),
        });
        let mut open = OPEN.get().lock();
        open.retain(|other| !other.is_done());
        open.push(state.clone());
        Self(state)
    }

    /// Lets a worker begin it, if there is one to spare. There is none under a profile, which sees
    /// one thread.
    pub fn offer(&self) {
        let is_shared = has_workers() && Team::lent().is_none() && !profile::is_on();
        if let Some(pool) = is_shared.then(Pool::current).flatten() {
            let state = self.0.clone();
            pool.post_solo(Box::new(move || state.run_unless_begun()));
        }
    }

    /// Helps with what is left of it, and passes on its error or panic.
    pub fn finish(&self) -> Result<()> {
        self.0.finish();
        let mut outcome = self.0.outcome.wait().result.lock();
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
    finish_errands_except(std::iter::empty());
}

pub fn finish_errands_except<'a>(spared: impl Iterator<Item = &'a Errand> + Clone) {
    let mut open = OPEN.get().lock().clone();
    open.retain(|state| !spared.clone().any(|errand| Arc::ptr_eq(state, &errand.0)));
    open.iter().for_each(|state| state.finish());
}

#[cfg(test)]
mod tests {
    use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};

    use super::*;
    use crate::base::error;
    use crate::cpu::for_each;

    fn offered(
        after: Option<&Errand>,
        work: impl FnOnce() -> Result<()> + Send + 'static,
    ) -> Errand {
        let errand = Errand::new(after, work);
        errand.offer();
        errand
    }

    fn counting(count: &Arc<AtomicUsize>) -> Errand {
        let count = count.clone();
        offered(None, move || {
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
    fn each_runs_after_the_one_before() {
        for _ in 0..50 {
            let (turn, mut errands) = (Arc::new(AtomicUsize::new(0)), vec![]);
            for index in 0..20 {
                let turn = turn.clone();
                errands.push(offered(errands.last(), move || {
                    for_each(10, |_| assert_eq!(turn.load(Relaxed), index));
                    turn.store(index + 1, Relaxed);
                    Ok(())
                }));
            }
            errands.iter().for_each(|errand| errand.finish().unwrap());
            assert_eq!(turn.load(Relaxed), 20);
        }
    }

    #[test]
    fn none_runs_after_a_failure() {
        let failing = offered(None, || Err(error!(Memory, "mine")));
        failing.finish().unwrap_err();
        let later = offered(Some(&failing), || panic!("it has run"));
        later.finish().unwrap_err();
    }

    #[test]
    fn only_the_owner_gets_an_error_or_a_panic() {
        let failing = offered(None, || Err(error!(Memory, "mine")));
        let panicking = offered(None, || panic!("mine"));
        finish_errands();
        assert_eq!(failing.finish().unwrap_err().to_string(), "mine");
        assert!(catch_unwind(AssertUnwindSafe(|| panicking.finish())).is_err());
    }
}
