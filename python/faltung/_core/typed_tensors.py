"""`FloatTensor` and its kin, by which older PyTorch scripts name dtypes."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from faltung import _native
from faltung._core.types import (
    CPU,
    bfloat16,
    bool_,
    float16,
    float32,
    float64,
    int8,
    int16,
    int32,
    int64,
    uint8,
)
from faltung._ops.convert import cast
from faltung._ops.factories import legacy_new

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import DTypeLike

__all__ = [
    "BFloat16Tensor",
    "BoolTensor",
    "ByteTensor",
    "CharTensor",
    "DoubleTensor",
    "FloatTensor",
    "HalfTensor",
    "IntTensor",
    "LongTensor",
    "ShortTensor",
]


class _TensorType:
    """Makes CPU tensors of one dtype as `Tensor(...)` does, and tells them in `isinstance`."""

    def __init__(self, name: str, dtype: _native.dtype) -> None:
        self.name = name
        self.dtype = dtype

    def __call__(self, *args: Any) -> Tensor:
        return legacy_new(args, self.dtype, CPU)

    def __instancecheck__(self, value: object) -> bool:
        if not isinstance(value, _native.TensorBase):
            return False
        return value.dtype == self.dtype and value.device == CPU

    def __repr__(self) -> str:
        return f"faltung.{self.name}"


BoolTensor = _TensorType("BoolTensor", bool_)
ByteTensor = _TensorType("ByteTensor", uint8)
CharTensor = _TensorType("CharTensor", int8)
ShortTensor = _TensorType("ShortTensor", int16)
IntTensor = _TensorType("IntTensor", int32)
LongTensor = _TensorType("LongTensor", int64)
HalfTensor = _TensorType("HalfTensor", float16)
BFloat16Tensor = _TensorType("BFloat16Tensor", bfloat16)
FloatTensor = _TensorType("FloatTensor", float32)
DoubleTensor = _TensorType("DoubleTensor", float64)
_TYPES: list[_TensorType] = [globals()[name] for name in __all__]


def tensor_type(
    input: Tensor, dtype: DTypeLike | _TensorType | str | None = None, non_blocking: bool = False
) -> Any:
    """The tensor in a dtype or a type such as `FloatTensor`; without one, its type's name."""
    if dtype is None:
        name = next(kind.name for kind in _TYPES if kind.dtype == input.dtype)
        return f"faltung.{name}" if input.device == CPU else f"faltung.cuda.{name}"
    if isinstance(dtype, str):
        kinds = {kind.name: kind for kind in _TYPES}
        *path, name = dtype.split(".")
        if name not in kinds:
            raise ValueError(f"type: got {dtype!r}; use a dtype or one of {[*kinds]}")
        return input.to("cuda" if "cuda" in path else CPU, kinds[name].dtype)
    return input.to(CPU, dtype.dtype) if isinstance(dtype, _TensorType) else cast(input, dtype)
