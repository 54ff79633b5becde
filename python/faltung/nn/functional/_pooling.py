"""Max and average pooling, over sliding or adaptive windows."""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn._arguments import Ints, each_axis, per_axis, shape_of

# None keeps the size of that axis.
OutputSize: TypeAlias = int | Sequence[int | None] | None

# The max pools return a tensor, or with `return_indices` a pair, so their result is typed `Any`.


def max_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `(N, C, L)` or `(C, L)`.

    The arguments and the size of the output are those of `nn.MaxPool2d`.
    """
    pair = _native.max_pool(
        1, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )
    return pair if return_indices else pair[0]


def max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `(N, C, H, W)` or `(C, H, W)`.

    The arguments and the size of the output are those of `nn.MaxPool2d`.
    """
    pair = _native.max_pool(
        2, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )
    return pair if return_indices else pair[0]


def max_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    dilation: Ints = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments and the size of the output are those of `nn.MaxPool2d`.
    """
    pair = _native.max_pool(
        3, input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
    )
    return pair if return_indices else pair[0]


def avg_pool1d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Tensor:
    """The mean of each window of `(N, C, L)` or `(C, L)`.

    The arguments and the size of the output are those of `nn.AvgPool2d`.
    """
    return _native.avg_pool(
        1, input, kernel_size, stride, padding, ceil_mode, count_include_pad, None
    )


def avg_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `(N, C, H, W)` or `(C, H, W)`.

    The arguments and the size of the output are those of `nn.AvgPool2d`.
    """
    return _native.avg_pool(
        2, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def avg_pool3d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Tensor:
    """The mean of each window of `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments and the size of the output are those of `nn.AvgPool2d`.
    """
    return _native.avg_pool(
        3, input, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override
    )


def _grid_size(op: str, rank: int, input: Tensor, output_size: OutputSize) -> Ints:
    if isinstance(output_size, int):
        return output_size
    wanted = each_axis(op, "output_size", output_size, rank)
    sizes = shape_of(op, input, rank + 1, rank + 2)[-rank:]
    return [size if new is None else new for new, size in zip(wanted, sizes, strict=True)]


def adaptive_max_pool1d(input: Tensor, output_size: Ints, return_indices: bool = False) -> Any:
    """The maxima of `output_size` windows spread evenly along the input.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """
    pair = _native.adaptive_max_pool(1, input, output_size, return_indices)
    return pair if return_indices else pair[0]


def adaptive_max_pool2d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maxima of a grid of `output_size` windows spread evenly over the input.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """
    size = _grid_size("adaptive_max_pool2d", 2, input, output_size)
    pair = _native.adaptive_max_pool(2, input, size, return_indices)
    return pair if return_indices else pair[0]


def adaptive_max_pool3d(
    input: Tensor, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """The maxima of a grid of `output_size` windows spread evenly through the volume.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """
    size = _grid_size("adaptive_max_pool3d", 3, input, output_size)
    pair = _native.adaptive_max_pool(3, input, size, return_indices)
    return pair if return_indices else pair[0]


def adaptive_avg_pool1d(input: Tensor, output_size: Ints) -> Tensor:
    """The means of `output_size` windows spread evenly along the input."""
    return _native.adaptive_avg_pool(1, input, output_size)


def adaptive_avg_pool2d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of a grid of `output_size` windows spread evenly over the input."""
    return _native.adaptive_avg_pool(
        2, input, _grid_size("adaptive_avg_pool2d", 2, input, output_size)
    )


def adaptive_avg_pool3d(input: Tensor, output_size: OutputSize) -> Tensor:
    """The means of a grid of `output_size` windows spread evenly through the volume."""
    return _native.adaptive_avg_pool(
        3, input, _grid_size("adaptive_avg_pool3d", 3, input, output_size)
    )


def max_unpool(
    rank: int,
    input: Tensor,
    indices: Tensor,
    window: tuple[Ints, Ints | None, Ints],
    output_size: Sequence[int] | None,
) -> Tensor:
    op, (kernel, stride, padding) = f"max_unpool{rank}d", window
    if shape_of(op, input, rank + 1, rank + 2) != shape_of(op, indices):
        raise ValueError(f"{op}: input {input._shape} and indices {indices._shape} do not match")
    strides = per_axis(op, "stride", kernel if stride is None else stride, rank, 1)
    axes = per_axis(op, "kernel_size", kernel, rank, 1), per_axis(op, "padding", padding, rank, 0)
    sizes = [
        (count - 1) * step + taps - 2 * side
        for count, step, taps, side in zip(input.shape[-rank:], strides, *axes, strict=True)
    ]
    if output_size is not None:
        usual, sizes = sizes, list(output_size[-rank:])
        if len(output_size) not in (rank, input.ndim) or any(
            abs(size - near) >= step for size, near, step in zip(sizes, usual, strides, strict=True)
        ):
            raise ValueError(
                f"{op}: output_size {tuple(output_size)} must differ by less than the stride from "
                f"the default size {usual}"
            )
    zeros = input.new_zeros(*input.shape[:-rank], math.prod(sizes))
    places, values = indices.flatten(-rank), input.flatten(-rank)
    output = zeros.scatter(-1, places, values.detach())
    if values.requires_grad:
        # Windows that overlap can share a maximum. PyTorch gives each of them its whole gradient.
        output = output.scatter_add(-1, places, (values - values.detach()).nan_to_num())
    return output.unflatten(-1, sizes)


def max_unpool1d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts the maxima of `max_pool1d` back where its `indices` say, among zeros.

    The arguments are those of `nn.MaxUnpool2d`.
    """
    return max_unpool(1, input, indices, (kernel_size, stride, padding), output_size)


def max_unpool2d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts the maxima of `max_pool2d` back where its `indices` say, among zeros.

    The arguments are those of `nn.MaxUnpool2d`.
    """
    return max_unpool(2, input, indices, (kernel_size, stride, padding), output_size)


def max_unpool3d(
    input: Tensor,
    indices: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    padding: Ints = 0,
    output_size: Sequence[int] | None = None,
) -> Tensor:
    """Puts the maxima of `max_pool3d` back where its `indices` say, among zeros.

    The arguments are those of `nn.MaxUnpool2d`.
    """
    return max_unpool(3, input, indices, (kernel_size, stride, padding), output_size)
