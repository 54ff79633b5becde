// The weight gradient on Hopper. Rows are (tap, input channel), columns the output channels, and
// the depth is the output's pixels, split among blocks.
//
// Defines: those of hopper_windows.cuh. `other` is the output's gradient. It writes floats, as
// [split][output channel][tap][input channel].
//
// The lines of both operands run across the depth, which wgmma takes in bfloat16 only. For TF32,
// idle warps of the loading group transpose the gradient, and the input goes through registers.
#include "hopper_windows.cuh"

struct Axis {
  int taps, stride, dilation, padding;
};
constexpr Axis DOWN = {HEIGHT}, ALONG = {WIDTH};

constexpr bool TF32 = same<T, float>;
constexpr int TAPS = DOWN.taps * ALONG.taps;
// A tap has whole lines of channels.
constexpr int TAP_ROWS = ceil_div(SOURCE, LINE) * LINE, ROWS = TAPS * TAP_ROWS;
constexpr int COLUMN_TILES = ceil_div(TARGET, BN), TILES = ceil_div(ROWS, BM) * COLUMN_TILES;
constexpr int TRANSPOSERS = 3;

struct Share {
  int split, row, column, first_step, steps;

  DEV explicit Share(const HopperArgs& args) {
    const u32 tile = blockIdx.x % TILES, all = ceil_div<u32>(args.windows, LINE);
    const u32 each = all / args.splits, longer = all % args.splits;
    split = blockIdx.x / TILES, row = tile / COLUMN_TILES * BM, column = tile % COLUMN_TILES * BN;
    first_step = split * each + least<u32>(split, longer), steps = each + (u32(split) < longer);
  }
};

DEV void load_tiles(const HopperArgs& args, const Share& share) {
  constexpr Axis down = DOWN, along = ALONG;
  NO_UNROLL for (Stage stage = {0}; stage.step < u32(share.steps); ++stage.step) {
    const int pixel = (share.first_step + stage.step) * LINE;
    const Window first = window(args, pixel);
    const int h = first.h * down.stride - down.padding, w = first.w * along.stride - along.padding;
    stage.acquire();
    UNROLL for (int n = 0; n < BN; n += LINE)
      load_box(stage.b() + n * 128, args.other, stage.full(), share.column + n, 0, pixel);
    UNROLL for (int m = 0; m < BM; m += LINE) {
      // Rows past the end repeat the last ones, since the stage expects all its bytes.
      const u32 row = least(share.row + m, ROWS - LINE), tap = row / TAP_ROWS;
      load_windows(stage.a() + m * 128, args.source, stage.full(), row % TAP_ROWS, first.image, h,
                   w, tap / along.taps * down.dilation, tap % along.taps * along.dilation);
    }
  }
}

// A warp transposes a panel of 32 x 32 floats in blocks of 4 x 4, without bank conflicts.
DEV void transpose_panel(u32 panel) {
  const int lane = threadIdx.x % 32, i = lane % 8;
  // Line r of a block. With the panel inside the XOR, the compiler cannot keep all 16 in registers.
  const auto line_of = [&](int down, int across, int r) {
    const u32 first = panel + swizzled(4 * down, across);
    return reinterpret_cast<float*>(tile_memory() + (first ^ r * 16) + r * 128);
  };
  Pack<float, 4> blocks[2][4];
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int r = 0; r < 4; ++r)
      blocks[half][r] = load<4>(line_of(i, i ^ (lane / 8 + 4 * half), r));
  }
  __syncwarp();
  UNROLL for (int half = 0; half < 2; ++half) {
    UNROLL for (int r = 0; r < 4; ++r) {
      Pack<float, 4> line;
      UNROLL for (int c = 0; c < 4; ++c) line[c] = blocks[half][c][r];
      store(line_of(i ^ (lane / 8 + 4 * half), i, r), line);
    }
  }
}

