"""NVIDIA GPUs."""

from faltung._ops.random import manual_seed as _manual_seed

__all__ = ["device_count", "is_available", "manual_seed", "manual_seed_all"]


def device_count() -> int:
    """The number of GPUs that faltung can use."""
    return 0


def is_available() -> bool:
    """Whether there is a GPU that faltung can use."""
    return device_count() > 0


def manual_seed(seed: int) -> None:
    """The same as `faltung.manual_seed`: all devices draw from one generator."""
    _manual_seed(seed)


manual_seed_all = manual_seed


def _describe() -> str:
    """The GPU, or why there is none."""
    return "none (this build has no CUDA backend)"
