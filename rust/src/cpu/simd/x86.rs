//! AVX2 and AVX-512.

use std::arch::x86_64::*;

use super::portable::Portable;
use super::{MAX_LANES, Permutation, Ptr, Square, Vector};
use crate::cpu::Isa;

/// The methods that are one intrinsic each.
macro_rules! intrinsics {
    (
        $isa:ident, $splat:ident, $load:ident, $store:ident, $fma:ident,
        $($name:ident = $op:ident),*
    ) => {
        const ISA: Isa = Isa::$isa;

        #[inline(always)]
        unsafe fn splat(value: Self::Elem) -> Self {
            // SAFETY: the caller vouches for the instruction set.
            Self(unsafe { $splat(value) })
        }

        #[inline(always)]
        unsafe fn load(from: Ptr<Self::Elem>) -> Self {
            // SAFETY: the caller vouches for the instruction set and the elements.
            Self(unsafe { $load(from.raw()) })
        }

        #[inline(always)]
        unsafe fn store(self, to: Ptr<Self::Elem>) {
            // SAFETY: the caller vouches for the elements.
            unsafe { $store(to.raw(), self.0) }
        }

        #[inline(always)]
        fn add_product(self, a: Self, b: Self) -> Self {
            // SAFETY: `self` proves the instruction set.
            Self(unsafe { $fma(a.0, b.0, self.0) })
        }

        $(#[inline(always)]
        fn $name(self, other: Self) -> Self {
            // SAFETY: `self` proves the instruction set.
            Self(unsafe { $op(self.0, other.0) })
        })*
    };
}

#[derive(Clone, Copy)]
pub struct Avx2(__m256);

/// A mask of the first `words <= 8` 32-bit words.
#[inline(always)]
unsafe fn first_words(words: usize) -> __m256i {
    static EDGE: [i32; 16] = [-1, -1, -1, -1, -1, -1, -1, -1, 0, 0, 0, 0, 0, 0, 0, 0];
    // SAFETY: the eight words lie inside the table.
    unsafe { _mm256_loadu_si256(EDGE.as_ptr().add(8 - words).cast()) }
}

impl Vector for Avx2 {
    type Elem = f32;
    type Square = Self;
    const LANES: usize = 8;
    const TILE_VECTORS: usize = 2;
    const HAS_FASTER_QUADS: bool = true;

    intrinsics! {
        Avx2, _mm256_set1_ps, _mm256_loadu_ps, _mm256_storeu_ps, _mm256_fmadd_ps,
        add = _mm256_add_ps, sub = _mm256_sub_ps, mul = _mm256_mul_ps,
        max_or_other = _mm256_max_ps, min_or_other = _mm256_min_ps
    }

    #[inline(always)]
    unsafe fn load_first(from: Ptr<f32>, count: usize) -> Self {
        // SAFETY: masked lanes are not read, and the caller vouches for the others.
        Self(unsafe { _mm256_maskload_ps(from.raw(), first_words(count)) })
    }

    /// In pieces, since a masked store is microcoded on AMD's processors.
    #[inline(always)]
    unsafe fn store_first(self, mut to: Ptr<f32>, mut count: usize) {
        // SAFETY: the pieces add up to `count` elements, for which the caller vouches.
        unsafe {
            let mut rest = _mm256_castps256_ps128(self.0);
            if count >= 4 {
                _mm_storeu_ps(to.raw(), rest);
                (rest, to, count) = (_mm256_extractf128_ps::<1>(self.0), to + 4, count - 4);
            }
            if count >= 2 {
                _mm_storeu_si64(to.raw().cast(), _mm_castps_si128(rest));
                (rest, to, count) = (_mm_movehl_ps(rest, rest), to + 2, count - 2);
            }
            match count {
                0 => {}
                1 => _mm_store_ss(to.raw(), rest),
                _ => _mm_storeu_si64(to.raw().cast(), _mm_castps_si128(rest)),
            }
        }
    }

    #[inline(always)]
    fn permute(self, indices: &Permutation) -> Self {
        // SAFETY: `self` proves the instruction set, and there are eight indices.
        Self(unsafe {
            _mm256_permutevar8x32_ps(self.0, _mm256_loadu_si256(indices.as_ptr().cast()))
        })
    }

    #[inline(always)]
    fn permute_quads(self, indices: &Permutation) -> Self {
        // SAFETY: as in `permute`. Only the low two bits of an index count.
        Self(unsafe { _mm256_permutevar_ps(self.0, _mm256_loadu_si256(indices.as_ptr().cast())) })
    }
}

impl Square for Avx2 {
    #[inline(always)]
    fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        /// Interleaves rows 0 with 2, and 1 with 3. Done twice, that transposes each half.
        #[inline(always)]
        fn interleave([a, b, c, d]: [Avx2; 4]) -> [Avx2; 4] {
            // SAFETY: the vectors prove the instruction set.
            unsafe {
                [
                    Avx2(_mm256_unpacklo_ps(a.0, c.0)),
                    Avx2(_mm256_unpackhi_ps(a.0, c.0)),
                    Avx2(_mm256_unpacklo_ps(b.0, d.0)),
                    Avx2(_mm256_unpackhi_ps(b.0, d.0)),
                ]
            }
        }
        let [a, b, c, d, e, f, g, h, ..] = rows;
        let top = interleave(interleave([a, b, c, d]));
        let bottom = interleave(interleave([e, f, g, h]));
        let mut columns = rows;
        super::unroll!(i < 4, {
            // SAFETY: the vectors prove the instruction set.
            unsafe {
                columns[i].0 = _mm256_permute2f128_ps::<0x20>(top[i].0, bottom[i].0);
                columns[i + 4].0 = _mm256_permute2f128_ps::<0x31>(top[i].0, bottom[i].0);
            }
        });
        columns
    }
}

