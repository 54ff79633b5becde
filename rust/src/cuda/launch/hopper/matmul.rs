//! Matrix products in bfloat16, whose operands may lie either way round.

use super::tensor_map::{TensorMap, TensorMaps, chunk, line};
use super::tiles::{Splitting, WgmmaProduct};
use super::{FEWEST_COLUMNS, is_hopper};
use crate::backend::View;
use crate::base::{DType, Result};
use crate::cuda::array::{DeviceArray, address};
use crate::cuda::function::ArgsLayout;
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, KernelArgs, c_type};
use crate::cuda::launch::reduce::sum_splits;

const DTYPE: DType = DType::BF16;
/// The rows of the tallest tile then span less than 2^31 elements.
const MOST_COLUMNS: usize = 1 << 22;

#[repr(C)]
struct HopperMatmulArgs {
    maps: TensorMaps,
    bias: u64,
    output: u64,
    rows: u32,
    columns: u32,
    steps: u32,
    slices: u32,
    splits: u32,
    tiles: u32,
    unused: [u32; 6],
}

impl KernelArgs for HopperMatmulArgs {
    const DECLARED: (&str, &str) = ("hopper_matmul.cu", "HopperMatmulArgs");
    const LAYOUT: ArgsLayout = TensorMaps::LAYOUT;
}

/// A stack of matrices as TMA sees it: the contiguous axis, the stack, and the other axis.
struct Operand {
    address: u64,
    sizes: [usize; 3],
    pitches: [usize; 2],
    /// Whether the contiguous axis is the depth.
    is_deep: bool,
}

impl Operand {
    fn new(view: View, depth_axis: usize) -> Option<Self> {
        let (shape, strides, address) = (view.shape(), view.strides(), address(&view));
        let inner = [depth_axis, 3 - depth_axis].into_iter().find(|&axis| strides[axis] == 1)?;
        let pitch = |axis: usize| if shape[axis] > 1 { strides[axis] } else { chunk(DTYPE) };
        let (sizes, pitches) = ([inner, 0, 3 - inner].map(|i| shape[i]), [0, 3 - inner].map(pitch));
        let fits = address.is_multiple_of(16)
            && sizes.iter().all(|&size| size < 1 << 30)
            && pitches.iter().all(|&pitch| pitch > 0 && pitch.is_multiple_of(chunk(DTYPE)));
        fits.then_some(Self { address, sizes, pitches, is_deep: inner == depth_axis })
    }

    /// For a tile that is `lines` rows tall, or columns wide.
    fn map(&self, gpu: &Gpu, lines: usize) -> Result<TensorMap> {
        let lines = if self.is_deep { lines } else { line(DTYPE) };
        TensorMap::boxes(gpu, DTYPE, (self.address, self.pitches), self.sizes, lines)
    }
}

pub struct HopperMatmul {
    operands: [Operand; 2],
    depth: usize,
    output: DeviceArray,
}

impl HopperMatmul {
    /// `None` leaves the product to the portable kernel.
    pub fn plan(gpu: &Gpu, a: View, b: View, output: View) -> Option<Self> {
        let columns = output.shape()[2];
        let suits = is_hopper(gpu)
            && output.dtype() == DTYPE
            && (FEWEST_COLUMNS..=MOST_COLUMNS).contains(&columns)
            && columns.is_multiple_of(chunk(DTYPE))
            && address(&output).is_multiple_of(16);
        if !suits {
            return None;
        }
        let operands = [Operand::new(a, 2)?, Operand::new(b, 1)?];
        Some(Self { operands, depth: a.shape()[2], output: output.into() })
    }

    pub fn run(&self, gpu: &Gpu, bias: u64) -> Result<()> {
        let Self { operands: [a, b], depth, output } = self;
        let [slices, rows, columns] = [0, 1, 2].map(|axis| output.shape[axis]);
        let steps = depth.div_ceil(line(DTYPE));
        let product = WgmmaProduct {
            rows,
            columns,
            matrices: slices,
            steps: slices * steps,
            sum_size: DTYPE.size(),
            transposes: false,
            splitting: Splitting::WithExtraPass,
        };
        let choice = product.choose(gpu.properties.multiprocessors);
        let (tile, splits, tiles) = (choice.tile, choice.splits, choice.tiles * choice.splits);
        let kernel = tile
            .configure(Kernel::new("hopper_matmul").of(DTYPE))
            .define("A_DEEP", a.is_deep)
            .define("B_DEEP", b.is_deep)
            .define("BIASED", bias != 0)
            .define("OUT", c_type(if splits > 1 { DType::F32 } else { DTYPE }));
        let write = |output| {
            let args = HopperMatmulArgs {
                maps: TensorMaps::new([a.map(gpu, tile.rows)?, b.map(gpu, tile.columns)?]),
                bias,
                output,
                rows: rows as u32,
                columns: columns as u32,
                steps: steps as u32,
                slices: slices as u32,
                splits: splits as u32,
                tiles: tiles as u32,
                unused: [0; 6],
            };
            gpu.launch(&kernel, tiles.min(choice.slots), &args)
        };
        if splits > 1 { sum_splits(gpu, splits, output, write) } else { write(output.address) }
    }
}
