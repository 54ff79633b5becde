use std::borrow::Cow;

use crate::backend::{Distribution, Divisor, Pointwise, Reduction};
use crate::base::{Dims, ParamsConv2D, ParamsPool, Scalar};

/// A primitive op, with all that its tensors do not say. Every other op is composed of these.
#[derive(Clone, Debug, PartialEq)]
#[allow(missing_docs)]
pub enum Op {
    /// The operands that are numbers, in their places.
    Pointwise(Pointwise, [Option<Scalar>; 4]),
    Reduce {
        op: Reduction,
        axes: Dims,
    },
    L2Norm {
        axes: Dims,
    },
    ArgExtreme {
        largest: bool,
        axis: usize,
    },
    Cumsum {
        axis: usize,
    },
    ArgSort {
        descending: bool,
        axis: usize,
    },

    Detach,
    /// Changes nothing, and says that the gradient is wanted just in case.
    NetworkInput,
    /// A change of layout, dtype or device.
    Copy,
    /// Writes the second input, or this number, into the first.
    Assign(Option<Scalar>),
    Reshape,
    Permute(Dims),
    Expand,
    Narrow {
        axis: usize,
        start: usize,
        step: usize,
    },
    Select {
        axis: usize,
        index: usize,
    },
    Split {
        axis: usize,
    },
    Unfold {
        axis: usize,
        step: usize,
    },
    AsStrided,
    Cat {
        axis: usize,
    },
    Pad {
        sides: Vec<[isize; 2]>,
        value: Scalar,
    },
    Gather {
        axis: usize,
    },
    Scatter {
        axis: usize,
        accumulate: bool,
    },

    /// The third input is a bias.
    Matmul,
    Conv(ParamsConv2D),
    /// The parameters are those of the mirror convolution.
    ConvTranspose(ParamsConv2D),
    ConvWeightGrad(ParamsConv2D),
    MaxPool(ParamsPool),
    MaxPoolGrad(ParamsPool),
    AvgPool(ParamsPool, Divisor),
    AvgPoolGrad(ParamsPool, Divisor),
    /// The inputs are the activations, weight, bias, running mean and running variance.
    BatchNorm {
        training: bool,
        eps: f64,
    },
    Softmax {
        log: bool,
        axis: usize,
    },
    Dropout {
        p: f64,
    },
    Random(Distribution),
    /// A kernel that frozen models lack. In a trace, other ops stand in for it or it is refused.
    Untraced(&'static str),
    /// An op that a user defined.
    Custom(String),
}

impl Op {
    /// The name in error messages and in a tensor's printed form.
    pub fn name(&self) -> Cow<'static, str> {
        Cow::Borrowed(match self {
            Self::Pointwise(op, _) => op.name(),
            Self::Reduce { op: Reduction::Sum, .. } => "sum",
            Self::Reduce { op: Reduction::SumSquares, .. } => "sum_squares",
            Self::Reduce { op: Reduction::Prod, .. } => "prod",
            Self::Reduce { op: Reduction::Max, .. } => "amax",
            Self::Reduce { op: Reduction::Min, .. } => "amin",
            Self::L2Norm { .. } => "norm",
            Self::ArgExtreme { largest: true, .. } => "argmax",
            Self::ArgExtreme { largest: false, .. } => "argmin",
            Self::Cumsum { .. } => "cumsum",
            Self::ArgSort { .. } => "argsort",
            Self::Detach => "detach",
            Self::NetworkInput => "network_input",
            Self::Copy => "clone",
            Self::Assign(_) => "copy",
            Self::Reshape => "view",
            Self::Permute(_) => "permute",
            Self::Expand => "expand",
            Self::Narrow { .. } => "slice",
            Self::Select { .. } => "select",
            Self::Split { .. } => "split",
            Self::Unfold { .. } => "unfold",
            Self::AsStrided => "as_strided",
            Self::Cat { .. } => "cat",
            Self::Pad { .. } => "pad",
            Self::Gather { .. } => "gather",
            Self::Scatter { .. } => "scatter",
            Self::Matmul => "matmul",
            Self::Conv(_) => "convolution",
            Self::ConvTranspose(_) => "conv_transpose",
            Self::ConvWeightGrad(_) => "conv_weight_grad",
            Self::MaxPool(_) => "max_pool",
            Self::MaxPoolGrad(_) => "max_pool_grad",
            Self::AvgPool(..) => "avg_pool",
            Self::AvgPoolGrad(..) => "avg_pool_grad",
            Self::BatchNorm { .. } => "batch_norm",
            Self::Softmax { log: true, .. } => "log_softmax",
            Self::Softmax { log: false, .. } => "softmax",
            Self::Dropout { .. } => "dropout",
            Self::Random(_) => "random",
            Self::Untraced(name) => name,
            Self::Custom(name) => return name.clone().into(),
        })
    }
}
