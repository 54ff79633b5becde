// What Hopper's kernels share. One thread loads tiles by TMA into a ring of stages, and
// GROUPS warpgroups multiply them by wgmma, each its share of the rows.
//
// Defines: T, the tile BM x BN, GROUPS, STAGES, and BLOCKS per multiprocessor.
// Shared memory holds the stages, then 2 KB for each consuming warp, then the barriers.
#pragma once
#include "hopper_target.cuh"

// Tiles are made of lines of 128 bytes.
constexpr int LINE = 128 / sizeof(T);
constexpr int PANEL_BYTES = LINE * 128;
constexpr int CONSUMER_WARPS = 4 * GROUPS;
// The blocks of 64 rows that each warpgroup has.
constexpr int PARTS = BM / 64 / GROUPS;
constexpr int STAGE_BYTES = (BM + BN) * 128;
constexpr int WARP_MEMORY = STAGES * STAGE_BYTES, BARRIERS = WARP_MEMORY + CONSUMER_WARPS * 2048;
static_assert(THREADS == (GROUPS + 1) * 128 && BM == PARTS * GROUPS * 64 && STAGES <= 8);

typedef float Sums[PARTS][BN / 2];

// Where a chunk of 16 bytes lies in a tile: the 128-byte swizzle of TMA and wgmma.
DEV int swizzled(int line, int chunk) { return line * 128 + (chunk ^ (line & 7)) * 16; }

// Describes quarter `k` of an operand's depth. Its lines run along the depth, or if TRANSPOSED it
// is square panels whose lines run across.
template <bool TRANSPOSED>
DEV u64 operand(u32 address, int k) {
  constexpr u64 NEXT_PANEL = TRANSPOSED ? PANEL_BYTES : 16, NEXT_EIGHT_LINES = 1024, SWIZZLE = 1;
  constexpr u64 FIELDS = NEXT_PANEL / 16 << 16 | NEXT_EIGHT_LINES / 16 << 32 | SWIZZLE << 62;
  return FIELDS | ((address & 0x3FFFF) / 16 + k * (TRANSPOSED ? LINE / 4 * 128 : 32) / 16);
}

// The stage of a step. Every role counts the steps for itself.
struct Stage {
  u32 step;

  DEV u32 offset() const { return step % STAGES * STAGE_BYTES; }
  DEV char* memory() const { return tile_memory() + offset(); }
  DEV u32 a() const { return shared_address(memory()); }
  DEV u32 b() const { return a() + BM * 128; }
  DEV u32 parity() const { return step / STAGES % 2; }

  // Its barriers. The third is the kernel's to use.
  DEV u32 full() const { return shared_address(tile_memory()) + BARRIERS + step % STAGES * 8; }
  DEV u32 empty() const { return full() + STAGES * 8; }
  DEV u32 spare() const { return empty() + STAGES * 8; }

  DEV void acquire() const {
    barrier_wait(empty(), parity() ^ 1);
    barrier_arrive_expecting(full(), STAGE_BYTES);
  }
  DEV void await() const { barrier_wait(full(), parity()); }
  DEV void release() const {
    if (threadIdx.x % 32 == 0) barrier_arrive(empty());
  }
};

DEV void set_up_stages(int spare_arrivals) {
  if (threadIdx.x == 0) {
    for (u32 step = 0; step < STAGES; ++step) {
      barrier_init(Stage{step}.full(), 1);
      barrier_init(Stage{step}.empty(), CONSUMER_WARPS);
      barrier_init(Stage{step}.spare(), spare_arrivals);
    }
    fence_async_proxy();
  }
  __syncthreads();
}

// The last warpgroup loads, and keeps only so many registers. The others get the rest.
template <int KEPT>
struct Roles {
  static constexpr int AT_ENTRY = 65536 / (THREADS * BLOCKS) / 8 * 8;

  static DEV void produce() { keep_registers<KEPT>(); }
  static DEV void consume() { claim_registers<(AT_ENTRY * (GROUPS + 1) - KEPT) / GROUPS / 8 * 8>(); }
};

