"""Follows what Python does with a tensor's sizes while a forward pass is being recorded.

A size then is an `int` that knows its formula. Arithmetic gives more such ints. A comparison leaves
a guard: a condition that other inputs must meet, or forward would have taken another path for them.
"""

from __future__ import annotations

import operator
import threading
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

if TYPE_CHECKING:
    from faltung._native import Recorder, TensorBase

# An int, ("dim", value, axis), or an operator and two formulas.
Formula: TypeAlias = int | tuple[Any, ...]

OPERATORS: dict[str, Callable[[int, int], int]] = {
    "add": operator.add,
    "sub": operator.sub,
    "mul": operator.mul,
    "div": operator.floordiv,
    "mod": operator.mod,
    "eq": operator.eq,
    "lt": operator.lt,
}

# By thread. It is nearly always empty, which is quick to check.
watches: dict[int, SizeWatch] = {}


class SizeWatch:
    """The formulas and guards of one forward pass."""

    def __init__(self, recorder: Recorder) -> None:
        self.recorder = recorder
        self.formulas: dict[Formula, None] = {}
        self.guards: dict[Formula, str] = {}

    def __enter__(self) -> None:
        watches[threading.get_ident()] = self

    def __exit__(self, *exception: object) -> None:
        watches.pop(threading.get_ident(), None)

    def size(self, value: int, formula: Formula) -> TracedSize:
        self.formulas[formula] = None
        size = TracedSize(value)
        size.watch, size.formula = self, formula
        return size


def shape(tensor: TensorBase) -> tuple[int, ...]:
    """Its sizes, which are traced if this thread is recording it."""
    watch = watches.get(threading.get_ident())
    if watch is None or (value := watch.recorder.value(tensor)) is None:
        return tensor._shape
    return tuple(watch.size(n, ("dim", value, axis)) for axis, n in enumerate(tensor._shape))


def pin(size: int, use: str) -> int:
    """A plain int, which the recording then holds only for."""
    if isinstance(size, TracedSize):
        size.watch.guards.setdefault(("eq", size.formula, operator.index(size)), use)
    return operator.index(size)


def _apply(name: str, size: TracedSize, other: int, swapped: bool) -> tuple[int, Formula]:
    same_pass = isinstance(other, TracedSize) and other.watch is size.watch
    values = operator.index(size), operator.index(other)
    formulas = size.formula, other.formula if same_pass else int(values[1])  # type: ignore[attr-defined]
    step = -1 if swapped else 1
    return int(OPERATORS[name](*values[::step])), (name, *formulas[::step])


def _pinning(method: str) -> Any:
    def call(size: TracedSize, *others: Any) -> Any:
        use = f"forward computes with a size in a way that is not followed ({method})"
        plain = [pin(other, use) if isinstance(other, int) else other for other in others]
        result = getattr(int, method)(operator.index(size), *plain)
        # A tensor on the other side takes the size as a number, which is followed.
        if result is not NotImplemented or isinstance(others[0], float):
            pin(size, use)
        return result

    return call


def _arithmetic(name: str, method: str, swapped: bool = False) -> Any:
    def call(size: TracedSize, other: object) -> Any:
        if not isinstance(other, int):
            return _pinning(method)(size, other)
        return size.watch.size(*_apply(name, size, other, swapped))

    return call


def _comparison(name: str, method: str, swapped: bool = False, negated: bool = False) -> Any:
    def call(size: TracedSize, other: object) -> Any:
        if not isinstance(other, int):
            return _pinning(method)(size, other)
        outcome, formula = _apply(name, size, other, swapped)
        guard = formula if outcome else ("eq", formula, 0)
        size.watch.guards.setdefault(guard, "forward branches on a size")
        return bool(outcome) != negated

    return call


class TracedSize(int):
    """A size that follows the input's shape."""

    watch: SizeWatch
    formula: Formula

    __add__ = __radd__ = _arithmetic("add", "__add__")
    __mul__ = __rmul__ = _arithmetic("mul", "__mul__")
    __sub__, __rsub__ = _arithmetic("sub", "__sub__"), _arithmetic("sub", "__rsub__", True)
    __mod__, __rmod__ = _arithmetic("mod", "__mod__"), _arithmetic("mod", "__rmod__", True)
    __floordiv__ = _arithmetic("div", "__floordiv__")
    __rfloordiv__ = _arithmetic("div", "__rfloordiv__", True)

    __eq__, __ne__ = _comparison("eq", "__eq__"), _comparison("eq", "__ne__", negated=True)
    __lt__, __ge__ = _comparison("lt", "__lt__"), _comparison("lt", "__ge__", negated=True)
    __gt__, __le__ = _comparison("lt", "__gt__", True), _comparison("lt", "__le__", True, True)
    __hash__ = int.__hash__

    __truediv__, __rtruediv__ = _pinning("__truediv__"), _pinning("__rtruediv__")
    __pow__, __rpow__ = _pinning("__pow__"), _pinning("__rpow__")
    __and__, __rand__ = _pinning("__and__"), _pinning("__rand__")
    __lshift__, __rshift__ = _pinning("__lshift__"), _pinning("__rshift__")
    __float__ = _pinning("__float__")

    def __neg__(self) -> int:
        return self.watch.size(*_apply("sub", self, 0, swapped=True))

    def __abs__(self) -> int:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: int) -> tuple[int, int]:
        return self // other, self % other

    def __reduce__(self) -> tuple[Any, ...]:
        return int, (operator.index(self),)
