// Stands in for cuda/target.cuh and CUDA's built-ins, so that g++ compiles the kernels. Tensor-core
// and asynchronous instructions behave as the PTX manual describes them.
#pragma once
#include "machine.h"

static Machine* machine;

#define DEV inline
#define UNROLL
#define NO_UNROLL
#define __shared__ static
#define threadIdx (machine->thread)
#define blockIdx (machine->block)
#define gridDim (machine->grid)
#define memcpy __builtin_memcpy

#define KERNEL(name, function, Args)                                                              \
  extern "C" __attribute__((visibility("default"))) const Entry name = {                          \
      THREADS, sizeof(Args), [](const void* args) { function(*static_cast<const Args*>(args)); }, \
      has_padding<Args>, &machine};

template <class Args>
bool has_padding() {
  Args args;
  unsigned char* bytes = static_cast<unsigned char*>(__builtin_memset(&args, 1, sizeof args));
  __builtin_clear_padding(&args);
  return __builtin_memchr(bytes, 0, sizeof args);
}

DEV void __syncthreads() { machine->barrier(); }
DEV char* dynamic_shared() { return machine->dynamic_shared; }
DEV unsigned __umulhi(unsigned a, unsigned b) { return 1ull * a * b >> 32; }
DEV unsigned long long __umul64hi(unsigned long long a, unsigned long long b) {
  return static_cast<unsigned __int128>(a) * b >> 64;
}

template <class Value>
DEV Value swap_lanes(Value value, unsigned bits) {
  static_assert(sizeof(Value) % 4 == 0, "whole words are swapped");
  struct Lane {
    Value given, taken;
    unsigned bits;
  } own = {value, value, bits};
  machine->with_warp(&own, [](void* const* operands) {
    auto lane = [&](int i) { return static_cast<Lane*>(operands[i]); };
    for (int i = 0; i < 32; ++i) lane(i)->taken = lane(i ^ lane(i)->bits)->given;
  });
  return own.taken;
}

template <class Word>
DEV Word atomicCAS(Word* address, Word expected, Word value) {
  const Word old = *address;
  if (old == expected) *address = value;
  return old;
}

// Declared by hand, since <cmath> takes longer to compile than a kernel.
#define UNARY(name)               \
  extern "C" double name(double); \
  extern "C" float name##f(float);
#define BINARY(name)                      \
  extern "C" double name(double, double); \
  extern "C" float name##f(float, float);
UNARY(fabs)
UNARY(floor)
UNARY(ceil)
UNARY(rint)
UNARY(round)
UNARY(trunc)
UNARY(sqrt)
UNARY(exp)
UNARY(expm1)
UNARY(log)
UNARY(log1p)
UNARY(log2)
UNARY(log10)
UNARY(sin)
UNARY(cos)
UNARY(tan)
UNARY(asin)
UNARY(acos)
UNARY(atan)
UNARY(sinh)
UNARY(cosh)
UNARY(tanh)
UNARY(erf)
UNARY(erfc)
BINARY(fmod)
BINARY(pow)
BINARY(atan2)
BINARY(hypot)
BINARY(copysign)

#define DERIVED(name, value)                  \
  DEV double name(double x) { return value; } \
  DEV float name##f(float x) { return name(x); }
DERIVED(normcdf, erfc(-x / sqrt(2)) / 2)
DERIVED(sinpi, sin(x* acos(-1)))
DERIVED(cospi, cos(x* acos(-1)))

