//! Chooses the tiles of the kernels that are built on `cuda/product.cuh`.
//!
//! Tiles do not change the order of a sum, so they do not change a result's bits. Splits do.

use crate::base::{DType, Result, ensure};
use crate::cuda::array::is_aligned;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::Kernel;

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
    pub tensor_cores: Option<Fragments>,
}

/// How the tensor-core engine can move data; `cuda/tensor_core.cuh` explains the fields.
#[derive(Clone, Copy)]
pub struct Fragments {
    pub along_depth: [bool; 2],
    pub chunks: [usize; 2],
    pub pairs: bool,
}

/// How many neighbours one instruction can copy from an operand at this address, whose runs have
/// lengths, and lie at distances, that are multiples of `counts`.
pub fn chunk(address: u64, dtype: DType, counts: &[usize]) -> usize {
    let lengths: &[usize] = if dtype == DType::BF16 { &[8, 4, 2] } else { &[4] };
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
        let count =
            |[height, width]: [usize; 2]| slices * rows.div_ceil(height) * columns.div_ceil(width);
        let width = self.tile_width();
        // Short tiles are for products that would otherwise leave multiprocessors idle.
        let few = !self.splittable && 2 * count([128, width]) < 3 * gpu.properties.multiprocessors;
        let short = rows <= 64 || (few && width >= 64) || self.is_short_of_registers();
        let tile = [if short { 64 } else { 128 }, width];
        let mut kernel = Kernel::new(function)
            .storing(self.dtype)
            .define("INDEX", if self.narrow && self.dtype != DType::F64 { "u32" } else { "u64" })
            .define("BM", tile[0])
            .define("BN", tile[1])
            .define("TENSOR_CORES", self.tensor_cores.is_some());
        let mut resident = 2;
        if let Some(Fragments { along_depth, chunks, pairs }) = self.tensor_cores {
            let padding: usize = along_depth.iter().map(|&along| if along { 0 } else { 8 }).sum();
            let stage = 128 * (tile[0] + tile[1] + padding);
            let stages = (gpu.properties.shared_memory / stage).clamp(2, 3);
            resident = (gpu.properties.shared_memory / (stages * stage)).clamp(1, 4);
            kernel = kernel
                .threads(128)
                .shared_bytes(stages * stage)
                .define("STAGES", stages)
                .define("A_CHUNK", chunks[0])
                .define("B_CHUNK", chunks[1])
                .define("PAIRS", pairs);
        }
        let splits = self.splits(count(tile), resident * gpu.properties.multiprocessors);
        let span = depth.div_ceil(splits).next_multiple_of(32.max(128 / self.dtype.size()));
        let splits = depth.div_ceil(span);
        let [rows, columns, slices, span] = [rows, columns, slices, span].map(|size| size as u32);
        Ok(ProductLaunch {
            kernel,
            blocks: count(tile) * splits,
            splits,
            plan: ProductPlan { rows, columns, slices, span },
        })
    }

    /// The widest tile that wastes little on columns past the end.
    fn tile_width(self) -> usize {
        let whole = [16 / self.dtype.size(); 2];
        let whole_chunks = self.tensor_cores.is_some_and(|fragments| fragments.chunks == whole);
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
        let singly = |fragments: Fragments| !fragments.along_depth[0] && fragments.chunks[0] < 4;
        self.dtype == DType::F64 || !self.narrow || self.tensor_cores.is_some_and(singly)
    }

    /// Into how many parts to cut the depth, so that the tiles fill whole waves of `slots` blocks.
    fn splits(self, tiles: usize, slots: usize) -> usize {
        if !self.splittable {
            return 1;
        }
        let most = (self.depth / 256).clamp(1, (slots / tiles).max(8));
        // A wave takes time in proportion to its depth, and starting one costs half as much again.
        let cost = |splits: usize| ((tiles * splits).div_ceil(slots) as f64 + 0.5) / splits as f64;
        let candidates =
            (1..=most.min(8)).chain([most]).filter(|splits| tiles * (splits - 1) < 8 * slots);
        candidates.min_by(|&a, &b| cost(a).total_cmp(&cost(b))).unwrap_or(1)
    }
}
