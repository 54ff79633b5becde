// A copy whose input and output are contiguous along different axes. Defines: T.
#include "common.cuh"

// The output runs along the columns, and the input along the rows.
struct TransposeArgs {
  Loops<2> planes;
  T* output;
  const T* input;
  i64 rows, columns, output_row_stride, input_column_stride;
  Divider row_tiles, column_tiles;
};

// A block moves 32 x 32 elements.
DEV void transpose(const TransposeArgs& args) {
  __shared__ T tile[32][33];
  i64 plane = blockIdx.x;
  const i64 column = 32 * args.column_tiles.split(plane), row = 32 * args.row_tiles.split(plane);
  const Offsets<2> base = args.planes.offsets(plane);
  const int x = threadIdx.x % 32;
  UNROLL for (int step = 0; step < 32; step += THREADS / 32) {
    const int y = step + threadIdx.x / 32;
    if (row + x < args.rows && column + y < args.columns)
      tile[y][x] = args.input[base.of[1] + (column + y) * args.input_column_stride + row + x];
  }
  __syncthreads();
  UNROLL for (int step = 0; step < 32; step += THREADS / 32) {
    const int y = step + threadIdx.x / 32;
    if (row + y < args.rows && column + x < args.columns)
      args.output[base.of[0] + (row + y) * args.output_row_stride + column + x] = tile[x][y];
  }
}
