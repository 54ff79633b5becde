"""The classes that are defined so far, below a given one."""

from collections.abc import Iterator
from typing import TypeVar

_Base = TypeVar("_Base")


def with_subclasses(cls: type[_Base]) -> Iterator[type[_Base]]:
    """The class itself, and its subclasses at any depth."""
    yield cls
    for subclass in cls.__subclasses__():
        yield from with_subclasses(subclass)
