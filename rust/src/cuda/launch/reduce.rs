//! Reductions.

use super::fold::{FoldPlan, fold};
use crate::backend::{Axes, Axis, Reduction, View, ViewMut};
use crate::base::{DType, Result};
use crate::cuda::array::{Array, Loops};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, c_type, declared_in};

#[repr(C)]
struct ReduceArgs {
    plan: FoldPlan,
    kept: Loops<2>,
    reduced: Loops<1>,
    input: u64,
    output: u64,
}

declared_in!("reduce.cu": ReduceArgs);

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
pub fn reduce(gpu: &Gpu, op: Reduction, input: &Array, output: &Array) -> Result<()> {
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
    output: &Array,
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
    let total =
        output.strided(&[&[1], &*output.shape].concat(), &[&[0], &*output.strides].concat());
    reduce(gpu, Reduction::Sum, &partial, &total)
}

fn run(gpu: &Gpu, rule: &str, input: &Array, output: &Array) -> Result<()> {
    let axes = |keep: bool| (0..input.shape.len()).filter(move |&i| (output.shape[i] != 1) == keep);
    let kept =
        Axes::merged(axes(true).map(|i| Axis {
            size: input.shape[i],
            strides: [input.strides[i], output.strides[i]],
        }));
    let reduced = Axes::merged(
        axes(false).map(|i| Axis { size: input.shape[i], strides: [input.strides[i]] }),
    );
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
