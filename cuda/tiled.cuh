// The engine of product.cuh for ordinary cores, in the full precision of T. Blocks have 256
// threads, and chunks at most four elements.
#pragma once
#include "product.cuh"

// The widest tile has no registers for more terms in transit.
constexpr int STEP = BN > 64 ? 8 : 16;
// A thread sums TM x TN results.
constexpr int TN = BN > 64 ? 8 : 4, THREADS_N = BN / TN, TM = BM * THREADS_N / THREADS;

// One step of an operand on its way through registers to shared memory. A line is a row of A or a
// column of B. A thread moves COUNT chunks, which start at the same term.
template <int LINES, int CHUNK, bool ALONG_DEPTH>
struct Transit {
  typedef T Tile[STEP][LINES + 4];
  // The threads that read neighbouring chunks, and the lines that the block reads at once.
  static constexpr int NEAR = ALONG_DEPTH ? STEP / CHUNK : THREADS / STEP, SWEEP = THREADS / STEP * CHUNK;
  static constexpr int COUNT = ceil_div(LINES, SWEEP);
  Pack<STORED, CHUNK> chunks[COUNT];

  static DEV int term() { return ALONG_DEPTH ? threadIdx.x % NEAR * CHUNK : threadIdx.x / NEAR; }
  static DEV int line(int i) { return SWEEP * i + (ALONG_DEPTH ? threadIdx.x / NEAR : threadIdx.x % NEAR * CHUNK); }
  static DEV bool has_line(int i) { return LINES >= SWEEP || line(i) < LINES; }

  // Lines past the end repeat the last ones, and are not stored.
  static DEV u32 global_line(int i, u32 first, u32 count) {
    return least(first + line(i), count - (ALONG_DEPTH ? 1 : CHUNK));
  }

  template <class Locate>
  DEV void fetch(const STORED* source, bool in_range, Locate locate) {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      const Element element = locate(i);
      chunks[i] = {};
      if (in_range && has_line(i) && element.present) chunks[i] = load<CHUNK>(source + element.offset);
    }
  }

  DEV void deposit(Tile& tile) const {
    UNROLL for (int i = 0; i < COUNT; ++i) {
      if (!has_line(i)) continue;
      if constexpr (!ALONG_DEPTH) store_as(&tile[term()][line(i)], chunks[i]);
      else UNROLL for (int j = 0; j < CHUNK; ++j) tile[term() + j][line(i)] = T(chunks[i][j]);
    }
  }
};

// The COUNT lines that a thread multiplies. They come in runs of up to four, half a tile apart, so
// that neighbouring threads read neighbouring runs.
template <int LINES, int COUNT>
struct OwnLines {
  static constexpr int RUN = least(COUNT, 4);
  const int owner;

  DEV int operator[](int i) const { return owner * RUN + i / RUN * (LINES / 2) + i % RUN; }

  DEV void read(T (&values)[COUNT], const T* term) const {
    UNROLL for (int i = 0; i < COUNT; i += RUN) {
      const Pack<T, RUN> run = load<RUN>(term + (*this)[i]);
      UNROLL for (int j = 0; j < RUN; ++j) values[i + j] = run[j];
    }
  }
};

template <class Problem, class Args>
DEV void multiply(const Args& args) {
  typedef Transit<BM, A_CHUNK, Problem::A_ALONG_DEPTH> A;
  typedef Transit<BN, B_CHUNK, Problem::B_ALONG_DEPTH> B;
  alignas(16) __shared__ typename A::Tile a_tiles[2];
  alignas(16) __shared__ typename B::Tile b_tiles[2];
  const ProductPlan& plan = args.plan;
  const Place place(plan);
  const Problem problem(args, place);
  const Terms terms(plan, place, problem.depth);

  A a;
  B b;
  decltype(problem.row(0)) rows[A::COUNT];
  decltype(problem.column(0)) columns[B::COUNT];
  UNROLL for (int i = 0; i < A::COUNT; ++i) rows[i] = problem.row(A::global_line(i, place.row, plan.rows));
  UNROLL for (int i = 0; i < B::COUNT; ++i)
    columns[i] = problem.column(B::global_line(i, place.column, plan.columns));
  auto fetch = [&](u32 k) {
    const auto a_term = problem.term(k + a.term()), b_term = problem.term(k + b.term());
    a.fetch(problem.a, k + a.term() < terms.end,
            [&](int i) { return problem.in_a(rows[i], a_term); });
    b.fetch(problem.b, k + b.term() < terms.end,
            [&](int i) { return problem.in_b(columns[i], b_term); });
  };

  // Shared memory serves a wide load twice as fast if threads share it in pairs.
  const int pair = threadIdx.x / 2;
  const OwnLines<BM, TM> m = {pair / THREADS_N * 2 + int(threadIdx.x % 2)};
  const OwnLines<BN, TN> n = {pair % THREADS_N};
  T sums[TM][TN] = {};
  if (terms.start < terms.end) fetch(terms.start);
  NO_UNROLL for (u32 k = terms.start, side = 0; k < terms.end; k += STEP, side ^= 1) {
    a.deposit(a_tiles[side]);
    b.deposit(b_tiles[side]);
    __syncthreads();
    if (k + STEP < terms.end) fetch(k + STEP);
    UNROLL for (int term = 0; term < STEP; ++term) {
      T left[TM], right[TN];
      m.read(left, a_tiles[side][term]);
      n.read(right, b_tiles[side][term]);
      UNROLL for (int i = 0; i < TM; ++i)
        UNROLL for (int j = 0; j < TN; ++j) sums[i][j] = fma(left[i], right[j], sums[i][j]);
    }
  }

  UNROLL for (int i = 0; i < TM; ++i) {
    Result* output = place.row + m[i] < plan.rows ? problem.output(place.row + m[i]) : nullptr;
    if (!output) continue;
    UNROLL for (int j = 0; j < TN; j += 2)
      store_pair(problem, output, place.column + n[j], plan.columns, {{sums[i][j], sums[i][j + 1]}});
  }
}
