// The instructions that only sm_90a has. The emulator in tests/ supplies its own version.
// Defines: BLOCKS per multiprocessor, and BN, the columns of a product: 64, 128 or 256.
#pragma once
#include "common.cuh"

// Aligned to a whole period of the swizzle.
DEV char* tile_memory() {
  extern __shared__ __align__(1024) char tiles[];
  return tiles;
}

// A CUtensorMap. It must stay where it is, in the kernel's argument.
struct alignas(64) TensorMap {
  u64 opaque[16];
};

// The shuffle tells the compiler that all lanes have the same value.
DEV int warp_index() { return __shfl_sync(~0u, threadIdx.x / 32, 0); }

// A whole warpgroup gives up registers, or waits until it can have more. The compiler must know
// how many each starts with, which BLOCKS tells it.
template <int REGISTERS>
DEV void keep_registers() {
  asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}
template <int REGISTERS>
DEV void claim_registers() {
  asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(REGISTERS));
}

// A barrier's phase ends when all arrivals and all expected bytes have come.
DEV void barrier_init(u32 barrier, int arrivals) {
  asm volatile("mbarrier.init.shared::cta.b64 [%0], %1;" ::"r"(barrier), "r"(arrivals) : "memory");
}
DEV void barrier_arrive(u32 barrier) {
  asm volatile("mbarrier.arrive.shared::cta.b64 _, [%0];" ::"r"(barrier) : "memory");
}
DEV void barrier_arrive_expecting(u32 barrier, int bytes) {
  asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
               : "memory");
}
// Waits for the end of the phase of that parity. For a new barrier, 1 has ended.
DEV void barrier_wait(u32 barrier, u32 parity) {
  asm volatile(
      "{ .reg .pred done;\n"
      "retry: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], %1;\n"
      "@!done bra retry; }" ::"r"(barrier),
      "r"(parity)
      : "memory");
}

// Orders this thread's use of shared memory before that of TMA and wgmma.
DEV void fence_async_proxy() { asm volatile("fence.proxy.async.shared::cta;" ::: "memory"); }

// Starts loading the map's box from a corner, innermost coordinate first. Elements outside the
// tensor arrive as zeros, and count among the barrier's bytes.
DEV void load_box(u32 to, const TensorMap& map, u32 barrier, int x, int y, int z) {
  asm volatile(
      "cp.async.bulk.tensor.3d.shared::cluster.global.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5}], [%2];" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(x), "r"(y), "r"(z)
      : "memory");
}

// Starts loading a line of channels for each of the map's windows, from the one at (image, h, w)
// on through rows and images. Of each window it takes the pixel (down, along).
DEV void load_windows(u32 to, const TensorMap& map, u32 barrier, int channel, int image, int h,
                      int w, int down, int along) {
  asm volatile(
      "cp.async.bulk.tensor.4d.shared::cluster.global.im2col.mbarrier::complete_tx::bytes"
      " [%0], [%1, {%3, %4, %5, %6}], [%2], {%7, %8};" ::"r"(to),
      "l"(&map), "r"(barrier), "r"(channel), "r"(w), "r"(h), "r"(image),
      "h"((unsigned short)along), "h"((unsigned short)down)
      : "memory");
}

// clang-format off
#define SLOTS_32 \
  "%0,%1,%2,%3,%4,%5,%6,%7,%8,%9,%10,%11,%12,%13,%14,%15,%16,%17,%18,%19,%20,%21,%22,%23," \
  "%24,%25,%26,%27,%28,%29,%30,%31"
#define SLOTS_64 SLOTS_32 "," \
  "%32,%33,%34,%35,%36,%37,%38,%39,%40,%41,%42,%43,%44,%45,%46,%47,%48,%49,%50,%51,%52,%53," \
  "%54,%55,%56,%57,%58,%59,%60,%61,%62,%63"
