//! Which pixels a block of a grid's positions reads, and with what weights.

use std::array::from_fn;

use crate::base::{GridFilter, GridPadding, Sampling};
use crate::cpu::number::Real;

/// Positions that go through each step together, so that the steps become vector code.
pub const BLOCK: usize = 64;
/// Stands for a pixel outside the image.
const OUTSIDE: i32 = -1;

pub type Block<T> = [T; BLOCK];

/// For each position of a block.
#[derive(Clone, Copy)]
struct Tap<T> {
    pixels: Block<i32>,
    weights: Block<T>,
    /// The derivatives of the weights by the grid.
    slopes: Block<T>,
}

/// The taps along each axis, starting with the grid's `x`. A *corner* takes one from each axis.
pub struct Taps<'a, T> {
    sampling: Sampling,
    /// In the order of memory, which is the reverse of the grid's.
    sizes: &'a [usize],
    axes: [[Tap<T>; 4]; 3],
}

impl<'a, T: Real> Taps<'a, T> {
    #[inline(always)]
    pub fn new(sampling: Sampling, sizes: &'a [usize]) -> Self {
        let zeros = [T::ZERO; BLOCK];
        let tap = Tap { pixels: [0; BLOCK], weights: zeros, slopes: zeros };
        Self { sampling, sizes, axes: [[tap; 4]; 3] }
    }

    #[inline(always)]
    pub fn corners(&self) -> usize {
        self.sampling.filter.taps().pow(self.sizes.len() as u32)
    }

    /// Takes up to a block of positions.
    #[inline(always)]
    pub fn place(&mut self, grid: &[T]) {
        let mut places = [[T::ZERO; BLOCK]; 3];
        match self.sizes.len() {
            2 => split_axes::<T, 2>(grid, &mut places),
            _ => split_axes::<T, 3>(grid, &mut places),
        }
        for (axis, &size) in self.sizes.iter().rev().enumerate() {
            Axis::new(self.sampling, size).fill(places[axis], &mut self.axes[axis]);
        }
    }

    #[inline(always)]
    fn tap(&self, corner: usize, axis: usize) -> &Tap<T> {
        let taps = self.sampling.filter.taps();
        &self.axes[axis][(corner >> (axis * taps.ilog2() as usize)) & (taps - 1)]
    }

    /// The pixels of a corner. Those outside the image are beyond its last one.
    #[inline(always)]
    pub fn pixels(&self, corner: usize, pixels: &mut Block<u32>) {
        pixels.fill(0);
        for (axis, &size) in (0..self.sizes.len()).rev().zip(self.sizes) {
            for (pixel, &own) in pixels.iter_mut().zip(&self.tap(corner, axis).pixels) {
                let is_inside = (*pixel as i32 | own) >= 0;
                let next = pixel.wrapping_mul(size as u32).wrapping_add(own as u32);
                *pixel = if is_inside { next } else { OUTSIDE as u32 };
            }
        }
    }

    /// The weights of a corner, or their derivatives `by` one of the grid's axes.
    #[inline(always)]
    pub fn weights(&self, corner: usize, by: Option<usize>, weights: &mut Block<T>) {
        weights.fill(T::ONE);
        for axis in (0..self.sizes.len()).rev() {
            let tap = self.tap(corner, axis);
            let factors = if by == Some(axis) { &tap.slopes } else { &tap.weights };
            weights.iter_mut().zip(factors).for_each(|(weight, &own)| *weight = *weight * own);
        }
    }
}

#[inline(always)]
fn split_axes<T: Real, const AXES: usize>(grid: &[T], places: &mut [Block<T>; 3]) {
    // A whole block becomes shuffles, where any other length would become slow gathers.
    let mut block = [[T::ZERO; AXES]; BLOCK];
    block.as_flattened_mut()[..grid.len()].copy_from_slice(grid);
    for (at, position) in block.iter().enumerate() {
        for axis in 0..AXES {
            places[axis][at] = position[axis];
        }
    }
}

/// One axis of the image, in pixels.
struct Axis<T> {
    sampling: Sampling,
    size: T,
    last: T,
}

impl<T: Real> Axis<T> {
    #[inline(always)]
    fn new(sampling: Sampling, size: usize) -> Self {
        Self { sampling, size: T::from_i64(size as i64), last: T::from_i64(size as i64 - 1) }
    }

