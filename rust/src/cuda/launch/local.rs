//! The three passes of locally connected filtering. They keep the full precision of float32.

use super::product::{Access, Product, ProductLaunch, ProductPlan};
use crate::backend::{Role, View, ViewMut};
use crate::base::{ParamsConv2D, Result};
use crate::cuda::array::address;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::declared_in;

#[repr(C)]
struct LocalArgs {
    plan: ProductPlan,
    /// The two operands, and the result.
    addresses: [u64; 3],
    /// The batch, the channels and the filters.
    counts: [usize; 3],
    /// The sizes of input, output and kernel, the stride and the padding.
    axes: [[usize; 2]; 5],
    weight_steps: [usize; 3],
}

declared_in!("local.cu": LocalArgs);

impl Gpu {
    pub fn local(
        &self,
        params: &ParamsConv2D,
        role: Role,
        [a, b]: [View; 2],
        result: ViewMut,
    ) -> Result<()> {
        let counts @ [batch, channels, filters] =
            [params.batch(), params.in_channels(), params.out_channels()];
        let [down, along] = params.axes();
        let (positions, taps) = (down.output * along.output, down.kernel * along.kernel);
        let (operands, w) =
            if role == Role::Weight { ([b, a, *result], *result) } else { ([a, b, *result], b) };
        let (function, [slices, rows, columns, depth]) = match role {
            Role::Output => ("local_forward", [positions, batch, filters, channels * taps]),
            Role::Input => {
                ("local_input_grad", [down.input * along.input, batch, channels, taps * filters])
            }
            Role::Weight => ("local_weight_grad", [positions, filters, channels * taps, batch]),
        };
        let product = Product {
            dtype: a.dtype(),
            slices,
            rows,
            columns,
            depth,
            narrow: operands.iter().all(|view| view.span() < 1 << 31),
            splittable: false,
            is_strided: false,
            tensor_cores: false,
            access: Access::SINGLY,
        };
        let ProductLaunch { kernel, blocks, plan, .. } = product.plan(self, function)?;
        let sizes = [down, along].map(|a| [a.input, a.output, a.kernel, a.stride, a.padding[0]]);
        let args = LocalArgs {
            plan,
            addresses: operands.each_ref().map(address),
            counts,
            axes: std::array::from_fn(|field| sizes.map(|axis| axis[field])),
            weight_steps: [0, 1, 2].map(|axis| w.strides()[axis]),
        };
        self.launch(&kernel, blocks, &args)
    }
}
