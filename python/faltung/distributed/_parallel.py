"""The wrapper that makes a model one of many equal ones."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import zip_longest
from typing import Any

from faltung import _native
from faltung._core.nests import tensors_in
from faltung.distributed import _job, _nccl, _startup
from faltung.distributed._averaging import Averaging
from faltung.distributed._buckets import DEFAULT_BYTES
from faltung.distributed._replica import Replica
from faltung.nn._module import Module


class DataParallel(Module):
    """Trains `module` on every rank at once, each with its own part of a batch.

    All ranks start from rank 0's parameters and buffers. A backward pass then ends with the same
    `.grad` on all of them: that of one process which had the whole batch. A parameter that only
    some ranks used gets its gradient on all, and one that none used keeps None.

    Move the module to its device first. A copy of the wrapper, or one that was saved and loaded,
    only calls its module.

    Args:
        weigh_by_samples: counts each rank's gradient by the length of its first input, which is
            right for a loss that is a mean. With False it is the plain mean over ranks.
        broadcast_buffers: after each backward pass, gives all ranks rank 0's value of any buffer
            that has changed, such as the running statistics of batch norm.
        bucket_cap_mb: the most gradient in one message, in MiB.

    Attributes:
        module: the model itself. Its `state_dict()` has keys without `module.` in front.
    """

    _replica: Replica | None = None

    def __init__(
        self,
        module: Module,
        *,
        weigh_by_samples: bool = True,
        broadcast_buffers: bool = True,
        bucket_cap_mb: float = DEFAULT_BYTES >> 20,
    ) -> None:
        super().__init__()
        if not isinstance(module, Module):
            raise TypeError(f"DataParallel: expected a Module, but got {type(module).__name__}")
        if not bucket_cap_mb > 0:
            raise ValueError(f"DataParallel: bucket_cap_mb must be positive, not {bucket_cap_mb}")
        self.module = module
        if job := _job.with_others("DataParallel"):
            settings = bucket_cap_mb * 2**20, broadcast_buffers, weigh_by_samples
            replica = self._replica = Replica(module, *settings)
            _check_alike(job, replica, settings)
            replica.start_from_rank_0(job.world)
            device = next((p.device for p in replica.parameters()), _native.device("cpu"))
            _check_gpu(device)
            replica.nccl = _nccl.connect(job.world, device)
            Averaging.of(job).add(replica)

    def forward(self, *args: Any, **kwargs: Any) -> Any:
        """Calls `module(*args, **kwargs)`."""
        if self._replica is not None and _native.is_grad_enabled():
            self._replica.called = True
            self._replica.samples = next((len(t) for t in tensors_in([args, kwargs]) if t.ndim), 1)
        return self.module(*args, **kwargs)

    @contextmanager
    def no_sync(self) -> Iterator[None]:
        """A context whose backward passes send nothing. The next one averages their sum too."""
        if (replica := self._replica) is None:
            yield
            return
        previous, replica.averages = replica.averages, False
        try:
            yield
        finally:
            replica.averages = previous


def _check_alike(job: _job.Job, replica: Replica, settings: tuple[float, bool, bool]) -> None:
    module = replica.module
    names = {t: name for name, t in (*module.named_parameters(), *module.named_buffers())}
    own = [f"{names.get(t, 'a tensor')} of {t.dtype.name} {t._shape}" for t in replica.tensors()]
    everyone = job.meet("DataParallel", [*own, f"the settings {settings}"])
    for rank, theirs in everyone.items():
        for expected, found in zip_longest(everyone[0], theirs):
            if found != expected:
                raise ValueError(
                    f"DataParallel: every rank needs the same model, but where rank 0 has "
                    f"{expected}, rank {rank} has {found}"
                )


def _check_gpu(device: _native.device) -> None:
    if device.type == "cuda" and not device.index and (own := _startup.device()).index:
        warnings.warn(
            f"DataParallel: rank {_startup.rank()} has its model on cuda:0, which is another "
            f"rank's GPU; model.to(ft.distributed.device()) moves it to {own}",
            RuntimeWarning,
            stacklevel=3,
        )
