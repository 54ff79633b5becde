//! Response normalisation and its gradient.

use crate::backend::{ResponseNorm, View, ViewMut};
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

impl Gpu {
    pub fn response_norm(
        &self,
        norm: &ResponseNorm,
        input: View,
        grad_output: Option<View>,
        result: ViewMut,
    ) -> Result<()> {
        let (dtype, count) = (input.dtype(), input.numel());
        let terms = grad_output.map(|_| self.scratch(dtype, &[count])).transpose()?;
        let args = ResponseNormArgs {
            input: address(&input),
            gradient: address_or_null(grad_output.as_ref()),
            terms: terms.as_ref().map_or(0, |terms| terms.address),
            result: address(&result),
            count,
            size: norm.size,
            sizes: [norm.inner, norm.height, norm.width].map(Divider::new),
            reach: [norm.height, norm.width].map(|side| norm.reach(side)),
            constants: [norm.offset, norm.scale, norm.power],
        };
        let launch = |function| {
            self.launch_over(
                &Kernel::new(function).of(dtype).define("BLOCKED", norm.blocked),
                count,
                &args,
            )
        };
        launch("response_norm")?;
        if grad_output.is_some() { launch("response_norm_neighbours") } else { Ok(()) }
    }
}
