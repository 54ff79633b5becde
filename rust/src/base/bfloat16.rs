//! The 16-bit float.

/// The upper half of a float32: the same range, with 8 significant bits. It is a form of storage,
/// and has no arithmetic of its own. `cuda/common.cuh` rounds in the same way.
#[derive(Clone, Copy, Debug)]
#[repr(transparent)]
pub struct Bf16(u16);

impl Bf16 {
    /// Rounds to nearest, with ties to even. NaN stays NaN.
    #[inline(always)]
    pub const fn nearest(value: f32) -> Self {
        let bits = value.to_bits();
        let rounded = bits.wrapping_add(0x7fff + (bits >> 16 & 1));
        Self((if value.is_nan() { bits | 0x40_0000 } else { rounded } >> 16) as u16)
    }

    #[inline(always)]
    pub const fn widen(self) -> f32 {
        f32::from_bits((self.0 as u32) << 16)
    }
}

impl PartialEq for Bf16 {
    fn eq(&self, other: &Self) -> bool {
        self.widen() == other.widen()
    }
}

impl PartialOrd for Bf16 {
    fn partial_cmp(&self, other: &Self) -> Option<std::cmp::Ordering> {
        self.widen().partial_cmp(&other.widen())
    }
}
