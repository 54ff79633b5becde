//! The vector kernel of depthwise convolutions: a line of outputs, in tiles of 8 pixels by one
//! vector of channels. An input is loaded once for up to 4 neighbouring taps.

use crate::cpu::simd::{Float, Kernels, Permutation, Ptr, Vector, compiled_for, unroll};

pub const TILE_PIXELS: usize = 8;
pub const RUN_TAPS: usize = 4;

/// Taps that slide over the same inputs: output `o` reads `sources[first + o + t]` for tap `t`.
#[derive(Clone, Copy, Debug)]
pub struct Run {
    pub first: usize,
    pub taps: usize,
    /// The offset of each tap's weights.
    pub weights: [usize; RUN_TAPS],
    /// Which input channel of a group it reads.
    pub input: usize,
}

/// Memory that later tiles need, as its start and the cache lines to fetch for each tile and vector.
pub type Stream<T> = (Ptr<T>, usize);

/// To use it, `sources` must be valid for whole tiles, the target for `count` pixels, both in the
/// channels of all vectors, and the weights and bias for whole vectors.
#[derive(Clone, Copy)]
pub struct Line<'a, T> {
    pub sources: &'a [Ptr<T>],
    pub runs: &'a [Run],
    pub target: Ptr<T>,
    pub target_step: usize,
    pub count: usize,
    /// The first vector, and how many.
    pub vectors: [usize; 2],
    /// Each has one whole vector for each of the line's.
    pub weights: Ptr<T>,
    pub bias: Ptr<T>,
    /// For the source and the target: the channels between vectors, and those in use in each.
    pub channels: [[usize; 2]; 2],
    /// For each input of a group, the lane that every output lane finds it in.
    pub lanes: &'a [Permutation],
    pub streams: &'a [Stream<T>],
}

/// Indexed by whether the vectors are partial or hold groups of several channels.
#[derive(Clone, Copy)]
pub struct LineKernels<T> {
    /// Writes the target.
    pub forward: [unsafe fn(&Line<T>); 2],
    /// Reads the target, and adds to the weights and the bias.
    pub gradient: [unsafe fn(&Line<T>); 2],
}

impl<T: Float> Kernels<T> for LineKernels<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        Self {
            forward: [line::<V, false, false>, line::<V, false, true>],
            gradient: [line::<V, true, false>, line::<V, true, true>],
        }
    }
}

unsafe fn line<V: Vector, const GRADIENT: bool, const MIXED: bool>(line: &Line<V::Elem>) {
    // SAFETY: the accesses are those that the caller's line describes.
    unsafe {
        compiled_for!(V, {
            let Line { target_step, count, vectors: [first, vectors], channels, .. } = *line;
            let [[source_width, _], [target_width, used]] =
                if MIXED { channels } else { [[V::LANES; 2]; 2] };
            let mut step = 0;
            for pixel in (0..count).step_by(TILE_PIXELS) {
                let pixels = count - pixel;
                for vector in first..first + vectors {
                    for &(start, lines) in line.streams {
                        for index in step * lines..(step + 1) * lines {
                            (start + index * V::Elem::LINE).prefetch();
                        }
                    }
                    step += 1;
                    let target = line.target + pixel * target_step + vector * target_width;
                    let bias = line.bias + vector * V::LANES;
                    let mut tile = [if GRADIENT { V::zero() } else { V::load(bias) }; TILE_PIXELS];
                    if GRADIENT {
                        unroll!(i < TILE_PIXELS, {
                            if i < pixels {
                                tile[i] = V::load_up_to(target + i * target_step, used);
                            }
                        });
                        let [a, b, c, d, e, f, g, h] = tile;
                        let sum = a.add(b).add(c.add(d)).add(e.add(f).add(g.add(h)));
                        sum.add(V::load(bias)).store(bias);
                    }
                    let at = Place {
                        pixel,
                        channel: vector * source_width,
                        weights: line.weights + vector * V::LANES,
                    };
                    for run in line.runs {
                        match run.taps {
                            3 => slide::<V, GRADIENT, MIXED, 3>(line, run, at, &mut tile),
                            4 => slide::<V, GRADIENT, MIXED, 4>(line, run, at, &mut tile),
                            2 => slide::<V, GRADIENT, MIXED, 2>(line, run, at, &mut tile),
                            _ => slide::<V, GRADIENT, MIXED, 1>(line, run, at, &mut tile),
                        }
                    }
                    if !GRADIENT {
                        unroll!(i < TILE_PIXELS, {
                            if i < pixels {
                                tile[i].store_up_to(target + i * target_step, used);
                            }
                        });
                    }
                }
            }
        })
    }
}

#[derive(Clone, Copy)]
struct Place<T> {
    pixel: usize,
    channel: usize,
    weights: Ptr<T>,
}

#[inline(always)]
unsafe fn slide<V: Vector, const GRADIENT: bool, const MIXED: bool, const TAPS: usize>(
    line: &Line<V::Elem>,
    run: &Run,
    at: Place<V::Elem>,
    tile: &mut [V; TILE_PIXELS],
) {
    // SAFETY: the accesses are those that the caller's line describes.
    unsafe {
        let sources = line.sources.as_ptr().add(run.first + at.pixel);
        let mut taps = [V::zero(); TAPS];
        if !GRADIENT {
            unroll!(t < TAPS, {
                taps[t] = V::load(at.weights + run.weights[t]);
            });
        }
        unroll!(j < TILE_PIXELS + TAPS - 1, {
            let value = input::<V, MIXED>(line, run, *sources.add(j) + at.channel);
            feed::<V, GRADIENT, TAPS>(j, value, &mut taps, tile);
        });
        if GRADIENT {
            unroll!(t < TAPS, {
                let weight = at.weights + run.weights[t];
                taps[t].add(V::load(weight)).store(weight);
            });
        }
    }
}

#[inline(always)]
unsafe fn input<V: Vector, const MIXED: bool>(
    line: &Line<V::Elem>,
    run: &Run,
    from: Ptr<V::Elem>,
) -> V {
    // SAFETY: an access that the caller's line describes.
    unsafe {
        if MIXED {
            V::load_first(from, line.channels[0][1]).permute(line.lanes.get_unchecked(run.input))
        } else {
            V::load(from)
        }
    }
}

/// Adds all products of the input at `position`.
#[inline(always)]
fn feed<V: Vector, const GRADIENT: bool, const TAPS: usize>(
    position: usize,
    value: V,
    taps: &mut [V; TAPS],
    tile: &mut [V; TILE_PIXELS],
) {
    let mut t = 0;
    while t < TAPS {
        let pixel = position.wrapping_sub(t);
        if pixel < TILE_PIXELS {
            if GRADIENT {
                taps[t] = taps[t].add_product(value, tile[pixel]);
            } else {
                tile[pixel] = tile[pixel].add_product(value, taps[t]);
            }
        }
        t += 1;
    }
}
