//! Transforms all weights first. Each task then takes a block of tiles from source to target, so
//! that the enlarged tiles never leave its cache. Threads that get no block share the stages of one.

use std::ops::Range;

use super::engine::{CHUNK, DataLayout, Engine, Workspace, chunks};
use super::{gather, gathered_step};
use crate::base::Result;
use crate::cpu::conv::job::{Form, MOVE_WORK, WeightBlock, run_large, run_tasks};
use crate::cpu::gemm::{
    Epilogue, PrefetchRun, Product, Start, TILE_ROWS, busy_threads, even_blocks, share_in_units,
    strided, wanted_tasks,
};
use crate::cpu::memory::Buffer;
use crate::cpu::scratch::Scratch;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::{for_each, num_threads, share};

/// Transformed inputs of a block that stay in the second-level cache.
const BLOCK_ELEMENTS: usize = 56 << 10;
/// Each block reads all weights, so none is cut down to fewer tiles for the sake of the threads.
const FEWEST_TILES: usize = 2 * TILE_ROWS;

/// The tiles of a block. Weights that outgrow the cache must serve more of them.
pub fn block_tiles(points: usize, depth: usize, outputs: usize) -> usize {
    let least = if points * depth * outputs > 1 << 20 { 48 } else { 24 };
    (BLOCK_ELEMENTS / (points * depth)).clamp(least, 96) / TILE_ROWS * TILE_ROWS
}

/// Whether threads share out the outputs before the tiles, if the weights are kept. Each then
/// transforms all inputs, but reads only its own weights.
pub fn shares_outputs(tiles: usize, outputs: usize) -> bool {
    outputs > CHUNK && 4 * tiles <= outputs
}

/// Into how many blocks the tiles are cut, and into how many parts the chunks of outputs. Each part
/// transforms the inputs again, which costs less than fetching them from another core.
fn cut<T: Float>(engines: &[Engine<T>], threads: usize) -> [usize; 2] {
    let geometry = engines[0].job.geometry;
    let tiles = engines.iter().map(|engine| engine.tiling.tiles).max().unwrap_or(0);
    let to_fit_the_cache = |Engine { tiling, .. }: &Engine<T>| {
        let depth = tiling.pieces.len() * geometry.inputs;
        tiling.tiles.div_ceil(block_tiles(tiling.points, depth, geometry.outputs))
    };
    let fewest = engines.iter().map(to_fit_the_cache).fold(1, usize::max);
    let most_parts = geometry.outputs.div_ceil(CHUNK);
    if engines[0].job.kept.is_some() && shares_outputs(tiles, geometry.outputs) {
        return [fewest, most_parts.min(threads)];
    }
    let most = tiles.div_ceil(FEWEST_TILES).max(fewest);
    // As far as those bounds allow, each thread gets as many blocks, or each block as many threads.
    let at_once = threads / threads.div_ceil(most);
    let blocks = fewest.next_multiple_of(at_once).min(most);
    [blocks, (threads / blocks).clamp(1, most_parts)]
}

pub fn run<T: Float>(
    engines: &[Engine<T>],
    depth: usize,
    report: &(dyn Fn(bool) + Sync),
) -> Result<()> {
    let (job, geometry) = (engines[0].job, engines[0].job.geometry);
    let wanted = wanted_tasks(geometry.work() / geometry.groups / 2);
    let threads = if wanted > 1 { num_threads() } else { 1 };
    let ([blocks, parts], chunk_count) = (cut(engines, threads), geometry.outputs.div_ceil(CHUNK));
    let in_place = chunk_count == 1 && 2 * blocks > threads;
    let correlations =
        engines.iter().map(|engine| Correlation::new(engine, blocks, depth, in_place));
    let mut correlations: Vec<_> = correlations.collect();
    let schemes = engines.iter().flat_map(|engine| engine.tiling.axes.map(|axis| axis.scheme));
    let schemes: Vec<_> = schemes.flat_map(|scheme| [scheme.outputs, scheme.taps]).collect();
    let weights = job.packed(Form::Transformed, &schemes, || {
        let lens = correlations.iter().map(Correlation::weights_len);
        let mut weights = Buffer::new(lens.fold(0, usize::saturating_add))?;
        place_weights(&mut correlations, Ptr::to_mut(&mut weights));
        spread_weights(&correlations).map(|()| weights)
    })?;
    place_weights(&mut correlations, Ptr::to(&weights));

    let len = correlations.iter().map(Correlation::scratch_len).max().unwrap_or(0);
    let run_task = |task: usize| {
        let (block, part) = (task % blocks, share(chunk_count, task / blocks, parts));
        let mut scratch = Scratch::new(len)?;
        correlations.iter().try_for_each(|correlation| {
            let tiles = share_in_units(correlation.engine.tiling.tiles, 2, block, blocks);
            // SAFETY: the scratch has room for any correlation, and the results are this task's.
            unsafe { correlation.run([tiles, part.clone()], Ptr::to_mut(&mut scratch), report) }
        })
    };
    run_large(wanted, parts * blocks, &run_task)
}

