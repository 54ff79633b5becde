//! Vectors in plain Rust, which the compiler maps to whatever the target always has.

use super::{Float, Ptr, Square, Vector};

#[derive(Clone, Copy)]
pub struct Portable<T, const LANES: usize, const TILE_VECTORS: usize>([T; LANES]);

impl<T: Float, const LANES: usize, const TILE: usize> Portable<T, LANES, TILE> {
    #[inline(always)]
    fn zip(mut self, other: Self, op: impl Fn(T, T) -> T) -> Self {
        let mut lane = 0;
        while lane < LANES {
            self.0[lane] = op(self.0[lane], other.0[lane]);
            lane += 1;
        }
        self
    }
}

impl<T: Float, const LANES: usize, const TILE: usize> Vector for Portable<T, LANES, TILE> {
    type Elem = T;
    type Square = Portable<T, 4, 2>;
    const LANES: usize = LANES;
    const TILE_VECTORS: usize = TILE;

    #[inline(always)]
    unsafe fn splat(value: T) -> Self {
        Self([value; LANES])
    }

    #[inline(always)]
    unsafe fn load(from: Ptr<T>) -> Self {
        // SAFETY: the caller vouches for `LANES` elements, and an array is aligned as they are.
        Self(unsafe { *from.raw().cast() })
    }

    #[inline(always)]
    unsafe fn store(self, to: Ptr<T>) {
        // SAFETY: as in `load`.
        unsafe { *to.raw().cast() = self.0 }
    }

    #[inline(always)]
    fn add(self, other: Self) -> Self {
        self.zip(other, T::add)
    }

    #[inline(always)]
    fn sub(self, other: Self) -> Self {
        self.zip(other, T::sub)
    }

    #[inline(always)]
    fn mul(self, other: Self) -> Self {
        self.zip(other, T::mul)
    }

    /// Not fused, since that is a library call where the processor lacks the instruction.
    #[inline(always)]
    fn add_product(self, a: Self, b: Self) -> Self {
        self.add(a.mul(b))
    }
}

impl<T: Float> Square for Portable<T, 4, 2> {
    #[inline(always)]
    fn transpose(rows: [Self; 8]) -> [Self; 8] {
        let mut columns = rows;
        for (index, column) in columns[..4].iter_mut().enumerate() {
            column.0 = [rows[0].0[index], rows[1].0[index], rows[2].0[index], rows[3].0[index]];
        }
        columns
    }
}
