// Batched matrix products in bfloat16 on Hopper. Blocks stay, and take tile on tile.
//
// Defines: those of hopper.cuh; BIASED; the output's type OUT; and A_DEEP and B_DEEP, whether that
// operand is contiguous along the depth. Its map is then [row or column][slice][depth], and
// otherwise [depth][slice][row or column].
#include "hopper.cuh"

// The output is [split][slice][row][column]. `steps` lines cover the depth.
struct HopperMatmulArgs {
  TensorMap a, b;
  u64 described[2][8];
  const T* bias;
  OUT* output;
  u32 rows, columns, steps, slices, splits, tiles, unused[6];
};

struct Tile {
  // `matrix` counts the slices of all splits.
  int row, column, matrix, slice, first_step, steps;

  DEV Tile(const HopperMatmulArgs& args, u32 index) {
    const u32 across = ceil_div<u32>(args.columns, BN), down = ceil_div<u32>(args.rows, BM);
    column = index % across * BN, row = index / across % down * BM, matrix = index / across / down;
    const u32 split = matrix / args.slices;
    const u32 each = args.steps / args.splits, longer = args.steps % args.splits;
    slice = matrix % args.slices;
    first_step = split * each + least(split, longer), steps = each + (split < longer);
  }
};

template <bool DEEP, int LINES>
DEV void load_operand(u32 to, const TensorMap& map, u32 barrier, int first, int slice, int depth) {
  if (DEEP) load_box(to, map, barrier, depth, slice, first);
  else UNROLL for (int i = 0; i < LINES; i += LINE) load_box(to + i * 128, map, barrier, first + i, slice, depth);
}

DEV void load_tiles(const HopperMatmulArgs& args) {
  Stage stage = {0};
  for (u32 index = blockIdx.x; index < args.tiles; index += gridDim.x) {
    const Tile tile(args, index);
    NO_UNROLL for (int i = 0; i < tile.steps; ++i, ++stage.step) {
      const int depth = (tile.first_step + i) * LINE;
      stage.acquire();
      load_operand<A_DEEP, BM>(stage.a(), args.a, stage.full(), tile.row, tile.slice, depth);
      load_operand<B_DEEP, BN>(stage.b(), args.b, stage.full(), tile.column, tile.slice, depth);
    }
  }
}

DEV void store_tile(const HopperMatmulArgs& args, const Sums& sums, const Tile& tile, int warp) {
  OUT* output = args.output + (u64(tile.matrix) * args.rows + tile.row) * args.columns + tile.column;
  const T* bias = BIASED && tile.first_step == 0 ? args.bias + tile.column : nullptr;
  store_rows<BIASED>(sums, warp, output, bias, args.columns - tile.column, [&](int row) {
    return u32(tile.row + row) < args.rows ? int(row * args.columns) : -1;
  });
}

DEV void hopper_matmul(const HopperMatmulArgs& args) {
  const int warp = warp_index();
  set_up_stages(1);
  if (warp >= CONSUMER_WARPS) {
    Roles<40>::produce();
    if (threadIdx.x == CONSUMER_WARPS * 32) load_tiles(args);
  } else {
    Roles<40>::consume();
    u32 step = 0;
    for (u32 index = blockIdx.x; index < args.tiles; index += gridDim.x) {
      const Tile tile(args, index);
      Sums sums;
      multiply_stages<!A_DEEP, !B_DEEP>(sums, warp / 4, step, tile.steps);
      store_tile(args, sums, tile, warp);
    }
  }
}
