"""Telling formats apart by their first bytes."""

from collections.abc import Callable
from typing import IO, Any, NamedTuple

from faltung._io import native, pytorch, safetensors, t7
from faltung._io.reading import HEAD_BYTES, BadFile, LoadOptions, describe_file_type


class Format(NamedTuple):
    name: str
    recognises: Callable[[bytes], bool]
    # Gets a seekable file at the start of the content, and raises `BadFile` with a cause.
    read: Callable[[IO[bytes], LoadOptions], Any]


# The first to recognise a file reads it. A safetensors file can start with any two bytes.
FORMATS = (
    Format("safetensors", safetensors.recognises, native.read),
    Format("PyTorch", pytorch.recognises, pytorch.read),
    Format("Torch7", t7.recognises, t7.read),
)


def read(file: IO[bytes], options: LoadOptions) -> Any:
    start = file.tell()
    head = file.read(HEAD_BYTES)
    file.seek(start)
    for candidate in FORMATS:
        if candidate.recognises(head):
            return candidate.read(file, options)
    # The start of a pickle may be all that is left of a file of PyTorch.
    if 0 < len(head) <= 8:
        raise BadFile(f"it is cut short, at {len(head)} bytes")
    if kind := describe_file_type(head):
        raise BadFile(kind)
    known = ", ".join(candidate.name for candidate in FORMATS)
    raise BadFile(f"it is corrupt, or in none of the formats {known}: it starts with {head[:32]!r}")
