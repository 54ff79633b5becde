//! The kernels of a device, whichever it is.

use std::sync::Arc;

use crate::backend::Memory;
use crate::base::{DType, Device, Error, Result};
use crate::cpu::{Block, Cpu};
use crate::cuda::Gpu;

/// What runs a device's kernels. Call them through `kernel!`.
#[derive(Clone, Copy)]
pub enum Backend {
    Cpu(&'static Cpu),
    Cuda(&'static Gpu),
}

/// A storage's memory. The host's is not boxed, which saves every small op an allocation.
pub enum Allocation {
    Host(Block),
    /// Host memory that has another owner. Unless `_arena` holds it, it must outlive the storage.
    Borrowed {
        address: usize,
        _arena: Option<Arc<Block>>,
    },
    Other(Box<dyn Memory>),
}

impl Allocation {
    pub fn address(&self) -> *mut u8 {
        match self {
            Self::Host(block) => block.address(),
            Self::Borrowed { address, .. } => *address as *mut u8,
            Self::Other(memory) => memory.address(),
        }
    }
}

/// Calls the kernel of that name on any backend: `kernel!(backend.softmax(log, len, x, y))`.
macro_rules! kernel {
    ($backend:ident.$name:ident($($argument:expr),* $(,)?)) => {
        match $backend {
            $crate::storage::Backend::Cpu(cpu) => cpu.$name($($argument),*),
            $crate::storage::Backend::Cuda(gpu) => gpu.$name($($argument),*),
        }
    };
}

pub(crate) use kernel;

impl Backend {
    pub fn of(device: Device) -> Result<Self> {
        match device {
            Device::Cpu => Ok(Self::Cpu(&Cpu)),
            Device::Cuda(ordinal) => Gpu::get(ordinal).map(Self::Cuda).map_err(|cause| {
                Error::new(cause.kind(), format!("{device} is not available: {cause}"))
            }),
        }
    }

    /// For the ops that other devices compose of simpler ones.
    pub fn cpu(self) -> &'static Cpu {
        let Self::Cpu(cpu) = self else { unreachable!("only the CPU has the kernel") };
        cpu
    }

    /// Uninitialised memory, aligned for any dtype. `bytes` may be 0.
    pub fn allocate(self, bytes: usize) -> Result<Allocation> {
        match self {
            Self::Cpu(_) => Block::new(bytes).map(Allocation::Host),
            Self::Cuda(gpu) => gpu.allocate(bytes).map(Allocation::Other),
        }
    }

    /// Ends a GPU's command buffer, before another library uses memory that its kernels may touch.
    pub fn submit(self) -> Result<()> {
        match self {
            Self::Cpu(_) => Ok(()),
            Self::Cuda(gpu) => gpu.queue.submit(),
        }
    }

    /// Whether most kernels need float32 copies of such arrays. A GPU's take `BF16`, short of those
    /// that ops always widen. They compute in float32 and round each result once. A batch norm's
    /// per-channel values are `F32`, and it rounds before a residual or a clamp just as separate
    /// kernels would.
    pub fn widens(self, dtype: DType) -> bool {
        dtype.is_half() && !matches!((self, dtype), (Self::Cuda(_), DType::BF16))
    }
}
