//! The arithmetic of filters. Every result starts from its bias and takes its taps in order.

use std::ops::Range;

use super::passes::Tap;
use super::weights::Packed;
use crate::cpu::gemm::Epilogue;
use crate::cpu::number::Number;
use crate::cpu::simd::{Float, Kernels, Ptr, Vector, compiled_for, unroll};

/// The rows of the highest tile. That many sums of one vector each keep a core busy.
pub const MOST_ROWS: usize = 8;
/// The rows of a tile that is several vectors wide, and of the one that finishes a run.
const WIDE_ROWS: usize = 6;
const FEW_ROWS: usize = 4;

/// Some turns of a pass. A *row* is one place in one turn.
///
/// To use it, every tap of every row must meet valid elements, and the results must be the
/// caller's.
pub struct Rows<'a, T> {
    pub weights: &'a Packed<T>,
    pub taps: &'a [Tap],
    pub places: &'a [[usize; 2]],
    /// Where the taps of the first turn count from, which need not exist.
    pub input: Ptr<T>,
    pub output: Ptr<T>,
    /// The elements from one frame of the input to the next.
    pub frame_size: isize,
    /// The elements from one turn to the next, in the input and in the output.
    pub steps: [usize; 2],
    pub epilogue: Epilogue<T>,
}

/// Computes a range of rows, for a range of panels.
pub type RowKernel<T> = unsafe fn(&Rows<T>, Range<usize>, Range<usize>);

/// The kernels of one instruction set.
pub struct Tiles<T> {
    pub lanes: usize,
    /// The most vectors in a panel.
    pub vectors: usize,
    /// For panels of one vector, two, and so on.
    pub products: [RowKernel<T>; 4],
    /// For panels of one output.
    pub dots: RowKernel<T>,
    pub depthwise: RowKernel<T>,
}

impl<T: Float> Kernels<T> for Tiles<T> {
    fn compiled_for<V: Vector<Elem = T>>() -> Self {
        let mut products: [RowKernel<T>; 4] = [product::<V, WIDE_ROWS, 2>; 4];
        products[0] = product::<V, MOST_ROWS, 1>;
        if const { V::TILE_VECTORS > 2 } {
            (products[2], products[3]) = (product::<V, WIDE_ROWS, 3>, product::<V, WIDE_ROWS, 4>);
        }
        let (lanes, vectors) = (V::LANES, V::TILE_VECTORS);
        Self { lanes, vectors, products, dots: dots::<V>, depthwise: depthwise::<V> }
    }
}

/// Goes through the rows of one panel. It has its own copy of all that a tile needs, which the
/// compiler would otherwise load again after each store.
struct Cursor<'a, T> {
    /// The input and the output of the present turn.
    turn: [Ptr<T>; 2],
    steps: [usize; 2],
    places: &'a [[usize; 2]],
    place: usize,
    taps: &'a [Tap],
    frame_size: isize,
    weights: Ptr<T>,
    bias: Ptr<T>,
    /// The inputs of a tap, the width of its weights, and the outputs among those.
    depth: usize,
    width: usize,
    columns: usize,
    epilogue: Epilogue<T>,
}

impl<'a, T: Float> Cursor<'a, T> {
    #[inline(always)]
    fn new(rows: &Rows<'a, T>, row: usize, panel: usize) -> Self {
        let Rows { weights: packed, taps, places, steps, frame_size, epilogue, .. } = *rows;
        let ([input, output, columns], depth, width) =
            (packed.channels(panel), packed.inputs, packed.width);
        let (turn, place) =
            if row == 0 { (0, 0) } else { (row / places.len(), row % places.len()) };
        Self {
            turn: [
                rows.input + (turn * steps[0] + input),
                rows.output + (turn * steps[1] + output),
            ],
            steps,
            places,
            place,
            taps,
            frame_size,
            weights: Ptr::to(&packed.values) + panel * packed.taps * depth * width,
            bias: Ptr::to(&packed.bias) + panel * width,
            depth,
            width,
            columns,
            epilogue,
        }
    }

    /// The input and the output of the next row.
    #[inline(always)]
    fn next(&mut self) -> [Ptr<T>; 2] {
        let ([input, output], [from, to]) = (self.turn, self.places[self.place]);
        self.place += 1;
        if self.place == self.places.len() {
            (self.turn, self.place) = ([input + self.steps[0], output + self.steps[1]], 0);
        }
        [input + from, output + to]
    }

