// The sum of each column of dense matrices, such as a bias's gradient or a global pool. Defines: T,
// the type that the matrices are STORED in, VEC, and the type OUT of the sums.
#include "channels.cuh"

struct ColumnSumsArgs {
  ChannelPlan plan;
  Loops<1> places;
  const STORED* input;
  OUT* output;
};

struct ColumnSums {
  static constexpr int SUMS = 1;
  const STORED* input;
  Pack<T, VEC> sums = {};

  DEV ColumnSums(const ColumnSumsArgs& args, const Column&) : input(args.input) {}
  DEV Pack<STORED, VEC> fetch(i64 at) const { return load<VEC>(input + at); }
  DEV Totals<1> totals(int i) const { return {{sums[i]}}; }

  DEV void add(const Pack<STORED, VEC>& row) {
    UNROLL for (int i = 0; i < VEC; ++i) sums[i] += T(row[i]);
  }

  static DEV void finish(const ColumnSumsArgs& args, i64 channel, const Totals<1>& total) {
    args.output[args.places.offsets(channel).of[0]] = convert<OUT>(T(total.of[0]));
  }
};

DEV void column_sums(const ColumnSumsArgs& args) { sum_channels<ColumnSums>(args); }
