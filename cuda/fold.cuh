// The frame of every reduction: each output folds `length` items in an order that is fixed by the
// plan. A long fold is split, and leaves partial states for another pass of the same kernel.
#pragma once
#include "common.cuh"

struct FoldPlan {
  i64 outputs, length;
  // How many parts each fold is split into, and the items of each.
  i64 splits, span;
  // The threads that share a part, and how far apart they lie in the block.
  u32 lanes, gap;
  // States as [output][split]. Where one is null, the pass reads the input or writes the output.
  const void* from;
  void* to;
};

// An `Op` is made from the arguments and the output's number. It has a `State` of at most ROOM
// bytes, `identity()`, `combine(a, b)`, `locate(item)`, `read(location, item)` and `finish(state)`.
template <class Op, int ROOM = 16, class Args>
DEV void fold(const Args& args) {
  typedef typename Op::State State;
  static_assert(sizeof(State) <= ROOM, "the host leaves no more for a state");
  const FoldPlan& plan = args.plan;
  const u32 width = THREADS / plan.lanes, splits = u32(plan.splits), split = blockIdx.x % splits;
  const u32 lane = threadIdx.x / plan.gap % plan.lanes;
  const u32 slot = plan.gap == 1 ? threadIdx.x / plan.lanes : threadIdx.x % width;
  const i64 output = i64(blockIdx.x / splits) * width + slot;
  const bool exists = output < plan.outputs;
  const Op op(args, exists ? output : 0);
  const i64 end = exists ? least(plan.length, (split + 1) * plan.span) : 0;
  i64 item = split * plan.span + lane;

  State states[4] = {Op::identity(), Op::identity(), Op::identity(), Op::identity()};
  if (plan.from) {
    const State* partial = static_cast<const State*>(plan.from) + output * plan.length;
    for (; item < end; item += plan.lanes) states[0] = Op::combine(states[0], partial[item]);
  } else {
    // Four loads are in flight at once.
    NO_UNROLL for (; item + 3 * plan.lanes < end; item += 4 * plan.lanes) {
      i64 locations[4];
      UNROLL for (int i = 0; i < 4; ++i) locations[i] = op.locate(item + i * plan.lanes);
      UNROLL for (int i = 0; i < 4; ++i)
        states[i] = Op::combine(states[i], op.read(locations[i], item + i * plan.lanes));
    }
    NO_UNROLL for (; item < end; item += plan.lanes)
      states[0] = Op::combine(states[0], op.read(op.locate(item), item));
  }
  State state = Op::combine(Op::combine(states[0], states[1]), Op::combine(states[2], states[3]));
  state = combine_lanes(state, plan.lanes, plan.gap,
                        [](State a, State b) { return Op::combine(a, b); });
  if (lane != 0 || !exists) return;
  if (plan.to) static_cast<State*>(plan.to)[output * splits + split] = state;
  else op.finish(state);
}
