"""Which tensors lie in the same memory."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from typing import NamedTuple

from faltung import _native
from faltung._core.tensor import Tensor


class ViewLayout(NamedTuple):
    """Where a tensor's elements lie in its storage."""

    shape: tuple[int, ...]
    strides: tuple[int, ...]
    offset: int

    @classmethod
    def of(cls, tensor: Tensor, origin: int = 0) -> "ViewLayout":
        return cls(tensor._shape, tensor._strides, tensor.storage_offset() - origin)

    @property
    def end(self) -> int:
        """One past the last element, of which there must be one."""
        steps = zip(self.shape, self.strides, strict=True)
        return self.offset + sum((size - 1) * stride for size, stride in steps) + 1

    def within(self, memory: Tensor) -> Tensor:
        """The view at this place, counted from the start of the dense vector `memory`."""
        start = memory.storage_offset() + self.offset
        return _native.detach(_native.as_strided(memory, self.shape, self.strides, start))


@dataclass
class Span:
    """A range of one storage, and the tensors that lie in it."""

    start: int
    end: int
    tensors: list[Tensor]

    def __len__(self) -> int:
        return self.end - self.start

    def memory(self) -> Tensor:
        """All of it as a vector."""
        return _native.as_strided(_native.detach(self.tensors[0]), [len(self)], [1], self.start)

    def place(self, tensor: Tensor) -> ViewLayout:
        return ViewLayout.of(tensor, self.start)


def spans(tensors: Iterable[Tensor], *, join_neighbours: bool) -> list[Span]:
    """Groups tensors whose ranges overlap or, with `join_neighbours`, touch."""
    found: list[Span] = []
    by_storage: defaultdict[int, list[Tensor]] = defaultdict(list)
    for tensor in tensors:
        if tensor.numel():
            by_storage[tensor._storage_id].append(tensor)
        else:
            found.append(Span(0, 0, [tensor]))
    for views in by_storage.values():
        last = None
        for view in sorted(views, key=Tensor.storage_offset):
            place = ViewLayout.of(view)
            if last is None or place.offset >= last.end + join_neighbours:
                found.append(last := Span(place.offset, place.end, []))
            last.end = max(last.end, place.end)
            last.tensors.append(view)
    return found


def _extent(tensor: Tensor) -> tuple[int, int]:
    """The number of its elements, and the distance from the first to the last."""
    axes = zip(tensor._shape, tensor._strides, strict=True)
    return tensor.numel(), sum((size - 1) * stride for size, stride in axes)


def identity(tensor: Tensor) -> Hashable:
    """Equal for tensors that are the same elements of one storage, in whatever shape."""
    # Asking for the address would lend the memory for good, and no kernel on it would be queued.
    return tensor._storage_id, tensor.storage_offset(), _extent(tensor)


def distinct_gradients(parameters: Iterable[Tensor]) -> list[Tensor]:
    """Detached, and each once: clones may accumulate into the same memory."""

    def key(grad: Tensor) -> Hashable:
        # Two storages may show one NumPy array. On a GPU, lent memory would stay out of graphs.
        return (grad.data_ptr(), _extent(grad)) if grad.device.type == "cpu" else identity(grad)

    grads = (parameter._grad for parameter in parameters)
    distinct = {key(grad): grad for grad in grads if grad is not None and grad.numel()}
    return list(map(_native.detach, distinct.values()))
