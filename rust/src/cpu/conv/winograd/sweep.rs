//! The vector kernels that apply one matrix of a scheme along one axis, for a run of channels.

use super::scheme::{DATA, MAX_POINTS, OUTPUTS, Scheme, TAPS, halves, transposed, with_schemes};
use crate::cpu::Isa;
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, Ptr, Vector, compiled_for, unroll};

/// Point `p` of line `l` is the run of channels at `table[l * steps[0] + p * steps[1]] + offset`.
#[derive(Clone, Copy)]
pub struct Side<'a, T> {
    pub table: &'a [Ptr<T>],
    pub steps: [usize; 2],
    pub offset: usize,
}

impl<T: Float> Side<'_, T> {
    #[inline]
    unsafe fn line<const POINTS: usize>(&self, line: usize) -> [Ptr<T>; POINTS] {
        let mut points = [Ptr::NULL; POINTS];
        unroll!(p < POINTS, {
            // SAFETY: the caller vouches for the line.
            points[p] =
                unsafe { *self.table.get_unchecked(line * self.steps[0] + p * self.steps[1]) };
        });
        points
    }
}

/// To use it, every run must be valid for `len` channels. Only images and the bias may end inside
/// a vector; all other runs must reach the end of their last.
#[derive(Clone, Copy)]
pub struct Sweep<'a, T> {
    pub from: Side<'a, T>,
    pub to: Side<'a, T>,
    pub lines: usize,
    pub len: usize,
    pub options: Options<T>,
}

/// What only some of the transforms look at.
#[derive(Clone, Copy)]
pub struct Options<T> {
    /// Elements from the image's runs to those of the next tile, to prefetch; or 0.
    pub ahead: usize,
    /// The transformed gradient is cut into panels that are this far apart; or 0.
    pub panel_step: usize,
    /// Added to the outputs.
    pub bias: Option<Ptr<T>>,
    /// Whether the taps are added to what is there.
    pub accumulate: bool,
    /// Whether outputs are stored as whole vectors, since another sweep will read them so.
    pub whole: bool,
}

impl<T> Options<T> {
    pub const NONE: Self =
        Self { ahead: 0, panel_step: 0, bias: None, accumulate: false, whole: false };
}

/// A matrix, which takes `inputs` points to `outputs`. The kernel returns false if it wrote an
/// output of the convolution that is not finite.
#[derive(Clone, Copy)]
pub struct Transform<T> {
    pub inputs: usize,
    pub outputs: usize,
    pub kernel: unsafe fn(&Sweep<T>) -> bool,
}

/// The five transforms of a scheme.
#[derive(Clone, Copy)]
pub struct Transforms<T> {
    pub from_data: Transform<T>,
    pub from_taps: Transform<T>,
    pub from_outputs: Transform<T>,
    pub to_outputs: Transform<T>,
    pub to_taps: Transform<T>,
}

impl<T: Float> Transforms<T> {
    pub fn new(isa: Isa, scheme: Scheme) -> Self {
        (T::kernels::<Lookup<T>>(isa).0)(scheme)
    }
}

struct Lookup<T>(fn(Scheme) -> Transforms<T>);

impl<T: Float> Kernels<T> for Lookup<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self(transforms::<V>)
    }
}

fn transforms<V: Vector>(scheme: Scheme) -> Transforms<V::Elem> {
    macro_rules! choose {
        ($(($m:literal, $r:literal, $n:literal)),*) => {
            match (scheme.outputs, scheme.taps) {
                $(($m, $r) => transforms_of::<V, $m, $r, $n>(),)*
                _ => unreachable!("{scheme:?} is not listed"),
            }
        };
    }
    with_schemes!(choose)
}

fn transforms_of<V: Vector, const M: usize, const R: usize, const N: usize>() -> Transforms<V::Elem>
{
    Transforms {
        from_data: Transform { inputs: N, outputs: N, kernel: spread::<V, DATA, N, N> },
        from_taps: Transform { inputs: R, outputs: N, kernel: spread::<V, TAPS, N, R> },
        from_outputs: Transform { inputs: M, outputs: N, kernel: spread::<V, OUTPUTS, N, M> },
        to_outputs: Transform { inputs: N, outputs: M, kernel: collect::<V, OUTPUTS, N, M> },
        to_taps: Transform { inputs: N, outputs: R, kernel: collect::<V, TAPS, N, R> },
    }
}

/// The sum of `coefficients[i] * values[i]`. The coefficients are constants once
/// this is inlined, so zeros vanish and ones cost no multiplication. It starts from the end, where
/// the data's matrix has its ones.
#[inline(always)]
fn combine<V: Vector, const N: usize>(coefficients: &[f64; MAX_POINTS], values: &[V; N]) -> V {
    let (mut sum, mut is_empty, mut index) = (values[0], true, N);
    while index > 0 {
        index -= 1;
        let (coefficient, value) = (coefficients[index], values[index]);
        if coefficient != 0.0 {
            // SAFETY: `value` proves the instruction set.
            let factor = unsafe { V::splat(V::Elem::from_f64(coefficient)) };
            sum = match (is_empty, coefficient == 1.0) {
                (true, true) => value,
                (true, false) => value.mul(factor),
                (false, true) => sum.add(value),
                (false, false) => sum.add_product(factor, value),
            };
            is_empty = false;
        }
    }
    sum
}

