//! One call of a kernel, as data.

use std::hash::{Hash, Hasher};
use std::sync::Arc;

use smallvec::SmallVec;

use crate::backend::{Chain, Constant, Divisor, PackedWeights, Pointwise};
use crate::base::{DType, Layout, ParamsConv2D};

/// The kernels that a plan can fuse. They work in float32 on the CPU.
///
/// *Pixels* are a matrix with a row for each pixel and a column for each channel. Its rows are dense,
/// and may have gaps between them.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub enum Kernel {
    /// Takes inputs of the output's shape, with any strides.
    Chain(Chain),
    /// Takes pixels, a 4-D weight, and the bias and residual that it has. Gives pixels.
    Conv(Conv),
    /// Takes the pixels of the input and of the output's gradient. Gives the gradient of the weight,
    /// and perhaps that of the bias.
    WeightGrad(ParamsConv2D),
    /// Takes and gives pixels without gaps, for the windows of a depthwise convolution. Without a
    /// divisor it gives their maxima, and perhaps the taps of those as `U8`.
    Pool { windows: ParamsConv2D, divisor: Option<Divisor> },
    /// Takes `(B, M, K)` and `(B, K, N)` with any strides. Gives a contiguous `(B, M, N)`.
    Matmul,
    /// Takes and gives pixels without gaps.
    Softmax { log: bool },
    /// Takes pixels without gaps, and the weight and bias that it has. Gives such pixels, and a column
    /// each of means and of inverse deviations.
    LayerNorm { eps: Constant, has_weight: bool },
    /// Takes `(B, R, C)`, and gives its sums over `R` as `(B, 1, C)`, divided by a number.
    Sums { divisor: usize },
    /// Takes pixels. Gives the sums of each channel and of its squares, as two rows of float64.
    Moments,
    /// Takes the pixels `g` and `x`, and a mean. Gives the sums of `g` and of `g * (x - mean)`
    /// for each channel, as two rows of float64.
    GradientSums,
    /// Takes the `Moments` of so many pixels, and the weight and bias that it has. Gives six rows: the
    /// mean, the inverse deviation, the weight, the bias, the whole scale and the unbiased variance.
    /// Each run of `members` channels shares its statistics.
    Statistics { count: usize, members: usize, eps: Constant, has_weight: bool },
    /// Takes the `GradientSums` of so many pixels, the inverse deviation and perhaps the weight. Gives the
    /// gradients of the weight and the bias, and three rows of factors for that of the input.
    NormGradients { count: usize },
    /// Work that only the plan's owner knows, by its number.
    Opaque(usize),
}

impl Kernel {
    /// Whether it turns a batch norm's sums into values for each channel.
    pub fn takes_sums(&self) -> bool {
        matches!(self, Self::Statistics { .. } | Self::NormGradients { .. })
    }
}

#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Conv {
    pub params: ParamsConv2D,
    pub transposed: bool,
    pub has_bias: bool,
    /// It is laid out like the result.
    pub has_residual: bool,
    pub clamp: Option<[Constant; 2]>,
    /// One of the CPU's `ACTIVATIONS`, which follows the clamp.
    pub activation: Option<Pointwise>,
    pub packed: Option<Packed>,
}

/// The packed forms of a weight that never changes.
#[derive(Clone)]
pub struct Packed(pub Arc<PackedWeights>);

impl PartialEq for Packed {
    fn eq(&self, other: &Self) -> bool {
        Arc::ptr_eq(&self.0, &other.0)
    }
}

impl Eq for Packed {}

impl Hash for Packed {
    fn hash<H: Hasher>(&self, hasher: &mut H) {
        Arc::as_ptr(&self.0).hash(hasher);
    }
}

impl std::fmt::Debug for Packed {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str("Packed")
    }
}

/// Some elements of a buffer.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Place {
    pub buffer: usize,
    pub layout: Layout,
    pub dtype: DType,
}

impl Place {
    pub fn with_layout(&self, layout: Layout) -> Self {
        Self { layout, ..*self }
    }

    /// Its elements, without those that a broadcast repeats.
    pub fn distinct(&self) -> usize {
        distinct(&self.layout)
    }
}

/// The elements of a layout, without those that a broadcast repeats.
pub fn distinct(layout: &Layout) -> usize {
    let axes = layout.shape.iter().zip(&layout.strides);
    axes.filter(|(_, stride)| **stride > 0).map(|(size, _)| size).product()
}

