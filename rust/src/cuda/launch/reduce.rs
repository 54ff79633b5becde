//! Reductions.

use super::channels::{ChannelPass, ChannelPlan};
use super::fold::{FoldPlan, fold};
use super::map::{MapInput, copy};
use super::transpose;
use crate::backend::{Axes, Axis, Reduction, View, ViewMut};
use crate::base::{DType, Result};
use crate::cuda::array::{DeviceArray, Loops};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, THREADS, c_type, declared_in};

#[repr(C)]
struct ReduceArgs {
    plan: FoldPlan,
    kept: Loops<2>,
    reduced: Loops<1>,
    input: u64,
    output: u64,
}

declared_in!("reduce.cu": ReduceArgs);

#[repr(C)]
struct ColumnSumsArgs {
    plan: ChannelPlan,
    places: Loops<1>,
    input: u64,
    output: u64,
}

declared_in!("column_sums.cu": ColumnSumsArgs);

/// So few partial sums are added one after the other, on their way into another layout.
const FEW_SPLITS: usize = 16;
/// What `sum_splits` costs for each partial sum, with the whole GPU at work. It was fitted
/// with the cycles of `hopper/tiles.rs`.
pub const PARTIAL_SUM_CYCLES: f64 = 0.004;

impl Gpu {
    pub fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()> {
        reduce(self, op, &input.into(), &output.into())
    }

    /// The axis is the one that the output lacks.
    pub fn arg_extreme(
        &self,
        largest: bool,
        input: View,
        _axis: usize,
        output: ViewMut,
    ) -> Result<()> {
        run(self, if largest { "ArgMax" } else { "ArgMin" }, &input.into(), &output.into())
    }
}

/// The output may have any strides.
pub fn reduce(gpu: &Gpu, op: Reduction, input: &DeviceArray, output: &DeviceArray) -> Result<()> {
    let rule = match op {
        Reduction::Sum => "Sum",
        Reduction::SumSquares => "SumSquares",
        Reduction::Prod => "Prod",
        Reduction::Max => "Max",
        Reduction::Min => "Min",
    };
    run(gpu, rule, input, output)
}

/// Has `write` leave `splits` contiguous partial sums at an address, and adds them into `output`.
/// They have the dtype that `output` is computed in.
pub fn sum_splits(
    gpu: &Gpu,
    splits: usize,
    output: &DeviceArray,
    write: impl FnOnce(u64) -> Result<()>,
) -> Result<()> {
    let dtype = output.dtype.widened();
    if splits == 1
        && dtype == output.dtype
        && output.is_contiguous()
        && output.address.is_multiple_of(16)
    {
        return write(output.address);
    }
    let partial = gpu.scratch(dtype, &[&[splits], &*output.shape].concat())?;
    write(partial.address)?;
    let first = partial.strided(&output.shape, &partial.strides[1..]);
    if splits == 1 {
        return copy(gpu, MapInput::Array(first), output);
    }
    if splits <= FEW_SPLITS && transpose::try_copy(gpu, &first, splits, output)? {
        return Ok(());
    }
    let total =
        output.strided(&[&[1], &*output.shape].concat(), &[&[0], &*output.strides].concat());
    reduce(gpu, Reduction::Sum, &partial, &total)
}

fn run(gpu: &Gpu, rule: &str, input: &DeviceArray, output: &DeviceArray) -> Result<()> {
    let axes = |keep: bool| (0..input.shape.len()).filter(move |&i| (output.shape[i] != 1) == keep);
    let kept =
        Axes::merged(axes(true).map(|i| Axis {
            size: input.shape[i],
            strides: [input.strides[i], output.strides[i]],
        }));
    let reduced = Axes::merged(
        axes(false).map(|i| Axis { size: input.shape[i], strides: [input.strides[i]] }),
    );
    if let Some(shape) = matrices(&kept, &reduced)
        && rule == "Sum"
        && input.dtype.is_float()
    {
        return column_sums(gpu, input, shape, &kept, output);
    }
    let adjacent = match (kept.first(), reduced.first()) {
        (Some(kept), Some(reduced)) => reduced.strides[0] < kept.strides[0],
        _ => true,
    };
    let kernel = Kernel::new("reduce")
        .of(if input.dtype.is_float() { input.dtype.widened() } else { DType::I64 })
        .define("IN", c_type(input.dtype))
        .define("OUT", c_type(output.dtype))
        .define("RULE", rule);
    let sizes = [kept.count(), reduced.count()];
    let (kept, reduced) = (Loops::new(&kept)?, Loops::new(&reduced)?);
    let (input, output) = (input.address, output.address);
    fold(gpu, &kernel, sizes, 16, adjacent, |plan| ReduceArgs {
        plan,
        kept,
        reduced,
        input,
        output,
    })
}

/// If the input is a dense stack of matrices with a column for each of several outputs, its shape.
fn matrices(kept: &Axes<2>, reduced: &Axes<1>) -> Option<[usize; 3]> {
    let [rows] = **reduced else { return None };
    let (columns, mut span) = (rows.strides[0], 1);
    for axis in kept.iter() {
        if axis.strides[0] != span {
            return None;
        }
        span *= axis.size;
        // The rows lie between the axes of the columns and those of the stack.
        if span == columns {
            span *= rows.size;
        }
    }
    let is_dense = columns > 1 && span == kept.count() * rows.size;
    // A block takes part of one matrix, so many small ones would leave most threads idle.
    (is_dense && (kept.count() == columns || rows.size * columns >= 4 * THREADS))
        .then(|| [kept.count() / columns, rows.size, columns])
}

fn column_sums(
    gpu: &Gpu,
    input: &DeviceArray,
    shape: [usize; 3],
    kept: &Axes<2>,
    output: &DeviceArray,
) -> Result<()> {
    let mut places = Axes::default();
    for axis in kept.iter().rev() {
        places.nest(Axis { size: axis.size, strides: [axis.strides[1]] });
    }
    let places = Loops::new(&places)?;
    let kernel = Kernel::new("column_sums").define("OUT", c_type(output.dtype));
    let (stack, input, output) = ((input.dtype, shape), input.address, output.address);
    ChannelPass::stacked(gpu, kernel, stack, 1, &[input]).sum(1, |plan| ColumnSumsArgs {
        plan,
        places,
        input,
        output,
    })
}
