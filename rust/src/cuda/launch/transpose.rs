//! Copies between layouts, through shared memory.

use crate::backend::{Axes, Axis};
use crate::base::Result;
use crate::cuda::array::{DeviceArray, Divider, Loops};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, THREADS, c_type, declared_in};

/// The most elements of a tile, and the side of a square one.
const TILE: usize = 4 * THREADS;
const SIDE: usize = TILE.isqrt();

#[repr(C)]
struct TransposeArgs {
    planes: Loops<2>,
    output: u64,
    input: u64,
    rows: usize,
    columns: usize,
    output_row_stride: usize,
    input_column_stride: usize,
    parts: usize,
    part_stride: usize,
    tiles: [Divider; 2],
    tile: [Divider; 2],
}

declared_in!("transpose.cu": TransposeArgs);

/// Copies, and returns true, if the arrays run along different axes that fill enough of a tile.
/// With several `parts`, it sums that many inputs, which follow each other in memory.
pub fn try_copy(
    gpu: &Gpu,
    input: &DeviceArray,
    parts: usize,
    output: &DeviceArray,
) -> Result<bool> {
    let mut planes =
        Axes::merged(output.shape.iter().enumerate().map(|(axis, &size)| Axis {
            size,
            strides: [output.strides[axis], input.strides[axis]],
        }));
    let columns = planes.take(0);
    let rows =
        planes.take(planes.iter().position(|axis| axis.strides[1] == 1).unwrap_or(usize::MAX));
    let crosses = columns.strides[0] == 1 && columns.strides[1] > 1 && rows.size > 1;
    let converts = input.dtype == output.dtype || input.dtype.is_float() && output.dtype.is_float();
    if !converts || !crosses || rows.size * columns.size < TILE / 8 {
        return Ok(false);
    }
    let width = columns.size.min((TILE / rows.size.min(SIDE)) / SIDE * SIDE);
    let height = rows.size.min(TILE / width);
    let tiles = [rows.size.div_ceil(height), columns.size.div_ceil(width)];
    let args = TransposeArgs {
        planes: Loops::new(&planes)?,
        output: output.address,
        input: input.address,
        rows: rows.size,
        columns: columns.size,
        output_row_stride: rows.strides[0],
        input_column_stride: columns.strides[1],
        parts,
        part_stride: input.numel(),
        tiles: tiles.map(Divider::new),
        tile: [height, width].map(Divider::new),
    };
    let kernel = Kernel::new("transpose")
        .define("IN", c_type(input.dtype))
        .define("OUT", c_type(output.dtype))
        .define("SUMMED", parts > 1);
    gpu.launch(&kernel, planes.count() * tiles[0] * tiles[1], &args).map(|()| true)
}
