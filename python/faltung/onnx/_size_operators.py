"""Arithmetic on sizes, in arrays of Python numbers that keep the formulas of a recording.

Integers are always computed here. Floats, which stand for float32, are only while they follow a
size of a recording. Comparisons are too, so that a branch on one leaves a guard and pins no size.
"""

import functools
import math
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from faltung import _native
from faltung._core import sizes
from faltung._core.tensor import Tensor
from faltung.onnx._operators.elementwise import DTYPES
from faltung.onnx._operators.shapes import slices
from faltung.onnx._values import Comparison, as_number, holds_comparisons, holds_floats

_FLOAT, _INT64, _BOOL = 1, 7, 9
# No vector of sizes or paddings is longer.
LONGEST = 16


def keeps_sizes(op: str, attributes: Mapping[str, Any]) -> bool:
    """Whether the node makes sizes of sizes, and no tensor. It then has one output and no state."""
    return op in _OPERATORS and op != "ConstantOfShape" and attributes.get("to", _INT64) == _INT64


def on_host(
    op: str, inputs: Sequence[Any], attributes: Mapping[str, Any], is_recorded: bool
) -> Any:
    """The result if this is arithmetic on sizes, and otherwise None."""
    if op not in _OPERATORS or isinstance(inputs[0], Tensor):
        return None
    if is_recorded and op not in _TAKE_COMPARISONS and any(map(holds_comparisons, inputs)):
        return None
    has_floats = is_recorded and any(map(holds_floats, inputs))
    kinds = "iO" + "f" * has_floats + "b" * (op in _TAKE_BOOLS)
    for x in inputs:
        if x is not None and not _is_of(kinds, x):
            return None
    operands = [None if value is None else value.astype(object) for value in inputs]
    result = _OPERATORS[op](*operands, **attributes)
    if result is None:
        return None
    result = np.asarray(_each(_rounded)(result) if has_floats else result, object)
    return result.astype(bool) if _is_settled(op, attributes, result) else result


def _is_of(kinds: str, x: Any) -> bool:
    is_listed = isinstance(x, np.ndarray) and x.dtype.kind in kinds
    return is_listed and (x.dtype.kind != "f" or x.size <= LONGEST)


def _is_settled(op: str, attributes: Mapping[str, Any], result: Any) -> bool:
    """Whether it consists of bools that follow no size."""
    if not result.size:
        return op in _LOGIC or attributes.get("to") == _BOOL
    return all(
        type(x) is bool or (type(x) is Comparison and not sizes.is_traced(x.outcome))
        for x in result.flat
    )


def _each(function: Callable[..., Any]) -> Callable[..., Any]:
    return lambda *arrays: np.frompyfunc(function, len(arrays), 1)(
        *(np.asarray(array, object) for array in arrays)
    )


def _rounded(number: Any) -> Any:
    return sizes.as_float32(number) if isinstance(number, float) else number


def _is_traced(x: Any) -> bool:
    return any(map(sizes.is_traced, x.flat))


def _cast(x: Any, to: int, **_: Any) -> Any:
    x = np.asarray(_each(as_number)(x), object)
    if to == _BOOL:
        return _logic(lambda a: 1 - _equal(a, 0))(x)
    if DTYPES[to] == _native.int64:
        return _each(sizes.truncated)(x)
    return _each(sizes.as_float32)(x) if to == _FLOAT and _is_traced(x) else None


def _quotient(a: Any, b: Any) -> Any:
    """That of integers is rounded towards zero."""
    if isinstance(a, float):
        return a / b if b else a * math.copysign(math.inf, b)
    a, b = (-a, -b) if b < 0 else (a, b)
    return sizes.maximum(a, 0) // b - sizes.maximum(-a, 0) // b


def _rounding(function: Callable[[float], int]) -> Callable[..., Any]:
    return _each(
        lambda number: function(number) * 1.0 if math.isfinite(sizes.present(number)) else number
    )


def _clip(x: Any, min: Any = None, max: Any = None) -> Any:
    for bound, choose in (min, sizes.maximum), (max, sizes.minimum):
        x = x if bound is None else _each(choose)(x, np.reshape(bound, ()))
    return x


