//! The vector kernel of depthwise convolutions: a line of outputs, in tiles of 8 pixels by one
//! vector of channels. An input is loaded once for up to 4 neighbouring taps.

use crate::cpu::gemm::Epilogue;
use crate::cpu::lookahead::Lookahead;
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
    pub forward: [unsafe fn(&Line<T>); 4],
    /// Reads the target, and adds to the weights and the bias.
    pub gradient: [unsafe fn(&Line<T>); 4],
}

impl<T: Float> Kernels<T> for LineKernels<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        const fn all<V: Vector, const GRADIENT: bool>() -> [unsafe fn(&Line<V::Elem>); 4] {
            let mixed = line::<V, GRADIENT, MIXED>;
            [
                line::<V, GRADIENT, ALIKE>,
                if const { V::HAS_FASTER_QUADS } { line::<V, GRADIENT, QUADS> } else { mixed },
                mixed,
                line::<V, GRADIENT, SOME>,
            ]
        }
        Self { forward: all::<V, false>(), gradient: all::<V, true>() }
    }
}

unsafe fn line<V: Vector, const GRADIENT: bool, const MAP: usize>(line: &Line<V::Elem>) {
    // SAFETY: the accesses are those that the caller's line describes.
    unsafe {
        compiled_for!(V, {
            let Line { target_step, count, vectors: [first, vectors], channels, .. } = *line;
            let [[source_width, _], [target_width, used]] =
                if MAP >= MIXED { channels } else { [[V::LANES; 2]; 2] };
            let (mut step, mut ahead) = (0, Lookahead::new());
            let streams = if ahead.is_open() { &[] } else { line.streams };
            let cycles = line.runs.len() * RUN_TAPS * TILE_PIXELS;
            for pixel in (0..count).step_by(TILE_PIXELS) {
                let pixels = count - pixel;
                for vector in first..first + vectors {
                    ahead.fetch(cycles);
                    for &(start, pace) in streams {
                        unroll!(i < TILE_PIXELS * V::LANES / V::Elem::LINE, {
                            (start + step * pace + i * V::Elem::LINE).prefetch();
                        });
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
                            3 => slide::<V, GRADIENT, MAP, 3>(line, run, at, &mut tile),
                            4 => slide::<V, GRADIENT, MAP, 4>(line, run, at, &mut tile),
                            2 => slide::<V, GRADIENT, MAP, 2>(line, run, at, &mut tile),
                            _ => slide::<V, GRADIENT, MAP, 1>(line, run, at, &mut tile),
                        }
                    }
                    if !GRADIENT {
                        let place = |i: usize| (target + i.min(pixels - 1) * target_step, used);
                        line.epilogue.apply(&mut tile, place);
                    }
                    if !GRADIENT && pixels >= TILE_PIXELS && used == V::LANES {
                        unroll!(i < TILE_PIXELS, {
                            tile[i].store(target + i * target_step);
                        });
                    } else if !GRADIENT {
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
unsafe fn slide<V: Vector, const GRADIENT: bool, const MAP: usize, const TAPS: usize>(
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
            let value = input::<V, MAP>(line, run, *sources.add(j) + at.channel);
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
