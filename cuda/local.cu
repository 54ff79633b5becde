// Locally connected filtering of channels-last images: a problem of product.cuh for each position.
#include "tiled.cuh"

// Arrays hold the height, then the width. `a` and `b` are the two tensors that a pass is given.
struct LocalArgs {
  ProductPlan plan;
  const T *a, *b;
  T* result;
  u64 batch, channels, filters;
  u64 input_size[2], output_size[2], kernel[2], stride[2], padding[2];
  // Between the weights of neighbouring rows, columns and filters.
  u64 weight_steps[3];
};

struct Local {
  const LocalArgs& args;
  const T *a = args.a, *b = args.b, *bias = nullptr;
  const Index column_stride = 1;
  const u32 taps = u32(args.kernel[0] * args.kernel[1]);

  DEV Index input_sample(u32 n) const { return n * Index(args.input_size[0] * args.input_size[1] * args.channels); }
  DEV Index output_sample(u32 n) const { return n * Index(args.output_size[0] * args.output_size[1] * args.filters); }
  DEV Index outputs_at(u64 row, u64 column) const { return Index((row * args.output_size[1] + column) * args.filters); }
  DEV Index weights_at(u64 row, u64 column) const { return Index(row * args.weight_steps[0] + column * args.weight_steps[1]); }
};

// The passes whose slices are the output's positions.
struct AtPosition : Local {
  const u32 down, along;

  DEV AtPosition(const LocalArgs& args, const Place& place)
      : Local{args}, down(place.slice / u32(args.output_size[1])), along(place.slice % u32(args.output_size[1])) {}

  // Where in a sample weight `k` of a filter applies. Places in the padding wrap to large numbers.
  DEV Element in_window(u32 k) const {
    const u32 tap = k % taps, width = u32(args.kernel[1]);
    const u64 h = down * args.stride[0] + tap / width - args.padding[0];
    const u64 w = along * args.stride[1] + tap % width - args.padding[1];
    return {Index((h * args.input_size[1] + w) * args.channels + k / taps),
            h < args.input_size[0] && w < args.input_size[1]};
  }
};

// Rows are samples, columns are filters, and terms the weights of a filter.
struct Forward : AtPosition {
  static constexpr bool A_ALONG_DEPTH = true, B_ALONG_DEPTH = true;
  const u32 depth = u32(args.channels) * taps;

  struct Term {
    Element input;
    Index weight;
  };

  using AtPosition::AtPosition;
  DEV Index row(u32 m) const { return input_sample(m); }
  DEV Index column(u32 n) const { return weights_at(down, along) + n * Index(args.weight_steps[2]); }
  DEV Term term(u32 k) const { return {in_window(k), k}; }
  DEV Element in_a(Index sample, const Term& term) const { return {sample + term.input.offset, term.input.present}; }
  DEV Element in_b(Index filter, const Term& term) const { return {filter + term.weight, true}; }
  DEV T* output(u32 m) const { return args.result + output_sample(m) + outputs_at(down, along); }
};

// Rows are filters, columns the weights of a filter, and terms are samples. `a` is the output's
// gradient, and `b` the input.
struct WeightGradient : AtPosition {
  static constexpr bool A_ALONG_DEPTH = false, B_ALONG_DEPTH = false;
  const u32 depth = u32(args.batch);

  using AtPosition::AtPosition;
  DEV Index row(u32 m) const { return outputs_at(down, along) + m; }
  DEV Element column(u32 n) const { return in_window(n); }
  DEV u32 term(u32 k) const { return k; }
  DEV Element in_a(Index filter, u32 sample) const { return {output_sample(sample) + filter, true}; }
  DEV Element in_b(const Element& tap, u32 sample) const { return {input_sample(sample) + tap.offset, tap.present}; }
  DEV T* output(u32 m) const { return args.result + weights_at(down, along) + m * args.weight_steps[2]; }
};

// Along one axis, the output positions whose windows hold a place of the padded input.
struct Covering {
  u64 place, first;
  u32 count;

  DEV Covering(const LocalArgs& args, int axis, u32 index) : place(index + args.padding[axis]) {
    const u64 kernel = args.kernel[axis], stride = args.stride[axis];
    const u64 end = least(place / stride + 1, args.output_size[axis]);
    first = place < kernel ? 0 : (place - kernel) / stride + 1;
    count = end > first ? u32(end - first) : 0;
  }
};

// Slices are the input's pixels, so that each sum has one owner. Rows are samples, columns are
// channels, and terms are (covering position, filter).
struct InputGradient : Local {
  static constexpr bool A_ALONG_DEPTH = true, B_ALONG_DEPTH = false;
  const u32 pixel;
  const Covering down, along;
  const u32 depth = down.count * along.count * u32(args.filters);

  struct Term {
    Index gradient, weight;
  };

  DEV InputGradient(const LocalArgs& args, const Place& place)
      : Local{args},
        pixel(place.slice),
        down(args, 0, pixel / u32(args.input_size[1])),
        along(args, 1, pixel % u32(args.input_size[1])) {}

  DEV Index row(u32 m) const { return output_sample(m); }
  DEV Index column(u32 n) const { return Index(n) * taps; }

  DEV Term term(u32 k) const {
    const u32 filter = k % u32(args.filters), position = k / u32(args.filters);
    const u64 r = down.first + position / along.count, s = along.first + position % along.count;
    const u64 tap = (down.place - r * args.stride[0]) * args.kernel[1] + along.place - s * args.stride[1];
    return {outputs_at(r, s) + filter, weights_at(r, s) + Index(filter * args.weight_steps[2] + tap)};
  }

  DEV Element in_a(Index sample, const Term& term) const { return {sample + term.gradient, true}; }
  DEV Element in_b(Index channel, const Term& term) const { return {channel + term.weight, true}; }
  DEV T* output(u32 m) const { return args.result + input_sample(m) + pixel * args.channels; }
};

DEV void local_forward(const LocalArgs& args) { multiply<Forward>(args); }
DEV void local_input_grad(const LocalArgs& args) { multiply<InputGradient>(args); }
DEV void local_weight_grad(const LocalArgs& args) { multiply<WeightGradient>(args); }
