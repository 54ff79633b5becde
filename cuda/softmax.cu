// Softmax over contiguous rows. Defines: T, STORED, and LOG for its logarithm.
#include "formulas.cuh"

// `lanes` threads share a row. The forward pass has no `gradient`.
struct SoftmaxArgs {
  const STORED *values, *gradient;
  STORED* result;
  i64 rows, length;
  u64 lanes;
};

// A thread's share of its row. Threads beyond the last row have none, but join the barriers.
struct Row {
  i64 first, end;
  u32 lanes;

  DEV Row(const SoftmaxArgs& args) : lanes(u32(args.lanes)) {
    const i64 row = i64(blockIdx.x) * (THREADS / lanes) + threadIdx.x / lanes;
    first = row * args.length + threadIdx.x % lanes;
    end = least(row + 1, args.rows) * args.length;
  }

  template <class Term>
  DEV T sum(Term term) const {
    double total = 0;
    for (i64 i = first; i < end; i += lanes) total += term(i);
    return combine_lanes(T(total), lanes, 1, [](T a, T b) { return a + b; });
  }
};

DEV void softmax(const SoftmaxArgs& args) {
  const Row row(args);
  const STORED* x = args.values;
  // A NaN that this drops still spoils the sum.
  auto larger = [](T a, T b) { return a > b ? a : b; };
  T peak = lowest<T>();
  for (i64 i = row.first; i < row.end; i += row.lanes) peak = larger(x[i], peak);
  peak = combine_lanes(peak, row.lanes, 1, larger);
  const T sum = row.sum([&](i64 i) { return formulas::exp(x[i] - peak); });
  const T scale = LOG ? formulas::log(sum) : 1 / sum;
  for (i64 i = row.first; i < row.end; i += row.lanes)
    args.result[i] = STORED(LOG ? x[i] - peak - scale : formulas::exp(x[i] - peak) * scale);
}

DEV void softmax_grad(const SoftmaxArgs& args) {
  const Row row(args);
  const STORED *y = args.values, *g = args.gradient;
  const T sum = row.sum([&](i64 i) { return LOG ? T(g[i]) : g[i] * y[i]; });
  for (i64 i = row.first; i < row.end; i += row.lanes)
    args.result[i] = STORED(LOG ? g[i] - formulas::exp(y[i]) * sum : y[i] * (g[i] - sum));
}
