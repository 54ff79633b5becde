//! The loop over pixels and blocks of channels that all pooling kernels share.

use smallvec::SmallVec;

use super::window::{Pixel, Regular};
use crate::backend::{View, ViewMut};
use crate::base::ParamsPool;
use crate::cpu::host::{Plain, dense_mut, span};
use crate::cpu::isa::vectorize;
use crate::cpu::number::Real;
use crate::cpu::simd::unroll;
use crate::cpu::threads::{self, GRAIN};

/// Computes a block of channels of some neighbouring pixels.
pub trait Kernel<T>: Sync {
    type Winner: Winner;
    /// What all channels of a pixel share.
    type Place: Copy;

    /// Where `blocks` may take several pixels. Its unchecked reads rely on this.
    fn regular(&self) -> Regular;

    fn place(&self, at: Pixel) -> Self::Place;

    /// `P` pixels from this one on, a period apart.
    ///
    /// # Safety
    /// The pixels and their channels must exist, and several must lie in the regular columns.
    unsafe fn blocks<const N: usize, const P: usize>(
        &self,
        at: Self::Place,
        channel: usize,
    ) -> Blocks<T, Self::Winner, N, P>;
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

/// The results of `N` channels of `P` pixels, and the codes of their winners.
pub type Blocks<T, W, const N: usize, const P: usize> =
    ([[T; N]; P], [[<W as Winner>::Code; N]; P]);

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

/// The pixels that share the work of finding their windows, and keep the vector units busy.
const TOGETHER: usize = 4;

/// A channels-last batch.
pub struct Images<'a, T> {
    values: &'a [T],
    height: usize,
    width: usize,
    pub channels: usize,
}

impl<'a, T: Plain> Images<'a, T> {
    fn new(params: &ParamsPool, view: &View<'a>, [height, width]: [usize; 2]) -> Self {
        let (values, channels) = (span(view), params.channels);
        assert!(values.len() >= params.batch * height * width * channels, "too few values to pool");
        Self { values, height, width, channels }
    }

    pub fn inputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(params, view, params.axes.map(|axis| axis.input))
    }

    pub fn outputs(params: &ParamsPool, view: &View<'a>) -> Self {
        Self::new(params, view, params.axes.map(|axis| axis.output))
    }

    #[inline(always)]
    pub fn offset(&self, at: Pixel) -> usize {
        ((at.image * self.height + at.row) * self.width + at.column) * self.channels
    }

    #[inline(always)]
    pub fn address(&self, offset: usize) -> *const T {
        self.values.as_ptr().wrapping_add(offset)
    }

    /// Checking the bounds would take longer than the pooling.
    ///
    /// # Safety
    /// The block must lie within the images.
    #[inline(always)]
    pub unsafe fn block<const N: usize>(&self, offset: usize) -> [T; N] {
        debug_assert!(offset + N <= self.values.len());
        // SAFETY: the caller's promise.
        unsafe { self.address(offset).cast::<[T; N]>().read() }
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
        let sweep = match channels {
            ..4 => sweep::<T, K, 1>,
            4..16 => sweep::<T, K, 4>,
            _ => sweep::<T, K, 16>,
        };
        sweep(kernel, at, shape, values, winners);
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
        let Regular { columns, period } = kernel.regular();
        let (pixels, group, mut pixel) = (values.len() / channels, TOGETHER * period, 0);
        while pixel < pixels {
            let fits = at.column + group <= columns.end && pixel + group <= pixels;
            let is_group = fits && at.column >= columns.start;
            let (count, phases) = if is_group { (group, period) } else { (1, 1) };
            for phase in 0..phases {
                let (start, at) = ((pixel + phase) * channels, Pixel { column: at.column + phase, ..at });
                let to = (&mut values[start..], winners.get_mut(start..).unwrap_or_default());
                // SAFETY: the pixels are those of the output, and a group was just seen to be regular.
                unsafe {
                    match is_group {
                        true => write_pixels::<T, K, N, TOGETHER>(kernel, at, [channels, period], to),
                        false => write_pixels::<T, K, N, 1>(kernel, at, [channels, period], to),
                    }
                }
            }
            (pixel, at.column) = (pixel + count, at.column + count);
            if at.column == width {
                (at.row, at.column) = (at.row + 1, 0);
                if at.row == height {
                    (at.image, at.row) = (at.image + 1, 0);
                }
            }
        }
    });
}

/// # Safety
/// The pixels must be as `Kernel::blocks` needs them, and have at least `N` channels.
#[inline(always)]
unsafe fn write_pixels<T: Real, K: Kernel<T>, const N: usize, const P: usize>(
    kernel: &K,
    at: Pixel,
    [channels, period]: [usize; 2],
    (values, winners): (&mut [T], &mut [K::Winner]),
) {
    let place = kernel.place(at);
    for block in 0..channels.div_ceil(N) {
        // The last block steps back to end with the pixel.
        let channel = (block * N).min(channels - N);
        // SAFETY: the caller's promise, and the block lies within the channels.
        let (results, codes) = unsafe { kernel.blocks::<N, P>(place, channel) };
        unroll!(pixel < P, {
            let start = pixel * period * channels + channel;
            values[start..][..N].copy_from_slice(&results[pixel]);
            if size_of::<K::Winner>() > 0 {
                let mut packed = [Winner::pack(codes[pixel][0]); N];
                for lane in 0..N {
                    packed[lane] = Winner::pack(codes[pixel][lane]);
                }
                winners[start..][..N].copy_from_slice(&packed);
            }
        });
    }
}
