//! Chooses the tiles of the kernels that are built on `cuda/product.cuh`.
//!
//! Tiles do not change the order of a sum, so they do not change a result's bits. Splits do.

use super::reduce::PARTIAL_SUM_CYCLES;
use crate::base::{DType, Result, ensure};
use crate::cuda::array::is_aligned;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::Kernel;

const LARGEST: [usize; 2] = [128, 128];

#[derive(Clone, Copy)]
#[repr(C)]
pub struct ProductPlan {
    rows: u32,
    columns: u32,
    slices: u32,
    span: u32,
}

/// `slices` products of a `rows` by `depth` matrix with a `depth` by `columns` one.
#[derive(Clone, Copy)]
pub struct Product {
    pub dtype: DType,
    pub slices: usize,
    pub rows: usize,
    pub columns: usize,
    pub depth: usize,
    /// Whether every offset and coordinate stays below 2^31.
    pub narrow: bool,
    /// Whether the depth may be split among blocks.
    pub splittable: bool,
    /// Whether offsets follow from strides alone, which takes few registers.
    pub is_strided: bool,
    pub tensor_cores: bool,
    pub access: Access,
}

/// How an engine can move data; `cuda/product.cuh` explains the fields.
#[derive(Clone, Copy)]
pub struct Access {
    pub along_depth: [bool; 2],
    pub chunks: [usize; 2],
    pub pairs: bool,
}

impl Access {
    /// For ordinary cores, to which the direction of single elements makes no difference.
    pub const SINGLY: Self = Self { along_depth: [true; 2], chunks: [1; 2], pairs: false };
}

/// How many neighbours one instruction can copy from an operand at this address, whose runs have
/// lengths, and lie at distances, that are multiples of `counts`.
pub fn chunk(address: u64, dtype: DType, counts: &[usize]) -> usize {
    let lengths: &[usize] = match dtype {
        DType::BF16 => &[8, 4, 2],
        DType::F32 => &[4],
        _ => &[],
    };
    let fits = |&length: &usize| {
        is_aligned(address, dtype, length) && counts.iter().all(|n| n.is_multiple_of(length))
    };
    lengths.iter().copied().find(fits).unwrap_or(1)
}

pub struct ProductLaunch {
    pub kernel: Kernel,
    pub blocks: usize,
    pub splits: usize,
    pub plan: ProductPlan,
}

impl Product {
    pub fn plan(self, gpu: &Gpu, function: &'static str) -> Result<ProductLaunch> {
        let Self { slices, rows, columns, depth, .. } = self;
        ensure!(
            [slices, rows, columns, depth].iter().all(|&size| size < 1 << 31),
            Unsupported,
            "{function}: on the GPU, the pixels of a batch and the sides of a matrix must number \
             less than 2^31, but this is a {rows} x {depth} times a {depth} x {columns} matrix"
        );
        let (multiprocessors, room) =
            (gpu.properties.multiprocessors, gpu.properties.shared_memory);
        let (tile, Access { along_depth, chunks, pairs }) =
            (self.tile(multiprocessors), self.access);
        let chunks = chunks.map(|chunk| if self.tensor_cores { chunk } else { chunk.min(4) });
        let mut kernel = Kernel::new(function)
            .storing(self.dtype)
            .define("INDEX", if self.narrow && self.dtype != DType::F64 { "u32" } else { "u64" })
            .define("BM", tile[0])
            .define("BN", tile[1])
            .define("A_CHUNK", chunks[0])
            .define("B_CHUNK", chunks[1])
            .define("PAIRS", pairs)
            .define("TENSOR_CORES", self.tensor_cores);
        let mut resident = 2;
        if self.tensor_cores {
            let padding: usize = along_depth.iter().map(|&along| if along { 0 } else { 8 }).sum();
            let stage = 128 * (tile[0] + tile[1] + padding);
            let stages = (room / stage).clamp(2, 3);
            resident = (room / (stages * stage)).clamp(1, 4);
            kernel = kernel.threads(128).shared_bytes(stages * stage).define("STAGES", stages);
        } else if self.dtype == DType::F64 {
            // Left to itself, the compiler would spill a little to fit more blocks.
            kernel = kernel.resident(1);
        } else if self.is_strided {
            kernel = kernel.resident(resident);
        } else if tile == LARGEST {
            resident = 1;
            kernel = kernel.resident(resident);
        }
        let splits = self.splits(tile, resident, multiprocessors);
        let span = depth.div_ceil(splits).next_multiple_of(32.max(128 / self.dtype.size()));
        let splits = depth.div_ceil(span);
        let [rows, columns, slices, span] = [rows, columns, slices, span].map(|size| size as u32);
        Ok(ProductLaunch {
            kernel,
            blocks: self.count(tile) * splits,
            splits,
            plan: ProductPlan { rows, columns, slices, span },
        })
    }

