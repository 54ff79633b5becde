"""Comparisons, and logical and bitwise operations."""

from __future__ import annotations

from typing import TYPE_CHECKING

from faltung import _native
from faltung._native import Pointwise
from faltung._ops.arguments import public_op

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import Operand

__all__ = [
    "_assert",
    "allclose",
    "bitwise_and",
    "bitwise_not",
    "bitwise_or",
    "bitwise_xor",
    "eq",
    "equal",
    "ge",
    "gt",
    "isclose",
    "isfinite",
    "isinf",
    "isnan",
    "le",
    "logical_and",
    "logical_not",
    "logical_or",
    "logical_xor",
    "lt",
    "ne",
]

_eq = Pointwise("eq")
_ne = Pointwise("ne")
_lt = Pointwise("lt")
_le = Pointwise("le")
_gt = Pointwise("gt")
_ge = Pointwise("ge")
_logical_and = Pointwise("logical_and")
_logical_or = Pointwise("logical_or")
_logical_xor = Pointwise("logical_xor")
_bitwise_and = Pointwise("bitwise_and")
_bitwise_or = Pointwise("bitwise_or")
_bitwise_xor = Pointwise("bitwise_xor")
_logical_not = Pointwise("logical_not")
_isnan = Pointwise("isnan")
_isinf = Pointwise("isinf")
_isfinite = Pointwise("isfinite")
_bitwise_not = Pointwise("bitwise_not")


@public_op
def eq(input: Tensor, other: Operand) -> Tensor:
    """`input == other`."""
    return _eq(input, other)


@public_op
def ne(input: Tensor, other: Operand) -> Tensor:
    """`input != other`."""
    return _ne(input, other)


@public_op
def lt(input: Tensor, other: Operand) -> Tensor:
    """`input < other`."""
    return _lt(input, other)


@public_op
def le(input: Tensor, other: Operand) -> Tensor:
    """`input <= other`."""
    return _le(input, other)


@public_op
def gt(input: Tensor, other: Operand) -> Tensor:
    """`input > other`."""
    return _gt(input, other)


@public_op
def ge(input: Tensor, other: Operand) -> Tensor:
    """`input >= other`."""
    return _ge(input, other)


@public_op
def logical_and(input: Tensor, other: Operand) -> Tensor:
    """Where both are nonzero."""
    return _logical_and(input, other)


@public_op
def logical_or(input: Tensor, other: Operand) -> Tensor:
    """Where either is nonzero."""
    return _logical_or(input, other)


@public_op
def logical_xor(input: Tensor, other: Operand) -> Tensor:
    """Where exactly one is nonzero."""
    return _logical_xor(input, other)


@public_op
def bitwise_and(input: Tensor, other: Operand) -> Tensor:
    """`input & other`, for integers and bools."""
    return _bitwise_and(input, other)


@public_op
def bitwise_or(input: Tensor, other: Operand) -> Tensor:
    """`input | other`, for integers and bools."""
    return _bitwise_or(input, other)


@public_op
def bitwise_xor(input: Tensor, other: Operand) -> Tensor:
    """`input ^ other`, for integers and bools."""
    return _bitwise_xor(input, other)


@public_op
def logical_not(input: Tensor) -> Tensor:
    """Where `input` is zero."""
    return _logical_not(input)


@public_op
def isnan(input: Tensor) -> Tensor:
    """Where `input` is NaN."""
    return _isnan(input)


@public_op
def isinf(input: Tensor) -> Tensor:
    """Where `input` is infinite."""
    return _isinf(input)


@public_op
def isfinite(input: Tensor) -> Tensor:
    """Where `input` is neither infinite nor NaN."""
    return _isfinite(input)


@public_op
def bitwise_not(input: Tensor) -> Tensor:
    """`~input`, for integers and bools."""
    return _bitwise_not(input)


@public_op
def isclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> Tensor:
    """Where `abs(input - other) <= atol + rtol * abs(other)`, or both are the same infinity.

    With `equal_nan`, NaN is close to NaN.
    """
    if input.dtype != other.dtype:
        raise TypeError(f"isclose: got {input.dtype} and {other.dtype}, but needs one dtype")
    a, b = (x.detach() if x.dtype.is_floating_point else x.double() for x in (input, other))
    distance = (a - b).abs()
    close = _eq(input, other) | (_isfinite(distance) & (distance <= atol + rtol * b.abs()))
    return close | (_isnan(a) & _isnan(b)) if equal_nan else close


@public_op
def allclose(
    input: Tensor, other: Tensor, rtol: float = 1e-5, atol: float = 1e-8, equal_nan: bool = False
) -> bool:
    """Whether `isclose` holds everywhere, with the same arguments."""
    return bool(_native.all(isclose(input, other, rtol, atol, equal_nan), None, False))


@public_op
def equal(input: Tensor, other: Tensor) -> bool:
    """Whether two tensors have the same shape and values."""
    return input._shape == other._shape and bool(_native.all(_eq(input, other), None, False))


def _assert(condition: object, message: str) -> None:
    """Raises `AssertionError(message)` unless `condition` is true, also under `python -O`."""
    if not condition:
        raise AssertionError(message)
