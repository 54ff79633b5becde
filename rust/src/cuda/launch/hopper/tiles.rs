//! Chooses a tile, and the splits of a sum, by estimating their time.
//!
//! Tiles do not change the order of a sum, so they do not change a result's bits. Splits do.

use parking_lot::Mutex;

use crate::base::{Result, ensure};
use crate::cuda::jit::Kernel;
use crate::cuda::launch::reduce::PARTIAL_SUM_CYCLES;

/// Cycles of a multiprocessor, fitted to the fastest tiles of 17 layers on an H200.
mod cycles {
    /// For each sum of a tile, and for each line that is loaded, in one step of 128 bytes.
    pub const SUM: f64 = 1.1 / 32.0;
    pub const LINE: f64 = 2.4;
    /// The share of the shorter of those that the longer does not hide.
    pub const UNHIDDEN: f64 = 0.2;
    pub const TRANSPOSED_LINE: f64 = 1.4;
    pub const STORED_BYTE: f64 = 0.023;
    /// A small kernel that follows another. This one is an estimate, of two microseconds.
    pub const LAUNCH: f64 = 3500.0;
}

/// Of a multiprocessor. The system keeps 1 KB for each block.
const SHARED_MEMORY: usize = 228 << 10;

#[derive(Clone, Copy, PartialEq)]
pub struct Tile {
    pub rows: usize,
    pub columns: usize,
    /// The warpgroups that multiply.
    groups: usize,
    /// How many blocks share a multiprocessor.
    blocks: usize,
}

const fn tile(rows: usize, columns: usize, groups: usize, blocks: usize) -> Tile {
    Tile { rows, columns, groups, blocks }
}

/// 192 x 256 would need more registers than 512 threads can start with.
const TILES: [Tile; 7] = [
    tile(128, 256, 2, 1),
    tile(256, 128, 2, 1),
    tile(192, 128, 3, 1),
    tile(128, 128, 2, 1),
    tile(256, 64, 2, 1),
    tile(192, 64, 3, 1),
    tile(128, 64, 1, 2),
];

static FORCED: Mutex<Option<Tile>> = Mutex::new(None);

/// Makes all of Hopper's kernels use one tile, so that each can be tested and timed.
#[doc(hidden)]
pub fn force_tile(number: Option<usize>) -> Result<()> {
    ensure!(number.is_none_or(|n| n < TILES.len()), Index, "there are {} tiles", TILES.len());
    *FORCED.lock() = number.map(|number| TILES[number]);
    Ok(())
}

impl Tile {
    /// Gives the kernel this tile, and as many stages as there is room for.
    pub fn configure(self, kernel: Kernel) -> Kernel {
        let (stage, rest) = (128 * (self.rows + self.columns), self.groups * 4 * 2048 + 256);
        let stages = ((SHARED_MEMORY / self.blocks - 1024 - rest) / stage).min(8);
        kernel
            .threads(128 * (self.groups + 1))
            .shared_bytes(stages * stage + rest)
            .define("BM", self.rows)
            .define("BN", self.columns)
            .define("GROUPS", self.groups)
            .resident(self.blocks)
            .define("STAGES", stages)
    }
}

/// What it takes to cut the sums into parts.
#[derive(Clone, Copy, PartialEq)]
pub enum Splitting {
    Never,
    /// A second kernel rearranges or converts the sums anyway, and can add the parts too.
    InSecondPass,
    /// Whole sums go straight to the result, so that adding parts takes one more kernel.
    WithExtraPass,
}

/// `matrices` products of `rows` by `columns` sums, which are `steps` lines deep in all.
#[derive(Clone, Copy)]
pub struct WgmmaProduct {
    pub rows: usize,
    pub columns: usize,
    pub matrices: usize,
    pub steps: usize,
    /// The bytes of a stored sum. Parts of sums are floats.
    pub sum_size: usize,
    pub transposes: bool,
    pub splitting: Splitting,
}

#[derive(Clone, Copy)]
pub struct Choice {
    pub tile: Tile,
    /// How many of them cover the sums.
    pub tiles: usize,
    pub splits: usize,
    /// The blocks that run at once.
    pub slots: usize,
}

impl WgmmaProduct {
    pub fn choose(self, multiprocessors: usize) -> Choice {
        let forced = *FORCED.lock();
        let suits = |tile: &Tile| match (forced, tile.columns) {
            (Some(forced), _) => *tile == forced,
            (None, 64) => self.columns <= 128,
            (None, columns) => columns < 2 * self.columns,
        };
        let choices = TILES.into_iter().filter(suits).flat_map(|tile| {
            let tiles =
                self.rows.div_ceil(tile.rows) * self.columns.div_ceil(tile.columns) * self.matrices;
            let slots = multiprocessors * tile.blocks;
            let most =
                if self.splitting == Splitting::Never { 1 } else { self.steps / self.matrices };
            let splits = (1..=most.min(8)).chain([(slots / tiles).clamp(1, most)]);
            splits.map(move |splits| Choice { tile, tiles, splits, slots })
        });
        let timed = choices.map(|choice| (self.cycles(choice, multiprocessors), choice));
        timed.min_by(|a, b| a.0.total_cmp(&b.0)).expect("some tile suits every width").1
    }

    fn cycles(self, Choice { tile, tiles, splits, .. }: Choice, multiprocessors: usize) -> f64 {
        let (rows, columns) = (tile.rows as f64, tile.columns as f64);
        let (multiplying, loading) =
            (rows * columns * cycles::SUM, (rows + columns) * cycles::LINE);
        let transposing = if self.transposes { columns * cycles::TRANSPOSED_LINE } else { 0.0 };
        let step =
            multiplying.max(loading) + cycles::UNHIDDEN * multiplying.min(loading) + transposing;
        let steps = self.steps as f64 / (self.matrices * splits) as f64;
        let sum_size = if splits > 1 { size_of::<f32>() } else { self.sum_size };
        let storing = rows * columns * sum_size as f64 * cycles::STORED_BYTE;
        let is_extra = splits > 1 && self.splitting == Splitting::WithExtraPass;
        let (parts, launch) = if is_extra { (splits, cycles::LAUNCH) } else { (splits - 1, 0.0) };
        let partial_sums = parts * self.matrices * self.rows * self.columns;
        (tiles * splits).div_ceil(multiprocessors) as f64 * (steps * step + storing)
            + partial_sums as f64 * PARTIAL_SUM_CYCLES
            + launch
    }
}
