// Batched matrix products with any strides, as a problem of product.cuh.
// Defines: TENSOR_CORES; A_DEEP and B_DEEP, whether that operand's smaller stride is the depth's.
#if TENSOR_CORES
#include "tensor_core.cuh"
#else
#include "tiled.cuh"
#endif

// The output is [split][batch][row][column].
struct MatmulArgs {
  ProductPlan plan;
  const STORED *a, *b, *bias;
  Result* output;
  // Along the batch, the rows or columns, and the depth.
  u64 a_strides[3], b_strides[3], depth;
};

struct Matmul {
  static constexpr bool A_ALONG_DEPTH = A_DEEP, B_ALONG_DEPTH = B_DEEP;
  const MatmulArgs& args;
  const u32 depth;
  const STORED *a, *b, *bias;
  Result* c;
  const Index column_stride = 1;

  DEV Matmul(const MatmulArgs& args, const Place& place) : args(args), depth(u32(args.depth)) {
    a = args.a + place.slice * args.a_strides[0];
    b = args.b + place.slice * args.b_strides[0];
    bias = place.split == 0 ? args.bias : nullptr;
    c = args.output +
        (u64(place.split) * args.plan.slices + place.slice) * args.plan.rows * args.plan.columns;
  }

  DEV Index row(u32 m) const { return m * Index(args.a_strides[1]); }
  DEV Index column(u32 n) const { return n * Index(args.b_strides[1]); }
  DEV Index term(u32 k) const { return k; }
  DEV Element in_a(Index row, Index k) const { return {row + k * Index(args.a_strides[2]), true}; }
  DEV Element in_b(Index column, Index k) const {
    return {column + k * Index(args.b_strides[2]), true};
  }
  DEV Result* output(u32 m) const { return c + u64(m) * args.plan.columns; }
};

DEV void matmul(const MatmulArgs& args) { multiply<Matmul>(args); }
