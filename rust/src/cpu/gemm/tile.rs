//! The register-tile kernel, which does the arithmetic of matrix products and dense convolutions.

use super::Epilogue;
use super::pairs::{self, PairedSums};
use super::prefetch::{PrefetchRun, Prefetcher};
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Ptr, Vector, compiled_for, unroll};

/// Rows of the register tile, on every instruction set.
pub const TILE_ROWS: usize = 6;
/// Rows of the tile that finishes a matrix. A lower one would only wait on its own sums.
const SHORT_ROWS: usize = 4;
/// Steps of depth in each turn of the inner loop.
const UNROLL: usize = 4;

/// The kinds of tile: any, one whose operands lie without gaps, and one that ends in half a vector.
const PLAIN: u8 = 0;
const DENSE: u8 = 1;
const HALF: u8 = 2;
/// Those with [`PairedSums`], of one vector and of half of one.
const PAIRS: u8 = 3;
const HALF_PAIRS: u8 = 4;

/// The lines that a turn fetches ahead, which is about what memory delivers in that time.
const fn lines_ahead<V: Vector>(vectors: usize) -> usize {
    if vectors * V::LANES > 2 * V::Elem::LINE { vectors } else { 2 }
}

/// What the sums of a product are added to.
#[derive(Clone, Copy)]
pub enum Start<T> {
    Zero,
    /// One value for each column.
    Bias(Ptr<T>),
    /// What the result holds already.
    Result,
}

impl<T: Float> Start<T> {
    /// For the block of a product that begins at `depth` and `column`.
    pub fn of_block(bias: Option<Ptr<T>>, depth: usize, column: usize) -> Self {
        match bias {
            _ if depth > 0 => Self::Result,
            Some(bias) => Self::Bias(bias + column),
            None => Self::Zero,
        }
    }
}

/// `c[c_rows[r] + j] = start + Σ a[a_rows[r] + depth[k]] * b[k * b_step + j]`.
///
/// The offset tables make `a` any strided matrix, and equally the windows of an image. Columns come
/// in panels as wide as the register tile. To use it, every element named here must be valid, `b`
/// must be readable up to the end of its last vector, and no two rows of `c` may overlap.
///
/// The order of a sum can depend on the width of its panel, but never on its row. So threads may cut
/// the rows anywhere, and the columns only between panels.
#[derive(Clone, Copy)]
pub struct Product<'a, T> {
    pub a: Ptr<T>,
    pub a_rows: &'a [usize],
    pub depth: &'a [usize],
    /// Promises that the depth comes in fours of neighbouring offsets. That is faster to walk, and
    /// lets a narrow panel use [`PairedSums`]. All other sums are taken in order.
    pub in_fours: bool,
    pub b: Ptr<T>,
    pub b_step: usize,
    pub b_panel_step: usize,
    pub columns: usize,
    pub c: Ptr<T>,
    pub c_rows: &'a [usize],
    pub c_panel_step: usize,
    pub start: Start<T>,
    pub epilogue: &'a Epilogue<T>,
    pub ahead: &'a [PrefetchRun<T>],
}

impl<T: Float> Product<'_, T> {
    #[inline(always)]
    fn panel(&self, index: usize, width: usize) -> Self {
        Self {
            b: self.b + index * self.b_panel_step,
            columns: width.min(self.columns - index * width),
            c: self.c + index * self.c_panel_step,
            start: match self.start {
                Start::Bias(bias) => Start::Bias(bias + index * width),
                other => other,
            },
            ..*self
        }
    }
}

pub unsafe fn multiply<V: Vector>(product: &Product<V::Elem>) {
    let width = V::LANES * V::TILE_VECTORS;
    let panels = product.columns.div_ceil(width);
    debug_assert!(
        !product.in_fours || product.depth.chunks_exact(UNROLL).all(|four| four[3] == four[0] + 3)
    );
    let (tiles, turns) =
        (panels * product.a_rows.len().div_ceil(TILE_ROWS), product.depth.len() / UNROLL);
    let mut ahead = Prefetcher::new(product.ahead, tiles, turns, product.b);
    // With 16 registers a step has so little arithmetic that its address calculations count.
    let is_dense = product.in_fours && product.b_step == width;
    let takes_pairs = product.in_fours && product.depth.len() >= pairs::LEAST_DEPTH;
    for index in 0..panels {
        let columns = width.min(product.columns - index * width);
        let is_half = (1..=V::LANES / 2).contains(&(columns % V::LANES));
        // SAFETY: the panel is a part of the caller's product.
        unsafe {
            macro_rules! with_vectors {
                ($count:literal) => {
                    if const { V::HAS_FASTER_HALF } && is_half {
                        multiply_panel::<V, $count, HALF>(product, index, &mut ahead)
                    } else {
                        multiply_panel::<V, $count, PLAIN>(product, index, &mut ahead)
                    }
                };
            }
            match columns.div_ceil(V::LANES) {
                2 if const { V::TILE_VECTORS == 2 } && is_dense => {
                    multiply_panel::<V, 2, DENSE>(product, index, &mut ahead)
                }
                1 if const { V::HAS_PAIRS } && takes_pairs => match is_half {
                    true => multiply_panel::<V, 1, HALF_PAIRS>(product, index, &mut ahead),
                    false => multiply_panel::<V, 1, PAIRS>(product, index, &mut ahead),
                },
                1 => multiply_panel::<V, 1, PLAIN>(product, index, &mut ahead),
                3 if const { V::TILE_VECTORS > 2 } => with_vectors!(3),
                4 if const { V::TILE_VECTORS > 2 } => {
                    multiply_panel::<V, 4, PLAIN>(product, index, &mut ahead)
                }
                _ => with_vectors!(2),
            }
        }
    }
}

