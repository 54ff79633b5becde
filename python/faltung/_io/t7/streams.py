"""The numbers and bytes of a Torch7 file, in its two encodings."""

import io
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from faltung._io.reading import BadFile, bytes_left

_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?([0-8])(\r?\n)")
_BINARY_START = re.compile(rb"[\x01-\x08]\0\0\0")


def recognises(head: bytes) -> bool:
    return bool(_TEXT_START.match(head) or _BINARY_START.match(head))


class Stream:
    """A binary file. A count is checked against what is left before anything is allocated."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file
        self._end = file.tell() + bytes_left(file)

    def _check(self, count: int, bytes_each: int = 1) -> None:
        left = self._end - self._file.tell()
        if not 0 <= count * bytes_each <= left:
            raise BadFile(
                f"it is cut short or corrupt: {count} values should follow, with {left} bytes left"
            )

    def raw(self, count: int) -> bytes:
        self._check(count)
        return self._file.read(count)

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        self._check(count, np.dtype(dtype).itemsize)
        return np.frombuffer(self._file.read(count * np.dtype(dtype).itemsize), f"<{dtype}")

    def int(self) -> Any:
        return self.array("i4", 1).item()

    def long(self) -> Any:
        return self.array("i8", 1).item()


class _TextStream(Stream):
    """Each number or array is a line. Arrays of bytes are written as they are."""

    def raw(self, count: int) -> bytes:
        data = super().raw(count)
        if count and self._file.read(1) not in (b"\n", b""):
            raise BadFile(f"it is corrupt: the string {data[:40]!r} does not end its line")
        return data

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        if np.dtype(dtype).itemsize == 1:
            return np.frombuffer(self.raw(count), dtype)
        self._check(count)
        line = self._file.readline() if count else b"\n"
        words = line.split()
        if not line.endswith(b"\n"):  # its last number may have lost digits
            raise BadFile("it is cut short: its last line has no line end")
        if len(words) != count:
            raise BadFile(
                f"it is corrupt: expected a line of {count} numbers, but got {line[:40]!r}"
            )
        try:
            with np.errstate(over="ignore"):
                return np.array(list(map(float if dtype[0] == "f" else int, words)), dtype)
        except (ValueError, OverflowError) as error:
            raise BadFile(f"it is corrupt: {error}") from None


def open_stream(file: IO[bytes]) -> Stream:
    start = file.tell()
    text = _TEXT_START.match(file.read(8))
    file.seek(start + (text.start(1) if text else 0))
    if not text:
        return Stream(file)
    # Windows doubles each line end, within strings too, where the lengths count them once.
    return _TextStream(io.BytesIO(file.read().replace(text[2], b"\n")))
