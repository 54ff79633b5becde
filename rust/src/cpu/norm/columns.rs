//! The sums of batch norm for the tiles of a plan, which lie in the cache: float32 rows with any
//! gaps between them, summed down each column in registers.
#![allow(unsafe_code)]

use crate::backend::{View, ViewMut};
use crate::base::Result;
use crate::cpu::host::rows_mut;
use crate::cpu::lookahead::{self, Lookahead, Runs};
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, MAX_LANES, Ptr, Vector, compiled_for, unroll};
use crate::cpu::threads::{self, GRAIN, share};
use crate::cpu::{Cpu, Isa, Scratch};

/// The most rows that are summed in single precision, and of those in one register.
const ROWS: usize = 1024;
const RUN: usize = 32;
/// The elements that are summed at once should stay in the second-level cache.
const BLOCK: usize = 2 * GRAIN;
/// The most partial sums for each column, and so the most threads that a sum can use.
const PARTS: usize = 64;

/// Rows of a matrix: the first, and the elements between them.
type Rows<T> = (Ptr<T>, usize);

/// To use it, `count` rows of `columns` must be valid, and so many elements of the mean.
#[derive(Clone, Copy)]
struct Terms<T> {
    x: Rows<T>,
    /// With a gradient `g` and a mean, the sums are of `g` and `g * (x - mean)`, else of `x` and `x²`.
    gradient: Option<(Rows<T>, Ptr<T>)>,
    count: usize,
    columns: usize,
}

struct Kernel<T>(unsafe fn(&Terms<T>, [&mut [f64]; 2]));

impl<T: Float> Kernels<T> for Kernel<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(add_sums::<V>)
    }
}

fn rows(view: &View) -> Rows<f32> {
    (Ptr::of(view), view.strides()[0])
}

impl Cpu {
    /// The sums of each column of float32 `(rows, columns)`, and of its squares, as the two rows of
    /// a float64 output. The rows of both may have gaps between them.
    pub fn moments(&self, input: View, output: ViewMut) -> Result<()> {
        let (count, columns) = (input.shape()[0], input.shape()[1]);
        sum(Terms { x: rows(&input), gradient: None, count, columns }, output)
    }

    /// Like `moments`, for the sums of `grad` and of `grad * (input - mean)`.
    pub fn gradient_sums(&self, [grad, input, mean]: [View; 3], output: ViewMut) -> Result<()> {
        let (count, columns) = (input.shape()[0], input.shape()[1]);
        let gradient = Some((rows(&grad), Ptr::of(&mean)));
        sum(Terms { x: rows(&input), gradient, count, columns }, output)
    }
}

fn sum(terms: Terms<f32>, output: ViewMut) -> Result<()> {
    let (Kernel(kernel), Terms { count, columns, .. }) = (f32::kernels(Isa::current()), terms);
    let blocks = count.div_ceil((BLOCK / columns).clamp(RUN, ROWS));
    let parts = blocks.min(PARTS).min((count * columns).div_ceil(BLOCK));
    let of_block = |block: usize| {
        let own = share(count, block, blocks);
        let from = |(first, step): Rows<f32>| (first + own.start * step, step);
        let gradient = terms.gradient.map(|(grad, mean)| (from(grad), mean));
        Terms { x: from(terms.x), gradient, count: own.len(), columns }
    };
    let memory_of = |Terms { x, gradient, count, .. }: Terms<f32>| {
        let run =
            |(first, step): Rows<f32>| first.raw().addr()..(first + count * step).raw().addr();
        [x].into_iter().chain(gradient.map(|(grad, _)| grad)).map(run).collect::<Runs>()
    };
    let is_in_tile = Lookahead::new().is_open();
    let mut partial = Scratch::<f64>::new(parts * 2 * columns)?;
    threads::for_each_chunk(&mut partial, 2 * columns, |part, totals| {
        totals.fill(0.0);
        for block in share(blocks, part, parts) {
            // SAFETY: the block is some rows of the caller's views.
            let mut add =
                || unsafe { kernel(&of_block(block), totals.split_at_mut(columns).into()) };
            // Going down columns is an order that processors do not foresee.
            match block + 1 < blocks && !is_in_tile {
                true => lookahead::during(memory_of(of_block(block + 1)), add),
                false => add(),
            }
        }
    });
    for (index, totals) in rows_mut::<f64, 2>(output).into_iter().enumerate() {
        let mut terms = partial.chunks(columns).skip(index).step_by(2);
        totals.copy_from_slice(terms.next().expect("there is a part"));
        terms.for_each(|terms| {
            totals.iter_mut().zip(terms).for_each(|(total, term)| *total += term)
        });
    }
    Ok(())
}

