"""Copies, and changes of dtype, device and memory format."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from faltung import _native
from faltung._core.types import (
    CPU,
    MemoryFormat,
    MissingDType,
    as_device,
    as_dtype,
    bfloat16,
    bool_,
    channels_last,
    channels_last_3d,
    contiguous_format,
    float16,
    float32,
    float64,
    int8,
    int16,
    int64,
    preserve_format,
    uint8,
)
from faltung._ops.arguments import public_op
from faltung._ops.complex_pair import ComplexPair, as_pair

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor
    from faltung._core.types import DeviceLike, DTypeLike, Operand

__all__ = ["clone", "detach", "is_floating_point", "numel", "result_type"]


def parse_to(
    *args: Any,
    device: DeviceLike | None = None,
    dtype: DTypeLike | None = None,
    non_blocking: bool = False,
    memory_format: MemoryFormat = preserve_format,
) -> tuple[_native.device | None, _native.dtype | None]:
    """The device and dtype, if any, that the arguments of a `to` method ask for."""
    for argument in args:
        if isinstance(argument, _native.TensorBase):
            device, dtype = argument.device, argument.dtype
        elif argument is None or isinstance(argument, bool):  # A bool is `non_blocking`.
            continue
        elif isinstance(argument, _native.device | str | int):
            device = argument
        else:
            dtype = argument
    return None if device is None else as_device(device), None if dtype is None else as_dtype(dtype)


def to(
    input: Tensor,
    *args: Any,
    copy: bool = False,
    memory_format: MemoryFormat = preserve_format,
    **kwargs: Any,
) -> Tensor:
    """The tensor on a device, with a dtype, or like another tensor.

    `args` and `kwargs` are a `device`, a `dtype`, both, or another tensor. If nothing changes, and
    `copy` is not set, the result is the tensor itself.

    Examples:
        >>> ft.tensor([1, 2]).to("cpu", ft.float64)
        tensor([1., 2.], dtype=faltung.float64)
    """
    device: _native.device | None
    if len(args) == 1 and type(args[0]) is _native.device and not kwargs:
        device, dtype = args[0], None  # Every batch of a training loop comes this way.
    elif any(map(_names_complex, (*args, kwargs.get("dtype")))):
        return as_pair(input).to(*args, copy=copy, **kwargs)  # type: ignore[no-any-return]
    else:
        device, dtype = parse_to(*args, **kwargs)
    result = _native.to(input, dtype or input.dtype, device or input.device)
    if memory_format is not preserve_format:
        result = contiguous(result, memory_format)
    return _native.clone(input) if copy and result is input else result


def _names_complex(argument: object) -> bool:
    is_dtype = isinstance(argument, MissingDType) and argument.is_complex
    return is_dtype or isinstance(argument, ComplexPair)


def cast(input: Tensor, dtype: DTypeLike | None) -> Tensor:
    """`input` in `dtype`, or as it is for None."""
    return input if dtype is None else _native.to(input, as_dtype(dtype), input.device)


@public_op
def type_as(input: Tensor, other: Tensor) -> Tensor:
    """The tensor with the dtype and device of `other`."""
    return _native.to(input, other.dtype, other.device)


def _in_format(input: Tensor, memory_format: MemoryFormat) -> Tensor:
    return input if memory_format is preserve_format else contiguous(input, memory_format)


def cpu(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor on the CPU."""
    return _in_format(_native.to(input, input.dtype, CPU), memory_format)


def cuda(
    input: Tensor,
    device: DeviceLike | None = None,
    non_blocking: bool = False,
    *,
    memory_format: MemoryFormat = preserve_format,
) -> Tensor:
    """The tensor on a GPU."""
    return _in_format(
        _native.to(input, input.dtype, as_device("cuda" if device is None else device)),
        memory_format,
    )


