"""Follows what Python does with a tensor's sizes while a forward pass is being recorded.

A size then passes for a number, and knows its formula. Arithmetic gives more such sizes. A
comparison leaves a guard: a condition that other inputs must meet, or forward would have taken
another path for them. Any other use pins the size to its present value.
"""

import math
import operator
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from numbers import Integral, Number
from types import FrameType
from typing import Any, TypeVar, cast

import numpy as np

from faltung import _native
from faltung._core import callers

N = TypeVar("N", int, float)

# Set during a pass, and told of each frame of the user's that leaves a guard.
on_escape: ContextVar[Callable[[FrameType], None] | None] = ContextVar("on_escape", default=None)


def is_recording() -> bool:
    return on_escape.get() is not None


def is_traced(size: object) -> bool:
    return issubclass(type(size), TracedSize)


def present(size: Any) -> Any:
    """Its value, with no guard. Only for checks that the core repeats, and for messages."""
    return size._formula.value if is_traced(size) else size


def _reason(action: str) -> str:
    op = callers.library_op()
    if op is None and (note := on_escape.get()) and (frame := callers.user_frame()):
        note(frame)
    return f"{op or 'forward'} {action}"


def pin(size: Any, action: str) -> Any:
    """A plain number, which the recording then holds only for. `action` says why."""
    return size._formula.pin(_reason(action)) if is_traced(size) else size


def as_index(value: Any) -> int:
    """`operator.index` that keeps a formula."""
    return value if is_traced(value) and isinstance(value, int) else operator.index(value)


def derive(name: str, function: Callable[..., Any], *operands: Any) -> Any:
    """`function(*operands)`, with the formula `name` if the core computes exactly the same."""
    if not any(map(is_traced, operands)):
        return function(*operands)
    operands = tuple(as_index(x) if isinstance(x, Integral) else x for x in operands)
    wanted = function(*map(present, operands))
    if all(isinstance(operand, int | float) for operand in operands):
        with suppress(ValueError):  # beyond 64 bits
            result = next(filter(is_traced, operands))._derive(name, operands)
            if isinstance(result, float) == isinstance(wanted, float) and present(result) == wanted:
                return result
    return _pinned(function, *operands)


def _pinned(function: Callable[..., Any], *operands: Any) -> Any:
    action = f"computes with a size in a way that cannot be recorded ({function.__name__})"
    return function(*(pin(operand, action) for operand in operands))


def minimum(a: N, b: N) -> N:
    """`min` that leaves no guard. Likewise `maximum`, `truncated` for `int`, and `as_float`."""
    return _extreme(min, a, b)


def maximum(a: N, b: N) -> N:
    return _extreme(max, a, b)


def _extreme(choose: Callable[[N, N], N], a: N, b: N) -> N:
    """Which of an integer and a float is chosen decides the type, so that is a branch."""
    is_mixed = isinstance(a, float) != isinstance(b, float)
    return choose(a, b) if is_mixed else cast("N", derive(choose.__name__, choose, a, b))


def truncated(number: Any) -> Any:
    return derive("trunc", int, number)


def as_float(number: Any) -> Any:
    return number * 1.0 if is_traced(number) else float(number)


def as_float32(number: Any) -> Any:
    """A float that is rounded as in an ONNX graph."""
    return derive("single", lambda value: float(np.float32(value)), number)


def _power(base: Any, exponent: Any) -> Any:
    """The sign of its exponent decides whether a power of integers is a float, so that branches."""
    if isinstance(base, Integral) and isinstance(exponent, Integral) and exponent < 0:
        base = as_float(base)
    return derive("pow", operator.pow, base, exponent)


def _operator(name: str | None, function: Callable[..., Any]) -> tuple[Any, Any]:
    """The method and its reflected form. Without a `name` they pin."""

    def compute(a: object, b: object) -> Any:
        # A tensor on the other side takes the size as a number, which is followed.
        if not (isinstance(a, Number) and isinstance(b, Number)):
            return NotImplemented
        if name == "pow":
            return _power(a, b)
        return derive(name, function, a, b) if name else _pinned(function, a, b)

    return compute, lambda size, other: compute(other, size)


