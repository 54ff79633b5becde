//! The kernel calls of a step's tiles, worked out once for all runs.

use std::ops::Range;

use smallvec::SmallVec;

use super::segment::Part;
use super::task::Place;
use crate::base::prefetch_value;

/// The memory in which an operand lies.
#[derive(Clone, Copy)]
pub enum Home {
    Buffer(usize),
    /// The tile's own.
    Scratch,
    /// The terms of the step's partial sums.
    Terms,
}

/// Where an operand starts, in bytes.
#[derive(Clone, Copy)]
pub struct Location {
    pub home: Home,
    pub offset: usize,
}

#[derive(Default)]
pub struct Calls {
    /// With all offsets 0, so that tiles of the same shape share them.
    parts: Vec<Part>,
    /// By stage, the numbers of its parts.
    of_stage: Vec<SmallVec<[usize; 4]>>,
    /// By tile and stage. These lists are read once in a run, so each is one piece of memory.
    parts_of_tiles: Vec<usize>,
    /// By tile, stage and operand.
    operands: Vec<Location>,
    /// By tile, where it has its own in those two lists. Only the first slice may have a bias gradient.
    tiles: Vec<[Range<usize>; 2]>,
}

impl Calls {
    /// `locate` gives the start of each buffer.
    pub fn add_tile(
        &mut self,
        parts: impl Iterator<Item = Part>,
        locate: impl Fn(usize) -> Location,
    ) {
        let starts = [self.parts_of_tiles.len(), self.operands.len()];
        for (stage, mut part) in parts.enumerate() {
            for Place { buffer, layout, dtype } in &mut part.places {
                let Location { home, offset } = locate(*buffer);
                let offset = offset + std::mem::take(&mut layout.offset) * dtype.size();
                self.operands.push(Location { home, offset });
            }
            let number = self.number(stage, part);
            self.parts_of_tiles.push(number);
        }
        self.tiles.push([starts[0]..self.parts_of_tiles.len(), starts[1]..self.operands.len()]);
    }

    fn number(&mut self, stage: usize, part: Part) -> usize {
        if stage == self.of_stage.len() {
            self.of_stage.push(SmallVec::new());
        }
        let known = self.of_stage[stage].iter().copied().find(|&known| self.parts[known] == part);
        known.unwrap_or_else(|| {
            self.of_stage[stage].push(self.parts.len());
            self.parts.push(part);
            self.parts.len() - 1
        })
    }

    fn lists_of(&self, tile: usize) -> (&[usize], &[Location]) {
        let [parts, operands] = self.tiles[tile].clone();
        (&self.parts_of_tiles[parts], &self.operands[operands])
    }

    /// Asks for the parts of a tile, and for its lists and those of the next.
    pub fn prefetch(&self, tile: usize) {
        for (parts, operands) in (tile..self.tiles.len()).take(2).map(|tile| self.lists_of(tile)) {
            prefetch_value(parts);
            prefetch_value(operands);
        }
        self.lists_of(tile).0.iter().for_each(|&part| prefetch_value(&self.parts[part]));
    }

    /// For each stage, its part and where the operands of that start.
    pub fn of(&self, tile: usize) -> impl Iterator<Item = (&Part, &[Location])> {
        let (parts, operands) = self.lists_of(tile);
        parts.iter().scan(operands, |rest, &part| {
            let part = &self.parts[part];
            Some((part, rest.split_off(..part.places.len()).expect("each place has a location")))
        })
    }
}
