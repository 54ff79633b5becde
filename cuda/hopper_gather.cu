// The forward pass and the input gradient on Hopper. Rows are the target's pixels in one phase,
// columns its channels, and the depth is (tap, source channel). Blocks stay, and take tile on tile.
//
// Defines: those of hopper.cuh, BACKWARD for the input gradient, BIASED, and the target's type OUT.
// `other` is the weights as [target channel][tap][source channel].
#include "hopper.cuh"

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

// A warp stores its 16 rows as whole lines, which it puts together in its own shared memory.
DEV void store_rows(const HopperArgs& args, const float (&sums)[BN / 2], char* lines,
                    const Tile& tile, int first_row) {
  constexpr int PER_LINE = 128 / sizeof(OUT), PER_CHUNK = 16 / sizeof(OUT);
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  const T* bias = static_cast<const T*>(args.bias);
  // Of the four rows that this lane writes; negative outside the target.
  int offsets[4];
  UNROLL for (int i = 0; i < 4; ++i) {
    const Window at = window(args, first_row + 4 * i + lane / 8);
    const u32 h = at.h * Down::PHASES + tile.down, w = at.w * Along::PHASES + tile.along;
    const u32 height = args.target_size[0], width = args.target_size[1];
    const bool inside = u32(at.image) < args.images && h < height && w < width;
    offsets[i] = inside ? int(((at.image * height + h) * width + w) * TARGET) : -1;
  }
  UNROLL for (int start = 0; start < BN; start += PER_LINE) {
    if (TARGET % BN != 0 && tile.column + start >= TARGET) break;
    UNROLL for (int j = 0; j < PER_LINE / 8; ++j) {
      const int column = tile.column + start + 8 * j + 2 * t, byte = (8 * j + 2 * t) * sizeof(OUT);
      float shift[2] = {0, 0};
      if (BIASED && (TARGET % BN == 0 || column < TARGET))
        shift[0] = bias[column], shift[1] = bias[column + 1];
      UNROLL for (int half = 0; half < 2; ++half) {
        Pack<float, 2> pair;
        UNROLL for (int i = 0; i < 2; ++i) {
          const float sum = sums[start / 2 + 4 * j + 2 * half + i];
          pair[i] = BIASED ? sum + shift[i] : sum;
        }
        store_as(reinterpret_cast<OUT*>(lines + swizzled(g + 8 * half, byte / 16) + byte % 16), pair);
      }
    }
    __syncwarp();
    const int column = tile.column + start + lane % 8 * PER_CHUNK;
    UNROLL for (int i = 0; i < 4; ++i) {
      const auto chunk = load<4>(reinterpret_cast<u32*>(lines + swizzled(4 * i + lane / 8, lane % 8)));
      if (offsets[i] >= 0 && column < TARGET)
        store(reinterpret_cast<u32*>(static_cast<OUT*>(args.output) + offsets[i] + column), chunk);
    }
    __syncwarp();
  }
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
      multiply_stages<false>(sums, warp / 4, step, taps * ceil_div(SOURCE, LINE));
      UNROLL for (int part = 0; part < PARTS; ++part)
        store_rows(args, sums[part], tile_memory() + WARP_MEMORY + warp * 2048, tile,
                   tile.row + (warp / 4 * PARTS + part) * 64 + warp % 4 * 16);
    }
  }
}
