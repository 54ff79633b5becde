"""What a module holds outside its tree: in attributes, and in plain lists, tuples and dicts."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, TypeVar

from faltung._core.nests import CONTAINERS
from faltung.nn._module.tree import Tree

if TYPE_CHECKING:
    from faltung.nn._module import Module
    from faltung.nn.parameter import Parameter

T = TypeVar("T")

_ATOMS = frozenset([type(None), bool, int, float, str])
BOOKKEEPING = frozenset(
    ["_parameter_names", "_buffer_names", "_child_names", "_unsaved_buffers", "_hooks"]
)


def held(kind: type[T], module: Tree) -> list[T]:
    """The attributes of that kind, and those within lists, tuples and dicts, which may loop."""
    found: list[T] = []
    attributes = vars(module).items()
    values = [v for name, v in attributes if type(v) not in _ATOMS and name not in BOOKKEEPING]
    _search(kind, values, found, set())
    return found


def _search(kind: type[T], values: Iterable[Any], found: list[T], entered: set[int]) -> None:
    for value in values:
        if isinstance(value, kind):
            found.append(value)
        elif isinstance(value, CONTAINERS):
            items = value.values() if isinstance(value, dict) else value
            if not _ATOMS.issuperset(map(type, items)) and id(value) not in entered:
                entered.add(id(value))
                _search(kind, items, found, entered)


def tree_of(root: Tree) -> list[Module]:
    """`modules()`, without the cost of their names."""
    found: dict[int, Module] = {}
    _descend(root, found, None)
    return list(found.values())


def _descend(module: Any, found: dict[int, Module], stop: Callable[[Module], bool] | None) -> None:
    if module is not None and id(module) not in found:
        found[id(module)] = module
        if stop is None or not stop(module):
            for name in module._child_names:
                _descend(module.__dict__[name], found, stop)


def reachable(root: Tree, stop: Callable[[Module], bool] | None = None) -> list[Module]:
    """The tree in `modules()` order, then the hidden modules: those held outside any tree.

    A module for which `stop` is true is listed, but not looked into. It may be asked twice.
    """
    found: dict[int, Module] = {}
    _descend(root, found, stop)
    return _with_hidden(found, stop)


def hidden_by(tree: list[Module]) -> list[Module]:
    """What `reachable` adds to the result of `tree_of`."""
    return _with_hidden({id(module): module for module in tree}, None)[len(tree) :]


def _with_hidden(found: dict[int, Module], stop: Callable[[Module], bool] | None) -> list[Module]:
    searched = 0
    while searched < len(found):
        for module in list(found.values())[searched:]:
            searched += 1
            for other in held(Tree, module) if stop is None or not stop(module) else ():
                _descend(other, found, stop)
    return list(found.values())


def own_parameters(*modules: Tree) -> list[Parameter]:
    """The direct parameters of these modules, each once."""
    found = {id(p := m.__dict__[name]): p for m in modules for name in m._parameter_names}
    found.pop(id(None), None)
    return list(found.values())


def all_parameters(root: Tree) -> list[Parameter]:
    """Each parameter once: `parameters()`, and then those of hidden modules."""
    return own_parameters(*reachable(root))
