//! Pooling of channels-last images.
//!
//! Every kernel computes one pixel at a time, a block of channels in registers. The gradients
//! gather from the windows that cover a pixel, so they need no zeroing and no two tasks collide.

use std::ops::Range;

use smallvec::SmallVec;

use super::Cpu;
use super::host::{Plain, dense_mut, span, with_float};
use super::isa::vectorize;
use super::number::Real;
use super::simd::prefetch;
use super::threads::{self, GRAIN};
use crate::backend::{Divisor, View, ViewMut};
use crate::base::{DType, ParamsPool, PoolAxis, Result, error};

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

/// A window along one axis.
#[derive(Clone, Copy)]
struct Window {
    /// The position and the number of its first tap inside the input.
    start: usize,
    first_tap: usize,
    /// The taps inside the input.
    len: usize,
    /// This axis's factor of an average's divisor.
    divisor: f64,
}

impl Window {
    /// A fixed divisor counts along the first axis alone.
    #[inline(always)]
    fn new(axis: &PoolAxis, index: usize, divisor: Divisor, is_first: bool) -> Self {
        let (taps, start) = axis.window(index);
        let divisor = match divisor {
            Divisor::Inside => taps.len() as f64,
            Divisor::Padded => axis.padded_len(index) as f64,
            Divisor::Fixed(divisor) if is_first => divisor as f64,
            Divisor::Fixed(_) => 1.0,
        };
        Self { start, first_tap: taps.start, len: taps.len(), divisor }
    }

    #[inline(always)]
    fn of(at: Pixel, [down, along]: &[PoolAxis; 2], divisor: Divisor) -> [Self; 2] {
        [Self::new(down, at.row, divisor, true), Self::new(along, at.column, divisor, false)]
    }
}

/// The rows, then the columns, of something known for each position.
type Tables<T> = [Vec<T>; 2];

fn table<T>(len: usize, entry: impl FnMut(usize) -> T) -> Result<Vec<T>> {
    let mut entries = Vec::new();
    entries.try_reserve_exact(len).map_err(|_| error!(Memory, "cannot pool {len} positions"))?;
    entries.extend((0..len).map(entry));
    Ok(entries)
}

fn windows(params: &ParamsPool, divisor: Divisor) -> Result<Tables<Window>> {
    let along = |axis: PoolAxis, is_first: bool| {
        table(axis.output, |index| Window::new(&axis, index, divisor, is_first))
    };
    Ok([along(params.axes[0], true)?, along(params.axes[1], false)?])
}

/// For each input position, the windows whose first and last taps lie on either side of it.
fn covers(params: &ParamsPool) -> Result<Tables<Range<usize>>> {
    let along = |axis: PoolAxis| table(axis.input, |position| axis.covering(position));
    Ok([along(params.axes[0])?, along(params.axes[1])?])
}

/// Computes some channels of one pixel.
trait Kernel<T>: Sync {
    type Winner: Winner;
    /// What all channels of a pixel share.
    type Place: Copy;

    fn place(&self, at: Pixel) -> Self::Place;

    fn block<const N: usize>(
        &self,
        at: Self::Place,
        channel: usize,
    ) -> ([T; N], [Code<Self::Winner>; N]);
}

#[derive(Clone, Copy)]
struct Pixel {
    image: usize,
    row: usize,
    column: usize,
}

/// How a max pool notes which tap won.
trait Winner: Copy + Send + Sync {
    /// The form in registers.
    type Code: Copy + PartialEq;
    /// The winner of a window with no tap inside the input.
    const NONE: Self::Code;

    fn code(tap: usize, position: usize) -> Self::Code;
    fn pack(code: Self::Code) -> Self;
    fn unpack(self) -> Self::Code;
}

type Code<W> = <W as Winner>::Code;

macro_rules! winners {
    ($($type:ty: $code:ty, $none:expr, |$tap:pat, $position:pat_param| $value:expr;)*) => {$(
        impl Winner for $type {
            type Code = $code;
            const NONE: $code = $none;

            #[inline(always)]
            fn code($tap: usize, $position: usize) -> $code { $value }
            #[inline(always)]
            fn pack(code: $code) -> Self { code as Self }
            #[inline(always)]
            fn unpack(self) -> $code { self.into() }
        }
    )*};
}

winners! {
    (): (), (), |_, _| ();
    u8: u32, 0, |tap, _| tap as u32;
    i64: i64, -1, |_, position| position as i64;
}

/// The most channels in a block.
const WIDEST: usize = 32;

/// A channels-last batch.
struct Images<'a, T> {
    values: &'a [T],
    /// The last `WIDEST` values, and padding.
    end: [T; 2 * WIDEST],
    height: usize,
    width: usize,
    channels: usize,
}

impl<'a, T: Plain> Images<'a, T> {
    fn new(view: &View<'a>, [height, width]: [usize; 2], channels: usize) -> Self {
        let values = span::<T>(view);
        let last = &values[values.len().saturating_sub(WIDEST)..];
        let mut end = [last[last.len() - 1]; 2 * WIDEST];
        end[WIDEST - last.len()..WIDEST].copy_from_slice(last);
        Self { values, end, height, width, channels }
    }

    fn inputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(view, params.axes.map(|axis| axis.input), params.channels)
    }

    fn outputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(view, params.axes.map(|axis| axis.output), params.channels)
    }

    #[inline(always)]
    fn offset(&self, at: Pixel) -> usize {
        ((at.image * self.height + at.row) * self.width + at.column) * self.channels
    }

    /// Lanes beyond the pixel's last channel hold anything.
    #[inline(always)]
    fn block<const N: usize>(&self, at: Pixel, channel: usize) -> &[T; N] {
        self.block_at(self.offset(at) + channel)
    }

    #[inline(always)]
    fn block_at<const N: usize>(&self, start: usize) -> &[T; N] {
        let values = if start + N <= self.values.len() {
            &self.values[start..]
        } else {
            &self.end[start + WIDEST - self.values.len()..]
        };
        values.first_chunk().expect("a block within the padded end")
    }
}

