//! The ops. Each is one [`Operator`], with the methods of `Tensor` that apply it, and none knows
//! which device it is on.

mod batch_norm;
mod chained;
mod check;
mod conv;
mod conv_depth;
mod conv_pass;
mod conv_planar;
mod conv_volume;
mod conv_volume_whole;
mod convert;
mod create;
mod ctc;
mod derivative;
mod elementwise;
mod fourier;
mod fusion;
mod grid;
mod in_place;
mod index;
mod join;
mod local;
mod loss;
mod matmul;
mod operand;
mod optimizer_step;
mod pool;
mod pool_grad;
mod pool_volume;
mod prelude;
mod prob_pool;
mod queued;
mod queued_norm;
mod random;
mod recurrent;
mod reduce;
mod resample;
mod reshape;
mod response_norm;
mod sample_norm;
mod scan;
mod slice;
mod softmax;
mod strided;
mod weight_norm;

use std::any::Any;
use std::ops::{Deref, DerefMut};

use serde::{Deserialize, Serialize};

pub use self::batch_norm::{BatchNorm, BatchNormOptions};
pub use self::conv::{Conv, ConvPadding, conv_algorithm, set_conv_algorithm};
pub use self::conv_planar::Epilogue;
pub use self::convert::{Alias, Cast};
pub use self::create::{ForeignMemory, Full};
pub use self::ctc::CtcPaths;
pub use self::elementwise::{Elementwise, elementwise, pointwise};
pub use self::fourier::Fourier;
pub use self::grid::GridSample;
pub use self::join::Cat;
pub use self::loss::{ClassLossOptions, LossReduction};
pub use self::matmul::Linear;
pub use self::operand::{Operand, promoted, result_type};
pub use self::optimizer_step::{AdamState, adam_step, sgd_step};
pub use self::pool::{AvgPool, MaxPool, Sliding, Windows};
pub use self::prob_pool::PoolNoise;
pub use self::recurrent::Sweep;
pub use self::reduce::ReduceOp;
pub use self::resample::{Pad, Resize};
pub use self::reshape::{Expand, Permute, Reshape};
pub use self::response_norm::{Neighbourhood, ResponseNormOptions};
pub use self::sample_norm::SampleNorm;
pub use self::slice::{Overwrite, Select, Slice, Split};
pub use self::weight_norm::WeightNorm;
use crate::tensor::Operator;

macro_rules! recordable {
    ($($variant:ident($type:ty) $(if |$op:ident| $condition:expr)?,)*) => {
        /// An op that a recorded graph holds as it is. Any other is recorded as its decomposition.
        ///
        /// Its serialised form is the format of frozen files, so a name must never change its meaning.
        #[derive(Clone, Serialize, Deserialize)]
        #[serde(tag = "op", rename_all = "snake_case")]
        pub enum Op {
            $($variant($type),)*
        }

        impl Op {
            pub fn of(op: &dyn Operator) -> Option<Self> {
                $(if let Some(op) = (op as &dyn Any).downcast_ref::<$type>()
                    $(&& { let $op = op; $condition })?
                {
                    return Some(Self::$variant(op.clone()));
                })*
                None
            }
        }

        impl Deref for Op {
            type Target = dyn Operator;

            fn deref(&self) -> &dyn Operator {
                match self { $(Self::$variant(op) => op,)* }
            }
        }

        impl DerefMut for Op {
            fn deref_mut(&mut self) -> &mut dyn Operator {
                match self { $(Self::$variant(op) => op,)* }
            }
        }
    };
}

recordable! {
    Full(Full),
    Pointwise(Elementwise),
    Cast(Cast),
    Reduce(reduce::Reduce),
    Cumsum(scan::Cumsum),
    Argsort(scan::Argsort),
    Softmax(softmax::Softmax),
    Fourier(Fourier),

    Reshape(Reshape),
    Permute(Permute),
    Expand(Expand),
    Slice(Slice),
    Overwrite(Overwrite),
    Select(Select),
    Unfold(slice::Unfold),
    Cat(Cat),
    Pad(Pad),
    Resize(Resize),
    GridSample(GridSample),
    Gather(index::Gather),
    IndexSelect(index::IndexSelect),
    Scatter(index::Scatter),

    Matmul(matmul::Matmul),
    Linear(Linear),
    Conv(Conv) if |conv| conv.output_padding.is_none(),
    ConvTranspose(Conv),
    MaxPool(MaxPool) if |pool| pool.windows.sliding().is_some(),
    AdaptiveMaxPool(MaxPool),
    AvgPool(AvgPool) if |pool| pool.windows.sliding().is_some(),
    AdaptiveAvgPool(AvgPool),
    BatchNorm(BatchNorm),
    GroupNorm(SampleNorm) if |norm| norm.axes.is_none(),
    LayerNorm(SampleNorm),
    Sweep(Sweep) if |sweep| !sweep.is_packed(),
}
