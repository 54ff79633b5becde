//! Plans the passes of the kernels that are built on `cuda/fold.cuh`.

use crate::base::{DType, Result};
use crate::cuda::gpu::{Gpu, Scratch};
use crate::cuda::jit::{Kernel, KernelArgs, THREADS};

/// The most items that a thread folds, in four chains. It bounds the rounding error of a sum.
const LONGEST_RUN: usize = 256;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct FoldPlan {
    outputs: usize,
    length: usize,
    splits: usize,
    span: usize,
    lanes: u32,
    gap: u32,
    /// Those to read, and those to write.
    pub states: [u64; 2],
}

/// Folds `length` items into each output. If they are `adjacent` in memory, neighbouring threads
/// share an output; otherwise neighbouring outputs are. A `State` has at most `state_bytes`.
pub fn fold<A: KernelArgs>(
    gpu: &Gpu,
    kernel: &Kernel,
    [outputs, mut length]: [usize; 2],
    state_bytes: usize,
    mut adjacent: bool,
    args: impl Fn(FoldPlan) -> A,
) -> Result<()> {
    let mut partial: Option<Scratch> = None;
    loop {
        let most = if adjacent { THREADS } else { THREADS / outputs.next_power_of_two().min(32) };
        let lanes = length.div_ceil(if adjacent { 4 } else { 16 }).next_power_of_two().min(most);
        let (width, runs) = (THREADS / lanes, length.div_ceil(lanes));
        let tiles = outputs.div_ceil(width);
        let splits =
            (2 * gpu.full_load()).div_ceil(tiles).min(runs / 16).max(runs.div_ceil(LONGEST_RUN));
        let states = (splits > 1)
            .then(|| gpu.scratch(DType::U8, &[outputs, splits, state_bytes]))
            .transpose()?;
        let addresses = [&partial, &states].map(|states| states.as_ref().map_or(0, |s| s.address));
        let (span, gap) = (runs.div_ceil(splits) * lanes, if adjacent { 1 } else { width as u32 });
        let plan =
            FoldPlan { outputs, length, splits, span, lanes: lanes as u32, gap, states: addresses };
        gpu.launch(kernel, tiles * splits, &args(plan))?;
        if states.is_none() {
            return Ok(());
        }
        (partial, length, adjacent) = (states, splits, true);
    }
}
