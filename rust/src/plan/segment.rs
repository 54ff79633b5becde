//! Some tasks in a row, which may run together, tile by tile.

use std::ops::Range;

use smallvec::SmallVec;

use super::task::{Buffer, Origin, Place, Task};
use crate::base::{CollectFew, ParamsConv2D};

/// What one task does in one tile.
pub struct Part {
    pub params: Option<ParamsConv2D>,
    /// The inputs, and then the outputs. Those in scratch memory count from the start of the tile.
    pub places: SmallVec<[Place; 5]>,
    /// The channels of a convolution's weight that it uses, if not all.
    pub channels: Option<Range<usize>>,
}

impl Part {
    pub fn whole(task: &Task) -> Self {
        let places = task.places().cloned().collect_few();
        Self { params: task.params().copied(), places, channels: None }
    }
}

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub tasks: &'a [Task],
    /// The number of its first task among all.
    pub first: usize,
    pub buffers: &'a [Buffer],
    /// By buffer, from the first task that uses it to the last.
    pub uses: &'a [Range<usize>],
}

impl Segment<'_> {
    /// Whether only these tasks know the buffer, so that a tile of it at a time will do.
    pub fn keeps(&self, buffer: usize) -> bool {
        let uses = &self.uses[buffer];
        self.buffers[buffer].origin == Origin::Internal
            && self.first <= uses.start
            && uses.end <= self.first + self.tasks.len()
    }

    pub fn writes(&self, buffer: usize) -> bool {
        self.tasks.iter().flat_map(|task| &task.outputs).any(|output| output.buffer == buffer)
    }

    /// Whether one of the tasks may read what one of them has written there.
    pub fn passes_on(&self, buffer: usize) -> bool {
        let mut inputs = self.tasks.iter().flat_map(|task| &task.inputs);
        self.keeps(buffer) || (self.writes(buffer) && inputs.any(|input| input.buffer == buffer))
    }

    pub fn elements(&self, place: &Place) -> usize {
        self.buffers[place.buffer].bytes / place.dtype.size()
    }
}
