// Depthwise convolution of channels-last images, with weights as [tap][channel]. They are STORED
// as float or bf16, and summed as float.
//
// A thread covers VEC channels of a tile of TILE_H x TILE_W windows, and reads the patch under it
// once. KERNEL_H, KERNEL_W, STRIDE_H, STRIDE_W and BACKWARD (for the input gradient) are defined
// too, so that every test on a tap folds away, leaving loads and multiply-adds.
//
// Under dilation, which needs a stride of 1, a tile's windows lie that far apart as well.
#include "common.cuh"

typedef Pack<float, VEC> Vector;
constexpr int TAPS = KERNEL_H * KERNEL_W;

// Coordinates are unsigned, so that one before the start wraps to beyond the end.
struct DepthwiseAxis {
  // Tiles interleave in as many `residues` as the dilation leaves room for.
  Divider tiles, residues;
  u32 source_size, target_size, dilation, padding;
};

// The source is what windows are read from: the input, or for its gradient that of the output.
struct DepthwiseArgs {
  const STORED *source, *other, *bias;
  void* output;
  DepthwiseAxis down, along;
  Divider vectors;
  // For the weight gradient, a block has `lanes` vectors of channels, in each of `splits` blocks.
  u32 tiles, channels, lanes, splits;
};

// A tile along one axis. The input gradient has a target position per phase of the stride.
template <int TILE, int KERNEL_SIZE, int STRIDE>
struct Extent {
  static constexpr int TARGETS = BACKWARD ? TILE * STRIDE : TILE;
  static constexpr int REACH = BACKWARD ? (KERNEL_SIZE - 1) / STRIDE : 0;
  static constexpr int PATCH = BACKWARD ? TILE + REACH : (TILE - 1) * STRIDE + KERNEL_SIZE;

  // The place in the patch that a target position reads for a tap, or -1.
  static DEV constexpr int reads(int target, int tap) {
    if (!BACKWARD) return target * STRIDE + tap;
    return (target - tap) % STRIDE == 0 ? (target - tap) / STRIDE + REACH : -1;
  }

  const DepthwiseAxis& axis;
  u32 first_source, first_target;

  // Takes this axis's position out of `tile`.
  DEV Extent(const DepthwiseAxis& axis, u32& tile) : axis(axis) {
    u32 block = axis.tiles.split(tile);
    const u32 residue = axis.residues.split(block), start = block * TILE * axis.dilation + residue;
    first_source = BACKWARD ? start + axis.padding / STRIDE - REACH * axis.dilation
                            : start * STRIDE - axis.padding;
    first_target = BACKWARD ? start * STRIDE - axis.padding % STRIDE : start;
  }

  DEV u32 source(int i) const { return first_source + i * axis.dilation; }
  DEV u32 target(int i) const { return first_target + i * axis.dilation; }
  DEV bool has_source(int i) const { return source(i) < axis.source_size; }
  DEV bool has_target(int i) const { return target(i) < axis.target_size; }
};

typedef Extent<TILE_H, KERNEL_H, STRIDE_H> Down;
typedef Extent<TILE_W, KERNEL_W, STRIDE_W> Along;

DEV void accumulate(Vector& sum, const Vector& a, const Vector& b) {
  UNROLL for (int lane = 0; lane < VEC; ++lane) sum[lane] = fmaf(a[lane], b[lane], sum[lane]);
}

struct Tile {
  const DepthwiseArgs& args;
  u32 image;
  const Along along;
  const Down down;

  DEV Tile(const DepthwiseArgs& args, u32 index)
      : args(args), image(index), along(args.along, image), down(args.down, image) {}

  DEV bool has_target(int i, int j) const { return down.has_target(i) && along.has_target(j); }

  DEV u32 target(int i, int j) const {
    const u32 row = image * args.down.target_size + down.target(i);
    return (row * args.along.target_size + along.target(j)) * args.channels;
  }

