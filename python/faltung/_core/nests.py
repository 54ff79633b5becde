"""The one walk over tensors that are nested in tuples, lists and dicts."""

from collections.abc import Callable, Iterable
from typing import Any, TypeAlias

from faltung._core.tensor import Tensor

CONTAINERS = (list, tuple, dict)
Leaf: TypeAlias = Callable[[Any], Any]


def fold(value: Any, tensor: Leaf, other: Leaf, join: Callable[[Any, list[Any]], Any]) -> Any:
    """Calls `tensor` or `other` on each leaf in order, then `join(container, results)`."""
    if isinstance(value, Tensor):
        return tensor(value)
    if not isinstance(value, CONTAINERS):
        return other(value)
    items = value.values() if isinstance(value, dict) else value
    return join(value, [fold(item, tensor, other, join) for item in items])


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of a nesting, in order. Not a `fold`, which would slow the Torch7 methods."""
    if not isinstance(value, CONTAINERS):
        return [value] if isinstance(value, Tensor) else []
    found: list[Tensor] = []
    for item in value.values() if isinstance(value, dict) else value:
        found += [item] if isinstance(item, Tensor) else tensors_in(item)
    return found


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nesting, with `function` applied to each tensor in order."""
    return fold(value, function, lambda other: other, _rebuilt)


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The same nesting, with others in the places of its tensors."""
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), value)


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        return dict(zip(container, items, strict=True))
    # A list of plain values may be one that the caller fills, or of a class that needs arguments.
    if tensors_in(container):
        return getattr(container, "_make", type(container))(items)
    return container
