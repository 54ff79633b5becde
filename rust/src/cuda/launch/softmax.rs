//! Softmax and its gradient.

use super::rows::{RowPlan, launch_over_rows};
use crate::backend::{View, ViewMut};
use crate::base::Result;
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct SoftmaxArgs {
    plan: RowPlan,
    arrays: [u64; 3],
}

declared_in!("softmax.cu": SoftmaxArgs);

impl Gpu {
    pub fn softmax(&self, log: bool, len: usize, input: View, output: ViewMut) -> Result<()> {
        softmax(self, log, len, input, None, *output)
    }

    pub fn softmax_grad(
        &self,
        log: bool,
        len: usize,
        output: View,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        softmax(self, log, len, output, Some(grad_output), *grad_input)
    }
}

/// With a `gradient` this is the backward pass, and `values` are the forward pass's output.
fn softmax(
    gpu: &Gpu,
    log: bool,
    length: usize,
    values: View,
    gradient: Option<View>,
    result: View,
) -> Result<()> {
    let function = if gradient.is_some() { "softmax_grad" } else { "softmax" };
    let kernel = Kernel::new(function).define("LOG", log);
    let matrix = (values.dtype(), [values.numel() / length, length]);
    let arrays = [address(&values), address_or_null(gradient.as_ref()), address(&result)];
    launch_over_rows(gpu, kernel, matrix, &arrays, |plan| SoftmaxArgs { plan, arrays })
}
