//! Short lists, of which every op makes several.

use smallvec::{Array, SmallVec};

/// Like `collect`, which takes several times as long for a `SmallVec` of a few items.
#[allow(missing_docs)]
pub trait CollectFew: Iterator + Sized {
    #[inline(always)]
    fn collect_few<A: Array<Item = Self::Item>>(self) -> SmallVec<A> {
        let mut items = SmallVec::new();
        for item in self {
            items.push(item);
        }
        items
    }

    /// Stops at the first error.
    #[inline(always)]
    fn try_collect_few<A: Array, E>(self) -> Result<SmallVec<A>, E>
    where
        Self: Iterator<Item = Result<A::Item, E>>,
    {
        let mut items = SmallVec::new();
        for item in self {
            items.push(item?);
        }
        Ok(items)
    }
}

impl<I: Iterator> CollectFew for I {}
