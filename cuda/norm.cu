// The per-channel sums of batch normalisation, over channels-last rows. Defines: T.
//
// They are taken in double precision about a center, so that a large mean costs no digits.
#include "fold.cuh"
#include "formulas.cuh"

struct ChannelSums {
  struct State {
    double plain, product;
  };
  static DEV State identity() { return {0, 0}; }
  static DEV State combine(State a, State b) { return {a.plain + b.plain, a.product + b.product}; }

  const i64 channel, channels;
  const double center;

  DEV i64 locate(i64 row) const { return row * channels + channel; }
};

struct StatisticsArgs {
  FoldPlan plan;
  const T* input;
  T *mean, *inv_std, *running_mean, *running_variance;
  double count, eps, momentum;
};

struct Statistics : ChannelSums {
  const StatisticsArgs& args;

  DEV Statistics(const StatisticsArgs& args, i64 channel)
      : ChannelSums{channel, args.plan.outputs, args.input[channel]}, args(args) {}

  DEV State read(i64 at, i64) const {
    const double distance = args.input[at] - center;
    return {distance, distance * distance};
  }

  DEV void blend(T* running, double value) const {
    if (running)
      running[channel] = T((1 - args.momentum) * running[channel] + args.momentum * value);
  }

  DEV void finish(State sums) const {
    const double shift = sums.plain / args.count, excess = sums.product - sums.plain * shift;
    const double spread = excess < 0 ? 0 : excess;
    args.mean[channel] = T(center + shift);
    args.inv_std[channel] = T(1 / sqrt(spread / args.count + args.eps));
    blend(args.running_mean, center + shift);
    blend(args.running_variance, spread / (args.count - 1));
  }
};

DEV void batch_statistics(const StatisticsArgs& args) { fold<Statistics>(args); }

struct NormSumsArgs {
  FoldPlan plan;
  const T *input, *grad_output, *mean, *inv_std, *weight, *bias;
  T *grad_weight, *grad_bias;
  double low, high;
};

struct NormSums : ChannelSums {
  const NormSumsArgs& args;
  const T mean = args.mean[channel], inv_std = args.inv_std[channel];
  const T weight = args.weight ? args.weight[channel] : 1,
          bias = args.bias ? args.bias[channel] : 0;

  DEV NormSums(const NormSumsArgs& args, i64 channel)
      : ChannelSums{channel, args.plan.outputs, args.mean[channel]}, args(args) {}

  DEV State read(i64 at, i64) const {
    const T x = args.input[at], y = formulas::normalized(x, mean, inv_std, weight, bias);
    const double gradient = formulas::gated(args.grad_output[at], y, T(args.low), T(args.high));
    return {gradient, gradient * (x - center)};
  }

  DEV void finish(State sums) const {
    args.grad_weight[channel] = T(sums.product * inv_std);
    args.grad_bias[channel] = T(sums.plain);
  }
};

DEV void batch_norm_sums(const NormSumsArgs& args) { fold<NormSums>(args); }
