//! The product of a single row with packed panels.

use crate::cpu::gemm::{Product, Start};
use crate::cpu::simd::{Float, Kernels, Vector, compiled_for, unroll};

/// The most vectors that are summed side by side.
const ROW_VECTORS: usize = 8;

/// Like `Gemm::multiply`, and with the same bits, for one row whose operands have no gaps.
pub struct OneRow<T>(pub unsafe fn(&Product<T>));

impl<T: Float> Kernels<T> for OneRow<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(multiply_row::<V>)
    }
}

unsafe fn multiply_row<V: Vector>(product: &Product<V::Elem>) {
    // SAFETY: the runs of vectors cover the caller's columns once.
    unsafe {
        compiled_for!(V, {
            let (vectors, mut first) = (product.columns.div_ceil(V::LANES), 0);
            while first < vectors {
                match vectors - first {
                    ..=2 => sum_vectors::<V, 2>(product, first),
                    3..=4 => sum_vectors::<V, 4>(product, first),
                    5..=6 => sum_vectors::<V, 6>(product, first),
                    _ => sum_vectors::<V, ROW_VECTORS>(product, first),
                }
                first += ROW_VECTORS;
            }
        })
    }
}

/// The vectors from `first` on. Where they run out, the last is repeated and not stored.
#[inline(always)]
unsafe fn sum_vectors<V: Vector, const VECTORS: usize>(product: &Product<V::Elem>, first: usize) {
    let Product { a, depth, b, b_step, b_panel_step, columns, c, start, .. } = *product;
    let last = (columns - 1) / V::LANES;
    // SAFETY: vectors are clamped to the caller's columns, and only those columns are written.
    unsafe {
        let (mut weights, mut sums) = ([b; VECTORS], [V::zero(); VECTORS]);
        unroll!(v < VECTORS, {
            let vector = last.min(first + v);
            weights[v] =
                b + vector / V::TILE_VECTORS * b_panel_step + vector % V::TILE_VECTORS * V::LANES;
        });
        for k in 0..depth.len() {
            let factor = V::splat((a + k).read());
            unroll!(v < VECTORS, {
                sums[v] = sums[v].add_product(factor, V::load(weights[v] + k * b_step));
            });
        }
        let start = match start {
            Start::Zero => None,
            Start::Bias(bias) => Some(bias),
            Start::Result => Some(c),
        };
        unroll!(v < VECTORS, {
            if first + v <= last {
                let column = (first + v) * V::LANES;
                if let Some(start) = start {
                    sums[v] = sums[v].add(V::load_up_to(start + column, columns - column));
                }
                sums[v].store_up_to(c + column, columns - column);
            }
        });
    }
}
