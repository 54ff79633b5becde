//! Vectors of floats, so that one kernel source serves every instruction set.
//!
//! Only the innermost kernels are generic over [`Vector`]. Their drivers reach them through small
//! tables of function pointers, which [`Float::kernels`] fills for an instruction set.
#![allow(unsafe_code)]

#[cfg(target_arch = "aarch64")]
mod neon;
mod pointer;
mod portable;
mod row;
#[cfg(test)]
pub mod testing;
#[cfg(target_arch = "x86_64")]
mod x86;

pub use pointer::Ptr;
use portable::Portable;
pub use row::{across, sum_along};

use super::Isa;
use super::number::{Number, Real};

/// The most lanes that any vector has.
pub const MAX_LANES: usize = 16;

/// For each lane of a result, the lane that it comes from.
pub type Permutation = [u32; MAX_LANES];

/// A float type that has vector kernels.
pub trait Float: Real {
    /// Elements in a cache line.
    const LINE: usize = 64 / size_of::<Self>();

    /// The table `K` for `isa`. Its functions may be called only if `isa` is available.
    fn kernels<K: Kernels<Self>>(isa: Isa) -> K;
}

/// A table of kernels that can be compiled for any vector of `T`.
pub trait Kernels<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self;
}

impl Float for f32 {
    #[inline]
    fn kernels<K: Kernels<Self>>(isa: Isa) -> K {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 => K::compiled_for::<x86::Avx512>(),
            #[cfg(target_arch = "x86_64")]
            Isa::Avx2 => K::compiled_for::<x86::Avx2>(),
            #[cfg(target_arch = "aarch64")]
            Isa::Neon => K::compiled_for::<neon::Neon>(),
            Isa::Portable16 => K::compiled_for::<Portable<f32, 16, 4>>(),
            _ => K::compiled_for::<Portable<f32, 4, 2>>(),
        }
    }
}

impl Float for f64 {
    #[inline]
    fn kernels<K: Kernels<Self>>(isa: Isa) -> K {
        match isa {
            #[cfg(target_arch = "x86_64")]
            Isa::Avx512 | Isa::Avx2 => K::compiled_for::<x86::Avx2Double>(),
            _ => K::compiled_for::<Portable<f64, 2, 2>>(),
        }
    }
}

/// A register of floats. Making one is unsafe, since the processor must have its instruction set;
/// holding one proves that it does.
///
/// Whatever uses these methods must be `#[inline(always)]` all the way up to `compiled_for!`.
/// Otherwise each intrinsic silently becomes a call, at a fiftieth of the speed.
pub trait Vector: Copy {
    type Elem: Float;
    /// The vector that transposes blocks for this instruction set.
    type Square: Square<Elem = Self::Elem>;
    /// What its methods must be compiled for, if the target does not always have it.
    const ISA: Isa = Isa::Portable;
    const LANES: usize;
    /// Vectors in a row of the matrix product's register tile: 2 with 16 registers, 4 with 32.
    const TILE_VECTORS: usize;

    /// Whether `add_low_product` can beat `add_product`.
    const HAS_FASTER_HALF: bool = false;
    /// Whether `splat_pair` and `permute_with` are one instruction each.
    const HAS_PAIRS: bool = false;
    /// Whether `permute_quads` beats `permute`.
    const HAS_FASTER_QUADS: bool = false;

    unsafe fn splat(value: Self::Elem) -> Self;
    unsafe fn load(from: Ptr<Self::Elem>) -> Self;
    unsafe fn store(self, to: Ptr<Self::Elem>);
    fn add(self, other: Self) -> Self;
    fn sub(self, other: Self) -> Self;
    fn mul(self, other: Self) -> Self;
    /// The larger, or `other` if that is NaN.
    fn max_or_other(self, other: Self) -> Self;
    /// The smaller, or `other` if that is NaN.
    fn min_or_other(self, other: Self) -> Self;
    /// `self + a * b`.
    fn add_product(self, a: Self, b: Self) -> Self;

    /// Like `add_product`, for the lower half of the lanes. The others then hold anything.
    #[inline(always)]
    fn add_low_product(self, a: Self, b: Self) -> Self {
        self.add_product(a, b)
    }

    #[inline(always)]
    unsafe fn zero() -> Self {
        // SAFETY: the caller vouches for the instruction set.
        unsafe { Self::splat(Self::Elem::ZERO) }
    }

    /// Reads only the first `count <= LANES` lanes; the others are zero.
    unsafe fn load_first(from: Ptr<Self::Elem>, count: usize) -> Self;
    /// Writes only the first `count <= LANES` lanes.
    unsafe fn store_first(self, to: Ptr<Self::Elem>, count: usize);
    /// Rearranges the lanes. Indices must be below `LANES`.
    fn permute(self, indices: &Permutation) -> Self;