    #[inline(always)]
    fn fill(&self, mut places: Block<T>, taps: &mut [Tap<T>; 4]) {
        let (Sampling { filter, align_corners, .. }, half) = (self.sampling, T::from_f64(0.5));
        let (span, shift) = if align_corners { (self.last, T::ZERO) } else { (self.size, T::ONE) };
        places.iter_mut().for_each(|x| *x = ((*x + T::ONE) * span - shift) * half);
        let mut slopes = [span * half; BLOCK];
        if filter != GridFilter::Cubic {
            self.pad(&mut places, &mut slopes);
        }
        match filter {
            GridFilter::Nearest => {
                for (pixel, x) in taps[0].pixels.iter_mut().zip(&places) {
                    *pixel = self.pixel(x.round_ties_even());
                }
                taps[0].weights.fill(T::ONE);
            }
            GridFilter::Linear => {
                let [before, after, ..] = taps;
                for (at, (&x, &slope)) in places.iter().zip(&slopes).enumerate() {
                    let (left, rest) = (x.floor(), x - x.floor());
                    before.pixels[at] = self.pixel(left);
                    after.pixels[at] = self.pixel(left + T::ONE);
                    (before.weights[at], before.slopes[at]) = (T::ONE - rest, -slope);
                    (after.weights[at], after.slopes[at]) = (rest, slope);
                }
            }
            GridFilter::Cubic => {
                for (offset, tap) in (-1..).zip(taps) {
                    self.fill_cubic(&places, span * half, offset, tap);
                }
            }
        }
    }

    /// The tap that is `offset` pixels from the one before each place.
    #[inline(always)]
    fn fill_cubic(&self, places: &Block<T>, slope: T, offset: i64, tap: &mut Tap<T>) {
        let [a, one, two, three] = [GridFilter::SHARPNESS, 1.0, 2.0, 3.0].map(T::from_f64);
        let (is_inner, side) = (offset == 0 || offset == 1, if offset <= 0 { one } else { -one });
        let mut pixels: Block<T> = from_fn(|at| places[at].floor() + T::from_i64(offset));
        for (at, &x) in places.iter().enumerate() {
            let d = (x - x.floor() - T::from_i64(offset)) * side;
            let (weight, change) = if is_inner {
                let (cubic, square) = (a + two, a + three);
                ((cubic * d - square) * (d * d) + one, (three * cubic * d - two * square) * d)
            } else {
                (a * (d - one) * ((d - two) * (d - two)), a * (d - two) * (three * d - two * two))
            };
            (tap.weights[at], tap.slopes[at]) = (weight, change * side * slope);
        }
        self.pad(&mut pixels, &mut [T::ZERO; BLOCK]);
        tap.pixels.iter_mut().zip(&pixels).for_each(|(pixel, &x)| *pixel = self.pixel(x));
    }

    /// Moves places from the padding to those that it repeats.
    #[inline(always)]
    fn pad(&self, places: &mut Block<T>, slopes: &mut Block<T>) {
        if self.sampling.padding == GridPadding::Reflection {
            let (low, span) = match self.sampling.align_corners {
                true => (T::ZERO, if self.last > T::ZERO { self.last } else { T::ONE }),
                false => (T::from_f64(-0.5), self.size),
            };
            for (x, slope) in places.iter_mut().zip(slopes.iter_mut()) {
                let (from_low, period) = (*x - low, span + span);
                let beyond = from_low - (from_low / period).floor() * period - span;
                let side = if beyond > T::ZERO { -T::ONE } else { T::ONE };
                (*x, *slope) = (low + span + beyond * side, *slope * side);
            }
        }
        if self.sampling.padding != GridPadding::Zeros {
            for (x, slope) in places.iter_mut().zip(slopes) {
                *slope = if (*x > T::ZERO) & (*x < self.last) { *slope } else { T::ZERO };
                let above = if *x < T::ZERO { T::ZERO } else { *x };
                *x = if above > self.last { self.last } else { above };
            }
        }
    }

    #[inline(always)]
    fn pixel(&self, whole: T) -> i32 {
        let is_inside = (whole >= T::ZERO) & (whole <= self.last);
        (if is_inside { whole } else { T::from_i64(OUTSIDE.into()) }).small_integer()
    }
}
