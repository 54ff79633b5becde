"""Torch7's files, binary and text."""

from typing import IO, Any

from faltung._io.reading import BadFile, Options
from faltung._io.t7.layers import Converter
from faltung._io.t7.objects import TOO_DEEP, Parser
from faltung._io.t7.streams import open_stream, recognises

__all__ = ["read", "recognises"]


def read(file: IO[bytes], options: Options) -> Any:
    """Networks become modules, tensors stay tensors, and tables become lists or dicts."""
    try:
        return Converter().convert(Parser(open_stream(file), options).object())
    except RecursionError:  # a container that holds itself
        raise BadFile(TOO_DEEP) from None
