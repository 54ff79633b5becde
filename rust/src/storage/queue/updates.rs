//! Changes to existing arrays that wait for the queue, as those of running statistics do.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::Ordering::Relaxed;

use super::current;
use crate::base::Result;
use crate::storage::{Array, Out, Recipe, Storage};

thread_local! {
    /// Each with the addresses of its bytes.
    static WAITING: RefCell<Vec<(Range<usize>, Array)>> = const { RefCell::new(Vec::new()) };
}

impl Array {
    /// Has a recipe change it in place once it is needed, or the thread stops queueing. Nobody may write
    /// to the recipe's sources.
    pub fn update_later(&self, recipe: impl Recipe) -> Result<()> {
        let storage = self.storage();
        if !current().is_some_and(|mode| mode.trusts(storage)) {
            return recipe.compute(Out(self));
        }
        storage.settle(true)?;
        storage.version.fetch_add(1, Relaxed);
        self.set_recipe(recipe)?;
        WAITING.with_borrow_mut(|waiting| waiting.push((self.allocated_range(), self.clone())));
        Ok(())
    }
}

impl Storage {
    /// Before a use of another library's memory, which other storages may show too.
    #[inline]
    pub(in crate::storage) fn finish_aliased_updates(&self) -> Result<()> {
        if self.is_lent() { finish_where(|bytes| self.meets(bytes)) } else { Ok(()) }
    }
}

pub fn finish() -> Result<()> {
    finish_where(|_| true)
}

fn finish_where(is_due: impl Fn(&Range<usize>) -> bool) -> Result<()> {
    let due = WAITING.try_with(|waiting| {
        waiting.borrow_mut().extract_if(.., |(bytes, _)| is_due(bytes)).collect::<Vec<_>>()
    });
    due.iter().flatten().try_for_each(|(_, array)| array.materialize())
}
