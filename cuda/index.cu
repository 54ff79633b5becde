// Gather and scatter, without atomic sums. Defines: T, and for scatter whether to ACCUMULATE.
#include "common.cuh"

// The first index out of range since the host last looked.
struct Fault {
  u64 raised;
  i64 index, axis, size;
};

// The loops are over `plain`, which has the index's shape, `index` and `indexed`. Those of a
// scatter leave out the indexed axis, which has `length` elements.
struct IndexArgs {
  Loops<3> loops;
  T *plain, *indexed;
  const i64 *index, *order;
  Fault* fault;
  i64 axis, size, length;
  i64 plain_step, index_step, indexed_step;
};

// The element that `index` picks, or null after noting the fault.
DEV T* pick(const IndexArgs& args, i64 offset, i64 index) {
  if (u64(index) < u64(args.size)) return args.indexed + offset + index * args.indexed_step;
  if (atomicCAS(&args.fault->raised, 0ull, 1ull) == 0) {
    args.fault->index = index;
    args.fault->axis = args.axis;
    args.fault->size = args.size;
  }
  return nullptr;
}

DEV void gather(const IndexArgs& args) {
  if (thread_index() >= args.loops.count) return;
  const Offsets<3> at = args.loops.offsets(thread_index());
  const T* source = pick(args, at.of[2], args.index[at.of[1]]);
  args.plain[at.of[0]] = source ? *source : T{};
}

template <class A>
DEV A deposit(A old, A value) {
  if constexpr (!ACCUMULATE) return value;
  else if constexpr (same<A, Truth>) return {old.byte || value.byte};
  else return A(old + value);
}

// A thread works through a whole line along the axis.
DEV void scatter_lines(const IndexArgs& args) {
  if (thread_index() >= args.loops.count) return;
  const Offsets<3> at = args.loops.offsets(thread_index());
  NO_UNROLL for (i64 i = 0; i < args.length; ++i)
    if (T* target = pick(args, at.of[2], args.index[at.of[1] + i * args.index_step]))
      *target = deposit(*target, args.plain[at.of[0] + i * args.plain_step]);
}

// `order` stably sorts each line of the index, and both are contiguous along it. There is a thread
// for each place in that order, and the one at the start of a run of equal indices does the run.
DEV void scatter_sorted(const IndexArgs& args) {
  i64 place = thread_index() / args.loops.count;
  if (place >= args.length) return;
  const Offsets<3> at = args.loops.offsets(thread_index() - place * args.loops.count);
  const i64 *index = args.index + at.of[1], *order = args.order + at.of[1];
  const i64 chosen = index[order[place]];
  if (place > 0 && index[order[place - 1]] == chosen) return;
  T* target = pick(args, at.of[2], chosen);
  if (!target) return;
  T value = *target;
  NO_UNROLL for (; place < args.length && index[order[place]] == chosen; ++place)
    value = deposit(value, args.plain[at.of[0] + order[place] * args.plain_step]);
  *target = value;
}
