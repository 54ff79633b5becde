//! Softmax and its gradient.

use crate::backend::{View, ViewMut};
use crate::base::Result;
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, THREADS, declared_in};

#[repr(C)]
struct SoftmaxArgs {
    values: u64,
    gradient: u64,
    result: u64,
    rows: usize,
    length: usize,
    lanes: usize,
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
    let kernel = Kernel::new(function).storing(values.dtype()).define("LOG", log);
    let (rows, lanes) =
        (values.numel() / length, length.div_ceil(4).next_power_of_two().min(THREADS));
    let (values, gradient, result) =
        (address(&values), address_or_null(gradient.as_ref()), address(&result));
    gpu.launch_over(
        &kernel,
        rows * lanes,
        &SoftmaxArgs { values, gradient, result, rows, length, lanes },
    )
}
