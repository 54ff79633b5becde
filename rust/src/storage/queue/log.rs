//! What a thread has queued, and where that is cut into parts.

use std::ops::{Add, Range};
use std::sync::{Arc, Weak};

use super::Action;
use crate::plan::Kernel;
use crate::storage::{Array, Storage};

/// Tasks keep their inputs alive, so from this size a part ends at its next chance, and the pool gets
/// no further one.
pub const FULL: Amount = Amount { results: 1024, bytes: 128 << 20 };
/// So that the pool starts early, it first gets few results, and then twice as many each time.
const FIRST_RESULTS: usize = 12;
const MOST_RESULTS: usize = 256;
/// A part ends where all threads must meet anyway. With this many results since they last did, it
/// ends before a convolution, and with more before any task.
const LONG: usize = 24;
const LONGEST: usize = 96;
/// A full part also ends with this many large inputs since then. Storing one result costs little
/// beside reading those.
const MOST_INPUTS: usize = 16;

/// The results of some tasks, and the bytes of those and of the large values that they read.
#[derive(Clone, Copy)]
pub struct Amount {
    results: usize,
    bytes: usize,
}

impl Amount {
    pub fn reaches(self, limit: Self) -> bool {
        self.results >= limit.results || self.bytes >= limit.bytes
    }
}

impl Add for Amount {
    type Output = Self;

    fn add(self, other: Self) -> Self {
        Self { results: self.results + other.results, bytes: self.bytes + other.bytes }
    }
}

/// What this thread has queued since the queue last ran.
#[derive(Default)]
pub struct Log {
    pub outputs: Vec<Weak<Storage>>,
    bytes: usize,
    /// The inputs that `bytes` includes. Perhaps only the tasks hold them.
    counted: Vec<Weak<Storage>>,
    /// How many of the outputs, and of those inputs, came before the last barrier.
    outputs_before_barrier: usize,
    inputs_before_barrier: usize,
    /// How many outputs the pool was handed last, if the thread has not waited for it since.
    pub handed_over: usize,
    /// The bytes of other libraries that the tasks read.
    pub borrowed: Vec<Range<usize>>,
    /// The outputs while capturing. Freeing a chain of that length would overflow the stack.
    pub held: Vec<Arc<Storage>>,
}

impl Log {
    pub fn add(&mut self, action: &Action, inputs: &[&Array], outputs: &[&Array]) {
        if action.is_barrier() {
            self.outputs_before_barrier = self.outputs.len();
            self.inputs_before_barrier = self.counted.len();
        }
        self.outputs.extend(outputs.iter().map(|output| Arc::downgrade(output.storage())));
        self.bytes += outputs.iter().map(|output| output.own_bytes()).sum::<usize>();
        inputs.iter().for_each(|input| self.count_input(input.storage()));
        let lent = inputs.iter().filter(|input| input.storage().is_lent());
        self.borrowed.extend(lent.map(|input| input.allocated_range()));
    }

    pub fn amount(&self) -> Amount {
        Amount { results: self.outputs.len(), bytes: self.bytes }
    }

    fn count_input(&mut self, storage: &Arc<Storage>) {
        let is_large = storage.bytes >= FULL.bytes / FULL.results && !storage.is_unallocated();
        if is_large && !self.counted.iter().any(|known| known.as_ptr() == Arc::as_ptr(storage)) {
            self.counted.push(Arc::downgrade(storage));
            self.bytes += storage.bytes;
        }
    }

    /// Whether the queue should run before it takes this.
    pub fn is_due(&self, action: &Action) -> bool {
        let results = match self.borrowed.is_empty() {
            true => (2 * self.handed_over).clamp(FIRST_RESULTS, MOST_RESULTS),
            // The pool would not get it, and Python and the kernels each run faster for longer turns.
            false => MOST_RESULTS,
        };
        let since_barrier = match action {
            _ if action.is_barrier() => 0,
            Action::Fusible(Kernel::Conv(_)) => LONG,
            _ => LONGEST,
        };
        let loses_little = self.outputs.len() - self.outputs_before_barrier >= since_barrier;
        let has_many_inputs = self.counted.len() - self.inputs_before_barrier >= MOST_INPUTS;
        (loses_little && self.amount().reaches(Amount { results, ..FULL }))
            || (has_many_inputs && self.amount().reaches(FULL))
    }
}
