// The engine of product.cuh for the tensor cores of sm_80 and later, which take bf16 as it is and
// floats as TF32. Blocks have four warps.
//
// Defines: STAGES of shared memory.
#pragma once
#include "product.cuh"

constexpr bool HALVES = same<STORED, bf16>;
// The terms in 16 bytes. An instruction multiplies two such units, and a step has eight.
constexpr int UNIT = 16 / sizeof(STORED), STEP = 8 * UNIT;
constexpr int WARPS_N = BN > 64 ? 2 : 1, WM = BM * WARPS_N / 4, WN = BN / WARPS_N;
// Narrow tiles do little arithmetic per load, and gain from finding overlapping windows in L1.
constexpr bool CACHED = BN <= 32;

// One step of an operand in shared memory. A line is a row of A or a column of B. Eight threads
// copy neighbouring chunks of global memory; each pairs up LINE_COUNT lines and TERM_COUNT terms.
template <int LINES, int CHUNK, bool ALONG_DEPTH>
struct SharedTile {
  // Tiles are [line][term] with swizzled chunks, or [term][line] with padding. Either way the
  // fragments are read without bank conflicts.
  static constexpr int PITCH = LINES + 8, SIZE = STEP * (ALONG_DEPTH ? LINES : PITCH);
  static constexpr int LINE_COUNT = ALONG_DEPTH ? LINES / 16 : ceil_div(LINES, 8 * CHUNK);
  static constexpr int TERM_COUNT = ALONG_DEPTH ? STEP / (8 * CHUNK) : STEP / 16;

  static DEV int near(int i) { return (threadIdx.x % 8 + 8 * i) * CHUNK; }
  static DEV int far(int i) { return threadIdx.x / 8 + 16 * i; }
  static DEV int line(int i) { return ALONG_DEPTH ? far(i) : near(i); }
  static DEV int term(int i) { return ALONG_DEPTH ? near(i) : far(i); }

  static DEV int index(int line, int term) {
    return ALONG_DEPTH ? line * STEP + (term ^ (line % 8 * UNIT)) : term * PITCH + line;
  }

  // Lines past the end repeat the last ones, and are not stored.
  static DEV u32 global_line(int i, u32 first, u32 count) {
    return least(first + line(i), count - (ALONG_DEPTH ? 1 : CHUNK));
  }

  // No asynchronous copy is as small as one bf16. The barrier before its step covers this one too.
  static DEV void copy(STORED* to, const STORED* from, bool valid) {
    if constexpr (CHUNK * sizeof(STORED) >= 4)
      copy_async<CHUNK * sizeof(STORED), CACHED>(to, from, valid);
    else *to = valid ? *from : STORED{};
  }

  template <class Problem, class Locate>
  static DEV void fetch(STORED* tile, const STORED* source, const Problem& problem, u32 k, u32 end,
                        Locate locate) {
    UNROLL for (int j = 0; j < TERM_COUNT; ++j) {
      const auto described = problem.term(k + term(j));
      UNROLL for (int i = 0; i < LINE_COUNT; ++i) {
        if (!ALONG_DEPTH && LINES < 8 * CHUNK && line(i) >= LINES) continue;
        const Element element = locate(i, described);
        copy(tile + index(line(i), term(j)), source + element.offset,
             k + term(j) < end && element.present);
      }
    }
  }

  // 16 lines by two units, as four quarters of 8 lines by a unit. Lane 4g + t gets line g, word t
  // of each. They come in the order that the tensor cores want of A or of B, which saves moves.
  template <bool OF_A>
  static DEV void fragment(u32 (&words)[4], const STORED* tile, int first_line, int first_term) {
    const int lane = threadIdx.x % 32;
    auto quarter_line = [](int quarter) { return 8 * (OF_A ? quarter % 2 : quarter / 2); };
    auto quarter_term = [](int quarter) { return UNIT * (OF_A ? quarter / 2 : quarter % 2); };
    if constexpr (ALONG_DEPTH) {
      const int row = index(quarter_line(lane / 8) + lane % 8, first_term + quarter_term(lane / 8));
      load_matrices(words, tile + row + first_line * STEP);
    } else if constexpr (HALVES) {
      const int row = index(quarter_line(lane / 8), quarter_term(lane / 8) + lane % 8);
      load_transposed_matrices(words, tile + row + index(first_line, first_term));
    } else {
      tile += index(first_line + lane / 4, first_term + lane % 4);
      UNROLL for (int i = 0; i < 4; ++i) {
        words[i] = from_bits<u32>(tile[index(quarter_line(i), quarter_term(i))]);
      }
    }
    if constexpr (!HALVES) {
      UNROLL for (int i = 0; i < 4; ++i) words[i] = round_to_tf32(words[i]);
    }
  }
};