DEV double fma(double a, double b, double c) { return __builtin_fma(a, b, c); }
DEV float fma(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
#define fmaf __builtin_fmaf

DEV unsigned round_to_bf16(float low, float high) {
  const auto round = [](float value) {
    const unsigned bits = __builtin_bit_cast(unsigned, value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
}

DEV unsigned short round_to_f16(float value) { return __builtin_bit_cast(unsigned short, _Float16(value)); }

DEV float widen_f16(unsigned short bits) {
  // Or g++ would compare the halves themselves, by a function of libgcc, which is not linked.
  const volatile float value = __builtin_bit_cast(_Float16, bits);
  return value;
}

#if __CUDA_ARCH__ >= 800

// A copy spoils its target at once, and lands only when it is waited for.
struct Copies {
  struct {
    void* to;
    const void* from;
    int bytes, group;
  } ring[256];
  int started, landed, groups;
};
static Copies copies[THREADS];

template <int BYTES, bool CACHED>
DEV void copy_async(void* to, const void* from, bool valid) {
  Copies& own = copies[threadIdx.x];
  const unsigned long misaligned = ((unsigned long)to | (valid ? (unsigned long)from : 0)) % BYTES;
  if (misaligned || own.started - own.landed == 256) __builtin_trap();
  own.ring[own.started++ % 256] = {to, valid ? from : nullptr, BYTES, own.groups};
  __builtin_memset(to, 0xff, BYTES);
}

DEV void commit_copies() { ++copies[threadIdx.x].groups; }

template <int PENDING>
DEV void await_copies() {
  Copies& own = copies[threadIdx.x];
  for (; own.landed < own.started; ++own.landed) {
    const auto& copy = own.ring[own.landed % 256];
    if (copy.group >= own.groups - PENDING) break;
    if (copy.from) memcpy(copy.to, copy.from, copy.bytes);
    else __builtin_memset(copy.to, 0, copy.bytes);
  }
}

template <bool TRANSPOSED>
DEV void load_matrices_of_halves(unsigned (&words)[4], const void* row) {
  struct Lane {
    unsigned* words;
    const unsigned short* row;
  } own = {words, static_cast<const unsigned short*>(row)};
  if ((unsigned long)row % 16) __builtin_trap();
  machine->with_warp(&own, [](void* const* operands) {
    auto lane = [&](int i) { return static_cast<Lane*>(operands[i]); };
    for (int i = 0; i < 32; ++i) {
      for (int matrix = 0; matrix < 4; ++matrix) {
        auto half = [&](int g, int t) -> unsigned {
          return TRANSPOSED ? lane(8 * matrix + t)->row[g] : lane(8 * matrix + g)->row[t];
        };
        lane(i)->words[matrix] = half(i / 4, i % 4 * 2) | half(i / 4, i % 4 * 2 + 1) << 16;
      }
    }
  });
}

DEV void load_matrices(unsigned (&words)[4], const void* row) {
  load_matrices_of_halves<false>(words, row);
}
DEV void load_transposed_matrices(unsigned (&words)[4], const void* row) {
  load_matrices_of_halves<true>(words, row);
}

// To nearest, with ties away from zero.
DEV unsigned round_to_tf32(unsigned word) {
  return (word & 0x7fffffff) > 0x7f800000 ? 0x7fffe000 : (word + 0x1000) & ~0x1fffu;
}

// A word holds PARTS terms: one of TF32, or two of bf16 with the earlier in its low half.
template <int PARTS>
DEV void multiply_words(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  struct Lane {
    float* sums;
    unsigned words[6];
  } own = {sums, {a[0], a[1], a[2], a[3], b0, b1}};
  machine->with_warp(&own, [](void* const* operands) {
    auto lane = [&](int i) { return static_cast<Lane*>(operands[i]); };
    float left[16][8 * PARTS], right[8][8 * PARTS];
    for (int i = 0; i < 32; ++i) {
      for (int j = 0; j < 6; ++j) {
        const int g = i / 4, t = i % 4;
        const unsigned word = lane(i)->words[j], halves[2] = {word << 16, word & ~0xffffu};
        const unsigned whole = word & ~0x1fffu;
        memcpy(j < 4 ? &left[g + j % 2 * 8][(t + j / 2 * 4) * PARTS]
                     : &right[g][(t + j % 2 * 4) * PARTS],
               PARTS == 2 ? halves : &whole, 4 * PARTS);
      }
    }
    for (int i = 0; i < 32; ++i) {
      for (int j = 0; j < 4; ++j) {
        double sum = lane(i)->sums[j];
        for (int k = 0; k < 8 * PARTS; ++k)
          sum += left[i / 4 + j / 2 * 8][k] * right[i % 4 * 2 + j % 2][k];
        lane(i)->sums[j] = float(sum);
      }
    }
  });
}

DEV void multiply_tf32(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_words<1>(sums, a, b0, b1);
}
DEV void multiply_bf16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  multiply_words<2>(sums, a, b0, b1);
}

#endif
