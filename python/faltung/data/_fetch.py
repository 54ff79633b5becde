"""Making batches, in whichever process that happens."""

from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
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

    def batches(self, requests: Iterable[Any]) -> Iterator[Any]:
        """One batch for each request: a list of indices, an index, or for a stream anything."""
        if not isinstance(self.dataset, IterableDataset):
            return (self._fetch(request) for request in requests)
        source: Iterable[Any] = self.dataset
        if self.batch_size is not None:
            source = BatchSampler(source, self.batch_size, self.drop_last)
        return (self.collate(item) for _, item in zip(requests, source, strict=False))

    def _fetch(self, request: Any) -> Any:
        if not self.batched:
            return self.collate(self.dataset[request])
        dataset, indices = unwrap(self.dataset, request)
        if self.collate is default_collate and (batch := gather_rows(dataset, indices)):
            return batch
        if hasattr(dataset, "__getitems__"):
            return self.collate(dataset.__getitems__(indices))
        return self.collate([dataset[index] for index in indices])
