// Passes over a dense matrix with a column for each channel, such as channels-last activations.
// A thread keeps to VEC channels, so that what it knows of them stays in registers.
#pragma once
#include "common.cuh"

// The rows that a thread has in flight.
constexpr int AT_ONCE = 4;

// A block has `width` vectors of a row, and as many rows at a time as it has threads for. `splits`
// blocks take the rows of one of the `strips` in turns. Where several `matrices` follow each other,
// their sums are numbered through.
struct ChannelPlan {
  i64 rows, channels, matrices;
  u32 width, strips, splits;
  // Not 0 in the pass that adds up the splits: that many threads share a channel.
  u32 finishers;
  // As [split][sum][channel].
  double* partial;

  DEV i64 all_channels() const { return matrices * channels; }
};

// What one thread visits.
struct Column {
  const ChannelPlan& plan;
  const u32 lanes = THREADS / plan.width, lane = threadIdx.x / plan.width;
  const u32 split = blockIdx.x / plan.strips % plan.splits, matrix = blockIdx.x / plan.strips / plan.splits;
  const i64 strip_start = i64(blockIdx.x % plan.strips) * plan.width * VEC;
  const i64 wanted = strip_start + threadIdx.x % plan.width * VEC;
  const i64 first_row = i64(split) * lanes + lane;
  const bool exists = lane < lanes && wanted < plan.channels && first_row < plan.rows;
  // An idle thread may load what the first one does.
  const i64 channel = exists ? wanted : 0, skipped = exists ? first_row : 0;

  DEV explicit Column(const ChannelPlan& plan) : plan(plan) {}

  template <bool BACKWARDS>
  DEV i64 first_offset() const {
    return (matrix * plan.rows + (BACKWARDS ? plan.rows - 1 - skipped : skipped)) * plan.channels + channel;
  }

  // Calls `use(fetch(offset), offset)` for each row.
  template <bool BACKWARDS, class Fetch, class Use>
  DEV void for_each_row(Fetch fetch, Use use) const {
    const i64 turn = i64(plan.splits) * lanes, step = (BACKWARDS ? -turn : turn) * plan.channels;
    i64 at = first_offset<BACKWARDS>(), left = exists ? plan.rows - first_row : 0;
    NO_UNROLL for (; left > (AT_ONCE - 1) * turn; left -= AT_ONCE * turn, at += AT_ONCE * step) {
      decltype(fetch(at)) fetched[AT_ONCE];
      UNROLL for (int i = 0; i < AT_ONCE; ++i) fetched[i] = fetch(at + i * step);
      UNROLL for (int i = 0; i < AT_ONCE; ++i) use(fetched[i], at + i * step);
    }
    if (left <= 0) return;
    // Under a condition, each load would wait for the one before.
    decltype(fetch(at)) fetched[AT_ONCE - 1];
    UNROLL for (int i = 0; i < AT_ONCE - 1; ++i) fetched[i] = fetch(left > i * turn ? at + i * step : at);
    UNROLL for (int i = 0; i < AT_ONCE - 1; ++i)
      if (left > i * turn) use(fetched[i], at + i * step);
  }

  template <class Value>
  DEV Pack<Value, VEC> own(const Value* per_channel, Value absent = 0) const {
    Pack<Value, VEC> values;
    UNROLL for (int i = 0; i < VEC; ++i) values[i] = absent;
    return per_channel ? load<VEC>(per_channel + channel) : values;
  }
};

template <int SUMS>
struct Totals {
  double of[SUMS];
};

template <class Op, class Args>
DEV void add_up_splits(const Args& args) {
  typedef Totals<Op::SUMS> Sums;
  const ChannelPlan& plan = args.plan;
  const u32 width = THREADS / plan.finishers, lane = threadIdx.x / width;
  const i64 channel = i64(blockIdx.x) * width + threadIdx.x % width;
  const u32 end = channel < plan.all_channels() ? plan.splits : 0;
  Sums sums = {};
  NO_UNROLL for (u32 first = lane; first < end; first += AT_ONCE * plan.finishers) {
    Sums parts[AT_ONCE] = {};
    UNROLL for (int i = 0; i < AT_ONCE; ++i) {
      const i64 split = first + i * plan.finishers;
      UNROLL for (int k = 0; k < Op::SUMS; ++k)
        if (split < end) parts[i].of[k] = plan.partial[(split * Op::SUMS + k) * plan.all_channels() + channel];
    }
    UNROLL for (int i = 0; i < AT_ONCE; ++i)
      UNROLL for (int k = 0; k < Op::SUMS; ++k) sums.of[k] += parts[i].of[k];
  }
  sums = combine_lanes(sums, plan.finishers, width, [](Sums a, const Sums& b) {
    UNROLL for (int k = 0; k < Op::SUMS; ++k) a.of[k] += b.of[k];
    return a;
  });
  if (lane == 0 && channel < plan.all_channels()) Op::finish(args, channel, sums);
}

// Takes SUMS sums of each channel. A thread sums its short run in T, since most GPUs are slow with
// doubles, and the runs are added as doubles. Rows are read from the last, which the kernel before
// has left in the cache, to the first, which the next one starts with.
//
// An `Op` is made from the arguments and the `Column`. It has `fetch(offset)`, `add(fetched)`,
// `totals(index in the vector)` and a static `finish(args, channel, totals)`.
template <class Op, class Args>
DEV void sum_channels(const Args& args) {
  // The odd pitch keeps the channels of a vector in different banks.
  __shared__ double runs[Op::SUMS][VEC][THREADS + 1];
  const ChannelPlan& plan = args.plan;
  if (plan.finishers) return add_up_splits<Op>(args);
  const Column column(plan);
  Op op(args, column);
  column.for_each_row<true>([&](i64 at) { return op.fetch(at); },
                            [&](const auto& fetched, i64) { op.add(fetched); });
  UNROLL for (int i = 0; i < VEC; ++i) {
    const Totals<Op::SUMS> run = op.totals(i);
    UNROLL for (int k = 0; k < Op::SUMS; ++k) runs[k][i][threadIdx.x] = column.exists ? run.of[k] : 0;
  }
  __syncthreads();
  const u32 count = u32(least<i64>(plan.width * VEC, plan.channels - column.strip_start));
  NO_UNROLL for (u32 index = threadIdx.x; index < count; index += THREADS) {
    Totals<Op::SUMS> sums = {};
    for (u32 lane = 0; lane < column.lanes; ++lane)
      UNROLL for (int k = 0; k < Op::SUMS; ++k)
        sums.of[k] += runs[k][index % VEC][lane * plan.width + index / VEC];
    const i64 channel = column.matrix * plan.channels + column.strip_start + index;
    if (plan.splits == 1) Op::finish(args, channel, sums);
    else UNROLL for (int k = 0; k < Op::SUMS; ++k)
      plan.partial[(i64(column.split) * Op::SUMS + k) * plan.all_channels() + channel] = sums.of[k];
  }
}
