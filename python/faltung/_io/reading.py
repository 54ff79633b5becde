"""What the readers of all formats share."""

import io
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import IO, Any, TypeAlias

from faltung import _native, cuda
from faltung._core.memory import Place
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike, as_device

MapLocation: TypeAlias = DeviceLike | Mapping[str, str] | Callable[[Tensor, str], Tensor | None]

# NumPy's limit.
MAX_RANK = 64
# The core's limit, under which no count of bytes overflows.
_MAX_ELEMENTS = 2**59


class BadFile(Exception):
    """Says what is wrong with a file. `load` adds the file's name, and raises `ValueError`."""


@dataclass(frozen=True)
class Options:
    """What the caller of `load` asked for."""

    map_location: MapLocation | None
    # The user's classes and functions, by the names that files know them under.
    classes: Mapping[str, Any]
    # Whether any module class that the program has defined may be used.
    any_module: bool

    def place(self, values: Tensor, saved_on: str = "cpu") -> Tensor:
        """Moves a storage that was read into CPU memory to where it belongs."""
        target = self.map_location
        if callable(target):
            if (moved := target(values, saved_on)) is not None:
                return moved
            target = None
        elif isinstance(target, Mapping):
            target = target.get(saved_on)
        if target is None and saved_on != "cpu" and not cuda.is_available():
            raise RuntimeError(
                f"load: the file has tensors on {saved_on}, and there is no GPU; "
                "pass map_location='cpu'"
            )
        return _native.to(values, values.dtype, as_device(saved_on if target is None else target))


def of_kind(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        expected = getattr(kind, "__name__", kind)
        raise BadFile(f"it is corrupt: it has a {type(value).__name__} for a {expected}")
    return value


def are_counts(*numbers: Any) -> bool:
    return all(type(number) is int and 0 <= number < _MAX_ELEMENTS for number in numbers)


def check_shape(shape: Sequence[Any]) -> None:
    if len(shape) > MAX_RANK:
        raise BadFile(f"it has a tensor of {len(shape)} dimensions, over the limit of {MAX_RANK}")
    # Sizes count even beside a 0, since strides are their products.
    if not (are_counts(*shape) and are_counts(math.prod(filter(None, shape)))):
        raise BadFile(f"it is corrupt: a tensor has the impossible shape {brief(shape)}")


def view_of(storage: Tensor, place: Place) -> Tensor:
    """The tensor at a place that a file claims, in a vector."""
    shape, strides, offset = place
    check_shape(shape)
    if not (
        len(strides) == len(shape)
        and are_counts(offset, *strides)
        and are_counts(
            offset + sum(max(n, 1) * step for n, step in zip(shape, strides, strict=True))
        )
    ):
        raise BadFile(f"it is corrupt: a tensor lacks a sensible shape and strides: {brief(place)}")
    if 0 in shape:
        return storage.new_empty(shape)
    if place.end > storage.numel():
        raise BadFile(
            f"it is corrupt: a tensor of shape {tuple(shape)} reaches element {place.end} of a "
            f"storage of {storage.numel()}"
        )
    return place.within(storage)


def bytes_left(file: IO[bytes]) -> int:
    here = file.tell()
    end = file.seek(0, io.SEEK_END)
    file.seek(here)
    return end - here