// These loops count on purpose: with `= {}` or a range, ptxas may serialise the products.
DEV void pin(Sums& sums) {
  UNROLL for (int part = 0; part < PARTS; ++part) pin(sums[part]);
}

DEV void clear(Sums& sums) {
  UNROLL for (int part = 0; part < PARTS; ++part) {
    UNROLL for (int i = 0; i < BN / 2; ++i) sums[part][i] = 0;
  }
  pin(sums);
}

// Sums the products of the next `count` stages, and releases each during the one after it.
template <bool A_TRANSPOSED, bool B_TRANSPOSED>
DEV void multiply_stages(Sums& sums, int group, u32& step, int count) {
  clear(sums);
  NO_UNROLL for (int i = 0; i < count; ++i, ++step) {
    const Stage stage = {step};
    const u32 a = stage.a() + group * PARTS * 64 * 128, b = stage.b();
    stage.await();
    open_products();
    UNROLL for (int k = 0; k < 4; ++k) {
      UNROLL for (int part = 0; part < PARTS; ++part)
        start_product<T, A_TRANSPOSED, B_TRANSPOSED>(
            sums[part], operand<A_TRANSPOSED>(a + part * 64 * 128, k), operand<B_TRANSPOSED>(b, k));
    }
    commit_products();
    await_products<1>();
    if (i > 0) Stage{step - 1}.release();
  }
  await_products<0>();
  pin(sums);
  if (count > 0) Stage{step - 1}.release();
}

// A warp stores its rows as whole lines, which it puts together in its own shared memory. `output`
// and `bias` start at the tile's first column, and have `columns` from there on. `bias` may be null.
// `locate(row)` gives a row's offset in the output, or -1 to drop it.
template <bool HAS_BIAS, class Out, class Locate>
DEV void store_rows(const Sums& sums, int warp, Out* output, const T* bias, int columns, Locate locate) {
  constexpr int PER_LINE = 128 / sizeof(Out), PER_CHUNK = 16 / sizeof(Out);
  const int lane = threadIdx.x % 32, g = lane / 4, t = lane % 4;
  char* lines = tile_memory() + WARP_MEMORY + warp * 2048;
  UNROLL for (int part = 0; part < PARTS; ++part) {
    int offsets[4];
    UNROLL for (int i = 0; i < 4; ++i)
      offsets[i] = locate((warp / 4 * PARTS + part) * 64 + warp % 4 * 16 + 4 * i + lane / 8);
    UNROLL for (int start = 0; start < BN; start += PER_LINE) {
      if (start >= columns) break;
      UNROLL for (int j = 0; j < PER_LINE / 8; ++j) {
        const int column = start + 8 * j + 2 * t, byte = (8 * j + 2 * t) * sizeof(Out);
        float shift[2] = {0, 0};
        if (HAS_BIAS && bias && column < columns) shift[0] = bias[column], shift[1] = bias[column + 1];
        UNROLL for (int half = 0; half < 2; ++half) {
          Pack<float, 2> pair;
          UNROLL for (int i = 0; i < 2; ++i) {
            const float sum = sums[part][start / 2 + 4 * j + 2 * half + i];
            pair[i] = HAS_BIAS ? sum + shift[i] : sum;
          }
          store_as(reinterpret_cast<Out*>(lines + swizzled(g + 8 * half, byte / 16) + byte % 16), pair);
        }
      }
      __syncwarp();
      const int column = start + lane % 8 * PER_CHUNK;
      UNROLL for (int i = 0; i < 4; ++i) {
        const auto chunk = load<4>(reinterpret_cast<u32*>(lines + swizzled(4 * i + lane / 8, lane % 8)));
        if (offsets[i] >= 0 && column < columns)
          store(reinterpret_cast<u32*>(output + offsets[i] + column), chunk);
      }
      __syncwarp();
    }
  }
}
