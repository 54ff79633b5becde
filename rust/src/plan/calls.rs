//! The kernel calls of a step's tiles, worked out once for all runs.

use smallvec::SmallVec;

use super::segment::Part;
use super::task::Place;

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
    tiles: Vec<Tile>,
}

#[derive(Default)]
struct Tile {
    /// By stage.
    parts: Vec<usize>,
    /// Those of all stages, one after the other.
    operands: Vec<Location>,
}

impl Calls {
    /// `locate` gives the start of each buffer.
    pub fn add_tile(
        &mut self,
        parts: impl Iterator<Item = Part>,
        locate: impl Fn(usize) -> Location,
    ) {
        let mut tile = Tile::default();
        for (stage, mut part) in parts.enumerate() {
            for Place { buffer, layout, dtype } in &mut part.places {
                let Location { home, offset } = locate(*buffer);
                let offset = offset + std::mem::take(&mut layout.offset) * dtype.size();
                tile.operands.push(Location { home, offset });
            }
            tile.parts.push(self.number(stage, part));
        }
        self.tiles.push(tile);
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

    /// For each stage, its part and where the operands of that start.
    pub fn of(&self, tile: usize) -> impl Iterator<Item = (&Part, &[Location])> {
        let Tile { parts, operands } = &self.tiles[tile];
        parts.iter().scan(&operands[..], |rest, &part| {
            let part = &self.parts[part];
            Some((part, rest.split_off(..part.places.len())?))
        })
    }
}
