// The engine of product.cuh for ordinary cores, in the full precision of T. Blocks have 256
// threads.
#pragma once
#include "product.cuh"

constexpr int STEP = 16;
constexpr int TN = 4, THREADS_N = BN / TN, TM = BM * THREADS_N / THREADS;

// One step of an operand on its way through registers to shared memory. A thread moves one term
// of every 16th line, where a line is a row of A or a column of B.
template <int LINES, bool ALONG_DEPTH>
struct Transit {
  static constexpr int COUNT = LINES / 16;
  T values[COUNT];

  static DEV int term() { return ALONG_DEPTH ? threadIdx.x % 16 : threadIdx.x / 16; }
  static DEV int line(int i) {
    return 16 * i + (ALONG_DEPTH ? threadIdx.x / 16 : threadIdx.x % 16);
  }

  template <class Locate>
  DEV void fetch(const STORED* source, bool in_range, Locate locate) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const Element element = locate(i);
      values[i] = in_range && element.present ? T(source[element.offset]) : T(0);
    }
  }

  DEV void deposit(T (&tile)[STEP][LINES + 4]) const {
    UNROLL for (int i = 0; i < COUNT; ++i) tile[term()][line(i)] = values[i];
  }
};

template <class Problem, class Args>
DEV void multiply(const Args& args) {
  alignas(16) __shared__ T a_tile[STEP][BM + 4];
  alignas(16) __shared__ T b_tile[STEP][BN + 4];
  const ProductPlan& plan = args.plan;
  const Place place(plan);
  const Problem problem(args, place);
  const Terms terms(plan, place, problem.depth);

  // Lines past the end repeat the last one, and are not stored.
  Transit<BM, Problem::A_ALONG_DEPTH> a;
  Transit<BN, Problem::B_ALONG_DEPTH> b;
  decltype(problem.row(0)) rows[BM / 16];
  decltype(problem.column(0)) columns[BN / 16];
  UNROLL for (int i = 0; i < BM / 16; ++i)
    rows[i] = problem.row(least(place.row + a.line(i), plan.rows - 1));
  UNROLL for (int i = 0; i < BN / 16; ++i)
    columns[i] = problem.column(least(place.column + b.line(i), plan.columns - 1));
  auto fetch = [&](u32 k) {
    const auto a_term = problem.term(k + a.term()), b_term = problem.term(k + b.term());
    a.fetch(problem.a, k + a.term() < terms.end,
            [&](int i) { return problem.in_a(rows[i], a_term); });
    b.fetch(problem.b, k + b.term() < terms.end,
            [&](int i) { return problem.in_b(columns[i], b_term); });
  };

  const int m = threadIdx.x / THREADS_N * TM, n = threadIdx.x % THREADS_N * TN;
  T sums[TM][TN] = {};
  if (terms.start < terms.end) fetch(terms.start);
  NO_UNROLL for (u32 k = terms.start; k < terms.end; k += STEP) {
    __syncthreads();
    a.deposit(a_tile);
    b.deposit(b_tile);
    __syncthreads();
    if (k + STEP < terms.end) fetch(k + STEP);
    UNROLL for (int term = 0; term < STEP; ++term) {
      const Pack<T, TM> left = load<TM>(&a_tile[term][m]);
      const Pack<T, TN> right = load<TN>(&b_tile[term][n]);
      UNROLL for (int i = 0; i < TM; ++i)
        UNROLL for (int j = 0; j < TN; ++j) sums[i][j] = fma(left[i], right[j], sums[i][j]);
    }
  }

  UNROLL for (int i = 0; i < TM; ++i) {
    Result* output = place.row + m + i < plan.rows ? problem.output(place.row + m + i) : nullptr;
    UNROLL for (int j = 0; j < TN; ++j) {
      const u32 column = place.column + n + j;
      if (output && column < plan.columns)
        output[column * problem.column_stride] =
            Result(sums[i][j] + (problem.bias ? T(problem.bias[column]) : 0));
    }
  }
}
