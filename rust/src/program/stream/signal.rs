//! What a model becomes: signals, and the tasks that compute their frames.

use super::timing::Timing;
use crate::base::{DType, Layout, Result};
use crate::cpu::stream::{Call, Kernel};
use crate::storage::Array;

/// Where the elements of a value are.
#[derive(Clone)]
pub enum Home {
    /// In the frames of this signal.
    Signal(usize),
    /// In the storage of a constant.
    Fixed(Array),
}

/// A value of the graph, as a view of each frame.
#[derive(Clone)]
pub struct Port {
    pub home: Home,
    /// Where time is, with size 1. Without it, the value is the same for all frames.
    pub axis: Option<usize>,
    pub layout: Layout,
    pub dtype: DType,
}

impl Port {
    pub fn fixed(array: &Array) -> Result<Self> {
        array.materialize()?;
        let (layout, dtype) = (array.layout.clone(), array.dtype);
        Ok(Self { home: Home::Fixed(array.clone()), axis: None, layout, dtype })
    }

    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout, ..self.clone() }
    }

    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub fn constant(&self) -> Option<Array> {
        let Home::Fixed(array) = &self.home else { return None };
        Some(array.with_layout(self.layout.clone()))
    }

    /// Its signal, if that runs along time.
    pub fn running(&self) -> Option<usize> {
        if let (Home::Signal(signal), Some(_)) = (&self.home, self.axis) {
            Some(*signal)
        } else {
            None
        }
    }
}

/// Computes frames from arrays that have them along a new first axis. Of the call, only the
/// numbers of the frames count.
pub type Launch = dyn Fn(&[Array], &Array, &Call) -> Result<()> + Send + Sync;

pub enum Routine {
    Cpu(Box<dyn Kernel>),
    /// Ordinary ops, which is how a GPU streams.
    Ops(Box<Launch>),
}

/// Fills some or all of each frame of a signal.
pub struct Task {
    pub inputs: Vec<Port>,
    pub output: Layout,
    pub routine: Routine,
}

/// How the tasks of a signal read their first input. They read any others at the frames that they
/// compute.
pub enum Work {
    /// Likewise. Inputs and states have no tasks.
    Aligned(Vec<Task>),
    /// From the first frame that the timing names for each of their own.
    Pick(Task),
    /// Each of its frames gives this many.
    Unpack(Task, i64),
    /// All that the timing names, as far as it exists.
    Filter(Task),
    /// It is copied between two edges.
    Pad(Task, Edges),
}

pub enum Edges {
    /// Each is a copy of other frames, with the elements from one of those to the next.
    Given(Box<[Option<(Task, usize)>; 2]>),
    Reflect,
    Replicate,
}

pub struct Signal {
    pub timing: Timing,
    /// The running signals that it reads. The timing is for the first, and the others are aligned.
    pub sources: Vec<usize>,
    pub work: Work,
    /// The states that it updates, each with the task that sets it before the first frame.
    pub states: Vec<(usize, Task)>,
    /// The elements in a frame.
    pub size: usize,
    pub dtype: DType,
    /// Whether it has no frames before the first chunk, as it reads a control or is an output.
    pub waits: bool,
    /// The outputs of the model that are views of it.
    pub outputs: Vec<usize>,
    /// The scratch memory for its frames, if they are as a rule used up within their chunk.
    pub slot: Option<usize>,
    /// The source whose memory it uses in place of a slot, which spares it a copy.
    pub lender: Option<usize>,
    /// The signals with a slot that no later one reads.
    pub last_reads: Vec<usize>,
}

impl Work {
    pub fn tasks(&self) -> Vec<&Task> {
        match self {
            Self::Aligned(tasks) => tasks.iter().collect(),
            Self::Pad(task, Edges::Given(edges)) => {
                [task].into_iter().chain(edges.iter().flatten().map(|edge| &edge.0)).collect()
            }
            Self::Pick(task) | Self::Unpack(task, _) | Self::Filter(task) | Self::Pad(task, _) => {
                vec![task]
            }
        }
    }
}

impl Signal {
    pub fn is_held(&self) -> bool {
        matches!(self.timing, Timing::Held)
    }

    pub fn frame_bytes(&self) -> usize {
        self.size * self.dtype.size()
    }

    /// Its source, if it is a run of that one's whole frames.
    pub fn cropped_source(&self, signals: &[Self]) -> Option<usize> {
        let (Timing::Slice { step: 1, .. }, Work::Pick(task), &[source]) =
            (&self.timing, &self.work, &self.sources[..])
        else {
            return None;
        };
        let is_whole = signals[source].size == self.size && signals[source].dtype == self.dtype;
        (is_whole && task.inputs[0].layout.matches(&task.output)).then_some(source)
    }

    /// The sources that are aligned with it, whatever its timing.
    pub fn beside(&self) -> &[usize] {
        self.sources.get(1..).unwrap_or_default()
    }

    /// The length that its timing gives it, from those of the signals before it.
    #[inline(always)]
    pub fn own_length(&self, ticks: i64, lengths: &[i64]) -> Result<i64> {
        self.timing.length(self.sources.first().map_or(ticks, |&first| lengths[first]), lengths)
    }

    #[inline(always)]
    pub fn length(&self, ticks: i64, lengths: &[i64]) -> Result<i64> {
        let own = self.own_length(ticks, lengths)?;
        Ok(self.beside().iter().fold(own, |length, &other| length.min(lengths[other])))
    }

    /// How many frames are settled, from that number for the signals before it.
    #[inline(always)]
    pub fn ready(&self, length: i64, ready: &[i64]) -> i64 {
        let own = self.timing.ready(self.sources.first().map_or(0, |&first| ready[first]), length);
        self.beside().iter().fold(own, |count, &other| count.min(ready[other]))
    }

    /// The first frame of its source number `place` that it needs once `done` are computed.
    #[inline(always)]
    pub fn needs_from(&self, place: usize, done: i64, present: i64) -> i64 {
        if place == 0 { self.timing.needs_from(done, present) } else { done.min(present) }
    }
}
