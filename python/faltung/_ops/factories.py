"""New tensors of constants and sequences."""

from __future__ import annotations

import math
import numbers
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, TypedDict, Unpack

import numpy as np

from faltung import _native
from faltung._core.sizes import as_index, maximum, present, truncated
from faltung._core.types import (
    COMPLEX_PARTS,
    DeviceLike,
    DTypeLike,
    Layout,
    MemoryFormat,
    Size,
    as_device,
    as_dtype,
    bool_,
    check_layout,
    contiguous_format,
    float64,
    get_default_dtype,
    int64,
    preserve_format,
)
from faltung._ops.arguments import int_list, public_op
from faltung._ops.complex_pair import ComplexPair, is_complex_value
from faltung._ops.convert import contiguous
from faltung._ops.interop import as_tensor, tensor
from faltung._ops.picking import masked_fill

if TYPE_CHECKING:
    from numpy.typing import NDArray

    from faltung._core.tensor import Tensor
    from faltung._core.types import Dims, Number, Operand

__all__ = [
    "arange",
    "empty",
    "empty_like",
    "eye",
    "full",
    "full_like",
    "linspace",
    "logspace",
    "ones",
    "ones_like",
    "zeros",
    "zeros_like",
]


class Options(TypedDict, total=False):
    """The keywords that every factory takes."""

    dtype: DTypeLike | None
    layout: Layout | None
    device: DeviceLike | None
    requires_grad: bool


class LikeOptions(Options, total=False):
    memory_format: MemoryFormat


def _finish(result: Tensor, requires_grad: bool) -> Tensor:
    if requires_grad:
        result.requires_grad = True
    return result


def _number(value: Operand) -> Number:
    return value.item() if isinstance(value, (_native.TensorBase, np.generic)) else value


def overwrite(out: Tensor, value: Operand) -> Tensor:
    """Fills a new tensor, which may already require a gradient."""
    _native.copy_(_native.detach(out) if out.requires_grad else out, _number(value))
    return out


def from_doubles(values: Tensor | NDArray[np.float64], options: Options) -> Tensor:
    """A tensor of values computed in float64, in the default dtype unless `options` name one."""
    return _from_data(values, options | {"dtype": as_dtype(options.get("dtype"))})


def _from_data(data: Any, options: Options) -> Tensor:
    rest: dict[str, Any] = {**options}
    check_layout(rest.pop("layout", None))
    return tensor(data, **rest)


def empty(
    *sizes: Dims,
    size: Sequence[int] | None = None,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    memory_format: MemoryFormat = contiguous_format,
) -> Tensor:
    """A tensor whose values are not set.

    Its shape is `sizes`, one by one or as a sequence, or else the keyword `size`.
    """
    check_layout(layout)
    result = _native.empty(int_list(sizes, size), as_dtype(dtype), as_device(device))
    if memory_format is not contiguous_format:
        result = contiguous(result, memory_format)
    return _finish(result, requires_grad)


