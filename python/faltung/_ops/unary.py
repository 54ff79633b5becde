"""Elementwise functions of one tensor. Those with fractional results turn integers into floats."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING

from faltung._core.precision import computed_in_float32
from faltung._core.types import bool_, finfo
from faltung._native import Pointwise
from faltung._ops.arguments import public_op, unary_in_place
from faltung._ops.complex_pair import ComplexPair

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = [
    "abs",
    "acos",
    "asin",
    "atan",
    "atanh",
    "ceil",
    "cos",
    "cosh",
    "deg2rad",
    "erf",
    "exp",
    "exp2",
    "expm1",
    "floor",
    "frac",
    "log",
    "log1p",
    "log2",
    "log10",
    "logit",
    "nan_to_num",
    "neg",
    "rad2deg",
    "reciprocal",
    "relu",
    "relu_",
    "round",
    "rsqrt",
    "sigmoid",
    "sigmoid_",
    "sign",
    "sin",
    "sinc",
    "sinh",
    "sqrt",
    "square",
    "tan",
    "tanh",
    "tanh_",
    "trunc",
]

_abs = Pointwise("abs")
_round = Pointwise("round")
_neg = Pointwise("neg")
_sign = Pointwise("sign")
_square = Pointwise("square")
_reciprocal = Pointwise("reciprocal")
_sqrt = Pointwise("sqrt")
_rsqrt = Pointwise("rsqrt")
_exp = Pointwise("exp")
_expm1 = Pointwise("expm1")
_log = Pointwise("log")
_log1p = Pointwise("log1p")
_log2 = Pointwise("log2")
_log10 = Pointwise("log10")
_sin = Pointwise("sin")
_cos = Pointwise("cos")
_tan = Pointwise("tan")
_asin = Pointwise("asin")
_acos = Pointwise("acos")
_atan = Pointwise("atan")
_sinh = Pointwise("sinh")
_cosh = Pointwise("cosh")
_tanh = Pointwise("tanh")
_erf = Pointwise("erf")
_sigmoid = Pointwise("sigmoid")
_relu = Pointwise("relu")
_floor = Pointwise("floor")
_ceil = Pointwise("ceil")
_trunc = Pointwise("trunc")
_pow = Pointwise("pow")
_where = Pointwise("where")
_isnan = Pointwise("isnan")


@public_op
def abs(input: Tensor | ComplexPair) -> Tensor:
    """The absolute value, or the magnitude of a complex tensor."""
    return input.abs() if isinstance(input, ComplexPair) else _abs(input)


@public_op
def neg(input: Tensor) -> Tensor:
    """`-input`."""
    return _neg(input)


@public_op
def sign(input: Tensor) -> Tensor:
    """-1, 0 or 1, by the sign of each element."""
    return _sign(input)


@public_op
def square(input: Tensor) -> Tensor:
    """`input * input`."""
    return _square(input.long() if input.dtype is bool_ else input)


@public_op
def reciprocal(input: Tensor) -> Tensor:
    """`1 / input`."""
    return _reciprocal(input)


@public_op
def sqrt(input: Tensor) -> Tensor:
    """The square root."""
    return _sqrt(input)


@public_op
def rsqrt(input: Tensor) -> Tensor:
    """`1 / sqrt(input)`."""
    return _rsqrt(input)


@public_op
def exp(input: Tensor) -> Tensor:
    """e to the power of each element."""
    return _exp(input)


@public_op
def expm1(input: Tensor) -> Tensor:
    """`exp(input) - 1`, accurate near zero."""
    return _expm1(input)


@public_op
def log(input: Tensor) -> Tensor:
    """The natural logarithm."""
    return _log(input)


@public_op
def log1p(input: Tensor) -> Tensor:
    """`log(1 + input)`, accurate near zero."""
    return _log1p(input)


@public_op
def log2(input: Tensor) -> Tensor:
    """The logarithm to base 2."""
    return _log2(input)


@public_op
def log10(input: Tensor) -> Tensor:
    """The logarithm to base 10."""
    return _log10(input)


@public_op
def sin(input: Tensor) -> Tensor:
    """The sine."""
    return _sin(input)


@public_op
def cos(input: Tensor) -> Tensor:
    """The cosine."""
    return _cos(input)


@public_op
def tan(input: Tensor) -> Tensor:
    """The tangent."""
    return _tan(input)


@public_op
def asin(input: Tensor) -> Tensor:
    """The inverse sine."""
    return _asin(input)


@public_op
def acos(input: Tensor) -> Tensor:
    """The inverse cosine."""
    return _acos(input)


@public_op
def atan(input: Tensor) -> Tensor:
    """The inverse tangent."""
    return _atan(input)


@public_op
def sinh(input: Tensor) -> Tensor:
    """The hyperbolic sine."""
    return _sinh(input)


@public_op
def cosh(input: Tensor) -> Tensor:
    """The hyperbolic cosine."""
    return _cosh(input)


@public_op
def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _tanh(input)


@public_op
def erf(input: Tensor) -> Tensor:
    """The error function."""
    return _erf(input)


@public_op
def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-input))`."""
    return _sigmoid(input)


