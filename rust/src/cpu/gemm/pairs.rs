//! The sums of a register tile that is at most one vector wide, two steps of depth at a time.
//!
//! So few columns leave lanes empty, or make too few sums to keep the multipliers busy. Here each
//! column has two neighbouring lanes, for the even and the odd steps, which are added at the end.

use crate::cpu::simd::{MAX_LANES, Permutation, Ptr, Vector, unroll};

/// The least depth that repays the adding of the lanes.
pub const LEAST_DEPTH: usize = 16;

/// Two neighbouring lanes come from indices that are `within` apart, and two pairs `between`.
const fn pattern(first: usize, within: usize, between: usize) -> Permutation {
    let (mut indices, mut lane) = ([0; MAX_LANES], 0);
    while lane < MAX_LANES {
        indices[lane] = (first + lane % 2 * within + lane / 2 * between) as u32;
        lane += 1;
    }
    indices
}

/// The lower or the upper halves of two vectors, lane by lane in turns.
const INTERLEAVED: [Permutation; 2] =
    [pattern(0, MAX_LANES, 1), pattern(MAX_LANES / 2, MAX_LANES, 1)];
/// The even or the odd lanes of two vectors.
const ALTERNATE: [Permutation; 2] = [pattern(0, 2, 4), pattern(1, 2, 4)];

/// For each row, the lower and the upper half of the columns. Vectors must have `MAX_LANES`.
pub struct PairedSums<V, const ROWS: usize>([[V; 2]; ROWS]);

impl<V: Vector, const ROWS: usize> PairedSums<V, ROWS> {
    #[inline(always)]
    pub fn new(zero: V) -> Self {
        Self([[zero; 2]; ROWS])
    }

    /// Adds the steps at `offset` and after it in each row of `a`, to the first so many halves.
    ///
    /// # Safety
    /// Both must be steps of a product, and `b` their rows of the other matrix.
    #[inline(always)]
    pub unsafe fn add(
        &mut self,
        halves: usize,
        a: &[Ptr<V::Elem>; ROWS],
        offset: usize,
        b: [Ptr<V::Elem>; 2],
    ) {
        // SAFETY: the caller's promise.
        unsafe {
            let (even, odd) = (V::load(b[0]), V::load(b[1]));
            let low = even.permute_with(odd, &INTERLEAVED[0]);
            let high = even.permute_with(odd, &INTERLEAVED[1]);
            unroll!(r < ROWS, {
                let pair = V::splat_pair(a[r] + offset);
                self.0[r][0] = self.0[r][0].add_product(pair, low);
                if halves == 2 {
                    self.0[r][1] = self.0[r][1].add_product(pair, high);
                }
            });
        }
    }

    /// The sums of a row, with one lane for each column.
    #[inline(always)]
    pub fn of_row(&self, row: usize) -> V {
        let [low, high] = self.0[row];
        low.permute_with(high, &ALTERNATE[0]).add(low.permute_with(high, &ALTERNATE[1]))
    }
}
