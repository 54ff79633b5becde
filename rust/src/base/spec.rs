//! All that is known of a tensor without its values.

use super::{DType, Device, Layout, Result, Tuple, error};

/// The shape, strides, dtype and device of a tensor.
#[derive(Clone, Debug)]
#[allow(missing_docs)]
pub struct Spec {
    pub layout: Layout,
    pub dtype: DType,
    pub device: Device,
}

#[allow(missing_docs)]
impl Spec {
    pub fn shape(&self) -> &[usize] {
        &self.layout.shape
    }

    pub fn rank(&self) -> usize {
        self.layout.rank()
    }

    pub fn is_empty(&self) -> bool {
        self.layout.shape.contains(&0)
    }

    /// A dense tensor of this dtype on this device, with its axes in the given order.
    pub fn sibling(&self, shape: &[usize], order: &[usize]) -> Result<Self> {
        Ok(Self { layout: Layout::dense(shape, order)?, dtype: self.dtype, device: self.device })
    }

    /// A dense tensor like this one, in any dtype.
    pub fn dense(&self, dtype: DType) -> Result<Self> {
        Ok(self.sibling(self.shape(), &self.layout.order())?.of(dtype))
    }

    /// Its layout, repeated to reach `shape`.
    pub fn broadcast_layout(&self, op: &str, shape: &[usize]) -> Result<Layout> {
        self.layout.broadcast_to(shape).ok_or_else(|| {
            error!(
                Value,
                "{op}: shape {} does not broadcast to {}",
                Tuple(self.shape()),
                Tuple(shape)
            )
        })
    }

    /// The same in another dtype.
    pub fn of(self, dtype: DType) -> Self {
        Self { dtype, ..self }
    }
}