    /// Like `load_first`, for any count, and fast for a whole vector.
    #[inline(always)]
    unsafe fn load_up_to(from: Ptr<Self::Elem>, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` elements.
        unsafe {
            if count >= Self::LANES { Self::load(from) } else { Self::load_first(from, count) }
        }
    }

    /// Like `store_first`, for any count, and fast for a whole vector.
    #[inline(always)]
    unsafe fn store_up_to(self, to: Ptr<Self::Elem>, count: usize) {
        // SAFETY: the caller vouches for `count` elements.
        unsafe { if count >= Self::LANES { self.store(to) } else { self.store_first(to, count) } }
    }

    /// Like `permute`, if no lane leaves its run of four.
    #[inline(always)]
    fn permute_quads(self, indices: &Permutation) -> Self {
        self.permute(indices)
    }

    /// Like `permute`, for the lanes of `self` followed by those of `other`.
    #[inline(always)]
    fn permute_with(self, other: Self, indices: &Permutation) -> Self {
        let both = [self.lanes(), other.lanes()];
        let lane = |index: u32| both[index as usize / Self::LANES][index as usize % Self::LANES];
        // SAFETY: `self` proves the instruction set, and the array holds any vector.
        unsafe { Self::load(Ptr::to(&indices.map(lane))) }
    }

    /// Two neighbouring elements, in each pair of lanes.
    #[inline(always)]
    unsafe fn splat_pair(from: Ptr<Self::Elem>) -> Self {
        // SAFETY: the caller vouches for the instruction set and both elements.
        unsafe {
            let lanes: [_; MAX_LANES] = std::array::from_fn(|lane| (from + lane % 2).read());
            Self::load(Ptr::to(&lanes))
        }
    }

    /// `self`, with NaN wherever `value` is not finite.
    #[inline(always)]
    fn probe(self, value: Self) -> Self {
        // SAFETY: `self` proves the instruction set.
        self.add_product(value, unsafe { Self::zero() })
    }

    #[inline(always)]
    fn has_nan(self) -> bool {
        self.lanes().iter().any(|lane| lane.is_nan())
    }

    /// The lanes, followed by zeros.
    #[inline(always)]
    fn lanes(self) -> [Self::Elem; MAX_LANES] {
        let mut lanes = [Self::Elem::ZERO; MAX_LANES];
        // SAFETY: the array holds any vector.
        unsafe { self.store(Ptr::to_mut(&mut lanes)) };
        lanes
    }
}

/// A vector that can transpose a square block.
pub trait Square: Vector {
    /// Transposes the first `LANES` rows.
    fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES];
}

/// Runs the block in a function of its own that is compiled for the vector type.
///
/// A short kernel should unpack its arguments inside the block. Outside, they are copied in wider
/// loads than they were stored in, and such a load waits for all stores of the kernel before.
macro_rules! compiled_for {
    ($V:ty, $body:block) => {
        $crate::cpu::isa::compiled_if!(
            avx512: const { matches!(<$V>::ISA, $crate::cpu::Isa::Avx512) },
            avx2: const { matches!(<$V>::ISA, $crate::cpu::Isa::Avx2) },
            $crate::cpu::isa::once(#[inline(always)] move || $body)
        )
    };
}

/// Repeats the block with `$index` a constant below `$count`, which is at most 16. Unlike a loop,
/// this always leaves arrays of vectors in registers.
macro_rules! unroll {
    ($index:ident < $count:expr, $body:block) => {
        $crate::cpu::simd::unroll!(@ $index, $count, $body, 0 1 2 3 4 5 6 7 8 9 10 11 12 13 14 15)
    };
    (@ $index:ident, $count:expr, $body:block, $($value:literal)*) => {
        const { assert!($count <= 16) };
        $(if const { $value < $count } {
            let $index: usize = std::convert::identity($value);
            $body
        })*
    };
}

pub(super) use {compiled_for, unroll};

/// The number of different places in a page at which rows start that are `step` apart. They can
/// use no more sets of the first cache than that.
pub fn cache_sets<T>(step: usize) -> usize {
    const PAGE: usize = 4096;
    PAGE >> (step * size_of::<T>()).trailing_zeros().min(PAGE.ilog2())
}

/// Rounds a stride up to an odd number of cache lines, so that rows spread over the cache's sets.
pub fn odd_lines<T: Float>(len: usize) -> usize {
    (len.div_ceil(T::LINE) | 1).saturating_mul(T::LINE)
}
