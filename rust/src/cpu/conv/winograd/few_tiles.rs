//! Transforms all tiles first. Each task then takes a panel of weights and transforms it chunk by
//! chunk, so that the enlarged weights never leave its cache.

use std::ops::Range;

use super::engine::{CHUNK, DataLayout, Engine, Workspace, chunks};
use super::{gather, gathered_step};
use crate::base::Result;
use crate::cpu::conv::job::{Form, Job, WeightBlock, run_tasks};
use crate::cpu::gemm::{
    Epilogue, PrefetchRun, Product, Start, TILE_ROWS, share_in_units, strided, wanted_tasks,
};
use crate::cpu::lookahead::{self, Runs};
use crate::cpu::memory::Buffer;
use crate::cpu::simd::{Float, Ptr, odd_lines};
use crate::cpu::threads::{num_threads, share};

/// The most tiles of a task, whose products then stay in the second-level cache.
pub const TASK_TILES: usize = 128;

pub fn run<T: Float>(engines: &[Engine<T>], report: &(dyn Fn(bool) + Sync)) -> Result<()> {
    let (job, geometry) = (engines[0].job, engines[0].job.geometry);
    let wanted = wanted_tasks(geometry.work() / geometry.groups / 2);
    let most_tiles = engines.iter().map(|engine| engine.tiling.tiles).max().unwrap_or(0);
    // Each part transforms the weights again, which pays only if threads would idle.
    let for_threads = (wanted.min(num_threads()) / job.panels()).min(most_tiles / TILE_ROWS);
    let parts = most_tiles.div_ceil(TASK_TILES).max(for_threads);
    let correlations = engines.iter().map(|engine| Correlation::new(engine, parts));
    let correlations = correlations.collect::<Result<Vec<_>>>()?;

    let shares = wanted.min(most_tiles);
    run_tasks(wanted, shares, Workspace::len(job), &|task, scratch| {
        let (workspace, _) = Workspace::new(job, scratch);
        for Correlation { engine, data, layout, .. } in &correlations {
            let tiles = share(engine.tiling.tiles, task, shares);
            // SAFETY: the data has a place for every tile, and these are this task's.
            unsafe {
                engine.spread_inputs(
                    &workspace,
                    tiles.clone(),
                    *data + tiles.start * layout.tile_step,
                    layout,
                )
            };
        }
    })?;

    let (tap_step, width) = (gathered_step(job), job.panel_width());
    let most_points = engines.iter().map(|engine| engine.tiling.points).max().unwrap_or(0);
    let weights_len = (geometry.taps() + most_points) * tap_step;
    let products_len: usize = correlations.iter().map(Correlation::products_len).sum();
    let depth = strided(CHUNK, 1);
    let (chunk_count, chunk_len) = (chunks(geometry.inputs).len(), geometry.taps() * tap_step);
    let kept = job.kept.map(|_| job.packed(Form::Gathered, &[], || gather_all(job))).transpose()?;
    run_tasks(
        wanted,
        parts * job.panels(),
        Workspace::len(job) + weights_len + products_len,
        &|task, scratch| {
            let (part, panel) = (task / job.panels(), task % job.panels());
            let (workspace, gathered) = Workspace::new(job, scratch);
            let shares = || {
                correlations.iter().scan(gathered + weights_len, |next, correlation| {
                    let products = std::mem::replace(next, *next + correlation.products_len());
                    Some((
                        correlation,
                        share_in_units(correlation.engine.tiling.tiles, 2, part, parts),
                        products,
                    ))
                })
            };
            let outputs = job.outputs_of(panel..panel + 1);
            // SAFETY: the scratch is laid out as above, and these results are this task's alone.
            unsafe {
                for (chunk, inputs) in chunks(geometry.inputs).enumerate() {
                    let depth = &depth[..inputs.len()];
                    let (mut weights, mut next) =
                        ([gathered, gathered + chunk_len], PrefetchRun { from: gathered, len: 0 });
                    if let Some(kept) = &kept {
                        weights[0] = Ptr::to(kept) + (panel * chunk_count + chunk) * chunk_len;
                        next = PrefetchRun { from: weights[0] + chunk_len, len: chunk_len };
                    } else {
                        gather(
                            job,
                            &WeightBlock { group: 0, outputs: outputs.clone(), inputs },
                            gathered,
                        );
                    }
                    let later = weight_block(job, panel * chunk_count + chunk + 1)
                        .filter(|_| kept.is_none());
                    lookahead::during(later.map_or_else(Runs::new, |x| job.memory_of(&x)), || {
                        for (each, tiles, products) in shares() {
                            each.multiply(
                                &workspace,
                                tiles,
                                (chunk, depth),
                                weights,
                                products,
                                next,
                            );
                        }
                    });
                }
                for (correlation, tiles, products) in shares() {
                    let steps = [correlation.products_step, width];
                    report(correlation.engine.collect_outputs(
                        &workspace,
                        tiles,
                        outputs.clone(),
                        products,
                        steps,
                    ));
                }
            }
        },
    )
}

