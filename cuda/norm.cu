// Batch normalisation of channels-last rows. Defines: T; the type that activations are STORED in;
// VEC; EXTRA, which adds a residual to the output, or the batch's share to the gradient; and perhaps
// the parameters and the bodies of an ACTIVATION and its GRADIENT.
#include "channels.cuh"
#include "formulas.cuh"

namespace formulas {
#ifdef ACTIVATION
DEV T activation ACTIVATION
DEV T gradient GRADIENT
#else
DEV T activation(T x, T, T) { return x; }
DEV T gradient(T g, T, T, T) { return g; }
#endif
}  // namespace formulas

typedef Pack<T, VEC> Vector;
typedef Pack<STORED, VEC> Stored;

struct StatisticsArgs {
  ChannelPlan plan;
  const STORED* input;
  T *mean, *inv_std, *running_mean, *running_variance;
  double eps, momentum;
};

// Sums are taken about a center, so that a large mean costs no digits. A run's is its own first
// value, which makes an outlier spoil no other run. The totals' is the first row.
struct Statistics {
  static constexpr int SUMS = 2;
  const STORED* input;
  const Stored first_row, center;
  Vector plain = {}, squares = {};
  int count = 0;

  DEV Statistics(const StatisticsArgs& args, const Column& column)
      : input(args.input), first_row(fetch(column.channel)), center(fetch(column.first_offset<true>())) {}

  DEV Stored fetch(i64 at) const { return load<VEC>(input + at); }

  DEV void add(const Stored& x) {
    UNROLL for (int i = 0; i < VEC; ++i) {
      const T distance = T(x[i]) - T(center[i]);
      plain[i] += distance, squares[i] = fma(distance, distance, squares[i]);
    }
    ++count;
  }

  DEV Totals<2> totals(int i) const {
    const double shift = double(T(center[i])) - T(first_row[i]), sum = plain[i] + count * shift;
    return {{sum, squares[i] + shift * (plain[i] + sum)}};
  }

  static DEV void finish(const StatisticsArgs& args, i64 channel, const Totals<2>& sums) {
    const double count = double(args.plan.rows), shift = sums.of[0] / count;
    const double mean = T(args.input[channel]) + shift, excess = sums.of[1] - sums.of[0] * shift;
    const double spread = excess < 0 ? 0 : excess;
    const auto blend = [&](T* running, double value) {
      if (running) running[channel] = T((1 - args.momentum) * running[channel] + args.momentum * value);
    };
    args.mean[channel] = T(mean);
    args.inv_std[channel] = T(1 / sqrt(spread / count + args.eps));
    blend(args.running_mean, mean);
    blend(args.running_variance, spread / (count - 1));
  }
};

DEV void batch_statistics(const StatisticsArgs& args) { sum_channels<Statistics>(args); }

// `other` is the residual or the output's gradient. `numbers` are the activation's.
struct NormArgs {
  ChannelPlan plan;
  const STORED *input, *other;
  STORED* output;
  const T *mean, *inv_std, *weight, *bias;
  T *grad_weight, *grad_bias;
  double numbers[2];
};

struct Operands {
  Stored input, other;
};

// Rounds a value in between, so that fusing what follows changes no bit.
DEV Vector as_stored(const Vector& values) { return convert_all<T>(convert_all<STORED>(values)); }

// The norm and the activation after it, for one thread's channels.
struct Norm {
  const NormArgs& args;
  const Vector mean, bias;
  Vector scale;
  const T first = T(args.numbers[0]), second = T(args.numbers[1]);

  DEV Norm(const NormArgs& args, const Column& column)
      : args(args), mean(column.own(args.mean)), bias(column.own(args.bias)),
        scale(column.own(args.inv_std)) {
    const Vector weight = column.own(args.weight, T(1));
    UNROLL for (int i = 0; i < VEC; ++i) scale[i] *= weight[i];
  }

  DEV Operands fetch(i64 at) const { return {load<VEC>(args.input + at), load<VEC>(args.other + at)}; }

  DEV Vector normalized(const Stored& x) const {
    Vector y;
    UNROLL for (int i = 0; i < VEC; ++i) y[i] = (T(x[i]) - mean[i]) * scale[i] + bias[i];
    return as_stored(y);
  }

  DEV T activated(T y) const { return formulas::activation(y, first, second); }

  DEV Vector inner_gradient(const Operands& row) const {
    const Vector y = normalized(row.input);
    Vector gradient = convert_all<T>(row.other);
    UNROLL for (int i = 0; i < VEC; ++i) gradient[i] = formulas::gradient(gradient[i], y[i], first, second);
    return as_stored(gradient);
  }
};

DEV void batch_norm(const NormArgs& args) {
  const Column column(args.plan);
  const Norm norm(args, column);
  column.for_each_row<false>(
      [&](i64 at) { return EXTRA ? norm.fetch(at) : Operands{load<VEC>(args.input + at)}; },
      [&](const Operands& row, i64 at) {
        Vector y = norm.normalized(row.input);
        UNROLL for (int i = 0; i < VEC; ++i) y[i] = norm.activated(EXTRA ? y[i] + T(row.other[i]) : y[i]);
        store_as(args.output + at, y);
      });
}

struct GradientSums : Norm {
  static constexpr int SUMS = 2;
  Vector plain = {}, products = {};

  DEV GradientSums(const NormArgs& args, const Column& column) : Norm(args, column) {}

  DEV void add(const Operands& row) {
    const Vector gradient = inner_gradient(row);
    UNROLL for (int i = 0; i < VEC; ++i)
      plain[i] += gradient[i], products[i] = fma(gradient[i], T(row.input[i]) - mean[i], products[i]);
  }

  DEV Totals<2> totals(int i) const { return {{plain[i], products[i]}}; }

  static DEV void finish(const NormArgs& args, i64 channel, const Totals<2>& sums) {
    args.grad_bias[channel] = T(sums.of[0]);
    args.grad_weight[channel] = T(sums.of[1] * args.inv_std[channel]);
  }
};

DEV void batch_norm_sums(const NormArgs& args) { sum_channels<GradientSums>(args); }

DEV void batch_norm_grad(const NormArgs& args) {
  const Column column(args.plan);
  const Norm norm(args, column);
  const Vector inv_std = column.own(args.inv_std);
  const T share = 1 / T(args.plan.rows);
  Vector level = column.own<T>(args.grad_bias), slope = column.own<T>(args.grad_weight);
  UNROLL for (int i = 0; i < VEC; ++i) level[i] *= share, slope[i] *= inv_std[i] * share;
  column.for_each_row<false>(
      [&](i64 at) { return norm.fetch(at); },
      [&](const Operands& row, i64 at) {
        Vector results = norm.inner_gradient(row);
        UNROLL for (int i = 0; i < VEC; ++i) {
          const T absorbed = EXTRA ? fma(T(row.input[i]) - norm.mean[i], slope[i], level[i]) : 0;
          results[i] = (results[i] - absorbed) * norm.scale[i];
        }
        store_as(args.output + at, results);
      });
}
