//! The kernels of streams, which are set up once for frames of one shape and then run on any
//! number of frames.
//!
//! A run allocates nothing, takes no lock and touches no thread-local, unless it fails or is
//! allowed to use the thread pool. The bits of a frame do not depend on the frames that share its
//! run.
#![allow(unsafe_code)]

mod filter;
mod grid;
mod lines;
mod lookup;
mod map;
mod recurrent;
mod spectrum;

use std::ops::Range;

pub use filter::{Filter, FilterAxis, Geometry, Weights};
pub use grid::grid_sample;
pub use lines::{arg_extreme, arg_sort, cumsum, reduce, running_sum};
pub use lookup::{Direction, lookup};
pub use map::{Map, transfer_frames};
pub use recurrent::{Steps, recurrence};
pub use spectrum::fourier;

pub use super::float_mode::flush_subnormals;
use crate::base::Result;

/// The most inputs that a kernel takes.
pub const MAX_INPUTS: usize = super::formulas::MAX_INPUTS;

/// Evenly spaced frames. An operand that is the same for all frames has step 0.
#[derive(Clone, Copy)]
pub struct Frames {
    pub address: *mut u8,
    /// In elements.
    pub step: usize,
}

// SAFETY: only unsafe functions use the address, and their callers answer for who has the memory.
unsafe impl Send for Frames {}
// SAFETY: as above.
unsafe impl Sync for Frames {}

impl Frames {
    pub const NONE: Self = Self { address: std::ptr::null_mut(), step: 0 };

    #[inline(always)]
    fn at<T>(self, frame: usize) -> *mut T {
        self.address.cast::<T>().wrapping_add(frame * self.step)
    }

    /// # Safety
    /// The frame must have `len` adjacent elements, which nothing writes meanwhile.
    #[inline(always)]
    unsafe fn read<'a, T>(self, frame: usize, len: usize) -> &'a [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts(self.at(frame), len) }
    }

    /// # Safety
    /// The frame must have `len` adjacent elements, which nothing else uses meanwhile.
    #[inline(always)]
    unsafe fn write<'a, T>(self, frame: usize, len: usize) -> &'a mut [T] {
        // SAFETY: the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.at(frame), len) }
    }
}

/// One run of a kernel.
pub struct Call {
    /// The numbers of the frames to compute. There is at least one.
    pub frames: Range<i64>,
    /// The numbers of the frames that the first input has. Only a filter needs them.
    pub window: Range<i64>,
    pub inputs: [Frames; MAX_INPUTS],
    pub output: Frames,
    /// Aligned to a cache line.
    pub workspace: *mut u8,
    pub may_use_pool: bool,
}

impl Call {
    #[inline(always)]
    fn count(&self) -> usize {
        (self.frames.end - self.frames.start) as usize
    }
}

/// A computation on frames.
pub trait Kernel: Send + Sync {
    /// How many bytes it needs besides its operands.
    fn workspace(&self) -> usize {
        0
    }

    /// # Safety
    /// Each operand must have its frames, in the layout and dtype that the kernel was set up for.
    /// The output, the workspace and any states must overlap nothing else, and be the caller's
    /// alone.
    unsafe fn run(&self, call: &Call) -> Result<()>;
}
