//! One step of a plan: the work between two barriers of the threads.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::arena::{self, Lifetime};
use super::bands::BandTiles;
use super::cost::LARGE;
use super::kernels::{self, view};
use super::segment::Part;
use super::slices::Slices;
use super::task::{Buffer, Kernel, Place, Task};
use crate::backend::{Memory, PackedWeights, Reduction, ViewMut};
use crate::base::{CollectFew, Layout, Result, Tuple};
use crate::cpu::lookahead::{self, Runs};
use crate::cpu::{Block, Cpu, Scratch, for_each_large};

/// How a step is divided into tiles.
pub enum Cut {
    Whole(Box<Task>),
    Bands(BandTiles),
    Slices(Slices),
}

/// A result that is the sum of one partial sum from each tile.
struct Partial {
    stage: usize,
    sum: Place,
    terms: usize,
    /// Where its terms start, among those of all.
    offset: usize,
}

pub struct Step {
    cut: Cut,
    /// The buffers of which each tile has its own part, and where in its scratch memory.
    tile_local: Vec<(usize, usize)>,
    scratch_bytes: usize,
    partials: Vec<Partial>,
    partial_bytes: usize,
    /// Whether its operands are too large for the caches, so that a tile should fetch the next.
    looks_ahead: bool,
}

impl Step {
    pub fn new(cut: Cut, buffers: &[Buffer]) -> Self {
        let mut step = Self {
            cut,
            tile_local: vec![],
            scratch_bytes: 0,
            partials: vec![],
            partial_bytes: 0,
            looks_ahead: false,
        };
        step.place_tile_local(buffers);
        step.place_partials(buffers);
        let mut whole: Vec<_> = step.buffers().collect();
        whole.sort_unstable();
        whole.dedup();
        let least = if *lookahead::TAKES_MANY_MISSES { LARGE / 8 } else { LARGE };
        step.looks_ahead =
            whole.iter().map(|&buffer| buffers[buffer].bytes / 4).sum::<usize>() >= least;
        step
    }

    /// What a tile holds of a buffer of `all` bytes, if the buffer exists only within tiles.
    // Inlined in a loop, it tests the fields of every kind of cut beforehand, which valgrind reports.
    #[inline(never)]
    fn held_bytes(&self, buffer: usize, all: usize) -> Option<usize> {
        match &self.cut {
            Cut::Bands(own) if own.bands.is_tile_local(buffer) => Some(own.held_bytes(buffer, all)),
            Cut::Slices(own) if own.is_tile_local(buffer) => Some(own.held_bytes(all)),
            _ => None,
        }
    }

    fn place_tile_local(&mut self, buffers: &[Buffer]) {
        let (mut tile_local, mut lifetimes) = (vec![], Vec::<Lifetime>::new());
        for (index, task) in self.tasks().enumerate() {
            for &Place { buffer, .. } in task.places() {
                if let Some(known) = tile_local.iter().position(|&known| known == buffer) {
                    let (_, stages) = &mut lifetimes[known];
                    *stages = *stages.start()..=index;
                } else if let Some(bytes) = self.held_bytes(buffer, buffers[buffer].bytes) {
                    tile_local.push(buffer);
                    lifetimes.push((bytes, index..=index));
                }
            }
        }
        let (offsets, bytes) = arena::place(&lifetimes);
        (self.tile_local, self.scratch_bytes) =
            (tile_local.into_iter().zip(offsets).collect(), bytes);
    }

    fn place_partials(&mut self, buffers: &[Buffer]) {
        let Cut::Bands(tiles) = &self.cut else { return };
        for (index, stage) in tiles.bands.stages.iter().enumerate() {
            for sum in stage.partials() {
                let (terms, offset) = (tiles.terms(index), self.partial_bytes);
                self.partial_bytes += (terms * buffers[sum.buffer].bytes).next_multiple_of(64);
                self.partials.push(Partial { stage: index, sum: sum.clone(), terms, offset });
            }
        }
    }

    pub fn tasks(&self) -> impl Iterator<Item = &Task> {
        (0..).map_while(|index| self.task(index))
    }

    fn task(&self, index: usize) -> Option<&Task> {
        match &self.cut {
            Cut::Whole(task) => (index == 0).then_some(task),
            Cut::Bands(tiles) => tiles.bands.stages.get(index).map(|stage| &stage.task),
            Cut::Slices(slices) => slices.stages.get(index).map(|stage| &stage.task),
        }
    }

