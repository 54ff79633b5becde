//! The weight gradient. It sums a block of tiles at the schemes' points and transforms that back
//! at once, so that the enlarged gradient never leaves the cache.

use std::ops::Range;

use super::Variant;
use super::engine::{CHUNK, DataLayout, Engine, Workspace, chunks};
use super::tiling::TiledAxis;
use crate::base::Result;
use crate::cpu::conv::geometry::Geometry;
use crate::cpu::conv::job::{WeightBlock, run_tasks};
use crate::cpu::conv::partial_sums::{PartialSums, parts_for, store_weight_block};
use crate::cpu::gemm::{Epilogue, PrefetchRun, Product, Start, even_blocks, strided, wanted_tasks};
use crate::cpu::lookahead;
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::share;

/// The most tiles that are summed at once.
pub const BLOCK_TILES: usize = 128;
/// The fewest tiles that pay for one more part of the sums.
const PART_TILES: usize = 40;
/// Elements that all parts of the sums may take together.
const ALL_PARTS: usize = 5 << 19;

/// How the sum over tiles is cut, which follows from the shape alone.
pub struct Schedule {
    /// Small weights have one copy for each of many tasks. Large ones have a single copy, and the
    /// threads share each block of tiles.
    pub parts: usize,
    pub block_tiles: usize,
    /// Whether each task finds whole sums for all taps, and so can write the gradient itself.
    pub is_one_pass: bool,
}

impl Schedule {
    pub fn new(geometry: &Geometry, variant: &Variant) -> Self {
        let [y, x] =
            [0, 1].map(|index| TiledAxis::new(geometry.axes()[index], variant.schemes[index]));
        let block_tiles = BLOCK_TILES.min(variant.depth);
        let tiles = geometry.batch * y.tiles * x.tiles;
        let most = (tiles / PART_TILES).min(ALL_PARTS / geometry.weights());
        let parts = 1 << parts_for(geometry.work(), geometry.groups, most).ilog2();
        let parts = if parts * geometry.groups >= 8 { parts } else { 1 };
        let pieces = y.pieces().count() * x.pieces().count();
        Self { parts, block_tiles, is_one_pass: parts * pieces == 1 && tiles <= block_tiles }
    }
}

/// The chunks of the inputs, cut further to make about `count` slices, each with its offset in the
/// data.
fn slices(inputs: usize, count: usize, chunk_step: usize) -> Vec<(Range<usize>, usize)> {
    let cuts = (count / chunks(inputs).len()).clamp(1, 4);
    let mut slices = Vec::new();
    for (index, chunk) in chunks(inputs).enumerate() {
        for cut in even_blocks(chunk.len(), CHUNK / cuts.next_power_of_two()) {
            slices.push((
                chunk.start + cut.start..chunk.start + cut.end,
                index * chunk_step + cut.start,
            ));
        }
    }
    slices
}

