// Elementwise kernels and copies.
//
// Defines: the compute type T and whether it is an INTEGER; OUT; the types of the INPUTS and their
// number ARITY; the formula's PARAMETERS and the FORMULA; VEC elements per thread.
#include "formulas.cuh"

namespace formulas {
DEV T formula(PARAMETERS) { return FORMULA; }
}  // namespace formulas

// Array 0 is the output. An input without an address is the constant with these bits.
struct MapArgs {
  Loops<ARITY + 1> loops;
  OUT* output;
  const void* inputs[ARITY];
  u64 constants[ARITY];
};

template <class In>
DEV Pack<T, VEC> read(const MapArgs& args, const Offsets<ARITY + 1>& offsets, int input) {
  const In* address = static_cast<const In*>(args.inputs[input]);
  const i64 offset = offsets.of[input + 1];
  Pack<T, VEC> values;
  if (address && (VEC == 1 || args.loops.axes[0].strides[input + 1] != 0)) {
    values = load_as<T, VEC>(address + offset);
  } else {
    const T value = address ? convert<T>(address[offset]) : from_bits<T>(args.constants[input]);
    UNROLL for (int lane = 0; lane < VEC; ++lane) values[lane] = value;
  }
  return values;
}

// Reads the inputs that are still to come, appending each to `values`, then applies the formula.
template <class... Rest>
struct Inputs {
  template <class... Values>
  static DEV void apply(const MapArgs& args, const Offsets<ARITY + 1>& offsets, Values... values) {
    Pack<T, VEC> results;
    UNROLL for (int lane = 0; lane < VEC; ++lane)
      results[lane] = formulas::formula(values[lane]...);
    store_as(args.output + offsets.of[0], results);
  }
};

template <class Next, class... Rest>
struct Inputs<Next, Rest...> {
  template <class... Values>
  static DEV void apply(const MapArgs& args, const Offsets<ARITY + 1>& offsets, Values... values) {
    Inputs<Rest...>::apply(args, offsets, values..., read<Next>(args, offsets, sizeof...(Values)));
  }
};

DEV void map(const MapArgs& args) {
  if (thread_index() < args.loops.count)
    Inputs<INPUTS>::apply(args, args.loops.offsets(thread_index()));
}
