// Convolution of channels-last images as implicit matrix products: problems of product.cuh.
//
// Defines: TENSOR_CORES; BACKWARD for the input gradient. With tensor cores the layer's `Filter` is
// compiled in as FILTER. The batch, the image's size and the padding never are.
#if TENSOR_CORES
#include "tensor_core.cuh"
#else
#include "tiled.cuh"
#endif

// Arrays hold the height, then the width. Channels are those of one group.
struct Filter {
  u32 groups, source_channels, target_channels, kernel[2], stride[2], dilation[2];
  // Of the input gradient: how far apart the taps lie that fall on the same phase of the stride.
  u32 tap_step[2];
};

// The source is what windows are read from: the input, or for its gradient that of the output.
struct ConvArgs {
  ProductPlan plan;
  Filter filter;
  u32 pixels;
  const STORED *source, *other, *bias;
  Result* output;
  u64 source_size[2], target_size[2], padding[2];
  // The windows along each axis.
  Divider grid[2];
};

// A place in the source, or a step from one to another.
struct Spot {
  Index offset, h, w;
};

struct Pixel {
  u32 image, h, w;
};

struct Convolution {
  const ConvArgs& args;
#if TENSOR_CORES
  const Filter filter = FILTER;
#else
  const Filter& filter = args.filter;
#endif

  DEV Pixel pixel(u32 index) const {
    const u32 w = args.grid[1].split(index), h = args.grid[0].split(index);
    return {index, h, w};
  }

  DEV Spot spot(Index image, Index h, Index w, Index channel) const {
    const Index pixel = (image * Index(args.source_size[0]) + h) * Index(args.source_size[1]) + w;
    return {pixel * filter.groups * filter.source_channels + channel, h, w};
  }

  DEV Element in_source(const Spot& window, const Spot& tap) const {
    return {window.offset + tap.offset, window.h + tap.h < Index(args.source_size[0]) &&
                                            window.w + tap.w < Index(args.source_size[1])};
  }
};

// Along one axis, target position `i * count + phase` sums, for each j below `taps`, the source at
// `i * step + origin + j * advance` times tap `first_tap + j * tap_step`.
//
// The forward pass has one phase. The input gradient has one per residue of the stride, each with
// its own taps, or none, so that no product is spent on inserted zeros.
struct Phase {
  u32 count = 1, phase = 0, step = 1, taps, first_tap = 0, tap_step = 1;
  Index origin, advance;

  // Takes the phase out of `slice`.
  DEV Phase(const ConvArgs& args, const Filter& filter, int axis, u32& slice) {
    const u32 kernel = filter.kernel[axis], stride = filter.stride[axis];
    const i64 dilation = filter.dilation[axis], padding = args.padding[axis];
    taps = kernel;
    if (!BACKWARD) {
      step = stride, origin = Index(-padding), advance = Index(dilation);
      return;
    }
    if (stride > 1) {
      const u32 phases = u32(least<u64>(stride, args.target_size[axis]));
      count = stride, phase = slice % phases, slice /= phases, tap_step = filter.tap_step[axis];
      const u32 last = least(kernel, tap_step);
      NO_UNROLL while (first_tap < last &&
                       (phase + padding - first_tap * dilation) % stride != 0)++ first_tap;
      taps = first_tap < last ? ceil_div(kernel - first_tap, tap_step) : 0;
    }
    origin = Index((phase + padding - first_tap * dilation) / stride);
    advance = Index(-(tap_step * dilation / stride));
  }
};

// The forward pass and the input gradient. Rows are the target's pixels in one phase, columns its
// channels, and terms (tap, source channel). `other` is the weights as
// [group][target channel][tap][source channel].
struct Gather : Convolution {
  static constexpr bool A_ALONG_DEPTH = true, B_ALONG_DEPTH = true;
  u32 group;
  const Phase down, along;
  const u32 depth = down.taps * along.taps * filter.source_channels;
  const STORED* a = args.source + Index(group) * filter.source_channels;
  const STORED* b = args.other + group * column(filter.target_channels);
  const STORED* bias = args.bias ? args.bias + Index(group) * filter.target_channels : nullptr;
  const Index column_stride = 1;