DEV void transpose_gradients(int warp, int steps) {
  NO_UNROLL for (Stage stage = {0}; stage.step < u32(steps); ++stage.step) {
    stage.await();
    NO_UNROLL for (int i = (warp + stage.step) % TRANSPOSERS; i < BN / LINE; i += TRANSPOSERS)
      transpose_panel(stage.offset() + BM * 128 + i * PANEL_BYTES);
    fence_async_proxy();
    barrier_arrive(stage.spare());
  }
}

// Which of 64 rows a lane's upper (0) or lower (1) row of sums stands for. The order for TF32 makes
// the two neighbours, and their loads free of bank conflicts.
DEV int row_of_lane(int warp, int half) {
  const int g = threadIdx.x % 32 / 4;
  if (!TF32) return warp % 4 * 16 + g + 8 * half;
  return warp % 4 / 2 * 32 + g / 2 % 2 * 16 + warp % 2 * 8 + g / 4 * 4 + g % 2 * 2 + half;
}

DEV void multiply_from_registers(Sums& sums, int warp, int steps) {
  const int row = warp / 4 * PARTS * 64 + row_of_lane(warp, 0), t = threadIdx.x % 4;
  clear(sums);
  NO_UNROLL for (Stage stage = {0}; stage.step < u32(steps); ++stage.step) {
    const char* panel = stage.memory() + row / LINE * PANEL_BYTES + row % 4 * 4;
    u32 a[4][PARTS][4];
    stage.await();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int part = 0; part < PARTS; ++part) {
        UNROLL for (int deep = 0; deep < 2; ++deep) {
          const int place = part * 64 * 128 + swizzled(8 * k + 4 * deep + t, row % LINE / 4);
          const Pack<u32, 2> pair = load<2>(reinterpret_cast<const u32*>(panel + place));
          a[k][part][2 * deep] = pair[0], a[k][part][2 * deep + 1] = pair[1];
        }
      }
    }
    barrier_wait(stage.spare(), stage.parity());
    open_products();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int part = 0; part < PARTS; ++part)
        start_product(sums[part], a[k][part], operand<false>(stage.b(), k));
    }
    commit_products();
    await_products<0>();
    stage.release();
  }
  pin(sums);
}

DEV void store_sums(const HopperArgs& args, const Sums& sums, const Share& share, int warp) {
  const int lead = share.column + threadIdx.x % 4 * 2;
  float* output =
      static_cast<float*>(args.output) + (u64(share.split) * TARGET + lead) * TAPS * SOURCE;
  UNROLL for (int part = 0; part < PARTS; ++part) {
    UNROLL for (int half = 0; half < 2; ++half) {
      const u32 row = share.row + (warp / 4 * PARTS + part) * 64 + row_of_lane(warp, half);
      if (row >= ROWS || row % TAP_ROWS >= SOURCE) continue;
      float* to = output + row / TAP_ROWS * SOURCE + row % TAP_ROWS;
      UNROLL for (int j = 0; j < BN / 4; ++j) {
        const int column = j / 2 * 8 + j % 2;
        if (TARGET % BN == 0 || lead + column < TARGET)
          to[i64(column) * TAPS * SOURCE] = sums[part][j / 2 * 4 + 2 * half + j % 2];
      }
    }
  }
}

DEV void hopper_weight_grad(const HopperArgs& args) {
  typedef Roles<TF32 ? 72 : 40> Role;
  const int warp = warp_index();
  const Share share(args);
  set_up_stages(TRANSPOSERS * 32);
  if (warp >= CONSUMER_WARPS) {
    Role::produce();
    if (threadIdx.x == CONSUMER_WARPS * 32) load_tiles(args, share);
    else if (TF32 && warp > CONSUMER_WARPS) transpose_gradients(warp, share.steps);
  } else {
    Role::consume();
    Sums sums;
    if constexpr (TF32) {
      multiply_from_registers(sums, warp, share.steps);
    } else {
      u32 step = 0;
      multiply_stages<!TF32, !TF32>(sums, warp / 4, step, share.steps);
    }
    store_sums(args, sums, share, warp);
  }
}
