// Optimiser steps for many parameters in one launch. Defines: T, SPAN elements per block, and
// whether the slots are in a TABLE or among the SLOTS of the argument.
#include "formulas.cuh"

struct Slot {
  T* parameter;
  const T* gradient;
  T* states[3];
  // `end_block` counts the blocks of this slot and those before it.
  i64 count, end_block;
  double extra[2];
};

struct StepArgs {
  Slot slots[SLOTS];
  const Slot* table;
  i64 count;
  double sign, decay, settings[5];
};

// Calls `update(slot, index, gradient to descend along)` for this thread's elements.
template <class Update>
DEV void step(const StepArgs& args, Update update) {
  const auto slot_at = [&](int number) -> const Slot& {
    if constexpr (TABLE) return args.table[number];
    else return args.slots[number];
  };
  int number = 0;
  for (int last = int(args.count) - 1; number < last;) {
    const int middle = (number + last) / 2;
    if (blockIdx.x < slot_at(middle).end_block) last = middle;
    else number = middle + 1;
  }
  const Slot slot = slot_at(number);
  const i64 start = (blockIdx.x - (number ? slot_at(number - 1).end_block : 0)) * SPAN;
  const T sign = T(args.sign), decay = T(args.decay);
  NO_UNROLL for (i64 i = start + threadIdx.x; i < least(start + SPAN, slot.count); i += THREADS) {
    const T gradient = sign * slot.gradient[i];
    update(slot, i, decay == 0 ? gradient : gradient + decay * slot.parameter[i]);
  }
}

// The state is the velocity, and `extra[0]` says that it holds nothing yet.
DEV void sgd_step(const StepArgs& args) {
  const T lr = T(args.settings[0]), momentum = T(args.settings[1]), inflow = T(args.settings[2]);
  const bool nesterov = args.settings[3] != 0;
  step(args, [&](const Slot& slot, i64 i, T g) {
    const T parameter = slot.parameter[i];
    if (T* velocity = slot.states[0]) {
      const T v = velocity[i] = slot.extra[0] != 0 ? g : momentum * velocity[i] + inflow * g;
      g = nesterov ? g + momentum * v : v;
    }
    slot.parameter[i] = parameter - lr * g;
  });
}

// The states are the mean, the mean square and its peak; `extra` has the bias corrections.
DEV void adam_step(const StepArgs& args) {
  const T inflow1 = T(args.settings[0]), beta2 = T(args.settings[1]), inflow2 = T(args.settings[2]);
  const T eps = T(args.settings[3]), shrink = T(args.settings[4]);
  step(args, [&](const Slot& slot, i64 i, T g) {
    const T parameter = slot.parameter[i], old_mean = slot.states[0][i];
    T v = beta2 * slot.states[1][i] + inflow2 * g * g;
    const T m = slot.states[0][i] = old_mean + inflow1 * (g - old_mean);
    slot.states[1][i] = v;
    if (T* peak = slot.states[2]) v = peak[i] = peak[i] > v ? peak[i] : v;
    const T root = formulas::sqrt(v) * T(slot.extra[1]) + eps;
    slot.parameter[i] = parameter * shrink - T(slot.extra[0]) * m / root;
  });
}
