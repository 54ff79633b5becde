//! What a kernel sees of a tensor.
#![allow(unsafe_code)]

use std::ops::Deref;

use crate::base::{DType, Scalar};

/// Elements on the backend's device that nobody else writes for `'a`.
#[derive(Clone, Copy, Debug)]
pub struct View<'a> {
    address: *mut u8,
    dtype: DType,
    shape: &'a [usize],
    strides: &'a [usize],
}

// SAFETY: a view is a shared borrow of plain numbers.
unsafe impl Send for View<'_> {}
// SAFETY: as above.
unsafe impl Sync for View<'_> {}

impl<'a> View<'a> {
    /// # Safety
    /// Every element that the shape and strides reach from `address` must be aligned, and readable
    /// for `'a` on the device of any backend that is given the view.
    pub unsafe fn new(
        address: *mut u8,
        dtype: DType,
        shape: &'a [usize],
        strides: &'a [usize],
    ) -> Self {
        Self { address, dtype, shape, strides }
    }

    /// The address of the first element.
    pub fn address(&self) -> *mut u8 {
        self.address
    }

    pub fn dtype(&self) -> DType {
        self.dtype
    }

    pub fn shape(&self) -> &'a [usize] {
        self.shape
    }

    /// In elements. Zero on a broadcast axis, and meaningless on one of size 1.
    pub fn strides(&self) -> &'a [usize] {
        self.strides
    }

    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// Elements from the first to the last, gaps included.
    pub fn span(&self) -> usize {
        if self.numel() == 0 {
            return 0;
        }
        1 + self.shape.iter().zip(self.strides).map(|(size, step)| (size - 1) * step).sum::<usize>()
    }
}

/// Elements that a kernel alone may read and write for `'a`. No two share an address.
#[derive(Debug)]
pub struct ViewMut<'a>(View<'a>);

impl<'a> ViewMut<'a> {
    /// # Safety
    /// The elements must be writable and distinct, and nothing else may use them for `'a`, except
    /// where a kernel's contract allows it.
    pub unsafe fn new(view: View<'a>) -> Self {
        Self(view)
    }

    /// The same elements, for one of several kernels in a row.
    pub fn reborrow(&mut self) -> ViewMut<'_> {
        ViewMut(self.0)
    }
}

impl<'a> Deref for ViewMut<'a> {
    type Target = View<'a>;

    fn deref(&self) -> &View<'a> {
        &self.0
    }
}

/// An input of an elementwise kernel.
#[derive(Clone, Copy, Debug)]
pub enum Source<'a> {
    /// Already broadcast to the output's shape.
    View(View<'a>),
    /// The same value for every element.
    Scalar(Scalar),
}
