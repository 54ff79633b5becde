//! Weighted sums of rows and of columns.

use crate::backend::{self, View, ViewMut};
use crate::base::Result;
use crate::cuda::array::{Divider, address, is_aligned, longest_pack};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct Taps {
    tables: [u64; 3],
    outputs: Divider,
    inputs: usize,
}

#[repr(C)]
struct BlendArgs {
    input: u64,
    output: u64,
    down: Taps,
    along: Taps,
    packs: Divider,
    count: usize,
}

declared_in!("blend.cu": BlendArgs);

impl Gpu {
    pub fn blend(
        &self,
        taps: [Option<backend::Taps>; 2],
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        let (dtype, inner) = (input.dtype(), input.shape()[3]);
        let fits = |lanes: usize| {
            inner.is_multiple_of(lanes)
                && [input, *output].iter().all(|view| is_aligned(address(view), dtype, lanes))
        };
        let lanes = longest_pack(dtype, fits);
        let tables =
            |taps: backend::Taps| [taps.starts, taps.sources, taps.weights].map(|t| address(&t));
        let [down, along] = [0, 1].map(|axis| Taps {
            tables: taps[axis].map_or([0; 3], tables),
            outputs: Divider::new(output.shape()[1 + axis]),
            inputs: input.shape()[1 + axis],
        });
        let args = BlendArgs {
            input: address(&input),
            output: address(&output),
            down,
            along,
            packs: Divider::new(inner / lanes),
            count: output.numel() / lanes,
        };
        let kernel = Kernel::new("blend").storing(dtype).define("VEC", lanes);
        self.launch_over(&kernel, args.count, &args)
    }
}
