"""Mixed precision, for the current thread."""

import functools
import threading
import warnings
from collections.abc import Callable
from typing import ParamSpec, Self, TypeVar

from faltung import _native
from faltung._core.precision import DEVICE_TYPES, autocast_dtype
from faltung._core.types import DTypeLike, as_dtype, bfloat16, float16, float32

P = ParamSpec("P")
R = TypeVar("R")


def check_device_type(op: str, device_type: str) -> str:
    if not isinstance(device_type, str):
        raise TypeError(f"{op}: the device type must be 'cpu' or 'cuda', but got {device_type!r}")
    return _native.device(device_type).type


def _switch(device_type: str, dtype: _native.dtype | None) -> None:
    targets = list(_native.get_autocast())
    targets[DEVICE_TYPES.index(device_type)] = dtype
    _native.set_autocast(*targets)


class autocast:
    """A context manager or decorator inside which convolutions and products run in bfloat16.

    Their inputs and weights are cast as they are used, so parameters, their gradients and batch
    norm's statistics stay float32. Losses run in float32. It holds for the current thread.

    Args:
        device_type: `"cpu"` or `"cuda"`. Only tensors on such devices are affected.
        dtype: the dtype to compute in. It defaults to bfloat16 on both types of device.
        enabled: with False, autocast is switched off for the block.
        cache_enabled: has no effect. Casts are never cached, so an op always sees the current
            weights.

    Examples:
        >>> with ft.autocast("cpu"):
        ...     nn.Conv2d(3, 8, 3)(ft.randn(1, 3, 8, 8)).dtype
        faltung.bfloat16
    """

    def __init__(
        self,
        device_type: str,
        dtype: DTypeLike | None = None,
        enabled: bool = True,
        cache_enabled: bool | None = None,
    ) -> None:
        self._device_type = check_device_type("autocast", device_type)
        if enabled and dtype is float16:
            raise NotImplementedError(
                "autocast: float16 is not supported, since it is no faster; use "
                "dtype=faltung.bfloat16"
            )
        self._dtype = as_dtype(dtype, bfloat16) if enabled else None
        if self._dtype not in (None, bfloat16, float32):
            raise TypeError(f"autocast: the dtype must be faltung.bfloat16, but got {self._dtype}")
        if self._dtype is float32 and self._device_type == "cpu":
            warnings.warn("autocast: dtype=float32 switches autocast off on the CPU", stacklevel=2)
            self._dtype = None
        # One object may be nested, and used by several threads.
        self._previous: dict[int, list[_native.dtype | None]] = {}

    def __enter__(self) -> Self:
        previous = autocast_dtype(self._device_type)
        self._previous.setdefault(threading.get_ident(), []).append(previous)
        _switch(self._device_type, self._dtype)
        return self

    def __exit__(self, *exception: object) -> None:
        thread = threading.get_ident()
        _switch(self._device_type, self._previous[thread].pop())
        if not self._previous[thread]:
            del self._previous[thread]

    def __call__(self, function: Callable[P, R]) -> Callable[P, R]:
        @functools.wraps(function)
        def call(*args: P.args, **kwargs: P.kwargs) -> R:
            with self:
                return function(*args, **kwargs)

        return call


def is_autocast_enabled(device_type: str = "cuda") -> bool:
    """Whether this thread is inside `autocast` for `device_type`."""
    return autocast_dtype(check_device_type("is_autocast_enabled", device_type)) is not None


def get_autocast_dtype(device_type: str) -> _native.dtype:
    """The dtype in which `autocast` runs convolutions and products on such devices."""
    return autocast_dtype(check_device_type("get_autocast_dtype", device_type)) or bfloat16
