// Passes along the contiguous rows of a matrix. A block's rows stay in the first-level cache from one
// pass to the next. Defines: T, the type that elements are STORED in, and VEC of them for each load.
#pragma once
#include "common.cuh"

typedef Pack<T, VEC> Vector;

// `lanes` threads share a row.
struct RowPlan {
  i64 rows, length;
  u64 lanes;
};

// A thread's share of its row. Threads beyond the last row have none, but join the barriers.
struct Row {
  const u32 lanes, lane;
  const i64 index;
  const bool exists;
  const i64 start, end;

  DEV explicit Row(const RowPlan& plan)
      : lanes(u32(plan.lanes)), lane(threadIdx.x % lanes),
        index(i64(blockIdx.x) * (THREADS / lanes) + threadIdx.x / lanes), exists(index < plan.rows),
        start(exists ? index * plan.length : 0), end(exists ? plan.length : 0) {}

  DEV Vector read(const STORED* matrix, i64 column) const { return load_as<T, VEC>(matrix + start + column); }
  DEV void write(STORED* matrix, i64 column, const Vector& values) const {
    store_as(matrix + start + column, values);
  }

  // Calls `visit(column)` for the first column of each of this thread's vectors.
  template <class Visit>
  DEV void for_each(Visit visit) const {
    for (i64 column = lane * VEC; column < end; column += lanes * VEC) visit(column);
  }

  // Of the terms that `terms(column)` gives for each vector.
  template <class Terms>
  DEV double sum(Terms terms) const {
    double total = 0;
    for_each([&](i64 column) {
      const Vector values = terms(column);
      T part = values[0];
      UNROLL for (int i = 1; i < VEC; ++i) part += values[i];
      total += part;
    });
    return combine_lanes(total, lanes, 1, [](double a, double b) { return a + b; });
  }
};

// The vector of `element(a[i], b[i], ...)`.
template <class Element, class... Vectors>
DEV Vector each(Element element, const Vectors&... vectors) {
  Vector results;
  UNROLL for (int i = 0; i < VEC; ++i) results[i] = element(vectors[i]...);
  return results;
}
