//! The CPU backend.

mod blend;
mod chain;
mod composites;
mod conv;
mod ctc;
mod exact;
mod flip;
mod float_mode;
mod fold;
mod formulas;
mod fourier;
mod gemm;
mod grid;
mod host;
mod index;
mod isa;
mod local;
pub mod lookahead;
mod map;
mod math;
mod memory;
mod norm;
mod number;
mod optim;
mod order;
mod pool;
mod random;
mod recurrent;
mod reduce;
mod response_norm;
mod scratch;
mod simd;
mod softmax;
pub mod stream;
mod team;
#[cfg(test)]
mod tests;
mod threads;
mod tile;
mod tiling;
mod waves;

pub use gemm::ACTIVATIONS;
pub use isa::Isa;
pub use memory::{Block, release_spare_memory};
pub use scratch::Scratch;
#[cfg(test)]
pub use simd::testing;
pub use team::{Parallel, Team};
pub use threads::{
    Errand, finish_errands, finish_errands_except, for_each, for_each_large, num_threads,
    set_num_threads, share,
};

/// The host. Each family's file adds its kernels as methods.
pub struct Cpu;