#[derive(Clone, Copy)]
pub struct Avx2Double(__m256d);

impl Vector for Avx2Double {
    type Elem = f64;
    type Square = Portable<f64, 4, 2>;
    const LANES: usize = 4;
    const TILE_VECTORS: usize = 2;

    intrinsics! {
        Avx2, _mm256_set1_pd, _mm256_loadu_pd, _mm256_storeu_pd, _mm256_fmadd_pd,
        add = _mm256_add_pd, sub = _mm256_sub_pd, mul = _mm256_mul_pd,
        max_or_other = _mm256_max_pd, min_or_other = _mm256_min_pd
    }

    #[inline(always)]
    unsafe fn load_first(from: Ptr<f64>, count: usize) -> Self {
        // SAFETY: masked lanes are not read, and the caller vouches for the others.
        Self(unsafe { _mm256_maskload_pd(from.raw(), first_words(2 * count)) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f64>, count: usize) {
        // SAFETY: masked lanes are not written, and the caller vouches for the others.
        unsafe { _mm256_maskstore_pd(to.raw(), first_words(2 * count), self.0) }
    }

    #[inline(always)]
    fn permute(self, indices: &Permutation) -> Self {
        // SAFETY: `self` proves the instruction set, and there are four indices.
        unsafe {
            // Lane `i` is the words `2 * i` and `2 * i + 1`.
            let lanes = _mm256_cvtepu32_epi64(_mm_loadu_si128(indices.as_ptr().cast()));
            let words =
                _mm256_or_si256(_mm256_slli_epi64::<1>(lanes), _mm256_slli_epi64::<33>(lanes));
            let words = _mm256_or_si256(words, _mm256_set1_epi64x(1 << 32));
            Self(_mm256_castps_pd(_mm256_permutevar8x32_ps(_mm256_castpd_ps(self.0), words)))
        }
    }
}

#[derive(Clone, Copy)]
pub struct Avx512(__m512);

#[inline(always)]
fn first_bits(count: usize) -> __mmask16 {
    ((1u32 << count) - 1) as __mmask16
}

impl Vector for Avx512 {
    type Elem = f32;
    type Square = Self;
    const LANES: usize = 16;
    const TILE_VECTORS: usize = 4;
    /// Some processors take two turns for a whole vector.
    const HAS_FASTER_HALF: bool = true;
    const HAS_PAIRS: bool = true;

    intrinsics! {
        Avx512, _mm512_set1_ps, _mm512_loadu_ps, _mm512_storeu_ps, _mm512_fmadd_ps,
        add = _mm512_add_ps, sub = _mm512_sub_ps, mul = _mm512_mul_ps,
        max_or_other = _mm512_max_ps, min_or_other = _mm512_min_ps
    }

    #[inline(always)]
    fn add_low_product(self, a: Self, b: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        unsafe {
            let (a, b) = (_mm512_castps512_ps256(a.0), _mm512_castps512_ps256(b.0));
            Self(_mm512_zextps256_ps512(_mm256_fmadd_ps(a, b, _mm512_castps512_ps256(self.0))))
        }
    }

    #[inline(always)]
    unsafe fn load_first(from: Ptr<f32>, count: usize) -> Self {
        // SAFETY: masked lanes are not read, and the caller vouches for the others.
        Self(unsafe { _mm512_maskz_loadu_ps(first_bits(count), from.raw()) })
    }

    #[inline(always)]
    unsafe fn store_first(self, to: Ptr<f32>, count: usize) {
        // SAFETY: masked lanes are not written, and the caller vouches for the others.
        unsafe { _mm512_mask_storeu_ps(to.raw(), first_bits(count), self.0) }
    }

    #[inline(always)]
    fn permute(self, indices: &Permutation) -> Self {
        // SAFETY: `self` proves the instruction set, and there are sixteen indices.
        Self(unsafe { _mm512_permutexvar_ps(_mm512_loadu_si512(indices.as_ptr().cast()), self.0) })
    }

    #[inline(always)]
    fn permute_with(self, other: Self, indices: &Permutation) -> Self {
        // SAFETY: as in `permute`.
        Self(unsafe {
            _mm512_permutex2var_ps(self.0, _mm512_loadu_si512(indices.as_ptr().cast()), other.0)
        })
    }

    #[inline(always)]
    unsafe fn splat_pair(from: Ptr<f32>) -> Self {
        // SAFETY: the caller vouches for the instruction set and both elements.
        Self(unsafe { _mm512_castpd_ps(_mm512_set1_pd(from.raw().cast::<f64>().read_unaligned())) })
    }
}

impl Square for Avx512 {
    #[inline(always)]
    fn transpose(mut rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        // SAFETY: the vectors prove the instruction set.
        unsafe {
            // Two rounds transpose each block of 4 x 4, and two more move the blocks.
            super::unroll!(_round < 2, {
                let old = rows;
                super::unroll!(pair < 8, {
                    let first = pair / 2 * 4 + pair % 2;
                    rows[2 * pair].0 = _mm512_unpacklo_ps(old[first].0, old[first + 2].0);
                    rows[2 * pair + 1].0 = _mm512_unpackhi_ps(old[first].0, old[first + 2].0);
                });
            });
            super::unroll!(_round < 2, {
                let old = rows;
                super::unroll!(pair < 8, {
                    let first = pair / 4 * 8 + pair % 4;
                    rows[pair].0 = _mm512_shuffle_f32x4::<0x88>(old[first].0, old[first + 4].0);
                    rows[pair + 8].0 = _mm512_shuffle_f32x4::<0xdd>(old[first].0, old[first + 4].0);
                });
            });
        }
        rows
    }
}
