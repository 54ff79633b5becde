// The gradients of a group norm's weight and bias. Rows are the samples and their positions.
// Defines: those of channels.cuh, and ONE_GROUP if every vector lies within a group.
#include "channels.cuh"

struct GroupAffineArgs {
  ChannelPlan plan;
  const T *input, *grad_output, *mean, *inv_std;
  T *grad_weight, *grad_bias;
  // The elements of a sample, and the channels of a group.
  Divider sample, members;
  i64 groups;
};

struct AffineSums {
  static constexpr int SUMS = 2, GROUPS = ONE_GROUP ? 1 : VEC;
  const GroupAffineArgs& args;
  Pack<u32, GROUPS> groups;
  Pack<T, VEC> plain = {}, products = {};

  struct Operands {
    Pack<T, VEC> input, gradient;
    Pack<T, GROUPS> mean, inv_std;
  };

  DEV AffineSums(const GroupAffineArgs& args, const Column& column) : args(args) {
    UNROLL for (int i = 0; i < GROUPS; ++i) groups[i] = u32(args.members.quotient(column.channel + i));
  }

  DEV Operands fetch(i64 at) const {
    Operands row = {load<VEC>(args.input + at), load<VEC>(args.grad_output + at)};
    const i64 first = args.sample.quotient(at) * args.groups;
    UNROLL for (int i = 0; i < GROUPS; ++i)
      row.mean[i] = args.mean[first + groups[i]], row.inv_std[i] = args.inv_std[first + groups[i]];
    return row;
  }

  DEV void add(const Operands& row) {
    UNROLL for (int i = 0; i < VEC; ++i) {
      const T normalized = (row.input[i] - row.mean[i % GROUPS]) * row.inv_std[i % GROUPS];
      plain[i] += row.gradient[i], products[i] = fma(row.gradient[i], normalized, products[i]);
    }
  }

  DEV Totals<2> totals(int i) const { return {{plain[i], products[i]}}; }

  static DEV void finish(const GroupAffineArgs& args, i64 channel, const Totals<2>& sums) {
    args.grad_bias[channel] = T(sums.of[0]), args.grad_weight[channel] = T(sums.of[1]);
  }
};

DEV void group_affine_grad(const GroupAffineArgs& args) { sum_channels<AffineSums>(args); }
