// Softmax over contiguous rows. Defines: those of rows.cuh, and LOG for its logarithm.
#include "formulas.cuh"
#include "rows.cuh"

// The forward pass has no `gradient`.
struct SoftmaxArgs {
  RowPlan plan;
  const STORED *values, *gradient;
  STORED* result;
};

DEV void softmax(const SoftmaxArgs& args) {
  const Row row(args.plan);
  // A NaN that this drops still spoils the sum.
  const auto larger = [](T a, T b) { return a > b ? a : b; };
  T peak = lowest<T>();
  row.for_each([&](i64 column) {
    const Vector x = row.read(args.values, column);
    UNROLL for (int i = 0; i < VEC; ++i) peak = larger(x[i], peak);
  });
  peak = combine_lanes(peak, row.lanes, 1, larger);
  const auto power = [&](T x) { return formulas::exp(x - peak); };
  const T sum = T(row.sum([&](i64 column) { return each(power, row.read(args.values, column)); }));
  const T scale = LOG ? formulas::log(sum) : 1 / sum;
  const auto result = [&](T x) { return LOG ? x - peak - scale : power(x) * scale; };
  row.for_each([&](i64 column) { row.write(args.result, column, each(result, row.read(args.values, column))); });
}

DEV void softmax_grad(const SoftmaxArgs& args) {
  const Row row(args.plan);
  const auto apply = [&](auto element, i64 column) {
    return each(element, row.read(args.values, column), row.read(args.gradient, column));
  };
  const T sum = T(row.sum([&](i64 column) { return apply([](T y, T g) { return LOG ? g : g * y; }, column); }));
  const auto result = [&](T y, T g) { return LOG ? g - formulas::exp(y) * sum : y * (g - sum); };
  row.for_each([&](i64 column) { row.write(args.result, column, apply(result, column)); });
}
