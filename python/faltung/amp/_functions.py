"""Autocast in the two halves of an `autograd.Function`."""

import functools
from collections.abc import Callable
from typing import Any

from faltung._core.autocast import autocast, check_device_type
from faltung._core.precision import autocast_dtype
from faltung._core.tensor import Tensor
from faltung._core.types import HALVES, DTypeLike, as_dtype, float32


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, device_type: str, cast_inputs: DTypeLike | None = None
) -> Any:
    """Decorates `fwd`, a `Function.forward` that takes `ctx`, to go with `custom_bwd`.

    Inside `autocast` for `device_type`, its float tensors are converted to `cast_inputs` if that is
    given, and it then runs with autocast off.
    """
    kind = check_device_type("custom_fwd", device_type)
    if fwd is None:
        return functools.partial(custom_fwd, device_type=kind, cast_inputs=cast_inputs)

    def cast(value: Any) -> Any:
        if type(value) in (list, tuple):
            return type(value)(map(cast, value))
        if type(value) is dict:
            return {key: cast(item) for key, item in value.items()}
        applies = isinstance(value, Tensor) and value.dtype in (*HALVES, float32)
        return value.to(as_dtype(cast_inputs)) if applies and value.device.type == kind else value

    @functools.wraps(fwd)
    def forward(ctx: Any, *args: Any, **kwargs: Any) -> Any:
        dtype = autocast_dtype(kind)
        if dtype is not None and cast_inputs is not None:
            dtype, args, kwargs = None, cast(args), cast(kwargs)
        ctx._autocast = autocast(kind, dtype, enabled=dtype is not None)
        with ctx._autocast:
            return fwd(ctx, *args, **kwargs)

    return forward


def custom_bwd(bwd: Callable[..., Any] | None = None, *, device_type: str) -> Any:
    """Decorates `bwd`, a `Function.backward`, to run under the autocast that `forward` had.

    `device_type` is the one that `custom_fwd` was given.
    """
    kind = check_device_type("custom_bwd", device_type)
    if bwd is None:
        return functools.partial(custom_bwd, device_type=kind)

    @functools.wraps(bwd)
    def backward(ctx: Any, *grads: Any) -> Any:
        if not hasattr(ctx, "_autocast"):
            raise RuntimeError("custom_bwd: the forward method needs the decorator custom_fwd")
        with ctx._autocast:
            return bwd(ctx, *grads)

    return backward
