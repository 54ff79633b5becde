//! The memory of a captured step. Its kernels use the same addresses at each replay, so a block that
//! is freed may serve a later op of the step, but nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;

use super::memory::{DeviceMemory, MemoryPool};
use crate::base::Result;

struct Block {
    /// Free while nothing else holds it.
    memory: Arc<DeviceMemory>,
    /// The number of the request that it served last, from 1.
    request: u64,
}

#[derive(Default)]
pub struct Arena {
    /// By address.
    blocks: BTreeMap<u64, Block>,
    requests: u64,
    /// The blocks of requests up to this one are never given out again.
    sealed: u64,
}

impl Arena {
    /// The smallest free block of up to twice the size, or a new one.
    pub fn allocate(
        &mut self,
        pool: &'static MemoryPool,
        size: usize,
    ) -> Result<Arc<DeviceMemory>> {
        let fits = |block: &&Block| {
            (size..=size.saturating_mul(2)).contains(&block.memory.bytes)
                && block.request > self.sealed
                && Arc::strong_count(&block.memory) == 1
        };
        match self.blocks.values().filter(fits).min_by_key(|block| block.memory.bytes) {
            Some(block) => Ok(self.serve(block.memory.clone())),
            None => self.allocate_new(pool, size),
        }
    }

    /// A block that no earlier op has used.
    pub fn allocate_new(
        &mut self,
        pool: &'static MemoryPool,
        size: usize,
    ) -> Result<Arc<DeviceMemory>> {
        Ok(self.serve(pool.allocate(size)?.into()))
    }

    fn serve(&mut self, memory: Arc<DeviceMemory>) -> Arc<DeviceMemory> {
        self.requests += 1;
        self.blocks
            .insert(memory.address, Block { memory: memory.clone(), request: self.requests });
        memory
    }

    /// Keeps later requests from the blocks so far.
    pub fn seal(&mut self) {
        self.sealed = self.requests;
    }

    /// For an address in a block: the block's request, and the offset in it. Unlike the address,
    /// these are the same each time that a step is captured.
    pub fn locate(&self, address: u64) -> Option<[u64; 2]> {
        let (start, block) = self.blocks.range(..=address).next_back()?;
        let offset = address - start;
        (offset < block.memory.bytes.max(1) as u64).then_some([block.request, offset])
    }
}
