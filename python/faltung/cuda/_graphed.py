"""The function that `cuda.graph` returns."""

from collections.abc import Callable
from typing import Any

from faltung import _native
from faltung._core import sizes
from faltung._core.nests import fold
from faltung._core.runtime import buffering_step
from faltung._core.tensor import Tensor

_CONSTANTS = (type(None), bool, int, float, complex, str, bytes, _native.dtype, _native.device)


class Graphed:
    """A step whose kernels are launched together when it returns.

    Attributes:
        replays: how many calls have launched a CUDA graph.
    """

    def __init__(self, step: Callable[..., Any]) -> None:
        self.__wrapped__ = step
        self.replays = 0

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        if sizes.is_recording():
            return self.__wrapped__(*args, **kwargs)
        args, kwargs = _convert(_argument, (args, kwargs))
        before = _native.cuda_graph_launches()
        with buffering_step():
            result = _convert(_result, self.__wrapped__(*args, **kwargs))
        self.replays += _native.cuda_graph_launches() > before
        return result


def _argument(tensor: Tensor) -> Tensor:
    if tensor.device.type != "cuda":
        raise ValueError(
            f"cuda.graph: got a tensor on {tensor.device}; move it to the GPU before the call"
        )
    if tensor.requires_grad:
        raise ValueError(
            "cuda.graph: got a tensor that requires a gradient, but none flows out of a step; "
            "detach it"
        )
    return _native.detach(tensor)


def _result(tensor: Tensor) -> Tensor:
    """A copy, since the step may return a tensor that its next call writes to."""
    return _native.clone(_native.detach(tensor))


def _convert(function: Callable[[Tensor], Tensor], value: Any) -> Any:
    """The same nesting, of the same classes, with `function` applied once to each tensor."""
    converted: dict[int, Tensor] = {}

    def once(tensor: Tensor) -> Tensor:
        if id(tensor) not in converted:
            converted[id(tensor)] = function(tensor)
        return converted[id(tensor)]

    return fold(value, once, _constant, _rebuilt)


def _constant(value: object) -> object:
    if not isinstance(value, _CONSTANTS):
        raise TypeError(
            "cuda.graph: a step takes and returns tensors, numbers and strings, in tuples, lists "
            f"and dicts, but got a {type(value).__name__}"
        )
    return value


def _rebuilt(container: Any, items: list[Any]) -> Any:
    if isinstance(container, dict):
        items = list(zip(container, items, strict=True))
    return getattr(container, "_make", type(container))(items)
