//! One step of a plan: the work between two barriers of the threads.
#![allow(unsafe_code)]

use smallvec::SmallVec;

use super::ahead::Ahead;
use super::arena::{self, Lifetime};
use super::calls::{Calls, Home, Location};
use super::cut::Cut;
use super::kernels::{self, view};
use super::task::{Buffer, Kernel, Packed, Place, Task};
use crate::backend::{Memory, PackedWeights, Reduction, ViewMut};
use crate::base::{CollectFew, Layout, Result, prefetch_value};
use crate::cpu::{Block, Cpu, Scratch, for_each_large, lookahead, num_threads};

/// A result that is the sum of one partial sum from each tile.
struct Partial {
    stage: usize,
    sum: Place,
    terms: usize,
    /// Where its terms start, among those of all.
    offset: usize,
}

pub struct Step {
    pub cut: Cut,
    /// The buffers of which each tile has its own part, and where in its scratch memory.
    tile_local: Vec<(usize, usize)>,
    scratch_bytes: usize,
    partials: Vec<Partial>,
    partial_bytes: usize,
    /// The number of stages if weights change from run to run, and else 0. The first bands pack those
    /// weights for all later ones.
    packings: usize,
    calls: Calls,
    pub ahead: Ahead,
}

impl Step {
    pub fn new(cut: Cut, buffers: &[Buffer]) -> Self {
        let packs = |task: &Task| matches!(&task.kernel, Kernel::Conv(x) if x.packed.is_none());
        let has_packings = matches!(cut, Cut::Bands(_)) && cut.tasks().any(packs);
        let mut step = Self {
            packings: if has_packings { cut.tasks().count() } else { 0 },
            cut,
            tile_local: vec![],
            scratch_bytes: 0,
            partials: vec![],
            partial_bytes: 0,
            calls: Calls::default(),
            ahead: Ahead::default(),
        };
        step.place_tile_local(buffers);
        step.place_partials(buffers);
        step.calls = step.list_calls(buffers);
        step.ahead = Ahead::new(&step.cut, step.buffers().collect(), buffers);
        step
    }

