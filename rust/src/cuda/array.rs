//! Device arrays, and their shapes in the forms that `cuda/common.cuh` takes.

use crate::backend::{Axes, Axis, View, ViewMut};
use crate::base::{DType, Dims, Layout, Result, ensure};

/// A view that can be rearranged. It does not keep its memory alive.
#[derive(Clone)]
pub struct DeviceArray {
    pub address: u64,
    pub dtype: DType,
    pub shape: Dims,
    pub strides: Dims,
}

impl From<View<'_>> for DeviceArray {
    fn from(view: View) -> Self {
        let (shape, strides) = (Dims::from_slice(view.shape()), Dims::from_slice(view.strides()));
        Self { address: address(&view), dtype: view.dtype(), shape, strides }
    }
}

impl From<ViewMut<'_>> for DeviceArray {
    fn from(view: ViewMut) -> Self {
        (*view).into()
    }
}

impl DeviceArray {
    pub fn numel(&self) -> usize {
        self.shape.iter().product()
    }

    /// The same memory under another shape.
    pub fn strided(&self, shape: &[usize], strides: &[usize]) -> Self {
        Self { shape: Dims::from_slice(shape), strides: Dims::from_slice(strides), ..*self }
    }

    pub fn permute(&self, axes: &[usize]) -> Self {
        let pick = |dims: &Dims| axes.iter().map(|&axis| dims[axis]).collect();
        Self { shape: pick(&self.shape), strides: pick(&self.strides), ..*self }
    }

    pub fn is_contiguous(&self) -> bool {
        Layout { shape: self.shape.clone(), strides: self.strides.clone(), offset: 0 }
            .is_contiguous()
    }
}

pub fn address(view: &View) -> u64 {
    view.address() as u64
}

/// Null stands for an absent view.
pub fn address_or_null(view: Option<&View>) -> u64 {
    view.map_or(0, address)
}

/// Whether a `Pack` of that many elements can start at the address.
pub fn is_aligned(address: u64, dtype: DType, lanes: usize) -> bool {
    address.is_multiple_of((dtype.size() * lanes).min(16) as u64)
}

/// The length of the longest `Pack` of such floats that `fits`, or 1. 16 bytes is one load.
pub fn longest_pack(dtype: DType, fits: impl Fn(usize) -> bool) -> usize {
    let lengths: &[usize] = if dtype == DType::BF16 { &[8, 4] } else { &[4] };
    lengths.iter().copied().find(|&lanes| fits(lanes)).unwrap_or(1)
}

/// The longest `Pack` of at most one load that divides dense rows of `length` at these addresses.
pub fn row_pack(dtype: DType, length: usize, addresses: &[u64]) -> usize {
    let is_aligned = addresses.iter().all(|address| address.is_multiple_of(16));
    longest_pack(dtype, |lanes| {
        is_aligned && length.is_multiple_of(lanes) && lanes * dtype.size() <= 16
    })
}

/// The bits of a float as an element of a float dtype.
pub fn float_bits(value: f64, dtype: DType) -> u64 {
    if dtype == DType::F32 { (value as f32).to_bits().into() } else { value.to_bits() }
}

/// Divides by multiplying, as Granlund and Montgomery describe.
#[derive(Clone, Copy, Default)]
#[repr(C)]
pub struct Divider {
    divisor: u64,
    magic: u64,
    shift: u64,
}

impl Divider {
    pub fn new(divisor: usize) -> Self {
        let (divisor, power) = (divisor as u64, divisor.next_power_of_two() as u64);
        let magic = (u128::from(power - divisor) << 64) / u128::from(divisor) + 1;
        Self { divisor, magic: magic as u64, shift: power.ilog2().into() }
    }
}

const MAX_LOOPS: usize = 8;

#[derive(Clone, Copy)]
#[repr(C)]
struct Loop<const N: usize> {
    size: Divider,
    strides: [u64; N],
}

#[derive(Clone, Copy)]
#[repr(C)]
pub struct Loops<const N: usize> {
    count: u64,
    rank: u64,
    axes: [Loop<N>; MAX_LOOPS],
}

impl<const N: usize> Loops<N> {
    pub fn new(axes: &Axes<N>) -> Result<Self> {
        ensure!(
            axes.len() <= MAX_LOOPS,
            Unsupported,
            "the GPU takes at most {MAX_LOOPS} dimensions that cannot be merged, but got {}",
            axes.len()
        );
        let unit = Loop { size: Divider::new(1), strides: [0; N] };
        let (count, rank) = (axes.count() as u64, axes.len().max(1) as u64);
        let mut loops = Self { count, rank, axes: [unit; MAX_LOOPS] };
        for (slot, Axis { size, strides }) in loops.axes.iter_mut().zip(axes.iter()) {
            *slot = Loop { size: Divider::new(*size), strides: strides.map(|step| step as u64) };
        }
        Ok(loops)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn dividers_are_exact_up_to_the_sign_bit() {
        for divisor in [1, 2, 3, 7, 641, 4096, 48_000, (1 << 31) - 1, (1 << 40) + 1] {
            let Divider { divisor, magic, shift } = Divider::new(divisor);
            let around = |top: u64| {
                [0, divisor - 1, top / divisor * divisor, (top / divisor * divisor).max(1) - 1, top]
            };
            for n in around(i64::MAX as u64) {
                let high = ((u128::from(n) * u128::from(magic)) >> 64) as u64;
                assert_eq!((high + n) >> shift, n / divisor);
            }
            for n in around(i32::MAX as u64).into_iter().filter(|_| divisor < 1 << 31) {
                let high = (n * (((magic - 1) >> 32) + 1)) >> 32;
                assert_eq!(u64::from(high as u32 + n as u32) >> shift, n / divisor);
            }
        }
    }
}
