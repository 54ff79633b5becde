"""Messages within a group of ranks. Every call of MPI is in this file."""

from __future__ import annotations

import io
import math
import os
import pickle
import time
from collections.abc import Sequence
from typing import Any, NoReturn

import numpy as np

from faltung import _native
from faltung._core.copying import rebuild_storage
from faltung._core.extras import require
from faltung._core.tensor import Tensor
from faltung._ops.interop import to_stored

# MPI's own waiting spins, which starves ranks that share a core and ignores Ctrl-C. So requests
# are polled: at first without pause, and then with naps.
_EAGER_SECONDS = 0.002
_NAP_SECONDS = 0.0002
_give_way = getattr(os, "sched_yield", lambda: time.sleep(0))


class Group:
    """Some ranks, numbered from 0. Each method must be called by all of them."""

    def __init__(self, mpi: Any, communicator: Any, timeout: float) -> None:
        self._mpi, self._communicator, self.timeout = mpi, communicator, timeout
        self.rank: int = communicator.Get_rank()
        self.size: int = communicator.Get_size()

    @classmethod
    def of_all(cls, timeout: float = math.inf) -> Group:
        """Starts MPI. The group's messages cannot meet those that the program sends itself."""
        require("mpi4py", extra="mpi", needed_by="ft.distributed.init")
        try:
            from mpi4py import MPI
        except (ImportError, RuntimeError) as error:
            raise ImportError(
                "ft.distributed.init: mpi4py finds no MPI library. Load your cluster's, "
                "or get one with: pip install mpich"
            ) from error
        return cls(MPI, MPI.COMM_WORLD.Dup(), timeout)

    def on_this_machine(self) -> Group:
        local = self._communicator.Split_type(self._mpi.COMM_TYPE_SHARED, self.rank)
        return Group(self._mpi, local, self.timeout)

    def part(self, ranks: Sequence[int]) -> Group:
        """The group of some ranks, which only they ask for."""
        members = (everyone := self._communicator.Get_group()).Incl(ranks)
        communicator = self._communicator.Create_group(members)
        members.Free()
        everyone.Free()
        return Group(self._mpi, communicator, self.timeout)

    def dissolve(self) -> None:
        self._communicator.Free()

    def is_closed(self) -> bool:
        """Whether the program has shut MPI down itself."""
        return bool(self._mpi.Is_finalized())

    def abort(self) -> NoReturn:
        """Ends every process of the job. One rank may call it alone."""
        if not self.is_closed():
            self._mpi.COMM_WORLD.Abort(1)
        os._exit(1)

    def gather(self, value: Any) -> list[Any]:
        """The value of each rank, with its tensors on the CPU. This is where ranks wait."""
        message = _pickled(value)
        sizes = np.empty(self.size, np.int64)
        request = self._communicator.Iallgather(np.array([len(message)], np.int64), sizes)
        self._wait(request, nap=True)
        messages = np.empty(sizes.sum(), np.uint8)
        self._wait(self._communicator.Iallgatherv(message, (messages, sizes.tolist())))
        return [pickle.loads(part.data) for part in np.split(messages, sizes.cumsum()[:-1])]

    def reduce_(self, flat: Tensor, op: str = "SUM") -> None:
        """Combines a dense vector over the ranks, by the MPI operation of that name."""
        host, how = flat.cpu(), getattr(self._mpi, op)
        self._wait(self._communicator.Iallreduce(self._mpi.IN_PLACE, host.numpy(), how))
        if host is not flat:
            _native.copy_(flat, host)

    def broadcast_(self, flat: Tensor, source: int) -> None:
        """Overwrites a dense vector with that of `source`."""
        host = flat.cpu()
        self._wait(self._communicator.Ibcast(host.numpy().view(np.uint8), source))
        if host is not flat:
            _native.copy_(flat, host)

    def _wait(self, request: Any, nap: bool = False) -> None:
        start = time.monotonic()
        while not request.Test():
            waited = time.monotonic() - start
            if waited > self.timeout:
                raise TimeoutError(f"the other ranks did not answer within {self.timeout} s")
            if nap and waited > _EAGER_SECONDS:
                time.sleep(_NAP_SECONDS)
            else:
                _give_way()


class _ThroughTheHost(pickle.Pickler):
    """A GPU's number means nothing to another rank, and a view needs only its own elements."""

    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, Tensor):
            return NotImplemented
        return rebuild_storage, (to_stored(value), "cpu")


def _pickled(value: Any) -> bytes:
    _ThroughTheHost(file := io.BytesIO(), pickle.HIGHEST_PROTOCOL).dump(value)
    return file.getvalue()
