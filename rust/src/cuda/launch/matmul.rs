//! Matrix products. As in PyTorch, they keep the full precision of float32.

use super::product::{Launch, Product, ProductPlan};
use super::reduce::sum_splits;
use crate::backend::View;
use crate::base::Result;
use crate::cuda::array::{address, address_or_null};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::declared_in;

#[repr(C)]
struct MatmulArgs {
    plan: ProductPlan,
    a: u64,
    b: u64,
    bias: u64,
    output: u64,
    strides: [[usize; 3]; 2],
    depth: usize,
}

declared_in!("matmul.cu": MatmulArgs);

pub fn matmul(gpu: &Gpu, a: View, b: View, bias: Option<View>, output: View) -> Result<()> {
    let ([slices, rows, depth], columns) = ([0, 1, 2].map(|axis| a.shape()[axis]), b.shape()[2]);
    let narrow = a.span().max(b.span()) < 1 << 31;
    let dtype = a.dtype();
    let product = Product {
        dtype,
        slices,
        rows,
        columns,
        depth,
        narrow,
        splittable: true,
        tensor_cores: None,
    };
    let Launch { kernel, blocks, splits, plan } = product.plan(gpu, "matmul")?;
    let strides =
        [[0, 1, 2].map(|axis| a.strides()[axis]), [0, 2, 1].map(|axis| b.strides()[axis])];
    let [a_deep, b_deep] = strides.map(|[_, across, deep]| deep <= across);
    let kernel = kernel.define("A_DEEP", a_deep).define("B_DEEP", b_deep);
    let (a, b, bias) = (address(&a), address(&b), address_or_null(bias.as_ref()));
    sum_splits(gpu, splits, &output.into(), |output| {
        gpu.launch(&kernel, blocks, &MatmulArgs { plan, a, b, bias, output, strides, depth })
    })
}