def to_float(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as float32."""
    return _in_format(_native.to(input, float32, input.device), memory_format)


def to_double(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as float64."""
    return _in_format(_native.to(input, float64, input.device), memory_format)


def to_long(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as int64. Fractions are cut off."""
    return _in_format(_native.to(input, int64, input.device), memory_format)


def to_byte(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as uint8."""
    return _in_format(_native.to(input, uint8, input.device), memory_format)


def to_bool(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as bools, true wherever it is not zero."""
    return _in_format(_native.to(input, bool_, input.device), memory_format)


def to_char(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as int8."""
    return _in_format(cast(input, int8), memory_format)


def to_short(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as int16."""
    return _in_format(cast(input, int16), memory_format)


def to_half(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as float16, rounded to nearest with ties to even."""
    return _in_format(cast(input, float16), memory_format)


def to_bfloat16(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """The tensor as bfloat16, rounded to nearest with ties to even."""
    return _in_format(_native.to(input, bfloat16, input.device), memory_format)


def _is_channels_last(op: str, memory_format: MemoryFormat) -> bool:
    if memory_format not in (contiguous_format, channels_last, channels_last_3d):
        raise ValueError(
            f"{op}: got {memory_format!r}; use contiguous_format, channels_last or channels_last_3d"
        )
    return memory_format is not contiguous_format


def contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> Tensor:
    """The tensor itself if its elements lie densely in that order, and else such a copy."""
    if memory_format is channels_last_3d and input.ndim != 5:
        raise ValueError(f"contiguous: channels_last_3d needs 5 dimensions, but got {input._shape}")
    return _native.contiguous(input, _is_channels_last("contiguous", memory_format))


def is_contiguous(input: Tensor, memory_format: MemoryFormat = contiguous_format) -> bool:
    """Whether the elements lie densely in that order."""
    if memory_format is channels_last_3d and input.ndim != 5:
        return False
    return input._is_contiguous(_is_channels_last("is_contiguous", memory_format))


@public_op
def clone(input: Tensor, *, memory_format: MemoryFormat = preserve_format) -> Tensor:
    """A copy in new memory, through which gradients flow."""
    if memory_format is preserve_format:
        return _native.clone(input)
    return to(input, copy=True, memory_format=memory_format)


@public_op
def detach(input: Tensor) -> Tensor:
    """A tensor that shares the memory but has no history, and needs no gradient."""
    return _native.detach(input)


def detach_(input: Tensor) -> Tensor:
    """Stops a leaf from requiring a gradient. For a tensor with history, use `detach`."""
    if not input.is_leaf:
        raise NotImplementedError(
            "detach_: the tensor is the result of an op that recorded its gradient, so it cannot "
            "be detached in place; use x = x.detach()"
        )
    return input.requires_grad_(False)


def pin_memory(input: Tensor) -> Tensor:
    """The tensor itself. Every large copy to a GPU goes through pinned memory, without waiting."""
    return input


def copy_(input: Tensor, src: Operand, non_blocking: bool = False) -> Tensor:
    """Overwrites the tensor with `src`, which is broadcast and converted."""
    _native.copy_(input, src)
    return input


def fill_(input: Tensor, value: Operand) -> Tensor:
    """Sets every element to `value`."""
    if isinstance(value, _native.TensorBase) and value.ndim:
        raise ValueError(f"fill_: takes one value, but got shape {value._shape}; use copy_")
    _native.copy_(input, value)
    return input


def zero_(input: Tensor) -> Tensor:
    """Sets every element to zero."""
    _native.copy_(input, 0)
    return input


@public_op
def numel(input: Tensor) -> int:
    """The number of elements."""
    return input.numel()


@public_op
def is_floating_point(input: Tensor) -> bool:
    """Whether the dtype is a float."""
    return input.dtype.is_floating_point


def result_type(tensor1: Operand, tensor2: Operand) -> _native.dtype:
    """The dtype of `tensor1 + tensor2`."""
    return _native.result_type(tensor1, tensor2)
