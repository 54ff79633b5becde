//! Max pooling and its gradient.

use std::hint::select_unpredictable;
use std::ops::Range;

use super::sweep::{Blocks, Images, Kernel, Winner, run};
use super::window::{Pixel, Regular, Tables, Window, covers, windows};
use crate::backend::{Divisor, View, ViewMut};
use crate::base::{DType, ParamsPool, PoolAxis, Result, prefetch};
use crate::cpu::Cpu;
use crate::cpu::host::{Plain, dense_mut, with_float};
use crate::cpu::number::Real;
use crate::cpu::simd::unroll;

impl Cpu {
    /// The first NaN of each window, or else its first largest element; minus infinity if it has
    /// no tap inside the input. All views of the pooling kernels are channels last.
    ///
    /// `winners` of dtype `I64` gets `row * width + column`. Of dtype `U8`, for windows of at most
    /// 256 taps, it gets `tap_row * kernel_width + tap_column`, which is cheaper to keep.
    pub fn max_pool(
        &self,
        params: &ParamsPool,
        input: View,
        output: ViewMut,
        winners: Option<ViewMut>,
    ) -> Result<()> {
        with_float!(input.dtype(), T => {
            match winners {
                None => max_pool_with::<T, ()>(params, input, output, None),
                Some(taps) if taps.dtype() == DType::U8 => {
                    max_pool_with::<T, u8>(params, input, output, Some(dense_mut(taps)))
                }
                Some(places) => {
                    max_pool_with::<T, i64>(params, input, output, Some(dense_mut(places)))
                }
            }
        })
    }

    /// Hands each gradient to the winner of its window. A winner outside the input gets nothing.
    pub fn max_pool_grad(
        &self,
        params: &ParamsPool,
        grad_output: View,
        winners: View,
        grad_input: ViewMut,
    ) -> Result<()> {
        with_float!(grad_output.dtype(), T => {
            let route = match winners.dtype() {
                DType::U8 => max_pool_grad_with::<T, u8>,
                _ => max_pool_grad_with::<T, i64>,
            };
            route(params, grad_output, winners, grad_input)
        })
    }
}

struct Max<'a, T, W> {
    input: Images<'a, T>,
    axes: [PoolAxis; 2],
    winner: std::marker::PhantomData<W>,
}

/// The taps of a window that lie inside the input.
#[derive(Clone, Copy)]
struct Taps {
    rows: usize,
    columns: usize,
    /// Of the first: its offset, its number in the window and its position in the map.
    offset: usize,
    number: usize,
    position: usize,
}

impl<T: Real, W: Winner> Kernel<T> for Max<'_, T, W> {
    type Winner = W;
    type Place = Taps;

    fn regular(&self) -> Regular {
        Regular::outputs(&self.axes[1])
    }

    #[inline(always)]
    fn place(&self, at: Pixel) -> Taps {
        let ([rows, columns], along) = (Window::of(at, &self.axes, Divisor::Inside), self.axes[1]);
        Taps {
            rows: if columns.len == 0 { 0 } else { rows.len },
            columns: columns.len,
            offset: self.input.offset(Pixel { row: rows.start, column: columns.start, ..at }),
            number: rows.first_tap * along.kernel + columns.first_tap,
            position: rows.start * along.input + columns.start,
        }
    }

    #[inline(always)]
    unsafe fn blocks<const N: usize, const P: usize>(
        &self,
        taps: Taps,
        channel: usize,
    ) -> Blocks<T, W, N, P> {
        let ([down, along], channels) = (self.axes, self.input.channels);
        let stride = along.stride.unwrap_or(1);
        // A row of windows reads its inputs in several short runs, which processors do not foresee.
        let next_row = down.stride.unwrap_or(1) * along.input * channels;
        let (mut best, mut codes) = ([[T::LOWEST; N]; P], [[W::NONE; N]; P]);
        if taps.rows > 0 {
            unroll!(pixel < P, {
                codes[pixel] = [W::code(taps.number, taps.position + pixel * stride); N];
            });
        }
        for i in 0..taps.rows {
            for j in 0..taps.columns {
                let shift = i * down.dilation * along.input + j * along.dilation;
                let start = taps.offset + shift * channels + channel;
                unroll!(pixel < P, {
                    let position = taps.position + shift + pixel * stride;
                    let code = W::code(taps.number + i * along.kernel + j, position);
                    let start = start + pixel * stride * channels;
                    prefetch(self.input.address(start + next_row));
                    // SAFETY: the tap lies inside the input, for each of the caller's pixels.
                    let values = unsafe { self.input.block(start) };
                    keep_larger((&mut best[pixel], &mut codes[pixel]), values, code);
                });
            }
        }
        (best, codes)
    }
}

