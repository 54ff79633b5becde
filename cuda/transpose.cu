// A copy whose input and output are contiguous along different axes. Defines: the types IN and OUT,
// and whether several inputs are SUMMED.
#include "common.cuh"

constexpr int EACH = 4;

// The output runs along the columns, and the input along the rows. A block moves a tile of
// `height` x `width` elements, at most EACH for each thread.
struct TransposeArgs {
  Loops<2> planes;
  OUT* output;
  const IN* input;
  i64 rows, columns, output_row_stride, input_column_stride, parts, part_stride;
  Divider row_tiles, column_tiles, height, width;
};

DEV void transpose(const TransposeArgs& args) {
  // Each column gets an odd pitch, against bank conflicts.
  __shared__ OUT tile[EACH * THREADS * 3 / 2];
  const u32 height = u32(args.height.divisor), width = u32(args.width.divisor), pitch = height | 1;
  i64 plane = blockIdx.x;
  const i64 column = width * args.column_tiles.split(plane), row = height * args.row_tiles.split(plane);
  const u32 rows = u32(least<i64>(height, args.rows - row));
  const u32 columns = u32(least<i64>(width, args.columns - column));
  const Offsets<2> base = args.planes.offsets(plane);

  const IN* from[EACH];
  IN values[EACH] = {};
  u32 places[EACH];
  UNROLL for (int i = 0; i < EACH; ++i) {
    u32 x = threadIdx.x + i * THREADS;
    const u32 y = args.height.split(x);
    const i64 offset = base.of[1] + (column + x) * args.input_column_stride + row + y;
    from[i] = y < rows && x < columns ? args.input + offset : nullptr, places[i] = x * pitch + y;
    if (from[i]) values[i] = *from[i];
  }
#if SUMMED
  for (i64 part = 1; part < args.parts; ++part)
    UNROLL for (int i = 0; i < EACH; ++i) values[i] += from[i] ? from[i][part * args.part_stride] : 0;
#endif
  UNROLL for (int i = 0; i < EACH; ++i)
    if (from[i]) tile[places[i]] = convert<OUT>(values[i]);
  __syncthreads();
  UNROLL for (int i = 0; i < EACH; ++i) {
    u32 y = threadIdx.x + i * THREADS;
    const u32 x = args.width.split(y);
    if (y < rows && x < columns)
      args.output[base.of[0] + (row + y) * args.output_row_stride + column + x] = tile[x * pitch + y];
  }
}
