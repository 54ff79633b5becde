"""The ranks that a call of `fit` or `evaluate` runs on."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

from faltung.distributed import DataParallel, _job, in_step
from faltung.nn._module import Module

T = TypeVar("T")


class Ranks:
    """All ranks if the model is a `DataParallel` or holds one, and otherwise this process alone."""

    def __init__(self, model: Module | None = None) -> None:
        parts = () if model is None else model.modules()
        parallel = any(isinstance(part, DataParallel) and part._replica for part in parts)
        self._job = _job.current if parallel else None
        self.rank = self._job.world.rank if self._job else 0
        self.size = self._job.world.size if self._job else 1

    @property
    def idle(self) -> bool:
        """Whether the latest batch of `batches` is a repeat, which must not be counted."""
        return self._job is not None and self._job.idle

    def batches(self, loader: Iterable[Any]) -> Iterator[Any]:
        return in_step(loader) if self._job else iter(loader)

    def gather(self, purpose: str, value: T) -> list[T]:
        return list(self._job.meet(purpose, value).values()) if self._job else [value]
