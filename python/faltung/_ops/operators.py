"""Python's operators, as makers of the methods that implement them."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from faltung import _native
from faltung._ops.complex_pair import ComplexPair, is_complex_value
from faltung._ops.interop import tensor

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

    Operator: TypeAlias = Callable[[Tensor, Any], Tensor]

_OPERANDS = (_native.TensorBase, int, float, np.number, np.bool_)


def _refused(retry: Operator, input: Tensor, other: object, error: TypeError) -> Any:
    """What an operator does when the core refuses its operand. The usual path checks nothing."""
    if isinstance(other, np.ndarray):
        return retry(input, tensor(other, device=input.device))
    if isinstance(other, _OPERANDS):
        raise error
    return NotImplemented


def _with_complex(kernel: object, first: Any, second: Any) -> Any:
    """The operator for a real tensor and a complex value."""
    names: dict[object, str] = {
        "add": "add",
        "sub": "sub",
        "mul": "mul",
        "div": "truediv",
        "pow": "pow",
    }
    return (
        getattr(ComplexPair, f"__{names[kernel]}__")(first, second)
        if kernel in names
        else NotImplemented
    )


def forward(kernel: Callable[[Any, Any], Tensor] | str) -> Operator:
    """`input op other`, for a function or the name of an elementwise kernel."""
    run = _native.Pointwise(kernel) if isinstance(kernel, str) else kernel

    def method(input: Tensor, other: Any) -> Any:
        try:
            return run(input, other)
        except TypeError as error:
            if is_complex_value(other):
                return _with_complex(kernel, input, other)
            return _refused(method, input, other, error)

    return method


def reflected(kernel: Callable[[Any, Any], Tensor] | str) -> Operator:
    """`other op input`."""
    run = _native.Pointwise(kernel) if isinstance(kernel, str) else kernel

    def method(input: Tensor, other: Any) -> Any:
        try:
            return run(other, input)
        except TypeError as error:
            if is_complex_value(other):
                return _with_complex(kernel, other, input)
            return _refused(method, input, other, error)

    return method


def augmented(kernel: str) -> Operator:
    """`input op= other`."""
    update = _native.Pointwise(kernel).update

    def method(input: Tensor, other: Any) -> Any:
        try:
            update(input, other)
        except TypeError as error:
            return _refused(method, input, other, error)
        return input

    return method
