//! Plans the kernels that are built on `cuda/rows.cuh`.

use crate::base::{DType, Result};
use crate::cuda::array::row_pack;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs, THREADS};

/// The vectors that a thread takes of a row, unless that is long.
const USUAL_SHARE: usize = 4;

#[repr(C)]
pub struct RowPlan {
    rows: usize,
    length: usize,
    lanes: usize,
}

/// Launches a kernel over dense matrices. `addresses` are all that it uses as vectors.
pub fn launch_over_rows<A: KernelArgs>(
    gpu: &Gpu,
    kernel: Kernel,
    (dtype, [rows, length]): (DType, [usize; 2]),
    addresses: &[u64],
    args: impl FnOnce(RowPlan) -> A,
) -> Result<()> {
    let vector = row_pack(dtype, length, addresses);
    let lanes = length.div_ceil(USUAL_SHARE * vector).next_power_of_two().min(THREADS);
    let kernel = kernel.storing(dtype).define("VEC", vector).resident(4);
    gpu.launch_over(&kernel, rows * lanes, &args(RowPlan { rows, length, lanes }))
}