#define SLOTS_128 SLOTS_64 "," \
  "%64,%65,%66,%67,%68,%69,%70,%71,%72,%73,%74,%75,%76,%77,%78,%79,%80,%81,%82,%83,%84,%85," \
  "%86,%87,%88,%89,%90,%91,%92,%93,%94,%95,%96,%97,%98,%99,%100,%101,%102,%103,%104,%105," \
  "%106,%107,%108,%109,%110,%111,%112,%113,%114,%115,%116,%117,%118,%119,%120,%121,%122," \
  "%123,%124,%125,%126,%127"
#define SUMS_4(i) "+f"(sums[i]), "+f"(sums[i + 1]), "+f"(sums[i + 2]), "+f"(sums[i + 3])
#define SUMS_16(i) SUMS_4(i), SUMS_4(i + 4), SUMS_4(i + 8), SUMS_4(i + 12)
#define SUMS_32(i) SUMS_16(i), SUMS_16(i + 16)
// WGMMA(form) gives the form its shape, the slots of the sums and those of the next operands.
#if BN == 64
#define WGMMA(form) form("m64n64", SLOTS_32, "%32", "%33", "%34", "%35", "%36")
#define SUMS SUMS_32(0)
#elif BN == 128
#define WGMMA(form) form("m64n128", SLOTS_64, "%64", "%65", "%66", "%67", "%68")
#define SUMS SUMS_32(0), SUMS_32(32)
#elif BN == 256
#define WGMMA(form) form("m64n256", SLOTS_128, "%128", "%129", "%130", "%131", "%132")
#define SUMS SUMS_32(0), SUMS_32(32), SUMS_32(64), SUMS_32(96)
#endif
// The three ones keep the sums and the signs of both operands.
#define SHARED_BF16(shape, d, a, b, a_transposed, b_transposed, ...) \
  "wgmma.mma_async.sync.aligned." shape "k16.f32.bf16.bf16 {" d "}, " a ", " b ", 1, 1, 1, " \
  a_transposed ", " b_transposed ";"
#define SHARED_TF32(shape, d, a, b, ...) \
  "wgmma.mma_async.sync.aligned." shape "k8.f32.tf32.tf32 {" d "}, " a ", " b ", 1, 1, 1;"
#define REGISTER_TF32(shape, d, a0, a1, a2, a3, b) \
  "wgmma.mma_async.sync.aligned." shape "k8.f32.tf32.tf32 {" d "}, " \
  "{" a0 "," a1 "," a2 "," a3 "}, " b ", 1, 1, 1;"
// clang-format on

// A warpgroup starts adding a product that is 32 bytes deep to 64 x BN sums. `a` and `b` describe
// shared memory, whose lines run along the depth unless TRANSPOSED. In lane 4g + t of its warp w,
// sums[4j + i] is row 16w + g + 8 * (i / 2), column 8j + 2t + i % 2.
template <class Element, bool A_TRANSPOSED, bool B_TRANSPOSED>
DEV void start_product(float (&sums)[BN / 2], u64 a, u64 b) {
  static_assert(sizeof(Element) == 2 || !(A_TRANSPOSED || B_TRANSPOSED), "TF32 operands run along the depth");
  if constexpr (sizeof(Element) == 2)
    asm volatile(WGMMA(SHARED_BF16)
                 : SUMS
                 : "l"(a), "l"(b), "n"(int(A_TRANSPOSED)), "n"(int(B_TRANSPOSED)));
  else asm volatile(WGMMA(SHARED_TF32) : SUMS : "l"(a), "l"(b));
}

// The same in TF32, with `a` in registers as `multiply_tf32` has it.
DEV void start_product(float (&sums)[BN / 2], const u32 (&a)[4], u64 b) {
  asm volatile(WGMMA(REGISTER_TF32) : SUMS : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "l"(b));
}

// A group of products lies between these two.
DEV void open_products() { asm volatile("wgmma.fence.sync.aligned;" ::: "memory"); }
DEV void commit_products() { asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory"); }

// Waits until at most PENDING groups are unfinished.
template <int PENDING>
DEV void await_products() {
  asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Stops the compiler from moving a use of the sums across this point.
DEV void pin(float (&sums)[BN / 2]) { asm volatile("" : SUMS::"memory"); }