unsafe fn add_sums<V: Vector>(terms: &Terms<V::Elem>, mut totals: [&mut [f64]; 2]) {
    // SAFETY: each call takes some of the caller's columns.
    unsafe {
        compiled_for!(V, {
            let (mut first, ahead) = (0, &mut Lookahead::new());
            while first < terms.columns {
                let left = terms.columns - first;
                first += match (terms.gradient.is_some(), left >= 2 * V::LANES) {
                    (false, true) => {
                        add_columns::<V, 2, false>(terms, first, V::LANES, &mut totals, ahead)
                    }
                    (true, true) => {
                        add_columns::<V, 2, true>(terms, first, V::LANES, &mut totals, ahead)
                    }
                    (false, false) => {
                        add_columns::<V, 1, false>(terms, first, left, &mut totals, ahead)
                    }
                    (true, false) => {
                        add_columns::<V, 1, true>(terms, first, left, &mut totals, ahead)
                    }
                };
            }
        })
    }
}

/// Takes `N` vectors of up to `lanes` columns each, and returns how many columns those were.
#[inline(always)]
unsafe fn add_columns<V: Vector, const N: usize, const GRADIENT: bool>(
    &Terms { x, gradient, count, .. }: &Terms<V::Elem>,
    first: usize,
    lanes: usize,
    [sums, products]: &mut [&mut [f64]; 2],
    ahead: &mut Lookahead,
) -> usize {
    let (g, mean) = gradient.unwrap_or((x, x.0));
    // SAFETY: the loads are of the caller's rows and columns.
    unsafe {
        macro_rules! load {
            ($rows:expr, $row:expr, $vector:expr) => {
                V::load_up_to($rows.0 + $row * $rows.1 + first + $vector * V::LANES, lanes)
            };
        }
        // Sums about a point near the mean keep their digits. A few rows give one.
        let mut centres = [V::zero(); N];
        unroll!(v < N, {
            centres[v] = match GRADIENT {
                true => load!((mean, 0), 0, v),
                false => {
                    let early = load!(x, count / 9, v).add(load!(x, 3 * count / 9, v));
                    let late = load!(x, 5 * count / 9, v).add(load!(x, 7 * count / 9, v));
                    early.add(late).mul(V::splat(V::Elem::from_f64(0.25)))
                }
            };
        });
        let mut totals = [[V::zero(); 2]; N];
        for start in (0..count).step_by(RUN) {
            ahead.fetch(RUN * N * 4);
            let mut short = [[V::zero(); 2]; N];
            for row in start..count.min(start + RUN) {
                unroll!(v < N, {
                    let distance = load!(x, row, v).sub(centres[v]);
                    let term = if GRADIENT { load!(g, row, v) } else { distance };
                    short[v] = [short[v][0].add(term), short[v][1].add_product(term, distance)];
                });
            }
            unroll!(v < N, {
                totals[v] = [totals[v][0].add(short[v][0]), totals[v][1].add(short[v][1])];
            });
        }
        let lanes = lanes.min(V::LANES);
        unroll!(v < N, {
            let (sum, product, centre) =
                (totals[v][0].lanes(), totals[v][1].lanes(), centres[v].lanes());
            let own = first + v * V::LANES..first + v * V::LANES + lanes;
            let (sums, products) = (&mut sums[own.clone()], &mut products[own]);
            for lane in 0..lanes.min(MAX_LANES) {
                let (sum, product) = (sum[lane].cast::<f64>(), product[lane].cast::<f64>());
                let centre = if GRADIENT { 0.0 } else { centre[lane].cast::<f64>() };
                sums[lane] += if GRADIENT { sum } else { sum + centre * count as f64 };
                products[lane] += if GRADIENT {
                    product
                } else {
                    product + centre * (2.0 * sum + centre * count as f64)
                };
            }
        });
        N * lanes
    }
}
