// Layer normalisation of contiguous rows. Defines: those of rows.cuh.
#include "rows.cuh"

// `other` is the bias or the output's gradient, and `result` the output or the input's gradient.
struct LayerArgs {
  RowPlan plan;
  const T *input, *weight, *other;
  T *mean, *inv_std, *result;
  double eps;
};

DEV Vector by_column(const T* values, i64 column, T absent) {
  return values ? load<VEC>(values + column) : each([&] { return absent; });
}

DEV void layer_norm(const LayerArgs& args) {
  const Row row(args.plan);
  const auto average = [&](auto term) {
    return T(row.sum([&](i64 column) { return each(term, row.read(args.input, column)); }) / args.plan.length);
  };
  // The second pass takes out the rounding of the first, which would show in a row of nearly equal values.
  const T rough = average([](T x) { return x; }), mean = rough + average([&](T x) { return x - rough; });
  const T inv_std = 1 / sqrt(average([&](T x) { return (x - mean) * (x - mean); }) + T(args.eps));
  if (row.exists && row.lane == 0) args.mean[row.index] = mean, args.inv_std[row.index] = inv_std;
  row.for_each([&](i64 column) {
    row.write(args.result, column,
              each([&](T x, T weight, T bias) { return (x - mean) * inv_std * weight + bias; },
                   row.read(args.input, column), by_column(args.weight, column, 1), by_column(args.other, column, 0)));
  });
}

DEV void layer_norm_grad(const LayerArgs& args) {
  const Row row(args.plan);
  const i64 own = row.exists ? row.index : 0;
  const T mean = args.mean[own], inv_std = args.inv_std[own];
  // `element` takes the normalised input, and the gradient with respect to that.
  const auto apply = [&](auto element, i64 column) {
    return each([&](T x, T g, T weight) { return element((x - mean) * inv_std, g * weight); },
                row.read(args.input, column), row.read(args.other, column), by_column(args.weight, column, 1));
  };
  const auto average = [&](auto term) {
    return T(row.sum([&](i64 column) { return apply(term, column); }) / args.plan.length);
  };
  const T slope = average([](T x, T g) { return g * x; }), level = average([](T, T g) { return g; });
  const auto result = [&](T x, T g) { return (g - level - x * slope) * inv_std; };
  row.for_each([&](i64 column) { row.write(args.result, column, apply(result, column)); });
}