#[inline(always)]
fn keep_larger<T: Real, C: Copy, const N: usize>(
    (best, codes): (&mut [T; N], &mut [C; N]),
    values: [T; N],
    code: C,
) {
    for lane in 0..N {
        let stays = (values[lane] <= best[lane]) | best[lane].is_nan();
        best[lane] = if stays { best[lane] } else { values[lane] };
        codes[lane] = if stays { codes[lane] } else { code };
    }
}

fn max_pool_with<T: Real, W: Winner>(
    params: &ParamsPool,
    input: View,
    output: ViewMut,
    winners: Option<&mut [W]>,
) -> Result<()> {
    let kernel = Max {
        input: Images::<T>::inputs(params, &input),
        axes: params.axes,
        winner: std::marker::PhantomData,
    };
    run(&kernel, params, params.axes.map(|axis| axis.output), output, winners);
    Ok(())
}

struct MaxGrad<'a, T, W> {
    gradient: Images<'a, T>,
    winners: Images<'a, W>,
    windows: Tables<Window>,
    covers: Tables<Range<usize>>,
    axes: [PoolAxis; 2],
}

impl<T, W> MaxGrad<'_, T, W> {
    /// The number of the window's tap that reads this position, if one does.
    #[inline(always)]
    fn tap(&self, axis: usize, window: usize, position: usize) -> Option<usize> {
        let (window, dilation) = (self.windows[axis][window], self.axes[axis].dilation);
        let distance = position.wrapping_sub(window.start);
        if dilation <= 1 {
            return Some(window.first_tap + distance);
        }
        (position >= window.start && distance.is_multiple_of(dilation))
            .then(|| window.first_tap + distance / dilation)
    }
}

impl<T: Real, W: Winner + Plain> Kernel<T> for MaxGrad<'_, T, W> {
    type Winner = ();
    type Place = Pixel;

    fn regular(&self) -> Regular {
        Regular::inputs(&self.axes[1])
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
        let (mut sums, along, step) = ([[T::ZERO; N]; P], self.axes[1], self.gradient.channels);
        for row in self.covers[0][at.row].clone() {
            let Some(i) = self.tap(0, row, at.row) else { continue };
            for column in self.covers[1][at.column].clone() {
                let Some(j) = self.tap(1, column, at.column) else { continue };
                let start = self.gradient.offset(Pixel { row, column, ..at }) + channel;
                unroll!(pixel < P, {
                    let position = at.column + pixel * along.stride.unwrap_or(1);
                    let code = W::code(i * along.kernel + j, at.row * along.input + position);
                    let (sums, start) = (&mut sums[pixel], start + pixel * step);
                    // SAFETY: the window exists, for each of the caller's pixels.
                    let (gradients, winners) = unsafe {
                        (self.gradient.block::<N>(start), self.winners.block::<N>(start))
                    };
                    for lane in 0..N {
                        let won = winners[lane].unpack() == code;
                        // An `if` could become a branch for each lane.
                        sums[lane] =
                            sums[lane] + select_unpredictable(won, gradients[lane], T::ZERO);
                    }
                });
            }
        }
        (sums, [[(); N]; P])
    }
}

fn max_pool_grad_with<T: Real, W: Winner + Plain>(
    params: &ParamsPool,
    grad_output: View,
    winners: View,
    grad_input: ViewMut,
) -> Result<()> {
    let kernel = MaxGrad::<T, W> {
        gradient: Images::outputs(params, &grad_output),
        winners: Images::outputs(params, &winners),
        windows: windows(params, Divisor::Inside)?,
        covers: covers(params)?,
        axes: params.axes,
    };
    run(&kernel, params, params.axes.map(|axis| axis.input), grad_input, None);
    Ok(())
}
