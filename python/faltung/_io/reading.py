"""What the readers of all formats share."""

import io
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any, TypeAlias

from faltung import _native, cuda
from faltung._tensor import Tensor
from faltung._types import DeviceLike, as_device

MapLocation: TypeAlias = DeviceLike | Mapping[str, str] | Callable[[Tensor, str], Tensor | None]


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


def bytes_left(file: IO[bytes]) -> int:
    here = file.tell()
    end = file.seek(0, io.SEEK_END)
    file.seek(here)
    return end - here
