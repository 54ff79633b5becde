//! Reading images and volumes at the positions of a grid.

mod taps;

use std::hint::black_box;
use std::iter::zip;
use std::ops::Range;

use self::taps::{BLOCK, Block, Taps};
use super::Cpu;
use super::host::{dense_mut, span, with_float};
use super::isa::vectorize;
use super::memory::Buffer;
use super::number::Real;
use super::threads::{self, GRAIN};
use crate::backend::{View, ViewMut};
use crate::base::{Result, Sampling};

/// Corners whose terms are added up before the result is stored.
const TOGETHER: usize = 4;

/// Gives `$body` a constant for the few channels of pictures and flows.
macro_rules! with_channels {
    ($count:expr, |$channels:ident| $body:expr) => {
        with_channels!(@ $count, $channels, $body, 1 2 3)
    };
    (@ $count:expr, $channels:ident, $body:expr, $($few:literal)*) => {
        match $count {
            $($few => { let $channels = $few; $body })*
            $channels => $body,
        }
    };
}

/// Images that are dense with channels last, and a contiguous grid.
#[derive(Clone, Copy)]
pub struct Sampler<'a, T> {
    pub sampling: Sampling,
    /// `(samples, channels, ...)`.
    pub shape: &'a [usize],
    pub images: &'a [T],
    pub grid: &'a [T],
    /// A pixel of padding.
    pub zeros: &'a [T],
}

impl<T: Real> Sampler<'_, T> {
    fn axes(&self) -> usize {
        self.shape.len() - 2
    }

    /// In each sample.
    fn positions(&self) -> usize {
        self.grid.len() / self.axes() / self.shape[0]
    }

    /// Places the taps of the next block of these positions, which are counted through all samples.
    /// Returns that block and its sample's image.
    #[inline(always)]
    fn next_block(&self, left: &mut Range<usize>, taps: &mut Taps<T>) -> (Range<usize>, &[T]) {
        let (sample, len) = (left.start / self.positions(), self.images.len() / self.shape[0]);
        let block =
            left.start..left.end.min(left.start + BLOCK).min((sample + 1) * self.positions());
        taps.place(&self.grid[block.start * self.axes()..block.end * self.axes()]);
        left.start = block.end;
        (block, &self.images[sample * len..][..len])
    }

    /// Writes the pixels of the result from `first` on. It allocates nothing.
    pub fn sample(&self, first: usize, output: &mut [T]) {
        let channels = self.shape[1];
        vectorize!(T, {
            let mut taps = Taps::new(self.sampling, &self.shape[2..]);
            let mut left = first..first + output.len() / channels;
            while !left.is_empty() {
                let (block, image) = self.next_block(&mut left, &mut taps);
                let sums =
                    &mut output[(block.start - first) * channels..][..block.len() * channels];
                match taps.corners() {
                    1 => self.sum_corners::<1, false>(&taps, 0, image, sums),
                    _ => self.sum_corners::<TOGETHER, false>(&taps, 0, image, sums),
                }
                for group in 1..taps.corners() / TOGETHER {
                    self.sum_corners::<TOGETHER, true>(&taps, group * TOGETHER, image, sums);
                }
            }
        });
    }

    #[inline(always)]
    fn sum_corners<const N: usize, const ADDS: bool>(
        &self,
        taps: &Taps<T>,
        first: usize,
        image: &[T],
        sums: &mut [T],
    ) {
        let (mut pixels, mut weights) = ([[0; BLOCK]; N], [[T::ZERO; BLOCK]; N]);
        for corner in 0..N {
            taps.pixels(first + corner, &mut pixels[corner]);
            taps.weights(first + corner, None, &mut weights[corner]);
        }
        with_channels!(self.shape[1], |channels| {
            let zeros = &self.zeros[..channels];
            for (at, sums) in zip(0..BLOCK, sums.chunks_exact_mut(channels)) {
                let (mut values, mut factors) = ([zeros; N], [T::ZERO; N]);
                for corner in 0..N {
                    values[corner] = pixel(image, pixels[corner][at], zeros);
                    factors[corner] = weights[corner][at];
                }
                for channel in 0..channels {
                    let mut sum = values[0][channel] * factors[0];
                    for corner in 1..N {
                        sum = sum + values[corner][channel] * factors[corner];
                    }
                    sums[channel] = if ADDS { sums[channel] + sum } else { sum };
                }
            }
        });
    }

    /// The gradient of one sample's image.
    fn spread(&self, sample: usize, grad: &[T], of_image: &mut [T]) {
        of_image.fill(T::ZERO);
        vectorize!(T, {
            let mut taps = Taps::new(self.sampling, &self.shape[2..]);
            let (mut pixels, mut weights) = ([0; BLOCK], [T::ZERO; BLOCK]);
            let mut left = sample * self.positions()..(sample + 1) * self.positions();
            while !left.is_empty() {
                let (block, _) = self.next_block(&mut left, &mut taps);
                let grad = &grad[block.start * self.shape[1]..block.end * self.shape[1]];
                for corner in 0..taps.corners() {
                    taps.pixels(corner, &mut pixels);
                    taps.weights(corner, None, &mut weights);
                    with_channels!(self.shape[1], |channels| {
                        for (at, grad) in zip(0..BLOCK, grad.chunks_exact(channels)) {
                            let start = pixels[at] as usize * channels;
                            if let Some(sums) = of_image.get_mut(start..start + channels) {
                                zip(sums, grad).for_each(|(sum, &g)| *sum = *sum + g * weights[at]);
                            }
                        }
                    });
                }
            }
        });
    }

    /// The gradient of the positions from `first` on.
    fn slopes(&self, first: usize, grad: &[T], of_grid: &mut [T]) {
        let axes = self.axes();
        vectorize!(T, {
            let mut taps = Taps::new(self.sampling, &self.shape[2..]);
            let (mut pixels, [mut slopes, mut dots]) = ([0; BLOCK], [[T::ZERO; BLOCK]; 2]);
            let mut left = first..first + of_grid.len() / axes;
            while !left.is_empty() {
                let (block, image) = self.next_block(&mut left, &mut taps);
                let grad = &grad[block.start * self.shape[1]..block.end * self.shape[1]];
                let mut sums: [Block<T>; 3] = [[T::ZERO; BLOCK]; 3];
                for corner in 0..taps.corners() {
                    taps.pixels(corner, &mut pixels);
                    with_channels!(self.shape[1], |channels| {
                        let zeros = &self.zeros[..channels];
                        for (at, grad) in zip(0..BLOCK, grad.chunks_exact(channels)) {
                            // Hidden from the optimiser, or it turns the loop into slow gathers.
                            dots[at] = dot(grad, pixel(image, black_box(pixels[at]), zeros));
                        }
                    });
                    for (axis, sums) in sums[..axes].iter_mut().enumerate() {
                        taps.weights(corner, Some(axis), &mut slopes);
                        (0..BLOCK).for_each(|at| sums[at] = sums[at] + dots[at] * slopes[at]);
                    }
                }
                let of_block = &mut of_grid[(block.start - first) * axes..][..block.len() * axes];
                for (axis, sums) in sums[..axes].iter().enumerate() {
                    zip(of_block.chunks_exact_mut(axes), sums)
                        .for_each(|(to, &sum)| to[axis] = sum);
                }
            }
        });
    }
}

