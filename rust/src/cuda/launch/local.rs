//! The three passes of locally connected filtering. They keep the full precision of float32.

use super::product::{Launch, Product, ProductPlan};
use crate::backend::{View, ViewMut};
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
    pub fn local_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        output: ViewMut,
    ) -> Result<()> {
        run(self, Pass::Forward, params, [input, weight, *output])
    }

    pub fn local_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        run(self, Pass::InputGrad, params, [*grad_input, weight, grad_output])
    }

    pub fn local_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
    ) -> Result<()> {
        run(self, Pass::WeightGrad, params, [input, *grad_weight, grad_output])
    }
}

/// Which of the three tensors is written.
enum Pass {
    Forward,
    InputGrad,
    WeightGrad,
}

fn run(gpu: &Gpu, pass: Pass, params: &ParamsConv2D, [x, w, y]: [View; 3]) -> Result<()> {
    let counts @ [batch, channels, filters] =
        [params.batch(), params.in_channels(), params.out_channels()];
    let [down, along] = params.axes();
    let (positions, taps) = (down.output * along.output, down.kernel * along.kernel);
    let (function, operands, [slices, rows, columns, depth]) = match pass {
        Pass::Forward => ("local_forward", [x, w, y], [positions, batch, filters, channels * taps]),
        Pass::InputGrad => (
            "local_input_grad",
            [y, w, x],
            [down.input * along.input, batch, channels, taps * filters],
        ),
        Pass::WeightGrad => {
            ("local_weight_grad", [y, x, w], [positions, filters, channels * taps, batch])
        }
    };
    let product = Product {
        dtype: x.dtype(),
        slices,
        rows,
        columns,
        depth,
        narrow: operands.iter().all(|view| view.span() < 1 << 31),
        splittable: false,
        tensor_cores: None,
    };
    let Launch { kernel, blocks, plan, .. } = product.plan(gpu, function)?;
    let sizes = [down, along].map(|a| [a.input, a.output, a.kernel, a.stride, a.padding[0]]);
    let args = LocalArgs {
        plan,
        addresses: operands.each_ref().map(address),
        counts,
        axes: std::array::from_fn(|field| sizes.map(|axis| axis[field])),
        weight_steps: [0, 1, 2].map(|axis| w.strides()[axis]),
    };
    gpu.launch(&kernel, blocks, &args)
}