    /// The inputs and the outputs of the next rows. Where the `left` ones run out, the last is
    /// repeated.
    #[inline(always)]
    fn take<const ROWS: usize>(&mut self, left: usize) -> [[Ptr<T>; ROWS]; 2] {
        let (mut row, mut rows) = (self.turn, [[Ptr::NULL; ROWS]; 2]);
        unroll!(r < ROWS, {
            if r < left {
                row = self.next();
            }
            [rows[0][r], rows[1][r]] = row;
        });
        rows
    }

    /// Like `take`, if there are so many and each turn has one, so that they are evenly spaced.
    #[inline(always)]
    fn take_even<const ROWS: usize>(&mut self, place: [usize; 2]) -> [[Ptr<T>; ROWS]; 2] {
        let mut rows = [[Ptr::NULL; ROWS]; 2];
        unroll!(side < 2, {
            unroll!(r < ROWS, {
                rows[side][r] = self.turn[side] + (place[side] + r * self.steps[side]);
            });
            self.turn[side] = self.turn[side] + ROWS * self.steps[side];
        });
        rows
    }

    /// How far from a row's input a tap meets it, and the tap's weights.
    #[inline(always)]
    fn locate(&self, tap: &Tap) -> (isize, Ptr<T>) {
        let weights = self.weights + tap.index * (self.depth * self.width);
        (tap.frame as isize * self.frame_size + tap.offset, weights)
    }
}

/// The lanes are outputs, and each input is broadcast.
unsafe fn product<V: Vector, const ROWS: usize, const VECTORS: usize>(
    all: &Rows<V::Elem>,
    rows: Range<usize>,
    panels: Range<usize>,
) {
    // SAFETY: the tiles cover the caller's rows once.
    unsafe {
        compiled_for!(V, {
            for panel in panels {
                let (mut cursor, mut left) = (Cursor::new(all, rows.start, panel), rows.len());
                if let &[place] = cursor.places {
                    while left >= ROWS {
                        tile::<V, ROWS, VECTORS>(cursor.take_even(place), &cursor);
                        left -= ROWS;
                    }
                }
                while left > FEW_ROWS {
                    tile::<V, ROWS, VECTORS>(cursor.take(left), &cursor);
                    left = left.saturating_sub(ROWS);
                }
                match left {
                    0 => {}
                    1 => tile::<V, 1, VECTORS>(cursor.take(left), &cursor),
                    _ => tile::<V, FEW_ROWS, VECTORS>(cursor.take(left), &cursor),
                }
            }
        })
    }
}

#[inline(always)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    [inputs, outputs]: [[Ptr<V::Elem>; ROWS]; 2],
    cursor: &Cursor<V::Elem>,
) {
    // SAFETY: the weights are whole vectors wide, and only the panel's columns are written.
    unsafe {
        let mut vectors = [V::zero(); VECTORS];
        unroll!(v < VECTORS, {
            vectors[v] = V::load(cursor.bias + v * V::LANES);
        });
        let mut sums = [vectors; ROWS];
        for tap in cursor.taps {
            let (first, mut weights) = cursor.locate(tap);
            for offset in first..first + cursor.depth as isize {
                unroll!(v < VECTORS, {
                    vectors[v] = V::load(weights + v * V::LANES);
                });
                weights = weights + VECTORS * V::LANES;
                unroll!(r < ROWS, {
                    add_multiple(&mut sums[r], V::splat(inputs[r].offset(offset).read()), &vectors);
                });
            }
        }
        unroll!(v < VECTORS, {
            let (mut column, mut places) = ([V::zero(); ROWS], outputs);
            unroll!(r < ROWS, {
                (column[r], places[r]) = (sums[r][v], outputs[r] + v * V::LANES);
            });
            match cursor.columns.saturating_sub(v * V::LANES) {
                count if count >= V::LANES => finish(&cursor.epilogue, column, places, V::LANES),
                count => finish(&cursor.epilogue, column, places, count),
            }
        });
    }
}

#[inline(always)]
fn add_multiple<V: Vector, const VECTORS: usize>(
    sums: &mut [V; VECTORS],
    factor: V,
    vectors: &[V; VECTORS],
) {
    unroll!(v < VECTORS, {
        sums[v] = sums[v].add_product(factor, vectors[v]);
    });
}

