"""Making batches, in whichever process that happens."""

from collections.abc import Callable
from dataclasses import dataclass
from itertools import chain
from typing import Any

from faltung.data._collate import default_collate
from faltung.data.dataset import IterableDataset, gather_rows, unwrap
from faltung.data.sampler import BatchSampler


@dataclass
class Fetcher:
    """What a worker needs to know of its loader."""

    dataset: Any
    collate: Callable[[Any], Any]
    batched: bool
    # These two apply to an IterableDataset, which has no sampler to group its samples.
    batch_size: int | None
    drop_last: bool

    def start(self) -> Callable[[Any], Any]:
        """Begins an epoch. The result makes a batch from a list of indices or from an index.

        For a stream it takes anything, and raises `StopIteration` at the end. No generator is
        involved, since one that has raised an error cannot go on.
        """
        if not isinstance(self.dataset, IterableDataset):
            return self._fetch
        samples, size = iter(self.dataset), self.batch_size
        if size is None:
            return lambda _: self.collate(next(samples))
        samples = chain(samples)  # stays ended, even if the stream would start again
        groups = BatchSampler(samples, size, self.drop_last)
        return lambda _: self.collate(next(iter(groups)))

    def _fetch(self, request: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[request])
        dataset, indices = unwrap(self.dataset, request)
        if self.collate is default_collate and (batch := gather_rows(dataset, indices)):
            return batch
        if getattr(dataset, "__getitems__", None):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])
