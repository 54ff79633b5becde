//! The product of one or two rows with packed panels.

use crate::cpu::gemm::{Product, Start};
use crate::cpu::simd::{Float, Kernels, Vector, compiled_for, unroll};

/// Up to this many rows, a register tile would mostly repeat them.
pub const FEW_ROWS: usize = 2;
/// The most vectors that are summed side by side, in all rows together.
const SUMS: usize = 8;

/// Like `Gemm::multiply`, for few rows whose operands have no gaps. The bits are the same, unless
/// that pairs its sums.
pub struct FewRows<T>(pub unsafe fn(&Product<T>));

impl<T: Float> Kernels<T> for FewRows<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(multiply_rows::<V>)
    }
}

unsafe fn multiply_rows<V: Vector>(product: &Product<V::Elem>) {
    // SAFETY: the runs of vectors cover the caller's columns once.
    unsafe {
        compiled_for!(V, {
            let (vectors, mut first) = (product.columns.div_ceil(V::LANES), 0);
            while first < vectors {
                first += match (product.a_rows.len(), vectors - first) {
                    (1, ..=2) => sum_vectors::<V, 1, 2>(product, first),
                    (1, 3..=4) => sum_vectors::<V, 1, 4>(product, first),
                    (1, 5..=6) => sum_vectors::<V, 1, 6>(product, first),
                    (1, _) => sum_vectors::<V, 1, SUMS>(product, first),
                    (_, ..=2) => sum_vectors::<V, FEW_ROWS, 2>(product, first),
                    _ => sum_vectors::<V, FEW_ROWS, { SUMS / FEW_ROWS }>(product, first),
                };
            }
        })
    }
}

/// Returns how many vectors it takes from `first` on. Where they run out, the last is repeated and
/// not stored.
#[inline(always)]
unsafe fn sum_vectors<V: Vector, const ROWS: usize, const VECTORS: usize>(
    product: &Product<V::Elem>,
    first: usize,
) -> usize {
    let Product { a, a_rows, depth, b, b_step, b_panel_step, columns, c, c_rows, start, .. } =
        *product;
    let (last, a): (_, [_; ROWS]) =
        ((columns - 1) / V::LANES, std::array::from_fn(|row| a + a_rows[row]));
    // SAFETY: vectors are clamped to the caller's columns, and only those columns are written.
    unsafe {
        let (mut weights, mut sums) = ([b; VECTORS], [[V::zero(); ROWS]; VECTORS]);
        unroll!(v < VECTORS, {
            let vector = last.min(first + v);
            weights[v] =
                b + vector / V::TILE_VECTORS * b_panel_step + vector % V::TILE_VECTORS * V::LANES;
        });
        for k in 0..depth.len() {
            let mut factors = [V::zero(); ROWS];
            unroll!(r < ROWS, {
                factors[r] = V::splat((a[r] + k).read());
            });
            unroll!(v < VECTORS, {
                let weight = V::load(weights[v] + k * b_step);
                for r in 0..ROWS {
                    sums[v][r] = sums[v][r].add_product(factors[r], weight);
                }
            });
        }
        for r in 0..ROWS {
            let c = c + c_rows[r];
            let start = match start {
                Start::Zero => None,
                Start::Bias(bias) => Some(bias),
                Start::Result => Some(c),
            };
            unroll!(v < VECTORS, {
                if first + v <= last {
                    let (mut sum, column) = (sums[v][r], (first + v) * V::LANES);
                    if let Some(start) = start {
                        sum = sum.add(V::load_up_to(start + column, columns - column));
                    }
                    sum.store_up_to(c + column, columns - column);
                }
            });
        }
    }
    VECTORS
}
