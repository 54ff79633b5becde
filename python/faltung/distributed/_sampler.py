"""Dealing a data set out to the ranks."""

from collections.abc import Iterator, Sized

import numpy as np

from faltung import _ops
from faltung._ops.random import Generator
from faltung.data.sampler import Sampler
from faltung.distributed import _startup
from faltung.nn._arguments import checked_int


class DistributedSampler(Sampler[int]):
    """This rank's part of each epoch: every `num_replicas`-th index of an order that all share.

    Call `set_epoch` before each epoch, as `fit` does, or the order stays the same.

    Args:
        dataset: the data set, of which only the length is used.
        num_replicas: the number of parts; by default `world_size()`.
        rank: the part to take; by default `rank()`.
        shuffle: whether the order is random.
        seed: decides the order, with the epoch. It must be the same on every rank.
        drop_last: makes the parts equal by leaving out the last few samples.
        pad: makes them equal by repeating the first few. With neither, each sample comes exactly
            once, which suits validation, and the parts differ by one at most.
    """

    def __init__(
        self,
        dataset: Sized,
        num_replicas: int | None = None,
        rank: int | None = None,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        *,
        pad: bool = True,
    ) -> None:
        op = "DistributedSampler"
        num_replicas = _startup.world_size() if num_replicas is None else num_replicas
        self.num_replicas = checked_int(op, "num_replicas", num_replicas, 1)
        self.rank = checked_int(op, "rank", _startup.rank() if rank is None else rank, 0)
        if self.rank >= self.num_replicas:
            raise ValueError(f"{op}: rank must be below {num_replicas}, but got {self.rank}")
        self.dataset = dataset
        self.shuffle = shuffle
        self.seed = checked_int(op, "seed", seed)
        self.drop_last = drop_last
        self.pad = pad
        self.epoch = 0

    def set_epoch(self, epoch: int) -> None:
        """Chooses the order of the next pass."""
        self.epoch = checked_int("set_epoch", "epoch", epoch)

    @property
    def total_size(self) -> int:
        """The number of indices in an epoch, over all ranks."""
        size = len(self.dataset)
        if self.drop_last:
            return size - size % self.num_replicas
        return size + -size % self.num_replicas if self.pad else size

    @property
    def num_samples(self) -> int:
        """The number of indices in an epoch, on this rank."""
        return len(range(self.rank, self.total_size, self.num_replicas))

    def __iter__(self) -> Iterator[int]:
        size = len(self.dataset)
        order = np.arange(size)
        if self.shuffle:
            generator = Generator().manual_seed(self.seed + self.epoch)
            order = _ops.randperm(size, generator=generator).numpy()
        yield from np.resize(order, self.total_size)[self.rank :: self.num_replicas].tolist()

    def __len__(self) -> int:
        return self.num_samples
