"""The safetensors container: a length, a JSON header of that length, and packed arrays."""

import json
import math
import zlib
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile, bytes_left, check_shape
from faltung._ops.interop import decode_bfloat16, from_numpy, from_stored, to_stored

# The format's own limit.
MAX_HEADER_BYTES = 100_000_000
METADATA = "__metadata__"
_CHUNK_BYTES = 1 << 20

# NumPy has no bfloat16, so its bits are read as integers.
_DTYPES = {
    "BOOL": np.dtype(bool),
    **{f"{k.upper()}{8 * n}": np.dtype(f"<{k}{n}") for k in "ui" for n in (1, 2, 4, 8)},
    **{f"F{8 * n}": np.dtype(f"<f{n}") for n in (2, 4, 8)},
    "BF16": np.dtype("<u2"),
}
CODES = {dtype.name: code for code, dtype in _DTYPES.items() if code != "BF16"}
_TENSOR_DTYPES = {
    CODES[dtype.name]: dtype
    for dtype in (_native.bool_, _native.uint8, _native.int64, _native.float32, _native.float64)
}


@dataclass(frozen=True)
class Entry:
    """One array of the file. `start` and `end` count bytes from the end of the header."""

    dtype: str
    shape: tuple[int, ...]
    start: int
    end: int

    def first_checksum(self) -> int:
        """What the checksum of its bytes starts from, so that it covers dtype and shape too."""
        return zlib.crc32(" ".join([self.dtype, *map(str, self.shape)]).encode())


def recognises(head: bytes) -> bool:
    return head[8:9] == b"{" and 2 <= int.from_bytes(head[:8], "little") < 2**32


def write(
    file: IO[bytes],
    arrays: Mapping[str, Tensor | NDArray[Any]],
    metadata: Callable[[Mapping[str, int]], dict[str, str]],
) -> None:
    """Fills an empty file. `metadata` gets the arrays' checksums, and must keep its length."""
    entries, end = {}, 0
    # Wide elements come first, which aligns all of them.
    for name, array in sorted(arrays.items(), key=lambda item: -item[1].dtype.itemsize):
        start, end = end, end + array.nbytes
        code = "BF16" if array.dtype is _native.bfloat16 else CODES[array.dtype.name]
        entries[name] = Entry(code, tuple(array.shape), start, end)
    checksums = {name: entries[name].first_checksum() for name in arrays}

    def header() -> bytes:
        table = {
            name: {"dtype": e.dtype, "shape": e.shape, "data_offsets": [e.start, e.end]}
            for name, e in entries.items()
        }
        text = json.dumps({METADATA: metadata(checksums), **table}, separators=(",", ":")).encode()
        text += b" " * (-len(text) % 8)
        if len(text) > MAX_HEADER_BYTES:
            raise ValueError(
                f"save: the data other than tensors needs {len(text)} bytes, but a file has room "
                f"for {MAX_HEADER_BYTES}; convert long lists of numbers to tensors"
            )
        return len(text).to_bytes(8, "little") + text

    file.write(header())
    for name, entry in entries.items():
        array = arrays[name]
        if isinstance(array, Tensor):
            array = to_stored(array.detach().contiguous())
        data = _bytes_of(np.ascontiguousarray(array, _DTYPES[entry.dtype]))
        for start in range(0, len(data), _CHUNK_BYTES):
            # A copy, so that checksum and file agree even while another thread trains on.
            chunk = data[start : start + _CHUNK_BYTES].tobytes()
            checksums[name] = zlib.crc32(chunk, checksums[name])
            file.write(chunk)
    file.seek(0)
    file.write(header())


def _bytes_of(array: NDArray[Any]) -> memoryview:
    return array.reshape(-1).view(np.uint8).data


