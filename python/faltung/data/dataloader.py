"""Iterating over a data set in batches."""

import warnings
from collections.abc import Callable, Iterable, Iterator
from itertools import repeat
from typing import Any, Generic, TypeVar, cast

from faltung import _ops
from faltung._ops.random import Generator
from faltung.data._collate import default_collate, default_convert
from faltung.data._fetch import Fetcher
from faltung.data._workers import Epoch, WorkerPool
from faltung.data.dataset import Dataset, IterableDataset
from faltung.data.sampler import BatchSampler, RandomSampler, SequentialSampler
from faltung.nn._arguments import checked_int

__all__ = ["DataLoader", "default_collate"]

_T_co = TypeVar("_T_co", covariant=True)


class DataLoader(Generic[_T_co]):
    """Yields the batches of one epoch each time it is iterated.

    An error in a sample is raised in place of its batch, and the iterator can go on to the next.

    Args:
        dataset: anything with `__getitem__` and `__len__`, or an `IterableDataset`.
        batch_size: the number of samples in a batch. With None the samples come one by one.
        shuffle: whether to visit the samples in a new random order each epoch.
        sampler: yields the indices of an epoch, in place of `shuffle`.
        batch_sampler: yields the list of indices of each batch, in place of `batch_size` too.
        num_workers: the number of processes that make batches in the background. With 0 this
            process makes them.
        collate_fn: joins a list of samples into a batch. It defaults to `default_collate`.
        pin_memory: has no effect, since every large copy to a GPU goes through pinned memory.
        drop_last: whether to leave out a last batch that is short.
        timeout: the seconds to wait for a worker, or 0 for no limit.
        worker_init_fn: is called in each worker as it starts, with the worker's number.
        multiprocessing_context: how workers start, as a name such as `"spawn"` or as a context.
        generator: decides the order, and seeds faltung, NumPy and `random` in the workers, so that
            a run can be repeated.
        prefetch_factor: the number of batches that each worker makes ahead. It defaults to 2.
        persistent_workers: whether the workers stay alive from one epoch to the next.
        pin_memory_device: has no effect.
        in_order: with False, batches come from whichever worker has one, so runs do not repeat.

    Examples:
        >>> dataset = ft.data.TensorDataset(ft.randn(10, 3), ft.arange(10))
        >>> [labels.tolist() for inputs, labels in ft.data.DataLoader(dataset, batch_size=4)]
        [[0, 1, 2, 3], [4, 5, 6, 7], [8, 9]]
    """

    # For loaders that were pickled without these.
    in_order = True
    _pool: WorkerPool | None = None
    _stream_length: int | None = None

    def __init__(
        self,
        dataset: Dataset[_T_co] | Any,
        batch_size: int | None = 1,
        shuffle: bool | None = None,
        sampler: Iterable[Any] | None = None,
        batch_sampler: Iterable[list[Any]] | None = None,
        num_workers: int = 0,
        collate_fn: Callable[[Any], Any] | None = None,
        pin_memory: bool = False,
        drop_last: bool = False,
        timeout: float = 0,
        worker_init_fn: Callable[[int], object] | None = None,
        multiprocessing_context: Any = None,
        generator: Generator | None = None,
        *,
        prefetch_factor: int | None = None,
        persistent_workers: bool = False,
        pin_memory_device: str = "",
        in_order: bool = True,
    ) -> None:
        op, streams = "DataLoader", isinstance(dataset, IterableDataset)
        orders = bool(shuffle) + (sampler is not None) + (batch_sampler is not None)
        if orders > 1:
            raise ValueError(f"{op}: give only one of shuffle, sampler and batch_sampler")
        if streams and orders:
            raise ValueError(
                f"{op}: an IterableDataset decides its own order, so shuffle, sampler and "
                "batch_sampler cannot be used with it"
            )
        if batch_sampler is not None and (batch_size != 1 or drop_last):
            raise ValueError(
                f"{op}: a batch_sampler forms the batches, so batch_size and drop_last cannot be "
                "used with it"
            )
        if batch_size is None and drop_last:
            raise ValueError(f"{op}: drop_last needs a batch_size")
        if not num_workers and (prefetch_factor is not None or persistent_workers):
            raise ValueError(f"{op}: prefetch_factor and persistent_workers need num_workers > 0")
        if timeout < 0:
            raise ValueError(f"{op}: timeout must not be negative, but got {timeout}")

        self.dataset = cast(Any, dataset)
        self.batch_size = None
        if batch_size is not None and batch_sampler is None:
            self.batch_size = checked_int(op, "batch_size", batch_size, 1)
        self.drop_last = drop_last
        self.generator = generator
        self.sampler: Any = sampler
        if shuffle:
            self.sampler = RandomSampler(self.dataset, generator=generator)
        elif sampler is None and not streams:
            self.sampler = SequentialSampler(self.dataset)
        self.batch_sampler: Any = batch_sampler
        if self.batch_size is not None and not streams:
            self.batch_sampler = BatchSampler(self.sampler, self.batch_size, drop_last)
        batched = batch_size is not None
        self.collate_fn = collate_fn or (default_collate if batched else default_convert)

        self.num_workers = checked_int(op, "num_workers", num_workers, 0)
        self.prefetch_factor = 2 if num_workers else None
        if prefetch_factor is not None:
            self.prefetch_factor = checked_int(op, "prefetch_factor", prefetch_factor, 1)
        self.pin_memory = pin_memory
        self.timeout = timeout
        self.worker_init_fn = worker_init_fn
        self.multiprocessing_context = multiprocessing_context
        self.persistent_workers = persistent_workers
        self.pin_memory_device = pin_memory_device
        self.in_order = in_order

    def _requests(self) -> Any:
        return self.sampler if self.batch_sampler is None else self.batch_sampler

    def __len__(self) -> int:
        if self.sampler is not None:
            return len(self._requests())
        self._stream_length = len(self.dataset)
        if self.batch_size is None:
            return self._stream_length
        return len(BatchSampler(self.dataset, self.batch_size, self.drop_last))

    def __iter__(self) -> Iterator[Any]:
        # Drawn with or without workers, so that their number does not change the shuffling.
        seed = int(_ops.randint(0, 2**62, (), generator=self.generator).item())
        requests = repeat(None) if self.sampler is None else iter(self._requests())
        batched = self.batch_sampler is not None
        fetcher = Fetcher(self.dataset, self.collate_fn, batched, self.batch_size, self.drop_last)
        if not self.num_workers:
            fetch = fetcher.start()
            return _Batches(self, lambda: fetch(next(requests)))
        pool = self._pool
        if pool is None or not pool.close.still_active():
            context = self.multiprocessing_context
            pool = WorkerPool(fetcher, self.num_workers, self.worker_init_fn, context)
        self._pool = pool if self.persistent_workers else None
        return _Batches(self, Epoch(pool, self, requests, seed).__next__)

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_pool": None}


class _Batches(Iterator[Any]):
    """One epoch of a loader."""

    def __init__(self, loader: DataLoader[Any], take: Callable[[], Any]) -> None:
        self._loader, self._take, self._taken = loader, take, 0

    def __len__(self) -> int:
        return len(self._loader)

    def __bool__(self) -> bool:
        return True  # like any iterator, also where there is no length

    def __next__(self) -> Any:
        batch = self._take()
        if self._taken == self._loader._stream_length:
            warnings.warn(
                f"DataLoader: the IterableDataset gives more than its length of {self._taken}. "
                "Each worker runs all of it, unless it picks a share by get_worker_info()",
                stacklevel=2,
            )
        self._taken += 1
        return batch