def full(
    size: Sequence[int],
    fill_value: Operand,
    *,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A tensor of shape `size` that is filled with `fill_value`.

    The type of that value decides the dtype, unless one is given.
    """
    check_layout(layout)
    value = _number(fill_value)
    if dtype in COMPLEX_PARTS or is_complex_value(value):
        values = as_tensor(value, dtype, device).expand(size).clone()
        return values.requires_grad_(requires_grad)
    natural = bool_ if isinstance(value, bool) else int64 if isinstance(value, int) else None
    result = _native.full(size, value, as_dtype(dtype, natural), as_device(device))
    return _finish(result, requires_grad)


def zeros(*sizes: Dims, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of zeros. The arguments are those of `empty`, without `memory_format`.

    Examples:
        >>> ft.zeros(2, 3, dtype=ft.int64)
        tensor([[0, 0, 0],
                [0, 0, 0]])
    """
    return full(int_list(sizes, size), 0.0, **options)


def ones(*sizes: Dims, size: Sequence[int] | None = None, **options: Unpack[Options]) -> Tensor:
    """A tensor of ones. The arguments are those of `zeros`."""
    return full(int_list(sizes, size), 1.0, **options)


@public_op
def empty_like(
    input: Tensor,
    *,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
    memory_format: MemoryFormat = preserve_format,
) -> Tensor:
    """`empty` with the shape, layout, dtype and device of `input`."""
    check_layout(layout)
    result = _native.empty_like(
        input, as_dtype(dtype, input.dtype), as_device(device, input.device)
    )
    if memory_format is not preserve_format:
        result = contiguous(result, memory_format)
    return _finish(result, requires_grad)


def full_like(input: Tensor, fill_value: Operand, **options: Unpack[LikeOptions]) -> Tensor:
    """A tensor of `fill_value` with the shape, layout, dtype and device of `input`."""
    if isinstance(input, ComplexPair):
        return full(
            input.shape, fill_value, **{"dtype": input.dtype, "device": input.device} | options
        )
    return overwrite(empty_like(input, **options), fill_value)


def zeros_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """`zeros` with the shape, layout, dtype and device of `input`."""
    return full_like(input, 0, **options)


def ones_like(input: Tensor, **options: Unpack[LikeOptions]) -> Tensor:
    """`ones` with the shape, layout, dtype and device of `input`."""
    return full_like(input, 1, **options)


def _inherit(input: Tensor, options: Options) -> Options:
    dtype = as_dtype(options.get("dtype"), input.dtype)
    return options | {"dtype": dtype, "device": as_device(options.get("device"), input.device)}


def new_empty(
    input: Tensor, *sizes: Dims, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """An uninitialised tensor with this one's dtype and device. It takes `empty`'s arguments."""
    return empty(*sizes, size=size, **_inherit(input, options))


def new_zeros(
    input: Tensor, *sizes: Dims, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """Zeros with this tensor's dtype and device. The arguments are those of `zeros`."""
    return zeros(*sizes, size=size, **_inherit(input, options))


def new_ones(
    input: Tensor, *sizes: Dims, size: Sequence[int] | None = None, **options: Unpack[Options]
) -> Tensor:
    """Ones with this tensor's dtype and device. The arguments are those of `zeros`."""
    return ones(*sizes, size=size, **_inherit(input, options))


def new_full(
    input: Tensor, size: Sequence[int], fill_value: Operand, **options: Unpack[Options]
) -> Tensor:
    """`full(size, fill_value)` with this tensor's dtype and device."""
    return full(size, fill_value, **_inherit(input, options))


def new_tensor(input: Tensor, data: Any, **options: Unpack[Options]) -> Tensor:
    """A copy of `data` with this tensor's dtype and device."""
    return _from_data(data, _inherit(input, options))


def legacy_new(args: tuple[Any, ...], dtype: _native.dtype, device: DeviceLike | None) -> Tensor:
    """What `Tensor(...)` makes: zeros for sizes, and otherwise a tensor of the data."""
    if len(args) == 1 and isinstance(args[0], Size):
        args = args[0]
    elif len(args) == 1 and not isinstance(args[0], numbers.Number):
        return as_tensor(args[0], dtype, device)
    return zeros(args or (0,), dtype=dtype, device=device)


def new(input: Tensor, *args: Any, device: DeviceLike | None = None) -> Tensor:
    """`Tensor(*args)` with this tensor's dtype and device."""
    return legacy_new(args, input.dtype, as_device(device, input.device))


def arange(
    start: Operand = 0,
    end: Operand | None = None,
    step: Operand = 1,
    *,
    dtype: DTypeLike | None = None,
    layout: Layout | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """The numbers from `start` up to but without `end`, `step` apart. `arange(n)` counts from 0.

    The dtype defaults to int64 if all three are integers.

    Examples:
        >>> ft.arange(0, 10, 3)
        tensor([0, 3, 6, 9])
    """
    check_layout(layout)
    first, last, gap = map(_number, (0, start, step) if end is None else (start, end, step))
    whole = all(isinstance(number, int) for number in (first, last, gap))
    dtype = as_dtype(dtype, int64 if whole else get_default_dtype())
    if dtype is int64 and not whole:
        first, last, gap = map(_truncated, (first, last, gap))
    elif "int" in dtype.name and not whole:
        # The fractions decide how many there are, and the whole parts what they are.
        count = _native.arange(first, last, gap, float64, None).size(0)
        values = arange(count, device=device) * truncated(gap) + truncated(first)
        return _finish(values.to(dtype), requires_grad)
    return _finish(_native.arange(first, last, gap, dtype, as_device(device)), requires_grad)


def _truncated(number: Number) -> Number:
    return truncated(number) if math.isfinite(present(number)) else number


def _spaced(op: str, start: Operand, end: Operand, steps: int, options: Options) -> Tensor:
    if as_index(steps) < 0:
        raise ValueError(f"{op}: got {steps} steps, but the number cannot be negative")
    first, last, gaps = _number(start), _number(end), maximum(as_index(steps) - 1, 1)
    if not as_dtype(options.get("dtype")).is_floating_point:
        first, last = _truncated(first), _truncated(last)
    places = arange(steps, dtype=float64)
    spaced: Tensor = places * ((last - first) / gaps) + first
    return masked_fill(spaced, places == gaps, last)


def linspace(start: Operand, end: Operand, steps: int, **options: Unpack[Options]) -> Tensor:
    """`steps` evenly spaced numbers from `start` to `end`, both included."""
    return from_doubles(_spaced("linspace", start, end, steps, options), options)


def logspace(
    start: Operand, end: Operand, steps: int, base: float = 10.0, **options: Unpack[Options]
) -> Tensor:
    """`base` to the power of `linspace(start, end, steps)`."""
    return from_doubles(base ** _spaced("logspace", start, end, steps, options), options)


def eye(n: int, m: int | None = None, **options: Unpack[Options]) -> Tensor:
    """An `n` by `m` matrix with ones on the diagonal. It is square by default."""
    result = zeros(n, n if m is None else m, **options)
    rows, columns = (arange(size, device=result.device) for size in result.shape)
    result.detach().copy_(rows.unsqueeze(1) == columns)
    return result