    /// The buffers that it needs whole, some of them more than once.
    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        let all = self.tasks().flat_map(Task::places).map(|place| place.buffer);
        all.filter(|buffer| self.tile_local.iter().all(|(tile_local, _)| tile_local != buffer))
    }

    fn tiles(&self) -> usize {
        match &self.cut {
            Cut::Whole(_) => 1,
            Cut::Bands(tiles) => tiles.count(),
            Cut::Slices(slices) => slices.tiles,
        }
    }

    /// What a profile calls it.
    pub fn label(&self) -> String {
        let names: Vec<_> = self.tasks().map(Task::label).collect();
        let first = self.tasks().find(|task| task.chain().is_none()).or(self.task(0));
        let shape = first.map_or(&[][..], |task| &task.inputs[0].layout.shape);
        let tiles = match self.cut {
            Cut::Whole(_) => String::new(),
            Cut::Bands(_) => format!(" in {} bands", self.tiles()),
            Cut::Slices(_) => format!(" in {} slices", self.tiles()),
        };
        format!("{} on {}{tiles}", names.join(", "), Tuple(shape))
    }

    /// # Safety
    /// `addresses` must have the memory of each buffer that it needs: readable, and writable by it
    /// alone if it writes there.
    pub unsafe fn run(&self, addresses: &[usize], buffers: &[Buffer]) -> Result<()> {
        let elements = |place: &Place| buffers[place.buffer].bytes / place.dtype.size();
        if let Cut::Whole(task) = &self.cut {
            let part = Part::whole(task);
            let views: SmallVec<[_; 5]> =
                // SAFETY: the caller's promise.
                part.places.iter().map(|x| unsafe { view(addresses[x.buffer], x) }).collect_few();
            // SAFETY: as above.
            return unsafe { kernels::run(task, &part, &views, None, false) };
        }
        let terms = Block::new(self.partial_bytes)?;
        // Weights that change from run to run are packed by the first bands, for all later ones.
        let packed: SmallVec<[_; 4]> = self.tasks().map(|_| PackedWeights::default()).collect();
        let run_tile = |tile: usize| {
            let mut scratch = Scratch::<u8>::new(self.scratch_bytes)?;
            let scratch = scratch.as_mut_ptr() as usize;
            let address = |buffer: usize| {
                let tile_local = self
                    .tile_local
                    .iter()
                    .find(|(tile_local, _)| *tile_local == buffer)
                    .map(|x| scratch + x.1);
                let partial = self.partials.iter().find(|partial| partial.sum.buffer == buffer);
                let partial = partial.map(|partial| terms.address() as usize + partial.offset);
                tile_local.or(partial).unwrap_or(addresses[buffer])
            };
            let run_stage = |(index, task)| {
                let (part, packed) = match &self.cut {
                    Cut::Bands(bands) => (bands.part(index, tile, elements), Some(&packed[index])),
                    Cut::Slices(slices) => (slices.part(index, tile), None),
                    Cut::Whole(_) => unreachable!("it has run"),
                };
                // SAFETY: a part lies within its buffers or the room that `new` has made, and no
                // other tile writes what it uses.
                unsafe {
                    let views: SmallVec<[_; 5]> = part
                        .places
                        .iter()
                        .map(|place| view(address(place.buffer), place))
                        .collect_few();
                    kernels::run(task, &part, &views, packed, matches!(self.cut, Cut::Bands(_)))
                }
            };
            // A thread as a rule goes on with the next tile.
            let next = match &self.cut {
                Cut::Bands(bands) if tile + 1 < bands.count() && self.looks_ahead => {
                    bands.memory_of(tile + 1, addresses)
                }
                _ => Runs::new(),
            };
            lookahead::during(next, || self.tasks().enumerate().try_for_each(run_stage))
        };
        for_each_large(self.tiles(), &run_tile)?;
        for Partial { stage, sum, terms: count, offset } in &self.partials {
            let shaped =
                |rows| Layout::contiguous(&[rows, elements(sum)]).map(|x| sum.with_layout(x));
            let (all, total) = (shaped(*count)?, shaped(1)?);
            // SAFETY: the tiles have written all terms, and the sum is a whole buffer.
            unsafe {
                let total = view(addresses[sum.buffer], &total);
                let all = view(terms.address() as usize + offset, &all);
                Cpu.reduce(Reduction::Sum, all, ViewMut::new(total))?;
                if let Some(Kernel::Sums { divisor }) = self.task(*stage).map(|task| &task.kernel) {
                    kernels::divide(total, *divisor)?;
                }
            }
        }
        Ok(())
    }
}
