"""Runs a function of real tensors on arguments of which some are complex."""

from __future__ import annotations

import inspect
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung import _native
from faltung._ops.complex_pair import (
    PARTWISE,
    ComplexPair,
    as_pair,
    contraction,
    is_complex_value,
    parts,
)

# These may have a number as their first operand, as `pow(2, z)` does.
_ARITHMETIC = ("add", "sub", "mul", "div", "pow")


def has_complex(args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether an argument is complex, or an item of one that is a list or a tuple."""
    values = (*args, *kwargs.values())
    items = (item for x in values for item in (x if isinstance(x, list | tuple) else [x]))
    return any(map(is_complex_value, items))


def call_with_complex(op: Callable[..., Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """What `op` means for these arguments. Raises `TypeError` if it has no complex form."""
    name = op.__name__
    if kwargs.pop("out", None) is not None:
        raise TypeError(f"{name}: `out` is not supported with complex arguments; use the result")
    if not args or has_complex((), kwargs):
        bound = inspect.signature(op).bind(*args, **kwargs)
        args, kwargs = bound.args, bound.kwargs
    first, *rest = args
    if name in ("cat", "stack"):
        columns = zip(*(parts(as_pair(tensor)) for tensor in first), strict=True)
        return ComplexPair(*(op(column, *rest, **kwargs) for column in columns))
    if name == "where" and len(operands := [*rest, *kwargs.values()]) == 2:
        return ComplexPair(*(op(first, *both) for both in zip(*map(parts, operands), strict=True)))
    if name == "einsum" and len(rest) == 2:
        return contraction(rest[0], rest[1], lambda a, b: op(first, a, b))
    if name in ("allclose", "equal") and not kwargs.keys() - {"rtol", "atol", "equal_nan"}:
        return _compare(name, as_pair(first), as_pair(rest[0]), *rest[1:], **kwargs)
    # The method `where` has its arguments in another order than the function.
    if isinstance(first, ComplexPair | _native.TensorBase) and name != "where":
        is_partwise = name in PARTWISE and not any(map(is_complex_value, rest))
        if is_partwise or callable(getattr(ComplexPair, name, None)):
            return getattr(as_pair(first), name)(*rest, **kwargs)  # type: ignore[arg-type]
    elif name in _ARITHMETIC and any(isinstance(x, ComplexPair | _native.TensorBase) for x in rest):
        return getattr(ComplexPair, name)(first, as_pair(rest[0]), *rest[1:], **kwargs)
    raise TypeError(
        f"{name}: complex tensors are not supported; pass the tensor's .abs(), .real or .imag"
    )


def _compare(
    name: str,
    first: ComplexPair,
    second: ComplexPair,
    rtol: float = 1e-5,
    atol: float = 1e-8,
    equal_nan: bool = False,
) -> bool:
    a, b = first.numpy(force=True), second.numpy(force=True)
    return np.array_equal(a, b) if name == "equal" else np.allclose(a, b, rtol, atol, equal_nan)
