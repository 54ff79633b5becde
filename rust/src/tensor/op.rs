use std::borrow::Cow;

use crate::backend::{Pointwise, Reduction};
use crate::base::{Dims, Scalar};

/// A primitive op. Every other op is composed of these.
///
/// Those that a trace records from here carry all that their tensors do not say. The others are
/// only named, since they report a whole `Instruction` themselves, or are refused.
#[derive(Clone, Debug, PartialEq)]
pub enum Op {
    /// The operands that are numbers, in their places.
    Pointwise(Pointwise, [Option<Scalar>; 4]),
    Reduce(Reduction),
    L2Norm,
    ArgExtreme {
        largest: bool,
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

    Matmul,
    Conv,
    ConvTranspose,
    ConvWeightGrad,
    MaxPool,
    MaxPoolGrad,
    AvgPool,
    AvgPoolGrad,
    /// The inputs are the activations, weight, bias, running mean and running variance.
    BatchNorm {
        training: bool,
        eps: f64,
    },
    Softmax {
        log: bool,
        axis: usize,
    },
    Dropout,
    Random,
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
            Self::Reduce(Reduction::Sum) => "sum",
            Self::Reduce(Reduction::SumSquares) => "sum_squares",
            Self::Reduce(Reduction::Prod) => "prod",
            Self::Reduce(Reduction::Max) => "amax",
            Self::Reduce(Reduction::Min) => "amin",
            Self::L2Norm => "norm",
            Self::ArgExtreme { largest: true } => "argmax",
            Self::ArgExtreme { largest: false } => "argmin",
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
            Self::Conv => "convolution",
            Self::ConvTranspose => "conv_transpose",
            Self::ConvWeightGrad => "conv_weight_grad",
            Self::MaxPool => "max_pool",
            Self::MaxPoolGrad => "max_pool_grad",
            Self::AvgPool => "avg_pool",
            Self::AvgPoolGrad => "avg_pool_grad",
            Self::BatchNorm { .. } => "batch_norm",
            Self::Softmax { log: true, .. } => "log_softmax",
            Self::Softmax { log: false, .. } => "softmax",
            Self::Dropout => "dropout",
            Self::Random => "random",
            Self::Untraced(name) => name,
            Self::Custom(name) => return name.clone().into(),
        })
    }
}