class Reader:
    """An open file, whose header has been checked against its size."""

    def __init__(self, file: IO[bytes]) -> None:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_HEADER_BYTES:
            raise BadFile(f"its header claims {length} bytes, over the limit of {MAX_HEADER_BYTES}")
        if length > bytes_left(file):
            raise BadFile(f"it is cut short, within its header of {length} bytes")
        try:
            header = json.loads(file.read(length).decode())
        except RecursionError:
            raise BadFile("it is corrupt: its header is nested too deeply") from None
        except ValueError as error:
            raise BadFile(f"it is corrupt: its header is not JSON ({error})") from None
        self.metadata: dict[str, str] = header.pop(METADATA, None) or {}
        if not isinstance(self.metadata, dict) or set(map(type, self.metadata.values())) - {str}:
            raise BadFile("it is corrupt: its metadata is not a table of strings")
        self.entries = {name: _entry(name, fields) for name, fields in header.items()}
        # Where there is one, an array is checked against it as it is read.
        self.checksums: dict[str, int] = {}
        self._file, self._origin = file, file.tell()
        self._check_extents(bytes_left(file))

    def _check_extents(self, size: int) -> None:
        end = 0
        for name, entry in sorted(self.entries.items(), key=lambda e: (e[1].start, e[1].end)):
            if entry.start != end:
                raise BadFile(f"it is corrupt: {name!r} starts at byte {entry.start}, not {end}")
            end = entry.end
        if end > size:
            raise BadFile(f"it is cut short: its tensors need {end} bytes, but {size} are there")
        if end < size:
            raise BadFile(f"it is corrupt: {size - end} bytes follow its last tensor")

    def array(self, name: str) -> NDArray[Any]:
        """An entry in its own dtype, or as float32 if that is bfloat16."""
        entry = self.entries[name]
        array = self._fill(name, np.empty(entry.shape, _DTYPES[entry.dtype]))
        return decode_bfloat16(array) if entry.dtype == "BF16" else array

    def tensor(self, name: str, exact: bool = False) -> Tensor:
        """An entry as a CPU tensor, widened as by `from_numpy` unless it must be `exact`."""
        entry = self.entries[name]
        if exact and entry.dtype not in _TENSOR_DTYPES:
            return from_stored(self._fill(name, np.empty(entry.shape, _DTYPES[entry.dtype])))
        if entry.dtype not in _TENSOR_DTYPES:
            return _native.clone(from_numpy(self.array(name)))
        tensor = _native.empty(entry.shape, _TENSOR_DTYPES[entry.dtype], None)
        self._fill(name, tensor.numpy())
        return tensor

    def _fill(self, name: str, array: NDArray[Any]) -> NDArray[Any]:
        entry, data = self.entries[name], _bytes_of(array)
        checksum = entry.first_checksum()
        self._file.seek(self._origin + entry.start)
        while data:
            chunk = self._file.read(min(len(data), _CHUNK_BYTES))
            if not chunk:
                raise BadFile(f"it is cut short, within {name!r}")
            if name in self.checksums:
                checksum = zlib.crc32(chunk, checksum)
            data[: len(chunk)], data = chunk, data[len(chunk) :]
        if self.checksums.get(name, checksum) != checksum:
            raise BadFile(f"it is corrupt: the checksum of {name!r} does not match")
        if entry.dtype == "BOOL":
            np.not_equal(array.view(np.uint8), 0, out=array)
        return array


def _entry(name: str, fields: Any) -> Entry:
    match fields:
        case {"dtype": str(dtype), "shape": [*shape], "data_offsets": [start, end]} if all(
            type(number) is int and number >= 0 for number in (*shape, start, end)
        ):
            if dtype not in _DTYPES:
                raise BadFile(f"{name!r} has the dtype {dtype[:20]!r}, which faltung cannot read")
            check_shape(shape)
            if end - start == math.prod(shape) * _DTYPES[dtype].itemsize:
                return Entry(dtype, tuple(shape), start, end)
    raise BadFile(f"it is corrupt: the dtype, shape and offsets of {name!r} do not fit together")