  // Calls `visit(source value, i, j, tap)` for every product of a target position and a tap.
  template <class Visit>
  DEV void for_each_product(u32 channel, Visit visit) const {
    UNROLL for (int h = 0; h < Down::PATCH; ++h) {
      const u32 row = (image * args.down.source_size + down.source(h)) * args.along.source_size;
      Vector values[Along::PATCH] = {};
      UNROLL for (int w = 0; w < Along::PATCH; ++w)
        if (down.has_source(h) && along.has_source(w))
          values[w] = load_as<float, VEC>(args.source +
                                          ((row + along.source(w)) * args.channels + channel));
      UNROLL for (int i = 0; i < Down::TARGETS; ++i) {
        UNROLL for (int r = 0; r < KERNEL_H; ++r) {
          if (Down::reads(i, r) != h) continue;
          UNROLL for (int s = 0; s < KERNEL_W; ++s)
            UNROLL for (int j = 0; j < Along::TARGETS; ++j)
              if (Along::reads(j, s) >= 0)
                visit(values[Along::reads(j, s)], i, j, r * KERNEL_W + s);
        }
      }
    }
  }
};

// The forward pass and the input gradient. `other` is the weights.
DEV void depthwise_gather(const DepthwiseArgs& args) {
  u32 index = u32(thread_index());
  const u32 channel = args.vectors.split(index) * VEC;
  if (index >= args.tiles) return;
  const Tile tile(args, index);
  Vector weights[TAPS], bias = {}, sums[Down::TARGETS][Along::TARGETS] = {};
  UNROLL for (int tap = 0; tap < TAPS; ++tap)
    weights[tap] = load_as<float, VEC>(args.other + (tap * args.channels + channel));
  tile.for_each_product(channel, [&](const Vector& value, int i, int j, int tap) {
    accumulate(sums[i][j], value, weights[tap]);
  });
  STORED* output = static_cast<STORED*>(args.output);
  if (args.bias) bias = load_as<float, VEC>(args.bias + channel);
  UNROLL for (int i = 0; i < Down::TARGETS; ++i) {
    UNROLL for (int j = 0; j < Along::TARGETS; ++j) {
      UNROLL for (int lane = 0; lane < VEC; ++lane) sums[i][j][lane] += bias[lane];
      if (tile.has_target(i, j)) store_as(output + (tile.target(i, j) + channel), sums[i][j]);
    }
  }
}

// `other` is the output's gradient. It writes floats as [split][tap][channel].
DEV void depthwise_weight_grad(const DepthwiseArgs& args) {
  const u32 slots = THREADS / args.lanes, slot = threadIdx.x / args.lanes;
  const u32 strips = gridDim.x / args.splits, split = blockIdx.x / strips;
  const u32 channel = (blockIdx.x % strips * args.lanes + threadIdx.x % args.lanes) * VEC;
  const u32 end = channel < args.channels ? args.tiles : 0;
  Vector sums[TAPS] = {};
  NO_UNROLL for (u32 index = split * slots + slot; index < end; index += args.splits * slots) {
    const Tile tile(args, index);
    Vector gradients[Down::TARGETS][Along::TARGETS] = {};
    UNROLL for (int i = 0; i < Down::TARGETS; ++i)
      UNROLL for (int j = 0; j < Along::TARGETS; ++j)
        if (tile.has_target(i, j))
          gradients[i][j] = load_as<float, VEC>(args.other + (tile.target(i, j) + channel));
    // A zero gradient would not do for a window past the end, since the source may hold a NaN.
    tile.for_each_product(channel, [&](const Vector& value, int i, int j, int tap) {
      if (tile.has_target(i, j)) accumulate(sums[tap], value, gradients[i][j]);
    });
  }
  float* output = static_cast<float*>(args.output);
  UNROLL for (int tap = 0; tap < TAPS; ++tap) {
    const Vector total = combine_lanes(sums[tap], slots, args.lanes, [](Vector a, Vector b) {
      UNROLL for (int lane = 0; lane < VEC; ++lane) a[lane] += b[lane];
      return a;
    });
    if (slot == 0 && channel < args.channels)
      store(output + ((u64(split) * TAPS + tap) * args.channels + channel), total);
  }
}
