//! Pooling and its gradients.

use crate::backend::{Divisor, View, ViewMut};
use crate::base::{DType, ParamsPool, Result};
use crate::cuda::array::{Divider, address, address_or_null, is_aligned, longest_pack};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, c_type, declared_in};

#[repr(C)]
struct PoolAxis {
    /// Of the input, the output, the stride and the dilation.
    dividers: [Divider; 4],
    kernel: usize,
    padding: usize,
    adaptive: u64,
}

#[repr(C)]
struct PoolArgs {
    source: u64,
    target: u64,
    winners: u64,
    axes: [PoolAxis; 2],
    packs: Divider,
    count: usize,
    fixed_divisor: i64,
    with_padding: u64,
}

declared_in!("pool.cu": PoolArgs);

impl Gpu {
    pub fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()> {
        pool(self, params, Pool::Max(winners.as_deref().copied()), false, input, *output)
    }

    pub fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        pool(self, params, Pool::Max(Some(winners)), true, grad_output, *grad_input)
    }

    pub fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        transposed: bool,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        pool(self, params, Pool::Average(divisor), transposed, input, *output)
    }
}

#[derive(Clone, Copy)]
enum Pool<'a> {
    /// With the winners, if any.
    Max(Option<View<'a>>),
    Average(Divisor),
}

/// The `backward` pass reads the output's gradient and writes the input's.
fn pool(
    gpu: &Gpu,
    params: &ParamsPool,
    pool: Pool,
    backward: bool,
    source: View,
    target: View,
) -> Result<()> {
    let (functions, winners, divisor) = match pool {
        Pool::Max(winners) => (["max_pool", "max_pool_grad"], winners, Divisor::Inside),
        Pool::Average(divisor) => (["avg_pool", "avg_pool_grad"], None, divisor),
    };
    let fits = |lanes: usize| {
        let mut views = [source, target].into_iter().chain(winners);
        params.channels.is_multiple_of(lanes)
            && views.all(|view| is_aligned(address(&view), view.dtype(), lanes))
    };
    let lanes = longest_pack(source.dtype(), fits);
    // Small windows are compiled in, since the arithmetic of any window costs more than its loads.
    let [height, width] = params.axes.map(|axis| match axis.stride {
        Some(stride) if axis.kernel.max(stride) <= 4 && axis.dilation == 1 => [axis.kernel, stride],
        _ => [0; 2],
    });
    let is_narrow = height[0].min(width[0]) > 0 && source.numel().max(target.numel()) < 1 << 30;
    let kernel = Kernel::new(functions[usize::from(backward)])
        .storing(source.dtype())
        .define("INDEX", if is_narrow { "int" } else { "i64" })
        .define("HEIGHT", format_args!("{}, {}", height[0], height[1]))
        .define("WIDTH", format_args!("{}, {}", width[0], width[1]))
        .define("VEC", lanes)
        .define("WINNER", c_type(winners.map_or(DType::U8, |winners| winners.dtype())));
    let args = PoolArgs {
        source: address(&source),
        target: address(&target),
        winners: address_or_null(winners.as_ref()),
        axes: params.axes.map(|axis| PoolAxis {
            dividers: [axis.input, axis.output, axis.stride.unwrap_or(1), axis.dilation]
                .map(Divider::new),
            kernel: axis.kernel,
            padding: axis.padding,
            adaptive: axis.stride.is_none().into(),
        }),
        packs: Divider::new(params.channels / lanes),
        count: target.numel() / lanes,
        fixed_divisor: if let Divisor::Fixed(divisor) = divisor { divisor } else { 0 },
        with_padding: (divisor == Divisor::Padded).into(),
    };
    gpu.launch_over(&kernel, args.count, &args)
}
