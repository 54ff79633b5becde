"""Dtypes, devices, shapes and memory formats."""

from __future__ import annotations

import enum
import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, SupportsIndex, TypeAlias, overload

import numpy as np

from faltung import _native
from faltung._native import bfloat16 as bfloat16
from faltung._native import bool_ as bool_
from faltung._native import float16 as float16
from faltung._native import float32 as float32
from faltung._native import float64 as float64
from faltung._native import int8 as int8
from faltung._native import int16 as int16
from faltung._native import int32 as int32
from faltung._native import int64 as int64
from faltung._native import uint8 as uint8

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor


@dataclass(frozen=True, repr=False, eq=False)
class MissingDType:
    """A dtype that no `Tensor` has. Old pickles hold some that the core now has, and mean those."""

    name: str
    substitute: _native.dtype

    def __eq__(self, other: object) -> bool:
        return isinstance(other, MissingDType | _native.dtype) and other.name == self.name

    def __hash__(self) -> int:
        return hash(getattr(_native, self.name, self.name))

    @property
    def is_complex(self) -> bool:
        return self in COMPLEX_PARTS

    def __repr__(self) -> str:
        return f"faltung.{self.name}"


Number: TypeAlias = bool | int | float
Operand: TypeAlias = "Tensor | Number"
Dims: TypeAlias = int | Sequence[int]
DeviceLike: TypeAlias = _native.device | str | int
DTypeLike: TypeAlias = _native.dtype | MissingDType | type[bool] | type[int] | type[float]

CPU = _native.device("cpu")
# The floats of 16 bits, which are computed in float32.
HALVES = (bfloat16, float16)

complex64 = MissingDType("complex64", float32)
complex128 = MissingDType("complex128", float64)
COMPLEX_PARTS: dict[object, _native.dtype] = {complex64: float32, complex128: float64}

_PYTHON_DTYPES: dict[object, _native.dtype] = {bool: bool_, int: int64, float: float64}
_default_dtype = float32


def as_dtype(dtype: DTypeLike | None, default: _native.dtype | None = None) -> _native.dtype:
    """The dtype that an argument names; for None, `default` or else the default float."""
    if dtype is None:
        return default or _default_dtype
    if isinstance(dtype, _native.dtype):
        return dtype
    if isinstance(dtype, MissingDType):
        if dtype.is_complex:
            raise NotImplementedError(
                f"this function does not support dtype={dtype.name}; make the real and imaginary "
                "parts as floats, and join them with faltung.complex"
            )
        return as_dtype(getattr(_native, dtype.name))
    if isinstance(dtype, type) and dtype in _PYTHON_DTYPES:
        return _PYTHON_DTYPES[dtype]
    raise TypeError(f"expected a dtype such as faltung.float32, but got {dtype!r}")


def as_device(device: DeviceLike | None, default: _native.device = CPU) -> _native.device:
    """The device that an argument names; for None, `default`."""
    if device is None:
        return default
    return device if isinstance(device, _native.device) else _native.device(device)


def get_default_dtype() -> _native.dtype:
    """The dtype of new tensors and layers, and of Python floats in `tensor`."""
    return _default_dtype


def set_default_dtype(d: DTypeLike, /) -> None:
    """Makes a float dtype that of new tensors and layers.

    Arithmetic that turns integer tensors into floats still gives float32.
    """
    global _default_dtype
    dtype = as_dtype(d)
    if not dtype.is_floating_point:
        raise TypeError(f"set_default_dtype: got {dtype}, but it must be a float dtype")
    _default_dtype = dtype


def finfo(type: DTypeLike | None = None) -> _FloatInfo:
    """The limits of the float dtype `type`, or of the default one.

    They are the attributes `bits`, `eps`, `min`, `max`, `tiny` and `resolution`.
    """
    dtype = as_dtype(type)
    if not dtype.is_floating_point:
        raise TypeError(f"finfo: {dtype} is not a float dtype; use iinfo")
    if dtype is bfloat16:
        largest, tiny = (2 - 2.0**-7) * 2.0**127, 2.0**-126
        return _FloatInfo(dtype.name, 16, 2.0**-7, -largest, largest, tiny, tiny, 0.01)
    info = np.finfo(dtype.name)
    limits: tuple[Any, ...] = (
        info.eps,
        info.min,
        info.max,
        info.tiny,
        info.tiny,
        10.0**-info.precision,
    )
    return _FloatInfo(dtype.name, info.bits, *map(float, limits))


def iinfo(type: DTypeLike) -> np.iinfo[Any]:
    """The limits of an integer dtype: `bits`, `min` and `max`."""
    name = type.name if isinstance(type, MissingDType) else as_dtype(type).name
    if "int" not in name:
        raise TypeError(f"iinfo: {name} is not an integer dtype; use finfo")
    return np.iinfo(name)


@dataclass(frozen=True)
class _FloatInfo:
    dtype: str
    bits: int
    eps: float
    min: float
    max: float
    tiny: float
    smallest_normal: float
    resolution: float


class Size(tuple[int, ...]):
    """The shape of a tensor: a tuple that can also count its elements."""

    __slots__ = ()

    def numel(self) -> int:
        """The number of elements in a tensor of this shape."""
        return math.prod(self)

    @overload
    def __getitem__(self, key: SupportsIndex, /) -> int: ...
    @overload
    def __getitem__(self, key: slice, /) -> Size: ...
    def __getitem__(self, key: SupportsIndex | slice, /) -> int | Size:
        if type(key) is slice:
            return Size(tuple.__getitem__(self, key))
        return tuple.__getitem__(self, key)

    def __add__(self, other: tuple[int, ...], /) -> Size:  # type: ignore[override]
        return Size(tuple.__add__(self, other))

    def __radd__(self, other: tuple[int, ...], /) -> Size:
        return Size(tuple.__add__(other, self)) if isinstance(other, tuple) else NotImplemented

    def __repr__(self) -> str:
        return f"faltung.Size({list(self)})"


class MemoryFormat(enum.Enum):
    """An order of elements in memory. faltung picks good ones itself, so none is ever needed."""

    contiguous_format = enum.auto()
    channels_last = enum.auto()
    preserve_format = enum.auto()
    channels_last_3d = enum.auto()

    def __repr__(self) -> str:
        return f"faltung.{self.name}"


contiguous_format = MemoryFormat.contiguous_format
channels_last = MemoryFormat.channels_last
channels_last_3d = MemoryFormat.channels_last_3d
preserve_format = MemoryFormat.preserve_format


class Layout(enum.Enum):
    """How a tensor is stored. All are dense, which PyTorch calls strided."""

    strided = enum.auto()

    def __repr__(self) -> str:
        return f"faltung.{self.name}"


strided = Layout.strided


def check_layout(layout: Layout | None) -> None:
    if layout is not None and layout is not strided:
        raise TypeError(f"the only layout is faltung.strided, but got {layout!r}")
