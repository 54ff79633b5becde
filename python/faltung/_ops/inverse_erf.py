"""The inverse of the error function."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING

from faltung import _native
from faltung._core.types import float32, float64
from faltung._ops.arguments import public_op

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = ["erfinv"]

_HALF_ROOT_PI = math.sqrt(math.pi) / 2
# `erfinv(x) / x` as a polynomial in `log(5 - log(1 - x²)) - 2.67`, highest power first. It is the
# Chebyshev interpolant over the range of float64, and within 1e-9 of the truth.
_COEFFICIENTS = (
    *(-0.00152056037, 0.00143320906, 0.01060396122, -0.01200663366, -0.03020537314),
    *(0.04434210263, 0.03892570199, -0.09181866523, 0.00157305824, 0.10527838081),
    *(-0.08502518085, -0.03173699674, 0.12591213954, -0.09686199532, -0.04358677563),
    *(0.14954152442, -0.10501230997, -0.03540591229, 0.13301801238, -0.12500094748),
    *(0.06404829511, 0.11108366209, 0.32102405846, 2.35679811019, 2.90559829030),
)
# From here on `1 - erf` has lost digits, and this many terms of the fraction for it are exact.
_TAIL, _TERMS = 1.25, 64


@public_op
def erfinv(input: Tensor) -> Tensor:
    """The inverse of `erf`. It is infinite at -1 and 1, and NaN beyond them."""
    dtype = input.dtype if input.dtype.is_floating_point else float32
    result = _solved(input.detach().double(), dtype is float64).to(dtype)
    if not (input.requires_grad and _native.is_grad_enabled()):
        return result
    kept = input.clone()

    def rule(grads: list[Tensor | None], needed: list[bool]) -> list[Tensor | None]:
        slope = erfinv(kept.double()).square().exp() * _HALF_ROOT_PI
        return [None if grad is None else (slope * grad).to(dtype) for grad in grads]

    return _native.record_function("erfinv", [input], [result], rule)[0]


def erfinv_(input: Tensor) -> Tensor:
    """`erfinv` in place."""
    if not input.dtype.is_floating_point:
        raise TypeError(f"erfinv_: the result is a float, which {input.dtype} cannot hold")
    return input.copy_(erfinv(input))


def _solved(x: Tensor, to_last_bit: bool) -> Tensor:
    size = x.abs()
    variable = (5 - ((1 - size) * (1 + size)).log()).log() - 2.67
    ratio = variable * _COEFFICIENTS[0] + _COEFFICIENTS[1]
    for coefficient in _COEFFICIENTS[2:]:
        ratio.mul_(variable).add_(coefficient)
    if not to_last_bit:
        return ratio.masked_fill(size == 1, math.inf) * x
    # One step of Newton's method doubles the digits.
    y = ratio * size
    slope = y.square().exp() * _HALF_ROOT_PI
    y = y - ((y.erf() - size) * slope).where(y < _TAIL, (1 - size) * slope - _mills(y))
    return (y.masked_fill(size == 1, math.inf) * x.sign()).where(x != 0, x)


def _mills(y: Tensor) -> Tensor:
    """`1 - erf(y)` over the slope of `erf`, by Laplace's continued fraction, two terms a round."""
    base = 2 * y.square() + 1
    rest = base + 4 * _TERMS
    for k in range(_TERMS, 0, -1):
        rest = base + 4 * (k - 1) - 2 * k * (2 * k - 1) / rest
    return y / rest
