//! Layer normalisation, which is a group norm with one position and one group.

use super::rows::{RowPlan, launch_over_rows};
use crate::backend::{Normalization, View};
use crate::base::Result;
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

/// A row has one block, so longer ones would leave the cache, or most of the GPU idle.
const LONGEST_ROW: usize = 1 << 14;

#[repr(C)]
struct LayerArgs {
    plan: RowPlan,
    operands: [u64; 3],
    statistics: [u64; 2],
    result: u64,
    eps: f64,
}

declared_in!("layer_norm.cu": LayerArgs);

/// For activations of `(samples, positions, groups, members)`.
pub fn suits(input: &View) -> bool {
    matches!(input.shape(), [_, 1, 1, ..=LONGEST_ROW])
}

pub fn forward(gpu: &Gpu, input: View, norm: Normalization, eps: f64, output: View) -> Result<()> {
    run(gpu, "layer_norm", (input, norm, eps), norm.bias, output)
}

pub fn input_grad(
    gpu: &Gpu,
    input: View,
    norm: Normalization,
    grad_output: View,
    grad_input: View,
) -> Result<()> {
    run(gpu, "layer_norm_grad", (input, norm, 0.0), Some(grad_output), grad_input)
}

fn run(
    gpu: &Gpu,
    function: &'static str,
    (input, norm, eps): (View, Normalization, f64),
    other: Option<View>,
    result: View,
) -> Result<()> {
    let matrix = (input.dtype(), [input.shape()[0], input.shape()[3]]);
    let vectors = [Some(input), norm.weight, other, Some(result)];
    let vectors @ [input, weight, other, result] =
        vectors.map(|view| address_or_null(view.as_ref()));
    launch_over_rows(gpu, Kernel::new(function), matrix, &vectors, |plan| LayerArgs {
        plan,
        operands: [input, weight, other],
        statistics: [&norm.mean, &norm.inv_std].map(address),
        result,
        eps,
    })
}
