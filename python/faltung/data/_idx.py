"""The IDX files that MNIST and its relatives come in."""

import gzip
import math
import os
import struct
import zlib
from io import BufferedIOBase
from pathlib import Path

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._io.reading import HEAD_BYTES, BadFile, bytes_left, check_shape, describe_file_type

_GZIP_MAGIC = b"\x1f\x8b"
# By type code: how the file stores a value, and the dtype that holds it exactly.
_TYPES = {
    0x08: ("u1", "uint8"),
    0x09: ("i1", "int64"),
    0x0B: (">i2", "int64"),
    0x0C: (">i4", "int64"),
    0x0D: (">f4", "float32"),
    0x0E: (">f8", "float64"),
}
_CHUNK = 1 << 22
# Deflate can do no better.
_MAX_EXPANSION = 1032


def read_idx(path: str | os.PathLike[str]) -> Tensor:
    """Reads an IDX file, plain or gzipped whatever its name, into a tensor of the stored shape.

    Bytes stay uint8 and floats keep their width. Signed integers become int64.
    """
    with Path(path).open("rb") as file:
        size = bytes_left(file) if file.seekable() else math.inf
        try:
            if file.peek(2)[:2] == _GZIP_MAGIC:
                return _read(gzip.GzipFile(fileobj=file), _MAX_EXPANSION * size)
            return _read(file, size)
        except (EOFError, gzip.BadGzipFile, zlib.error) as error:
            raise ValueError(f"read_idx: {path} is a damaged gzip file: {error}") from None
        except (BadFile, ValueError) as error:
            raise ValueError(f"read_idx: {path}: {error}") from None


def _read(stream: BufferedIOBase, most_bytes: float) -> Tensor:
    magic = stream.read(4)
    if len(magic) < 4 or magic[:2] != b"\0\0" or magic[2] not in _TYPES:
        kind = describe_file_type(magic + stream.read(HEAD_BYTES))
        raise ValueError(f"not an IDX file; {kind or f'it starts with {magic!r}'}")
    stored, dtype = _TYPES[magic[2]]
    sizes = stream.read(4 * magic[3])
    if len(sizes) < 4 * magic[3]:
        raise ValueError("the file ends inside its header")
    shape = struct.unpack(f">{magic[3]}I", sizes)
    check_shape(shape)
    needed = math.prod(shape) * np.dtype(stored).itemsize
    if needed > most_bytes:
        raise ValueError(
            f"shape {shape} needs {needed} bytes of values, more than the file can hold"
        )

    # Memory grows with what the file really holds, whatever its header claims.
    data = bytearray()
    while len(data) <= needed and (chunk := stream.read(min(_CHUNK, needed + 1 - len(data)))):
        data += chunk
    if len(data) != needed:
        found = "more" if len(data) > needed else f"only {len(data)}"
        raise ValueError(f"shape {shape} needs {needed} bytes of values, but there are {found}")
    return _ops.from_numpy(np.frombuffer(data, stored).astype(dtype, copy=False).reshape(shape))
