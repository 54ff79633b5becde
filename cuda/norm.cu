// The per-channel sums of batch normalisation, over channels-last rows. Defines: T; the type that
// activations are STORED in; VEC channels per output of the fold.
//
// They are taken in double precision about a center, so that a large mean costs no digits.
#include "fold.cuh"
#include "formulas.cuh"

typedef Pack<T, VEC> Vector;

struct ChannelSums {
  struct State {
    double plain[VEC], product[VEC];
  };
  static DEV State identity() { return {}; }
  static DEV State combine(State a, const State& b) {
    UNROLL for (int i = 0; i < VEC; ++i) a.plain[i] += b.plain[i], a.product[i] += b.product[i];
    return a;
  }

  const i64 channel, channels;

  DEV ChannelSums(const FoldPlan& plan, i64 output)
      : channel(output * VEC), channels(plan.outputs * VEC) {}

  DEV i64 locate(i64 row) const { return row * channels + channel; }
};

struct StatisticsArgs {
  FoldPlan plan;
  const STORED* input;
  T *mean, *inv_std, *running_mean, *running_variance;
  double count, eps, momentum;
};

struct Statistics : ChannelSums {
  const StatisticsArgs& args;
  const Pack<double, VEC> center = load_as<double, VEC>(args.input + channel);

  DEV Statistics(const StatisticsArgs& args, i64 output)
      : ChannelSums(args.plan, output), args(args) {}

  DEV State read(i64 at, i64) const {
    const Vector x = load_as<T, VEC>(args.input + at);
    State terms;
    UNROLL for (int i = 0; i < VEC; ++i) {
      terms.plain[i] = x[i] - center[i];
      terms.product[i] = terms.plain[i] * terms.plain[i];
    }
    return terms;
  }

  DEV void blend(T* running, int i, double value) const {
    if (running)
      running[channel + i] = T((1 - args.momentum) * running[channel + i] + args.momentum * value);
  }

  DEV void finish(const State& sums) const {
    UNROLL for (int i = 0; i < VEC; ++i) {
      const double shift = sums.plain[i] / args.count;
      const double excess = sums.product[i] - sums.plain[i] * shift;
      const double spread = excess < 0 ? 0 : excess;
      args.mean[channel + i] = T(center[i] + shift);
      args.inv_std[channel + i] = T(1 / sqrt(spread / args.count + args.eps));
      blend(args.running_mean, i, center[i] + shift);
      blend(args.running_variance, i, spread / (args.count - 1));
    }
  }
};

DEV void batch_statistics(const StatisticsArgs& args) { fold<Statistics, 16 * VEC>(args); }

struct NormSumsArgs {
  FoldPlan plan;
  const STORED *input, *grad_output;
  const T *mean, *inv_std, *weight, *bias;
  T *grad_weight, *grad_bias;
  double low, high;
};

struct NormSums : ChannelSums {
  const NormSumsArgs& args;
  const Vector mean = own(args.mean, 0), inv_std = own(args.inv_std, 1);
  const Vector weight = own(args.weight, 1), bias = own(args.bias, 0);

  DEV NormSums(const NormSumsArgs& args, i64 output) : ChannelSums(args.plan, output), args(args) {}

  DEV Vector own(const T* per_channel, T absent) const {
    Vector values;
    UNROLL for (int i = 0; i < VEC; ++i)
      values[i] = per_channel ? per_channel[channel + i] : absent;
    return values;
  }

  DEV State read(i64 at, i64) const {
    const Vector x = load_as<T, VEC>(args.input + at), g = load_as<T, VEC>(args.grad_output + at);
    State terms;
    UNROLL for (int i = 0; i < VEC; ++i) {
      const T y = formulas::normalized<STORED>(x[i], mean[i], inv_std[i], weight[i], bias[i]);
      terms.plain[i] = formulas::gated(g[i], y, T(args.low), T(args.high));
      terms.product[i] = terms.plain[i] * (x[i] - double(mean[i]));
    }
    return terms;
  }

  DEV void finish(const State& sums) const {
    UNROLL for (int i = 0; i < VEC; ++i) {
      args.grad_weight[channel + i] = T(sums.product[i] * inv_std[i]);
      args.grad_bias[channel + i] = T(sums.plain[i]);
    }
  }
};

DEV void batch_norm_sums(const NormSumsArgs& args) { fold<NormSums, 16 * VEC>(args); }