/// Applies the epilogue to the first `count` lanes of each vector, and stores them.
#[inline(always)]
unsafe fn finish<V: Vector, const N: usize>(
    epilogue: &Epilogue<V::Elem>,
    mut sums: [V; N],
    places: [Ptr<V::Elem>; N],
    count: usize,
) {
    // SAFETY: the caller vouches for `count` results in each place.
    unsafe {
        epilogue.apply(&mut sums, |index| (places[index], count));
        unroll!(index < N, {
            sums[index].store_up_to(places[index], count);
        });
    }
}

/// The lanes are inputs, and are added up at the end.
unsafe fn dots<V: Vector>(all: &Rows<V::Elem>, rows: Range<usize>, panels: Range<usize>) {
    let depth = all.weights.inputs;
    // SAFETY: loads stop with the inputs of a tap, and each row has one result in each panel.
    unsafe {
        compiled_for!(V, {
            for panel in panels {
                let mut cursor = Cursor::new(all, rows.start, panel);
                for _ in rows.clone() {
                    let ([input, output], mut sums) = (cursor.next(), [V::zero(); 2]);
                    for tap in all.taps {
                        let (offset, weights) = cursor.locate(tap);
                        for first in (0..depth).step_by(V::LANES) {
                            let a = V::load_up_to(input.offset(offset) + first, depth - first);
                            let b = V::load_up_to(weights + first, depth - first);
                            sums = [sums[1], sums[0].add_product(a, b)];
                        }
                    }
                    let (lanes, bias) = (sums[0].add(sums[1]).lanes(), all.weights.bias[panel]);
                    let sum = lanes[..V::LANES].iter().fold(bias, |sum, &lane| sum.plus(lane));
                    finish(&all.epilogue, [V::splat(sum)], [output], 1);
                }
            }
        })
    }
}

/// The lanes are channels. Where rows follow each other without gaps, vectors run across them.
unsafe fn depthwise<V: Vector>(all: &Rows<V::Elem>, rows: Range<usize>, _: Range<usize>) {
    const AT_ONCE: usize = 4;
    let channels = all.weights.groups;
    let (runs, len) = match all.places.len() == 1 && all.steps == [channels; 2] {
        true => (1, rows.len() * channels),
        false => (rows.len(), channels),
    };
    // SAFETY: the vectors cover each run once.
    unsafe {
        compiled_for!(V, {
            let (mut cursor, shift) = (Cursor::new(all, rows.start, 0), V::LANES % channels);
            for _ in 0..runs {
                let ([input, output], mut first, mut channel) = (cursor.next(), 0, 0);
                while first < len {
                    let row = [input + first, output + first];
                    first += match (len - first, (&mut channel, shift, channels)) {
                        (left, walk) if left < AT_ONCE * V::LANES => {
                            lanes::<V, 1>(&cursor, row, left, walk)
                        }
                        (_, walk) => lanes::<V, AT_ONCE>(&cursor, row, V::LANES, walk),
                    };
                }
            }
        })
    }
}

/// Vectors of up to `count` depthwise results. They start at `channel`, which moves by `shift` with
/// each, among so many channels.
#[inline(always)]
unsafe fn lanes<V: Vector, const VECTORS: usize>(
    cursor: &Cursor<V::Elem>,
    [input, output]: [Ptr<V::Elem>; 2],
    count: usize,
    (channel, shift, channels): (&mut usize, usize, usize),
) -> usize {
    // SAFETY: a row of weights has a whole vector after each channel, and the rest stops at
    // `count`.
    unsafe {
        let (mut firsts, mut sums, mut places) =
            ([0; VECTORS], [V::zero(); VECTORS], [output; VECTORS]);
        unroll!(v < VECTORS, {
            (firsts[v], sums[v]) = (*channel, V::load(cursor.bias + *channel));
            places[v] = output + v * V::LANES;
            *channel += shift;
            *channel -= if *channel >= channels { channels } else { 0 };
        });
        for tap in cursor.taps {
            let (offset, weights) = cursor.locate(tap);
            unroll!(v < VECTORS, {
                let values = V::load_up_to(input.offset(offset) + v * V::LANES, count);
                sums[v] = sums[v].add_product(values, V::load(weights + firsts[v]));
            });
        }
        finish(&cursor.epilogue, sums, places, count);
    }
    VECTORS * V::LANES
}