#[inline(never)]
unsafe fn multiply_panel<V: Vector, const VECTORS: usize, const KIND: u8>(
    product: &Product<V::Elem>,
    index: usize,
    ahead: &mut Prefetcher<V::Elem>,
) {
    assert_eq!(product.a_rows.len(), product.c_rows.len());
    // SAFETY: the tiles cover the rows of the caller's panel once.
    unsafe {
        compiled_for!(V, {
            let panel = &product.panel(index, V::LANES * V::TILE_VECTORS);
            let (rows, mut first) = (panel.a_rows.len(), 0);
            let most = lines_ahead::<V>(VECTORS) * V::Elem::LINE;
            while first < rows {
                let ahead = ahead.next_tile(panel.depth.len() / UNROLL, most);
                if matches!(rows - first, 1..=4 | 7 | 8) {
                    tile::<V, SHORT_ROWS, VECTORS, KIND>(panel, first, ahead);
                    first += SHORT_ROWS;
                } else {
                    tile::<V, TILE_ROWS, VECTORS, KIND>(panel, first, ahead);
                    first += TILE_ROWS;
                }
            }
        })
    }
}

/// The rows from `first` on. Where they run out, the last is repeated.
#[inline(always)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize, const KIND: u8>(
    panel: &Product<V::Elem>,
    first: usize,
    (mut ahead, pace): (Ptr<V::Elem>, usize),
) {
    let Product { a_rows, depth, mut b, b_step, c_rows, .. } = *panel;
    let (last, b_step) =
        (a_rows.len() - 1, if KIND == DENSE { VECTORS * V::LANES } else { b_step });
    let row = |r: usize| {
        if ROWS == TILE_ROWS && r < SHORT_ROWS { first + r } else { last.min(first + r) }
    };
    // SAFETY: rows are clamped to the tables, and all else is as the caller's product describes.
    unsafe {
        let mut a = [panel.a; ROWS];
        unroll!(r < ROWS, {
            a[r] = a[r] + *a_rows.get_unchecked(row(r));
            (panel.c + *c_rows.get_unchecked(row(r))).prefetch();
        });

        let mut sums = [[V::zero(); VECTORS]; ROWS];
        let mut paired = PairedSums::<V, ROWS>::new(V::zero());
        let (groups, rest) = depth.as_chunks::<UNROLL>();
        for group in groups {
            unroll!(line < lines_ahead::<V>(VECTORS), {
                (ahead + line * V::Elem::LINE).prefetch();
            });
            ahead = ahead + pace;
            if const { matches!(KIND, PAIRS | HALF_PAIRS) } {
                unroll!(k < UNROLL / 2, {
                    paired.add(
                        if KIND == PAIRS { 2 } else { 1 },
                        &a,
                        group[0] + 2 * k,
                        [b, b + b_step],
                    );
                    b = b + 2 * b_step;
                });
                continue;
            }
            unroll!(k < UNROLL, {
                step::<V, ROWS, VECTORS, KIND>(
                    &mut sums,
                    &a,
                    if KIND == DENSE { group[0] + k } else { group[k] },
                    b,
                );
                b = b + b_step;
            });
        }
        if const { matches!(KIND, PAIRS | HALF_PAIRS) } {
            unroll!(r < ROWS, {
                sums[r][0] = paired.of_row(r);
            });
        }
        for &offset in rest {
            step::<V, ROWS, VECTORS, KIND>(&mut sums, &a, offset, b);
            b = b + b_step;
        }

        let mut c = [panel.c; ROWS];
        unroll!(r < ROWS, {
            c[r] = c[r] + *c_rows.get_unchecked(row(r));
        });
        if panel.columns == VECTORS * V::LANES {
            finish(sums, c, panel, VECTORS * V::LANES);
        } else {
            finish(sums, c, panel, panel.columns);
        }
        if panel.epilogue.activate.is_some() {
            // Borrowing `c` itself would keep it out of registers, even without an activation.
            let rows = c;
            panel.epilogue.activate_pixels(&rows[..ROWS.min(last + 1 - first)], panel.columns);
        }
    }
}

#[inline(always)]
unsafe fn step<V: Vector, const ROWS: usize, const VECTORS: usize, const KIND: u8>(
    sums: &mut [[V; VECTORS]; ROWS],
    a: &[Ptr<V::Elem>; ROWS],
    offset: usize,
    b: Ptr<V::Elem>,
) {
    // SAFETY: one step of the caller's product.
    unsafe {
        let mut row = [V::zero(); VECTORS];
        unroll!(v < VECTORS, {
            row[v] = V::load(b + v * V::LANES);
        });
        unroll!(r < ROWS, {
            add_multiple::<V, VECTORS, KIND>(&mut sums[r], V::splat((a[r] + offset).read()), &row);
        });
    }
}