/// The weights of a chunk, counted through all panels.
fn weight_block<T: Float>(job: &Job<T>, index: usize) -> Option<WeightBlock> {
    let mut inputs = chunks(job.geometry.inputs);
    let (panel, inputs) = (index / inputs.len(), inputs.nth(index % inputs.len())?);
    (panel < job.panels()).then(|| WeightBlock {
        group: 0,
        outputs: job.outputs_of(panel..panel + 1),
        inputs,
    })
}

/// Every chunk of every panel, as `gather` lays it out.
fn gather_all<T: Float>(job: &Job<T>) -> Result<Buffer<T>> {
    let chunk_len = job.geometry.taps() * gathered_step(job);
    let mut all = Buffer::new(job.panels() * chunks(job.geometry.inputs).len() * chunk_len)?;
    for (weight_block, to) in
        (0..).map_while(|index| weight_block(job, index)).zip(all.chunks_mut(chunk_len))
    {
        // SAFETY: the weight block exists, and each has its own room.
        unsafe { gather(job, &weight_block, Ptr::to_mut(to)) };
    }
    Ok(all)
}

struct Correlation<'a, T> {
    engine: &'a Engine<'a, T>,
    data: Ptr<T>,
    layout: DataLayout,
    _memory: Buffer<T>,
    /// A task's products are `[point][tile][panel width]`.
    products_step: usize,
    rows: [Vec<usize>; 2],
}

impl<'a, T: Float> Correlation<'a, T> {
    fn new(engine: &'a Engine<T>, parts: usize) -> Result<Self> {
        let (tiling, width) = (&engine.tiling, engine.job.panel_width());
        let layout = DataLayout::new::<T>(tiling, engine.job.geometry.inputs, tiling.tiles, false);
        let mut memory = Buffer::new(tiling.points.saturating_mul(layout.point_step))?;
        let tiles = share_in_units(tiling.tiles, 2, 0, parts).len();
        Ok(Self {
            engine,
            data: Ptr::to_mut(&mut memory),
            layout,
            _memory: memory,
            products_step: odd_lines::<T>(tiles * width),
            rows: [strided(tiles, layout.tile_step), strided(tiles, width)],
        })
    }

    fn products_len(&self) -> usize {
        self.engine.tiling.points * self.products_step
    }

    /// Adds the share of one gathered chunk of weights to the products, and fetches the `next`.
    ///
    /// # Safety
    /// The tiles must be one part. `weights` must have room for a chunk at every point, and
    /// `products` for `products_len`.
    unsafe fn multiply(
        &self,
        workspace: &Workspace<T>,
        tiles: Range<usize>,
        (chunk, depth): (usize, &[usize]),
        [gathered, weights]: [Ptr<T>; 2],
        products: Ptr<T>,
        next: PrefetchRun<T>,
    ) {
        let Self { engine, layout, .. } = *self;
        let (job, width, step) = (engine.job, engine.job.panel_width(), gathered_step(engine.job));
        for (number, piece) in engine.tiling.pieces.iter().enumerate() {
            // SAFETY: the caller's promise.
            unsafe {
                engine.spread_weights(
                    workspace,
                    piece,
                    (gathered, step),
                    (weights, step),
                    depth.len() * width,
                )
            };
            let data = self.data
                + number * layout.piece_step
                + chunk * layout.chunk_step
                + tiles.start * layout.tile_step;
            for point in (0..engine.tiling.points)
                .filter(|&point| piece.reaches(engine.tiling.is_last(point)))
            {
                let a = data + point * layout.point_step;
                let share = next.len.div_ceil(engine.tiling.points);
                let product = Product {
                    a,
                    a_rows: &self.rows[0][..tiles.len()],
                    depth,
                    in_fours: true,
                    b: weights + point * step,
                    b_step: width,
                    b_panel_step: 0,
                    columns: width,
                    c: products + point * self.products_step,
                    c_rows: &self.rows[1][..tiles.len()],
                    c_panel_step: 0,
                    epilogue: &Epilogue::NONE,
                    start: Start::of_block(None, chunk + number, 0),
                    ahead: &[
                        PrefetchRun {
                            from: a + layout.point_step,
                            len: tiles.len() * layout.tile_step,
                        },
                        PrefetchRun { from: next.from + point * share, len: share },
                    ][..1 + usize::from(number == 0 && share > 0)],
                };
                // SAFETY: the caller's promise, and the data lies as `new` laid it out.
                unsafe { (job.gemm.multiply)(&product) };
            }
        }
    }
}
