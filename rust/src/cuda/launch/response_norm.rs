//! Response normalisation and its gradient.

use crate::backend::{ResponseNorm, View};
use crate::base::Result;
use crate::cuda::array::{Divider, address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct ResponseNormArgs {
    input: u64,
    gradient: u64,
    terms: u64,
    result: u64,
    count: usize,
    size: usize,
    /// The inner size, the height and the width.
    sizes: [Divider; 3],
    reach: [[usize; 2]; 2],
    /// The offset, the scale and the power.
    constants: [f64; 3],
}

declared_in!("response_norm.cu": ResponseNormArgs);

pub fn response_norm(
    gpu: &Gpu,
    norm: &ResponseNorm,
    input: View,
    gradient: Option<View>,
    result: View,
) -> Result<()> {
    let (dtype, count) = (input.dtype(), input.numel());
    let terms = gradient.map(|_| gpu.scratch(dtype, &[count])).transpose()?;
    let args = ResponseNormArgs {
        input: address(&input),
        gradient: address_or_null(gradient.as_ref()),
        terms: terms.as_ref().map_or(0, |terms| terms.address),
        result: address(&result),
        count,
        size: norm.size,
        sizes: [norm.inner, norm.height, norm.width].map(Divider::new),
        reach: [norm.height, norm.width].map(|side| norm.reach(side)),
        constants: [norm.offset, norm.scale, norm.power],
    };
    let launch = |function| {
        gpu.launch_over(
            &Kernel::new(function).of(dtype).define("BLOCKED", norm.blocked),
            count,
            &args,
        )
    };
    launch("response_norm")?;
    if gradient.is_some() { launch("response_norm_neighbours") } else { Ok(()) }
}
