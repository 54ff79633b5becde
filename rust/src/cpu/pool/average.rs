//! Average pooling and its gradient.

use std::ops::Range;

use super::sweep::{Images, Kernel, run};
use super::window::{Pixel, Tables, Window, covers, windows};
use crate::backend::{Divisor, View, ViewMut};
use crate::base::{ParamsPool, PoolAxis, Result};
use crate::cpu::Cpu;
use crate::cpu::host::with_float;
use crate::cpu::number::Real;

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
            let kernel = AverageGrad { gradient, windows, covers };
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

    #[inline(always)]
    fn place(&self, at: Pixel) -> Self::Place {
        (at, Window::of(at, &self.axes, self.divisor))
    }

    #[inline(always)]
    fn block<const N: usize>(&self, place: Self::Place, channel: usize) -> ([T; N], [(); N]) {
        /// Long rows are summed in pieces, which keeps rounding errors from piling up.
        const PIECE: usize = 256;
        let (at, [rows, columns]) = place;
        let (mut means, end) = ([T::ZERO; N], columns.start + columns.len);
        for row in rows.start..rows.start + rows.len {
            for piece in 0..columns.len.div_ceil(PIECE) {
                let (mut sums, start) = ([T::ZERO; N], columns.start + piece * PIECE);
                for column in start..end.min(start + PIECE) {
                    let values = self.input.block::<N>(Pixel { row, column, ..at }, channel);
                    for lane in 0..N {
                        sums[lane] = sums[lane] + values[lane];
                    }
                }
                for lane in 0..N {
                    means[lane] = means[lane] + sums[lane];
                }
            }
        }
        let divisor = T::from_f64(rows.divisor * columns.divisor);
        for mean in &mut means {
            *mean = *mean / divisor;
        }
        (means, [(); N])
    }
}

struct AverageGrad<'a, T> {
    gradient: Images<'a, T>,
    windows: Tables<Window>,
    covers: Tables<Range<usize>>,
}

impl<T: Real> Kernel<T> for AverageGrad<'_, T> {
    type Winner = ();
    type Place = Pixel;

    #[inline(always)]
    fn place(&self, at: Pixel) -> Pixel {
        at
    }

    #[inline(always)]
    fn block<const N: usize>(&self, at: Pixel, channel: usize) -> ([T; N], [(); N]) {
        let mut sums = [T::ZERO; N];
        for row in self.covers[0][at.row].clone() {
            for column in self.covers[1][at.column].clone() {
                let divisor = self.windows[0][row].divisor * self.windows[1][column].divisor;
                let share = T::ONE / T::from_f64(divisor);
                let gradients = self.gradient.block::<N>(Pixel { row, column, ..at }, channel);
                for lane in 0..N {
                    sums[lane] = sums[lane] + gradients[lane] * share;
                }
            }
        }
        (sums, [(); N])
    }
}
