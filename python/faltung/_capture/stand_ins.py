"""Built-ins that keep a traced size, for the modules whose forward code calls them.

Python makes `len`, `range`, `int` and `float` give plain numbers, and `min` and `max` branch.
"""

import functools
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from types import FrameType
from typing import Any, TypeAlias

import numpy as np

from faltung._capture import turns
from faltung._core import sizes
from faltung.nn import Module

# The globals of some modules, by their identity and a name to shadow there.
Namespaces: TypeAlias = dict[tuple[int, str], dict[str, Any]]


def _len(item: Any, /) -> int:
    is_tensor = hasattr(type(item), "requires_grad")  # faltung's or PyTorch's
    return item.shape[0] if is_tensor and item.ndim else len(item)


def _range(*bounds: Any) -> range:
    """A loop over blocks depends only on how many there are."""
    start, stop, step = bounds if len(bounds) == 3 else (0, 0, 0)
    if not (sizes.is_traced(stop) and step):
        return range(*bounds)
    count = sizes.pin(sizes.maximum(-((start - stop) // step), 0), "loops over a size")
    return range(start, start + count * step, step)


def _class_like(real: type, make: Callable[..., Any]) -> type:
    """It passes for `real`, but `make` takes the calls that have a traced size."""

    class Like(type):
        def __call__(cls, *args: Any, **named: Any) -> Any:
            has_size = any(map(sizes.is_traced, args)) and (len(args) == 1 or real is range)
            return make(*args) if has_size else real(*args, **named)

        def __instancecheck__(cls, item: object) -> bool:
            return isinstance(item, real)

        def __subclasscheck__(cls, other: type) -> bool:
            return issubclass(other, real)

        def __eq__(cls, other: object) -> bool:
            return other is cls or other is real

        def __hash__(cls) -> int:
            return hash(real)

    # The attribute is what NumPy takes `dtype=int` for.
    return Like(real.__name__, () if real is range else (real,), {"dtype": np.dtype(real)})


def _extreme(real: Callable[..., Any], of_two: Callable[[Any, Any], Any]) -> Callable[..., Any]:
    def choose(*args: Any, **named: Any) -> Any:
        items = list(args[0]) if len(args) == 1 else args
        if named or not items or not all(isinstance(item, int | float) for item in items):
            return real(items, **named)
        return functools.reduce(of_two, items)

    return choose


_STAND_INS = {
    "len": _len,
    "range": _class_like(range, _range),
    "int": _class_like(int, sizes.truncated),
    "float": _class_like(float, sizes.as_float),
    "min": _extreme(min, sizes.minimum),
    "max": _extreme(max, sizes.maximum),
}


@contextmanager
def noting(wanted: Namespaces) -> Iterator[None]:
    """Adds to `wanted` the built-ins of each function that leaves a guard meanwhile."""

    def note(frame: FrameType) -> None:
        for name in _STAND_INS.keys() & frame.f_code.co_names:
            wanted[id(frame.f_globals), name] = frame.f_globals

    outer = sizes.on_escape.set(note)
    try:
        yield
    finally:
        sizes.on_escape.reset(outer)


def of_layers(model: Module) -> Namespaces:
    """All built-ins, in each module of the user's that defines a layer of `model`."""
    spaces = [getattr(part.forward, "__globals__", {}) for part in model.modules()]
    own = [space for space in spaces if not space.get("__name__", "").startswith("faltung.")]
    return {(id(space), name): space for space in own for name in _STAND_INS}


@contextmanager
def in_place(places: Namespaces) -> Iterator[None]:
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
