// Convolution in groups of at most 8 channels, on ordinary cores. Neighbouring threads take
// neighbouring groups, so that a warp reads whole pixels.
//
// Defines: STORED; the channels of a group's SOURCE and TARGET, which are powers of two; BACKWARD
// for the input gradient; the pixels of a STRIP; and for HEIGHT and WIDTH: kernel, stride, dilation.
#include "common.cuh"

// The source is what windows are read from: the input, or for its gradient that of the output.
struct GroupsArgs {
  const STORED *source, *other, *bias;
  void* output;
  // `width` counts strips, or for the weight gradient pixels.
  Divider groups, height, width;
  u32 source_size[2], padding[2];
  u32 threads, target_width, pixels, span;
};

template <int AXIS, u32 KERNEL_SIZE, u32 STRIDE, u32 DILATION>
struct Axis {
  static constexpr u32 TAPS = KERNEL_SIZE;

  // Finds where a target reads the source for a tap. False if that is nowhere.
  static DEV bool reads(const GroupsArgs& args, u32 target, u32 tap, u32& source) {
    if (!BACKWARD) {
      source = target * STRIDE + tap * DILATION - args.padding[AXIS];
      return source < args.source_size[AXIS];
    }
    const int spread = int(target + args.padding[AXIS] - tap * DILATION);
    source = u32(spread) / STRIDE;
    return spread >= 0 && u32(spread) % STRIDE == 0 && source < args.source_size[AXIS];
  }
};
typedef Axis<0, HEIGHT> Down;
typedef Axis<1, WIDTH> Along;

DEV Pack<float, SOURCE> read_source(const GroupsArgs& args, u32 image, u32 h, u32 w, u32 group) {
  const u32 pixel = (image * args.source_size[0] + h) * args.source_size[1] + w;
  return load_as<float, SOURCE>(args.source + (pixel * u32(args.groups.divisor) + group) * SOURCE);
}

// A thread has one group of a strip of pixels. `other` is the weights as
// [tap][source channel][group][target channel].
DEV void groups_gather(const GroupsArgs& args) {
  if (thread_index() >= args.threads) return;
  u32 image = u32(thread_index());
  const u32 groups = u32(args.groups.divisor), group = args.groups.split(image);
  const u32 first = args.width.split(image) * STRIP, row = image, h = args.height.split(image);
  Pack<float, TARGET> sums[STRIP] = {};
  NO_UNROLL for (u32 r = 0, y; r < Down::TAPS; ++r) {
    if (!Down::reads(args, h, r, y)) continue;
    NO_UNROLL for (u32 s = 0; s < Along::TAPS; ++s) {
      Pack<float, TARGET> weights[SOURCE];
      Pack<float, SOURCE> values[STRIP] = {};
      UNROLL for (u32 c = 0; c < SOURCE; ++c) {
        const u32 line = (r * Along::TAPS + s) * SOURCE + c;
        weights[c] = load_as<float, TARGET>(args.other + (line * groups + group) * TARGET);
      }
      UNROLL for (u32 i = 0, x; i < STRIP; ++i)
        if (Along::reads(args, first + i, s, x)) values[i] = read_source(args, image, y, x, group);
      UNROLL for (int i = 0; i < STRIP; ++i)
        UNROLL for (int c = 0; c < SOURCE; ++c)
          UNROLL for (int t = 0; t < TARGET; ++t)
            sums[i][t] = fmaf(values[i][c], weights[c][t], sums[i][t]);
    }
  }
  STORED* output = static_cast<STORED*>(args.output);
  UNROLL for (int t = 0; t < TARGET; ++t) {
    const float bias = args.bias ? convert<float>(args.bias[group * TARGET + t]) : 0.f;
    UNROLL for (int i = 0; i < STRIP; ++i) sums[i][t] += bias;
  }
  UNROLL for (u32 i = 0; i < STRIP; ++i)
    if (first + i < args.target_width)
      store_as(output + ((row * args.target_width + first + i) * groups + group) * TARGET, sums[i]);
}

// A thread has one group and tap, over a span of pixels. `other` is the output's gradient. It
// writes floats as [split][output channel][tap][input channel].
DEV void groups_weight_grad(const GroupsArgs& args) {
  constexpr u32 TAPS = Down::TAPS * Along::TAPS, AT_ONCE = SOURCE * TARGET > 16 ? 2 : 4;
  if (thread_index() >= args.threads) return;
  u32 index = u32(thread_index());
  const u32 groups = u32(args.groups.divisor), group = args.groups.split(index);
  const u32 tap = index % TAPS, split = index / TAPS;
  const u32 end = least((split + 1) * args.span, args.pixels);
  Pack<float, SOURCE> sums[TARGET] = {};
  NO_UNROLL for (u32 first = split * args.span; first < end; first += AT_ONCE) {
    Pack<float, SOURCE> values[AT_ONCE] = {};
    Pack<float, TARGET> gradients[AT_ONCE] = {};
    UNROLL for (u32 i = 0; i < AT_ONCE; ++i) {
      if (first + i >= end) continue;
      u32 image = first + i, x, y;
      const u32 w = args.width.split(image), h = args.height.split(image);
      gradients[i] = load_as<float, TARGET>(args.other + ((first + i) * groups + group) * TARGET);
      if (Down::reads(args, h, tap / Along::TAPS, y) && Along::reads(args, w, tap % Along::TAPS, x))
        values[i] = read_source(args, image, y, x, group);
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      UNROLL for (int t = 0; t < TARGET; ++t)
        UNROLL for (int c = 0; c < SOURCE; ++c)
          sums[t][c] = fmaf(values[i][c], gradients[i][t], sums[t][c]);
  }
  float* output = static_cast<float*>(args.output) + (u64(split) * groups + group) * TARGET * TAPS * SOURCE;
  UNROLL for (u32 t = 0; t < TARGET; ++t) store(output + (t * TAPS + tap) * SOURCE, sums[t]);
}
