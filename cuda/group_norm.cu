// The sums of group normalisation, over `[sample][position][group][member]`. Defines: T, and VEC,
// the members that are read at once.
//
// Moments are taken in double precision about a center, so that a large mean costs no digits.
#include "fold.cuh"

struct GroupArgs {
  FoldPlan plan;
  const T *input, *grad_output, *weight;
  // For each sample and group.
  T *mean, *inv_std;
  T *level, *slope;
  // `vectors` counts those of a group at one position.
  Divider positions, groups, vectors;
  double eps;

  DEV i64 channels() const { return groups.divisor * vectors.divisor * VEC; }
  DEV double count() const { return double(positions.divisor * vectors.divisor * VEC); }
};

// An output for each sample and group, whose items are its positions and vectors.
struct OverGroup {
  struct State {
    double plain, product;
  };
  static DEV State identity() { return {}; }
  static DEV State combine(State a, State b) { return {a.plain + b.plain, a.product + b.product}; }

  const GroupArgs& args;
  const i64 output;
  i64 first_channel, origin;

  DEV OverGroup(const GroupArgs& args, i64 output) : args(args), output(output) {
    i64 sample = output;
    first_channel = args.groups.split(sample) * args.vectors.divisor * VEC;
    origin = sample * args.positions.divisor * args.channels() + first_channel;
  }

  DEV i64 locate(i64 item) const {
    const i64 member = args.vectors.split(item) * VEC;
    return origin + item * args.channels() + member;
  }
};

struct Moments : OverGroup {
  const double center = args.input[origin];

  DEV Moments(const GroupArgs& args, i64 output) : OverGroup(args, output) {}

  DEV State read(i64 at, i64) const {
    const Pack<T, VEC> x = load<VEC>(args.input + at);
    State sums = {};
    UNROLL for (int i = 0; i < VEC; ++i) {
      const double distance = x[i] - center;
      sums = {sums.plain + distance, fma(distance, distance, sums.product)};
    }
    return sums;
  }

  DEV void finish(State sums) const {
    const double shift = sums.plain / args.count(), excess = sums.product - sums.plain * shift;
    args.mean[output] = T(center + shift);
    args.inv_std[output] = T(1 / sqrt((excess < 0 ? 0 : excess) / args.count() + args.eps));
  }
};

DEV void group_moments(const GroupArgs& args) { fold<Moments>(args); }

// The level and the slope that the statistics take out of the input's gradient.
struct Absorbed : OverGroup {
  const T mean = args.mean[output];

  DEV Absorbed(const GroupArgs& args, i64 output) : OverGroup(args, output) {}

  DEV State read(i64 at, i64 item) const {
    const Pack<T, VEC> x = load<VEC>(args.input + at), g = load<VEC>(args.grad_output + at);
    const i64 channel = first_channel + args.vectors.split(item) * VEC;
    T plain = 0, product = 0;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const T gradient = args.weight ? g[i] * args.weight[channel + i] : g[i];
      plain += gradient, product = fma(gradient, x[i] - mean, product);
    }
    return {plain, product};
  }

  DEV void finish(State sums) const {
    const double inv_std = args.inv_std[output];
    args.level[output] = T(sums.plain / args.count());
    args.slope[output] = T(sums.product * inv_std * inv_std / args.count());
  }
};

DEV void group_absorbed(const GroupArgs& args) { fold<Absorbed>(args); }
