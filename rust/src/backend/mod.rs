//! The boundary between ops and devices: one trait of kernel families.

mod args;
mod axes;
mod fused;
mod pointwise;
mod view;

pub use args::*;
pub use axes::{Axes, Axis};
pub use fused::{ConvFusion, PackedWeights};
pub(crate) use pointwise::pointwise_table;
pub use pointwise::{Domain, Pointwise};
pub use view::{Source, View, ViewMut};

use crate::base::{DType, ParamsConv2D, ParamsPool, RandomKey, Result};

/// Memory on some device, given back when this is dropped.
pub trait Memory: Send + Sync {
    /// The first byte. It never moves.
    fn address(&self) -> *mut u8;
}

/// The kernels of one device. They never see a tensor or a graph.
///
/// Unless a method says otherwise:
/// - ops have checked its arguments, and no view is empty;
/// - its views share one dtype, which is a float from `matmul` on;
/// - none is `BF16`, but in the kernels from `upload` to `scatter` (if that does not accumulate,
///   and apart from `cumsum`), or as `computes_bfloat16` says;
/// - an output overlaps no input, holds anything on entry, and is written in full;
/// - it gives the same bits on every run, for any number of threads.
///
/// *Dense* means without gaps or repeats, in some order of the axes; *contiguous* is dense in
/// row-major order, and *channels last* is dense with axis 1 innermost.
pub trait Backend: Send + Sync {
    /// Whether the other kernels take `BF16` too, short of those that ops always widen. They
    /// compute in float32 and round each result once. A batch norm's per-channel values are `F32`,
    /// and it rounds before a residual or a clamp just as separate kernels would.
    fn computes_bfloat16(&self) -> bool {
        false
    }

    /// Uninitialised memory, aligned for any dtype. `bytes` may be 0.
    fn allocate(&self, bytes: usize) -> Result<Box<dyn Memory>>;

    /// Copies host bytes into a dense view of the same size.
    fn upload(&self, bytes: &[u8], output: ViewMut) -> Result<()>;

    /// Copies a dense view into host bytes of the same size.
    fn download(&self, input: View, bytes: &mut [u8]) -> Result<()>;

    /// Copies or fills, between any dtypes and strides. Floats become integers by rounding towards
    /// zero, integers narrow by wrapping, and whatever is not zero becomes true.
    fn copy(&self, input: Source, output: ViewMut) -> Result<()>;

    /// Converts the inputs to `compute` (`I64`, or a float, widened), applies `op` and converts to
    /// the output's dtype. Any strides. An input may be the very same view as the output. Integer
    /// division by zero gives zero.
    fn map(&self, op: Pointwise, compute: DType, inputs: &[Source], output: ViewMut) -> Result<()>;

    /// Reduces the axes on which the dense output, of the same rank, has size 1. Any dtype and
    /// input strides. `Bool` and `U8` are summed or multiplied into an `I64` output, and that of
    /// `BF16` may be `F32`. The error of a float sum grows no faster than the logarithm of its length.
    fn reduce(&self, op: Reduction, input: View, output: ViewMut) -> Result<()>;

    /// The `I64` position of the first NaN along `axis`, or else of the first largest or smallest
    /// element. The dense output has size 1 on that axis. Any dtype and input strides.
    fn arg_extreme(&self, largest: bool, input: View, axis: usize, output: ViewMut) -> Result<()>;

    /// Running sums along the last axis of contiguous views: `I64` or floats.
    fn cumsum(&self, input: View, output: ViewMut) -> Result<()>;

    /// The `I64` positions that stably sort the last axis of a contiguous view of any dtype, into
    /// a contiguous output. NaN counts as the largest value. Past the `first` of each row, the
    /// positions may come in any order.
    fn arg_sort(&self, descending: bool, first: usize, input: View, output: ViewMut) -> Result<()>;

    /// `output[.., i, ..] = input[.., index[.., i, ..], ..]` along `axis`, for any dtype and
    /// strides. `index` is `I64`, has the output's shape and is often broadcast. Off that axis the
    /// input has the output's sizes. An index outside `0..size` is an `Index` error, found on the
    /// read that uses it.
    fn gather(&self, input: View, axis: usize, index: View, output: ViewMut) -> Result<()>;

    /// The reverse of `gather`: `index` has the input's shape, and the output keeps what it holds
    /// elsewhere. Repeated indices add up in order if `accumulate`; otherwise the last one wins.
    fn scatter(
        &self,
        input: View,
        axis: usize,
        index: View,
        accumulate: bool,
        output: ViewMut,
    ) -> Result<()>;

    /// Fills a dense output. An element's value depends on the key and its place in memory alone.
    fn random(&self, distribution: Distribution, key: RandomKey, output: ViewMut) -> Result<()>;

    /// `(B, M, K)` times `(B, K, N)`, with any strides, plus a contiguous bias `(N)`, into a
    /// contiguous `(B, M, N)`.
    fn matmul(&self, a: View, b: View, bias: Option<View>, output: ViewMut) -> Result<()>;

