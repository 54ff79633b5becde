"""What 16-bit floats and autocast ask of the ops that are composed in Python."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any, TypeVar, cast

from faltung import _native
from faltung._core.types import HALVES
from faltung._native import TensorBase, float32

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


def autocast_downcast(input: Tensor) -> Tensor:
    """An operand of an op that autocast runs in bfloat16, cast to that if autocast is on."""
    dtype = autocast_dtype(input.device.type)
    return input.to(dtype) if dtype and input.dtype in (*HALVES, float32) else input


def autocast_upcast(input: Tensor, device_type: str) -> Tensor:
    """An operand of an op that autocast runs in float32 on one type of device."""
    applies = input.dtype in HALVES and input.device.type == device_type
    return upcast(input) if applies and autocast_dtype(device_type) else input


def autocast_promote(a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    """The operands of an op that needs one dtype, and that autocast gives the wider of the two."""
    mixed = _has(a, *HALVES, float32) and _has(b, *HALVES, float32) and a.dtype is not b.dtype
    return (upcast(a), upcast(b)) if mixed and autocast_dtype(a.device.type) else (a, b)


def upcast(value: Any) -> Any:
    """A tensor of 16-bit floats as float32, and anything else as it is."""
    return _native.to(value, float32, value.device) if _has(value, *HALVES) else value


def _has(value: object, *dtypes: _native.dtype) -> bool:
    return isinstance(value, TensorBase) and value.dtype in dtypes


def _downcast(result: Any, half: _native.dtype) -> Any:
    if isinstance(result, tuple):
        return tuple(_downcast(part, half) for part in result)
    return _native.to(result, half, result.device) if _has(result, float32) else result


def computed_in_float32(op: Op) -> Op:
    """Has an op of several steps take them all in float32, and only round its result to 16 bits.

    Autocast is off within the op. A float32 argument keeps the result in float32.
    """
    return _in_float32(op)


def autocast_float32(op: Op) -> Op:
    """`computed_in_float32`, but under autocast the result stays float32."""
    return _in_float32(op, DEVICE_TYPES)


def autocast_float32_on_gpu(op: Op) -> Op:
    """`autocast_float32` on a GPU, and `computed_in_float32` on the CPU."""
    return _in_float32(op, ("cuda",))


def autocast_float32_on_cpu(op: Op) -> Op:
    """`autocast_float32` on the CPU, and `computed_in_float32` on a GPU."""
    return _in_float32(op, ("cpu",))


def _in_float32(op: Op, float32_on: tuple[str, ...] = ()) -> Op:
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
            result = op(*map(upcast, args), **{k: upcast(v) for k, v in kwargs.items()})
        if narrow is None or (
            narrow.device.type in float32_on and autocast_dtype(narrow.device.type)
        ):
            return result
        others = {float32, *HALVES} - {narrow.dtype}
        is_wide = any(_has(value, *others) and _outranks(value, narrow) for value in values)
        return result if is_wide else _downcast(result, narrow.dtype)

    return cast("Op", call)


def _outranks(value: TensorBase, narrow: TensorBase) -> bool:
    """Whether it has a say in the result's dtype, which a scalar has only among scalars."""
    return value.ndim > 0 or narrow.ndim == 0
