//! The vector kernel of depthwise convolutions: a line of outputs, in tiles of some pixels by one
//! vector of channels. An input is loaded once for up to 7 neighbouring taps.

use std::hint::black_box;

use crate::cpu::gemm::Epilogue;
use crate::cpu::lookahead::Lookahead;
use crate::cpu::simd::{Float, Kernels, Permutation, Ptr, Vector, compiled_for, unroll};

pub const TILE_PIXELS: usize = 8;
/// With 32 registers a tile can be this wide, and load less for each product.
pub const WIDE_PIXELS: usize = 14;
pub const RUN_TAPS: usize = 7;
/// About what a run takes for each pixel.
const CYCLES_OF_RUN: usize = 4;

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

/// Memory that later tiles need: its start, and the elements to move on for each tile and vector.
/// As much is fetched each time as a tile of one vector holds.
pub type Stream<T> = (Ptr<T>, usize);

/// How the lanes of the source map to those of the target.
pub const ALIKE: usize = 0;
/// Whole vectors, whose groups lie within runs of four lanes.
pub const QUADS: usize = 1;
pub const MIXED: usize = 2;
/// Alike, in a part of a vector.
pub const SOME: usize = 3;
/// Alike, in wide tiles.
pub const WIDE: usize = 4;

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
    pub epilogue: Epilogue<T>,
}

/// Indexed by how the lanes map.
#[derive(Clone, Copy)]
pub struct LineKernels<T> {
    /// Writes the target.
    pub forward: [unsafe fn(&Line<T>); 5],
    /// Reads the target, and adds to the weights and the bias.
    pub gradient: [unsafe fn(&Line<T>); 5],
}

impl<T: Float> Kernels<T> for LineKernels<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        const fn all<V: Vector, const GRADIENT: bool>() -> [unsafe fn(&Line<V::Elem>); 5] {
            let (alike, mixed) =
                (line::<V, GRADIENT, ALIKE, TILE_PIXELS>, line::<V, GRADIENT, MIXED, TILE_PIXELS>);
            [
                alike,
                if const { V::HAS_FASTER_QUADS } {
                    line::<V, GRADIENT, QUADS, TILE_PIXELS>
                } else {
                    mixed
                },
                mixed,
                line::<V, GRADIENT, SOME, TILE_PIXELS>,
                if const { V::TILE_VECTORS > 2 } {
                    line::<V, GRADIENT, ALIKE, WIDE_PIXELS>
                } else {
                    alike
                },
            ]
        }
        Self { forward: all::<V, false>(), gradient: all::<V, true>() }
    }
}