/// Fills one part of one group's sums. Without sums it writes the gradient, and reports whether
/// each weight block of that is finite.
pub fn run<T: Float>(
    engine: &Engine<T>,
    schedule: &Schedule,
    sums: Option<&PartialSums<T>>,
    [group, part]: [usize; 2],
    report: &(dyn Fn(bool) + Sync),
) -> Result<()> {
    let (job, tiling) = (engine.job, &engine.tiling);
    let (geometry, panels, width) = (job.geometry, job.panels(), job.panel_width());
    let mine = share(tiling.tiles, part, schedule.parts);
    let blocks = even_blocks(mine.len(), schedule.block_tiles);
    let most_tiles = blocks.clone().next().map_or(0, |block| block.len());
    let layout = DataLayout::new::<T>(tiling, geometry.inputs, most_tiles, true);
    // The gradient is `[panel][point][tile][panel width]`.
    let point_step = odd_lines::<T>(most_tiles * width);
    let panel_step = odd_lines::<T>(tiling.points * point_step);
    let data_len = tiling.points.saturating_mul(layout.point_step);
    let mut memory = Buffer::<T>::new(data_len.saturating_add(panels * panel_step))?;
    let data = Ptr::to_mut(&mut memory);
    let gradient = data + data_len;

    let wanted = wanted_tasks(geometry.work() / geometry.groups / tiling.tiles * most_tiles / 2);
    let cuts = if schedule.parts > 1 { 1 } else { wanted / (2 * tiling.pieces.len() * panels) };
    let slices = slices(geometry.inputs, cuts, layout.chunk_step);
    let (a_rows, c_rows) = (strided(CHUNK, 1), strided(CHUNK, width));
    let depth = strided(most_tiles, layout.tile_step);
    let products_step = odd_lines::<T>(geometry.inputs.min(CHUNK) * width);
    let products_len = tiling.points * products_step;
    let taps_len = if sums.is_none() { geometry.taps() * products_step } else { 0 };
    for (index, block) in blocks.enumerate() {
        let shares = wanted.min(block.len());
        run_tasks(wanted, shares, Workspace::len(job), &|task, scratch| {
            let ((workspace, _), places) =
                (Workspace::new(job, scratch), share(block.len(), task, shares));
            let first = mine.start + block.start + places.start;
            let tiles = first..first + places.len();
            // SAFETY: both buffers have a place for each tile, and these are this task's.
            unsafe {
                engine.spread_inputs(
                    &workspace,
                    tiles.clone(),
                    data + places.start * layout.tile_step,
                    &layout,
                );
                engine.spread_gradient(
                    &workspace,
                    tiles,
                    gradient + places.start * width,
                    [point_step, panel_step],
                );
            }
        })?;

        let tasks = tiling.pieces.len() * slices.len() * panels;
        run_tasks(
            wanted,
            tasks,
            Workspace::len(job) + products_len + taps_len,
            &|task, scratch| {
                let (number, slice, panel) =
                    (task / panels / slices.len(), task / panels % slices.len(), task % panels);
                let (piece, (inputs, offset)) = (&tiling.pieces[number], &slices[slice]);
                let (workspace, products) = Workspace::new(job, scratch);
                let outputs = job.outputs_of(panel..panel + 1);
                let weight_block = WeightBlock { group: 0, outputs, inputs: inputs.clone() };
                let multiply = |point: usize| {
                    let a = data + point * layout.point_step + number * layout.piece_step + *offset;
                    let b = gradient + panel * panel_step + point * point_step;
                    let product = Product {
                        a,
                        a_rows: &a_rows[..inputs.len()],
                        depth: &depth[..block.len()],
                        in_fours: false,
                        b,
                        b_step: width,
                        b_panel_step: 0,
                        columns: width,
                        c: products + point * products_step,
                        c_rows: &c_rows[..inputs.len()],
                        c_panel_step: 0,
                        epilogue: &Epilogue::NONE,
                        start: Start::Zero,
                        ahead: &[
                            PrefetchRun { from: b + point_step, len: point_step },
                            PrefetchRun { from: a + layout.point_step, len: layout.chunk_step },
                        ],
                    };
                    // SAFETY: all three matrices lie as laid out above.
                    unsafe { (job.gemm.multiply)(&product) };
                };
                // A point that the piece does not reach flows only into a tap that it lacks.
                let points = (0..tiling.points).filter(|&at| piece.reaches(tiling.is_last(at)));
                let stored = sums.is_none().then(|| job.memory_of(&weight_block));
                lookahead::during(stored.unwrap_or_default(), || points.for_each(multiply));
                let taps = sums.map_or((products + products_len, products_step), |sums| {
                    (sums.panel(part, group, panel) + inputs.start * width, sums.tap_step)
                });
                // SAFETY: this task alone has the piece's taps for these inputs and this panel.
                unsafe {
                    engine.collect_weights(
                        &workspace,
                        piece,
                        (products, products_step),
                        taps,
                        inputs.len() * width,
                        index > 0,
                    )
                };
                if sums.is_none() {
                    // SAFETY: as above, and the one piece has all taps.
                    report(unsafe { store_weight_block(job, &weight_block, taps) });
                }
            },
        )?;
    }
    Ok(())
}
