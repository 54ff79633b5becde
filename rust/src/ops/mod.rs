//! The ops, as methods of `Tensor`. Each checks its arguments, runs its kernels and records its
//! gradient rule, and none knows which device it is on.

pub(crate) mod check;
mod conv;
mod convert;
mod create;
mod derivative;
mod fusion;
mod group_norm;
mod in_place;
mod index;
mod join;
mod local;
mod loss;
mod matmul;
mod norm;
mod operand;
mod pointwise;
mod pool;
mod prob_pool;
mod random;
mod reduce;
mod resample;
mod reshape;
mod response_norm;
mod routed;
mod scan;
mod slice;
mod softmax;

pub(crate) use conv::conv_algorithm;
pub use conv::set_conv_algorithm;
pub use create::ForeignMemory;
pub use loss::{ClassLossOptions, LossReduction};
pub use norm::BatchNormOptions;
pub use operand::{Operand, result_type};
pub use pointwise::pointwise;
pub use prob_pool::PoolNoise;
pub use response_norm::{Neighbourhood, ResponseNormOptions};