    fn count(self, [height, width]: [usize; 2]) -> usize {
        self.slices * self.rows.div_ceil(height) * self.columns.div_ceil(width)
    }

    fn tile(self, multiprocessors: usize) -> [usize; 2] {
        let is_few = |blocks: usize| 2 * blocks < 3 * multiprocessors;
        let width = self.tile_width();
        // Short tiles are for products that would otherwise leave multiprocessors idle.
        let few = !self.splittable && width >= 64 && is_few(self.count([128, width]));
        let tile =
            [if self.rows <= 64 || few || self.is_short_of_registers() { 64 } else { 128 }, width];
        // On ordinary cores a block takes long, so it is only wide if there are many.
        let is_plenty = tile == LARGEST && !is_few(self.count(tile) * self.most_splits());
        if self.tensor_cores || is_plenty { tile } else { [tile[0], width.min(64)] }
    }

    /// The widest tile that wastes little on columns past the end.
    fn tile_width(self) -> usize {
        let whole_chunks = self.access.chunks == [16 / self.dtype.size(); 2];
        let padded = |width: usize| self.columns.next_multiple_of(width);
        match self.columns {
            ..=16 => 16,
            17..=32 => 32,
            _ if whole_chunks && 4 * padded(128) <= 5 * padded(64) => 128,
            _ => 64,
        }
    }

    /// Doubles, wide indices and copies of few elements all take many registers per row.
    fn is_short_of_registers(self) -> bool {
        let singly = self.tensor_cores && !self.access.along_depth[0] && self.access.chunks[0] < 4;
        self.dtype == DType::F64 || !self.narrow || singly
    }

    fn most_splits(self) -> usize {
        if self.splittable { (self.depth / 256).max(1) } else { 1 }
    }

    /// The multiply-adds of a multiprocessor in one cycle: an estimate for the larger GPUs.
    fn rate(self) -> f64 {
        match self.tensor_cores {
            true => 1400.0 / self.dtype.size() as f64,
            false => 400.0 / self.dtype.widened().size() as f64,
        }
    }

    /// Into how many parts to cut the depth, so that the tiles fill whole waves, in which each
    /// multiprocessor has `resident` blocks.
    fn splits(self, tile: [usize; 2], resident: usize, multiprocessors: usize) -> usize {
        let (tiles, slots) = (self.count(tile), resident * multiprocessors);
        let most = self.most_splits().min((slots / tiles).max(8));
        let wave = (resident * tile[0] * tile[1]) as f64 * self.depth as f64 / self.rate();
        let sums = self.slices as f64 * self.rows as f64 * self.columns as f64;
        // A wave takes time in proportion to its depth, and starting one costs half as much again.
        let cycles = |splits: usize| {
            let waves = (tiles * splits).div_ceil(slots) as f64 + 0.5;
            let adding = if splits > 1 { splits as f64 * sums * PARTIAL_SUM_CYCLES } else { 0.0 };
            waves * wave / splits as f64 + adding
        };
        let candidates =
            (1..=most.min(8)).chain([most]).filter(|splits| tiles * (splits - 1) < 8 * slots);
        candidates.min_by(|&a, &b| cycles(a).total_cmp(&cycles(b))).unwrap_or(1)
    }
}