DEV void multiply_fragments(float (&sums)[4], const u32 (&a)[4], const u32* b) {
  if constexpr (HALVES) multiply_bf16(sums, a, b[0], b[1]);
  else multiply_tf32(sums, a, b[0], b[1]);
}

template <class Problem, class Args>
DEV void multiply(const Args& args) {
  typedef SharedTile<BM, A_CHUNK, Problem::A_ALONG_DEPTH> A;
  typedef SharedTile<BN, B_CHUNK, Problem::B_ALONG_DEPTH> B;
  const ProductPlan& plan = args.plan;
  const Place place(plan);
  const Problem problem(args, place);
  const Terms terms(plan, place, problem.depth);
  const u32 steps = ceil_div<u32>(terms.end - terms.start, STEP);

  decltype(problem.row(0)) rows[A::LINE_COUNT];
  decltype(problem.column(0)) columns[B::LINE_COUNT];
  UNROLL for (int i = 0; i < A::LINE_COUNT; ++i)
    rows[i] = problem.row(A::global_line(i, place.row, plan.rows));
  UNROLL for (int i = 0; i < B::LINE_COUNT; ++i)
    columns[i] = problem.column(B::global_line(i, place.column, plan.columns));

  auto stage = [](u32 step) {
    return reinterpret_cast<STORED*>(dynamic_shared()) + step % STAGES * (A::SIZE + B::SIZE);
  };
  // Empty groups are committed too, so that the count of pending ones holds.
  auto prefetch = [&](u32 step) {
    if (step < steps) {
      const u32 k = terms.start + step * STEP;
      A::fetch(stage(step), problem.a, problem, k, terms.end,
               [&](int i, auto term) { return problem.in_a(rows[i], term); });
      B::fetch(stage(step) + A::SIZE, problem.b, problem, k, terms.end,
               [&](int i, auto term) { return problem.in_b(columns[i], term); });
    }
    commit_copies();
  };

  const int warp = threadIdx.x / 32, m = warp / WARPS_N * WM, n = warp % WARPS_N * WN;
  float sums[WM / 16][WN / 8][4] = {};
  UNROLL for (int step = 0; step < STAGES - 1; ++step) prefetch(step);
  NO_UNROLL for (u32 step = 0; step < steps; ++step) {
    await_copies<STAGES - 2>();
    __syncthreads();
    UNROLL for (int k = 0; k < STEP; k += 2 * UNIT) {
      u32 a[WM / 16][4], b[WN / 16][4];
      UNROLL for (int i = 0; i < WM / 16; ++i)
        A::template fragment<true>(a[i], stage(step), m + 16 * i, k);
      UNROLL for (int j = 0; j < WN / 16; ++j)
        B::template fragment<false>(b[j], stage(step) + A::SIZE, n + 16 * j, k);
      UNROLL for (int i = 0; i < WM / 16; ++i)
        UNROLL for (int j = 0; j < WN / 8; ++j)
          multiply_fragments(sums[i][j], a[i], b[j / 2] + j % 2 * 2);
      if (k == 0) prefetch(step + STAGES - 1);
    }
  }

  const int lane = threadIdx.x % 32;
  UNROLL for (int i = 0; i < WM / 8; ++i) {
    const u32 row = place.row + m + 8 * i + lane / 4;
    Result* output = row < plan.rows ? problem.output(row) : nullptr;
    if (!output) continue;
    UNROLL for (int j = 0; j < WN / 8; ++j) {
      const float* pair = sums[i / 2][j] + i % 2 * 2;
      store_pair(problem, output, place.column + n + 8 * j + lane % 4 * 2, plan.columns,
                 {{pair[0], pair[1]}});
    }
  }
}
