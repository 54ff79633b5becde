"""The tensors that a module trains."""

from collections.abc import Iterable
from typing import Self

from faltung import _native
from faltung._core.tensor import Tensor

__all__ = ["Parameter"]


class Parameter(Tensor):
    """A tensor that becomes one of a module's `parameters()` when assigned to an attribute.

    It shares the memory of `data`, but not its history.
    """

    _copies_grad = False

    def __new__(cls, data: Tensor | None = None, requires_grad: bool = True) -> Self:
        if data is None:
            data = _native.empty((0,), _native.float32, None)
        elif not isinstance(data, Tensor):
            raise TypeError(f"Parameter: expected a tensor, but got {type(data).__name__}")
        parameter = _native.TensorBase.__new__(cls, _native.detach(data))
        parameter.requires_grad = requires_grad
        return parameter

    def __repr__(self) -> str:
        return f"Parameter containing:\n{super().__repr__()}"


def clear_gradients(parameters: Iterable[Tensor], set_to_none: bool) -> None:
    if set_to_none:
        _native.clear_grads(list(parameters))  # which zeroes those that are pinned
        return
    for parameter in parameters:
        if (grad := parameter._grad) is not None:
            values = _native.detach(grad)
            _native.copy_(values, 0)
            if grad.requires_grad:
                parameter._grad = values
