//! How threads share a sweep. No sum is cut here, so the bits do not depend on their number.

use std::ops::Range;

use crate::backend::Recurrence;
use crate::base::Result;
use crate::cpu::gemm::{TILE_ROWS, busy_threads, share_in_units};
use crate::cpu::threads::{for_each, share, try_for_each};

/// Columns are cut at multiples of this, which are whole panels on every instruction set.
pub const COLUMN_UNIT: usize = 64;
/// Weights of up to this many bytes stay in the cache of each core.
const CACHED_BYTES: usize = 512 << 10;
/// With this many rows, arithmetic hides the reading of weights that do not.
const HIDING_ROWS: usize = 4 * TILE_ROWS;
/// A gate's activation takes about as long as this many multiply-adds.
const GATE_WORK: usize = 32;
/// With fewer rows than this, a product still takes as long, since it waits for its weights.
const READING_ROWS: usize = 4;

/// Gives each thread some sequences for all steps, so that none waits for another. If they are too
/// few for weights of that size, there is one task, whose steps the threads then share.
pub fn for_each_part_of_batch<T>(
    recurrence: &Recurrence,
    task: &(dyn Fn(Range<usize>) -> Result<()> + Sync),
) -> Result<()> {
    let Recurrence { sizes, steps, batch, .. } = *recurrence;
    let work = (steps * batch * sizes.gates()).saturating_mul(sizes.hidden() + GATE_WORK);
    let threads = busy_threads(work);
    let parts = match sizes.gates() * sizes.hidden() * size_of::<T>() {
        ..=CACHED_BYTES => threads.min(batch),
        _ if batch >= threads * HIDING_ROWS => threads,
        _ => 1,
    };
    try_for_each(parts, &|part| task(share(batch, part, parts)))
}

/// The threads that are worth having on one step's product with this many weights.
pub fn threads_for_step(rows: usize, weights: usize) -> usize {
    busy_threads(rows.max(READING_ROWS).saturating_mul(weights))
}

/// Runs `task(rows, columns)` on the parts of one step. A thread tends to get the same columns each
/// time, and so finds their weights in its cache.
#[inline]
pub fn for_each_part_of_step(
    threads: usize,
    [rows, columns]: [usize; 2],
    task: impl Fn(Range<usize>, Range<usize>) + Sync,
) {
    if threads == 1 {
        return task(0..rows, 0..columns);
    }
    let column_parts = threads.min(columns.div_ceil(COLUMN_UNIT));
    let row_parts = (threads / column_parts).min(rows.div_ceil(TILE_ROWS));
    for_each(column_parts * row_parts, |part| {
        task(
            share_in_units(rows, TILE_ROWS, part % row_parts, row_parts),
            share_in_units(columns, COLUMN_UNIT, part / row_parts, column_parts),
        );
    });
}
