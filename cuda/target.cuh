// All that is particular to the hardware. The emulator in tests/ supplies its own version.
#pragma once

#define DEV __device__ __forceinline__
#define UNROLL _Pragma("unroll")
#define NO_UNROLL _Pragma("unroll 1")

#if __CUDA_ARCH__ >= 700
#define IN_PLACE __grid_constant__
#else
#define IN_PLACE
#endif

// From sm_90 on a kernel is launched while the one ahead of it runs, which hides the time that
// takes. It must touch no memory until that one has ended.
DEV void await_turn() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

#ifdef BLOCKS
#define BOUNDS __launch_bounds__(THREADS, BLOCKS)
#else
#define BOUNDS __launch_bounds__(THREADS)
#endif

// Makes a kernel of a function that takes one struct.
#define KERNEL(name, function, Args)                                \
  extern "C" __global__ void BOUNDS name(const IN_PLACE Args args) { \
    await_turn();                                                   \
    function(args);                                                 \
  }

DEV char* dynamic_shared() {
  extern __shared__ __align__(128) char memory[];
  return memory;
}

// The value of the lane whose number differs from this one's in these bits. The whole warp must call it.
template <class Value>
DEV Value swap_lanes(Value value, unsigned bits) {
  static_assert(sizeof(Value) % 4 == 0, "whole words are swapped");
  unsigned words[sizeof(Value) / 4];
  memcpy(words, &value, sizeof words);
  UNROLL for (unsigned i = 0; i < sizeof(Value) / 4; ++i) words[i] = __shfl_xor_sync(~0u, words[i], bits);
  memcpy(&value, words, sizeof words);
  return value;
}

// Two floats as the halves of a word: to nearest, with ties to even. Even for one of them, the
// instruction for a pair is several times as fast as the one for a single float.
DEV unsigned round_to_bf16(float low, float high) {
#if __CUDA_ARCH__ >= 800
  unsigned halves;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(high), "f"(low));
  return halves;
#else
  const auto round = [](float value) {
    const unsigned bits = __float_as_uint(value);
    return (value != value ? bits | 0x400000 : bits + 0x7fff + (bits >> 16 & 1)) >> 16;
  };
  return round(low) | round(high) << 16;
#endif
}

DEV unsigned short round_to_f16(float value) {
  unsigned short bits;
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
  return bits;
}

DEV float widen_f16(unsigned short bits) {
  float value;
  asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
  return value;
}

#if __CUDA_ARCH__ >= 800

DEV unsigned shared_address(const void* pointer) {
  return unsigned(__cvta_generic_to_shared(pointer));
}

// Starts copying 4, 8 or 16 bytes to shared memory, or zeros without reading. Copies that are not
// CACHED pass by the L1 cache.
template <int BYTES, bool CACHED>
DEV void copy_async(void* to, const void* from, bool valid) {
  if constexpr (BYTES == 16 && !CACHED)
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(valid ? 16 : 0)
                 : "memory");
  else
    asm volatile("cp.async.ca.shared.global [%0], [%1], %2, %3;" ::"r"(shared_address(to)),
                 "l"(from), "n"(BYTES), "r"(valid ? BYTES : 0)
                 : "memory");
}

// Closes a group of copies.
DEV void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits until at most PENDING of this thread's groups are unfinished.
template <int PENDING>
DEV void await_copies() {
  asm volatile("cp.async.wait_group %0;" ::"n"(PENDING) : "memory");
}

// Lanes 8i to 8i + 7 give the rows of matrix i, of four words each. Lane 4g + t gets word t of
// row g in words[i].
DEV void load_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The same for matrices of 8 x 8 halves, each transposed: lane 4g + t gets column g of rows 2t and
// 2t + 1.
DEV void load_transposed_matrices(unsigned (&words)[4], const void* row) {
  asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0,%1,%2,%3}, [%4];"
               : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
               : "r"(shared_address(row))
               : "memory");
}

// The tensor cores drop the low 13 bits of a float, which would shrink every product.
DEV unsigned round_to_tf32(unsigned word) {
  asm("cvt.rna.tf32.f32 %0, %1;" : "=r"(word) : "f"(__uint_as_float(word)));
  return word;
}

// A warp adds the product of a 16 x 8 and an 8 x 8 matrix to `sums`. In lane 4g + t,
//   a[i] is row g + 8 * (i % 2), depth t + 4 * (i / 2);
//   b0 and b1 are column g, depths t and t + 4;
//   sums[i] is row g + 8 * (i / 2), column 2t + i % 2.
DEV void multiply_tf32(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

// The same with twice the depth: each word of an operand holds two neighbouring terms.
DEV void multiply_bf16(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
  asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32"
      " {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
      : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
      : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}

#endif
