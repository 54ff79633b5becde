"""Modules that hold other modules, or parameters, in order or by name."""

import operator
from collections.abc import Iterable, Iterator, Mapping
from itertools import groupby
from typing import Any, Generic, Self, TypeVar, overload

from faltung._core.tensor import Tensor
from faltung.nn._module import Module
from faltung.nn._module.tree import Members
from faltung.nn.parameter import Parameter

T = TypeVar("T")


class _Holder(Module, Generic[T]):
    """Keeps its items as members. They are children, unless a subclass says otherwise."""

    @property
    def _items(self) -> Members[Any]:
        return self._modules

    def _put(self, name: str, item: Any) -> None:
        self.add_module(name, item)

    def __len__(self) -> int:
        return len(self._items)


class _List(_Holder[T]):
    def __iter__(self) -> Iterator[T]:
        return iter(self._items.values())

    def _name_at(self, index: int) -> str:
        names = list(self._items.keys())
        if not -len(names) <= operator.index(index) < len(names):
            raise IndexError(
                f"index {index} is out of range for a {self._get_name()} of {len(names)}"
            )
        return names[index]

    def _from_items(self, items: dict[str, T]) -> Self:
        kind: Any = type(self)
        part: Self = kind(list(items.values()))
        return part

    def _renumber(self, items: list[T]) -> None:
        self._items.clear()
        self.extend(items)

    @overload
    def __getitem__(self, index: int) -> T: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> T | Self:
        if isinstance(index, slice):
            return self._from_items(dict(list(self._items.items())[index]))
        item: T = vars(self)[self._name_at(index)]
        return item

    def __setitem__(self, index: int, item: T) -> None:
        self._put(self._name_at(index), item)

    def __delitem__(self, index: int | slice) -> None:
        items = list(self)
        del items[index]
        self._renumber(items)

    def __iadd__(self, items: Iterable[T]) -> Self:
        return self.extend(items)

    def __add__(self, items: Iterable[T]) -> Self:
        return self._from_items({str(i): item for i, item in enumerate([*self, *items])})

    def append(self, item: T, /) -> Self:
        """Adds one item at the end."""
        number = len(self)
        while str(number) in self._items:  # a slice keeps the numbers of its source
            number += 1
        self._put(str(number), item)
        return self

    def extend(self, items: Iterable[T], /) -> Self:
        """Adds several items at the end."""
        for item in list(items):
            self.append(item)
        return self

    def insert(self, index: int, item: T, /) -> Self:
        """Puts `item` before position `index`, and numbers all items afresh."""
        index = operator.index(index)
        *items, item = self.append(item)
        items.insert(index, item)
        self._renumber(items)
        return self

    def pop(self, index: int, /) -> T:
        """Removes and returns the item at `index`, and numbers the others afresh."""
        item = self[index]
        del self[index]
        return item


class _Dict(_Holder[T]):
    def __getitem__(self, key: str) -> T:
        item: T = self._items[key]
        return item

    def __setitem__(self, key: str, item: T) -> None:
        self._put(key, item)

    def __delitem__(self, key: str) -> None:
        del self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __contains__(self, key: str) -> bool:
        return key in self._items

    def keys(self) -> Iterable[str]:
        """The names, in the order of insertion."""
        return self._items.keys()

    def values(self) -> Iterable[T]:
        """The items, in the order of insertion."""
        return self._items.values()

    def items(self) -> Iterable[tuple[str, T]]:
        """The names with their items."""
        return self._items.items()

    def pop(self, key: str) -> T:
        """Removes and returns one item."""
        item: T = self._items.pop(key)
        return item

    def clear(self) -> None:
        """Removes all items."""
        self._items.clear()

    def update(self, items: Mapping[str, T] | Iterable[tuple[str, T]], /) -> None:
        """Adds or replaces items, from a mapping or from pairs."""
        for key, item in dict(items).items():
            self[key] = item


class _OfParameters(_Holder[Parameter]):
    @property
    def _items(self) -> Members[Any]:
        return self._parameters

    def _put(self, name: str, item: Any) -> None:
        plain = isinstance(item, Tensor) and not isinstance(item, Parameter)
        self.register_parameter(name, Parameter(item) if plain else item)

    def extra_repr(self) -> str:
        return "\n".join(
            f"  ({name}): Parameter containing: [{p.dtype} of size {'x'.join(map(str, p._shape))}]"
            for name, p in self._present("_parameter_names")
        )


class Chain(_List[Module]):
    """A container that runs its children, with Torch7's `add` and `get`."""

    _names_may_be_shadowed = True

    def __init__(self, *args: Module | Mapping[str, Module]) -> None:
        super().__init__()
        named = args[0] if len(args) == 1 and isinstance(args[0], Mapping) else None
        for name, module in enumerate(args) if named is None else named.items():
            self._put(str(name), module)

    def _from_items(self, items: dict[str, Module]) -> Self:
        return type(self)(items)

    def add(self, module: Module) -> Self:
        """Appends a child, and returns the container, so that calls can be chained."""
        return self.append(module)

    def get(self, index: int) -> Module:
        """The child at `index`, which counts from 0."""
        return self[index]


class Sequential(Chain):
    """Runs its children in order, each on the output of the one before.

    Args:
        *args: the modules, or one dict that names them.

    Examples:
        >>> model = nn.Sequential(nn.Conv2d(1, 4, 3), nn.ReLU(), nn.Flatten(), nn.Linear(144, 10))
        >>> model(ft.randn(2, 1, 8, 8)).shape
        faltung.Size([2, 10])
    """

    def forward(self, input: Any) -> Any:
        attributes = self.__dict__
        for name in self._child_names:
            input = attributes[name](input)
        return input


class ModuleList(_List[Module]):
    """A list of `modules` that count as children, so that they are trained, moved and saved.

    Examples:
        >>> layers = nn.ModuleList(nn.Linear(4, 4) for _ in range(3))
        >>> len(list(layers.parameters()))
        6
    """

    def __init__(self, modules: Iterable[Module] | None = None) -> None:
        super().__init__()
        self.extend(() if modules is None else modules)

    def _child_reprs(self) -> list[tuple[str, str]]:
        lines, start = [], 0
        for text, run in groupby(map(repr, self)):
            count = len(list(run))
            repeated = (f"{start}-{start + count - 1}", f"{count} x {text}")
            lines.append(repeated if count > 1 else (str(start), text))
            start += count
        return lines


class ModuleDict(_Dict[Module]):
    """A dict of `modules` that count as children, so that they are trained, moved and saved."""

    def __init__(
        self, modules: Mapping[str, Module] | Iterable[tuple[str, Module]] | None = None
    ) -> None:
        super().__init__()
        self.update(() if modules is None else modules)


class ParameterList(_OfParameters, _List[Parameter]):
    """A list of tensors, `values`, that count as the module's parameters."""

    def __init__(self, values: Iterable[Any] | None = None) -> None:
        super().__init__()
        self.extend(() if values is None else values)


class ParameterDict(_OfParameters, _Dict[Parameter]):
    """A dict of tensors, `parameters`, that count as the module's parameters.

    The keys of a plain `dict` are sorted first, as in PyTorch.
    """

    def __init__(
        self, parameters: Mapping[str, Any] | Iterable[tuple[str, Any]] | None = None
    ) -> None:
        super().__init__()
        # PyTorch sorts the keys of a plain dict, and parameter order must agree with it.
        if type(parameters) is dict:
            parameters = sorted(parameters.items(), key=operator.itemgetter(0))
        self.update(() if parameters is None else parameters)
