// Random fills and dropout. `Distribution` in rust/src/backend says how elements use the bits.
// Defines: T, whether it is an INTEGER, and STORED. Each thread draws one Philox block.
#include "formulas.cuh"

// `first` and `second` are the bits of the distribution's parameters as T.
struct RandomArgs {
  STORED* output;
  const STORED* input;
  i64 count;
  u64 seed, stream, first, second;
};

DEV Pack<u32, 4> philox(const RandomArgs& args) {
  const u64 block = thread_index();
  u32 a = u32(block), b = u32(block >> 32), c = u32(args.stream), d = u32(args.stream >> 32);
  u32 key0 = u32(args.seed), key1 = u32(args.seed >> 32);
  UNROLL for (int round = 0; round < 10; ++round, key0 += 0x9E3779B9u, key1 += 0xBB67AE85u) {
    const u64 left = u64(0xD2511F53u) * a, right = u64(0xCD9E8D57u) * c;
    a = u32(right >> 32) ^ b ^ key0;
    b = u32(right);
    c = u32(left >> 32) ^ d ^ key1;
    d = u32(left);
  }
  return {{a, b, c, d}};
}

DEV u64 wide(const Pack<u32, 4>& words, int i) {
  return u64(words[2 * i + 1]) << 32 | words[2 * i];
}

// Writes the COUNT elements of this thread's block.
template <int COUNT, class Make>
DEV void fill(const RandomArgs& args, Make make) {
  const Pack<u32, 4> words = philox(args);
  UNROLL for (int i = 0; i < COUNT; ++i) {
    const i64 place = thread_index() * COUNT + i;
    if (place < args.count) args.output[place] = STORED(make(words, i, place));
  }
}

#if INTEGER

DEV void random_integer(const RandomArgs& args) {
  fill<2>(args, [&](const Pack<u32, 4>& words, int i, i64) {
    return T(args.first + __umul64hi(wide(words, i), args.second - args.first));
  });
}

#else

DEV T fraction(const Pack<u32, 4>& words, int i) {
  if constexpr (same<T, float>) return T(words[i] >> 8) * T(0x1p-24);
  else return T(wide(words, i) >> 11) * T(0x1p-53);
}

DEV void random_uniform(const RandomArgs& args) {
  const T low = from_bits<T>(args.first), high = from_bits<T>(args.second);
  fill<16 / sizeof(T)>(args, [&](const Pack<u32, 4>& words, int i, i64) {
    const T value = low + fraction(words, i) * (high - low);
    return value < high ? value : low;
  });
}

DEV void random_normal(const RandomArgs& args) {
  const T mean = from_bits<T>(args.first), std = from_bits<T>(args.second);
  fill<16 / sizeof(T)>(args, [&](const Pack<u32, 4>& words, int i, i64) {
    const T radius = std * formulas::sqrt(-2 * formulas::log(1 - fraction(words, i & ~1)));
    const T angle = 2 * fraction(words, i | 1);
    return mean + radius * (i % 2 ? formulas::sin_pi(angle) : formulas::cos_pi(angle));
  });
}

// `first` is the scale, and `second` the threshold.
DEV void dropout(const RandomArgs& args) {
  fill<4>(args, [&](const Pack<u32, 4>& words, int i, i64 place) {
    return args.input[place] * (words[i] < u32(args.second) ? T(0) : from_bits<T>(args.first));
  });
}

#endif
