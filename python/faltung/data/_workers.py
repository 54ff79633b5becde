"""Processes that make batches ahead of the training loop.

Requests go to the workers in turn and answers are read in that order, and each worker is seeded
from its loader, so neither the order nor the content of batches depends on timing, unless the
loader has `in_order=False`.
"""

from __future__ import annotations

import io
import pickle
import random
import signal
import threading
import time
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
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
    from multiprocessing.process import BaseProcess
    from socket import socket

# How long workers get to finish a batch and flush their files before they are killed.
_SECONDS_TO_END = 1
_HEADER_BYTES = 8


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


class _Channel:
    """Messages over a socket. Unlike a `Connection` it never waits for the rest of a message."""

    def __init__(self, end: socket) -> None:
        self.end = end
        self._buffer, self._filled, self._at_header = bytearray(_HEADER_BYTES), 0, True

    def send(self, message: bytes) -> None:
        self.end.sendall(len(message).to_bytes(_HEADER_BYTES))
        self.end.sendall(message)

    def read(self) -> bytearray | None:
        """Takes in what has arrived, and returns the message that this completes, if any."""
        if not (count := self.end.recv_into(memoryview(self._buffer)[self._filled :])):
            raise ConnectionError
        self._filled += count
        if self._filled < len(self._buffer):
            return None
        whole, self._filled, self._at_header = self._buffer, 0, not self._at_header
        self._buffer = bytearray(_HEADER_BYTES if self._at_header else int.from_bytes(whole))
        return whole if self._at_header else None


class _NewEpoch(NamedTuple):
    seed: int
    # The numbers of the epochs that can still ask for batches.
    running: list[int]


@dataclass(eq=False)
class _Order:
    """A request that a worker has been sent."""

    worker: int
    answer: bytearray | None = None


class _Worker(NamedTuple):
    process: BaseProcess
    channel: _Channel
    unanswered: deque[_Order]


class WorkerPool:
    """Owns the worker processes, which end when it is closed or collected.

    Several epochs can share it, so one that was abandoned does not hold up the next.
    """

    def __init__(
        self, fetcher: Fetcher, count: int, init: Callable[[int], object] | None, context: Any
    ) -> None:
        import multiprocessing.util
        import socket

        if context is None or isinstance(context, str):
            context = multiprocessing.get_context(context)
        self.workers: list[_Worker] = []
        self._lock = threading.Lock()
        self.epochs = weakref.WeakValueDictionary[int, "Epoch"]()
        # At exit this runs before multiprocessing waits for its children, and never in a fork.
        self.close = multiprocessing.util.Finalize(self, _stop, (self.workers,), exitpriority=0)
        for number in range(count):
            ours, theirs = socket.socketpair()
            process = context.Process(
                target=_serve, args=(theirs, fetcher, number, count, init), daemon=True
            )
            with theirs, ExitStack() as on_failure:
                on_failure.enter_context(ours)
                process.start()
                on_failure.pop_all()
            self.workers.append(_Worker(process, _Channel(ours), deque()))

    def send(self, number: int, message: bytes, timeout: float, order: _Order | None) -> None:
        worker = self.workers[number]
        with self._in_step():
            worker.unanswered.extend([order] if order else [])
            worker.channel.end.settimeout(timeout or None)
            try:
                with suppress(ConnectionError):  # a dead worker is reported when its answer is due
                    worker.channel.send(message)
            except TimeoutError:
                raise _late(number, timeout) from None

    def first_answered(self, orders: list[_Order], timeout: float) -> _Order:
        from multiprocessing.connection import wait

        deadline = time.monotonic() + timeout
        awaited = {order.worker: self.workers[order.worker] for order in orders}
        signs = [sign for w in awaited.values() for sign in (w.channel.end, w.process.sentinel)]
        with self._in_step():
            while not (answered := [order for order in orders if order.answer]) and (
                ready := wait(signs, deadline - time.monotonic() if timeout else None)
            ):
                for number in awaited:
                    self._read(number, ready)
        if not answered:  # the pool stays open, so the caller can wait again
            raise _late(orders[0].worker, timeout)
        return answered[0]

    def _read(self, number: int, ready: list[Any]) -> None:
        process, channel, unanswered = self.workers[number]
        with suppress(OSError):
            if channel.end in ready:
                if answer := channel.read():
                    unanswered.popleft().answer = answer
                return
            if process.sentinel not in ready:
                return
        process.join(_SECONDS_TO_END)
        raise RuntimeError(
            f"DataLoader: worker {number} ended with exit code {process.exitcode}. The code -9 "
            "often means that memory ran out. To see other causes, run again with num_workers=0"
        )

    @contextmanager
    def _in_step(self) -> Iterator[None]:
        """After a failure or an interrupt in mid-message, the two ends no longer agree."""
        if not self.close.still_active():
            raise RuntimeError("DataLoader: the workers have ended; iterate over the loader anew")
        try:
            with self._lock:
                yield
        except BaseException:
            self.close()
            raise


