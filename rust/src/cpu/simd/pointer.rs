//! The address type of the vector kernels.

use std::ops::Add;

use super::Float;
use crate::backend::View;
use crate::base::prefetch;

/// An address that threads may share. Moving it is safe, wherever it leads; using it is not.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Ptr<T>(*mut T);

// SAFETY: every access is unsafe, and answers for races itself.
unsafe impl<T> Send for Ptr<T> {}
// SAFETY: as above.
unsafe impl<T> Sync for Ptr<T> {}

impl<T: Float> Ptr<T> {
    pub const NULL: Self = Self(std::ptr::null_mut());

    #[inline(always)]
    pub fn new(address: *mut T) -> Self {
        Self(address)
    }

    /// For reading only.
    #[inline(always)]
    pub fn to(items: &[T]) -> Self {
        Self(items.as_ptr().cast_mut())
    }

    #[inline(always)]
    pub fn to_mut(items: &mut [T]) -> Self {
        Self(items.as_mut_ptr())
    }

    pub fn of(view: &View) -> Self {
        assert_eq!(size_of::<T>(), view.dtype().size());
        Self(view.address().cast())
    }

    #[inline(always)]
    pub fn raw(self) -> *mut T {
        self.0
    }

    #[inline(always)]
    pub fn offset(self, elements: isize) -> Self {
        Self(self.0.wrapping_offset(elements))
    }

    /// The address this many bytes on, which may lie in another allocation that has been exposed.
    #[inline(always)]
    pub fn elsewhere(self, bytes: usize) -> Self {
        Self(std::ptr::with_exposed_provenance_mut(self.0.addr().wrapping_add(bytes)))
    }

    #[inline(always)]
    pub unsafe fn read(self) -> T {
        // SAFETY: the caller vouches for the element.
        unsafe { self.0.read() }
    }

    #[inline(always)]
    pub unsafe fn write(self, value: T) {
        // SAFETY: the caller vouches for the element.
        unsafe { self.0.write(value) }
    }

    #[inline(always)]
    pub unsafe fn copy_from(self, from: Self, len: usize) {
        // SAFETY: the caller vouches for two separate runs of `len` elements.
        unsafe { self.0.copy_from_nonoverlapping(from.0, len) }
    }

    #[inline(always)]
    pub unsafe fn clear(self, len: usize) {
        // SAFETY: the caller vouches for `len` elements, and zero bytes are a float's zero.
        unsafe { self.0.write_bytes(0, len) }
    }

    #[inline(always)]
    pub fn prefetch(self) {
        prefetch(self.0);
    }
}

impl<T> Add<usize> for Ptr<T> {
    type Output = Self;

    #[inline(always)]
    fn add(self, elements: usize) -> Self {
        Self(self.0.wrapping_add(elements))
    }
}
