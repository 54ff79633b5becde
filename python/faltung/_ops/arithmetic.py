"""Elementwise arithmetic on several operands, which broadcast and may be numbers."""

from __future__ import annotations

from typing import TYPE_CHECKING

from faltung._core.precision import computed_in_float32
from faltung._native import Pointwise
from faltung._ops.arguments import public_op

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Number, Operand

__all__ = [
    "add",
    "addcdiv",
    "addcmul",
    "atan2",
    "clamp",
    "clamp_",
    "clamp_max",
    "clamp_min",
    "clip",
    "div",
    "divide",
    "floor_divide",
    "fmod",
    "lerp",
    "logaddexp",
    "maximum",
    "minimum",
    "mul",
    "multiply",
    "pow",
    "remainder",
    "sub",
    "subtract",
    "true_divide",
    "xlogy",
]

_add = Pointwise("add")
_add_scaled = Pointwise("add_scaled")
_sub = Pointwise("sub")
_mul = Pointwise("mul")
_remainder = Pointwise("remainder")
_fmod = Pointwise("fmod")
_pow = Pointwise("pow")
_addcmul = Pointwise("addcmul")
_addcdiv = Pointwise("addcdiv")
_lerp = Pointwise("lerp")
_maximum = Pointwise("maximum")
_minimum = Pointwise("minimum")
_clamp = Pointwise("clamp")
_clamp_min = Pointwise("clamp_min")
_clamp_max = Pointwise("clamp_max")
_atan2 = Pointwise("atan2")
_where = Pointwise("where")
_DIVISIONS = {
    None: Pointwise("div"),
    "floor": Pointwise("floor_divide"),
    "trunc": Pointwise("trunc_divide"),
}


