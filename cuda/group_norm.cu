// The sums of group normalisation, over `[sample][position][group][member]`. Defines: T.
//
// They are taken in double precision about a center, so that a large mean costs no digits.
#include "fold.cuh"

struct GroupArgs {
  FoldPlan plan;
  const T *input, *grad_output, *weight;
  // For each sample and group.
  T *mean, *inv_std;
  // Two results for each output of the fold.
  T *first, *second;
  Divider positions, groups, members;
  double eps;

  DEV i64 channels() const { return groups.divisor * members.divisor; }
  DEV double count() const { return double(positions.divisor * members.divisor); }
};

struct TwoSums {
  struct State {
    double plain, product;
  };
  static DEV State identity() { return {}; }
  static DEV State combine(State a, State b) { return {a.plain + b.plain, a.product + b.product}; }
};

// An output for each sample and group, whose items are its positions and members.
struct OverGroup : TwoSums {
  const GroupArgs& args;
  const i64 output;
  i64 first_channel, origin;

  DEV OverGroup(const GroupArgs& args, i64 output) : args(args), output(output) {
    i64 sample = output;
    first_channel = args.groups.split(sample) * args.members.divisor;
    origin = sample * args.positions.divisor * args.channels() + first_channel;
  }

  DEV i64 locate(i64 item) const {
    const i64 member = args.members.split(item);
    return origin + item * args.channels() + member;
  }
};

struct Moments : OverGroup {
  const double center = args.input[origin];

  DEV Moments(const GroupArgs& args, i64 output) : OverGroup(args, output) {}

  DEV State read(i64 at, i64) const {
    const double distance = args.input[at] - center;
    return {distance, distance * distance};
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
  const double mean = args.mean[output];

  DEV Absorbed(const GroupArgs& args, i64 output) : OverGroup(args, output) {}

  DEV State read(i64 at, i64 item) const {
    const T weight = args.weight ? args.weight[first_channel + args.members.split(item)] : T(1);
    const double gradient = args.grad_output[at] * weight;
    return {gradient, gradient * (args.input[at] - mean)};
  }

  DEV void finish(State sums) const {
    const double inv_std = args.inv_std[output];
    args.first[output] = T(sums.plain / args.count());
    args.second[output] = T(sums.product * inv_std * inv_std / args.count());
  }
};

DEV void group_absorbed(const GroupArgs& args) { fold<Absorbed>(args); }

// The gradients of a channel's bias and weight. Its items are the samples and positions.
struct OverChannel : TwoSums {
  const GroupArgs& args;
  const i64 channel, group;

  DEV OverChannel(const GroupArgs& args, i64 output)
      : args(args), channel(output), group(args.members.quotient(output)) {}

  DEV i64 locate(i64 item) const { return item * args.channels() + channel; }

  DEV State read(i64 at, i64 item) const {
    const i64 own = args.positions.quotient(item) * args.groups.divisor + group;
    const double gradient = args.grad_output[at];
    return {gradient, gradient * (args.input[at] - double(args.mean[own])) * args.inv_std[own]};
  }

  DEV void finish(State sums) const {
    args.first[channel] = T(sums.plain);
    args.second[channel] = T(sums.product);
  }
};

DEV void group_affine_grad(const GroupArgs& args) { fold<OverChannel>(args); }
