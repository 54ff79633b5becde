// Stands in for cuda/hopper_target.cuh, as the PTX manual describes its instructions.
//
// Both kinds of asynchronous work are as late as they may be. A load spoils its target at once, and
// lands when somebody waits for it. A product reads its operands when it is waited for.
#pragma once
#include "common.cuh"
#include "tensor_map.h"

DEV void insist(bool holds) {
  if (!holds) __builtin_trap();
}

// Shared memory starts after the kilobyte that the system keeps.
DEV char* tile_memory() { return machine->dynamic_shared; }
DEV u32 shared_address(const void* at) { return static_cast<const char*>(at) - tile_memory() + 1024; }
DEV char* shared_at(u32 address) { return tile_memory() + (address - 1024); }
DEV char* swizzled_at(u32 address) { return shared_at(address ^ (address >> 7 & 7) << 4); }

DEV int warp_index() { return threadIdx.x / 32; }
DEV void __syncwarp() { machine->with_warp(nullptr, [](void* const*) {}); }
DEV void fence_async_proxy() {}
DEV void pin(float (&)[BN / 2]) {}

template <int REGISTERS>
DEV void keep_registers() {
  static_assert(REGISTERS % 8 == 0 && REGISTERS >= 24 && REGISTERS * THREADS * BLOCKS <= 65536);
}
template <int REGISTERS>
DEV void claim_registers() {
  static_assert(REGISTERS % 8 == 0 && REGISTERS <= 256);
}

struct Barrier {
  u64 parity : 1, arrivals : 15, missing : 16;
  i64 bytes : 32;
};

DEV Barrier& barrier_at(u32 address) { return *reinterpret_cast<Barrier*>(shared_at(address)); }

DEV void count(u32 address, int arrivals, int bytes) {
  Barrier& barrier = barrier_at(address);
  insist(barrier.missing >= arrivals);
  barrier.missing -= arrivals, barrier.bytes += bytes;
  if (barrier.missing || barrier.bytes) return;
  barrier.parity ^= 1, barrier.missing = barrier.arrivals;
  machine->wake();
}

// One line of 128 bytes. It has `valid` elements, and then zeros.
struct Line {
  u32 to, barrier, valid;
  const char* from;
  const TensorMap* map;
};
static Line lines_in_flight[8 * (256 + 256)];
static int line_count;

DEV void land(const Line& line) {
  const int size = line.map->element_size();
  for (u32 i = 0; i < 128u / size; ++i) {
    u32 word = 0;
    if (i < line.valid) memcpy(&word, line.from + i * size, size);
    // To nearest, with ties to even.
    if (line.map->type == TensorMap::TFLOAT32)
      word = (word & 0x7fffffff) > 0x7f800000 ? 0x7fffe000
                                              : (word + 0xfff + (word >> 13 & 1)) & ~0x1fffu;
    memcpy(swizzled_at(line.to + i * size), &word, size);
  }
  count(line.barrier, 0, -128);
}

DEV void barrier_init(u32 barrier, int arrivals) {
  insist(line_count == 0);
  barrier_at(barrier) = {0, u64(arrivals), u64(arrivals), 0};
}
DEV void barrier_arrive(u32 barrier) { count(barrier, 1, 0); }
DEV void barrier_arrive_expecting(u32 barrier, int bytes) { count(barrier, 1, bytes); }

DEV void barrier_wait(u32 barrier, u32 parity) {
  for (; barrier_at(barrier).parity == parity; machine->sleep()) {
    int kept = 0;
    for (int i = 0; i < line_count; ++i) {
      if (lines_in_flight[i].barrier == barrier) land(lines_in_flight[i]);
      else lines_in_flight[kept++] = lines_in_flight[i];
    }
    line_count = kept;
    if (barrier_at(barrier).parity != parity) return;
  }
}

DEV void start_line(u32 to, const TensorMap& map, u32 barrier, const int (&at)[4]) {
  const char* from = map.address + i64(at[0]) * map.element_size();
  insist(at[0] >= 0 && at[0] * map.element_size() % 16 == 0);
  bool inside = u32(at[0]) < map.sizes[0];
  for (int axis = 1; axis < map.rank; ++axis)
    inside &= u32(at[axis]) < map.sizes[axis], from += at[axis] * i64(map.strides[axis - 1]);
  __builtin_memset(shared_at(to), 0xff, 128);
  lines_in_flight[line_count++] = {to, barrier, inside ? map.sizes[0] - at[0] : 0, from, &map};
  machine->wake();
}

DEV void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  insist(to % 1024 == 0 && map.rank == 3 && !map.windows);
  for (u32 k = 0; k < map.box[2]; ++k)
    for (u32 j = 0; j < map.box[1]; ++j, to += 128)
      start_line(to, map, barrier, {x, int(y + j), int(z + k), 0});
}

