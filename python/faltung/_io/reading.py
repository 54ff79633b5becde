"""What the readers of all formats share."""

import io
import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from reprlib import repr as brief
from typing import IO, Any, TypeAlias

from faltung import _native, cuda
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike, as_device

MapLocation: TypeAlias = DeviceLike | Mapping[str, str] | Callable[[Tensor, str], Tensor | None]

# NumPy's limit.
MAX_RANK = 64
# The core's limit, under which no count of bytes overflows.
_MAX_ELEMENTS = 2**59

# Enough to reach the mark of a tar archive.
HEAD_BYTES = 264
_UNPACK = "unpack it first"
# What gets passed to the wrong reader, by a pattern for its first bytes.
_KINDS = {
    rb"version \S*(git-lfs|hawser)": "a Git LFS pointer; fetch the data with git lfs pull",
    rb"(\.\./)*(\.git)?/annex/objects/": "a git-annex pointer; fetch the data with git annex get",
    rb"(?i)\s*<(!doctype html|html|head|\?xml)": "a web page or XML, as a failed download leaves",
    rb"\x93NUMPY": "a NumPy .npy array; read it with numpy.load",
    rb"\x1f\x8b\x08": f"compressed with gzip; {_UNPACK}",
    rb"BZh[1-9]": f"compressed with bzip2; {_UNPACK}",
    rb"\xfd7zXZ\0": f"compressed with xz; {_UNPACK}",
    rb"\x28\xb5\x2f\xfd": f"compressed with Zstandard; {_UNPACK}",
    rb"7z\xbc\xaf|Rar!\x1a": f"a 7-Zip or RAR archive; {_UNPACK}",
    rb".{257}ustar": f"a tar archive; {_UNPACK}",
    rb"PK\x03\x04.{26}[^/]*/data\.pkl": "a PyTorch file, for faltung.load",
    rb"\x80.{,12}\x6c\xfc\x9c\x46": "an early PyTorch file, for faltung.load",
    rb"PK\x03\x04.{26}[ -~]*\.npy": "a NumPy .npz archive; read it with numpy.load",
    rb"PK\x03\x04": f"a zip archive; {_UNPACK}",
    rb'.{4}\0{4}\{"': "a safetensors file, for faltung.load",
    rb"[\x03\x04]\0\0\0\x01\0\0\0": "a Torch7 file, for faltung.load",
    rb"\x80[\x02-\x05]": "a plain pickle; if you trust it, read it with pickle.load",
    rb"\x08[\x01-\x1f][\x12\x1a\x22\x28\x32\x3a]": "an ONNX model, for faltung.onnx.load",
    rb"\x89HDF\r\n": "an HDF5 file, as Keras writes; read it with h5py",
    rb".{4}TFL3": "a TensorFlow Lite model",
    rb".{4}ORTM": "in ONNX Runtime's own format; use the .onnx file that it was made from",
    rb"GGUF": "a GGUF model",
    rb"\x89PNG|\xff\xd8\xff": "a picture, for faltung.data.open_image",
    rb"\0\0[\x08-\x0e][\x01-\x04]\0": "an IDX file, for faltung.data.read_idx",
    rb'\s*\{\s*"': "JSON text, such as a model's settings or the error of a download",
    rb"\0{16,}\Z": "blank at its start, as after a download or copy that did not finish",
    rb"\Z": "empty",
}


class BadFile(Exception):
    """Says what is wrong with a file. `load` adds the file's name, and raises `ValueError`."""


@dataclass(frozen=True)
class LoadOptions:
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


def describe_file_type(head: bytes) -> str | None:
    """Says what a file is that a reader could not use, if its first bytes tell."""
    found = (kind for mark, kind in _KINDS.items() if re.match(mark, head[:HEAD_BYTES], re.DOTALL))
    return next((f"it is {kind}" for kind in found), None)


def expect_type(kind: Any, value: Any) -> Any:
    if not isinstance(value, kind):
        expected = getattr(kind, "__name__", kind)
        raise BadFile(f"it is corrupt: it has a {type(value).__name__} where a {expected} belongs")
    return value


def are_counts(*numbers: Any) -> bool:
    return all(type(number) is int and 0 <= number < _MAX_ELEMENTS for number in numbers)


def check_shape(shape: Sequence[Any]) -> None:
    if len(shape) > MAX_RANK:
        raise BadFile(f"it has a tensor of {len(shape)} dimensions, over the limit of {MAX_RANK}")
    # Sizes count even beside a 0, since strides are their products.
    if not (are_counts(*shape) and are_counts(math.prod(filter(None, shape)))):
        raise BadFile(f"it is corrupt: a tensor has the impossible shape {brief(shape)}")


def view_of(storage: Tensor, place: ViewLayout) -> Tensor:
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
