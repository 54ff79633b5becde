//! Average pooling and its gradient.

use std::ops::Range;

use super::sweep::{Blocks, Images, Kernel, run};
use super::window::{Pixel, Regular, Tables, Window, covers, windows};
use crate::backend::{Divisor, View, ViewMut};
use crate::base::{ParamsPool, PoolAxis, Result};
use crate::cpu::Cpu;
use crate::cpu::host::with_float;
use crate::cpu::number::Real;
use crate::cpu::simd::unroll;

impl Cpu {
    /// The mean of each window, which has no dilation. If `transposed`, what the means hand back
    /// to each element of their windows.
    pub fn avg_pool(
        &self,
        params: &ParamsPool,
        divisor: Divisor,
        transposed: bool,
        input: View,
        output: ViewMut,
    ) -> Result<()> {
        let axes = params.axes;
        with_float!(input.dtype(), T => if transposed {
            let gradient = Images::<T>::outputs(params, &input);
            let (windows, covers) = (windows(params, divisor)?, covers(params)?);
            let kernel = AverageGrad { gradient, windows, covers, along: axes[1] };
            run(&kernel, params, axes.map(|axis| axis.input), output, None);
        } else {
            let kernel = Average { input: Images::<T>::inputs(params, &input), axes, divisor };
            run(&kernel, params, axes.map(|axis| axis.output), output, None);
        });
        Ok(())
    }
}

struct Average<'a, T> {
    input: Images<'a, T>,
    axes: [PoolAxis; 2],
    divisor: Divisor,
}

impl<T: Real> Kernel<T> for Average<'_, T> {
    type Winner = ();
    type Place = (Pixel, [Window; 2]);

    fn regular(&self) -> Regular {
        Regular::outputs(&self.axes[1])
    }

    #[inline(always)]
    fn place(&self, at: Pixel) -> Self::Place {
        (at, Window::of(at, &self.axes, self.divisor))
    }

    #[inline(always)]
    unsafe fn blocks<const N: usize, const P: usize>(
        &self,
        place: Self::Place,
        channel: usize,
    ) -> Blocks<T, (), N, P> {
        /// Long rows are summed in pieces, which keeps rounding errors from piling up.
        const PIECE: usize = 256;
        let (at, [rows, columns]) = place;
        let step = self.axes[1].stride.unwrap_or(1) * self.input.channels;
        let (mut means, end) = ([[T::ZERO; N]; P], columns.start + columns.len);
        for row in rows.start..rows.start + rows.len {
            for piece in 0..columns.len.div_ceil(PIECE) {
                let (mut sums, start) = ([[T::ZERO; N]; P], columns.start + piece * PIECE);
                for column in start..end.min(start + PIECE) {
                    let offset = self.input.offset(Pixel { row, column, ..at }) + channel;
                    unroll!(pixel < P, {
                        // SAFETY: the tap lies inside the input, for each of the caller's pixels.
                        let values = unsafe { self.input.block(offset + pixel * step) };
                        add(&mut sums[pixel], values, T::ONE);
                    });
                }
                unroll!(pixel < P, {
                    add(&mut means[pixel], sums[pixel], T::ONE);
                });
            }
        }
        let divisor = T::from_f64(rows.divisor * columns.divisor);
        unroll!(pixel < P, {
            for mean in &mut means[pixel] {
                *mean = *mean / divisor;
            }
        });
        (means, [[(); N]; P])
    }
}

#[inline(always)]
fn add<T: Real, const N: usize>(sums: &mut [T; N], values: [T; N], factor: T) {
    for lane in 0..N {
        sums[lane] = sums[lane] + values[lane] * factor;
    }
}

struct AverageGrad<'a, T> {
    gradient: Images<'a, T>,
    windows: Tables<Window>,
    covers: Tables<Range<usize>>,
    along: PoolAxis,
}

impl<T: Real> Kernel<T> for AverageGrad<'_, T> {
    type Winner = ();
    type Place = Pixel;

    fn regular(&self) -> Regular {
        Regular::inputs(&self.along)
    }

    #[inline(always)]
    fn place(&self, at: Pixel) -> Pixel {
        at
    }

    #[inline(always)]
    unsafe fn blocks<const N: usize, const P: usize>(
        &self,
        at: Pixel,
        channel: usize,
    ) -> Blocks<T, (), N, P> {
        let mut sums = [[T::ZERO; N]; P];
        for row in self.covers[0][at.row].clone() {
            for column in self.covers[1][at.column].clone() {
                let divisor = self.windows[0][row].divisor * self.windows[1][column].divisor;
                let share = T::ONE / T::from_f64(divisor);
                let start = self.gradient.offset(Pixel { row, column, ..at }) + channel;
                unroll!(pixel < P, {
                    // SAFETY: the window exists, for each of the caller's pixels.
                    let gradients =
                        unsafe { self.gradient.block(start + pixel * self.gradient.channels) };
                    add(&mut sums[pixel], gradients, share);
                });
            }
        }
        (sums, [[(); N]; P])
    }
}
