//! The boundary between ops and devices: what kernels take. They never see a tensor or a graph.
//!
//! A kernel is a method of `Cpu`, whose comment is its contract, and a method of `Gpu` with the
//! same name and parameters. Unless the contract says otherwise:
//! - ops have checked its arguments, and no view is empty;
//! - its views share one dtype, which is a float in all but the *general* kernels: `upload`,
//!   `download`, `copy`, `map`, `reduce`, `arg_extreme`, `cumsum`, `arg_sort`, `gather`, `scatter`
//!   and `random`;
//! - none is `F16` or `BF16`, but in the general kernels (apart from `cumsum`, `random` and a `scatter` that
//!   accumulates), or as `Backend::widens` says;
//! - an output overlaps no input, holds anything on entry, and is written in full;
//! - it gives the same bits on every run, for any number of threads.
//!
//! *Dense* means without gaps or repeats, in some order of the axes; *contiguous* is dense in
//! row-major order, and *channels last* is dense with axis 1 innermost.

mod args;
mod axes;
mod chain;
pub mod ctc;
mod fused;
mod pointwise;
mod recurrence;
mod view;

pub use args::*;
pub use axes::{Axes, Axis};
pub use chain::{Chain, Constant, Link, Term};
pub use fused::{ConvFusion, Held, PackedWeights};
pub(crate) use pointwise::pointwise_table;
pub use pointwise::{Domain, Pointwise};
pub use recurrence::{Cell, Recurrence, RecurrentSizes, SweepGradViews, SweepViews};
pub use view::{Source, View, ViewMut};

/// Memory on some device, given back when this is dropped.
pub trait Memory: Send + Sync {
    /// The first byte. It never moves.
    fn address(&self) -> *mut u8;
}
