// Pooling of channels-last images. A thread computes VEC channels of one pixel, and the gradients
// gather from the windows that cover it. Defines: T, STORED, VEC, and the WINNER type.
#include "common.cuh"

struct Range {
  i64 start, end;
};

// The taps of a window that lie inside the input. Tap `t` reads `origin + t * dilation`.
struct Window {
  i64 origin;
  Range taps;
};

// As `PoolAxis` in rust/src/base.
struct PoolAxis {
  Divider input, output, stride, dilation;
  i64 kernel, padding, adaptive;

  DEV Window window(i64 index) const {
    if (adaptive) {
      const i64 start = output.quotient(index * input.divisor);
      return {start, {0, output.quotient_up((index + 1) * input.divisor) - start}};
    }
    const i64 origin = index * stride.divisor - padding;
    const i64 first = origin < 0 ? dilation.quotient_up(-origin) : 0;
    return {origin, {first, least(kernel, dilation.quotient_up(input.divisor - origin))}};
  }

  DEV Range covering(i64 position) const {
    if (adaptive) {
      const i64 scaled = position * output.divisor;
      return {input.quotient(scaled), input.quotient_up(scaled + output.divisor)};
    }
    const i64 padded = position + padding, earliest = padded - (kernel - 1) * dilation.divisor;
    return {earliest > 0 ? stride.quotient_up(earliest) : 0,
            least(output.divisor, stride.quotient(padded) + 1)};
  }

  // The tap of window `index` that reads a position which it covers, or -1.
  DEV i64 tap(i64 index, i64 position) const {
    i64 distance = position - window(index).origin;
    return dilation.split(distance) == 0 ? distance : -1;
  }

  DEV i64 size(i64 index, bool with_padding) const {
    const Window w = window(index);
    if (with_padding && !adaptive) return least(kernel, input.divisor + padding - w.origin);
    return w.taps.end - w.taps.start;
  }
};

struct PoolArgs {
  const STORED* source;
  STORED* target;
  WINNER* winners;
  PoolAxis down, along;
  Divider packs;
  i64 count, fixed_divisor, with_padding;

  DEV T divisor(i64 row, i64 column) const {
    if (fixed_divisor != 0) return T(fixed_divisor);
    return T(down.size(row, with_padding) * along.size(column, with_padding));
  }

  DEV WINNER winner(i64 tap_row, i64 tap_column, i64 row, i64 column) const {
    if constexpr (same<WINNER, u8>) return WINNER(tap_row * along.kernel + tap_column);
    else return WINNER(row * along.input.divisor + column);
  }
};

// This thread's pixel of the target, and the way to the same channels in the source.
struct Pixel {
  i64 row, column, base, row_stride, column_stride;

  DEV Pixel(const PoolArgs& args, bool backward) {
    i64 image = thread_index();
    const i64 channel = args.packs.split(image) * VEC;
    column = backward ? args.along.input.split(image) : args.along.output.split(image);
    row = backward ? args.down.input.split(image) : args.down.output.split(image);
    column_stride = args.packs.divisor * VEC;
    row_stride = column_stride * (backward ? args.along.output.divisor : args.along.input.divisor);
    base = image * row_stride * (backward ? args.down.output.divisor : args.down.input.divisor) +
           channel;
  }

  DEV i64 source(i64 i, i64 j) const { return base + i * row_stride + j * column_stride; }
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
  NO_UNROLL for (i64 i = rows.taps.start; i < rows.taps.end; ++i) {
    NO_UNROLL for (i64 j = columns.taps.start; j < columns.taps.end; ++j, first = false) {
      const i64 row = rows.origin + i * args.down.dilation.divisor;
      const i64 column = columns.origin + j * args.along.dilation.divisor;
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
  constexpr i64 PIECE = 256;
  Pack<T, VEC> means = {};
  NO_UNROLL for (i64 i = rows.taps.start; i < rows.taps.end; ++i) {
    NO_UNROLL for (i64 start = columns.taps.start; start < columns.taps.end; start += PIECE) {
      Pack<T, VEC> sums = {};
      for (i64 j = start; j < least(start + PIECE, columns.taps.end); ++j) {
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
  NO_UNROLL for (i64 row = rows.start; row < rows.end; ++row)
    NO_UNROLL for (i64 column = columns.start; column < columns.end; ++column)
      add(sums, pixel, row, column);
  store_as(args.target + thread_index() * VEC, sums);
}

DEV void max_pool_grad(const PoolArgs& args) {
  gather_gradient(args, [&](Pack<T, VEC>& sums, const Pixel& pixel, i64 row, i64 column) {
    const i64 i = args.down.tap(row, pixel.row), j = args.along.tap(column, pixel.column);
    if (i < 0 || j < 0) return;
    const WINNER own = args.winner(i, j, pixel.row, pixel.column);
    const auto gradients = load_as<T, VEC>(args.source + pixel.source(row, column));
    const auto winners = load<VEC>(args.winners + pixel.source(row, column));
    UNROLL for (int lane = 0; lane < VEC; ++lane)
      if (winners[lane] == own) sums[lane] += gradients[lane];
  });
}

DEV void avg_pool_grad(const PoolArgs& args) {
  gather_gradient(args, [&](Pack<T, VEC>& sums, const Pixel& pixel, i64 row, i64 column) {
    const T share = 1 / args.divisor(row, column);
    const auto gradients = load_as<T, VEC>(args.source + pixel.source(row, column));
    UNROLL for (int lane = 0; lane < VEC; ++lane) sums[lane] += gradients[lane] * share;
  });
}
