//! The Winograd plans for a geometry that keep to the error bound, with their expected cycles.

use smallvec::SmallVec;

use super::engine::CHUNK;
use super::few_tiles::TASK_TILES;
use super::many_tiles::{block_tiles, shares_outputs};
use super::tiling::TiledAxis;
use super::weight_grad::BLOCK_TILES;
use super::{Scheme, Variant};
use crate::cpu::conv::cost::Machine;
use crate::cpu::conv::geometry::{Axis, Geometry};
use crate::cpu::gemm::TILE_ROWS;

/// The largest error on normal noise, as a share of the largest result, is about this much times
/// the schemes' error growth and the root of the number of roundings in a row.
const ROUNDING: f64 = 3e-8;
/// Half of what is promised, since data can be less kind than noise.
const MOST_ERROR: f64 = 1e-5;

/// Cycles to fetch a kept weight, which the other layers have pushed out of the core's caches since
/// the last call. The products can hide them, apart from a few for the first block of tiles and for
/// each block that must fetch the weight again.
const FETCH: f64 = 0.9;
const UNHIDDEN: f64 = 0.2;
/// The enlarged weights that stay in a core's cache.
const CACHED: usize = 200_000;
/// Setting up a weight gradient, with its partial sums.
const GRADIENT_SETUP: f64 = 60e3;
/// In a frozen network at batch 1, transforms that wait on memory take this many times as long.
const COLD: f64 = 3.0;

/// One axis under one scheme, summed over its phases.
#[derive(Clone, Copy, Default)]
struct Counts {
    growth: f64,
    tiles: f64,
    /// Of all tiles: the points, and the outputs.
    points: f64,
    outputs: f64,
    /// Of all tiles and pieces: the points, and those that are multiplied.
    data: f64,
    products: f64,
    /// Of all pieces: the taps, and the points.
    taps: f64,
    weights: f64,
    most_pieces: f64,
    is_plain: bool,
}

fn count(phases: &[Axis], scheme: Scheme, is_weight_grad: bool) -> Counts {
    let growth = scheme.error_growth()[usize::from(is_weight_grad)];
    let mut counts = Counts { growth, is_plain: scheme == Scheme::PLAIN, ..Counts::default() };
    for axis in phases {
        let tiled = TiledAxis::new(axis, scheme);
        let (tiles, points) = (tiled.tiles as f64, tiled.scheme.points() as f64);
        let pieces = tiled.pieces().count() as f64;
        let short = tiled.pieces().filter(|&(_, short)| short).count() as f64;
        counts.tiles = counts.tiles.max(tiles);
        counts.points += tiles * points;
        counts.outputs += tiles * tiled.scheme.outputs as f64;
        counts.data += tiles * pieces * points;
        counts.products += tiles * (pieces * points - short.min(pieces - 1.0));
        counts.taps += pieces * tiled.scheme.taps as f64;
        counts.weights += pieces * points;
        counts.most_pieces = counts.most_pieces.max(pieces);
    }
    counts
}

