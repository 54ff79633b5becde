// Weighted sums of rows and of columns. A thread computes VEC elements of one output pixel.
// Defines: T, STORED and VEC.
#include "common.cuh"

// As `Taps` in rust/src/backend. Without `starts`, each output is the input in its place.
struct Taps {
  const i64 *starts, *sources;
  const T* weights;
  Divider outputs;
  i64 inputs;

  DEV i64 start(i64 output) const { return starts ? starts[output] : output; }
  DEV i64 source(i64 tap) const { return starts ? sources[tap] : tap; }
  DEV T weight(i64 tap) const { return starts ? weights[tap] : T(1); }
};

struct BlendArgs {
  const STORED* input;
  STORED* output;
  Taps down, along;
  Divider packs;
  i64 count;
};

DEV void blend(const BlendArgs& args) {
  if (thread_index() >= args.count) return;
  const Taps &down = args.down, &along = args.along;
  i64 image = thread_index();
  const i64 pack = args.packs.split(image), column = along.outputs.split(image);
  const i64 row = down.outputs.split(image);
  const i64 top = down.start(row), bottom = down.start(row + 1);
  const i64 left = along.start(column), right = along.start(column + 1);
  // A sum that starts at minus zero leaves a lone term as it is.
  Pack<T, VEC> sums;
  UNROLL for (int lane = 0; lane < VEC; ++lane)
    sums[lane] = top < bottom && left < right ? T(-0.0) : T(0);
  NO_UNROLL for (i64 i = top; i < bottom; ++i) {
    const i64 first = (image * down.inputs + down.source(i)) * along.inputs;
    NO_UNROLL for (i64 j = left; j < right; ++j) {
      const i64 at = (first + along.source(j)) * args.packs.divisor + pack;
      const Pack<T, VEC> values = load_as<T, VEC>(args.input + at * VEC);
      const T weight = down.weight(i) * along.weight(j);
      UNROLL for (int lane = 0; lane < VEC; ++lane) sums[lane] += values[lane] * weight;
    }
  }
  store_as(args.output + thread_index() * VEC, sums);
}
