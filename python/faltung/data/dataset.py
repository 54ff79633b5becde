"""Collections of samples."""

from __future__ import annotations

import math
import operator
from bisect import bisect_right
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate
from typing import Any, Generic, TypeVar

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._ops.random import Generator

__all__ = [
    "ChainDataset",
    "ConcatDataset",
    "Dataset",
    "IterableDataset",
    "Subset",
    "TensorDataset",
    "random_split",
]

_T_co = TypeVar("_T_co", covariant=True)


class Dataset(Generic[_T_co]):
    """Samples by index. A subclass defines `__getitem__` and `__len__`.

    It may also define `__getitems__(indices)`, to fetch the list of a batch's samples at once.
    """

    def __getitem__(self, index: Any) -> _T_co:
        raise NotImplementedError(f"{type(self).__name__} does not define __getitem__()")

    def __add__(self, other: Dataset[_T_co]) -> ConcatDataset[_T_co]:
        return ConcatDataset([self, other])


class IterableDataset(Dataset[_T_co]):
    """A stream of samples. A subclass defines `__iter__`.

    Each worker of a `DataLoader` runs its own copy, and can pick its share by `get_worker_info()`.
    """

    def __iter__(self) -> Iterator[_T_co]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")

    def __add__(self, other: Dataset[_T_co]) -> ChainDataset[_T_co]:  # type: ignore[override]
        return ChainDataset([self, other])


class ChainDataset(IterableDataset[_T_co]):
    """The streams `datasets`, one after another."""

    def __init__(self, datasets: Iterable[Dataset[_T_co]]) -> None:
        self.datasets: list[Any] = list(datasets)

    def __iter__(self) -> Iterator[_T_co]:
        for dataset in self.datasets:
            yield from dataset

    def __len__(self) -> int:
        return sum(map(len, self.datasets))


class TensorDataset(Dataset[tuple[Tensor, ...]]):
    """A data set whose sample `i` is a tuple with row `i` of each of `tensors`.

    A `DataLoader` gathers a whole batch from it with one op per tensor.
    """

    def __init__(self, *tensors: Tensor) -> None:
        if not tensors or not all(isinstance(tensor, Tensor) for tensor in tensors):
            kinds = [type(tensor).__name__ for tensor in tensors]
            raise TypeError(f"TensorDataset: expected tensors (see ft.tensor), but got {kinds}")
        shapes = [tensor._shape for tensor in tensors]
        if not all(shape and shape[0] == shapes[0][0] for shape in shapes):
            raise ValueError(f"TensorDataset: the first dimensions must agree, but got {shapes}")
        self.tensors = tensors

    def __getitem__(self, index: Any) -> tuple[Tensor, ...]:
        return tuple(tensor[index] for tensor in self.tensors)

    def __len__(self) -> int:
        return self.tensors[0]._shape[0]


class Subset(Dataset[_T_co]):
    """The samples of `dataset` at `indices`."""

    def __init__(self, dataset: Dataset[_T_co], indices: Sequence[int]) -> None:
        self.dataset = dataset
        self.indices = indices

    def __getitem__(self, index: Any) -> _T_co:
        if isinstance(index, list):
            return self.dataset[[self.indices[i] for i in index]]
        return self.dataset[self.indices[index]]

    def __len__(self) -> int:
        return len(self.indices)


class ConcatDataset(Dataset[_T_co]):
    """The samples of all `datasets`, one data set after another."""

    def __init__(self, datasets: Iterable[Dataset[_T_co]]) -> None:
        self.datasets: list[Any] = list(datasets)
        if not self.datasets:
            raise ValueError("ConcatDataset: the list of data sets is empty")
        if any(isinstance(dataset, IterableDataset) for dataset in self.datasets):
            raise NotImplementedError("ConcatDataset: join IterableDatasets with ChainDataset")
        self.cumulative_sizes = list(accumulate(map(len, self.datasets)))

    def __getitem__(self, index: int) -> _T_co:
        if not -len(self) <= index < len(self):
            raise IndexError(f"index {index} is out of range for {len(self)} samples")
        index %= len(self)
        part = bisect_right(self.cumulative_sizes, index)
        sample: _T_co = self.datasets[part][
            index - (self.cumulative_sizes[part - 1] if part else 0)
        ]
        return sample

    def __len__(self) -> int:
        return self.cumulative_sizes[-1]


def random_split(
    dataset: Any, lengths: Sequence[int | float], generator: Generator | None = None
) -> list[Subset[Any]]:
    """Deals the samples of `dataset` at random into subsets.

    `lengths` has the number of samples of each subset, or shares that sum to 1.

    Examples:
        >>> [len(part) for part in ft.data.random_split(range(10), [0.8, 0.2])]
        [8, 2]
    """
    total = len(dataset)
    are_shares = math.isclose(sum(lengths), 1)
    if min(lengths, default=-1) < 0 or not (are_shares or sum(lengths) == total):
        raise ValueError(
            f"random_split: the lengths must not be negative, and must sum to the {total} samples "
            f"or to 1, but got {list(lengths)}"
        )
    counts: list[Any] = [math.floor(total * n) if are_shares else n for n in lengths]
    for extra in range(total - sum(counts) if are_shares else 0):
        counts[extra % len(counts)] += 1
    order = _ops.randperm(total, generator=generator).tolist()
    ends = accumulate(map(operator.index, counts))
    return [Subset(dataset, order[end - n : end]) for n, end in zip(counts, ends, strict=True)]


def unwrap(dataset: Any, indices: Sequence[Any]) -> tuple[Any, Sequence[Any]]:
    """The data set behind any plain subsets, and the indices into it."""
    while _indexes_like(dataset, Subset):
        dataset, indices = dataset.dataset, [dataset.indices[index] for index in indices]
    return dataset, indices


def gather_rows(dataset: Any, indices: Sequence[Any]) -> list[Tensor] | None:
    """The finished batch, if the data set is a plain `TensorDataset` and the indices are ints."""
    if not _indexes_like(dataset, TensorDataset):
        return None
    places = np.array(indices)
    if places.ndim != 1 or places.dtype != np.int64 or places.min() < 0:
        return None
    index = _ops.from_numpy(places)
    return [_native.index_select(t, 0, index.to(t.device)) for t in dataset.tensors]


def _indexes_like(dataset: Any, kind: type[Dataset[Any]]) -> bool:
    """False for a subclass that fetches samples in its own way, say to transform them."""
    getter = getattr(type(dataset), "__getitem__", None)
    return getter is kind.__getitem__ and not hasattr(dataset, "__getitems__")
