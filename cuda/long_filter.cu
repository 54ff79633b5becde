// Long 1-D filters, one for each channel. All three passes are one correlation:
//   output[i] = sum over k of signal[i + k + shift] * filter[k].
// For the weight gradient the "filter" is the output's gradient, and blocks share its terms.
//
// Defines: STORED, the type OUT of the output, and the RUN of outputs that a thread has.
#include "common.cuh"

// How many terms are in shared memory at once.
constexpr int CHUNK = 256, TILE = THREADS * RUN;

template <class Element>
struct Rows {
  Element* data;
  i64 row_stride, channel_stride, step;

  DEV Element& at(u32 row, u32 channel, i64 index) const {
    return data[row * row_stride + channel * channel_stride + index * step];
  }
};

// Each of a row's `parts` has `span` terms, and a row of its own in the output.
struct CorrelateArgs {
  Rows<const STORED> signal, filter;
  Rows<OUT> output;
  const STORED* bias;
  Divider channels, tiles, parts;
  i64 shift, length, terms, span, outputs;
};

DEV void correlate(const CorrelateArgs& args) {
  __shared__ Pack<float, RUN> signal[(TILE + CHUNK) / RUN], filter[CHUNK / RUN];
  u32 row = blockIdx.x;
  const u32 channel = args.channels.split(row), tile = args.tiles.split(row), output_row = row;
  const i64 first_term = args.parts.split(row) * args.span, first = i64(tile) * TILE;
  const i64 end = least(first_term + args.span, args.terms), own = first + threadIdx.x * RUN;
  float totals[RUN] = {};
  NO_UNROLL for (i64 start = first_term; start < end; start += CHUNK) {
    const int count = int(least<i64>(CHUNK, end - start));
    __syncthreads();
    UNROLL for (int i = threadIdx.x; i < TILE + CHUNK; i += THREADS) {
      const i64 index = first + start + args.shift + i;
      const bool inside = u64(index) < u64(args.length);
      signal[i / RUN][i % RUN] = inside ? convert<float>(args.signal.at(row, channel, index)) : 0.f;
    }
    UNROLL for (int k = threadIdx.x; k < CHUNK; k += THREADS)
      filter[k / RUN][k % RUN] = k < count ? convert<float>(args.filter.at(row, channel, start + k)) : 0.f;
    __syncthreads();
    if (own >= args.outputs) continue;
    float sums[RUN] = {};
    Pack<float, RUN> near = signal[threadIdx.x];
    const auto add_terms = [&](int run, int terms) {
      const Pack<float, RUN> far = signal[threadIdx.x + run + 1], weights = filter[run];
      UNROLL for (int k = 0; k < RUN; ++k) {
        // A zero weight would not do past the end, since the signal may hold a NaN.
        if (k >= terms) break;
        UNROLL for (int i = 0; i < RUN; ++i)
          sums[i] = fmaf(i + k < RUN ? near[(i + k) % RUN] : far[(i + k) % RUN], weights[k], sums[i]);
      }
      near = far;
    };
    for (int run = 0; run < count / RUN; ++run) add_terms(run, RUN);
    if (count % RUN) add_terms(count / RUN, count % RUN);
    UNROLL for (int i = 0; i < RUN; ++i) totals[i] += sums[i];
  }
  const float bias = args.bias ? convert<float>(args.bias[channel]) : 0.f;
  UNROLL for (int i = 0; i < RUN; ++i)
    if (own + i < args.outputs)
      args.output.at(output_row, channel, own + i) = convert<OUT>(totals[i] + bias);
}