/// Turns each pair of points into its sum and its difference.
#[inline(always)]
fn butterflies<V: Vector, const N: usize>(points: &mut [V; N]) {
    let mut row = 0;
    while row + 2 < N {
        let (first, second) = (points[row], points[row + 1]);
        (points[row], points[row + 1]) = (first.add(second), first.sub(second));
        row += 2;
    }
}

/// Multiplies `W` values by a matrix, to `N` points.
unsafe fn spread<V: Vector, const KIND: u8, const N: usize, const W: usize>(
    sweep: &Sweep<V::Elem>,
) -> bool {
    // SAFETY: the accesses are those that the caller's sweep describes.
    unsafe {
        compiled_for!(V, {
            let Sweep { from, to, lines, len, options } = *sweep;
            let (halves, width) = (const { &halves(KIND, N, W) }, V::LANES * V::TILE_VECTORS);
            for line in 0..lines {
                let (sources, targets, mut i) = (from.line::<W>(line), to.line::<N>(line), 0);
                while i < len {
                    let (source, mut target) = (from.offset + i, to.offset + i);
                    let values: [V; W] =
                        load(&sources, source, if KIND == TAPS { V::LANES } else { len - i });
                    if KIND != TAPS && options.ahead != 0 && i.is_multiple_of(V::Elem::LINE) {
                        prefetch(&sources, source + options.ahead);
                    }
                    if KIND == OUTPUTS && options.panel_step != 0 {
                        target = to.offset + i / width * options.panel_step + i % width;
                    }
                    let mut points = [values[0]; N];
                    unroll!(row < N, {
                        points[row] = combine(&halves[row], &values);
                    });
                    butterflies(&mut points);
                    store(&points, &targets, target);
                    i += V::LANES;
                }
            }
        });
    }
    true
}

/// Multiplies `N` points by the transpose of a matrix, to `W` values.
unsafe fn collect<V: Vector, const KIND: u8, const N: usize, const W: usize>(
    sweep: &Sweep<V::Elem>,
) -> bool {
    // SAFETY: the accesses are those that the caller's sweep describes.
    unsafe {
        compiled_for!(V, {
            let Sweep { from, to, lines, len, options } = *sweep;
            let (columns, mut poison) = (const { &transposed(&halves(KIND, N, W)) }, V::zero());
            for line in 0..lines {
                let (sources, targets, mut i) = (from.line::<N>(line), to.line::<W>(line), 0);
                while i < len {
                    let (mut points, target) =
                        (load::<V, N>(&sources, from.offset + i, V::LANES), to.offset + i);
                    butterflies(&mut points);
                    let mut values = [points[0]; W];
                    unroll!(j < W, {
                        values[j] = combine(&columns[j], &points);
                    });
                    if KIND == TAPS {
                        if options.accumulate {
                            add(&mut values, &load(&targets, target, V::LANES));
                        }
                    } else {
                        poison = poison.probe(combine(&[1.0; MAX_POINTS], &values));
                        if let Some(bias) = options.bias {
                            add(&mut values, &[V::load_up_to(bias + i, len - i); W]);
                        }
                        if options.ahead != 0 && i.is_multiple_of(V::Elem::LINE) {
                            prefetch(&targets, target + options.ahead);
                        }
                    }
                    if KIND == TAPS || i + V::LANES <= len || options.whole {
                        store(&values, &targets, target);
                    } else {
                        let (values, targets) = (values, targets);
                        store_tails(&values, &targets, target, len - i);
                    }
                    i += V::LANES;
                }
            }
            KIND == TAPS || !poison.has_nan()
        })
    }
}

#[inline(always)]
unsafe fn load<V: Vector, const N: usize>(
    runs: &[Ptr<V::Elem>; N],
    offset: usize,
    count: usize,
) -> [V; N] {
    // SAFETY: the caller vouches for up to `count` elements of each run.
    unsafe {
        let mut values = [V::zero(); N];
        if count >= V::LANES {
            unroll!(i < N, {
                values[i] = V::load(runs[i] + offset);
            });
        } else {
            unroll!(i < N, {
                values[i] = V::load_first(runs[i] + offset, count);
            });
        }
        values
    }
}

#[inline(always)]
unsafe fn store<V: Vector, const N: usize>(
    values: &[V; N],
    runs: &[Ptr<V::Elem>; N],
    offset: usize,
) {
    // SAFETY: the caller vouches for a vector of each run.
    unsafe {
        unroll!(i < N, {
            values[i].store(runs[i] + offset);
        });
    }
}

/// Kept apart, so that the rare partial store is compiled once.
#[inline(never)]
unsafe fn store_tails<V: Vector>(values: &[V], runs: &[Ptr<V::Elem>], offset: usize, count: usize) {
    // SAFETY: the caller vouches for `count` elements of each run.
    unsafe {
        compiled_for!(V, {
            for (value, &run) in values.iter().zip(runs) {
                value.store_first(run + offset, count);
            }
        })
    }
}

#[inline(always)]
fn add<V: Vector, const N: usize>(sums: &mut [V; N], values: &[V; N]) {
    unroll!(i < N, {
        sums[i] = sums[i].add(values[i]);
    });
}

#[inline]
fn prefetch<T: Float, const N: usize>(runs: &[Ptr<T>; N], offset: usize) {
    unroll!(i < N, {
        (runs[i] + offset).prefetch();
    });
}
