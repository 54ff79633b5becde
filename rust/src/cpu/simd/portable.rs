//! Vectors in plain Rust, which the compiler maps to whatever the target always has.

use super::{Float, MAX_LANES, Permutation, Ptr, Square, Vector};

#[derive(Clone, Copy)]
pub struct Portable<T, const LANES: usize, const TILE_VECTORS: usize>([T; LANES]);

impl<T: Float, const LANES: usize, const TILE: usize> Portable<T, LANES, TILE> {
    /// Vectors of 16 lanes are for tests, and inlining them would double the time to compile.
    #[inline]
    fn run<R>(body: impl FnOnce() -> R) -> R {
        #[inline(never)]
        fn apart<R>(body: impl FnOnce() -> R) -> R {
            body()
        }
        if const { LANES > 4 } { apart(body) } else { body() }
    }

    #[inline]
    fn from_lanes(lane: impl Fn(usize) -> T) -> Self {
        Self::run(|| {
            let (mut lanes, mut index) = ([T::ZERO; LANES], 0);
            while index < LANES {
                lanes[index] = lane(index);
                index += 1;
            }
            Self(lanes)
        })
    }
}

impl<T: Float, const LANES: usize, const TILE: usize> Vector for Portable<T, LANES, TILE> {
    type Elem = T;
    type Square = Portable<T, 4, 2>;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = TILE;
    /// So that tests without AVX-512 take the same paths.
    const HAS_PAIRS: bool = LANES == MAX_LANES;

    #[inline]
    unsafe fn splat(value: T) -> Self {
        Self::from_lanes(|_| value)
    }

    #[inline]
    unsafe fn load(from: Ptr<T>) -> Self {
        // SAFETY: the caller vouches for `LANES` elements, and an array is aligned as they are.
        Self(unsafe { *from.raw().cast() })
    }

    #[inline]
    unsafe fn store(self, to: Ptr<T>) {
        // SAFETY: as in `load`.
        unsafe { *to.raw().cast() = self.0 }
    }

    #[inline]
    fn add(self, other: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane] + other.0[lane])
    }

    #[inline]
    fn max_or_other(self, other: Self) -> Self {
        Self::from_lanes(
            |lane| if self.0[lane] > other.0[lane] { self.0[lane] } else { other.0[lane] },
        )
    }

    #[inline]
    fn min_or_other(self, other: Self) -> Self {
        Self::from_lanes(
            |lane| if self.0[lane] < other.0[lane] { self.0[lane] } else { other.0[lane] },
        )
    }

    #[inline]
    fn sub(self, other: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane] - other.0[lane])
    }

    #[inline]
    fn mul(self, other: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane] * other.0[lane])
    }

    /// Not fused, since that is a library call where the processor lacks the instruction.
    #[inline]
    fn add_product(self, a: Self, b: Self) -> Self {
        Self::from_lanes(|lane| self.0[lane] + a.0[lane] * b.0[lane])
    }

    #[inline]
    unsafe fn load_first(from: Ptr<T>, count: usize) -> Self {
        // SAFETY: the caller vouches for `count` elements.
        let read = |lane| unsafe { (from + lane).read() };
        Self::from_lanes(|lane| if lane < count { read(lane) } else { T::ZERO })
    }

    #[inline(never)]
    unsafe fn store_first(self, to: Ptr<T>, count: usize) {
        // SAFETY: the caller vouches for `count` elements.
        unsafe { to.copy_from(Ptr::to(&self.0), count) }
    }

    #[inline]
    fn permute(self, indices: &Permutation) -> Self {
        Self::from_lanes(|lane| self.0[indices[lane] as usize % LANES])
    }
}

impl<T: Float> Square for Portable<T, 4, 2> {
    #[inline]
    fn transpose(rows: [Self; MAX_LANES]) -> [Self; MAX_LANES] {
        let mut columns = rows;
        for (index, column) in columns[..4].iter_mut().enumerate() {
            column.0 = [rows[0].0[index], rows[1].0[index], rows[2].0[index], rows[3].0[index]];
        }
        columns
    }
}
