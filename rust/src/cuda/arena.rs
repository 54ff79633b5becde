//! The memory of a graph. Its kernels use the same addresses at each replay, so a block that is
//! freed may serve a later part of the same step, but nothing else.

use std::collections::BTreeMap;
use std::sync::Arc;

use parking_lot::Mutex;

use super::memory::{Allocation, Pool};
use crate::backend::Memory;
use crate::base::Result;

const ALIGNMENT: usize = 256;
/// Blocks of up to half this share segments of this size, so that they never cut up large ones.
const SMALL_SEGMENT: usize = 2 << 20;

struct Segment {
    memory: Allocation,
    for_small_blocks: bool,
    /// The length of each gap, by its offset.
    gaps: Mutex<BTreeMap<usize, usize>>,
}

#[derive(Default)]
pub struct Arena {
    segments: Vec<Arc<Segment>>,
    /// The end and the number of the latest block at each address.
    blocks: BTreeMap<u64, (u64, u64)>,
    count: u64,
}

/// It keeps its own segment alive, when it outlives the graph.
pub struct Block {
    segment: Arc<Segment>,
    offset: usize,
    bytes: usize,
}

impl Arena {
    /// Takes the tightest gap, or a new segment.
    pub fn allocate(&mut self, pool: &'static Pool, bytes: usize) -> Result<Block> {
        let bytes = bytes.max(1).checked_next_multiple_of(ALIGNMENT).unwrap_or(usize::MAX);
        let small = bytes <= SMALL_SEGMENT / 2;
        let alike = self.segments.iter().filter(|segment| segment.for_small_blocks == small);
        let tightest = alike
            .filter_map(|segment| Some((segment.tightest_gap(bytes)?, segment)))
            .min_by_key(|(length, _)| *length);
        let segment = match tightest {
            Some((_, segment)) => segment.clone(),
            None => {
                let length = if small { SMALL_SEGMENT } else { bytes };
                let (memory, gaps) = (pool.allocate(length)?, BTreeMap::from([(0, length)]).into());
                let segment = Arc::new(Segment { memory, for_small_blocks: small, gaps });
                self.segments.push(segment.clone());
                segment
            }
        };
        let block = Block { offset: segment.take(bytes), segment, bytes };
        self.number(block.address() as u64, bytes);
        Ok(block)
    }

    /// Memory that no other block of the arena has had, or ever gets.
    pub fn allocate_for_good(&mut self, pool: &'static Pool, bytes: usize) -> Result<u64> {
        let memory = pool.allocate(bytes)?;
        let address = memory.address;
        self.segments.push(Segment { memory, for_small_blocks: true, gaps: <_>::default() }.into());
        self.number(address, bytes);
        Ok(address)
    }

    fn number(&mut self, address: u64, bytes: usize) {
        let end = address + bytes as u64;
        while let Some((&stale, _)) = self.blocks.range(address..end).next() {
            self.blocks.remove(&stale);
        }
        self.count += 1;
        self.blocks.insert(address, (end, self.count));
    }

    /// For an address in a block: the block's number, from 1, and the offset in it. Unlike the
    /// address, these are the same each time that a step is recorded.
    pub fn locate(&self, address: u64) -> Option<[u64; 2]> {
        let (&start, &(end, number)) = self.blocks.range(..=address).next_back()?;
        (address < end).then(|| [number, address - start])
    }
}

impl Segment {
    fn tightest_gap(&self, bytes: usize) -> Option<usize> {
        self.gaps.lock().values().copied().filter(|&length| length >= bytes).min()
    }

    /// Only the arena takes, and gaps grow meanwhile at most, so one that fitted still does.
    fn take(&self, bytes: usize) -> usize {
        let mut gaps = self.gaps.lock();
        let fitting = gaps.iter().filter(|(_, length)| **length >= bytes);
        let (&offset, &length) = fitting.min_by_key(|(_, length)| **length).expect("a gap fits");
        gaps.remove(&offset);
        if length > bytes {
            gaps.insert(offset + bytes, length - bytes);
        }
        offset
    }
}

impl Memory for Block {
    fn address(&self) -> *mut u8 {
        self.segment.memory.address().wrapping_add(self.offset)
    }
}

impl Drop for Block {
    fn drop(&mut self) {
        let (mut gaps, end) = (self.segment.gaps.lock(), self.offset + self.bytes);
        let end = end + gaps.remove(&end).unwrap_or(0);
        let before = gaps.range(..self.offset).next_back();
        let touching = before.filter(|&(offset, length)| offset + length == self.offset);
        let start = touching.map_or(self.offset, |(&offset, _)| offset);
        gaps.insert(start, end - start);
    }
}
