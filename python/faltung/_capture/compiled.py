"""`compile`: a model whose kernels wait in a queue, and run fused."""

import copy
import functools
from collections.abc import Callable
from typing import Any, TypeVar, cast

from faltung._core.runtime import queueing
from faltung.nn import Module

Model = TypeVar("Model", bound=Callable[..., Any])


def compile(model: Model) -> Model:
    """The same model, with its work on the CPU fused, in the backward pass too.

    `model` is a module or any function. Its Python runs on every call, so it may branch on data,
    keep state or be changed between calls. The results are the plain model's, apart from rounding.
    A module and its compiled form share all attributes, parameters, buffers and the mode.

    >>> model = nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU())
    >>> compiled = ft.compile(model)
    >>> compiled(ft.ones(4, 3, 32, 32)).mean().backward()
    >>> compiled.state_dict().keys() == model.state_dict().keys()
    True
    """
    if isinstance(model, Module):
        return cast(Model, _twin(getattr(model, "_uncompiled", model)))
    if not callable(model):
        raise TypeError(f"compile: expected a module or a function, but got {type(model).__name__}")

    @functools.wraps(model)
    def compiled(*args: Any, **kwargs: Any) -> Any:
        with queueing():
            return model(*args, **kwargs)

    return cast(Model, compiled)


class _Compiled:
    __slots__ = ()
    _uncompiled: Module

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        with queueing():
            return self._uncompiled(*args, **kwargs)

    def forward(self, /, *args: Any, **kwargs: Any) -> Any:
        with queueing():
            return self._uncompiled.forward(*args, **kwargs)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return compile, (self._uncompiled,)

    def __deepcopy__(self, memo: dict[int, Any]) -> Module:
        return compile(copy.deepcopy(self._uncompiled, memo))


def _twin(model: Module) -> Module:
    """An instance of a subclass that has the very same dictionary of attributes."""
    namespace = {"__slots__": ("_uncompiled",), "__module__": __name__}
    twin: Module = object.__new__(type(type(model).__name__, (_Compiled, type(model)), namespace))
    object.__setattr__(twin, "__dict__", vars(model))
    object.__setattr__(twin, "_uncompiled", model)
    return twin
