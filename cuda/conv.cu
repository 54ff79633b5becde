// Convolution of channels-last images or volumes as implicit matrix products: problems of
// product.cuh.
//
// Defines: the number of spatial AXES; TENSOR_CORES; BACKWARD for the input gradient. With tensor
// cores the layer's `Filter` is compiled in as FILTER. The batch, the input's size and the padding
// never are.
#if TENSOR_CORES
#include "tensor_core.cuh"
#else
#include "tiled.cuh"
#endif

// Arrays run from the outermost axis to the width. Channels are those of one group.
struct Filter {
  u32 groups, source_channels, target_channels, kernel[AXES], stride[AXES], dilation[AXES];
  // Of the input gradient: how far apart the taps lie that fall on the same phase of the stride.
  u32 tap_step[AXES];
};

// The source is what windows are read from: the input, or for its gradient that of the output.
struct ConvArgs {
  ProductPlan plan;
  Filter filter;
  u32 pixels;
  const STORED *source, *other, *bias;
  Result* output;
  u64 source_size[AXES], target_size[AXES], padding[AXES];
  // The windows along each axis.
  Divider grid[AXES];
};

// A place in the source, or a step from one to another.
struct Spot {
  Index offset, at[AXES];
};

struct Pixel {
  u32 image, at[AXES];
};

struct Convolution {
  const ConvArgs& args;
#if TENSOR_CORES
  const Filter filter = FILTER;
#else
  const Filter& filter = args.filter;
#endif

  // The weights of one target channel.
  DEV Index window_size() const {
    Index size = filter.source_channels;
    UNROLL for (int axis = 0; axis < AXES; ++axis) size *= filter.kernel[axis];
    return size;
  }

  DEV Pixel pixel(u32 index) const {
    Pixel p;
    UNROLL for (int axis = AXES - 1; axis >= 0; --axis) p.at[axis] = args.grid[axis].split(index);
    p.image = index;
    return p;
  }

  template <class Coordinate>
  DEV Spot spot(Index image, Index channel, Coordinate coordinate) const {
    Spot spot;
    Index pixel = image;
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      spot.at[axis] = coordinate(axis);
      pixel = pixel * Index(args.source_size[axis]) + spot.at[axis];
    }
    spot.offset = pixel * filter.groups * filter.source_channels + channel;
    return spot;
  }

  DEV Element in_source(const Spot& window, const Spot& tap) const {
    bool present = true;
    UNROLL for (int axis = 0; axis < AXES; ++axis)
      present &= window.at[axis] + tap.at[axis] < Index(args.source_size[axis]);
    return {window.offset + tap.offset, present};
  }
};

// Which tap along each axis a number stands for, where `count(axis)` of them lie along it.
struct Tap {
  u32 at[AXES];

  template <class Count>
  DEV Tap(u32 number, Count count) {
    UNROLL for (int axis = AXES - 1; axis > 0; --axis)
      at[axis] = number % count(axis), number /= count(axis);
    at[0] = number;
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
  DEV void choose(const ConvArgs& args, const Filter& filter, int axis, u32& slice) {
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

struct Phases {
  Phase along[AXES];
  // Of all axes together.
  u32 taps = 1;

  DEV Phases(const ConvArgs& args, const Filter& filter, u32& slice) {
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      along[axis].choose(args, filter, axis, slice);
      taps *= along[axis].taps;
    }
  }

  DEV const Phase& operator[](int axis) const { return along[axis]; }
};

// The forward pass and the input gradient. Rows are the target's pixels in one phase, columns its
// channels, and terms (tap, source channel). `other` is the weights as
// [group][target channel][tap][source channel].
struct Gather : Convolution {
  static constexpr bool A_ALONG_DEPTH = true, B_ALONG_DEPTH = true;
  u32 group;
  const Phases phases;
  const u32 depth = phases.taps * filter.source_channels;
  const STORED* a = args.source + Index(group) * filter.source_channels;
  const STORED* b = args.other + group * column(filter.target_channels);
  const STORED* bias = args.bias ? args.bias + Index(group) * filter.target_channels : nullptr;
  const Index column_stride = 1;

  struct Term {
    Spot tap;
    Index weight;
  };

  DEV Gather(const ConvArgs& args, const Place& place)
      : Convolution{args}, group(place.slice), phases(args, filter, group) {}

  DEV Spot row(u32 m) const {
    const Pixel p = pixel(m);
    return spot(p.image, 0, [&](int axis) {
      return Index(p.at[axis]) * phases[axis].step + phases[axis].origin;
    });
  }

  DEV Index column(u32 n) const { return Index(n) * window_size(); }

  DEV Term term(u32 k) const {
    const u32 channel = k % filter.source_channels;
    const Tap tap(k / filter.source_channels, [&](int axis) { return phases[axis].taps; });
    u32 in_kernel = 0;
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      in_kernel = in_kernel * filter.kernel[axis] + phases[axis].first_tap +
                  tap.at[axis] * phases[axis].tap_step;
    }
    return {spot(0, channel, [&](int axis) { return tap.at[axis] * phases[axis].advance; }),
            in_kernel * filter.source_channels + channel};
  }

  DEV Element in_a(const Spot& window, const Term& term) const {
    return in_source(window, term.tap);
  }
  DEV Element in_b(Index column, const Term& term) const { return {column + term.weight, true}; }

  DEV Result* output(u32 m) const {
    const Pixel p = pixel(m);
    Index target = p.image;
    bool is_inside = true;
    UNROLL for (int axis = 0; axis < AXES; ++axis) {
      const Index size = Index(args.target_size[axis]);
      const Index at = Index(p.at[axis]) * phases[axis].count + phases[axis].phase;
      is_inside &= at < size;
      target = target * size + at;
    }
    if (!is_inside) return nullptr;
    return args.output + (target * filter.groups + group) * filter.target_channels;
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
  const Index column_stride = window_size();

  struct Term {
    Spot window;
    Index gradient;
  };

  DEV WeightGradient(const ConvArgs& args, const Place& place)
      : Convolution{args}, group(place.slice), split(place.split) {}

  DEV Spot row(u32 m) const {
    const Tap tap(m / filter.source_channels, [&](int axis) { return filter.kernel[axis]; });
    return spot(0, m % filter.source_channels,
                [&](int axis) { return Index(tap.at[axis]) * filter.dilation[axis]; });
  }

  DEV Index column(u32 n) const { return n; }

  DEV Term term(u32 k) const {
    const Pixel p = pixel(k);
    const Spot window = spot(p.image, 0, [&](int axis) {
      return Index(p.at[axis]) * filter.stride[axis] - Index(args.padding[axis]);
    });
    return {window, Index(k) * filter.groups * filter.target_channels};
  }

  DEV Element in_a(const Spot& tap, const Term& term) const { return in_source(term.window, tap); }
  DEV Element in_b(Index column, const Term& term) const { return {term.gradient + column, true}; }

  DEV Result* output(u32 m) const {
    return args.output +
           (u64(split) * filter.groups + group) * filter.target_channels * column_stride + m;
  }
};

DEV void conv_weight_grad(const ConvArgs& args) { multiply<WeightGradient>(args); }