def _late(number: int, timeout: float) -> RuntimeError:
    return RuntimeError(f"DataLoader: worker {number} gave no batch within {timeout} s")


def _stop(workers: list[_Worker]) -> None:
    import socket

    for _, channel, _ in workers:
        with channel.end, suppress(OSError):
            channel.end.shutdown(socket.SHUT_RDWR)
    deadline = time.monotonic() + _SECONDS_TO_END
    for process, _, _ in workers:
        process.join(max(deadline - time.monotonic(), 0))
        process.kill()
        process.join()


class Epoch:
    """The batches that a pool makes for `requests`, with the settings of `loader`."""

    def __init__(self, pool: WorkerPool, loader: Any, requests: Iterator[Any], seed: int) -> None:
        self._pool, self._requests, self._number = pool, requests, max(pool.epochs, default=0) + 1
        self._timeout, self._in_order = loader.timeout, loader.in_order
        self._streams, self._persistent = loader.sampler is None, loader.persistent_workers
        self._orders: list[_Order] = []
        pool.epochs[self._number] = self
        workers = range(len(pool.workers))
        for worker in workers:
            self._send(worker, _NewEpoch(seed + worker, list(pool.epochs)))
        for worker in [*workers] * (loader.prefetch_factor or 2):
            self._ask(worker)

    def _send(self, worker: int, request: Any, order: _Order | None = None) -> None:
        self._pool.send(worker, _packed((self._number, request)), self._timeout, order)

    def _ask(self, worker: int) -> None:
        for request in islice(self._requests, 1):
            self._send(worker, request, order := _Order(worker))
            self._orders.append(order)

    def __next__(self) -> Any:
        while self._orders:
            due = self._orders[:1] if self._in_order else self._orders
            order = self._pool.first_answered(due, self._timeout)
            self._orders.remove(order)
            value, trace = pickle.loads(order.answer or b"")
            if trace and self._streams and isinstance(value, StopIteration):
                continue
            self._ask(order.worker)
            if not trace:
                return value
            try:
                raise value from WorkerTraceback(f"in DataLoader worker {order.worker}:\n{trace}")
            finally:
                del value  # or its traceback would keep the workers alive, in a cycle
        if not self._persistent:
            self._pool.close()
        raise StopIteration


def _serve(
    end: socket, fetcher: Fetcher, number: int, count: int, init: Callable[[int], object] | None
) -> None:
    """The life of a worker. It answers each request with a batch or with an error."""
    import multiprocessing
    from multiprocessing.connection import wait

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # Ctrl-C is for the parent, which then ends us
    _native.set_num_threads(1)
    parent = multiprocessing.parent_process()
    assert parent is not None
    end.settimeout(None)
    channel = _Channel(end)

    # A socket holds less than a batch. Sending from a thread lets the next one be made meanwhile.
    answers: SimpleQueue[bytes] = SimpleQueue()
    threading.Thread(target=_send_all, args=(channel, answers), daemon=True).start()

    # For each epoch its way to fetch, or the answer that says why it could not start.
    epochs: dict[int, Callable[[Any], Any] | bytes] = {}
    with suppress(ConnectionError):
        while parent.sentinel not in wait([end, parent.sentinel]):
            if not (message := channel.read()):
                continue
            epoch, request = pickle.loads(message)
            if not isinstance(request, _NewEpoch):
                fetch = epochs[epoch]
                answers.put(fetch if isinstance(fetch, bytes) else _answer(fetch, request))
                continue
            epochs = {key: epochs[key] for key in request.running if key != epoch}
            _seed(WorkerInfo(number, count, request.seed, fetcher.dataset))
            try:
                if init is not None:
                    init(number)
                init, epochs[epoch] = None, fetcher.start()
            except Exception as error:
                epochs[epoch] = _failure(error)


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


def _packed(value: Any) -> bytes:
    packed = io.BytesIO()
    _BatchPickler(packed, pickle.HIGHEST_PROTOCOL).dump(value)
    return packed.getvalue()


def _answer(fetch: Callable[[Any], Any], request: Any) -> bytes:
    try:
        return _packed((fetch(request), None))
    except Exception as error:
        return _failure(error)


def _failure(error: Exception) -> bytes:
    trace = traceback.format_exc()
    try:
        message = _packed((error, trace))
        pickle.loads(message)
    except Exception:  # not every exception survives pickling
        return _packed((RuntimeError(f"{type(error).__name__}: {error}"), trace))
    return message


def _send_all(channel: _Channel, answers: SimpleQueue[bytes]) -> None:
    with suppress(OSError):
        while True:
            channel.send(answers.get())
