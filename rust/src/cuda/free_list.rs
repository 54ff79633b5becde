//! The freed blocks of buffered launches, which only such launches get again.
//!
//! The driver cannot reuse a block before the command buffer that frees it is submitted. This list
//! can, and it gives a step the same addresses each time, so that few nodes of its graph change.

use std::collections::BTreeSet;

#[derive(Default)]
pub struct FreeList {
    /// The size and the address of each.
    blocks: BTreeSet<(usize, u64)>,
    bytes: usize,
}

impl FreeList {
    pub fn bytes(&self) -> usize {
        self.bytes
    }

    pub fn insert(&mut self, address: u64, bytes: usize) {
        self.blocks.insert((bytes, address));
        self.bytes += bytes;
    }

    /// The lowest block of exactly this size, which does not depend on the order of freeing.
    pub fn take(&mut self, bytes: usize) -> Option<u64> {
        let &(_, address) = self.blocks.range((bytes, 0)..=(bytes, u64::MAX)).next()?;
        self.blocks.remove(&(bytes, address));
        self.bytes -= bytes;
        Some(address)
    }

    /// The address and the size of each block.
    pub fn into_blocks(self) -> impl Iterator<Item = (u64, usize)> {
        self.blocks.into_iter().map(|(bytes, address)| (address, bytes))
    }
}
