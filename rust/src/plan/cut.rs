//! How a step is divided into tiles.

use super::bands::BandTiles;
use super::slices::Slices;
use super::task::Task;
use crate::base::Tuple;

pub enum Cut {
    Whole(Box<Task>),
    Bands(BandTiles),
    Slices(Slices),
}

impl Cut {
    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        (0..).map_while(|index| self.task(index))
    }

    pub fn task(&self, index: usize) -> Option<&Task> {
        match self {
            Self::Whole(task) => (index == 0).then_some(task),
            Self::Bands(tiles) => tiles.bands.stages.get(index).map(|stage| &stage.task),
            Self::Slices(slices) => slices.stages.get(index).map(|stage| &stage.task),
        }
    }

    pub fn tiles(&self) -> usize {
        match self {
            Self::Whole(_) => 1,
            Self::Bands(tiles) => tiles.count(),
            Self::Slices(slices) => slices.tiles,
        }
    }

    /// What a tile holds of a buffer of `all` bytes, if the buffer exists only within tiles.
    // Inlined in a loop, it tests the fields of every kind of cut beforehand, which valgrind reports.
    #[inline(never)]
    pub fn held_bytes(&self, buffer: usize, all: usize) -> Option<usize> {
        match self {
            Self::Bands(own) if own.bands.is_tile_local(buffer) => {
                Some(own.held_bytes(buffer, all))
            }
            Self::Slices(own) if own.is_tile_local(buffer) => Some(own.held_bytes(all)),
            _ => None,
        }
    }

    /// What a profile calls the step.
    pub fn label(&self) -> String {
        let names: Vec<_> = self.tasks().map(Task::label).collect();
        let first = self.tasks().find(|task| task.chain().is_none()).or(self.task(0));
        let shape = first.map_or(&[][..], |task| &task.inputs[0].layout.shape);
        let tiles = match self {
            Self::Whole(_) => String::new(),
            Self::Bands(_) => format!(" in {} bands", self.tiles()),
            Self::Slices(_) => format!(" in {} slices", self.tiles()),
        };
        format!("{} on {}{tiles}", names.join(", "), Tuple(shape))
    }
}
