// Response normalisation, with a thread per element. rust/src/cpu/response_norm.rs has the formulas.
// Defines: T, and BLOCKED for windows that are fixed runs.
#include "formulas.cuh"

// Arrays hold the height, then the width. The gradient's two kernels hand over `terms`.
struct ResponseNormArgs {
  const T *input, *gradient;
  T *terms, *result;
  i64 count, size;
  Divider inner, sides[2];
  // How far a window reaches back, and ahead.
  i64 reach[2][2];
  double offset, scale, power;
};

// The sum of `term` over the window of element `index`, or over those whose windows hold it.
template <class Term>
DEV T window_sum(const ResponseNormArgs& args, i64 index, bool mirrored, Term term) {
  i64 rest = args.inner.quotient(index), first[2], last[2];
  UNROLL for (int axis = 1; axis >= 0; --axis) {
    const i64 place = args.sides[axis].split(rest);
    const i64 back = BLOCKED ? place % args.size : least(place, args.reach[axis][mirrored]);
    const i64 ahead = BLOCKED ? args.size - 1 - back : args.reach[axis][!mirrored];
    first[axis] = -back, last[axis] = least(ahead, args.sides[axis].divisor - 1 - place);
  }
  T sum = 0;
  NO_UNROLL for (i64 h = first[0]; h <= last[0]; ++h)
    for (i64 w = first[1]; w <= last[1]; ++w)
      sum += term(index + (h * args.sides[1].divisor + w) * args.inner.divisor);
  return sum;
}

// The output or, given a gradient, that gradient's direct part and its `terms`.
DEV void response_norm(const ResponseNormArgs& args) {
  const i64 index = thread_index();
  if (index >= args.count) return;
  const T* x = args.input;
  const T base = T(args.offset) + T(args.scale) * window_sum(args, index, false, [&](i64 i) { return x[i] * x[i]; });
  const T value = (args.gradient ? args.gradient : x)[index] * formulas::pow(base, T(-args.power));
  args.result[index] = value;
  if (args.gradient) args.terms[index] = value * x[index] / base;
}

// Adds the part of the gradient that flows through the neighbours' sums.
DEV void response_norm_neighbours(const ResponseNormArgs& args) {
  const i64 index = thread_index();
  if (index >= args.count) return;
  const T sum = window_sum(args, index, true, [&](i64 i) { return args.terms[i]; });
  args.result[index] -= T(2 * args.scale * args.power) * args.input[index] * sum;
}
