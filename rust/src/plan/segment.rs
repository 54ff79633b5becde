//! Some tasks in a row, which may run together, tile by tile.

use std::ops::Range;

use smallvec::SmallVec;

use super::task::{Buffer, Origin, Packed, Place, Task};
use crate::base::{CollectFew, ParamsConv2D};

/// What one task does in one tile.
#[derive(PartialEq)]
pub struct Part {
    pub params: Option<ParamsConv2D>,
    /// The inputs, and then the outputs. Those in scratch memory count from the start of the tile.
    pub places: SmallVec<[Place; 5]>,
    /// The forms of the weights that it uses, if those never change.
    pub packed: Option<Packed>,
}

impl Part {
    pub fn whole(task: &Task) -> Self {
        let places = task.places().cloned().collect_few();
        Self { params: task.params().copied(), places, packed: task.packed().cloned() }
    }
}

/// By buffer, from the first task that uses it to the last.
pub fn uses(tasks: &[Task], buffers: &[Buffer]) -> Vec<Range<usize>> {
    let mut uses = vec![Range { start: usize::MAX, end: 0 }; buffers.len()];
    for (index, task) in tasks.iter().enumerate() {
        task.places().for_each(|x| uses[x.buffer] = uses[x.buffer].start.min(index)..index + 1);
    }
    uses
}

#[derive(Clone, Copy)]
pub struct Segment<'a> {
    pub tasks: &'a [Task],
    /// The number of its first task among all.
    pub first: usize,
    pub buffers: &'a [Buffer],
    /// The [`uses`] of all tasks.
    pub uses: &'a [Range<usize>],
}

impl Segment<'_> {
    /// Whether only these tasks use the buffer, so that only one tile of it need exist at a time.
    pub fn is_private(&self, buffer: usize) -> bool {
        let uses = &self.uses[buffer];
        self.buffers[buffer].origin == Origin::Internal
            && self.first <= uses.start
            && uses.end <= self.first + self.tasks.len()
    }

    pub fn reads(&self, buffer: usize) -> bool {
        self.tasks.iter().flat_map(|task| &task.inputs).any(|input| input.buffer == buffer)
    }

    pub fn writes(&self, buffer: usize) -> bool {
        self.tasks.iter().any(|task| task.writes(buffer))
    }

    /// Whether one of the tasks may read what one of them has written there.
    pub fn passes_on(&self, buffer: usize) -> bool {
        self.is_private(buffer) || (self.writes(buffer) && self.reads(buffer))
    }

    pub fn elements(&self, place: &Place) -> usize {
        self.buffers[place.buffer].bytes / place.dtype.size()
    }
}