DEV void load_windows(u32 to, const TensorMap& map, u32 barrier, int channel, int image, int h,
                      int w, int down, int along) {
  const int last_w = map.sizes[1] - 1 + map.upper[0], last_h = map.sizes[2] - 1 + map.upper[1];
  insist(to % 1024 == 0 && map.rank == 4 && map.windows && u32(down) < 256 && u32(along) < 256);
  insist(w >= map.lower[0] && w <= last_w && h >= map.lower[1] && h <= last_h);
  for (u32 i = 0; i < map.windows; ++i, to += 128) {
    start_line(to, map, barrier, {channel, w + along, h + down, image});
    if ((w += map.steps[1]) <= last_w) continue;
    w = map.lower[0];
    if ((h += map.steps[2]) > last_h) h = map.lower[1], ++image;
  }
}

// With `a` at 0, its two rows are in `rows`.
struct Product {
  float* sums;
  u64 a, b;
  int element_size, group;
  bool a_transposed, b_transposed;
  float rows[2][16];
};

static struct {
  Product ring[16];
  int started, finished, groups;
  bool open;
} products[THREADS];

DEV float as_operand(u32 word) { return from_bits<float>(word & ~0x1fffu); }

// One row of an operand, through its descriptor.
DEV void read_row(const Product& product, u64 descriptor, bool transposed, u32 row, float (&values)[16]) {
  const auto field = [&](int shift) { return u32(descriptor >> shift & 0x3fff) * 16; };
  insist(descriptor >> 62 == 1);
  for (int k = 0; k < 32 / product.element_size; ++k) {
    const u32 offset = transposed
                           ? row / 64 * field(16) + k / 8 * field(32) + k % 8 * 128 + row % 64 * 2
                           : row / 8 * field(32) + row % 8 * 128 + k * product.element_size;
    const char* at = swizzled_at(field(0) + offset);
    values[k] = as_operand(product.element_size == 2
                               ? *reinterpret_cast<const unsigned short*>(at) << 16
                               : *reinterpret_cast<const u32*>(at));
  }
}

DEV void finish(Product& product) {
  const u32 lane = threadIdx.x % 32, row = threadIdx.x / 32 % 4 * 16 + lane / 4;
  for (int half = 0; half < 2 && product.a; ++half)
    read_row(product, product.a, product.a_transposed, row + 8 * half, product.rows[half]);
  for (int j = 0; j < BN / 4; ++j) {
    float column[16];
    read_row(product, product.b, product.b_transposed, j / 2 * 8 + lane % 4 * 2 + j % 2, column);
    for (int half = 0; half < 2; ++half) {
      float& sum = product.sums[j / 2 * 4 + 2 * half + j % 2];
      double exact = sum;
      for (int k = 0; k < 32 / product.element_size; ++k) exact += product.rows[half][k] * column[k];
      sum = float(exact);
    }
  }
}

DEV Product& enqueue(float* sums, u64 a, u64 b, int element_size, bool a_transposed, bool b_transposed) {
  auto& own = products[threadIdx.x];
  insist(own.open && own.started - own.finished < 16);
  return own.ring[own.started++ % 16] = {sums, a, b, element_size, own.groups, a_transposed, b_transposed};
}

template <class Element, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEV void start_product(float (&sums)[BN / 2], u64 a, u64 b) {
  static_assert(sizeof(Element) == 2 || !(A_TRANSPOSED || B_TRANSPOSED));
  enqueue(sums, a, b, sizeof(Element), A_TRANSPOSED, B_TRANSPOSED);
}

DEV void start_product(float (&sums)[BN / 2], const u32 (&a)[4], u64 b) {
  struct Lane {
    Product& product;
    const u32* a;
  } own = {enqueue(sums, 0, b, 4, false, false), a};
  machine->with_warp(&own, [](void* const* operands) {
    const auto lane = [&](int i) { return static_cast<Lane*>(operands[i]); };
    for (int i = 0; i < 32; ++i)
      for (int k = 0; k < 8; ++k)
        for (int half = 0; half < 2; ++half)
          lane(i)->product.rows[half][k] = as_operand(lane(i / 4 * 4 + k % 4)->a[k / 4 * 2 + half]);
  });
}

DEV void open_products() { products[threadIdx.x].open = true; }
DEV void commit_products() { products[threadIdx.x].open = false, ++products[threadIdx.x].groups; }

template <int PENDING>
DEV void await_products() {
  auto& own = products[threadIdx.x];
  for (; own.finished < own.started; ++own.finished) {
    Product& product = own.ring[own.finished % 16];
    if (product.group >= own.groups - PENDING) break;
    finish(product);
  }
  __syncwarp();
}
