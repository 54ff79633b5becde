"""Many tensors as a few flat vectors, since a message costs time however small it is."""

from collections.abc import Iterable, Iterator, Sequence

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.distributed._group import Group

DEFAULT_BYTES = 16 << 20


def _sent_as(tensor: Tensor) -> _native.dtype:
    """MPI has no 16-bit floats, and a sum over many ranks would lose their few digits."""
    return _native.float32 if tensor.dtype in (_native.bfloat16, _native.float16) else tensor.dtype


class Bucket:
    """A vector with room for tensors of one dtype, and the view of it that stands for each."""

    def __init__(self, tensors: Sequence[Tensor], device: _native.device | None) -> None:
        sizes = [tensor.numel() for tensor in tensors]
        self.flat = _native.empty([sum(sizes)], _sent_as(tensors[0]), device or tensors[0].device)
        pieces = zip(tensors, _native.split(self.flat, sizes, 0), strict=True)
        self.slots = [(tensor, _native.view(piece, tensor._shape)) for tensor, piece in pieces]


def buckets(
    tensors: Iterable[Tensor], limit: float, device: _native.device | None = None
) -> Iterator[Bucket]:
    """Buckets of up to `limit` bytes, or of one larger tensor. Each is allocated in its turn."""
    filling: dict[_native.dtype, tuple[list[Tensor], int]] = {}
    for tensor in tensors:
        members, taken = filling.get(tensor.dtype, ([], 0))
        needed = tensor.numel() * _sent_as(tensor).itemsize
        if members and taken + needed > limit:
            yield Bucket(members, device)
            members, taken = [], 0
        members.append(tensor)
        filling[tensor.dtype] = members, taken + needed
    for members, _ in filling.values():
        yield Bucket(members, device)


def broadcast_all(
    group: Group, tensors: Iterable[Tensor], source: int, limit: float = DEFAULT_BYTES
) -> None:
    """Overwrites the tensors with those of the rank `source`."""
    for bucket in buckets(map(_native.detach, tensors), limit):
        if group.rank == source:
            for tensor, slot in bucket.slots:
                _native.copy_(slot, tensor)
        group.broadcast_(bucket.flat, source)
        if group.rank != source:
            for tensor, slot in bucket.slots:
                _native.copy_(tensor, slot)
