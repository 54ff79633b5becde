//! NEON, which every 64-bit Arm processor has.

use std::arch::aarch64::*;

use super::{MAX_LANES, Permutation, Ptr, Square, Vector};

#[derive(Clone, Copy)]
pub struct Neon(float32x4_t);

impl Vector for Neon {
    type Elem = f32;
    type Square = Self;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 4;

    #[inline(always)]
    unsafe fn splat(value: f32) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vdupq_n_f32(value) })
    }

    #[inline(always)]
    unsafe fn load(from: Ptr<f32>) -> Self {
        // SAFETY: the caller vouches for four elements.
        Self(unsafe { vld1q_f32(from.raw()) })
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<f32>) {
        // SAFETY: the caller vouches for four elements.
        unsafe { vst1q_f32(to.raw(), self.0) }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vaddq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn max_or_other(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vmaxq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn min_or_other(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vminq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vsubq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vmulq_f32(self.0, other.0) })
    }

    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        // SAFETY: the target has NEON.
        Self(unsafe { vfmaq_f32(self.0, a.0, b.0) })
    }

    #[inline(always)]
    unsafe fn load_first(from: Ptr<f32>, count: usize) -> Self {
        // SAFETY: each case reads `count` elements, for which the caller vouches.
        unsafe {
            let (zero, from) = (vdup_n_f32(0.0), from.raw());
            Self(match count {
                0 => vcombine_f32(zero, zero),
                1 => vcombine_f32(vld1_lane_f32::<0>(from, zero), zero),
                2 => vcombine_f32(vld1_f32(from), zero),
                3 => vcombine_f32(vld1_f32(from), vld1_lane_f32::<0>(from.add(2), zero)),
                _ => vld1q_f32(from),
            })
        }
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: each case writes `count` elements, for which the caller vouches.
        unsafe {
            match count {
                0 => {}
                1 => vst1q_lane_f32::<0>(to.raw(), self.0),
                2 => vst1_f32(to.raw(), vget_low_f32(self.0)),
                3 => {
                    vst1_f32(to.raw(), vget_low_f32(self.0));
                    vst1q_lane_f32::<2>((to + 2).raw(), self.0);
                }
                _ => self.store(to),
            }
        }
    }

    #[inline(always)]
    fn permute(self, indices: &Permutation) -> Self {
        // SAFETY: the target has NEON, and there are four indices.
        unsafe {
            // Lane `i` is the bytes `4 * i` to `4 * i + 3`.
            let bytes =
                vmlaq_n_u32(vdupq_n_u32(0x0302_0100), vld1q_u32(indices.as_ptr()), 0x0404_0404);
            let picked = vqtbl1q_u8(vreinterpretq_u8_f32(self.0), vreinterpretq_u8_u32(bytes));
            Self(vreinterpretq_f32_u8(picked))
        }
    }
}

impl Square for Neon {
    #[inline(always)]
    fn transpose(mut rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        for _ in 0..2 {
            let [a, b, c, d, ..] = rows;
            // SAFETY: the target has NEON.
            unsafe {
                (rows[0].0, rows[1].0) = (vzip1q_f32(a.0, c.0), vzip2q_f32(a.0, c.0));
                (rows[2].0, rows[3].0) = (vzip1q_f32(b.0, d.0), vzip2q_f32(b.0, d.0));
            }
        }
        rows
    }
}
