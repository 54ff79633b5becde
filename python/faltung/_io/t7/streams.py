"""The numbers and bytes of a Torch7 file, in its two encodings."""

import io
import re
from typing import IO, Any

import numpy as np
from numpy.typing import NDArray

from faltung._io.reading import HEAD_BYTES, BadFile, bytes_left

_TEXT_START = re.compile(rb"(?:\xef\xbb\xbf)?([0-8])[ \t]*(\r\n?|\n)")
_BINARY_START = re.compile(rb"[\x01-\x08]\0\0\0")


def recognises(head: bytes) -> bool:
    return bool(_TEXT_START.match(head) or _BINARY_START.match(head))


class Stream:
    """A binary file. A count is checked against what is left before anything is allocated."""

    def __init__(self, file: IO[bytes], long: str = "i8") -> None:
        # Sizes are C's `long`, as wide as that was for the writer.
        self._file, self.long_dtype = file, long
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
        return self.array(self.long_dtype, 1).item()


class _TextStream(Stream):
    """Each number or array is a line. Arrays of bytes are written as they are."""

    def raw(self, count: int) -> bytes:
        data = super().raw(count)
        if count and self._file.readline().strip():
            raise BadFile(f"it is corrupt: the string {data[:40]!r} does not end its line")
        return data

    def array(self, dtype: str, count: int) -> NDArray[Any]:
        if np.dtype(dtype).itemsize == 1:
            return np.frombuffer(self.raw(count), dtype)
        self._check(count)
        line = self._file.readline() if count else b"\n"
        words = line.split()
        if len(words) != count:
            raise BadFile(
                f"it is cut short or corrupt: expected {count} numbers, but got {line[:40]!r}"
            )
        try:
            with np.errstate(over="ignore"):
                return np.array(list(map(float if dtype[0] == "f" else int, words)), dtype)
        except (ValueError, OverflowError) as error:
            raise BadFile(f"it is cut short or corrupt: {error}") from None


def open_stream(file: IO[bytes], long: str) -> Stream:
    start = file.tell()
    text = _TEXT_START.match(file.read(HEAD_BYTES))
    file.seek(start + (text.start(1) if text else 0))
    if not text:
        return Stream(file, long)
    # Windows doubles each line end, within strings too, where the lengths count them once.
    return _TextStream(io.BytesIO(file.read().replace(text[2], b"\n")))