@public_op
def relu(input: Tensor) -> Tensor:
    """`max(input, 0)`. NaN stays NaN."""
    return _relu(input)


@public_op
def floor(input: Tensor) -> Tensor:
    """Rounds down."""
    return _floor(input)


@public_op
def ceil(input: Tensor) -> Tensor:
    """Rounds up."""
    return _ceil(input)


@public_op
def trunc(input: Tensor) -> Tensor:
    """Rounds towards zero."""
    return _trunc(input)


@public_op
def round(input: Tensor, *, decimals: int = 0) -> Tensor:
    """Rounds to `decimals` places. Halves go to the even neighbour."""
    if decimals == 0:
        return _round(input)
    return _round_to(input, decimals)


@computed_in_float32
def _round_to(input: Tensor, decimals: int) -> Tensor:
    scale = math.pow(10, math.fabs(decimals))
    return _round(input * scale) / scale if decimals > 0 else _round(input / scale) * scale


@public_op
def frac(input: Tensor) -> Tensor:
    """The part after the point, with the sign of `input`."""
    return input - _trunc(input)


@public_op
def exp2(input: Tensor) -> Tensor:
    """2 to the power of each element."""
    return _pow(2.0, input)


@public_op
@computed_in_float32
def sinc(input: Tensor) -> Tensor:
    """`sin(pi * input) / (pi * input)`, and 1 at zero."""
    angle = input * math.pi
    # Near zero the quotient's gradient cancels to noise, so a series stands in.
    near = _abs(angle) < 0.5
    far, s = _where(near, 1.0, angle), _square(_where(near, angle, 0.0))
    series = 1 - s / (14 * 15)
    for n in range(12, 0, -2):
        series = 1 - s / (n * (n + 1)) * series
    return _where(near, series, _sin(far) / far)


@public_op
@computed_in_float32
def logit(input: Tensor, eps: float | None = None) -> Tensor:
    """The inverse of `sigmoid`, after clamping to `[eps, 1 - eps]` if `eps` is given."""
    p = input if eps is None else input.clamp(eps, 1 - eps)
    return _log(p / (1.0 - p))


@public_op
@computed_in_float32
def atanh(input: Tensor) -> Tensor:
    """The inverse of `tanh`."""
    return (_log1p(input) - _log1p(-1.0 * input)) / 2


@public_op
def deg2rad(input: Tensor) -> Tensor:
    """Degrees as radians."""
    return input * (math.pi / 180)


@public_op
def rad2deg(input: Tensor) -> Tensor:
    """Radians as degrees."""
    return input * (180 / math.pi)


@public_op
def nan_to_num(
    input: Tensor, nan: float | None = 0.0, posinf: float | None = None, neginf: float | None = None
) -> Tensor:
    """Replaces NaN by `nan`, infinity by `posinf` and negative infinity by `neginf`.

    The last two default to the greatest and the least finite value.
    """
    if not input.dtype.is_floating_point:
        return input.clone()
    largest = finfo(input.dtype).max
    result = _where(input == math.inf, largest if posinf is None else posinf, input)
    result = _where(input == -math.inf, -largest if neginf is None else neginf, result)
    return _where(_isnan(input), nan or 0.0, result)


relu_: Callable[[Tensor], Tensor] = unary_in_place("relu")
sigmoid_: Callable[[Tensor], Tensor] = unary_in_place("sigmoid")
tanh_: Callable[[Tensor], Tensor] = unary_in_place("tanh")
