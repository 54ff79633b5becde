//! Fuses a list of tasks into few steps, and places their values in memory.
//!
//! A plan knows buffers by number, and so serves any values of the same shapes. It is a function of
//! its tasks alone, which keeps the bits from depending on the number of threads.
#![allow(unsafe_code)]

mod activations;
mod ahead;
mod arena;
mod bands;
mod calls;
mod chains;
mod copies;
mod cost;
mod cut;
mod draft;
mod kernels;
mod schedule;
mod segment;
mod slices;
mod step;
mod task;
#[cfg(test)]
mod tests;

pub use task::{Buffer, Conv, Kernel, Origin, Packed, Place, Task, distinct, is_pixels};

use self::arena::Lifetime;
use self::cut::Cut;
use self::draft::Draft;
use self::step::Step;
use crate::base::{Result, profile};

pub struct Plan {
    steps: Vec<Step>,
    buffers: Vec<Buffer>,
    /// The internal buffers that exist whole, and where in the arena.
    offsets: Vec<(usize, usize)>,
    pub arena_bytes: usize,
    /// How many kernels a run calls, in all tiles.
    pub calls: usize,
}

impl Plan {
    /// Each task comes after those whose results it reads.
    pub fn new(tasks: &[Task], buffers: &[Buffer]) -> Self {
        let mut draft = Draft::new(tasks, buffers);
        activations::absorb(&mut draft);
        copies::remove(&mut draft);
        chains::join(&mut draft);
        let mut steps = schedule::steps(&draft.into_tasks(), buffers);
        let mut wanted = vec![];
        for Step { cut, ahead, .. } in steps.iter_mut().rev() {
            ahead.serve(cut, buffers, &mut wanted);
        }

        let mut lifetimes: Vec<Option<Lifetime>> = vec![None; buffers.len()];
        for (index, step) in steps.iter().enumerate() {
            for buffer in
                step.buffers().filter(|&buffer| buffers[buffer].origin == Origin::Internal)
            {
                let first = lifetimes[buffer].as_ref().map_or(index, |(_, steps)| *steps.start());
                lifetimes[buffer] = Some((buffers[buffer].bytes, first..=index));
            }
        }
        let numbered = lifetimes.into_iter().enumerate();
        let (placed, lifetimes): (Vec<_>, Vec<_>) =
            numbered.filter_map(|(buffer, lifetime)| Some((buffer, lifetime?))).unzip();
        let (offsets, arena_bytes) = arena::place(&lifetimes);
        let offsets = placed.into_iter().zip(offsets).collect();
        let calls = steps.iter().map(|step| step.cut.tiles() * step.cut.tasks().count()).sum();
        Self { steps, buffers: buffers.to_vec(), offsets, arena_bytes, calls }
    }

    pub fn buffers(&self) -> &[Buffer] {
        &self.buffers
    }

    pub fn len(&self) -> usize {
        self.steps.len()
    }

    /// Gives the internal buffers their addresses in an arena that starts at `arena`.
    pub fn place(&self, arena: usize, addresses: &mut [usize]) {
        self.offsets.iter().for_each(|&(buffer, offset)| addresses[buffer] = arena + offset);
    }

    /// The task of a step that the plan's owner must run, with its number.
    pub fn opaque(&self, step: usize) -> Option<(usize, &Task)> {
        let Cut::Whole(task) = &self.steps[step].cut else { return None };
        if let Kernel::Opaque(number) = task.kernel { Some((number, task)) } else { None }
    }

    /// Runs a step that is not opaque, once all before it have run.
    ///
    /// # Safety
    /// `addresses` must have the memory of each buffer, aligned, and for the internal ones as `place`
    /// has set it. Nobody else may write any of it, or read what is not given.
    pub unsafe fn run(&self, step: usize, addresses: &[usize]) -> Result<()> {
        self.steps.get(step + 1).inspect(|next| next.prefetch_start());
        let step = &self.steps[step];
        // SAFETY: the caller's promise.
        profile::timed(|| step.cut.label(), || unsafe { step.run(addresses, &self.buffers) })
    }
}