def _equal(a: Any, b: Any) -> Any:
    return sizes.derive("eq", lambda a, b: int(a == b), a, b)


def _less(a: Any, b: Any) -> Any:
    return sizes.derive("lt", lambda a, b: int(a < b), a, b)


def _at_most(a: Any, b: Any) -> Any:
    return sizes.maximum(_less(a, b), _equal(a, b))


def _logic(outcome: Callable[..., Any]) -> Callable[..., Any]:
    """The operator on arrays, from a function of numbers that gives 0 or 1."""

    def compare(*arrays: Any, axis: int | None = None) -> Any:
        if axis is not None or any(array.size > LONGEST for array in arrays):
            return None
        return _each(lambda *items: Comparison(outcome(*map(as_number, items))))(*arrays)

    return compare


def _equal_arrays(a: Any, b: Any, **attributes: Any) -> Any:
    """The -1 that stands for any size is compared at once, so that a Where stays on the host."""
    if not attributes and not _is_traced(b) and (b == -1).all():
        return np.array(a == b, bool)
    return _logic(_equal)(a, b, **attributes)


def _filled(shape: Any, value: Any = None) -> Any:
    is_small = shape.size == 1 and not _is_traced(shape) and 0 <= shape.item() <= LONGEST
    is_whole = value is not None and value.dtype.kind == "i"
    return np.full(shape.item(), value.item(), object) if is_small and is_whole else None


def _slice(x: Any, starts: Any, ends: Any, axes: Any = None, steps: Any = None) -> Any:
    lists = (None if values is None else list(values) for values in (starts, ends, axes, steps))
    key = [slice(None)] * x.ndim
    for axis, part in slices(*lists, shape=x.shape):  # type: ignore[arg-type, misc]
        key[axis] = part
    return x[tuple(key)]


_CONNECTIVES = {
    "Not": _logic(lambda a: 1 - a),
    "And": _logic(lambda a, b: a * b),
    "Or": _logic(lambda a, b: a + b - a * b),
}
_LOGIC = {
    **_CONNECTIVES,
    "Equal": _equal_arrays,
    "Less": _logic(_less),
    "Greater": _logic(lambda a, b: _less(b, a)),
    "LessOrEqual": _logic(_at_most),
    "GreaterOrEqual": _logic(lambda a, b: _at_most(b, a)),
}
_TAKE_BOOLS = {*_CONNECTIVES, "Where"}
_TAKE_COMPARISONS = {*_CONNECTIVES, "Cast", "Identity", "Squeeze", "Unsqueeze", "Reshape", "Gather"}
_OPERATORS: dict[str, Callable[..., Any]] = {
    **_LOGIC,
    "Add": _each(operator.add),
    "Sub": _each(operator.sub),
    "Mul": _each(operator.mul),
    "Div": _each(_quotient),
    "Mod": lambda a, b, fmod=0: None if fmod else a % b,
    "Neg": np.negative,
    "Abs": _each(abs),
    "Min": lambda *xs: functools.reduce(_each(sizes.minimum), xs),
    "Max": lambda *xs: functools.reduce(_each(sizes.maximum), xs),
    "Clip": _clip,
    "Floor": _rounding(math.floor),
    "Ceil": _rounding(math.ceil),
    "Round": _rounding(round),
    "Where": np.where,
    "Identity": lambda x: x,
    "Cast": _cast,
    "Shape": lambda x, start=0, end=None: list(x.shape[start:end]),
    "ConstantOfShape": _filled,
    "Concat": lambda *parts, axis: np.concatenate(parts, axis),
    "Gather": lambda x, indices, axis=0: x.take(indices.astype(np.int64), axis),
    "Slice": _slice,
    "Squeeze": lambda x, axes=None: x.squeeze(None if axes is None else tuple(axes)),
    "Unsqueeze": lambda x, axes: np.expand_dims(x, tuple(axes)),
    "Reshape": lambda x, shape, allowzero=0: x.reshape(tuple(shape)) if all(shape) else None,
    "Transpose": lambda x, perm=None: x.transpose(perm),
}
