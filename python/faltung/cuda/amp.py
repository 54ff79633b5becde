"""`faltung.amp` under its older names, which mean the GPU."""

from collections.abc import Callable
from typing import Any

from faltung import amp
from faltung._core.types import DTypeLike

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd"]


class autocast(amp.autocast):
    """`autocast` for the GPU. The arguments are those of `faltung.autocast`."""

    def __init__(
        self, enabled: bool = True, dtype: DTypeLike | None = None, cache_enabled: bool = True
    ) -> None:
        super().__init__("cuda", dtype, enabled, cache_enabled)


class GradScaler(amp.GradScaler):
    """`faltung.amp.GradScaler("cuda", *args, **kwargs)`."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__("cuda", *args, **kwargs)


def custom_fwd(
    fwd: Callable[..., Any] | None = None, *, cast_inputs: DTypeLike | None = None
) -> Any:
    """`custom_fwd` for the GPU. The arguments are those of `faltung.amp.custom_fwd`."""
    return amp.custom_fwd(fwd, device_type="cuda", cast_inputs=cast_inputs)


def custom_bwd(bwd: Callable[..., Any]) -> Any:
    """`faltung.amp.custom_bwd` for the GPU."""
    return amp.custom_bwd(bwd, device_type="cuda")
