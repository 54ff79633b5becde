// Around Hopper's convolutions, for inputs with few channels. Defines: T; the CHANNELS; and for
// HEIGHT and WIDTH the kernel, stride and dilation of some windows. A window's taps lie TAP_PITCH
// elements apart, and zeros fill it up to WIDE, whole chunks of 16 bytes.
#include "common.cuh"

struct Axis {
  u32 taps, stride, dilation;
};
constexpr Axis DOWN = {HEIGHT}, ALONG = {WIDTH};
constexpr u32 PER_CHUNK = 16 / sizeof(T), CHUNKS = WIDE / PER_CHUNK;

// `strides` are the input's: between images, rows, pixels and channels.
struct UnfoldArgs {
  const T* input;
  T* output;
  u64 strides[4];
  Divider windows[2];
  u32 size[2], padding[2];
  u64 chunks;
};

// Writes each window as one pixel of a contiguous image. A thread writes a chunk.
DEV void unfold(const UnfoldArgs& args) {
  constexpr Axis down = DOWN, along = ALONG;
  if (u64(thread_index()) >= args.chunks) return;
  u32 image = u32(thread_index()) / CHUNKS;
  const u32 first = u32(thread_index()) % CHUNKS * PER_CHUNK;
  const u32 left = args.windows[1].split(image) * along.stride - args.padding[1];
  const u32 top = args.windows[0].split(image) * down.stride - args.padding[0];
  const T* input = args.input + image * args.strides[0];
  Pack<T, PER_CHUNK> chunk;
  UNROLL for (u32 i = 0; i < PER_CHUNK; ++i) {
    const u32 tap = (first + i) / TAP_PITCH, channel = (first + i) % TAP_PITCH;
    const u32 h = top + tap / along.taps * down.dilation, w = left + tap % along.taps * along.dilation;
    const bool inside =
        tap < down.taps * along.taps && channel < CHANNELS && h < args.size[0] && w < args.size[1];
    const u64 offset = h * args.strides[1] + w * args.strides[2] + channel * args.strides[3];
    chunk[i] = inside ? input[offset] : T(0.f);
  }
  store(args.output + thread_index() * PER_CHUNK, chunk);
}

// `windows` is as `unfold` writes it, with `count` of them along each axis.
struct OverlapArgs {
  const float* windows;
  const T* bias;
  T* output;
  Divider size[2];
  u32 count[2], padding[2];
  u64 elements;
};

// Calls `visit(window, tap)` for each that covers a position, which counts from the padding.
template <u32 TAPS, u32 STRIDE, u32 DILATION, class Visit>
DEV void for_each_cover(u32 position, u32 count, Visit visit) {
  constexpr u32 STEP = DILATION == 1 ? STRIDE : 1;
  UNROLL for (u32 turn = 0; turn < ceil_div(TAPS, STEP); ++turn) {
    const u32 tap = position % STEP + turn * STEP, start = position - tap * DILATION;
    if (tap < TAPS && tap * DILATION <= position && start % STRIDE == 0 && start / STRIDE < count)
      visit(start / STRIDE, tap);
  }
}

// The transpose of `unfold`: adds up the windows that cover each pixel. A thread writes an element.
DEV void add_overlaps(const OverlapArgs& args) {
  constexpr Axis along = ALONG;
  if (u64(thread_index()) >= args.elements) return;
  u32 image = u32(thread_index()) / CHANNELS;
  const u32 channel = u32(thread_index()) % CHANNELS;
  const u32 w = args.size[1].split(image) + args.padding[1];
  const u32 h = args.size[0].split(image) + args.padding[0];
  float sum = 0;
  for_each_cover<HEIGHT>(h, args.count[0], [&](u32 row, u32 r) {
    for_each_cover<WIDTH>(w, args.count[1], [&](u32 column, u32 s) {
      const u32 window = (image * args.count[0] + row) * args.count[1] + column;
      sum += args.windows[window * WIDE + (r * along.taps + s) * TAP_PITCH + channel];
    });
  });
  args.output[thread_index()] = T(args.bias ? sum + args.bias[channel] : sum);
}