/// Copies as much of a block as fits. The next pixels overwrite what it spills onto them.
#[inline(always)]
fn put<T: Copy, const N: usize>(to: &mut [T], block: [T; N]) {
    match to.first_chunk_mut() {
        Some(whole) => *whole = block,
        None => to.copy_from_slice(&std::hint::black_box(block)[..to.len()]),
    }
}

/// Runs a kernel over the pixels of an output of this height and width.
fn run<T: Real, K: Kernel<T>>(
    kernel: &K,
    params: &ParamsPool,
    [height, width]: [usize; 2],
    output: ViewMut,
    winners: Option<&mut [K::Winner]>,
) {
    let (channels, output) = (params.channels, dense_mut::<T>(output));
    let taps = params.axes.map(|axis| axis.kernel.min(axis.input));
    let work = params.axes[0].output as f64 * params.axes[1].output as f64;
    let work = work * (taps[0] * taps[1] * channels.max(8)) as f64 / (height * width) as f64;
    // Tasks are small, since a thread that pools its own part of a convolution finds it cached.
    let pixels = ((GRAIN / 2) as f64 / work.max(channels as f64)).ceil() as usize;
    let mut winners = winners.map(|winners| winners.chunks_mut(pixels * channels));
    let mut tasks: SmallVec<[_; 16]> = output
        .chunks_mut(pixels * channels)
        .map(|values| (values, winners.as_mut().and_then(Iterator::next).unwrap_or_default()))
        .collect();
    threads::for_each_chunk(&mut tasks, 1, |index, task| {
        let (first, (values, winners)) = (index * pixels, &mut task[0]);
        let at = Pixel {
            image: first / width / height,
            row: first / width % height,
            column: first % width,
        };
        let shape = [height, width, channels];
        if channels <= 8 {
            sweep::<T, K, 8>(kernel, at, shape, values, winners);
        } else if const { size_of::<K::Winner>() > 0 } {
            sweep::<T, K, { WIDEST / 2 }>(kernel, at, shape, values, winners);
        } else {
            sweep::<T, K, WIDEST>(kernel, at, shape, values, winners);
        }
    });
}

fn sweep<T: Real, K: Kernel<T>, const N: usize>(
    kernel: &K,
    mut at: Pixel,
    [height, width, channels]: [usize; 3],
    values: &mut [T],
    winners: &mut [K::Winner],
) {
    vectorize!(T, move {
        for pixel in 0..values.len() / channels {
            let place = kernel.place(at);
            for block in 0..channels.div_ceil(N) {
                let (results, codes) = kernel.block::<N>(place, block * N);
                let start = pixel * channels + block * N;
                put(&mut values[start..], results);
                if size_of::<K::Winner>() > 0 {
                    let mut packed = [Winner::pack(codes[0]); N];
                    for lane in 0..N {
                        packed[lane] = Winner::pack(codes[lane]);
                    }
                    put(&mut winners[start..], packed);
                }
            }
            at.column += 1;
            if at.column == width {
                (at.row, at.column) = (at.row + 1, 0);
                if at.row == height {
                    (at.image, at.row) = (at.image + 1, 0);
                }
            }
        }
    });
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
    fn block<const N: usize>(&self, taps: Taps, channel: usize) -> ([T; N], [W::Code; N]) {
        let ([down, along], channels) = (self.axes, self.input.channels);
        // A row of windows reads its inputs in several short runs, which processors do not foresee.
        let next_row = down.stride.unwrap_or(1) * along.input * channels;
        let first = if taps.rows == 0 { W::NONE } else { W::code(taps.number, taps.position) };
        let (mut best, mut codes) = ([T::LOWEST; N], [first; N]);
        for i in 0..taps.rows {
            for j in 0..taps.columns {
                let pixels = i * down.dilation * along.input + j * along.dilation;
                let code = W::code(taps.number + i * along.kernel + j, taps.position + pixels);
                let values = self.input.block_at::<N>(taps.offset + pixels * channels + channel);
                for line in (0..N).step_by(64 / size_of::<T>()) {
                    prefetch(values.as_ptr().wrapping_add(next_row + line));
                }
                for lane in 0..N {
                    let stays = (values[lane] <= best[lane]) | best[lane].is_nan();
                    best[lane] = if stays { best[lane] } else { values[lane] };
                    codes[lane] = if stays { codes[lane] } else { code };
                }
            }
        }
        (best, codes)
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

    #[inline(always)]
    fn place(&self, at: Pixel) -> Pixel {
        at
    }

    #[inline(always)]
    fn block<const N: usize>(&self, at: Pixel, channel: usize) -> ([T; N], [(); N]) {
        let (mut sums, along) = ([T::ZERO; N], self.axes[1]);
        for row in self.covers[0][at.row].clone() {
            let Some(i) = self.tap(0, row, at.row) else { continue };
            for column in self.covers[1][at.column].clone() {
                let Some(j) = self.tap(1, column, at.column) else { continue };
                let code = W::code(i * along.kernel + j, at.row * along.input + at.column);
                let window = Pixel { row, column, ..at };
                let gradients = *self.gradient.block::<N>(window, channel);
                let winners = self.winners.block::<N>(window, channel);
                for lane in 0..N {
                    let won = winners[lane].unpack() == code;
                    sums[lane] = sums[lane] + if won { gradients[lane] } else { T::ZERO };
                }
            }
        }
        (sums, [(); N])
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
