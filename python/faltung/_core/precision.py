"""What 16-bit floats and autocast ask of the ops that are composed in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from faltung import _native
from faltung._core.types import HALVES
from faltung._native import TensorBase, bfloat16, float32

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

Op = TypeVar("Op", bound=Callable[..., Any])

# In the order of `_native.get_autocast`.
DEVICE_TYPES = ("cpu", "cuda")
_OFF = (None, None)


def autocast_dtype(device_type: str) -> _native.dtype | None:
    """The dtype of products on such devices, if this thread has autocast on for them."""
    return _native.get_autocast()[DEVICE_TYPES.index(device_type)]


@contextmanager
def autocast_as(targets: tuple[_native.dtype | None, _native.dtype | None]) -> Iterator[None]:
    """Puts autocast into a state that `_native.get_autocast` gave, for a while."""
    previous = _native.get_autocast()
    _native.set_autocast(*targets)
    try:
        yield
    finally:
        _native.set_autocast(*previous)


def lowered(input: Tensor) -> Tensor:
    """An operand of an op that autocast runs in its own dtype."""
    dtype = autocast_dtype(input.device.type)
    return input.to(dtype) if dtype and input.dtype in (*HALVES, float32) else input


def raised(input: Tensor, device_type: str) -> Tensor:
    """An operand of an op that autocast runs in float32 on one type of device."""
    applies = input.dtype in HALVES and input.device.type == device_type
    return widened(input) if applies and autocast_dtype(device_type) else input


def promoted(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of an op that needs one dtype, and that autocast gives the wider of the two."""
    mixed = (_has(a, bfloat16) and _has(b, float32)) or (_has(a, float32) and _has(b, bfloat16))
    return (widened(a), widened(b)) if mixed and autocast_dtype(a.device.type) else (a, b)


def widened(value: Any) -> Any:
    """A tensor of 16-bit floats as float32, and anything else as it is."""
    return _native.to(value, float32, value.device) if _has(value, *HALVES) else value


def _has(value: object, *dtypes: _native.dtype) -> bool:
    return isinstance(value, TensorBase) and value.dtype in dtypes


def _rounded(result: Any, half: _native.dtype) -> Any:
    if isinstance(result, tuple):
        return tuple(_rounded(part, half) for part in result)
    return _native.to(result, half, result.device) if _has(result, float32) else result


def rounded_once(op: Op) -> Op:
    """Has an op of several steps take them all in float32, and only round its result to 16 bits.

    Autocast is off within the op. A float32 argument keeps the result in float32.
    """
    return _in_float32(op)


def full(op: Op) -> Op:
    """`rounded_once`, but under autocast the result stays float32."""
    return _in_float32(op, DEVICE_TYPES)


def full_on_gpu(op: Op) -> Op:
    """`full` on a GPU, and `rounded_once` on the CPU."""
    return _in_float32(op, ("cuda",))


def full_on_cpu(op: Op) -> Op:
    """`full` on the CPU, and `rounded_once` on a GPU."""
    return _in_float32(op, ("cpu",))


def _in_float32(op: Op, full_on: tuple[str, ...] = ()) -> Op:
    @functools.wraps(op)
    def call(*args: Any, **kwargs: Any) -> Any:
        values = (*args, *kwargs.values()) if kwargs else args
        for narrow in values:
            if isinstance(narrow, TensorBase) and narrow.dtype in HALVES:
                break
        else:
            if _native.get_autocast() == _OFF:
                return op(*args, **kwargs)
            narrow = None
        with autocast_as(_OFF):
            result = op(*map(widened, args), **{k: widened(v) for k, v in kwargs.items()})
        if narrow is None or (narrow.device.type in full_on and autocast_dtype(narrow.device.type)):
            return result
        others = {float32, *HALVES} - {narrow.dtype}
        is_wide = any(_has(value, *others) and _outranks(value, narrow) for value in values)
        return result if is_wide else _rounded(result, narrow.dtype)

    return cast("Op", call)


def _outranks(value: TensorBase, narrow: TensorBase) -> bool:
    """Whether it has a say in the result's dtype, which a scalar has only among scalars."""
    return value.ndim > 0 or narrow.ndim == 0
