//! The part of a stream that changes: a queue of frames for each signal, all in one block of
//! memory.
//!
//! Time is the outermost axis, so any run of frames is dense. Frames that are used up within their
//! chunk go to a few slots that all signals share, and that so stay in the first-level cache.
#![allow(unsafe_code)]

use std::ops::Range;

use super::pipeline::{Pipeline, Schedule};
use super::signal::Signal;
use super::step::Silence;
use crate::base::{DType, Device, Layout, Result, Spec, error};
use crate::storage::{Array, Out};

const LINE: usize = 64;

/// Frames are numbered from the start of the signal. Places are bytes from the start of the memory.
#[derive(Clone, Copy)]
pub struct Queue {
    /// The place of its own room, and how many frames fit there or in its slot.
    room: usize,
    capacity: usize,
    /// Where new frames go while it is empty.
    slot: usize,
    /// The place of frame `first`.
    base: usize,
    first: i64,
    /// Frames before this one are no longer needed.
    pub oldest: i64,
    /// How many frames have been computed.
    pub done: i64,
    frame_bytes: usize,
}

pub struct State {
    memory: Array,
    address: usize,
    /// The place of the kernels' workspace, which follows all frames.
    workspace: usize,
    pub queues: Vec<Queue>,
    pub ticks: i64,
}

impl Queue {
    /// The place of some frames, which must be there or have room.
    #[inline]
    pub fn place(&self, frames: &Range<i64>) -> usize {
        assert!(
            self.first <= frames.start && frames.end - self.first <= self.capacity as i64,
            "a frame is kept for as long as it is needed"
        );
        self.base + (frames.start - self.first) as usize * self.frame_bytes
    }

    fn live(&self) -> usize {
        (self.done - self.oldest) as usize
    }

    /// The places of the frames that are still needed.
    fn live_bytes(&self) -> Range<usize> {
        let start = self.place(&(self.oldest..self.done));
        start..start + self.live() * self.frame_bytes
    }

    /// Whether it has room up to this frame, once it has dropped what nobody needs.
    fn holds(&self, end: i64) -> bool {
        end - self.oldest <= self.capacity as i64
    }

    /// Says which frames it has, at the start of its own room.
    fn restart(&mut self, frames: Range<i64>) {
        (self.base, self.first, self.oldest, self.done) =
            (self.room, frames.start, frames.start, frames.end);
    }
}

impl State {
    /// It has no frames but the held ones, which are zeros. All of its memory has been touched.
    pub fn new(pipeline: &Pipeline, capacities: &[usize], device: Device) -> Result<Self> {
        let (mut slots, mut end) = (Vec::<usize>::new(), 0usize);
        let bytes = |signal: &Signal, frames: usize| frames.saturating_mul(signal.frame_bytes());
        // An odd number of lines keeps queues of one size from starting in the same cache set.
        let mut take = |bytes: usize| {
            let next = end.saturating_add((bytes.div_ceil(LINE) | 1).saturating_mul(LINE));
            std::mem::replace(&mut end, next)
        };
        for (signal, &capacity) in pipeline.signals.iter().zip(capacities) {
            let Some(slot) = signal.slot else { continue };
            slots.resize(slots.len().max(slot + 1), 0);
            slots[slot] = slots[slot].max(bytes(signal, capacity));
        }
        slots.iter_mut().for_each(|slot| *slot = take(*slot));
        let queue = |(signal, &capacity): (&Signal, &usize)| {
            let (done, frame_bytes) = (signal.is_held().into(), signal.frame_bytes());
            let capacity = if signal.is_held() { 1 } else { capacity };
            let room = take(bytes(signal, capacity));
            let slot = signal.slot.map_or(room, |slot| slots[slot]);
            Queue { room, capacity, slot, base: room, first: 0, oldest: 0, done, frame_bytes }
        };
        let queues = pipeline.signals.iter().zip(capacities).map(queue).collect();
        let workspace = take(pipeline.workspace);
        let layout = Layout::contiguous(&[end])?;
        let memory = Array::allocate(Spec { layout, dtype: DType::U8, device })?;
        Out(&memory).fill(0)?;
        Ok(Self {
            address: memory.address().expose_provenance(),
            memory,
            workspace,
            queues,
            ticks: 0,
        })
    }

    /// With all frames that depend on no input.
    pub fn primed(pipeline: &Pipeline, device: Device) -> Result<Self> {
        let mut schedule = Schedule::new(pipeline);
        schedule.update(pipeline, 0)?;
        let capacities: Vec<_> = schedule.ends.iter().map(|&end| end as usize).collect();
        let mut state = Self::new(pipeline, &capacities, device)?;
        state.advance(pipeline, &schedule.ends, &mut Silence, true)?;
        state.resized(pipeline, &state.live_frames())
    }

