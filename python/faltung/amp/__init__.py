"""Mixed precision: bfloat16 arithmetic on float32 weights."""

from faltung._core.autocast import autocast
from faltung.amp._functions import custom_bwd, custom_fwd
from faltung.amp._scaler import GradScaler

__all__ = ["GradScaler", "autocast", "custom_bwd", "custom_fwd", "is_autocast_available"]


def is_autocast_available(device_type: str) -> bool:
    """Whether `autocast` knows this type of device."""
    return device_type in ("cpu", "cuda")
