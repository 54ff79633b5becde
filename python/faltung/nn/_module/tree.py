"""A module's members (parameters, buffers and children), and the tree that they form.

Members live in the instance's `__dict__` like any attribute, so that reading one costs nothing
extra. Three ordered sets of names say which attributes they are.
"""

from __future__ import annotations

from collections.abc import Callable, ItemsView, Iterator, KeysView, MutableMapping, ValuesView
from typing import TYPE_CHECKING, Any, Self, TypeVar, cast

from faltung._core.tensor import Tensor
from faltung.nn.parameter import Parameter, clear_gradients

if TYPE_CHECKING:
    from faltung.nn._module import Module

T = TypeVar("T")

_REGISTRIES = ("_parameter_names", "_buffer_names", "_child_names")


class Members(MutableMapping[str, T]):
    """A live, writable view of one kind of member."""

    def __init__(self, module: Tree, names: dict[str, None]) -> None:
        self._attributes: dict[str, T] = vars(module)
        self._names = names

    def __getitem__(self, name: str) -> T:
        if name not in self._names:
            raise KeyError(name)
        return self._attributes[name]

    def __setitem__(self, name: str, value: T) -> None:
        self._names[name] = None
        self._attributes[name] = value

    def __delitem__(self, name: str) -> None:
        del self._names[name], self._attributes[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._names)

    def __len__(self) -> int:
        return len(self._names)

    def copy(self) -> dict[str, T]:
        return {name: self._attributes[name] for name in self._names}

    # Views of a real dict can be reversed, as scripts that look for a last layer expect.
    def keys(self) -> KeysView[str]:
        return self._names.keys()

    def values(self) -> ValuesView[T]:
        return self.copy().values()

    def items(self) -> ItemsView[str, T]:
        return self.copy().items()

    def __reversed__(self) -> Iterator[str]:
        return reversed(self._names)

    def __repr__(self) -> str:
        return repr(self.copy())


