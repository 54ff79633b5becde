"""Torch7's files, binary and text."""

from typing import IO, Any

from faltung._io.reading import BadFile, LoadOptions, bytes_left
from faltung._io.t7.layers import Converter
from faltung._io.t7.objects import TOO_DEEP, Parser
from faltung._io.t7.streams import open_stream, recognises

__all__ = ["read", "recognises"]


def read(file: IO[bytes], options: LoadOptions) -> Any:
    """Networks become modules, tensors stay tensors, and tables become lists or dicts."""
    try:
        return Converter().convert(_parse(file, options))
    except RecursionError:  # a container that holds itself
        raise BadFile(TOO_DEEP) from None


def _parse(file: IO[bytes], options: LoadOptions) -> Any:
    """Sizes have 32 bits on Windows and on small machines, and a file does not say so."""
    start = file.tell()
    try:
        return Parser(open_stream(file, "i8"), options).object()
    except BadFile as error:
        reached = file.tell()
        file.seek(start)
        parser = Parser(open_stream(file, "i4"), options)
        try:
            parsed = parser.object()
        except BadFile as other:
            raise (other if parser.has_tensors and file.tell() > reached else error) from None
        # A bare storage of 64 bits that lacks its last four bytes would pass too.
        if parser.has_tensors and not bytes_left(file):
            return parsed
        raise