unsafe fn line<V: Vector, const GRADIENT: bool, const MAP: usize, const PIXELS: usize>(
    line: &Line<V::Elem>,
) {
    // SAFETY: the accesses are those that the caller's line describes.
    unsafe {
        compiled_for!(V, {
            let Line { target_step, count, vectors: [first, vectors], channels, .. } = *line;
            let [[source_width, _], [target_width, used]] =
                if MAP >= MIXED { channels } else { [[V::LANES; 2]; 2] };
            let (mut step, mut ahead) = (0, Lookahead::new());
            let streams = if ahead.is_open() { &[] } else { line.streams };
            let cycles = line.runs.len() * CYCLES_OF_RUN * PIXELS;
            for pixel in (0..count).step_by(PIXELS) {
                let pixels = count - pixel;
                for vector in first..first + vectors {
                    ahead.fetch(cycles);
                    for &(start, pace) in streams {
                        unroll!(i < PIXELS * V::LANES / V::Elem::LINE, {
                            (start + step * pace + i * V::Elem::LINE).prefetch();
                        });
                    }
                    step += 1;
                    let target = line.target + pixel * target_step + vector * target_width;
                    let bias = line.bias + vector * V::LANES;
                    let mut tile = [if GRADIENT { V::zero() } else { V::load(bias) }; PIXELS];
                    if GRADIENT {
                        unroll!(i < PIXELS, {
                            if i < pixels {
                                tile[i] = V::load_up_to(target + i * target_step, used);
                            }
                        });
                        let mut sum = tile[0].add(tile[1]);
                        unroll!(i < PIXELS / 2 - 1, {
                            sum = sum.add(tile[2 * i + 2].add(tile[2 * i + 3]));
                        });
                        sum.add(V::load(bias)).store(bias);
                    }
                    let at = Place {
                        pixel,
                        channel: vector * source_width,
                        weights: line.weights + vector * V::LANES,
                    };
                    let mut runs = line.runs;
                    while let [Run { taps, .. }, ..] = runs {
                        let tile = &mut tile;
                        runs = match taps {
                            7 => slide::<V, GRADIENT, MAP, 7, PIXELS>(line, runs, at, tile),
                            6 => slide::<V, GRADIENT, MAP, 6, PIXELS>(line, runs, at, tile),
                            5 => slide::<V, GRADIENT, MAP, 5, PIXELS>(line, runs, at, tile),
                            4 => slide::<V, GRADIENT, MAP, 4, PIXELS>(line, runs, at, tile),
                            3 => slide::<V, GRADIENT, MAP, 3, PIXELS>(line, runs, at, tile),
                            2 => slide::<V, GRADIENT, MAP, 2, PIXELS>(line, runs, at, tile),
                            _ => slide::<V, GRADIENT, MAP, 1, PIXELS>(line, runs, at, tile),
                        };
                    }
                    if !GRADIENT {
                        // Or the optimiser works out the places even if there is no residual.
                        let place = |i: usize| target + i.min(black_box(pixels) - 1) * target_step;
                        line.epilogue.apply(&mut tile, |i| (place(i), used));
                    }
                    if !GRADIENT && pixels >= PIXELS && used == V::LANES {
                        unroll!(i < PIXELS, {
                            tile[i].store(target + i * target_step);
                        });
                    } else if !GRADIENT {
                        unroll!(i < PIXELS, {
                            if i < pixels {
                                tile[i].store_up_to(target + i * target_step, used);
                            }
                        });
                    }
                }
                if !GRADIENT && line.epilogue.activate.is_some() && vectors > 0 {
                    let corner = line.target + pixel * target_step + first * target_width;
                    let mut targets = [corner; PIXELS];
                    unroll!(i < PIXELS, {
                        // As above, this keeps the work out of layers that have no activation.
                        targets[i] = corner + black_box(i * target_step);
                    });
                    let len = (vectors - 1) * target_width + used;
                    line.epilogue.activate_pixels(&targets[..PIXELS.min(pixels)], len);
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

/// Slides the first run and those after it that have as many taps, and returns the others.
#[inline(always)]
unsafe fn slide<
    'a,
    V: Vector,
    const GRADIENT: bool,
    const MAP: usize,
    const TAPS: usize,
    const PIXELS: usize,
>(
    line: &Line<V::Elem>,
    mut runs: &'a [Run],
    at: Place<V::Elem>,
    tile: &mut [V; PIXELS],
) -> &'a [Run] {
    loop {
        let run = &runs[0];
        // SAFETY: the accesses are those that the caller's line describes.
        unsafe {
            let sources = line.sources.as_ptr().add(run.first + at.pixel);
            let mut taps = [V::zero(); TAPS];
            if !GRADIENT {
                unroll!(t < TAPS, {
                    taps[t] = V::load(at.weights + run.weights[t]);
                });
            }
            unroll!(j < PIXELS, {
                let value = input::<V, MAP>(line, run, *sources.add(j) + at.channel);
                feed::<V, GRADIENT, TAPS, PIXELS>(j, value, &mut taps, tile);
            });
            unroll!(j < TAPS - 1, {
                let value = input::<V, MAP>(line, run, *sources.add(PIXELS + j) + at.channel);
                feed::<V, GRADIENT, TAPS, PIXELS>(PIXELS + j, value, &mut taps, tile);
            });
            if GRADIENT {
                unroll!(t < TAPS, {
                    let weight = at.weights + run.weights[t];
                    taps[t].add(V::load(weight)).store(weight);
                });
            }
        }
        runs = &runs[1..];
        if runs.first().is_none_or(|next| next.taps != TAPS) {
            return runs;
        }
    }
}

#[inline(always)]
unsafe fn input<V: Vector, const MAP: usize>(
    line: &Line<V::Elem>,
    run: &Run,
    from: Ptr<V::Elem>,
) -> V {
    // SAFETY: an access that the caller's line describes.
    unsafe {
        match MAP {
            ALIKE => V::load(from),
            SOME => V::load_first(from, line.channels[0][1]),
            QUADS => V::load(from).permute_quads(line.lanes.get_unchecked(run.input)),
            _ => V::load_first(from, line.channels[0][1])
                .permute(line.lanes.get_unchecked(run.input)),
        }
    }
}

/// Adds all products of the input at `position`.
#[inline(always)]
fn feed<V: Vector, const GRADIENT: bool, const TAPS: usize, const PIXELS: usize>(
    position: usize,
    value: V,
    taps: &mut [V; TAPS],
    tile: &mut [V; PIXELS],
) {
    let mut t = 0;
    while t < TAPS {
        let pixel = position.wrapping_sub(t);
        if pixel < PIXELS {
            if GRADIENT {
                taps[t] = taps[t].add_product(value, tile[pixel]);
            } else {
                tile[pixel] = tile[pixel].add_product(value, taps[t]);
            }
        }
        t += 1;
    }
}
