"""Processes that make batches ahead of the training loop.

Requests go to the workers in turn and answers are read in that order, and each worker is seeded
from its loader, so neither the order nor the content of batches depends on timing.
"""

from __future__ import annotations

import io
import pickle
import random
import signal
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from itertools import islice
from queue import SimpleQueue
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._ops.interop import from_stored, to_stored
from faltung._ops.random import manual_seed
from faltung.data._fetch import Fetcher

# multiprocessing is imported where it is used, since most programs never start a worker.
if TYPE_CHECKING:
    from multiprocessing.connection import Connection
    from multiprocessing.process import BaseProcess


class WorkerInfo(NamedTuple):
    """A worker's number, the count of workers, its seed and its copy of the data set."""

    id: int
    num_workers: int
    seed: int
    dataset: Any


_worker_info: WorkerInfo | None = None


def get_worker_info() -> WorkerInfo | None:
    """Describes this process if it is a worker of a `DataLoader`, and is None otherwise."""
    return _worker_info


class WorkerTraceback(Exception):
    """The cause of an error passed on from a worker: where in that process it happened."""


class _NewEpoch(NamedTuple):
    seed: int


class WorkerPool:
    """Owns the worker processes, which end when it is closed or collected."""

    def __init__(
        self, fetcher: Fetcher, count: int, init: Callable[[int], object] | None, context: Any
    ) -> None:
        import multiprocessing

        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self._workers: list[tuple[BaseProcess, Connection]] = []
        self.close = weakref.finalize(self, _stop, self._workers, multiprocessing.current_process())
        for number in range(count):
            ours, theirs = context.Pipe()
            process = context.Process(
                target=_serve, args=(theirs, fetcher, number, count, init), daemon=True
            )
            process.start()
            theirs.close()
            self._workers.append((process, ours))

    def epoch(
        self, requests: Iterator[Any], seed: int, ahead: int, timeout: float
    ) -> Iterator[Any]:
        """The batches in order. Each worker has up to `ahead` requests in hand."""
        waiting: deque[int] = deque()

        def ask(number: int) -> None:
            for request in islice(requests, 1):
                self._send(number, request)
                waiting.append(number)

        for number in range(len(self._workers)):
            self._send(number, _NewEpoch(seed + number))
        for number in [*range(len(self._workers))] * ahead:
            ask(number)
        while waiting:
            number = waiting.popleft()
            for batch in self._receive(number, timeout):
                ask(number)
                yield batch

    def _send(self, number: int, message: Any) -> None:
        with suppress(OSError):  # a dead worker is reported when its answer is due
            self._workers[number][1].send(message)

    def _receive(self, number: int, timeout: float) -> list[Any]:
        """One batch, or none if that worker's stream has ended."""
        from multiprocessing.connection import wait

        process, connection = self._workers[number]
        if not wait([connection, process.sentinel], timeout or None):
            raise RuntimeError(f"DataLoader: worker {number} gave no batch within {timeout} s")
        try:
            message = connection.recv_bytes() if connection.poll() else None
        except (EOFError, OSError):
            message = None
        if message is None:
            process.join(1)
            raise RuntimeError(
                f"DataLoader: worker {number} ended with exit code {process.exitcode}. "
                "-9 often means too little memory; num_workers=0 shows other causes"
            )
        answer: list[Any] | tuple[Exception, str] = pickle.loads(message)
        if isinstance(answer, tuple):
            error, trace = answer
            raise error from WorkerTraceback(f"in DataLoader worker {number}:\n{trace}")
        return answer


def _stop(workers: list[tuple[BaseProcess, Connection]], owner: BaseProcess) -> None:
    import multiprocessing

    if multiprocessing.current_process() is not owner:  # a forked child's copy of the pool
        return
    for process, _ in workers:
        process.kill()
    for process, connection in workers:
        process.join()
        connection.close()


def _serve(
    connection: Connection,
    fetcher: Fetcher,
    number: int,
    count: int,
    init: Callable[[int], object] | None,
) -> None:
    """The life of a worker. It answers each request with a batch, with none, or with an error."""
    import multiprocessing
    from multiprocessing.connection import wait

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends us
    _native.set_num_threads(1)
    parent = multiprocessing.parent_process()
    assert parent is not None

    # A pipe holds less than a batch. Sending from a thread lets the next one be made meanwhile.
    answers: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_send_all, args=(connection, answers), daemon=True).start()

    def epoch(seed: int, init: Callable[[int], object] | None) -> Iterator[Any]:
        _seed(WorkerInfo(number, count, seed, fetcher.dataset))
        if init is not None:
            init(number)
        yield from fetcher.batches(iter(lambda: request, object()))

    batches: Iterator[Any] | None = None
    with suppress(EOFError, ConnectionError):
        while parent.sentinel not in wait([connection, parent.sentinel]):
            request = connection.recv()
            if isinstance(request, _NewEpoch):
                started = _worker_info is not None
                batches = epoch(request.seed, None if started else init)
            elif batches is not None:
                answers.put(_answer(batches))


def _seed(info: WorkerInfo) -> None:
    global _worker_info
    _worker_info = info
    manual_seed(info.seed)
    random.seed(info.seed)
    np.random.seed(info.seed % 2**32)


class _BatchPickler(pickle.Pickler):
    """Sends a tensor's own values. A plain pickle of a view holds the whole data set behind it."""

    def reducer_override(self, value: Any) -> Any:
        if type(value) is Tensor and value.device.type == "cpu" and not value.requires_grad:
            return from_stored, (to_stored(value),)
        return NotImplemented


def _answer(batches: Iterator[Any]) -> bytes:
    try:
        packed = io.BytesIO()
        _BatchPickler(packed, pickle.HIGHEST_PROTOCOL).dump(list(islice(batches, 1)))
        return packed.getvalue()
    except Exception as error:
        trace = traceback.format_exc()
        try:
            message = pickle.dumps((error, trace))
            pickle.loads(message)
        except Exception:  # not every exception survives pickling
            return pickle.dumps((RuntimeError(f"{type(error).__name__}: {error}"), trace))
        return message


def _send_all(connection: Connection, answers: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        while True:
            connection.send_bytes(answers.get())
