// The forward pass and the input gradient on Hopper. Rows are the target's pixels in one phase,
// columns its channels, and the depth is (tap, source channel). Blocks stay, and take tile on tile.
//
// Defines: those of hopper_windows.cuh, BACKWARD for the input gradient, BIASED, and the target's
// type OUT. `other` is the weights as [target channel][tap][source channel].
#include "hopper_windows.cuh"

DEV constexpr int floor_div(int a, int b) { return a >= 0 ? a / b : -ceil_div(-a, b); }
DEV constexpr int gcd(int a, int b) { return b ? gcd(b, a % b) : a; }

// Target position `i * PHASES + phase` sums the source at `i * STEP + LOWER + offset(phase, tap)`
// times each tap of the phase. The input gradient has a phase for each residue of the stride.
template <int KERNEL_SIZE, int STRIDE, int DILATION, int PADDING>
struct Axis {
  static constexpr int TAPS = KERNEL_SIZE;
  static constexpr int PHASES = BACKWARD ? STRIDE : 1, STEP = BACKWARD ? 1 : STRIDE;
  static constexpr int LOWER =
      BACKWARD ? floor_div(PADDING - (TAPS - 1) * DILATION, STRIDE) : -PADDING;
  static constexpr int TAP_STEP = PHASES / gcd(PHASES, DILATION);

  static DEV int offset(int phase, int tap) {
    return BACKWARD ? (phase + PADDING - tap * DILATION) / STRIDE - LOWER : tap * DILATION;
  }
  // TAPS if the phase has none.
  static DEV int first_tap(int phase) {
    for (int tap = 0; tap < TAP_STEP && tap < TAPS; ++tap)
      if ((phase + PADDING - tap * DILATION) % PHASES == 0) return tap;
    return TAPS;
  }
  static DEV int tap_count(int phase) { return ceil_div(TAPS - first_tap(phase), TAP_STEP); }
};
typedef Axis<HEIGHT> Down;
typedef Axis<WIDTH> Along;

constexpr int PHASES = Down::PHASES * Along::PHASES, COLUMN_TILES = ceil_div(TARGET, BN);

struct Tile {
  int row, column, down, along;

  // Phases differ in cost, so they rotate from one round of the grid to the next.
  DEV explicit Tile(u32 index) {
    const u32 band = index / (PHASES * COLUMN_TILES);
    const u32 phase = (index / COLUMN_TILES + band * PHASES * COLUMN_TILES / gridDim.x) % PHASES;
    row = band * BM, column = index % COLUMN_TILES * BN;
    down = phase / Along::PHASES, along = phase % Along::PHASES;
  }
};

DEV void load_tiles(const HopperArgs& args) {
  Stage stage = {0};
  for (u32 index = blockIdx.x; index < args.tiles; index += gridDim.x) {
    const Tile tile(index);
    const Window first = window(args, tile.row);
    const int h = first.h * Down::STEP + Down::LOWER, w = first.w * Along::STEP + Along::LOWER;
    NO_UNROLL for (int r = Down::first_tap(tile.down); r < Down::TAPS; r += Down::TAP_STEP) {
      NO_UNROLL for (int s = Along::first_tap(tile.along); s < Along::TAPS; s += Along::TAP_STEP) {
        NO_UNROLL for (int channel = 0; channel < SOURCE; channel += LINE, ++stage.step) {
          stage.acquire();
          load_windows(stage.a(), args.source, stage.full(), channel, first.image, h, w,
                       Down::offset(tile.down, r), Along::offset(tile.along, s));
          load_box(stage.b(), args.other, stage.full(), channel, r * Along::TAPS + s, tile.column);
        }
      }
    }
  }
}

DEV void store_pixels(const HopperArgs& args, const Sums& sums, const Tile& tile, int warp) {
  const auto locate = [&](int row) {
    const Window at = window(args, tile.row + row);
    const u32 h = at.h * Down::PHASES + tile.down, w = at.w * Along::PHASES + tile.along;
    const u32 height = args.target_size[0], width = args.target_size[1];
    const bool inside = u32(at.image) < args.images && h < height && w < width;
    return inside ? int(((at.image * height + h) * width + w) * TARGET) : -1;
  };
  store_rows<BIASED>(sums, warp, static_cast<OUT*>(args.output) + tile.column,
                     static_cast<const T*>(args.bias) + (BIASED ? tile.column : 0),
                     TARGET % BN == 0 ? BN : TARGET - tile.column, locate);
}

DEV void hopper_gather(const HopperArgs& args) {
  const int warp = warp_index();
  set_up_stages(1);
  if (warp >= CONSUMER_WARPS) {
    Roles<40>::produce();
    if (threadIdx.x == CONSUMER_WARPS * 32) load_tiles(args);
  } else {
    Roles<40>::consume();
    u32 step = 0;
    for (u32 index = blockIdx.x; index < args.tiles; index += gridDim.x) {
      const Tile tile(index);
      const int taps = Down::tap_count(tile.down) * Along::tap_count(tile.along);
      Sums sums;
      multiply_stages<false, false>(sums, warp / 4, step, taps * ceil_div(SOURCE, LINE));
      store_pixels(args, sums, tile, warp);
    }
  }
}