fn place_weights<T: Float>(correlations: &mut [Correlation<T>], mut next: Ptr<T>) {
    for correlation in correlations {
        (correlation.weights, next) = (next, next + correlation.weights_len());
    }
}

fn spread_weights<T: Float>(correlations: &[Correlation<T>]) -> Result<()> {
    let job = correlations[0].engine.job;
    let (geometry, width, tap_step) = (job.geometry, job.panel_width(), gathered_step(job));
    let chunks: Vec<_> = chunks(geometry.inputs).collect();
    let wanted = wanted_tasks(geometry.weights() / geometry.groups * 4 * MOVE_WORK);
    let len = Workspace::len(job) + geometry.taps() * tap_step;
    run_tasks(wanted, job.panels() * chunks.len(), len, &|task, scratch| {
        let (panel, inputs) = (task / chunks.len(), chunks[task % chunks.len()].clone());
        let (workspace, gathered) = Workspace::new(job, scratch);
        let weight_block =
            WeightBlock { group: 0, outputs: job.outputs_of(panel..panel + 1), inputs };
        // SAFETY: the scratch has room for the weight block, whose transformed weights are this task's.
        unsafe {
            gather(job, &weight_block, gathered);
            for Correlation { engine, weights, weight_steps: [point_step, panel_step], .. } in
                correlations
            {
                for (number, piece) in engine.tiling.pieces.iter().enumerate() {
                    let to = *weights
                        + panel * panel_step
                        + (number * geometry.inputs + weight_block.inputs.start) * width;
                    engine.spread_weights(
                        &workspace,
                        piece,
                        (gathered, tap_step),
                        (to, *point_step),
                        weight_block.inputs.len() * width,
                    );
                }
            }
        }
    })
}

struct Correlation<'a, T> {
    engine: &'a Engine<'a, T>,
    /// `[point][panel][piece][input][panel width]`, with the steps of the first two.
    weights: Ptr<T>,
    weight_steps: [usize; 2],
    data: DataLayout,
    /// Products are `[point][tile][channel]`, for a chunk of channels.
    product_steps: [usize; 2],
    /// Whether each point's products replace the inputs of the point before. That takes one chunk
    /// of outputs, and one thread for all points.
    in_place: bool,
    /// Where the data has each piece and input.
    depth: Vec<usize>,
    /// The runs of `depth` to multiply, by whether a point is the last of each axis.
    runs: [[Vec<Range<usize>>; 2]; 2],
    rows: [Vec<usize>; 2],
}

impl<'a, T: Float> Correlation<'a, T> {
    fn new(engine: &'a Engine<T>, blocks: usize, most_depth: usize, in_place: bool) -> Self {
        let (job, tiling, inputs) = (engine.job, &engine.tiling, engine.job.geometry.inputs);
        let panel_step = tiling.pieces.len() * inputs * job.panel_width();
        let point_step = odd_lines::<T>(job.panels().saturating_mul(panel_step));

        let tiles = share_in_units(tiling.tiles, 2, 0, blocks).len();
        let mut data = DataLayout::new::<T>(tiling, inputs, tiles, false);
        let row_step = job.geometry.outputs.next_multiple_of(job.gemm.lanes).min(CHUNK);
        let mut products_step = odd_lines::<T>(tiles * row_step);
        if in_place {
            products_step = products_step.max(data.point_step);
            data.point_step = products_step;
        }
        let mut depth = Vec::with_capacity(tiling.pieces.len() * inputs);
        for piece in 0..tiling.pieces.len() {
            for (index, chunk) in chunks(inputs).enumerate() {
                let first = piece * data.piece_step + index * data.chunk_step;
                depth.extend(first..first + chunk.len());
            }
        }
        let runs = |last: [bool; 2]| {
            let (mut runs, mut first) = (Vec::new(), 0);
            for alike in tiling.pieces.chunk_by(|a, b| a.reaches(last) == b.reaches(last)) {
                if alike[0].reaches(last) {
                    let blocks = even_blocks(alike.len() * inputs, most_depth);
                    runs.extend(blocks.map(|run| first + run.start..first + run.end));
                }
                first += alike.len() * inputs;
            }
            runs
        };
        Self {
            engine,
            weights: Ptr::NULL,
            weight_steps: [point_step, panel_step],
            data,
            product_steps: [products_step, row_step],
            in_place,
            depth,
            runs: [false, true].map(|y| [false, true].map(|x| runs([y, x]))),
            rows: [strided(tiles, data.tile_step), strided(tiles, row_step)],
        }
    }

    fn weights_len(&self) -> usize {
        self.engine.tiling.points.saturating_mul(self.weight_steps[0])
    }

    /// Elements of the products in front of the data.
    fn lead(&self) -> usize {
        if self.in_place { self.product_steps[0] } else { 0 }
    }

    fn scratch_len(&self) -> usize {
        self.engine.tiling.points.saturating_mul(self.data.point_step).saturating_add(self.lead())
    }

