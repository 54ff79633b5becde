//! Train and run 1-D, 2-D and 3-D convolutional networks.
//!
//! Shapes, arguments and results follow PyTorch. Bad input is an [`Error`], never a panic.
//!
//! ```
//! use faltung::optim::{Sgd, SgdOptions};
//! use faltung::{ConvOptions, DType, Device, Tensor};
//!
//! // Learn the filter that takes differences.
//! let signal = Tensor::from_slice(&[1f32, 0.0, 2.0, -1.0, 1.0], &[1, 1, 5])?;
//! let target = Tensor::from_slice(&[-1f32, 2.0, -3.0, 2.0], &[1, 1, 4])?;
//! let weight = Tensor::zeros(&[1, 1, 2], DType::F32, Device::Cpu)?.into_parameter()?;
//! let mut sgd = Sgd::new([weight.clone()], SgdOptions { lr: 0.2, ..Default::default() });
//! for _ in 0..50 {
//!     let output = signal.conv1d(&weight, None, &ConvOptions::default())?;
//!     sgd.zero_grad()?;
//!     output.sub(&target)?.square()?.mean(&[], false)?.backward()?;
//!     sgd.step()?;
//! }
//! let taps = weight.to_vec::<f32>()?;
//! assert!((taps[0] + 1.0).abs() < 1e-3 && (taps[1] - 1.0).abs() < 1e-3);
//! # Ok::<(), faltung::Error>(())
//! ```

pub mod autograd;
mod backend;
mod base;
mod cpu;
pub mod cuda;
mod graph;
mod ops;
pub mod optim;
mod plan;
mod program;
mod replay;
mod storage;
mod tensor;

pub use backend::{Distribution, Divisor};
pub use base::{
    ConvAlgorithm, ConvAxis, ConvOptions, DType, Device, Dims, Element, Error, ErrorKind, PadMode,
    Padding, ParamsConv, ParamsConv1D, ParamsConv2D, PoolOptions, ResizeMode, ResizeOptions,
    Result, Scalar,
};
pub use cpu::{num_threads, set_num_threads};
pub use ops::{
    BatchNormOptions, ClassLossOptions, LossReduction, Neighbourhood, Operand, PoolNoise,
    ResponseNormOptions, result_type, set_conv_algorithm,
};
pub use program::{Frozen, Samples, SamplesMut, Stream, freeze};
pub use storage::Generator;
pub use tensor::{HookHandle, Tensor, is_grad_enabled, no_grad, set_grad_enabled};

/// What the Python bindings and the tests need besides. It may change in any release.
#[doc(hidden)]
#[allow(missing_docs)]
pub mod internal {
    pub use crate::backend::{Cell, Memory, Pointwise, Transform};
    pub use crate::base::{
        CollectFew, GridFilter, GridPadding, Layout, Sampling, Spec, prefetch_bytes, profile,
    };
    pub use crate::cpu::{Isa, Parallel, Team, finish_errands, for_each, release_spare_memory};
    pub use crate::graph::{Recorded, Recorder, RecorderOptions};
    pub use crate::ops::{
        AvgPool, CtcPaths, ForeignMemory, Fourier, GridSample, MaxPool, Pad, Resize, Select, Slice,
        Sliding, Split, Sweep, WeightNorm, Windows, elementwise, pointwise, promoted,
    };
    pub use crate::replay::{Recording, situation};
    pub use crate::storage::Loan;
    pub use crate::storage::queue::{Queueing, finish as finish_queue, switch as switch_queueing};
    pub use crate::tensor::observer::is_observed;
    pub use crate::tensor::{Arg, Arithmetic, Size, Sizes, apply, apply_all};
}