    /// From what `to_bytes` gave after so many ticks.
    pub fn from_bytes(
        pipeline: &Pipeline,
        ticks: i64,
        mut bytes: &[u8],
        device: Device,
    ) -> Result<Self> {
        let mut schedule = Schedule::new(pipeline);
        schedule.update(pipeline, ticks)?;
        let live: Vec<_> = schedule.oldest(pipeline).into_iter().zip(schedule.ends).collect();
        let counts: Vec<_> = live.iter().map(|(oldest, done)| (done - oldest) as usize).collect();
        let sizes =
            pipeline.signals.iter().zip(&counts).map(|(x, n)| n.saturating_mul(x.frame_bytes()));
        if sizes.fold(0, usize::saturating_add) != bytes.len() {
            return Err(error!(Value, "stream: the saved state does not fit the model"));
        }
        let mut state = Self { ticks, ..Self::new(pipeline, &counts, device)? };
        for (index, (oldest, done)) in live.into_iter().enumerate() {
            state.queues[index].restart(oldest..done);
            let place = state.queues[index].live_bytes();
            let own = bytes.split_off(..place.len()).expect("the sizes add up");
            let own = Array::from_bytes(own, Layout::contiguous(&[own.len()])?, DType::U8)?;
            Out(&state.bytes(place)).copy_from(&own)?;
        }
        Ok(state)
    }

    /// The frames that are still needed, signal by signal.
    pub fn to_bytes(&self) -> Result<Vec<u8>> {
        let parts = self.queues.iter().map(|queue| self.bytes(queue.live_bytes()).to_bytes());
        Ok(parts.collect::<Result<Vec<_>>>()?.concat())
    }

    pub fn device(&self) -> Device {
        self.memory.device
    }

    pub fn capacities(&self) -> Vec<usize> {
        self.queues.iter().map(|queue| queue.capacity).collect()
    }

    pub fn live_frames(&self) -> Vec<usize> {
        self.queues.iter().map(Queue::live).collect()
    }

    /// The memory for frames.
    pub fn queue_bytes(&self) -> usize {
        self.workspace
    }

    /// A copy with these capacities, which must hold its frames.
    pub fn resized(&self, pipeline: &Pipeline, capacities: &[usize]) -> Result<Self> {
        let mut copy = Self::new(pipeline, capacities, self.device())?;
        copy.assign(self).map(|()| copy)
    }

    /// Takes on another state of its pipeline, whose frames it has room for.
    pub fn assign(&mut self, other: &Self) -> Result<()> {
        self.ticks = other.ticks;
        for (index, theirs) in other.queues.iter().enumerate() {
            self.queues[index].restart(theirs.oldest..theirs.done);
            self.copy(other, theirs.live_bytes(), self.queues[index].live_bytes().start)?;
        }
        Ok(())
    }

    /// The capacities that it would need in order to compute these frames, if it lacks any.
    pub fn shortfall(&self, ends: &[i64]) -> Option<Vec<usize>> {
        let queues = self.queues.iter().zip(ends);
        // With twice the room, it seldom grows again and seldom moves its frames.
        let wanted = |(queue, &end): (&Queue, &i64)| {
            queue.capacity.max(((end - queue.oldest).max(0) as usize).saturating_mul(2))
        };
        queues.clone().any(|(queue, &end)| !queue.holds(end)).then(|| queues.map(wanted).collect())
    }

    /// Makes room for a signal's frames up to `end`, which its capacity must allow.
    #[inline]
    pub fn reserve(&mut self, signal: usize, end: i64) -> Result<()> {
        let queue = &mut self.queues[signal];
        if queue.oldest == queue.done {
            (queue.base, queue.first) = (queue.slot, queue.done);
        } else if end - queue.first > queue.capacity as i64 {
            return self.move_home(signal);
        }
        Ok(())
    }

    /// Lets an empty queue show these frames of another as its next ones, until it is vacated.
    #[inline]
    pub fn borrow(&mut self, signal: usize, lender: usize, frames: Range<i64>) -> bool {
        let (place, queue) = (self.queues[lender].place(&frames), &mut self.queues[signal]);
        let is_empty = queue.oldest == queue.done;
        if is_empty {
            queue.base = place;
        }
        is_empty
    }

    /// Frees a signal's slot for the next one.
    #[inline]
    pub fn vacate(&mut self, signal: usize) -> Result<()> {
        let queue = &self.queues[signal];
        let is_in_use = queue.oldest < queue.done && queue.base != queue.room;
        if is_in_use { self.move_home(signal) } else { Ok(()) }
    }

    /// Moves the frames that are still needed to the start of the signal's own room.
    fn move_home(&mut self, signal: usize) -> Result<()> {
        let queue = &mut self.queues[signal];
        let (live, room) = (queue.live_bytes(), queue.room);
        queue.restart(queue.oldest..queue.done);
        self.copy(self, live, room)
    }

    #[inline]
    fn copy(&self, source: &Self, from: Range<usize>, to: usize) -> Result<()> {
        if from.is_empty() {
            return Ok(());
        }
        if self.device() != Device::Cpu {
            return Out(&self.bytes(to..to + from.len())).copy_from(&source.bytes(from));
        }
        assert!(from.end <= source.workspace && to + from.len() <= self.workspace);
        // SAFETY: both runs lie within their memories, and ours is used by no other thread.
        unsafe { std::ptr::copy(source.address(from.start), self.address(to), from.len()) };
        Ok(())
    }

    fn bytes(&self, places: Range<usize>) -> Array {
        self.memory.with_layout(self.memory.layout.slice(0, places.start, places.len(), 1))
    }

    #[inline]
    pub fn address(&self, place: usize) -> *mut u8 {
        std::ptr::with_exposed_provenance_mut(self.address + place)
    }

    pub fn workspace(&self) -> *mut u8 {
        self.address(self.workspace)
    }

    /// The elements that lie so from a place on.
    pub fn array(&self, place: usize, mut layout: Layout, dtype: DType) -> Array {
        layout.offset += place / dtype.size();
        Array::new(self.memory.storage().clone(), layout, dtype)
    }
}