    /// A convolution. In all three passes the activations are channels last, the weight is 4-D
    /// with any strides, and the bias is contiguous.
    fn conv_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        bias: Option<View>,
        output: ViewMut,
    ) -> Result<()>;

    /// The gradient of a convolution's input, which is also the transposed convolution. For that
    /// use, `bias` has one value per channel of `grad_input`.
    fn conv_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        bias: Option<View>,
        grad_input: ViewMut,
    ) -> Result<()>;

    /// `conv_forward` or `conv_input_grad` with a weight that never changes, and what follows it.
    fn conv_fused(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        fusion: ConvFusion,
        mut output: ViewMut,
    ) -> Result<()> {
        match fusion.transposed {
            false => self.conv_forward(params, input, weight, fusion.bias, output.reborrow())?,
            true => self.conv_input_grad(params, input, weight, fusion.bias, output.reborrow())?,
        }
        let (sums, dtype) = (Source::View(*output), output.dtype());
        if let Some(residual) = fusion.residual {
            self.map(Pointwise::Add, dtype, &[sums, Source::View(residual)], output.reborrow())?;
        }
        let Some(bounds) = fusion.clamp else { return Ok(()) };
        let [low, high] = bounds.map(|bound| Source::Scalar(bound.into()));
        self.map(Pointwise::Clamp, dtype, &[sums, low, high], output)
    }

    /// The gradients of a convolution's weight, contiguous or channels last, and of its bias.
    fn conv_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
        grad_bias: Option<ViewMut>,
    ) -> Result<()>;

    /// The first NaN of each window, or else its first largest element; minus infinity if it has
    /// no tap inside the input. All views of the pooling kernels are channels last.
    ///
    /// `winners` of dtype `I64` gets `row * width + column`. Of dtype `U8`, for windows of at most
    /// 256 taps, it gets `tap_row * kernel_width + tap_column`, which is cheaper to keep.
    fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()>;

    /// Hands each gradient to the winner of its window. A winner outside the input gets nothing.
    fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()>;

    /// The mean of each window, which has no dilation.
    fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        input: View,
        output: ViewMut,
    ) -> Result<()>;

    /// The transpose of `avg_pool`.
    fn avg_pool_grad(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()>;

    /// Each channel's mean and `1 / sqrt(variance + eps)`, accurate even if the mean dwarfs the
    /// spread. In the batch norm kernels activations are channels last, of any rank from 2, and
    /// per-channel values are contiguous. There are at least two values per channel.
    fn batch_statistics(
        &self,
        input: View,
        eps: f64,
        mean: ViewMut,
        inv_std: ViewMut,
        running: Option<RunningStatistics>,
    ) -> Result<()>;

    /// Normalises each channel, then adds the residual, then clamps.
    fn batch_norm(
        &self,
        input: View,
        norm: Normalization,
        residual: Option<View>,
        bounds: Option<Bounds>,
        output: ViewMut,
    ) -> Result<()>;

    /// The gradients of `batch_norm`. If `from_batch`, the statistics were the input's own, and
    /// its gradient flows through them too. With `bounds`, `grad_output` is the gradient after a
    /// clamp without residual, whose input is worked out again to the bit.
    fn batch_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        from_batch: bool,
        bounds: Option<Bounds>,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()>;

    /// Normalises contiguous `(samples, positions, groups, members)`, never `BF16`, over positions
    /// and members. `affine` is the weight and the bias for each group and member, and `statistics`
    /// gets the mean and the inverse deviation for each sample and group.
    fn group_norm(
        &self,
        input: View,
        eps: f64,
        affine: [Option<View>; 2],
        statistics: [ViewMut; 2],
        output: ViewMut,
    ) -> Result<()>;

    /// The gradients of `group_norm`, given its statistics and weight.
    fn group_norm_grad(
        &self,
        input: View,
        norm: Normalization,
        grad_output: View,
        gradients: NormGradients,
    ) -> Result<()>;

    /// Applies a matrix to the rows of contiguous `(outer, rows, columns, inner)`, and one to the
    /// columns. At least one is given.
    fn blend(&self, taps: [Option<Taps>; 2], input: View, output: ViewMut) -> Result<()>;

    /// A convolution without groups or dilation, whose weight `(OH, OW, O, C, KH, KW)` has filters
    /// for each output position. In all three passes the activations are channels last, and the
    /// weight is contiguous in its last three axes.
    fn local_forward(
        &self,
        params: &ParamsConv2D,
        input: View,
        weight: View,
        output: ViewMut,
    ) -> Result<()>;

    /// The gradient of `local_forward`'s input.
    fn local_input_grad(
        &self,
        params: &ParamsConv2D,
        grad_output: View,
        weight: View,
        grad_input: ViewMut,
    ) -> Result<()>;

    /// The gradient of `local_forward`'s weight.
    fn local_weight_grad(
        &self,
        params: &ParamsConv2D,
        input: View,
        grad_output: View,
        grad_weight: ViewMut,
    ) -> Result<()>;

    /// Normalises the input or, given `grad_output`, finds its gradient. All views are channels last.
    fn response_norm(
        &self,
        norm: &ResponseNorm,
        input: View,
        grad_output: Option<View>,
        result: ViewMut,
    ) -> Result<()>;

    /// Softmax, or its logarithm, over each run of `len` elements of dense views laid out alike.
    fn softmax(&self, log: bool, len: usize, input: View, output: ViewMut) -> Result<()>;

    /// The gradient of `softmax`, from its output.
    fn softmax_grad(
        &self,
        log: bool,
        len: usize,
        output: View,
        grad_output: View,
        grad_input: ViewMut,
    ) -> Result<()>;

    /// Multiplies elements by 0 with probability `p` in `(0, 1)`, and the rest by `1 / (1 - p)`.
    /// The views are dense and laid out alike; the mask depends on the key and the place in memory.
    fn dropout(&self, p: f64, key: RandomKey, input: View, output: ViewMut) -> Result<()>;

    /// One step for many parameters. A slot's views are dense, laid out alike and of one dtype,
    /// and are updated in place.
    fn sgd_step(&self, options: &SgdOptions, slots: Vec<SgdSlot>) -> Result<()>;

    /// Like `sgd_step`, for Adam.
    fn adam_step(&self, options: &AdamOptions, slots: Vec<AdamSlot>) -> Result<()>;
}
