//! The parts of its queue that a thread has handed to the pool.

use std::cell::Cell;
use std::collections::VecDeque;

use super::execution::{Execution, Planned};
use super::log::{Amount, FULL};
use crate::base::Result;
use crate::cpu::finish_errands_except;
use crate::storage::Storage;

thread_local!(static UNDERWAY: Cell<Underway> = const { Cell::new(Underway(VecDeque::new())) });

/// They run in this order. Only the holder of the lock on all queues may start or finish one.
#[derive(Default)]
pub struct Underway(VecDeque<(Execution, Amount)>);

impl Underway {
    /// Those of this thread. Unless it gets them back, their storages stay queued.
    pub fn take() -> Self {
        UNDERWAY.try_with(Cell::take).unwrap_or_default()
    }

    pub fn give_back(self) {
        if !self.is_empty() {
            UNDERWAY.set(self);
        }
    }

    pub fn is_empty(&self) -> bool {
        self.0.is_empty()
    }

    fn latest_first(&self) -> impl Iterator<Item = &Execution> + Clone {
        self.0.iter().rev().map(|(run, _)| run)
    }

    pub fn uses(&self, storage: &Storage) -> bool {
        self.latest_first().any(|run| run.uses(storage))
    }

    /// Whether the storage has its value once all are finished.
    pub fn computes(&self, storage: &Storage) -> bool {
        self.latest_first().any(|run| run.result(storage).is_some())
    }

    /// Tasks keep their inputs alive, so this first finishes parts until all together are no more than
    /// a full queue. The pool gets the new one if the thread `goes_on`, or has others to finish.
    pub fn start(&mut self, part: Planned, amount: Amount, goes_on: bool) -> Result<()> {
        while !self.is_empty() && self.0.iter().fold(amount, |all, x| all + x.1).reaches(FULL) {
            self.finish_oldest()?;
        }
        let run = Execution::new(part, self.latest_first())?;
        if goes_on || !self.is_empty() {
            run.errand.offer();
        }
        self.0.push_back((run, amount));
        Ok(())
    }

    /// Once a result has its value, what it came from may be written. So no storage gets one while
    /// another thread's execution could still be computing it too. The later parts of this thread only
    /// read it. An error ends them all.
    pub fn finish_oldest(&mut self) -> Result<()> {
        finish_errands_except(self.0.iter().skip(1).map(|(run, _)| &run.errand));
        let published = self.0.front_mut().map_or(Ok(()), |(run, _)| run.publish());
        published.inspect_err(|_| drop(std::mem::take(self)))?;
        self.0.pop_front();
        Ok(())
    }
}

impl Drop for Underway {
    /// The latest first, since it may still read the results of the others.
    fn drop(&mut self) {
        while self.0.pop_back().is_some() {}
    }
}