@public_op
def add(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input + alpha * other`."""
    return _add(input, other) if alpha == 1 else _add_scaled(input, other, alpha)


def add_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`add` in place."""
    if alpha == 1:
        _add.update(input, other)
    else:
        _add_scaled.update(input, other, alpha)
    return input


@public_op
def sub(input: Operand, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`input - alpha * other`."""
    return _sub(input, other) if alpha == 1 else _add_scaled(input, other, -alpha)


def sub_(input: Tensor, other: Operand, *, alpha: Number = 1) -> Tensor:
    """`sub` in place."""
    if alpha == 1:
        _sub.update(input, other)
    else:
        _add_scaled.update(input, other, -alpha)
    return input


@public_op
def mul(input: Operand, other: Operand) -> Tensor:
    """`input * other`."""
    return _mul(input, other)


def mul_(input: Tensor, other: Operand) -> Tensor:
    """`mul` in place."""
    _mul.update(input, other)
    return input


def _division(rounding_mode: str | None) -> Pointwise:
    if rounding_mode not in _DIVISIONS:
        raise ValueError(f"div: got rounding_mode {rounding_mode!r}; use one of {[*_DIVISIONS]}")
    return _DIVISIONS[rounding_mode]


@public_op
def div(input: Operand, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`input / other`, rounded down if `rounding_mode` is `"floor"` or to zero if `"trunc"`."""
    return _division(rounding_mode)(input, other)


def div_(input: Tensor, other: Operand, *, rounding_mode: str | None = None) -> Tensor:
    """`div` in place."""
    _division(rounding_mode).update(input, other)
    return input


@public_op
def floor_divide(input: Operand, other: Operand) -> Tensor:
    """`input // other`."""
    return _DIVISIONS["floor"](input, other)


@public_op
def remainder(input: Operand, other: Operand) -> Tensor:
    """`input % other`, which has the sign of `other`."""
    return _remainder(input, other)


def remainder_(input: Tensor, other: Operand) -> Tensor:
    """`remainder` in place."""
    _remainder.update(input, other)
    return input


@public_op
def fmod(input: Tensor, other: Operand) -> Tensor:
    """The remainder that has the sign of `input`."""
    return _fmod(input, other)


def fmod_(input: Tensor, other: Operand) -> Tensor:
    """`fmod` in place."""
    _fmod.update(input, other)
    return input


@public_op
def pow(input: Operand, exponent: Operand) -> Tensor:
    """`input ** exponent`."""
    return _pow(input, exponent)


def pow_(input: Tensor, exponent: Operand) -> Tensor:
    """`pow` in place."""
    _pow.update(input, exponent)
    return input


@public_op
def addcmul(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 * tensor2`, in one pass."""
    return _addcmul(input, tensor1, tensor2, value)


def addcmul_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcmul` in place."""
    _addcmul.update(input, tensor1, tensor2, value)
    return input


@public_op
def addcdiv(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`input + value * tensor1 / tensor2`, in one pass."""
    return _addcdiv(input, tensor1, tensor2, value)


def addcdiv_(input: Tensor, tensor1: Tensor, tensor2: Tensor, *, value: Number = 1) -> Tensor:
    """`addcdiv` in place."""
    _addcdiv.update(input, tensor1, tensor2, value)
    return input


@public_op
def lerp(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`input + weight * (end - input)`."""
    return _lerp(input, end, weight)


def lerp_(input: Tensor, end: Tensor, weight: Operand) -> Tensor:
    """`lerp` in place."""
    _lerp.update(input, end, weight)
    return input


@public_op
def maximum(input: Tensor, other: Operand) -> Tensor:
    """The greater of each pair of elements, or NaN if either is."""
    return _maximum(input, other)


@public_op
def minimum(input: Tensor, other: Operand) -> Tensor:
    """The smaller of each pair of elements, or NaN if either is."""
    return _minimum(input, other)


def _clamping(low: Operand | None, high: Operand | None) -> tuple[Pointwise, tuple[Operand, ...]]:
    if low is not None:
        return (_clamp_min, (low,)) if high is None else (_clamp, (low, high))
    if high is None:
        raise ValueError("clamp: needs `min`, `max` or both")
    return _clamp_max, (high,)


@public_op
def clamp(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """Limits each element to `[min, max]`. Either bound may be left out."""
    kernel, bounds = _clamping(min, max)
    return kernel(input, *bounds)


def clamp_(input: Tensor, min: Operand | None = None, max: Operand | None = None) -> Tensor:
    """`clamp` in place."""
    kernel, bounds = _clamping(min, max)
    kernel.update(input, *bounds)
    return input


@public_op
def clamp_min(input: Tensor, min: Operand) -> Tensor:
    """Raises each element to at least `min`."""
    return _clamp_min(input, min)


def clamp_min_(input: Tensor, min: Operand) -> Tensor:
    """`clamp_min` in place."""
    return clamp_(input, min=min)


@public_op
def clamp_max(input: Tensor, max: Operand) -> Tensor:
    """Lowers each element to at most `max`."""
    return _clamp_max(input, max)


def clamp_max_(input: Tensor, max: Operand) -> Tensor:
    """`clamp_max` in place."""
    return clamp_(input, max=max)


@public_op
def atan2(input: Tensor, other: Tensor) -> Tensor:
    """The angle of the point whose y is `input` and whose x is `other`."""
    return _atan2(input, other)


@public_op
@computed_in_float32
def logaddexp(input: Tensor, other: Tensor) -> Tensor:
    """`log(exp(input) + exp(other))`, without overflow."""
    # Equal infinities have no difference, but their sum is that infinity.
    gap = _where((input == other) & input.isinf(), 0, input - other)
    first = gap > 0
    return _where(first, input, other) + _where(first, -gap, gap).exp().log1p()


@public_op
@computed_in_float32
def xlogy(input: Tensor, other: Tensor) -> Tensor:
    """`input * log(other)`, and 0 wherever `input` is."""
    undefined = (input == 0) & ((other <= 0) | other.isinf())
    return input * _where(undefined, 1, other).log()


clip = clamp
divide = true_divide = div
multiply = mul
subtract = sub
