//! Changes to existing arrays that wait for the queue, as those of running statistics and gradients do.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::{current, flush};
use crate::base::Result;
use crate::storage::{Array, Out, Recipe, Storage};

struct Update {
    target: Array,
    /// The addresses of the target's bytes.
    bytes: Range<usize>,
    sources: Vec<Array>,
}

impl Update {
    fn is_ready(&self) -> bool {
        !self.sources.iter().any(Array::is_queued)
    }
}

thread_local!(static WAITING: RefCell<Vec<Update>> = const { RefCell::new(Vec::new()) });

impl Array {
    /// Has a recipe change it in place once it is needed, or the thread stops queueing. Nobody may write
    /// to the recipe's sources.
    pub fn update_later(&self, recipe: impl Recipe) -> Result<()> {
        let storage = self.storage();
        if !current().is_some_and(|mode| mode.trusts(storage)) {
            return recipe.compute(Out(self));
        }
        // Sources that are computed take memory. The first update shows whether the pool has finished
        // a part of the queue, and the last whether all of it has run.
        if WAITING.with_borrow(|waiting| {
            [waiting.first(), waiting.last()].into_iter().flatten().any(Update::is_ready)
        }) {
            finish_ready()?;
        }
        storage.settle(true)?;
        storage.version.fetch_add(1, Relaxed);
        let sources = recipe.sources().into_iter().cloned().collect();
        self.set_recipe(recipe)?;
        let update = Update { target: self.clone(), bytes: self.allocated_range(), sources };
        WAITING.with_borrow_mut(|waiting| waiting.push(update));
        Ok(())
    }
}

impl Storage {
    /// Before a use of another library's memory, which other storages may show too.
    #[inline]
    pub(in crate::storage) fn finish_aliased_updates(&self) -> Result<()> {
        if self.is_lent() { finish_where(|update| self.meets(&update.bytes)) } else { Ok(()) }
    }
}

/// Before the queue takes more memory, frees large terms that the pool is computing.
pub fn make_room() -> Result<()> {
    const LARGE: usize = 1 << 20;
    let bytes = WAITING.try_with(|waiting| waiting.borrow().iter().map(|x| x.bytes.len()).sum());
    if bytes.unwrap_or(0) < LARGE {
        return Ok(());
    }
    flush::finish_underway(|_| true).and_then(|()| finish_ready())
}

pub fn finish_ready() -> Result<()> {
    finish_where(Update::is_ready)
}

pub fn finish() -> Result<()> {
    finish_where(|_| true)
}

fn finish_where(is_due: impl Fn(&Update) -> bool) -> Result<()> {
    let due = WAITING.try_with(|waiting| {
        waiting.borrow_mut().extract_if(.., |update| is_due(update)).collect::<Vec<_>>()
    });
    due.iter().flatten().try_for_each(|update| update.target.materialize())
}
