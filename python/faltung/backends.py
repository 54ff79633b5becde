"""The switches that PyTorch scripts set on start-up."""

from dataclasses import dataclass

from faltung import cuda

__all__ = ["cudnn", "mps"]


@dataclass(slots=True)
class _Cudnn:
    """faltung does not use cuDNN. It is always deterministic, and never chooses by timing."""

    enabled: bool = True
    benchmark: bool = False
    deterministic: bool = True

    @property
    def allow_tf32(self) -> bool:
        """The same switch as `faltung.cuda.set_tf32`."""
        return cuda.get_tf32()

    @allow_tf32.setter
    def allow_tf32(self, enabled: bool) -> None:
        cuda.set_tf32(enabled)

    def is_available(self) -> bool:
        return False


class _Mps:
    """faltung does not run on Apple's GPUs."""

    def is_available(self) -> bool:
        return False

    is_built = is_available


cudnn = _Cudnn()
mps = _Mps()