#[inline(always)]
fn add_multiple<V: Vector, const VECTORS: usize, const KIND: u8>(
    sums: &mut [V; VECTORS],
    factor: V,
    row: &[V; VECTORS],
) {
    let mut v = 0;
    while v < VECTORS {
        sums[v] = match KIND == HALF && v + 1 == VECTORS {
            true => sums[v].add_low_product(factor, row[v]),
            false => sums[v].add_product(factor, row[v]),
        };
        v += 1;
    }
}

/// Adds the start and stores. All loads come first, so a repeated row does no harm.
#[inline(always)]
unsafe fn finish<V: Vector, const ROWS: usize, const VECTORS: usize>(
    mut sums: [[V; VECTORS]; ROWS],
    c: [Ptr<V::Elem>; ROWS],
    &Product { start, epilogue, .. }: &Product<V::Elem>,
    columns: usize,
) {
    // SAFETY: only the first `columns` of each row are touched.
    unsafe {
        match start {
            Start::Zero => {}
            Start::Bias(bias) => {
                unroll!(r < ROWS, {
                    add_row(&mut sums[r], bias, columns);
                });
            }
            Start::Result => {
                unroll!(r < ROWS, {
                    add_row(&mut sums[r], c[r], columns);
                });
            }
        }
        if epilogue.changes_vectors() {
            unroll!(r < ROWS, {
                let count =
                    |v: usize| if v + 1 < VECTORS { V::LANES } else { columns - v * V::LANES };
                epilogue.apply(&mut sums[r], |v| (c[r] + v * V::LANES, count(v)));
            });
        }
        unroll!(r < ROWS, {
            store_row(&sums[r], c[r], columns);
        });
    }
}

#[inline(always)]
unsafe fn add_row<V: Vector, const VECTORS: usize>(
    sums: &mut [V; VECTORS],
    from: Ptr<V::Elem>,
    columns: usize,
) {
    let (mut v, last) = (0, (VECTORS - 1) * V::LANES);
    // SAFETY: the caller vouches for `columns` elements, which end in the last vector.
    unsafe {
        while v + 1 < VECTORS {
            sums[v] = sums[v].add(V::load(from + v * V::LANES));
            v += 1;
        }
        sums[v] = sums[v].add(V::load_up_to(from + last, columns - last));
    }
}

#[inline(always)]
unsafe fn store_row<V: Vector, const VECTORS: usize>(
    sums: &[V; VECTORS],
    to: Ptr<V::Elem>,
    columns: usize,
) {
    let (mut v, last) = (0, (VECTORS - 1) * V::LANES);
    // SAFETY: as in `add_row`.
    unsafe {
        while v + 1 < VECTORS {
            sums[v].store(to + v * V::LANES);
            v += 1;
        }
        sums[v].store_up_to(to + last, columns - last);
    }
}

/// `c[j] = bias[j] + Σ a[k] * b[j * b_step + k]`, for a matrix that is read too few times to be
/// worth packing. Every element named here must be valid.
pub struct Dots<T> {
    pub a: Ptr<T>,
    pub depth: usize,
    pub b: Ptr<T>,
    pub b_step: usize,
    pub columns: usize,
    pub bias: Option<Ptr<T>>,
    pub c: Ptr<T>,
}

pub unsafe fn dot<V: Vector>(dots: &Dots<V::Elem>) {
    const AT_ONCE: usize = 8;
    let Dots { a, depth, b, b_step, columns, bias, c } = *dots;
    // SAFETY: columns are clamped to the caller's, and loads stop at the depth.
    unsafe {
        compiled_for!(V, {
            for first in (0..columns).step_by(AT_ONCE) {
                let (mut rows, mut totals) = ([b; AT_ONCE], [V::zero(); AT_ONCE]);
                unroll!(j < AT_ONCE, {
                    rows[j] = b + (columns - 1).min(first + j) * b_step;
                });
                for start in (0..depth).step_by(super::MAX_DEPTH * V::LANES) {
                    let mut sums = [V::zero(); AT_ONCE];
                    let end = depth.min(start + super::MAX_DEPTH * V::LANES);
                    for k in (start..end).step_by(V::LANES) {
                        let factor = V::load_up_to(a + k, end - k);
                        unroll!(j < AT_ONCE, {
                            let column = V::load_up_to(rows[j] + k, end - k);
                            sums[j] = sums[j].add_product(factor, column);
                        });
                    }
                    unroll!(j < AT_ONCE, {
                        totals[j] = totals[j].add(sums[j]);
                    });
                }
                for (j, total) in (first..columns).zip(totals) {
                    let start = bias.map_or(V::Elem::ZERO, |bias| (bias + j).read());
                    (c + j).write(total.lanes()[..V::LANES].iter().fold(start, |sum, &x| sum + x));
                }
            }
        })
    }
}
