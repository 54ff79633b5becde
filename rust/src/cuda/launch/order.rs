//! Running sums, sorting and reversal, along the rows of contiguous arrays.

use crate::backend::{View, ViewMut};
use crate::base::{DType, Result};
use crate::cuda::array::{DeviceArray, Divider, address};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, c_type, declared_in};

#[derive(Clone, Copy)]
#[repr(C)]
struct CumsumArgs {
    input: u64,
    before: u64,
    totals: u64,
    output: u64,
    count: usize,
    length: usize,
    span: usize,
    segments: Divider,
}

#[repr(C)]
struct MergeArgs {
    input: u64,
    from: u64,
    to: u64,
    count: usize,
    width: usize,
    descending: u64,
    length: Divider,
}

#[repr(C)]
struct FlipArgs {
    input: u64,
    output: u64,
    count: usize,
    length: Divider,
    run: Divider,
}

declared_in!("order.cu": CumsumArgs, MergeArgs, FlipArgs);

impl Gpu {
    pub fn cumsum(&self, input: View, output: ViewMut) -> Result<()> {
        cumsum(self, &input.into(), &output.into())
    }

    pub fn arg_sort(&self, descending: bool, _: usize, input: View, output: ViewMut) -> Result<()> {
        arg_sort(self, descending, &input.into(), &output.into())
    }

    pub fn flip(&self, input: View, output: ViewMut) -> Result<()> {
        let ((kernel, ..), count) = (prepare("flip", &input.into()), input.numel());
        let [length, run] = [1, 2].map(|axis| Divider::new(input.shape()[axis]));
        let (input, output) = (address(&input), address(&output));
        self.launch_over(&kernel, count, &FlipArgs { input, output, count, length, run })
    }
}

/// The kernel, the type that it computes in, and the length of a row.
fn prepare(function: &'static str, input: &DeviceArray) -> (Kernel, DType, usize) {
    let wide = if input.dtype.is_float() { DType::F64 } else { DType::I64 };
    let kernel = Kernel::new(function).of(wide).define("IN", c_type(input.dtype));
    (kernel, wide, input.shape.last().copied().unwrap_or(1))
}

/// The output may be the input.
pub fn cumsum(gpu: &Gpu, input: &DeviceArray, output: &DeviceArray) -> Result<()> {
    const SPAN: usize = 32;
    let (kernel, wide, length) = prepare("cumsum", input);
    let (rows, segments) = (input.numel() / length, length.div_ceil(SPAN));
    let args = CumsumArgs {
        input: input.address,
        before: 0,
        totals: 0,
        output: output.address,
        count: rows * segments,
        length,
        span: SPAN,
        segments: Divider::new(segments),
    };
    if segments == 1 {
        return gpu.launch_over(&kernel, args.count, &args);
    }
    let totals = gpu.scratch(wide, &[rows, segments])?;
    gpu.launch_over(
        &kernel,
        args.count,
        &CumsumArgs { totals: totals.address, output: 0, ..args },
    )?;
    cumsum(gpu, &totals, &totals)?;
    gpu.launch_over(&kernel, args.count, &CumsumArgs { before: totals.address, ..args })
}

pub fn arg_sort(
    gpu: &Gpu,
    descending: bool,
    input: &DeviceArray,
    output: &DeviceArray,
) -> Result<()> {
    let (kernel, _, length) = prepare("merge_runs", input);
    let (count, spare) = (input.numel(), gpu.scratch(DType::I64, &input.shape)?);
    let (rounds, mut from) = (length.next_power_of_two().ilog2().max(1), 0);
    for round in 0..rounds {
        let to = if (rounds - round) % 2 == 1 { output.address } else { spare.address };
        let (width, descending, length) = (1 << round, descending.into(), Divider::new(length));
        let args = MergeArgs { input: input.address, from, to, count, width, descending, length };
        gpu.launch_over(&kernel, count, &args)?;
        from = to;
    }
    Ok(())
}
