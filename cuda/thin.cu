// Around Hopper's convolutions, for inputs with few channels. Defines: T, and CHANNELS, which are
// filled up with zeros to WIDE, whole chunks of 16 bytes.
#include "common.cuh"

constexpr int PER_CHUNK = 16 / sizeof(T), CHUNKS = WIDE / PER_CHUNK;

// `strides` are the input's: between images, rows, pixels and channels.
struct WidenArgs {
  const T* input;
  T* output;
  u64 strides[4];
  Divider height, wide_width;
  u32 chunks, width, padding, unused;
};

// Copies images into contiguous ones with wide pixels, and zeros on either side of each row. A
// thread writes a chunk.
DEV void widen(const WidenArgs& args) {
  if (thread_index() >= args.chunks) return;
  u32 index = u32(thread_index()) / CHUNKS;
  const u32 first = u32(thread_index()) % CHUNKS * PER_CHUNK;
  const u32 w = args.wide_width.split(index) - args.padding, h = args.height.split(index);
  const u64 pixel = index * args.strides[0] + h * args.strides[1] + w * args.strides[2];
  Pack<T, PER_CHUNK> chunk;
  UNROLL for (u32 i = 0; i < PER_CHUNK; ++i) {
    const bool inside = w < args.width && first + i < CHANNELS;
    chunk[i] = inside ? args.input[pixel + (first + i) * args.strides[3]] : T(0.f);
  }
  store(args.output + thread_index() * PER_CHUNK, chunk);
}

// `windows` is [row][window][tap][wide channel], with `count` windows in a row.
struct OverlapArgs {
  const float* windows;
  const T* bias;
  T* output;
  Divider width, stride;
  u32 elements, count, taps, padding;
};

// Adds up the windows that cover each pixel of a row. A thread writes an element.
DEV void add_overlaps(const OverlapArgs& args) {
  if (thread_index() >= args.elements) return;
  u32 row = u32(thread_index()) / CHANNELS;
  const u32 channel = u32(thread_index()) % CHANNELS;
  u32 last = args.width.split(row) + args.padding;
  u32 tap = args.stride.split(last);
  float sum = 0;
  // Before the first window, the count wraps around.
  for (; tap < args.taps; tap += u32(args.stride.divisor), --last)
    if (last < args.count)
      sum += args.windows[((row * args.count + last) * args.taps + tap) * WIDE + channel];
  args.output[thread_index()] = T(args.bias ? sum + args.bias[channel] : sum);
}