    /// Reports whether the results are finite.
    ///
    /// # Safety
    /// The tiles must be one block, that part of the chunks of outputs the caller's alone, and `scratch`
    /// be `scratch_len` long.
    unsafe fn run(
        &self,
        [tiles, part]: [Range<usize>; 2],
        scratch: Ptr<T>,
        report: &(dyn Fn(bool) + Sync),
    ) -> Result<()> {
        if tiles.is_empty() {
            return Ok(());
        }
        let (engine, data) = (self.engine, scratch + self.lead());
        let (points, outputs) = (engine.tiling.points, engine.job.geometry.outputs);
        self.transform(&tiles, self.depth.len(), |workspace, some, place| {
            // SAFETY: the data has a place for each tile, and these are this task's.
            unsafe {
                engine.spread_inputs(
                    workspace,
                    some,
                    data + place * self.data.tile_step,
                    &self.data,
                )
            }
        })?;
        let work = |channels: usize| points * tiles.len() * self.depth.len() * channels;
        run_large(wanted_tasks(work(part.len() * CHUNK)), part.len(), &|index| {
            let chunk = part.start + index;
            let channels = chunk * CHUNK..outputs.min((chunk + 1) * CHUNK);
            let mut own =
                Scratch::new(if self.in_place { 0 } else { points * self.product_steps[0] })?;
            let (products, tasks) = match self.in_place {
                true => (scratch, 1),
                false => (Ptr::to_mut(&mut own), wanted_tasks(work(channels.len())).min(points)),
            };
            for_each(tasks, |task| {
                for point in share(points, task, tasks) {
                    // SAFETY: both lie as `new` laid them out, and each task has its own points.
                    unsafe { self.multiply(point, tiles.len(), &channels, [data, products]) };
                }
            });
            self.transform(&tiles, channels.len(), |workspace, some, place| {
                let (from, steps) = (products + place * self.product_steps[1], self.product_steps);
                // SAFETY: the products are complete, and these results are this task's.
                report(unsafe {
                    engine.collect_outputs(workspace, some, channels.clone(), from, steps)
                });
            })
        })
    }

    /// Shares out a transform of so many channels. A task gets tiles, and the first one's place in
    /// the block.
    fn transform(
        &self,
        tiles: &Range<usize>,
        channels: usize,
        task: impl Fn(&Workspace<T>, Range<usize>, usize) + Sync,
    ) -> Result<()> {
        let Engine { job, tiling, .. } = self.engine;
        let tasks =
            busy_threads(tiling.points * tiles.len() * channels * 2 * MOVE_WORK).min(tiles.len());
        run_tasks(tasks, tasks, Workspace::len(job), &|index, scratch| {
            let places = share(tiles.len(), index, tasks);
            let some = tiles.start + places.start..tiles.start + places.end;
            task(&Workspace::new(job, scratch).0, some, places.start);
        })
    }

    /// # Safety
    /// The data must hold so many tiles, and the products of the point be the caller's to write.
    unsafe fn multiply(
        &self,
        point: usize,
        tiles: usize,
        channels: &Range<usize>,
        [data, products]: [Ptr<T>; 2],
    ) {
        let Self { engine, weights, weight_steps: [point_step, panel_step], .. } = *self;
        let (job, width) = (engine.job, engine.job.panel_width());
        let weights = weights + channels.start / width * panel_step + point * point_step;
        let [y, x] = engine.tiling.is_last(point).map(usize::from);
        let runs = &self.runs[y][x];
        let weights_share = channels.len().div_ceil(width) * panel_step / runs.len();
        let data_share = self.data.point_step / runs.len();
        let products_len = if self.in_place { 0 } else { self.product_steps[0] };
        let is_large =
            self.scratch_len() + engine.tiling.points * products_len > 2 * BLOCK_ELEMENTS;
        for (index, run) in runs.iter().enumerate() {
            let product = Product {
                a: data + point * self.data.point_step,
                a_rows: &self.rows[0][..tiles],
                depth: &self.depth[run.clone()],
                in_fours: job.geometry.inputs.is_multiple_of(4) || engine.tiling.pieces.len() == 1,
                b: weights + run.start * width,
                b_step: width,
                b_panel_step: panel_step,
                columns: channels.len().next_multiple_of(job.gemm.lanes),
                c: products + point * self.product_steps[0],
                c_rows: &self.rows[1][..tiles],
                c_panel_step: width,
                epilogue: &Epilogue::NONE,
                start: Start::of_block(None, index, 0),
                ahead: &[
                    PrefetchRun {
                        from: weights + point_step + index * weights_share,
                        len: weights_share,
                    },
                    PrefetchRun {
                        from: data + (point + 1) * self.data.point_step + index * data_share,
                        len: data_share,
                    },
                ][..1 + usize::from(is_large)],
            };
            // SAFETY: the caller's promise.
            unsafe { (job.gemm.multiply)(&product) };
        }
    }
}
