//! The same values in other memory.

use crate::base::{DType, Device, Layout, Result};
use crate::storage::Array;
use crate::tensor::{Op, Step, Tensor};

impl Tensor {
    /// A copy in new memory, through which gradients flow. `clone` only copies the handle.
    pub fn duplicate(&self) -> Result<Self> {
        let array = self.array();
        Ok(self.copied_as(array.copied(&array.layout().order())?))
    }

    /// Its values in this dtype on this device: the tensor itself if they are so already.
    pub fn to(&self, dtype: DType, device: Device) -> Result<Self> {
        if (self.dtype(), self.device()) == (dtype, device) {
            return Ok(self.clone());
        }
        Ok(self.copied_as(self.array().converted(dtype, device)?))
    }

    /// Its values in this dtype: the tensor itself if they are so already.
    pub fn to_dtype(&self, dtype: DType) -> Result<Self> {
        self.to(dtype, self.device())
    }

    /// For an op of several steps, so that bfloat16 is rounded once: runs `body` on the values in
    /// the dtype that they are computed in, and converts its result back.
    pub(super) fn in_widened(&self, body: impl FnOnce(&Self) -> Result<Self>) -> Result<Self> {
        match self.dtype() {
            DType::BF16 => body(&self.to_dtype(DType::F32)?)?.to_dtype(DType::BF16),
            _ => body(self),
        }
    }

    /// Its values on this device: the tensor itself if they are there already.
    pub fn to_device(&self, device: Device) -> Result<Self> {
        self.to(self.dtype(), device)
    }

    /// Its values in row-major memory: the tensor itself if they are so already.
    pub fn contiguous(&self) -> Result<Self> {
        self.arranged(&Layout::row_major(self.rank()))
    }

    /// Its values with axis 1 innermost: the tensor itself if they are so already.
    pub fn channels_last(&self) -> Result<Self> {
        if self.is_channels_last() {
            return Ok(self.clone());
        }
        self.arranged(&Layout::innermost(1, self.rank()))
    }

    pub(crate) fn arranged(&self, order: &[usize]) -> Result<Self> {
        let array = self.array();
        if array.layout().is_dense_in(order) {
            return Ok(self.clone());
        }
        Ok(self.copied_as(array.copied(order)?))
    }

    /// The same memory, for Torch7's `backward`. That returns the input's gradient, which few
    /// callers read, so a first convolution leaves it to be computed on first use. Unlike a leaf,
    /// the result may be changed in place.
    #[doc(hidden)]
    pub fn as_network_input(&self) -> Self {
        let step = Step::new(Op::NetworkInput, [self]);
        step.finish(self.array(), |back| back.each(|_| Ok(back.grad().clone())))
    }

    pub(crate) fn copied_as(&self, copy: Array) -> Self {
        Step::new(Op::Copy, [self]).finish(copy, |back| back.each(|_| Ok(back.grad().clone())))
    }
}
