"""Telling formats apart by their first bytes."""

from collections.abc import Callable
from typing import IO, Any, NamedTuple

from faltung._io import native, pytorch, safetensors, t7
from faltung._io.reading import BadFile, Options

_HEAD_BYTES = 32


class Format(NamedTuple):
    name: str
    recognises: Callable[[bytes], bool]
    # Gets a seekable file at the start of the content, and raises `BadFile` with a cause.
    read: Callable[[IO[bytes], Options], Any]


# The first to recognise a file reads it. A safetensors file can start with any two bytes.
FORMATS = (
    Format("safetensors", safetensors.recognises, native.read),
    Format("PyTorch", pytorch.recognises, pytorch.read),
    Format("Torch7", t7.recognises, t7.read),
)


def read(file: IO[bytes], options: Options) -> Any:
    start = file.tell()
    head = file.read(_HEAD_BYTES)
    file.seek(start)
    for candidate in FORMATS:
        if candidate.recognises(head):
            return candidate.read(file, options)
    if len(head) <= 8:
        raise BadFile(f"it is cut short, at {len(head)} bytes" if head else "it is empty")
    known = ", ".join(candidate.name for candidate in FORMATS)
    raise BadFile(f"it is corrupt, or in none of the formats {known}: it starts with {head!r}")
