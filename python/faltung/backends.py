"""The switches that PyTorch scripts set on start-up. None of them has anything to change here."""

from dataclasses import dataclass

__all__ = ["cudnn", "mps"]


@dataclass(slots=True)
class _Cudnn:
    """faltung does not use cuDNN. It is always deterministic, and never chooses by timing."""

    enabled: bool = True
    benchmark: bool = False
    deterministic: bool = True

    def is_available(self) -> bool:
        return False


class _Mps:
    """faltung does not run on Apple's GPUs."""

    def is_available(self) -> bool:
        return False

    is_built = is_available


cudnn = _Cudnn()
mps = _Mps()
