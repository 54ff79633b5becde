// Matrix products whose operands are never built: C[row][column] = sum of A[row][k] * B[column][k].
//
// An engine, in tiled.cuh or tensor_core.cuh, computes a BM x BN tile per block. A problem tells it
// where the elements are. It is made from the kernel's arguments and the block's `Place`, and has
//   - `depth`, the number of terms, and `a` and `b`, the addresses that offsets count from;
//   - `row(m)`, `column(n)` and `term(k)`, which do the arithmetic that depends on one index alone;
//   - `in_a(row, term)` and `in_b(column, term)`, which give an `Element`;
//   - A_ALONG_DEPTH and B_ALONG_DEPTH: whether neighbours in memory differ in k, or in m and n;
//   - `output(m)`, the address of a row of C or null; `column_stride`; and `bias`, which may be
//   null.
//
// Defines: the type T to sum in, and the one that operands are STORED in; INDEX, an unsigned type
// whose arithmetic may wrap on the way to an offset; BM and BN; A_CHUNK and B_CHUNK, how many
// aligned neighbours are always present together, up to 16 bytes; PAIRS if two neighbouring columns
// can be stored at once. Results are rounded to STORED, unless they are PARTIAL.
#pragma once
#include "common.cuh"

typedef INDEX Index;
#if PARTIAL
typedef T Result;
#else
typedef STORED Result;
#endif

// An element that is not `present` is zero, and its offset means nothing.
struct Element {
  Index offset;
  bool present;
};

// Slices are independent products. Each split sums `span` terms, into an output of its own.
struct ProductPlan {
  u32 rows, columns, slices, span;
};

struct Place {
  u32 row, column, slice, split;

  // Blocks that read the same rows of A run at the same time.
  DEV Place(const ProductPlan& plan) {
    const u32 column_tiles = ceil_div<u32>(plan.columns, BN),
              row_tiles = ceil_div<u32>(plan.rows, BM);
    column = blockIdx.x % column_tiles * BN;
    slice = blockIdx.x / column_tiles % plan.slices;
    row = blockIdx.x / column_tiles / plan.slices % row_tiles * BM;
    split = blockIdx.x / column_tiles / plan.slices / row_tiles;
  }
};

// The terms that a block sums.
struct Terms {
  u32 start, end;

  DEV Terms(const ProductPlan& plan, const Place& place, u32 depth)
      : start(place.split * plan.span), end(least(depth, start + plan.span)) {}
};

template <class Problem>
DEV void store_pair(const Problem& problem, Result* output, u32 column, u32 columns,
                    Pack<T, 2> pair) {
  UNROLL for (int i = 0; i < 2; ++i) {
    if (column + (PAIRS ? 0 : i) >= columns) return;
    if (problem.bias) pair[i] += problem.bias[column + i];
    if (!PAIRS) output[(column + i) * problem.column_stride] = Result(pair[i]);
  }
  if (PAIRS) store_as(output + column, pair);
}