/// Calls `offer` with every variant.
pub fn plans(
    machine: &Machine,
    geometry: &Geometry,
    is_weight_grad: bool,
    offer: &mut dyn FnMut(Variant, f64),
) {
    let [down, across] = geometry.phases.each_ref().map(|phases| {
        let slide = |axis: &Axis| axis.taps.div_ceil(axis.interleaving().1);
        let longest = phases.iter().map(slide).max().unwrap_or(0);
        let suits = |scheme: &Scheme| {
            scheme.taps <= longest && (scheme.taps != 2 || matches!(longest, 2 | 4))
        };
        let schemes = Scheme::ALL.into_iter().filter(suits);
        schemes
            .map(|scheme| (scheme, count(phases, scheme, is_weight_grad)))
            .collect::<SmallVec<[_; 11]>>()
    });
    let Geometry { batch, groups, inputs, outputs, .. } = *geometry;
    let (batch, groups) = (batch as f64, groups as f64);
    let (input_vectors, output_vectors) = (machine.vectors(inputs), machine.vectors(outputs));
    let weight_vectors = inputs as f64 * output_vectors;
    let pack = machine.packing(geometry);
    for (first, y) in &down {
        for (second, x) in across.iter().filter(|(_, x)| !(y.is_plain && x.is_plain)) {
            let (tiles, pieces) = (batch * y.tiles * x.tiles, y.most_pieces * x.most_pieces);
            let terms = if is_weight_grad { tiles } else { pieces * inputs as f64 };
            // A weight gradient adds its blocks after transforming them, where errors do not grow.
            let blocks = |depth: f64| if is_weight_grad { 0.0 } else { terms / depth };
            let keeps_bound = |depth: usize| {
                let roundings = terms.min(depth as f64) + blocks(depth as f64) + 8.0;
                ROUNDING * y.growth * x.growth * roundings.sqrt() <= MOST_ERROR
            };
            let Some(depth) = [256, 128, CHUNK].into_iter().find(|&depth| keeps_bound(depth))
            else {
                continue;
            };
            let variant = Variant { schemes: [*first, *second], few_tiles: false, depth };

            // A sweep costs about as much as the points that it reads and writes.
            let sweeps = |[rows, columns]: [f64; 2], [new_rows, new_columns]: [f64; 2]| {
                rows * (columns + new_columns)
                    + if y.is_plain { 0.0 } else { (rows + new_rows) * new_columns }
            };
            let data = sweeps([y.data, x.data], [y.data, x.data]);
            let results = sweeps([y.points, x.points], [y.outputs, x.outputs]);
            let images =
                batch * (data * (input_vectors + 2.5) + results * (output_vectors + 2.5)) * 2.0;
            let weights = sweeps([y.taps, x.taps], [y.weights, x.weights]) * weight_vectors * 1.5;
            let enlarged = y.weights * x.weights * weight_vectors;
            let weights = weights + 2.0 * enlarged;
            let (products, points) = (batch * y.products * x.products, batch * y.points * x.points);
            let images = images + tiles * pieces * 100.0;
            // Beside wide vectors, the bookkeeping of a sweep weighs less.
            let images = if machine.lanes >= 16 { 0.8 * images } else { images };
            // A transform along one axis does too little to hide the reads of a long signal.
            let images = if machine.keeps_weights && y.is_plain { 2.0 * images } else { images };
            let mut offer = |variant, cycles: f64| {
                offer(variant, groups * (1.03 * cycles + images + 8000.0) + pack)
            };

            if is_weight_grad {
                let run = depth.min(BLOCK_TILES) as f64;
                let sums = products / tiles
                    * (inputs + 5 * inputs.div_ceil(CHUNK)) as f64
                    * machine.row(tiles, run, outputs);
                offer(variant, 1.1 * sums + weights * (tiles / run).ceil() + GRADIENT_SETUP);
                continue;
            }
            let rows = points * (tiles.max(4.0) / tiles);
            let multiply = |run: usize| {
                rows * machine.row(products / points * inputs as f64, run as f64, outputs)
            };
            // Enlarged weights that outgrow the cache are written to memory and read back.
            let traffic = match (enlarged * machine.lanes as f64) as usize {
                ..CACHED => 2.0,
                CACHED..3_000_000 => 6.0,
                _ => 14.0,
            };
            let enlarging = match machine.keeps_weights && groups == 1.0 {
                true => {
                    let elements = enlarged * machine.lanes as f64;
                    let (tile_points, terms) = ((points / tiles) as usize, (terms as usize).max(1));
                    let blocks =
                        (tiles as usize).div_ceil(block_tiles(tile_points, terms, outputs));
                    // Threads that share out the outputs each transform all inputs.
                    let (readers, blocks, repeated) = match shares_outputs(tiles as usize, outputs)
                    {
                        true => (1.0, blocks, images),
                        false => (2.0, blocks.next_multiple_of(2), 0.0),
                    };
                    let fetches = if elements > CACHED as f64 { blocks as f64 } else { 1.0 };
                    (FETCH * readers * elements - multiply(depth)).max(0.0)
                        + UNHIDDEN * fetches * elements
                        + repeated
                }
                false => weights + traffic * enlarged * (1.0 + tiles / 400.0).min(2.0),
            };
            offer(variant, multiply(depth) + enlarging);
            if tiles <= 8.0 * TASK_TILES as f64 && keeps_bound(CHUNK) {
                let parts = (tiles / TASK_TILES as f64).ceil();
                let cycles = 1.05 * multiply(inputs.min(CHUNK))
                    + parts * weights * if machine.keeps_weights { COLD } else { 1.0 }
                    + (parts - 1.0) * pack / groups;
                // With many points, a chunk of enlarged weights no longer fits the first cache.
                let spilling = parts * enlarged * points / tiles / 36.0;
                let shared =
                    batch * y.data * x.data * input_vectors * 2.0 + points * output_vectors;
                // A single task would leave all other cores idle.
                let is_alone = outputs <= machine.tile_columns && tiles < 2.0 * TILE_ROWS as f64;
                let idling = if is_alone { 1.5 } else { 1.0 };
                offer(Variant { few_tiles: true, ..variant }, idling * cycles + spilling + shared);
            }
        }
    }
}
