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

/// Gives the input and the output of one row after the other.
struct Cursor<'a, T> {
    rows: &'a Rows<'a, T>,
    turn: [Ptr<T>; 2],
    place: usize,
}

impl<'a, T: Float> Cursor<'a, T> {
    #[inline(always)]
    fn new(rows: &'a Rows<T>, row: usize, [input, output]: [usize; 2]) -> Self {
        let (turn, place) =
            if row == 0 { (0, 0) } else { (row / rows.places.len(), row % rows.places.len()) };
        let input = rows.input + (turn * rows.steps[0] + input);
        Self { rows, turn: [input, rows.output + (turn * rows.steps[1] + output)], place }
    }

    #[inline(always)]
    fn next(&mut self) -> [Ptr<T>; 2] {
        let ([input, output], Rows { places, steps, .. }) = (self.turn, self.rows);
        let [from, to] = places[self.place];
        self.place += 1;
        if self.place == places.len() {
            (self.turn, self.place) = ([input + steps[0], output + steps[1]], 0);
        }
        [input + from, output + to]
    }
}

impl<T: Float> Rows<'_, T> {
    /// How far from a row's input a tap meets it, and the tap's weights in a panel.
    #[inline(always)]
    fn locate(&self, tap: &Tap, panel: usize) -> (isize, Ptr<T>) {
        let Packed { values, taps, inputs, width, .. } = self.weights;
        let weights = Ptr::to(values) + (panel * taps + tap.index) * inputs * width;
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
                let [input, output, columns] = all.weights.channels(panel);
                let (mut cursor, mut left) =
                    (Cursor::new(all, rows.start, [input, output]), rows.len());
                while left > FEW_ROWS {
                    tile::<V, ROWS, VECTORS>(&mut cursor, left, panel, columns);
                    left = left.saturating_sub(ROWS);
                }
                match left {
                    0 => {}
                    1 => tile::<V, 1, VECTORS>(&mut cursor, left, panel, columns),
                    _ => tile::<V, FEW_ROWS, VECTORS>(&mut cursor, left, panel, columns),
                }
            }
        })
    }
}

/// The next rows. Where the `left` ones run out, the last is repeated.
#[inline(always)]
unsafe fn tile<V: Vector, const ROWS: usize, const VECTORS: usize>(
    cursor: &mut Cursor<V::Elem>,
    left: usize,
    panel: usize,
    columns: usize,
) {
    let (all, width) = (cursor.rows, VECTORS * V::LANES);
    let (mut inputs, mut outputs, mut row) =
        ([all.input; ROWS], [all.output; ROWS], [all.input; 2]);
    unroll!(r < ROWS, {
        if r < left {
            row = cursor.next();
        }
        [inputs[r], outputs[r]] = row;
    });
    // SAFETY: the weights are whole vectors wide, and only `columns` results of a row are touched.
    unsafe {
        let mut vectors = [V::zero(); VECTORS];
        unroll!(v < VECTORS, {
            vectors[v] = V::load(Ptr::to(&all.weights.bias) + (panel * width + v * V::LANES));
        });
        let mut sums = [vectors; ROWS];
        for tap in all.taps {
            let (first, mut weights) = all.locate(tap, panel);
            for offset in first..first + all.weights.inputs as isize {
                unroll!(v < VECTORS, {
                    vectors[v] = V::load(weights + v * V::LANES);
                });
                weights = weights + width;
                unroll!(r < ROWS, {
                    add_multiple(&mut sums[r], V::splat(inputs[r].offset(offset).read()), &vectors);
                });
            }
        }
        if columns == width {
            unroll!(r < ROWS, {
                finish(&all.epilogue, sums[r], outputs[r], width);
            });
        } else {
            unroll!(r < ROWS, {
                finish(&all.epilogue, sums[r], outputs[r], columns);
            });
        }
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

/// Applies the epilogue to the first `count` sums, and stores them.
#[inline(always)]
unsafe fn finish<V: Vector, const VECTORS: usize>(
    epilogue: &Epilogue<V::Elem>,
    mut sums: [V; VECTORS],
    to: Ptr<V::Elem>,
    count: usize,
) {
    let place = |v: usize| (to + v * V::LANES, count.saturating_sub(v * V::LANES));
    // SAFETY: the caller vouches for `count` results.
    unsafe {
        epilogue.apply(&mut sums, place);
        unroll!(v < VECTORS, {
            sums[v].store_up_to(place(v).0, place(v).1);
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
                let [input, output, _] = all.weights.channels(panel);
                let mut cursor = Cursor::new(all, rows.start, [input, output]);
                for _ in rows.clone() {
                    let ([input, output], mut sums) = (cursor.next(), [V::zero(); 2]);
                    for tap in all.taps {
                        let (offset, weights) = all.locate(tap, panel);
                        for first in (0..depth).step_by(V::LANES) {
                            let a = V::load_up_to(input.offset(offset) + first, depth - first);
                            let b = V::load_up_to(weights + first, depth - first);
                            sums = [sums[1], sums[0].add_product(a, b)];
                        }
                    }
                    let (lanes, bias) = (sums[0].add(sums[1]).lanes(), all.weights.bias[panel]);
                    let sum = lanes[..V::LANES].iter().fold(bias, |sum, &lane| sum.plus(lane));
                    finish(&all.epilogue, [V::splat(sum)], output, 1);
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
            let (mut cursor, shift) = (Cursor::new(all, rows.start, [0; 2]), V::LANES % channels);
            for _ in 0..runs {
                let ([input, output], mut first, mut channel) = (cursor.next(), 0, 0);
                while first < len {
                    let row = [input + first, output + first];
                    first += match len - first {
                        left if left < AT_ONCE * V::LANES => {
                            lanes::<V, 1>(all, row, left, &mut channel, shift)
                        }
                        _ => lanes::<V, AT_ONCE>(all, row, AT_ONCE * V::LANES, &mut channel, shift),
                    };
                }
            }
        })
    }
}

/// Up to `count` depthwise results from `channel` on, which moves by `shift` with each vector.
#[inline(always)]
unsafe fn lanes<V: Vector, const VECTORS: usize>(
    all: &Rows<V::Elem>,
    [input, output]: [Ptr<V::Elem>; 2],
    count: usize,
    channel: &mut usize,
    shift: usize,
) -> usize {
    // SAFETY: a row of weights has a whole vector after each channel, and the rest stops at
    // `count`.
    unsafe {
        let (mut channels, mut sums) = ([0; VECTORS], [V::zero(); VECTORS]);
        unroll!(v < VECTORS, {
            (channels[v], sums[v]) = (*channel, V::load(Ptr::to(&all.weights.bias) + *channel));
            *channel += shift;
            *channel -= if *channel >= all.weights.groups { all.weights.groups } else { 0 };
        });
        for tap in all.taps {
            let (offset, weights) = all.locate(tap, 0);
            unroll!(v < VECTORS, {
                let values =
                    V::load_up_to(input.offset(offset) + v * V::LANES, count - v * V::LANES);
                sums[v] = sums[v].add_product(values, V::load(weights + channels[v]));
            });
        }
        finish(&all.epilogue, sums, output, count);
    }
    VECTORS * V::LANES
}
