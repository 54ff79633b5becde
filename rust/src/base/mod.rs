//! Plain values that every other layer speaks in. Nothing here touches tensor memory.

mod bfloat16;
mod conv;
mod device;
mod dtype;
mod error;
mod few;
mod layout;
mod philox;
mod pool;
mod prefetch;
mod process;
pub mod profile;
mod recent;
mod resample;
mod spec;
mod tabulate;

pub use bfloat16::Bf16;
pub use conv::{
    ConvAlgorithm, ConvAxis, ConvOptions, Padding, ParamsConv, ParamsConv1D, ParamsConv2D,
};
pub use device::Device;
pub use dtype::{DType, Element, Scalar};
pub use error::{Error, ErrorKind, Result};
pub(crate) use error::{bail, ensure, error};
pub use few::CollectFew;
pub use layout::{Dims, Layout};
pub(crate) use layout::{Tuple, broadcast_shapes, dims, dims_of, resolve_axis};
pub use philox::RandomKey;
pub(crate) use philox::philox;
pub use pool::{ParamsPool, PoolAxis, PoolOptions};
pub use prefetch::prefetch_bytes;
pub(crate) use prefetch::{LINE, prefetch, prefetch_far, prefetch_value};
pub(crate) use process::PerProcess;
pub(crate) use recent::{RECENT_BYTES, Recent};
pub use resample::{GridFilter, GridPadding, PadMode, ResizeMode, ResizeOptions, Sampling};
pub use spec::Spec;
pub(crate) use tabulate::tabulate;
