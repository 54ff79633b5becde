"""Follows what Python does with a tensor's sizes while a forward pass is being recorded.

A size then passes for an `int`, and knows its formula. Arithmetic gives more such sizes. A
comparison leaves a guard: a condition that other inputs must meet, or forward would have taken
another path for them. Any other use pins the size to its present value.
"""

from __future__ import annotations

import math
import operator
import sys
import threading
from collections.abc import Callable
from numbers import Integral, Number
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

if TYPE_CHECKING:
    from faltung._native import Recorder, TensorBase

# An int, ("dim", value, axis), or an operator and two formulas.
Formula: TypeAlias = int | tuple[Any, ...]
# Code that made a size a plain number: its globals, and the names that it uses.
Escape: TypeAlias = tuple[dict[str, Any], tuple[str, ...]]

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
        self.escapes: list[Escape] = []

    def __enter__(self) -> None:
        watches[threading.get_ident()] = self

    def __exit__(self, *exception: object) -> None:
        watches.pop(threading.get_ident(), None)

    def size(self, value: int, formula: Formula) -> Any:
        """A plain int once the pass is over, since a model may keep a size and use it later."""
        if self not in watches.values():
            return value
        self.formulas[formula] = None
        return TracedSize(value, self, formula)


def shape(tensor: TensorBase) -> tuple[int, ...]:
    """Its sizes, which are traced if this thread is recording it."""
    watch = watches.get(threading.get_ident())
    if watch is None or (value := watch.recorder.value(tensor)) is None:
        return tensor._shape
    return tuple(watch.size(n, ("dim", value, axis)) for axis, n in enumerate(tensor._shape))


def numel(tensor: TensorBase) -> int:
    return math.prod(shape(tensor))


def pin(size: Any, use: str) -> Any:
    """A plain number, which the recording then holds only for."""
    if not isinstance(size, TracedSize):
        return size
    size.watch.guards.setdefault(("eq", size.formula, size.value), use)
    return size.value


def _apply(name: str, size: TracedSize, other: Any, swapped: bool) -> tuple[int, Formula]:
    values = size.value, operator.index(other)
    same_pass = isinstance(other, TracedSize) and other.watch is size.watch
    formulas = size.formula, other.formula if same_pass else int(values[1])
    step = -1 if swapped else 1
    return int(OPERATORS[name](*values[::step])), (name, *formulas[::step])


def _pinning(function: Callable[..., Any], swapped: bool = False) -> Any:
    def call(size: TracedSize, other: object) -> Any:
        # A tensor on the other side takes the size as a number, which is followed.
        if not isinstance(other, Number):
            return NotImplemented
        use = f"forward computes with a size in a way that is not followed ({function.__name__})"
        return function(*(pin(size, use), pin(other, use))[:: -1 if swapped else 1])

    return call


def _arithmetic(name: str, swapped: bool = False) -> Any:
    def call(size: TracedSize, other: object) -> Any:
        if not isinstance(other, Integral):
            return _pinning(OPERATORS[name], swapped)(size, other)
        return size.watch.size(*_apply(name, size, other, swapped))

    return call


def _comparison(function: Any, name: str, swapped: bool = False, negated: bool = False) -> Any:
    def call(size: TracedSize, other: object) -> Any:
        if not isinstance(other, Integral):
            return _pinning(function)(size, other)
        outcome, formula = _apply(name, size, other, swapped)
        guard = formula if outcome else ("eq", formula, 0)
        size.watch.guards.setdefault(guard, "forward branches on a size")
        return bool(outcome) != negated

    return call


def _conversion(convert: Callable[..., Any]) -> Any:
    """The library's own ops may take the number, since the search explains what they do with it."""

    def call(size: TracedSize, *args: Any, **kwargs: Any) -> Any:
        caller = sys._getframe(1)
        if not str(caller.f_globals.get("__name__")).startswith("faltung."):
            pin(size, f"{caller.f_code.co_name} makes a size a plain number, as range() does")
            if size.watch in watches.values():
                size.watch.escapes.append((caller.f_globals, caller.f_code.co_names))
        return convert(size.value, *args, **kwargs)

    return call


class TracedSize:
    """A size that follows the input's shape.

    It is no subclass of `int`, whose value `range` and NumPy would read without asking.
    """

    def __init__(self, value: int, watch: SizeWatch, formula: Formula) -> None:
        self.value, self.watch, self.formula = value, watch, formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return int

    __add__ = __radd__ = _arithmetic("add")
    __mul__ = __rmul__ = _arithmetic("mul")
    __sub__, __rsub__ = _arithmetic("sub"), _arithmetic("sub", swapped=True)
    __mod__, __rmod__ = _arithmetic("mod"), _arithmetic("mod", swapped=True)
    __floordiv__, __rfloordiv__ = _arithmetic("div"), _arithmetic("div", swapped=True)

    __eq__ = _comparison(operator.eq, "eq")
    __ne__ = _comparison(operator.ne, "eq", negated=True)
    __lt__ = _comparison(operator.lt, "lt")
    __ge__ = _comparison(operator.ge, "lt", negated=True)
    __gt__ = _comparison(operator.gt, "lt", swapped=True)
    __le__ = _comparison(operator.le, "lt", swapped=True, negated=True)

    __truediv__, __rtruediv__ = _pinning(operator.truediv), _pinning(operator.truediv, True)
    __pow__, __rpow__ = _pinning(pow), _pinning(pow, True)
    __lshift__, __rlshift__ = _pinning(operator.lshift), _pinning(operator.lshift, True)
    __rshift__, __rrshift__ = _pinning(operator.rshift), _pinning(operator.rshift, True)
    __and__ = __rand__ = _pinning(operator.and_)
    __or__ = __ror__ = _pinning(operator.or_)
    __xor__ = __rxor__ = _pinning(operator.xor)

    __index__ = __int__ = _conversion(int)
    __hash__ = _conversion(hash)
    __array__ = _conversion(np.array)
    __round__ = _conversion(round)
    __reduce_ex__ = _conversion(lambda value, protocol: (int, (value,)))

    def __float__(self) -> float:
        return float(pin(self, "forward uses a size as a float"))

    def __getattr__(self, name: str) -> Any:
        """The rest of `int`, such as `bit_length`."""
        attribute = getattr(self.value, name)
        pin(self, f"forward computes with a size in a way that is not followed ({name})")
        return attribute

    def __pos__(self) -> Any:
        return self

    __floor__ = __ceil__ = __trunc__ = __pos__

    def __neg__(self) -> Any:
        return 0 - self

    def __invert__(self) -> Any:
        return -1 - self

    def __abs__(self) -> Any:
        return -self if self < 0 else self

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self

    def __repr__(self) -> str:
        return repr(self.value)

    def __format__(self, spec: str) -> str:
        return format(self.value, spec)
