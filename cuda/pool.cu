// Pooling of channels-last images. A thread computes VEC channels of one pixel, and the gradients
// gather from the windows that cover it. Defines: T, STORED, VEC, the types WINNER and INDEX, and
// for HEIGHT and WIDTH the kernel and the stride, or zeros.
#include "common.cuh"

typedef INDEX Index;

struct Range {
  Index start, end;
};

// The taps of a window that lie inside the input. Tap `t` reads `origin + t * dilation`.
struct Window {
  Index origin;
  Range taps;
};

// Divides `n` and returns the remainder.
DEV i64 split(const Divider& divider, i64& n) { return divider.split(n); }
DEV int split(const Divider& divider, int& n) {
  u32 narrow = n;
  const int remainder = divider.split(narrow);
  return n = narrow, remainder;
}

// As `PoolAxis` in rust/src/base. With a STRIDE above 0, the windows are known and not dilated.
template <int KERNEL_SIZE, int STRIDE>
struct PoolAxis {
  Divider input, output, any_stride, any_dilation;
  i64 any_kernel, padding, adaptive;

  DEV bool is_adaptive() const { return !STRIDE && adaptive; }
  DEV Index length() const { return Index(input.divisor); }
  DEV Index kernel() const { return STRIDE ? KERNEL_SIZE : Index(any_kernel); }
  DEV Index stride() const { return STRIDE ? STRIDE : Index(any_stride.divisor); }
  DEV Index dilation() const { return STRIDE ? 1 : Index(any_dilation.divisor); }
  DEV Index strides_in(Index n) const { return STRIDE ? n / stride() : Index(any_stride.quotient(n)); }
  DEV Index taps_in(Index n) const { return STRIDE ? n : Index(any_dilation.quotient_up(n)); }

  DEV Window window(Index index) const {
    if (is_adaptive()) {
      const i64 start = output.quotient(index * input.divisor);
      return {Index(start), {0, Index(output.quotient_up((index + 1) * input.divisor) - start)}};
    }
    const Index origin = index * stride() - Index(padding);
    return {origin, {origin < 0 ? taps_in(-origin) : 0, least(kernel(), taps_in(length() - origin))}};
  }

  DEV Range covering(Index position) const {
    if (is_adaptive()) {
      const i64 scaled = position * output.divisor;
      return {Index(input.quotient(scaled)), Index(input.quotient_up(scaled + output.divisor))};
    }
    const Index padded = position + Index(padding), earliest = padded - (kernel() - 1) * dilation();
    return {earliest > 0 ? strides_in(earliest + stride() - 1) : 0,
            least(Index(output.divisor), strides_in(padded) + 1)};
  }

  // The tap of window `index` that reads a position which it covers, or -1.
  DEV Index tap(Index index, Index position) const {
    Index distance = position - window(index).origin;
    return STRIDE || split(any_dilation, distance) == 0 ? distance : -1;
  }

  DEV Index size(Index index, bool with_padding) const {
    const Window w = window(index);
    if (with_padding && !is_adaptive()) return least(kernel(), length() + Index(padding) - w.origin);
    return w.taps.end - w.taps.start;
  }
};

struct PoolArgs {
  const STORED* source;
  STORED* target;
  WINNER* winners;
  PoolAxis<HEIGHT> down;
  PoolAxis<WIDTH> along;
  Divider packs;
  i64 count, fixed_divisor, with_padding;

  DEV T divisor(Index row, Index column) const {
    if (fixed_divisor != 0) return T(fixed_divisor);
    return T(down.size(row, with_padding) * along.size(column, with_padding));
  }

  DEV WINNER winner(Index tap_row, Index tap_column, Index row, Index column) const {
    if constexpr (same<WINNER, u8>) return WINNER(tap_row * along.kernel() + tap_column);
    else return WINNER(row * along.length() + column);
  }
};

// This thread's pixel of the target, and the way to the same channels in the source.
struct Pixel {
  Index row, column, base, row_stride, column_stride;

  DEV Pixel(const PoolArgs& args, bool backward) {
    Index image = Index(thread_index());
    const Index channel = split(args.packs, image) * VEC;
    column = split(backward ? args.along.input : args.along.output, image);
    row = split(backward ? args.down.input : args.down.output, image);
    column_stride = Index(args.packs.divisor) * VEC;
    row_stride = column_stride * Index((backward ? args.along.output : args.along.input).divisor);
    base = image * row_stride * Index((backward ? args.down.output : args.down.input).divisor) + channel;
  }

