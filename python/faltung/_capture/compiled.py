"""`compile`: a model whose kernels wait in a queue, and run fused."""

import copy
import functools
from collections.abc import Callable
from types import MemberDescriptorType
from typing import Any, TypeVar, overload

from faltung._core.runtime import queueing
from faltung.nn import Module

Model = TypeVar("Model", bound=Callable[..., Any])

_PYTORCH_OPTIONS = {"backend", "disable", "dynamic", "fullgraph", "mode", "options"}


@overload
def compile(model: Model, **options: Any) -> Model: ...
@overload
def compile(model: None = None, **options: Any) -> Callable[[Model], Model]: ...
def compile(model: Any = None, **options: Any) -> Any:
    """The same model, with its work fused, in the backward pass too.

    `model` is a module or any function. Its Python runs on every call, so it may branch on data,
    keep state or be changed between calls. The results are the plain model's, apart from rounding.
    On a GPU, kernels that recur from call to call are launched as CUDA graphs.
    A module and its compiled form share all attributes, parameters, buffers and the mode.

    Of the `options` of `torch.compile`, `disable=True` returns the plain model, and the others are
    accepted and change nothing. Without a model it returns a decorator.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> compiled = ft.compile(model)
    >>> compiled(ft.ones(4, 3, 32, 32)).mean().backward()
    >>> compiled.state_dict().keys() == model.state_dict().keys()
    True
    """
    if unknown := options.keys() - _PYTORCH_OPTIONS:
        raise TypeError(f"compile: got unknown options {sorted(unknown)}")
    if model is None:
        return functools.partial(compile, **options)
    if options.get("disable"):
        return model
    if isinstance(model, Module):
        return _twin(uncompiled(model))
    if not callable(model):
        raise TypeError(f"compile: expected a module or a function, but got {type(model).__name__}")

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        with queueing():
            return model(*args, **kwargs)

    return compiled


def uncompiled(module: Module) -> Module:
    """The module that this one is the compiled form of, or else itself."""
    return module._uncompiled if isinstance(module, Compiled) else module


class _Forward:
    """`forward` with the model's own signature, unless the model has one in its attributes."""

    def __get__(self, twin: "Compiled | None", cls: type) -> Any:
        model: Any = cls.__bases__[1] if twin is None else twin._uncompiled
        return compile(model.forward)


class Compiled:
    """The first base of a compiled module's class. The second is the class of the model."""

    __slots__ = ()
    _uncompiled: Module
    forward = _Forward()

    def __init_subclass__(cls) -> None:
        """Keeps the model's class from taking this one for another of its kind."""

    def __new__(cls, /, *args: Any, **kwargs: Any) -> Any:
        """What the model's methods make with `type(self)`, such as a slice, is compiled too."""
        return _twin(cls.__bases__[1](*args, **kwargs))

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with queueing():
            return self._uncompiled(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return compile, (self._uncompiled,)

    def __copy__(self) -> Module:
        return compile(copy.copy(self._uncompiled))

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:
        return compile(copy.deepcopy(self._uncompiled, memo))


def _twin(model: Module) -> Module:
    """An instance of a subclass that has the very same dictionary of attributes."""
    cls = type(model)
    members = (item for base in cls.__mro__ for item in vars(base).items())
    slots = {name: _shared(name) for name, x in members if isinstance(x, MemberDescriptorType)}
    namespace = {**slots, "__slots__": ("_uncompiled",), "__module__": __name__}
    twin: Module = object.__new__(type(cls.__name__, (Compiled, cls), namespace))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_uncompiled", model)
    return twin


def _shared(slot: str) -> property:
    return property(
        lambda twin: getattr(twin._uncompiled, slot),
        lambda twin, value: setattr(twin._uncompiled, slot, value),
        lambda twin: delattr(twin._uncompiled, slot),
    )
