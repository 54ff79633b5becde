// Element types and index arithmetic. Structs that kernels take mirror those in rust/src/cuda.
#pragma once
#include "target.cuh"

typedef unsigned char u8;
typedef signed char i8;
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;
typedef long long i64;

// A bool as a tensor holds it: any byte but 0 is true.
struct Truth {
  u8 byte;
};

template <class To, class From>
DEV To from_bits(From bits) {
  To value;
  memcpy(&value, &bits, sizeof(To));
  return value;
}

// The upper half of a float. It widens by itself, but is only ever rounded by name.
struct bf16 {
  u16 bits;

  bf16() = default;
  DEV explicit bf16(float value) : bits(u16(round_to_bf16(value, 0))) {}
  DEV operator float() const { return from_bits<float>(u32(bits) << 16); }
};

// IEEE's float of 16 bits, likewise.
struct f16 {
  u16 bits;

  f16() = default;
  DEV explicit f16(float value) : bits(round_to_f16(value)) {}
  DEV operator float() const { return widen_f16(bits); }
};

template <class A, class B>
constexpr bool same = false;
template <class A>
constexpr bool same<A, A> = true;
template <class A>
constexpr bool is_float = same<A, float> || same<A, double>;

// Floats become integers by rounding towards zero and saturating; integers narrow by wrapping.
template <class To, class From>
DEV To convert(From value) {
  if constexpr (same<To, From> && !same<To, Truth>) {
    return value;
  } else if constexpr (same<From, Truth>) {
    return convert<To>(u8(value.byte != 0));
  } else if constexpr (same<From, bf16> || same<From, f16>) {
    return convert<To>(float(value));
  } else if constexpr (same<To, bf16> || same<To, f16>) {
    return To(float(value));
  } else if constexpr (same<To, Truth>) {
    return {value != From(0)};
  } else if constexpr (is_float<From> && !is_float<To>) {
    constexpr i64 LARGEST = ~0ull >> 1;
    if (value != value) return 0;
    return To(value >= From(0x1p63) ? LARGEST : value < From(-0x1p63) ? -LARGEST - 1 : i64(value));
  } else {
    return To(value);
  }
}

// Minus infinity, or the least integer.
template <class A>
DEV A lowest() {
  if constexpr (is_float<A>) return A(from_bits<float>(0xff800000u));
  else return A(1ull << 63);
}

template <class A>
DEV A highest() {
  if constexpr (is_float<A>) return -lowest<A>();
  else return ~lowest<A>();
}

template <class A>
DEV constexpr A least(A a, A b) {
  return a < b ? a : b;
}
template <class A>
DEV constexpr A ceil_div(A a, A b) {
  return (a + b - 1) / b;
}

// Elements that move in one instruction.
template <class A, int N>
struct alignas(sizeof(A) * N < 16 ? sizeof(A) * N : 16) Pack {
  A lanes[N];
  DEV A& operator[](int lane) { return lanes[lane]; }
  DEV const A& operator[](int lane) const { return lanes[lane]; }
};

template <int N, class A>
DEV Pack<A, N> load(const A* from) {
  return *reinterpret_cast<const Pack<A, N>*>(from);
}
template <int N, class A>
DEV void store(A* to, const Pack<A, N>& pack) {
  *reinterpret_cast<Pack<A, N>*>(to) = pack;
}

template <class To, class From, int N>
DEV Pack<To, N> convert_all(const Pack<From, N>& values) {
  if constexpr (same<To, bf16> && same<From, float> && N % 2 == 0) {
    Pack<u32, N / 2> pairs;
    UNROLL for (int i = 0; i < N / 2; ++i) pairs[i] = round_to_bf16(values[2 * i], values[2 * i + 1]);
    return from_bits<Pack<To, N>>(pairs);
  } else {
    Pack<To, N> results;
    UNROLL for (int lane = 0; lane < N; ++lane) results[lane] = convert<To>(values[lane]);
    return results;
  }
}

// Loads and stores that convert between the type in memory and the one that is computed in.
template <class To, int N, class From>
DEV Pack<To, N> load_as(const From* from) {
  return convert_all<To>(load<N>(from));
}
template <int N, class To, class From>
DEV void store_as(To* to, const Pack<From, N>& values) {
  store(to, convert_all<To>(values));
}

DEV i64 thread_index() { return i64(blockIdx.x) * THREADS + threadIdx.x; }

// Division of numbers that are not negative, by a multiplication.
struct Divider {
  i64 divisor;
  u64 magic, shift;

  DEV i64 quotient(i64 n) const { return (__umul64hi(n, magic) + n) >> u32(shift); }
  DEV i64 quotient_up(i64 n) const { return quotient(n + divisor - 1); }

  // Divides `n` and returns the remainder.
  DEV i64 split(i64& n) const {
    const i64 whole = n;
    n = quotient(n);
    return whole - n * divisor;
  }

  // The same, and faster, where `n` and the divisor are below 2^31.
  DEV u32 split(u32& n) const {
    const u32 whole = n;
    n = (__umulhi(n, u32((magic - 1) >> 32) + 1) + n) >> u32(shift);
    return whole - n * u32(divisor);
  }
};

template <int N>
struct Offsets {
  i64 of[N];
};

// A loop nest over N arrays, innermost loop first. It has at least one loop.
template <int N>
struct Loops {
  i64 count, rank;
  struct {
    Divider size;
    i64 strides[N];
  } axes[8];

  DEV Offsets<N> offsets(i64 index) const {
    Offsets<N> offsets = {};
    const int outermost = int(rank) - 1;
    NO_UNROLL for (int axis = 0; axis < outermost; ++axis) {
      const i64 position = axes[axis].size.split(index);
      UNROLL for (int i = 0; i < N; ++i) offsets.of[i] += position * axes[axis].strides[i];
    }
    UNROLL for (int i = 0; i < N; ++i) offsets.of[i] += index * axes[outermost].strides[i];
    return offsets;
  }
};

// Combines the values of `lanes` threads that lie `gap` apart, in a fixed order, and gives all of
// them the result. Both numbers are powers of two. The whole block must call it.
template <class Value, class Combine>
DEV Value combine_lanes(Value value, u32 lanes, u32 gap, Combine combine) {
  __shared__ Value values[THREADS];
  const u32 thread = threadIdx.x, span = lanes * gap;
  u32 step = gap;
  NO_UNROLL for (; step < least(span, 32u); step *= 2) {
    const Value other = swap_lanes(value, step);
    value = combine(thread & step ? other : value, thread & step ? value : other);
  }
  if (step == span) return value;
  __syncthreads();
  values[thread] = value;
  __syncthreads();
  const Value* peers = values + (thread & ~(span - step));
  value = peers[0];
  NO_UNROLL for (u32 distance = step; distance < span; distance += step) value = combine(value, peers[distance]);
  return value;
}