  DEV Index source(Index i, Index j) const { return base + i * row_stride + j * column_stride; }
};

DEV void max_pool(const PoolArgs& args) {
  if (thread_index() >= args.count) return;
  const Pixel pixel(args, false);
  const Window rows = args.down.window(pixel.row), columns = args.along.window(pixel.column);
  Pack<T, VEC> best;
  Pack<WINNER, VEC> winners;
  UNROLL for (int lane = 0; lane < VEC; ++lane) {
    best[lane] = lowest<T>();
    winners[lane] = WINNER(same<WINNER, u8> ? 0 : -1);
  }
  bool first = true;
  NO_UNROLL for (Index i = rows.taps.start; i < rows.taps.end; ++i) {
    NO_UNROLL for (Index j = columns.taps.start; j < columns.taps.end; ++j, first = false) {
      const Index row = rows.origin + i * args.down.dilation();
      const Index column = columns.origin + j * args.along.dilation();
      const Pack<T, VEC> values = load_as<T, VEC>(args.source + pixel.source(row, column));
      UNROLL for (int lane = 0; lane < VEC; ++lane) {
        if (!first && (values[lane] <= best[lane] || best[lane] != best[lane])) continue;
        best[lane] = values[lane];
        winners[lane] = args.winner(i, j, row, column);
      }
    }
  }
  store_as(args.target + thread_index() * VEC, best);
  if (args.winners) store(args.winners + thread_index() * VEC, winners);
}

DEV void avg_pool(const PoolArgs& args) {
  if (thread_index() >= args.count) return;
  const Pixel pixel(args, false);
  const Window rows = args.down.window(pixel.row), columns = args.along.window(pixel.column);
  // Long rows are summed in pieces, which keeps rounding errors from piling up.
  constexpr Index PIECE = 256;
  Pack<T, VEC> means = {};
  NO_UNROLL for (Index i = rows.taps.start; i < rows.taps.end; ++i) {
    NO_UNROLL for (Index start = columns.taps.start; start < columns.taps.end; start += PIECE) {
      Pack<T, VEC> sums = {};
      NO_UNROLL for (Index j = start; j < least(start + PIECE, columns.taps.end); ++j) {
        const auto values =
            load_as<T, VEC>(args.source + pixel.source(rows.origin + i, columns.origin + j));
        UNROLL for (int lane = 0; lane < VEC; ++lane) sums[lane] += values[lane];
      }
      UNROLL for (int lane = 0; lane < VEC; ++lane) means[lane] += sums[lane];
    }
  }
  const T divisor = args.divisor(pixel.row, pixel.column);
  UNROLL for (int lane = 0; lane < VEC; ++lane) means[lane] /= divisor;
  store_as(args.target + thread_index() * VEC, means);
}

// Calls `add(sums, pixel, row, column)` for each window that covers this thread's pixel.
template <class Add>
DEV void gather_gradient(const PoolArgs& args, Add add) {
  if (thread_index() >= args.count) return;
  const Pixel pixel(args, true);
  const Range rows = args.down.covering(pixel.row), columns = args.along.covering(pixel.column);
  Pack<T, VEC> sums = {};
  NO_UNROLL for (Index row = rows.start; row < rows.end; ++row)
    NO_UNROLL for (Index column = columns.start; column < columns.end; ++column)
      add(sums, pixel, row, column);
  store_as(args.target + thread_index() * VEC, sums);
}

DEV void max_pool_grad(const PoolArgs& args) {
  gather_gradient(args, [&](Pack<T, VEC>& sums, const Pixel& pixel, Index row, Index column) {
    const Index i = args.down.tap(row, pixel.row), j = args.along.tap(column, pixel.column);
    if (i < 0 || j < 0) return;
    const WINNER own = args.winner(i, j, pixel.row, pixel.column);
    const auto gradients = load_as<T, VEC>(args.source + pixel.source(row, column));
    const auto winners = load<VEC>(args.winners + pixel.source(row, column));
    UNROLL for (int lane = 0; lane < VEC; ++lane)
      if (winners[lane] == own) sums[lane] += gradients[lane];
  });
}

DEV void avg_pool_grad(const PoolArgs& args) {
  gather_gradient(args, [&](Pack<T, VEC>& sums, const Pixel& pixel, Index row, Index column) {
    const T share = 1 / args.divisor(row, column);
    const auto gradients = load_as<T, VEC>(args.source + pixel.source(row, column));
    UNROLL for (int lane = 0; lane < VEC; ++lane) sums[lane] += gradients[lane] * share;
  });
}
