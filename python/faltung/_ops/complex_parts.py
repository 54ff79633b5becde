"""Making complex tensors, and taking them apart."""

from __future__ import annotations

import math
from typing import TYPE_CHECKING, TypeVar

from faltung import _native
from faltung._core.types import float32, float64
from faltung._ops.arguments import public_op
from faltung._ops.complex_pair import ComplexPair, from_polar

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = [
    "angle",
    "complex",
    "conj",
    "imag",
    "is_complex",
    "polar",
    "real",
    "view_as_complex",
    "view_as_real",
]

Values = TypeVar("Values", "Tensor", ComplexPair)


def _pair(op: str, input: object) -> ComplexPair:
    if not isinstance(input, ComplexPair):
        raise TypeError(f"{op}: takes a complex tensor, but got {type(input).__name__}")
    return input


def _require_floats(op: str, *tensors: Tensor) -> None:
    first = tensors[0]
    if first.dtype not in (float32, float64) or any(x.dtype is not first.dtype for x in tensors):
        dtypes = " and ".join(str(tensor.dtype) for tensor in tensors)
        raise TypeError(f"{op}: takes float32 or float64, all of one dtype, but got {dtypes}")


@public_op
def complex(real: Tensor, imag: Tensor) -> ComplexPair:
    """The complex tensor with the parts `real` and `imag`, which broadcast.

    Examples:
        >>> (ft.complex(ft.tensor(3.0), ft.tensor(4.0)) * 1j).item()
        (-4+3j)
    """
    _require_floats("complex", real, imag)
    # Adding -0.0 changes nothing but the shape.
    return ComplexPair(
        real + imag.new_full(imag._shape, -0.0), imag + real.new_full(real._shape, -0.0)
    )


@public_op
def polar(abs: Tensor, angle: Tensor) -> ComplexPair:
    """The complex tensor with the magnitudes `abs` and the phases `angle`, in radians."""
    _require_floats("polar", abs, angle)
    return from_polar(abs, angle)


def is_complex(input: ComplexPair | Tensor) -> bool:
    """Whether the tensor is complex."""
    return isinstance(input, ComplexPair)


def real(input: ComplexPair | Tensor) -> Tensor:
    """The real part, which shares the tensor's memory."""
    return input.real if isinstance(input, ComplexPair) else input


def imag(input: ComplexPair) -> Tensor:
    """The imaginary part, which shares the tensor's memory."""
    return _pair("imag", input).imag


def conj(input: Values) -> Values:
    """The complex conjugate. That of a real tensor is the tensor itself."""
    return input.conj() if isinstance(input, ComplexPair) else input


@public_op
def angle(input: ComplexPair | Tensor) -> Tensor:
    """The phase, from -pi to pi."""
    if isinstance(input, ComplexPair):
        return input.angle()
    return (input.clamp(max=0).sign().abs() * math.pi).where(~input.isnan(), math.nan)


def view_as_real(input: ComplexPair) -> Tensor:
    """A copy with the real and imaginary parts in a last dimension of size 2."""
    pair = _pair("view_as_real", input)
    return _native.cat([pair.real[None], pair.imag[None]], 0).movedim(0, -1)


@public_op
def view_as_complex(input: Tensor) -> ComplexPair:
    """A complex view of a tensor whose last dimension has the real and imaginary parts."""
    if input._shape[-1:] != (2,):
        raise ValueError(f"view_as_complex: the last size must be 2, but got {input._shape}")
    _require_floats("view_as_complex", input)
    return ComplexPair(*input.unbind(-1))
