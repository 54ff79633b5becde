"""A `len` and an `int` that keep a traced size, for the modules whose forward code calls them.

Python makes both give plain numbers, behind which a recording could not see a branch.
"""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any, TypeAlias

import numpy as np

from faltung._capture import turns
from faltung._core.sizes import Escape, TracedSize
from faltung._core.tensor import Tensor

# The globals of some modules, by their identity and a name to shadow there.
Places: TypeAlias = dict[tuple[int, str], dict[str, Any]]


def _len(item: Any, /) -> int:
    return item.shape[0] if isinstance(item, Tensor) and item.ndim else len(item)


class _LikeInt(type):
    def __call__(cls, value: Any = 0, /, *base: int, **named: int) -> Any:
        return value if type(value) is TracedSize else int(value, *base, **named)

    def __instancecheck__(cls, item: object) -> bool:
        return isinstance(item, int)

    def __subclasscheck__(cls, other: type) -> bool:
        return issubclass(other, int)

    def __eq__(cls, other: object) -> bool:
        return other is cls or other is int

    def __hash__(cls) -> int:
        return hash(int)


class _Int(int, metaclass=_LikeInt):
    # What NumPy takes `dtype=int` for.
    dtype = np.dtype(int)


_STAND_INS = {"len": _len, "int": _Int}


def wanted(escapes: Iterable[Escape]) -> Places:
    """Where stand-ins might have kept sizes from turning into plain numbers."""
    return {
        (id(namespace), name): namespace
        for namespace, names in escapes
        for name in _STAND_INS.keys() & names
    }


@contextmanager
def in_place(places: Places) -> Iterator[None]:
    """Shadows the built-ins, unless a module has its own of that name."""
    with turns.lock() if places else nullcontext():
        free = [(space, name) for (_, name), space in places.items() if name not in space]
        for namespace, name in free:
            namespace[name] = _STAND_INS[name]
        try:
            yield
        finally:
            for namespace, name in free:
                namespace.pop(name, None)