class Tree:
    """The base of every part of `Module`."""

    training: bool
    _parameter_names: dict[str, None]
    _buffer_names: dict[str, None]
    _child_names: dict[str, None]
    _unsaved_buffers: set[str]

    def __init__(self) -> None:
        vars(self).update(
            training=True,
            _parameter_names={},
            _buffer_names={},
            _child_names={},
            _unsaved_buffers=set(),
        )

    if TYPE_CHECKING:
        # For type checkers alone: defining it would slow every attribute read.
        def __getattr__(self, name: str) -> Any: ...

    @property
    def _parameters(self) -> Members[Parameter | None]:
        return Members(self, self._parameter_names)

    @property
    def _buffers(self) -> Members[Tensor | None]:
        return Members(self, self._buffer_names)

    @property
    def _modules(self) -> Members[Module | None]:
        return Members(self, self._child_names)

    def __setattr__(self, name: str, value: Any) -> None:
        attributes = vars(self)
        if isinstance(value, Parameter) or name in attributes.get("_parameter_names", ()):
            self._set_member("_parameter_names", Parameter, name, value)
        elif isinstance(value, Tree) or name in attributes.get("_child_names", ()):
            self._set_member("_child_names", Tree, name, value)
        elif name in attributes.get("_buffer_names", ()):
            self._set_member("_buffer_names", Tensor, name, value)
        else:
            object.__setattr__(self, name, value)

    def __delattr__(self, name: str) -> None:
        object.__delattr__(self, name)
        for registry in _REGISTRIES:
            vars(self)[registry].pop(name, None)
        self._unsaved_buffers.discard(name)

    def _set_member(self, registry: str, kind: type, name: str, value: object) -> None:
        attributes = vars(self)
        if registry not in attributes:
            raise AttributeError(f"call super().__init__() before assigning '{name}'")
        if value is not None and not isinstance(value, kind):
            expected = "Module" if kind is Tree else kind.__name__
            raise TypeError(
                f"'{name}' must be a {expected} or None, but got {type(value).__name__}"
            )
        for other in _REGISTRIES:
            if other != registry:
                attributes[other].pop(name, None)
        attributes[registry][name] = None
        attributes[name] = value

    def _register(self, registry: str, kind: type, name: str, value: object) -> None:
        if not isinstance(name, str):
            raise TypeError(
                "the name of a parameter, buffer or submodule must be a string, but got "
                f"{type(name).__name__}"
            )
        if not name or "." in name:
            raise KeyError(
                "the name of a parameter, buffer or submodule must not be empty or contain a dot, "
                f"but got '{name}'"
            )
        if name not in vars(self).get(registry, ()) and self._is_taken(name):
            raise KeyError(f"attribute '{name}' already exists")
        self._set_member(registry, kind, name, value)

    def _is_taken(self, name: str) -> bool:
        # PyTorch's users call their layers `output` or `reset`, so Torch7's names give way.
        owners = (vars(cls) for cls in type(self).__mro__)
        return name in vars(self) or any(
            name in owner and "_names_may_be_shadowed" not in owner for owner in owners
        )

    def register_parameter(self, name: str, param: Parameter | None) -> None:
        """Adds the parameter `param` as the attribute `name`. None only reserves the name."""
        self._register("_parameter_names", Parameter, name, param)

    def register_buffer(self, name: str, tensor: Tensor | None, persistent: bool = True) -> None:
        """Adds `tensor` as the attribute `name`. It moves with the module, and is not trained.

        It is part of `state_dict()` if it is `persistent`.
        """
        self._register("_buffer_names", Tensor, name, tensor)
        if persistent:
            self._unsaved_buffers.discard(name)
        else:
            self._unsaved_buffers.add(name)

    def add_module(self, name: str, module: Module | None) -> None:
        """Adds a child under `name`."""
        self._register("_child_names", Tree, name, module)

    register_module = add_module

    def get_submodule(self, target: str) -> Module:
        """The module at a dotted path such as `"layer1.0.conv"`."""
        module = cast("Module", self)
        for name in target.split(".") if target else ():
            module = module._member(module._modules, "child", name)
        return module

    def set_submodule(self, target: str, module: Module, strict: bool = False) -> None:
        """Puts `module` at the dotted path `target`. If `strict`, there must be one to replace."""
        if strict:
            self.get_submodule(target)
        path, _, name = target.rpartition(".")
        self.get_submodule(path).add_module(name, module)

    def get_parameter(self, target: str) -> Parameter:
        """The parameter at a dotted path."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._member(owner._parameters, "parameter", name)

    def get_buffer(self, target: str) -> Tensor:
        """The buffer at a dotted path."""
        path, _, name = target.rpartition(".")
        owner = self.get_submodule(path)
        return owner._member(owner._buffers, "buffer", name)

    def _member(self, members: Members[T | None], kind: str, name: str) -> T:
        member = members.get(name)
        if member is None:
            raise AttributeError(f"{type(self).__name__} has no {kind} '{name}'")
        return member

    def named_children(self) -> Iterator[tuple[str, Module]]:
        """Each direct child once, with its name."""
        seen = set()
        for name, child in self._present("_child_names"):
            if id(child) not in seen:
                seen.add(id(child))
                yield name, child

    def children(self) -> Iterator[Module]:
        """Each direct child once."""
        return (child for _, child in self.named_children())

    def named_modules(
        self, memo: set[Module] | None = None, prefix: str = "", remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Module]]:
        """Yields this module and all below it with their dotted paths, parents first.

        Args:
            memo: modules to skip, along with what is below them.
            prefix: a path to put before each name.
            remove_duplicate: whether a module that is used twice comes only once.
        """
        module = cast("Module", self)
        memo = set() if memo is None else memo
        if module in memo:
            return
        if remove_duplicate:
            memo.add(module)
        yield prefix, module
        for name, child in self._present("_child_names"):
            yield from child.named_modules(memo, _join(prefix, name), remove_duplicate)

    def modules(self) -> Iterator[Module]:
        """This module and all below it, parents first, each once."""
        return (module for _, module in self.named_modules())

    def named_parameters(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Parameter]]:
        """Yields each parameter with its dotted path.

        Args:
            prefix: a path to put before each name.
            recurse: whether to include the parameters of the children.
            remove_duplicate: whether a tied parameter comes only once, under its first name.

        Examples:
            >>> [name for name, _ in nn.Sequential(nn.Linear(2, 2)).named_parameters()]
            ['0.weight', '0.bias']
        """
        return self._named_tensors("_parameter_names", prefix, recurse, remove_duplicate)

    def parameters(self, recurse: bool = True) -> Iterator[Parameter]:
        """Yields each parameter once, depth first.

        Without `recurse` it leaves out the children's.
        """
        return (parameter for _, parameter in self.named_parameters(recurse=recurse))

    def named_buffers(
        self, prefix: str = "", recurse: bool = True, remove_duplicate: bool = True
    ) -> Iterator[tuple[str, Tensor]]:
        """Yields each buffer with its dotted path.

        The arguments are those of `named_parameters`.
        """
        return self._named_tensors("_buffer_names", prefix, recurse, remove_duplicate)

    def buffers(self, recurse: bool = True) -> Iterator[Tensor]:
        """Yields each buffer once, depth first. Without `recurse` it leaves out the children's."""
        return (buffer for _, buffer in self.named_buffers(recurse=recurse))

    def _present(self, registry: str) -> list[tuple[str, Any]]:
        """The direct members of one kind that are not None."""
        attributes = vars(self)
        return [(n, attributes[n]) for n in attributes[registry] if attributes[n] is not None]

    def _named_tensors(
        self, registry: str, prefix: str, recurse: bool, remove_duplicate: bool
    ) -> Iterator[tuple[str, Any]]:
        seen = set()
        owners = self.named_modules(None, prefix, remove_duplicate) if recurse else [(prefix, self)]
        for path, owner in owners:
            for name, tensor in owner._present(registry):
                if not (remove_duplicate and id(tensor) in seen):
                    seen.add(id(tensor))
                    yield _join(path, name), tensor

    def apply(self, fn: Callable[[Module], object]) -> Self:
        """Calls `fn` on every module of the tree, children first."""
        for child in self.children():
            child.apply(fn)
        fn(cast("Module", self))
        return self

    def train(self, mode: bool = True) -> Self:
        """Sets `training` to `mode` on the whole tree. Dropout and batch norm depend on it."""
        if not isinstance(mode, bool):
            raise ValueError(f"train: mode must be True or False, but got {mode!r}")
        self.training = mode
        for child in self.children():
            child.train(mode)
        return self

    def eval(self) -> Self:
        """The same as `train(False)`."""
        return self.train(False)

    def requires_grad_(self, requires_grad: bool = True) -> Self:
        """Freezes or thaws all parameters."""
        for parameter in self.parameters():
            parameter.requires_grad = requires_grad
        return self

    def zero_grad(self, set_to_none: bool = True) -> None:
        """Clears the gradients: to None with `set_to_none`, and otherwise to zeros.

        Gradients that `shared_clone` or `get_parameters` has tied to some memory are always zeroed.
        """
        clear_gradients(self.parameters(), set_to_none)

    def extra_repr(self) -> str:
        """The settings that `repr` shows between the parentheses."""
        return ""

    def _get_name(self) -> str:
        return type(self).__name__

    def _child_reprs(self) -> list[tuple[str, str]]:
        return [(name, repr(child)) for name, child in self._modules.items()]

    def __repr__(self) -> str:
        settings = self.extra_repr().splitlines()
        children = [f"({name}): {text}" for name, text in self._child_reprs()]
        if len(settings) <= 1 and not children:
            return f"{self._get_name()}({''.join(settings)})"
        body = "\n".join(["", *settings, *children]).replace("\n", "\n  ")
        return f"{self._get_name()}({body}\n)"


def _join(path: str, name: str) -> str:
    return f"{path}.{name}" if path else name
