// Reductions over any axes. Defines: the types IN and OUT, the type T to compute in, and RULE.
#include "fold.cuh"

// Array 0 is the input, and array 1 the output.
struct ReduceArgs {
  FoldPlan plan;
  Loops<2> kept;
  Loops<1> reduced;
  const IN* input;
  OUT* output;
};

struct Sum {
  typedef T State;
  static DEV T identity() { return 0; }
  static DEV T combine(T a, T b) { return a + b; }
  static DEV T term(T x, i64) { return x; }
  static DEV T result(T state) { return state; }
};

struct SumSquares : Sum {
  static DEV T term(T x, i64) { return x * x; }
};

struct Prod : Sum {
  static DEV T identity() { return 1; }
  static DEV T combine(T a, T b) { return a * b; }
};

struct Max : Sum {
  static DEV T identity() { return lowest<T>(); }
  static DEV T combine(T a, T b) { return a > b || a != a ? a : b; }
};

struct Min : Sum {
  static DEV T identity() { return highest<T>(); }
  static DEV T combine(T a, T b) { return a < b || a != a ? a : b; }
};

// The position of the first NaN, or else of the first extreme.
template <bool LARGEST>
struct Position {
  struct State {
    T value;
    i64 position;
  };
  static DEV State identity() { return {LARGEST ? lowest<T>() : highest<T>(), highest<i64>()}; }
  static DEV bool beats(T a, T b) { return (LARGEST ? a > b : a < b) || (a != a && b == b); }
  static DEV State combine(State a, State b) {
    const bool first =
        beats(a.value, b.value) || (!beats(b.value, a.value) && a.position < b.position);
    return {first ? a.value : b.value, first ? a.position : b.position};
  }
  static DEV State term(T x, i64 position) { return {x, position}; }
  static DEV i64 result(State state) { return state.position; }
};

typedef Position<true> ArgMax;
typedef Position<false> ArgMin;

struct Reduction : RULE {
  const ReduceArgs& args;
  const Offsets<2> base;

  DEV Reduction(const ReduceArgs& args, i64 output) : args(args), base(args.kept.offsets(output)) {}
  DEV i64 locate(i64 item) const { return base.of[0] + args.reduced.offsets(item).of[0]; }
  DEV State read(i64 at, i64 item) const { return term(convert<T>(args.input[at]), item); }
  DEV void finish(State state) const { args.output[base.of[1]] = convert<OUT>(result(state)); }
};

DEV void reduce(const ReduceArgs& args) { fold<Reduction>(args); }
