"""The orders in which a loader visits samples."""

import sys
from collections.abc import Iterable, Iterator, Sequence, Sized
from itertools import islice
from typing import Any, Generic, TypeVar

import numpy as np

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._ops.random import Generator
from faltung.nn._arguments import checked_int

__all__ = [
    "BatchSampler",
    "RandomSampler",
    "Sampler",
    "SequentialSampler",
    "SubsetRandomSampler",
    "WeightedRandomSampler",
]

_T_co = TypeVar("_T_co", covariant=True)


class Sampler(Generic[_T_co]):
    """Yields the indices of one epoch. A subclass defines `__iter__`, and `__len__` if it can.

    `data_source` is accepted for the subclasses that pass it on, and is not used.
    """

    def __init__(self, data_source: Sized | None = None) -> None:
        """Takes the data set that subclasses are used to passing, and needs nothing of it."""

    def __iter__(self) -> Iterator[_T_co]:
        raise NotImplementedError(f"{type(self).__name__} does not define __iter__()")


def _as_length(count: int) -> int:
    if count > sys.maxsize:
        raise TypeError(f"len() cannot count {count} samples; treat this sampler as endless")
    return count


class SequentialSampler(Sampler[int]):
    """Yields every index of `data_source`, in order."""

    def __init__(self, data_source: Sized) -> None:
        self.data_source = data_source

    def __iter__(self) -> Iterator[int]:
        return iter(range(len(self)))

    def __len__(self) -> int:
        return len(self.data_source)


class RandomSampler(Sampler[int]):
    """Yields the indices of `data_source` in a new random order each epoch.

    An epoch has `num_samples` indices, by default one for each sample. With `replacement` each is
    drawn by itself, so some come twice and others not at all.
    """

    def __init__(
        self,
        data_source: Sized,
        replacement: bool = False,
        num_samples: int | None = None,
        generator: Generator | None = None,
    ) -> None:
        self.data_source = data_source
        self.replacement = replacement
        self._num_samples = num_samples
        self.generator = generator
        if not len(data_source):
            raise ValueError("RandomSampler: the data set is empty")
        checked_int("RandomSampler", "num_samples", self.num_samples, 1)

    @property
    def num_samples(self) -> int:
        """The number of indices in an epoch."""
        return len(self.data_source) if self._num_samples is None else self._num_samples

    def __iter__(self) -> Iterator[int]:
        size, wanted = len(self.data_source), self.num_samples
        # In parts, since a huge `num_samples` is the usual way to ask for an endless loader.
        part = 2**22 if self.replacement else size
        for left in range(wanted, 0, -part):
            if self.replacement:
                drawn = _ops.randint(0, size, (min(left, part),), generator=self.generator)
            else:
                drawn = _ops.randperm(size, generator=self.generator)[: min(left, part)]
            yield from drawn.tolist()

    def __len__(self) -> int:
        return _as_length(self.num_samples)


class SubsetRandomSampler(Sampler[int]):
    """The given `indices`, in a new random order each epoch."""

    def __init__(self, indices: Sequence[int], generator: Generator | None = None) -> None:
        self.indices = indices
        self.generator = generator

    def __iter__(self) -> Iterator[int]:
        order = _ops.randperm(len(self), generator=self.generator).tolist()
        return (self.indices[place] for place in order)

    def __len__(self) -> int:
        return len(self.indices)


class WeightedRandomSampler(Sampler[int]):
    """Draws `num_samples` indices with odds in proportion to `weights`, as to balance classes.

    `weights` has an entry for each sample. Without `replacement` no index comes twice in an epoch.
    """

    def __init__(
        self,
        weights: Sequence[float] | Tensor,
        num_samples: int,
        replacement: bool = True,
        generator: Generator | None = None,
    ) -> None:
        op = "WeightedRandomSampler"
        self.weights = _ops.as_tensor(weights, dtype=_native.float64).detach().cpu()
        self.num_samples = checked_int(op, "num_samples", num_samples, 1)
        self.replacement = replacement
        self.generator = generator
        odds = self.weights.numpy()
        if odds.ndim != 1 or not np.isfinite(odds).all() or (odds < 0).any() or not odds.any():
            raise ValueError(f"{op}: expected a list of finite weights, none negative, not all 0")
        if not replacement and num_samples > np.count_nonzero(odds):
            raise ValueError(
                f"{op}: cannot draw {num_samples} of {np.count_nonzero(odds)} samples "
                "without replacement"
            )

    def __iter__(self) -> Iterator[int]:
        odds = self.weights.numpy()
        possible = np.flatnonzero(odds)
        count = self.num_samples if self.replacement else len(possible)
        draws = _ops.rand(count, dtype=_native.float64, generator=self.generator).numpy()
        if self.replacement:
            ends = odds[possible].cumsum()
            chosen = ends[:-1].searchsorted(draws * ends[-1], side="right")
        else:  # a race between exponential clocks
            chosen = np.argsort(-np.log1p(-draws) / odds[possible])[: self.num_samples]
        yield from possible[chosen].tolist()

    def __len__(self) -> int:
        return _as_length(self.num_samples)


class BatchSampler(Sampler[list[Any]]):
    """Groups the indices of `sampler` into lists of `batch_size`.

    `drop_last` leaves out a last list that is short.
    """

    def __init__(self, sampler: Iterable[Any], batch_size: int, drop_last: bool) -> None:
        self.sampler: Any = sampler
        self.batch_size = checked_int("BatchSampler", "batch_size", batch_size, 1)
        self.drop_last = drop_last

    def __iter__(self) -> Iterator[list[Any]]:
        indices = iter(self.sampler)
        least = self.batch_size if self.drop_last else 1
        while len(batch := list(islice(indices, min(self.batch_size, sys.maxsize)))) >= least:
            yield batch

    def __len__(self) -> int:
        full, rest = divmod(len(self.sampler), self.batch_size)
        return full + (rest > 0 and not self.drop_last)
