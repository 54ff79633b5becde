//! Matrix products. As in PyTorch, float32 keeps its full precision, so only bfloat16 gets the
//! tensor cores.

use super::hopper::HopperMatmul;
use super::product::{Access, Product, ProductLaunch, ProductPlan, chunk};
use super::reduce::sum_splits;
use crate::backend::{View, ViewMut};
use crate::base::{DType, Result};
use crate::cuda::array::{address, address_or_null, is_aligned};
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

/// A stack of matrices, along the stack, the rows of A or the columns of B, and the depth.
struct MatrixStack<'a> {
    view: View<'a>,
    sizes: [usize; 3],
    strides: [usize; 3],
}

impl<'a> MatrixStack<'a> {
    fn new(view: View<'a>, axes: [usize; 3]) -> Self {
        let [sizes, strides] = [view.shape(), view.strides()].map(|dims| axes.map(|i| dims[i]));
        Self { view, sizes, strides }
    }

    fn is_along_depth(&self) -> bool {
        self.strides[2] <= self.strides[1]
    }

    fn chunk(&self) -> usize {
        let [near, far] = if self.is_along_depth() { [2, 1] } else { [1, 2] };
        let step = |axis: usize| if self.sizes[axis] > 1 { self.strides[axis] } else { 0 };
        let run = if self.strides[near] == 1 { self.sizes[near] } else { 1 };
        chunk(address(&self.view), self.view.dtype(), &[run, step(0), step(far)])
    }
}

impl Gpu {
    pub fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()> {
        if let Some(product) = HopperMatmul::plan(self, a, b, *output) {
            return product.run(self, address_or_null(bias.as_ref()));
        }
        let operands = [MatrixStack::new(a, [0, 1, 2]), MatrixStack::new(b, [0, 2, 1])];
        let ([slices, rows, depth], columns) = (operands[0].sizes, operands[1].sizes[1]);
        let (dtype, narrow) = (a.dtype(), a.span().max(b.span()) < 1 << 31);
        let along_depth = operands.each_ref().map(MatrixStack::is_along_depth);
        let tensor_cores = dtype == DType::BF16 && self.properties.capability >= (8, 0) && narrow;
        let access = Access {
            along_depth,
            chunks: operands.each_ref().map(MatrixStack::chunk),
            pairs: columns.is_multiple_of(2) && is_aligned(address(&output), dtype, 2),
        };
        let product = Product {
            dtype,
            slices,
            rows,
            columns,
            depth,
            narrow,
            splittable: true,
            is_strided: true,
            tensor_cores,
            access,
        };
        let ProductLaunch { kernel, blocks, splits, plan } = product.plan(self, "matmul")?;
        let is_partial = splits > 1 || dtype != DType::BF16;
        let kernel = kernel
            .define("A_DEEP", along_depth[0])
            .define("B_DEEP", along_depth[1])
            .define("PARTIAL", is_partial);
        let (a, b, bias) = (address(&a), address(&b), address_or_null(bias.as_ref()));
        let strides = operands.map(|operand| operand.strides);
        let write = |output| {
            self.launch(&kernel, blocks, &MatmulArgs { plan, a, b, bias, output, strides, depth })
        };
        if is_partial {
            sum_splits(self, splits, &output.into(), write)
        } else {
            write(address(&output))
        }
    }
}