/// The channels of a pixel, or the `zeros` if it lies outside.
#[inline(always)]
fn pixel<'a, T>(image: &'a [T], pixel: u32, zeros: &'a [T]) -> &'a [T] {
    let start = pixel as usize * zeros.len();
    image.get(start..start + zeros.len()).unwrap_or(zeros)
}

#[inline(always)]
fn dot<T: Real>(a: &[T], b: &[T]) -> T {
    const LANES: usize = 8;
    let ((a, a_rest), (b, b_rest)) = (a.as_chunks::<LANES>(), b.as_chunks::<LANES>());
    let mut lanes = [T::ZERO; LANES];
    for (a, b) in zip(a, b) {
        (0..LANES).for_each(|lane| lanes[lane] = lanes[lane] + a[lane] * b[lane]);
    }
    // Adding to -0 changes nothing, so the compiler can leave that out.
    let whole = if a.is_empty() { -T::ZERO } else { lanes.into_iter().fold(T::ZERO, T::plus) };
    zip(a_rest, b_rest).fold(whole, |sum, (&a, &b)| sum + a * b)
}

/// Gives `work` a sampler of the first two inputs, and the positions that make a task.
fn with_sampler<T: Real>(
    sampling: Sampling,
    inputs: &[View],
    work: impl FnOnce(Sampler<T>, usize),
) -> Result<()> {
    /// Placing a position takes about as long as reading so many channels.
    const PLACING: usize = 8;
    let (shape, [images, grid]) = (inputs[0].shape(), [&inputs[0], &inputs[1]].map(span::<T>));
    let each = GRAIN.div_ceil(shape[1] + PLACING).next_multiple_of(BLOCK);
    work(
        Sampler { sampling, shape, images, grid, zeros: &Buffer::filled(shape[1], T::ZERO)? },
        each,
    );
    Ok(())
}

impl Cpu {
    /// Reads images at the positions of a contiguous grid. The images and the output are dense
    /// with channels last, and no view is empty. An image has fewer than 2³¹ pixels, and no side
    /// longer than 2²².
    pub fn grid_sample(
        &self,
        sampling: Sampling,
        inputs: [View; 2],
        output: ViewMut,
    ) -> Result<()> {
        with_float!(output.dtype(), T => with_sampler(sampling, &inputs, |sampler, each| {
            let len = each * sampler.shape[1];
            threads::for_each_chunk(dense_mut::<T>(output), len, |task, output| {
                sampler.sample(task * each, output);
            });
        }))
    }

    /// The gradient of the images. The result's gradient follows the inputs of `grid_sample`.
    pub fn sampled_images_grad(
        &self,
        sampling: Sampling,
        inputs: [View; 3],
        of_images: ViewMut,
    ) -> Result<()> {
        with_float!(of_images.dtype(), T => with_sampler(sampling, &inputs, |sampler, each| {
            let (grad, len) = (span::<T>(&inputs[2]), sampler.images.len() / sampler.shape[0]);
            let samples = each.div_ceil(sampler.positions());
            threads::for_each_chunk(dense_mut::<T>(of_images), samples * len, |task, of_images| {
                for (sample, of_image) in zip(task * samples.., of_images.chunks_mut(len)) {
                    sampler.spread(sample, grad, of_image);
                }
            });
        }))
    }

    /// The gradient of the grid, from the same inputs.
    pub fn grid_grad(&self, sampling: Sampling, inputs: [View; 3], of_grid: ViewMut) -> Result<()> {
        with_float!(of_grid.dtype(), T => with_sampler(sampling, &inputs, |sampler, each| {
            let (grad, len) = (span::<T>(&inputs[2]), each * sampler.axes());
            threads::for_each_chunk(dense_mut::<T>(of_grid), len, |task, of_grid| {
                sampler.slopes(task * each, grad, of_grid);
            });
        }))
    }
}
