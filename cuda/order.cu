// Running sums, sorting and reversal along contiguous rows. Defines: the stored type IN, and T to compute in.
#include "common.cuh"

// Rows are cut into segments, one per thread. A first pass writes their `totals`. A second gets the
// running sums of those as `before`, unless a row is one segment, and writes the `output`.
struct CumsumArgs {
  const IN* input;
  const T* before;
  T* totals;
  IN* output;
  i64 count, length, span;
  Divider segments;
};

DEV void cumsum(const CumsumArgs& args) {
  const i64 thread = thread_index();
  if (thread >= args.count) return;
  i64 row = thread;
  const i64 start = args.segments.split(row) * args.span;
  T total = args.before && start > 0 ? args.before[thread - 1] : 0;
  const i64 end = row * args.length + least(start + args.span, args.length);
  for (i64 i = row * args.length + start; i < end; ++i) {
    total += convert<T>(args.input[i]);
    if (args.output) args.output[i] = convert<IN>(total);
  }
  if (args.totals) args.totals[thread] = total;
}

// `from` holds positions in sorted runs of `width`, a power of two. Null stands for 0, 1, 2...
struct MergeArgs {
  const IN* input;
  const i64* from;
  i64* to;
  i64 count, width, descending;
  Divider length;
};

// One round of a stable merge sort: each element finds its rank in the neighbouring run.
DEV void merge_runs(const MergeArgs& args) {
  i64 row = thread_index();
  if (row >= args.count) return;
  const i64 place = args.length.split(row), length = args.length.divisor, base = row * length;
  auto position = [&](i64 at) { return args.from ? args.from[base + at] : at; };
  auto value = [&](i64 at) { return convert<T>(args.input[base + position(at)]); };
  auto less = [](T a, T b) { return a < b || (b != b && a == a); };
  auto precedes = [&](T a, T b) { return args.descending ? less(b, a) : less(a, b); };

  const T own = value(place);
  const bool second = place & args.width;
  const i64 other = least((place & -args.width) ^ args.width, length);
  i64 low = other, high = least(other + args.width, length);
  while (low < high) {
    const i64 middle = (low + high) / 2;
    const T rival = value(middle);
    if (second ? !precedes(own, rival) : precedes(rival, own)) low = middle + 1;
    else high = middle;
  }
  args.to[base + (place & ~args.width) + low - other] = position(place);
}

// Rows have `length` runs of elements, which change their order.
struct FlipArgs {
  const IN* input;
  IN* output;
  i64 count;
  Divider length, run;
};

DEV void flip(const FlipArgs& args) {
  i64 row = thread_index();
  if (row >= args.count) return;
  args.run.split(row);
  const i64 distance = args.length.divisor - 1 - 2 * args.length.split(row);
  args.output[thread_index()] = args.input[thread_index() + distance * args.run.divisor];
}
