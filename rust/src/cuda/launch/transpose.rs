//! Copies between layouts, through shared memory.

use crate::backend::{Axes, Axis};
use crate::base::Result;
use crate::cuda::array::{Array, Divider, Loops};
use crate::cuda::gpu::Gpu;
use crate::cuda::jit::{Kernel, declared_in};

#[repr(C)]
struct TransposeArgs {
    planes: Loops<2>,
    output: u64,
    input: u64,
    rows: usize,
    columns: usize,
    output_row_stride: usize,
    input_column_stride: usize,
    tiles: [Divider; 2],
}

declared_in!("transpose.cu": TransposeArgs);

/// Copies, and returns true, if the arrays run along different axes that are long enough to tile.
pub fn try_copy(gpu: &Gpu, input: &Array, output: &Array) -> Result<bool> {
    let mut planes =
        Axes::merged(output.shape.iter().enumerate().map(|(axis, &size)| Axis {
            size,
            strides: [output.strides[axis], input.strides[axis]],
        }));
    let columns = planes.take(0);
    let rows =
        planes.take(planes.iter().position(|axis| axis.strides[1] == 1).unwrap_or(usize::MAX));
    let crosses = columns.strides[0] == 1 && columns.strides[1] > 1;
    if input.dtype != output.dtype || !crosses || rows.size.min(columns.size) < 8 {
        return Ok(false);
    }
    let tiles = [rows, columns].map(|axis| axis.size.div_ceil(32));
    let args = TransposeArgs {
        planes: Loops::new(&planes)?,
        output: output.address,
        input: input.address,
        rows: rows.size,
        columns: columns.size,
        output_row_stride: rows.strides[0],
        input_column_stride: columns.strides[1],
        tiles: tiles.map(Divider::new),
    };
    let kernel = Kernel::new("transpose").of(input.dtype);
    gpu.launch(&kernel, planes.count() * tiles[0] * tiles[1], &args).map(|()| true)
}
