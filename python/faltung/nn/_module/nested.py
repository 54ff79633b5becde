"""Tensors and modules within plain lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar, cast

from faltung._tensor import Tensor
from faltung.nn._module.tree import Tree

if TYPE_CHECKING:
    from faltung.nn._module import Module
    from faltung.nn.parameter import Parameter

T = TypeVar("T")

_HOLDERS = (list, tuple, dict)
BOOKKEEPING = frozenset(
    ["_parameter_names", "_buffer_names", "_child_names", "_unsaved_buffers", "_hooks"]
)


def tensors_in(value: Any) -> list[Tensor]:
    """The tensors of a nesting, in order."""
    if isinstance(value, Tensor):
        return [value]
    if not isinstance(value, _HOLDERS):
        return []
    items = value.values() if isinstance(value, dict) else value
    return [tensor for item in items for tensor in tensors_in(item)]


def map_tensors(function: Callable[[Tensor], Any], value: Any) -> Any:
    """The same nesting, with `function` applied to each tensor in order."""
    if isinstance(value, Tensor):
        return function(value)
    if isinstance(value, dict):
        return {key: map_tensors(function, item) for key, item in value.items()}
    if isinstance(value, list | tuple) and tensors_in(value):
        return getattr(value, "_make", type(value))([map_tensors(function, x) for x in value])
    return value


def with_tensors(value: Any, tensors: Iterable[Any]) -> Any:
    """The same nesting, with others in the places of its tensors."""
    replacements = iter(tensors)
    return map_tensors(lambda _: next(replacements), value)


def held(kind: type[T], module: Tree) -> list[T]:
    """The attributes of that kind, and those within lists, tuples and dicts, which may loop."""
    found: list[T] = []
    entered: set[int] = set()

    def search(values: Iterable[Any]) -> None:
        for value in values:
            if isinstance(value, kind):
                found.append(value)
            elif isinstance(value, _HOLDERS) and id(value) not in entered:
                entered.add(id(value))
                search(value.values() if isinstance(value, dict) else value)

    search([value for name, value in vars(module).items() if name not in BOOKKEEPING])
    return found


def reachable(root: Tree, stop: Callable[[Module], bool] | None = None) -> list[Module]:
    """The tree in `modules()` order, then the hidden modules: those held outside any tree.

    A module for which `stop` is true is listed, but not looked into.
    """
    found: dict[int, Module] = {}
    entered: list[Module] = []

    def visit(module: Module) -> None:
        if id(module) not in found:
            found[id(module)] = module
            if stop is None or not stop(module):
                entered.append(module)
                for _, child in module._present("_child_names"):
                    visit(child)

    visit(cast("Module", root))
    for module in entered:  # which grows meanwhile
        for other in held(Tree, module):
            visit(cast("Module", other))
    return list(found.values())


def own_parameters(module: Tree) -> Iterator[Parameter]:
    attributes = vars(module)
    return (attributes[name] for name in module._parameter_names if attributes[name] is not None)


def all_parameters(root: Tree) -> list[Parameter]:
    """Each parameter once: `parameters()`, and then those of hidden modules."""
    return list({id(p): p for module in reachable(root) for p in own_parameters(module)}.values())