/// Whether a matrix is what [`Kernel`] calls pixels.
pub fn is_pixels(layout: &Layout) -> bool {
    match (&layout.shape[..], &layout.strides[..]) {
        (&[rows, columns], &[step, inner]) => {
            (columns == 1 || inner == 1) && (rows == 1 || step >= columns)
        }
        _ => false,
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Origin {
    /// It has its values before the plan runs, and is only read.
    Given,
    /// The plan's owner provides its memory, for the plan to fill.
    Wanted,
    /// Only the plan uses it, so it may never be allocated whole.
    Internal,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Buffer {
    pub bytes: usize,
    pub origin: Origin,
}

/// No element is written twice, or read before it is written.
#[derive(Clone, Debug, PartialEq, Eq, Hash)]
pub struct Task {
    pub kernel: Kernel,
    pub inputs: SmallVec<[Place; 3]>,
    pub outputs: SmallVec<[Place; 1]>,
}

impl Task {
    /// The inputs, and then the outputs.
    pub fn places(&self) -> impl Iterator<Item = &Place> + Clone {
        self.inputs.iter().chain(&self.outputs)
    }

    pub fn places_mut(&mut self) -> impl Iterator<Item = &mut Place> {
        self.inputs.iter_mut().chain(&mut self.outputs)
    }

    pub fn writes(&self, buffer: usize) -> bool {
        self.outputs.iter().any(|output| output.buffer == buffer)
    }

    pub fn chain(&self) -> Option<&Chain> {
        if let Kernel::Chain(chain) = &self.kernel { Some(chain) } else { None }
    }

    pub fn is_copy(&self) -> bool {
        self.chain().is_some_and(|chain| chain.links.is_empty())
    }

    /// The geometry of a convolution, its weight gradient or a pool.
    pub fn params(&self) -> Option<&ParamsConv2D> {
        match &self.kernel {
            Kernel::Conv(Conv { params, .. })
            | Kernel::WeightGrad(params)
            | Kernel::Pool { windows: params, .. } => Some(params),
            _ => None,
        }
    }

    pub fn packed(&self) -> Option<&Packed> {
        if let Kernel::Conv(conv) = &self.kernel { conv.packed.as_ref() } else { None }
    }

    /// What a profile calls it.
    pub fn label(&self) -> String {
        let sliding = |name: &str, params: &ParamsConv2D| {
            let [y, x] = params.axes();
            let stride = if x.stride > 1 { format!("/{}", x.stride) } else { String::new() };
            format!("{name} {}x{}{stride}", y.kernel, x.kernel)
        };
        let conv = |name: &str, params: &ParamsConv2D| {
            let groups = params.groups();
            let channels = match (params.in_channels(), params.out_channels()) {
                (inputs, outputs) if groups == 1 => format!("{inputs}>{outputs}"),
                (inputs, outputs) if [inputs, outputs] == [groups; 2] => {
                    format!("depthwise {groups}")
                }
                (inputs, outputs) => format!("{inputs}>{outputs} in {groups} groups"),
            };
            format!("{} {channels}", sliding(name, params))
        };
        match &self.kernel {
            Kernel::Chain(_) if self.is_copy() => "copy".into(),
            Kernel::Chain(chain) => {
                chain.links.iter().map(|link| link.op.name()).collect::<Vec<_>>().join("+")
            }
            Kernel::Conv(own) => {
                let name =
                    conv(if own.transposed { "conv_transpose" } else { "conv" }, &own.params);
                let add = if own.has_residual { "+add" } else { "" };
                let clamp = if own.clamp.is_some() { "+clamp" } else { "" };
                let activation = own.activation.map(|op| format!("+{}", op.name()));
                format!("{name}{add}{clamp}{}", activation.unwrap_or_default())
            }
            Kernel::WeightGrad(params) => conv("weight_grad", params),
            Kernel::Pool { windows, divisor: None } => sliding("max_pool", windows),
            Kernel::Pool { windows, .. } => sliding("avg_pool", windows),
            Kernel::Matmul => "matmul".into(),
            Kernel::Softmax { log } => if *log { "log_softmax" } else { "softmax" }.into(),
            Kernel::LayerNorm { .. } => "layer_norm".into(),
            Kernel::Sums { divisor } => if *divisor == 1 { "sum" } else { "mean" }.into(),
            Kernel::Moments => "moments".into(),
            Kernel::Statistics { .. } => "statistics".into(),
            Kernel::NormGradients { .. } => "norm_gradients".into(),
            Kernel::GradientSums => "gradient_sums".into(),
            Kernel::Opaque(_) => "opaque".into(),
        }
    }
}
