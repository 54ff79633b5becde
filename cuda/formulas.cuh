// The functions that the table in rust/src/backend/pointwise.rs calls, for the type T.
#pragma once
#include "common.cuh"

namespace formulas {

constexpr T ZERO = 0, ONE = 1;

DEV T select(bool condition, T yes, T no) { return condition ? yes : no; }
DEV T flag(bool condition) { return condition ? ONE : ZERO; }

// Calls the library's function for floats or for doubles.
#define LIBRARY(name, function)                                       \
  template <class... Inputs>                                          \
  DEV T name(Inputs... inputs) {                                      \
    if constexpr (same<T, float>) return T(::function##f(inputs...)); \
    else return T(::function(inputs...));                             \
  }

#if INTEGER

DEV bool is_nan(T) { return false; }
DEV bool is_infinite(T) { return false; }
DEV T abs(T x) { return x < 0 ? T(0 - u64(x)) : x; }
DEV T floor(T x) { return x; }
DEV T ceil(T x) { return x; }
DEV T round_even(T x) { return x; }
DEV T trunc(T x) { return x; }
DEV T fmod(T a, T b) { return b == 0 || b == -1 ? 0 : a % b; }
DEV T trunc_divide(T a, T b) { return b == 0 ? 0 : b == -1 ? T(0 - u64(a)) : a / b; }

DEV T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  return trunc_divide(a, b) - flag(rest != 0 && (rest < 0) != (b < 0));
}

// A negative power is rounded towards zero.
DEV T pow(T base, T exponent) {
  u64 power = exponent >= 0 || abs(base) == 1, factor = base;
  for (u64 bits = exponent; bits != 0; bits >>= 1, factor *= factor)
    if (bits & 1) power *= factor;
  return T(power);
}

#else

LIBRARY(abs, fabs)
LIBRARY(floor, floor)
LIBRARY(ceil, ceil)
LIBRARY(round_even, rint)
LIBRARY(trunc, trunc)
LIBRARY(fmod, fmod)
LIBRARY(pow, pow)
LIBRARY(sqrt, sqrt)
LIBRARY(exp, exp)
LIBRARY(expm1, expm1)
LIBRARY(log, log)
LIBRARY(log1p, log1p)
LIBRARY(log2, log2)
LIBRARY(log10, log10)
LIBRARY(sin, sin)
LIBRARY(cos, cos)
LIBRARY(tan, tan)
LIBRARY(asin, asin)
LIBRARY(acos, acos)
LIBRARY(atan, atan)
LIBRARY(atan2, atan2)
LIBRARY(hypot, hypot)
LIBRARY(sinh, sinh)
LIBRARY(cosh, cosh)
LIBRARY(tanh, tanh)
LIBRARY(erf, erf)
LIBRARY(normal_cdf, normcdf)
LIBRARY(copysign, copysign)
LIBRARY(round, round)
LIBRARY(sin_pi, sinpi)
LIBRARY(cos_pi, cospi)

DEV bool is_nan(T x) { return x != x; }
DEV bool is_infinite(T x) { return abs(x) == highest<T>(); }
DEV T trunc_divide(T a, T b) { return trunc(a / b); }
DEV T normal_pdf(T x) { return exp(T(-0.5) * x * x) * T(0.3989422804014327); }

// Python's `//`. The floor of `a / b` would be one too high where that rounds up.
DEV T floor_divide(T a, T b) {
  const T rest = fmod(a, b);
  const T whole = round((a - rest) / b) - flag(rest != 0 && (rest < 0) != (b < 0));
  return b == 0 ? a / b : whole == 0 ? copysign(T(0), a / b) : whole;
}

DEV T sigmoid(T x) {
  const T small = exp(-abs(x));
  return select(x >= 0, 1, small) / (1 + small);
}

#endif

DEV T clamp(T x, T low, T high) {
  const T raised = select(x < low || is_nan(low), low, x);
  return select(raised > high || is_nan(high), high, raised);
}

// The remainder with the sign of the divisor.
DEV T floor_remainder(T a, T b) {
  const T rest = fmod(a, b);
  return rest != 0 && (rest < 0) != (b < 0) ? rest + b : rest;
}

}  // namespace formulas