  struct Term {
    Spot tap;
    Index weight;
  };

  DEV Gather(const ConvArgs& args, const Place& place)
      : Convolution{args},
        group(place.slice),
        down(args, filter, 0, group),
        along(args, filter, 1, group) {}

  DEV Spot row(u32 m) const {
    const Pixel p = pixel(m);
    return spot(p.image, Index(p.h) * down.step + down.origin,
                Index(p.w) * along.step + along.origin, 0);
  }

  DEV Index column(u32 n) const {
    return Index(n) * filter.kernel[0] * filter.kernel[1] * filter.source_channels;
  }

  DEV Term term(u32 k) const {
    const u32 channel = k % filter.source_channels, tap = k / filter.source_channels;
    const u32 i = tap / along.taps, j = tap % along.taps;
    const u32 r = down.first_tap + i * down.tap_step, s = along.first_tap + j * along.tap_step;
    return {spot(0, i * down.advance, j * along.advance, channel),
            (r * filter.kernel[1] + s) * filter.source_channels + channel};
  }

  DEV Element in_a(const Spot& window, const Term& term) const {
    return in_source(window, term.tap);
  }
  DEV Element in_b(Index column, const Term& term) const { return {column + term.weight, true}; }

  DEV Result* output(u32 m) const {
    const Pixel p = pixel(m);
    const Index height = Index(args.target_size[0]), width = Index(args.target_size[1]);
    const Index h = Index(p.h) * down.count + down.phase,
                w = Index(p.w) * along.count + along.phase;
    if (h >= height || w >= width) return nullptr;
    return args.output +
           (((p.image * height + h) * width + w) * filter.groups + group) * filter.target_channels;
  }
};

DEV void conv_gather(const ConvArgs& args) { multiply<Gather>(args); }

// Rows are (tap, input channel), columns the output channels, and terms the output's pixels.
// `other` is the output's gradient. It writes [split][output channel][tap][input channel].
struct WeightGradient : Convolution {
  static constexpr bool A_ALONG_DEPTH = false, B_ALONG_DEPTH = false;
  const u32 group, split, depth = args.pixels;
  const STORED* a = args.source + Index(group) * filter.source_channels;
  const STORED* b = args.other + Index(group) * filter.target_channels;
  const STORED* bias = nullptr;
  const Index column_stride = Index(filter.kernel[0]) * filter.kernel[1] * filter.source_channels;

  struct Term {
    Spot window;
    Index gradient;
  };

  DEV WeightGradient(const ConvArgs& args, const Place& place)
      : Convolution{args}, group(place.slice), split(place.split) {}

  DEV Spot row(u32 m) const {
    const u32 channel = m % filter.source_channels, tap = m / filter.source_channels;
    const Index r = tap / filter.kernel[1], s = tap % filter.kernel[1];
    return spot(0, r * filter.dilation[0], s * filter.dilation[1], channel);
  }

  DEV Index column(u32 n) const { return n; }

  DEV Term term(u32 k) const {
    const Pixel p = pixel(k);
    const Index h = Index(p.h) * filter.stride[0] - Index(args.padding[0]);
    const Index w = Index(p.w) * filter.stride[1] - Index(args.padding[1]);
    return {spot(p.image, h, w, 0), Index(k) * filter.groups * filter.target_channels};
  }

  DEV Element in_a(const Spot& tap, const Term& term) const { return in_source(term.window, tap); }
  DEV Element in_b(Index column, const Term& term) const { return {term.gradient + column, true}; }

  DEV Result* output(u32 m) const {
    return args.output +
           (u64(split) * filter.groups + group) * filter.target_channels * column_stride + m;
  }
};

DEV void conv_weight_grad(const ConvArgs& args) { multiply<WeightGradient>(args); }
