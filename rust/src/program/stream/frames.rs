//! The recent frames of a signal, and views of them.
//!
//! Time is the outermost axis in memory. So any run of frames is dense, and a batch of signals is
//! an image whose height is time and whose width is the batch.

use std::ops::Range;

use crate::base::{DType, Device, Dims, Layout, Result, Spec};
use crate::storage::{Array, Out};
use crate::tensor::Size;

/// A queue of frames, which are numbered from the start of the signal.
pub struct Frames {
    memory: Array,
    /// Elements in a frame.
    pub size: usize,
    /// The frame at the start of the memory.
    first: i64,
    /// Frames before this one are no longer needed.
    pub keep: i64,
    /// How many frames have been computed.
    pub done: i64,
}

/// A value of the graph, as a view of a signal's frames.
#[derive(Clone)]
pub struct Port {
    pub signal: usize,
    pub axis: usize,
    /// Of one frame.
    pub layout: Layout,
}

impl Port {
    /// All of a signal, whose frames have `shape` apart from the time axis.
    pub fn whole(signal: usize, axis: usize, shape: &[usize]) -> Result<Self> {
        let mut shape = Dims::from_slice(shape);
        shape[axis] = 1;
        Ok(Self { signal, axis, layout: Layout::contiguous(&shape)? })
    }

    /// That of its signal.
    pub fn length(&self) -> Size {
        Size::dim(self.signal, 0, 0)
    }
}

impl Frames {
    pub fn new(size: usize, dtype: DType, device: Device) -> Result<Self> {
        let memory = Array::allocate(Spec { layout: Layout::contiguous(&[0])?, dtype, device })?;
        Ok(Self { memory, size, first: 0, keep: 0, done: 0 })
    }

    pub fn clear(&mut self) {
        (self.first, self.keep, self.done) = (0, 0, 0);
    }

    pub fn bytes(&self) -> usize {
        self.memory.storage().bytes()
    }

    pub fn dtype(&self) -> DType {
        self.memory.dtype
    }

    /// Makes room for the frames before `end`. It allocates only for more than it has yet seen.
    pub fn reserve(&mut self, end: i64) -> Result<()> {
        if self.keep == self.done {
            self.first = self.done;
        }
        let (size, room) = (self.size, self.memory.shape()[0]);
        let elements = |from: i64| ((end - from) as usize).saturating_mul(size);
        if elements(self.first) <= room {
            return Ok(());
        }
        // With twice the room, the kept frames never overlap their new place, and seldom move.
        let (kept, needed) = (self.flat(self.keep..self.done), elements(self.keep));
        if needed > room / 2 {
            self.memory = Array::allocate(self.memory.sibling(&[needed.saturating_mul(3)], &[0])?)?;
        }
        self.first = self.keep;
        Out(&self.flat(self.keep..self.done)).copy_from(&kept)
    }

    fn offset(&self, frame: i64) -> usize {
        assert!(frame >= self.first, "a frame is kept for as long as it is needed");
        (frame - self.first) as usize * self.size
    }

    fn flat(&self, frames: Range<i64>) -> Array {
        let (start, end) = (self.offset(frames.start), self.offset(frames.end));
        self.memory.with_layout(self.memory.layout.slice(0, start, end - start, 1))
    }

    /// `count` frames from `first` on, `step` apart, as the value of `port`.
    pub fn strided(&self, port: &Port, first: i64, count: i64, step: i64) -> Array {
        let mut layout = port.layout.clone();
        layout.shape[port.axis] = count as usize;
        layout.strides[port.axis] = step as usize * self.size;
        layout.offset += self.offset(first);
        self.memory.with_layout(layout)
    }

    pub fn view(&self, port: &Port, frames: Range<i64>) -> Array {
        self.strided(port, frames.start, frames.end - frames.start, 1)
    }

    /// Whole frames as a channels-last image `(1, channels, time, rest)`.
    pub fn image(&self, frames: Range<i64>, channels: usize) -> Array {
        let count = (frames.end - frames.start) as usize;
        self.memory.with_layout(Layout {
            shape: [1, channels, count, self.size / channels].into(),
            strides: [count * self.size, 1, self.size, channels].into(),
            offset: self.offset(frames.start),
        })
    }
}
