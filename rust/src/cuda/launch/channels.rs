//! Plans the kernels that are built on `cuda/channels.cuh`.

use crate::base::{DType, Result};
use crate::cuda::array::row_pack;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs, THREADS};

/// The rows that a thread has in flight.
const AT_ONCE: usize = 4;
/// The vectors of a strip. Wider ones leave more partial sums.
const USUAL_WIDTH: usize = 32;
/// The most rows that a thread sums. It bounds the rounding error.
const LONGEST_RUN: usize = 64;

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ChannelPlan {
    rows: usize,
    channels: usize,
    matrices: usize,
    width: u32,
    strips: u32,
    splits: u32,
    finishers: u32,
    pub partial: u64,
}

/// One kernel over dense matrices of the same shape.
pub struct ChannelPass<'a> {
    gpu: &'a Gpu,
    kernel: Kernel,
    plan: ChannelPlan,
}

impl<'a> ChannelPass<'a> {
    /// A thread reads `streams` matrices. `addresses` are all that it uses as vectors.
    pub fn new(
        gpu: &'a Gpu,
        kernel: Kernel,
        (dtype, [rows, channels]): (DType, [usize; 2]),
        streams: usize,
        addresses: &[u64],
    ) -> Self {
        Self::stacked(gpu, kernel, (dtype, [1, rows, channels]), streams, addresses)
    }

    /// For matrices that follow each other in memory, and each have channels of their own.
    pub fn stacked(
        gpu: &'a Gpu,
        kernel: Kernel,
        (dtype, [matrices, rows, channels]): (DType, [usize; 3]),
        streams: usize,
        addresses: &[u64],
    ) -> Self {
        let vector = row_pack(dtype, channels, addresses);
        let vectors = channels / vector;
        // Few rows leave threads to spare for a wider strip.
        let widest = (THREADS / rows.div_ceil(AT_ONCE)).max(USUAL_WIDTH);
        let width = vectors.div_ceil(vectors.div_ceil(widest)).next_multiple_of(2);
        let (width, strips) = (width.min(vectors), vectors.div_ceil(width));
        // So many blocks on each multiprocessor keep up to 64 KB in flight, and spill no register.
        let resident = (4 / streams).min(if vector == 8 { 3 } else { 4 });
        let turns = rows.div_ceil(THREADS / width);
        let wave = (resident * gpu.properties.multiprocessors / (matrices * strips)).max(1);
        let splits =
            turns.div_ceil(LONGEST_RUN).next_multiple_of(wave).min(turns.div_ceil(AT_ONCE));
        let [width, strips, splits] = [width, strips, splits].map(|count| count as u32);
        Self {
            gpu,
            kernel: kernel.storing(dtype).define("VEC", vector).resident(resident),
            plan: ChannelPlan {
                rows,
                channels,
                matrices,
                width,
                strips,
                splits,
                finishers: 0,
                partial: 0,
            },
        }
    }

    pub fn run<A: KernelArgs>(&self, args: impl Fn(ChannelPlan) -> A) -> Result<()> {
        let blocks = self.plan.matrices * self.plan.strips as usize * self.plan.splits as usize;
        self.gpu.launch(&self.kernel, blocks, &args(self.plan))
    }

    /// For a kernel that calls `sum_channels` with that many `sums`.
    pub fn sum<A: KernelArgs>(
        mut self,
        sums: usize,
        args: impl Fn(ChannelPlan) -> A,
    ) -> Result<()> {
        let (splits, channels) =
            (self.plan.splits as usize, self.plan.matrices * self.plan.channels);
        if splits == 1 {
            return self.run(args);
        }
        let partial = self.gpu.scratch(DType::F64, &[splits, sums, channels])?;
        self.plan.partial = partial.address;
        self.run(&args)?;
        let finishers = splits.div_ceil(AT_ONCE).next_power_of_two().min(THREADS / 2);
        let plan = ChannelPlan { finishers: finishers as u32, ..self.plan };
        self.gpu.launch_over(&self.kernel, channels * finishers, &args(plan))
    }
}
