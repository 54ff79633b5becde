"""A batch of sequences of several lengths, without padding."""

from typing import Any, NamedTuple, Self

from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike


class PackedSequence(NamedTuple):
    """The rows of all sequences, step by step, and within a step from the longest sequence on.

    Attributes:
        data: those rows.
        batch_sizes: how many each step has.
        sorted_indices: the place in the batch of each sequence, unless that was sorted.
        unsorted_indices: its inverse.
    """

    data: Tensor
    batch_sizes: Tensor
    sorted_indices: Tensor | None = None
    unsorted_indices: Tensor | None = None

    def to(self, *args: Any, **kwargs: Any) -> Self:
        """A copy whose data is `data.to(*args, **kwargs)`."""
        data = self.data.to(*args, **kwargs)
        indices = (None if order is None else order.to(data.device) for order in self[2:])
        return type(self)(data, self.batch_sizes, *indices)

    def cpu(self) -> Self:
        """With its data on the CPU."""
        return self.to("cpu")

    def cuda(self, device: DeviceLike | None = None) -> Self:
        """With its data on a GPU."""
        return self._replace(data=(data := self.data.cuda(device))).to(data.device)


def in_sorted_order(batch: Tensor, dim: int, packed: PackedSequence) -> Tensor:
    order = packed.sorted_indices
    return batch if order is None else batch.index_select(dim, order)


def in_given_order(batch: Tensor, dim: int, packed: PackedSequence) -> Tensor:
    order = packed.sorted_indices
    return batch if order is None else batch.index_select(dim, order.argsort())
