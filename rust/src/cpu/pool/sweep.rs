//! The loop over pixels and blocks of channels that all pooling kernels share.

use smallvec::SmallVec;

use super::window::Pixel;
use crate::backend::{View, ViewMut};
use crate::base::ParamsPool;
use crate::cpu::host::{Plain, dense_mut, span};
use crate::cpu::isa::vectorize;
use crate::cpu::number::Real;
use crate::cpu::threads::{self, GRAIN};

/// Computes a block of channels of one pixel.
pub trait Kernel<T>: Sync {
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

/// How a max pool notes which tap won.
pub trait Winner: Copy + Send + Sync {
    /// The form in registers.
    type Code: Copy + PartialEq;
    /// The winner of a window with no tap inside the input.
    const NONE: Self::Code;

    fn code(tap: usize, position: usize) -> Self::Code;
    fn pack(code: Self::Code) -> Self;
    fn unpack(self) -> Self::Code;
}

pub type Code<W> = <W as Winner>::Code;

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
pub struct Images<'a, T> {
    values: &'a [T],
    /// The last `WIDEST` values, and padding.
    end: [T; 2 * WIDEST],
    height: usize,
    width: usize,
    pub channels: usize,
}

impl<'a, T: Plain> Images<'a, T> {
    fn new(view: &View<'a>, [height, width]: [usize; 2], channels: usize) -> Self {
        let values = span::<T>(view);
        let last = &values[values.len().saturating_sub(WIDEST)..];
        let mut end = [last[last.len() - 1]; 2 * WIDEST];
        end[WIDEST - last.len()..WIDEST].copy_from_slice(last);
        Self { values, end, height, width, channels }
    }

    pub fn inputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(view, params.axes.map(|axis| axis.input), params.channels)
    }

    pub fn outputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(view, params.axes.map(|axis| axis.output), params.channels)
    }

    #[inline(always)]
    pub fn offset(&self, at: Pixel) -> usize {
        ((at.image * self.height + at.row) * self.width + at.column) * self.channels
    }

    /// Lanes beyond the pixel's last channel hold anything.
    #[inline(always)]
    pub fn block<const N: usize>(&self, at: Pixel, channel: usize) -> &[T; N] {
        self.block_at(self.offset(at) + channel)
    }

    #[inline(always)]
    pub fn block_at<const N: usize>(&self, start: usize) -> &[T; N] {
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
pub fn run<T: Real, K: Kernel<T>>(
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
        } else if channels <= WIDEST / 2 || const { size_of::<K::Winner>() > 0 } {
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