def _comparison(function: Any, name: str, swapped: bool = False, negated: bool = False) -> Any:
    def compare(size: "TracedSize", other: Any) -> Any:
        if not isinstance(other, Number):
            return NotImplemented
        if present(other) != present(other):  # NaN fails a comparison and its opposite
            return function(present(size), present(other))
        outcome = derive(name, getattr(operator, name), *(size, other)[:: -1 if swapped else 1])
        if is_traced(outcome):
            outcome = outcome._formula.holds(_reason("branches on a size"))
        return bool(outcome) != negated

    return compare


def _conversion(convert: Callable[..., Any], action: str) -> Any:
    return lambda size, *args: convert(pin(size, action), *args)


def _text(convert: Callable[..., str]) -> Any:
    def write(size: "TracedSize", *args: str) -> str:
        value = present(size) if callers.only_reports() else pin(size, "turns a size into text")
        return convert(value, *args)

    return write


def _rounding(name: str, function: Callable[[float], int]) -> Any:
    return lambda size: size if isinstance(size, int) else derive(name, function, size)


class TracedSize:
    """A number that follows the input's shape. Once the pass is over, it acts as a plain one.

    It is no subclass of `int` or `float`, whose value `range` and NumPy would read without asking.
    """

    __slots__ = ("_formula",)
    _derive = staticmethod(_native.size_arithmetic)

    def __init__(self, formula: _native.Formula) -> None:
        self._formula = formula

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        return type(self._formula.value)

    __add__, __radd__ = _operator("add", operator.add)
    __sub__, __rsub__ = _operator("sub", operator.sub)
    __mul__, __rmul__ = _operator("mul", operator.mul)
    __mod__, __rmod__ = _operator("mod", operator.mod)
    __pow__, __rpow__ = _operator("pow", operator.pow)
    __floordiv__, __rfloordiv__ = _operator("div", operator.floordiv)
    __truediv__, __rtruediv__ = _operator("true_div", operator.truediv)
    __lshift__, __rlshift__ = _operator(None, operator.lshift)
    __rshift__, __rrshift__ = _operator(None, operator.rshift)
    __and__, __rand__ = _operator(None, operator.and_)
    __or__, __ror__ = _operator(None, operator.or_)
    __xor__, __rxor__ = _operator(None, operator.xor)

    __eq__ = _comparison(operator.eq, "eq")
    __ne__ = _comparison(operator.ne, "eq", negated=True)
    __lt__ = _comparison(operator.lt, "lt")
    __ge__ = _comparison(operator.ge, "lt", negated=True)
    __gt__ = _comparison(operator.gt, "lt", swapped=True)
    __le__ = _comparison(operator.le, "lt", swapped=True, negated=True)

    __floor__ = _rounding("floor", math.floor)
    __ceil__ = _rounding("ceil", math.ceil)
    __trunc__ = _rounding("trunc", math.trunc)

    __index__ = _conversion(operator.index, "makes a size a plain number, as range() does")
    __int__ = _conversion(int, "makes a size a plain number")
    __float__ = _conversion(float, "makes a size a plain float, as math.sqrt() does")
    __hash__ = _conversion(hash, "uses a size as a key")
    __reduce_ex__ = _conversion(lambda value, protocol: (type(value), (value,)), "copies a size")
    __repr__, __format__ = _text(repr), _text(format)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Any:
        if dtype is None or np.dtype(dtype).kind != "O":
            return np.array(pin(self, "hands a size to NumPy"), dtype)
        holder = np.empty((), object)
        holder[()] = self
        return holder

    def __getattr__(self, name: str) -> Any:
        """The rest of `int` and `float`, such as `bit_length`."""
        attribute = getattr(self._formula.value, name)
        pin(self, f"computes with a size in a way that cannot be recorded ({name})")
        return attribute

    def __round__(self, digits: int | None = None) -> Any:
        return derive("round", round, self) if digits is None else _pinned(round, self, digits)

    def __pos__(self) -> Any:
        return self

    def __neg__(self) -> Any:
        return self * -1

    def __invert__(self) -> Any:
        return -1 - as_index(self)

    def __abs__(self: Any) -> Any:
        return maximum(self, -self)

    def __bool__(self) -> bool:
        return bool(self != 0)

    def __divmod__(self, other: Any) -> Any:
        return self // other, self % other

    def __rdivmod__(self, other: Any) -> Any:
        return other // self, other % self


_native.set_size_class(TracedSize)