    fn place_tile_local(&mut self, buffers: &[Buffer]) {
        let (mut tile_local, mut lifetimes) = (vec![], Vec::<Lifetime>::new());
        for (index, task) in self.cut.tasks().enumerate() {
            for &Place { buffer, .. } in task.places() {
                if let Some(known) = tile_local.iter().position(|&known| known == buffer) {
                    let (_, stages) = &mut lifetimes[known];
                    *stages = *stages.start()..=index;
                } else if let Some(bytes) = self.cut.held_bytes(buffer, buffers[buffer].bytes) {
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

    fn locate(&self, buffer: usize) -> Location {
        let local = self.tile_local.iter().find(|(local, _)| *local == buffer);
        let partial = self.partials.iter().find(|partial| partial.sum.buffer == buffer);
        match (local, partial) {
            (Some(&(_, offset)), _) => Location { home: Home::Scratch, offset },
            (_, Some(&Partial { offset, .. })) => Location { home: Home::Terms, offset },
            _ => Location { home: Home::Buffer(buffer), offset: 0 },
        }
    }

    fn list_calls(&self, buffers: &[Buffer]) -> Calls {
        let elements = |place: &Place| buffers[place.buffer].bytes / place.dtype.size();
        let (mut calls, stages) = (Calls::default(), self.cut.tasks().count());
        for tile in 0..self.cut.tiles() {
            let part = |stage| match &self.cut {
                Cut::Whole(_) => None,
                Cut::Bands(bands) => Some(bands.part(stage, tile, elements)),
                Cut::Slices(slices) => Some(slices.part(stage, tile)),
            };
            calls.add_tile((0..stages).map_while(part), |buffer| self.locate(buffer));
        }
        calls
    }

    /// The buffers that it needs whole, some of them more than once.
    pub fn buffers(&self) -> impl Iterator<Item = usize> {
        let all = self.cut.tasks().flat_map(Task::places).map(|place| place.buffer);
        all.filter(|buffer| self.tile_local.iter().all(|(tile_local, _)| tile_local != buffer))
    }

    /// # Safety
    /// `addresses` must have the memory of each buffer that it needs: readable, and writable by it
    /// alone if it writes there.
    pub unsafe fn run(&self, addresses: &[usize], buffers: &[Buffer]) -> Result<()> {
        if let Cut::Whole(task) = &self.cut {
            let views: SmallVec<[_; 5]> =
                // SAFETY: the caller's promise.
                task.places().map(|x| unsafe { view(addresses[x.buffer], x) }).collect_few();
            let packed = task.packed().map(|Packed(forms)| &**forms);
            // SAFETY: as above.
            return unsafe { kernels::run(task, task.params(), &views, packed, false) };
        }
        let memory =
            (self.partial_bytes > 0).then(|| Block::new(self.partial_bytes)).transpose()?;
        let terms = memory.as_ref().map_or(0, |block| block.address() as usize);
        let is_banded = matches!(self.cut, Cut::Bands(_));
        let of_run: Vec<_> = (0..self.packings).map(|_| PackedWeights::default()).collect();
        let (tiles, threads) = (self.cut.tiles(), num_threads());
        let run_tile = |tile: usize| {
            self.prefetch(tile);
            let mut scratch = Scratch::<u8>::new(self.scratch_bytes)?;
            let scratch = scratch.as_mut_ptr() as usize;
            let address = |&Location { home, offset }: &Location| match home {
                Home::Buffer(buffer) => addresses[buffer] + offset,
                Home::Scratch => scratch + offset,
                Home::Terms => terms + offset,
            };
            let run_stages = || {
                for (stage, (task, (part, starts))) in
                    self.cut.tasks().zip(self.calls.of(tile)).enumerate()
                {
                    let kept = part.packed.as_ref().map(|Packed(forms)| &**forms);
                    let (params, packed) = (part.params.as_ref(), kept.or(of_run.get(stage)));
                    // SAFETY: a part lies within its buffers or the room that `new` has made, and no
                    // other tile writes what it uses.
                    unsafe {
                        let views = part.places.iter().zip(starts);
                        let views: SmallVec<[_; 5]> =
                            views.map(|(place, start)| view(address(start), place)).collect_few();
                        kernels::run(task, params, &views, packed, is_banded)?;
                    }
                }
                Ok(())
            };
            lookahead::during(self.ahead.runs(tile, tiles, threads, addresses), run_stages)
        };
        for_each_large(tiles, &run_tile)?;
        // SAFETY: the caller's promise, and the tiles have written all terms.
        unsafe { self.add_terms(terms, addresses, buffers) }
    }

    /// Asks for what one thread reads before the others can begin.
    pub fn prefetch_start(&self) {
        prefetch_value(self);
        if let Cut::Whole(task) = &self.cut {
            prefetch_value(&**task);
        }
    }

    /// Kernels push the step's own tables out of the caches. Asking for them all at once saves waiting
    /// for each line in turn.
    fn prefetch(&self, tile: usize) {
        self.calls.prefetch(tile);
        self.ahead.prefetch(tile + 1);
        self.cut.tasks().filter_map(Task::chain).for_each(|chain| prefetch_value(&chain.links[..]));
    }

    /// # Safety
    /// As for `run`, and `terms` must hold those of all tiles.
    unsafe fn add_terms(
        &self,
        terms: usize,
        addresses: &[usize],
        buffers: &[Buffer],
    ) -> Result<()> {
        let elements = |place: &Place| buffers[place.buffer].bytes / place.dtype.size();
        for Partial { stage, sum, terms: count, offset } in &self.partials {
            let shaped =
                |rows| Layout::contiguous(&[rows, elements(sum)]).map(|x| sum.with_layout(x));
            let (all, total) = (shaped(*count)?, shaped(1)?);
            // SAFETY: the caller's promise, and the sum is a whole buffer.
            unsafe {
                let total = view(addresses[sum.buffer], &total);
                let all = view(terms + offset, &all);
                Cpu.reduce(Reduction::Sum, all, ViewMut::new(total))?;
                if let Some(Kernel::Sums { divisor }) =
                    self.cut.task(*stage).map(|task| &task.kernel)
                {
                    kernels::divide(total, *divisor)?;
                }
            }
        }
        Ok(())
    }
}
