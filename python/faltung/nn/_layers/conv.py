"""Convolution layers."""

import math
from collections.abc import Sequence
from typing import Any, ClassVar

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung._native import conv, conv_transpose
from faltung.nn._arguments import (
    Ints,
    Padding,
    checked_int,
    each_axis,
    is_several,
    one_of,
    per_axis,
    shape_of,
)
from faltung.nn._layers.base import draw_weight_and_bias, new_parameter
from faltung.nn._module import Module
from faltung.nn.parameter import Parameter


class _ConvBase(Module):
    _rank: ClassVar[int]
    transposed: ClassVar[bool]
    _takes_stdv = True
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        dilation: Ints = 1,
        groups: int = 1,
        bias: bool = True,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        op, rank = type(self).__name__, self._rank
        self.in_channels = checked_int(op, "in_channels", in_channels, 0)
        self.out_channels = checked_int(op, "out_channels", out_channels, 0)
        self.kernel_size = per_axis(op, "kernel_size", kernel_size, rank, 1)
        self.stride = per_axis(op, "stride", stride, rank, 1)
        self.padding = self._checked_padding(padding)
        self.dilation = per_axis(op, "dilation", dilation, rank, 1)
        self.output_padding: tuple[int, ...] = (0,) * rank
        self.groups = checked_int(op, "groups", groups, 1)
        self.padding_mode = padding_mode
        modes = ("zeros",) if self.transposed else ("zeros", "reflect", "replicate", "circular")
        one_of(op, "padding_mode", padding_mode, modes)
        if in_channels % groups or out_channels % groups:
            raise ValueError(
                f"{op}: in_channels {in_channels} and out_channels {out_channels} must be "
                f"multiples of groups {groups}"
            )

        rows, columns = (in_channels, out_channels)[:: 1 if self.transposed else -1]
        shape = (rows, columns // groups, *self.kernel_size)
        self.register_parameter("weight", new_parameter(shape, device, dtype))
        self.register_parameter("bias", new_parameter((out_channels,), device, dtype, bias))
        self.reset_parameters()

    def _checked_padding(self, padding: Padding) -> Any:
        """A name, or for each axis a number or a pair."""
        op = type(self).__name__
        if not isinstance(padding, str):
            return tuple(
                per_axis(op, "padding", amount, 2, 0)
                if is_several(amount)
                else checked_int(op, "padding", amount, 0)
                for amount in each_axis(op, "padding", padding, self._rank)
            )
        if self.transposed:
            raise ValueError(f"{op}: the padding must be given in numbers, but got {padding!r}")
        one_of(op, "padding", padding, ("valid", "same", *(["causal"] if self._rank == 1 else [])))
        return padding

    def _sides(self, sizes: Sequence[int]) -> list[tuple[int, int]]:
        """The padding before and after each axis, for an input of these spatial sizes."""
        if not isinstance(self.padding, str):
            amounts = self._checked_padding(self.padding)
            return [(a, a) if isinstance(a, int) else a for a in amounts]
        sides = []
        for size, stride, reach in zip(sizes, self.stride, self._reaches(), strict=True):
            total = max(reach - (size - 1) % stride, 0)
            named = {"same": (total // 2, total - total // 2), "causal": (reach, 0)}
            sides.append(named.get(self.padding, (0, 0)))
        return sides

    def _reaches(self) -> list[int]:
        return [(k - 1) * d for k, d in zip(self.kernel_size, self.dilation, strict=True)]

    def _spatial_sizes(self, input: Tensor) -> tuple[int, ...]:
        return shape_of(type(self).__name__, input, self._rank + 1, self._rank + 2)[-self._rank :]

    def reset_parameters(self) -> None:
        """Draws new initial values."""
        draw_weight_and_bias(self)

    def _multiply_adds(self, input: Tensor, output: Tensor) -> int:
        return (input if self.transposed else output).numel() * math.prod(self.weight._shape[1:])

    def extra_repr(self) -> str:
        zeros, ones = (0,) * self._rank, (1,) * self._rank
        settings = {
            "kernel_size": (self.kernel_size, None),
            "stride": (self.stride, None),
            "padding": (self.padding, zeros),
            "dilation": (self.dilation, ones),
            "output_padding": (self.output_padding, zeros),
            "groups": (self.groups, 1),
            "bias": (self.bias is not None, True),
            "padding_mode": (self.padding_mode, "zeros"),
        }
        shown = [f"{name}={value}" for name, (value, usual) in settings.items() if value != usual]
        return ", ".join([str(self.in_channels), str(self.out_channels), *shown])


class _Conv(_ConvBase):
    transposed = False
    max_norm_dims = (0, 1)

    def forward(self, input: Tensor) -> Tensor:
        return self._conv_forward(input, self.weight, self.bias)

    def _conv_forward(self, input: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
        if self.padding_mode == "zeros":
            return conv(
                self._rank,
                input,
                weight,
                bias,
                self.stride,
                self.padding,
                self.dilation,
                self.groups,
            )
        sides = self._sides(self._spatial_sizes(input))
        if any(map(any, sides)):
            input = _native.pad_with(input, sides, self.padding_mode)
        # A causal layer promises that each output depends on its own window alone.
        previous = _native.set_conv_algorithm("direct") if self.padding == "causal" else None
        try:
            return conv(self._rank, input, weight, bias, self.stride, 0, self.dilation, self.groups)
        finally:
            if previous is not None:
                _native.set_conv_algorithm(previous)


class Conv1d(_Conv):
    """A convolution along sequences, with learned filters.

    The arguments are those of `Conv2d`, for one axis. Only `padding` has more to offer.

    Args:
        padding: how much is added to both ends, `[(before, after)]`, `"valid"` for none, or
            `"same"` for `ceil(L / stride)` outputs. `"causal"` pads only the start, so that no
            output depends on a later input.

    Shape:
        - Input: `(N, in_channels, L)`. The batch dimension `N` may be left out.
        - Output: `(N, out_channels, L_out)`, where `L_out = (L + 2 * padding - dilation *
          (kernel_size - 1) - 1) // stride + 1`.
        - Weight: `(out_channels, in_channels / groups, kernel_size)`.

    Examples:
        >>> conv = nn.Conv1d(2, 8, kernel_size=3, dilation=4, padding="causal")
        >>> conv(ft.randn(1, 2, 100)).shape
        faltung.Size([1, 8, 100])
    """

    _rank = 1


class Conv2d(_Conv):
    """A convolution over images, with learned filters.

    Each output channel is the sum, over the input channels of its group, of a filter that slides
    over the image without being flipped. Arguments with a value for each axis take one number for
    both, or `(height, width)`.

    Args:
        in_channels: the number of channels of the input.
        out_channels: the number of filters, each of which makes one channel of the output.
        kernel_size: the size of a filter.
        stride: how far a filter moves from one output to the next.
        padding: how much is added to both ends of each axis. `[(top, bottom), (left, right)]` pads
            the ends differently, `"valid"` adds nothing, and `"same"` adds what gives
            `ceil(size / stride)` outputs.
        dilation: the distance between neighbouring taps of a filter.
        groups: splits the channels into this many groups, each with filters of its own. It must
            divide both channel counts. With `groups=in_channels` the convolution is depthwise.
        bias: whether to add a learned number to each output channel.
        padding_mode: what the padding holds. It is `"zeros"`, `"reflect"` (a mirror image),
            `"replicate"` (the edge) or `"circular"` (the other end).
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Attributes:
        weight: the filters, `(out_channels, in_channels / groups, KH, KW)`. They start uniform
            within `1 / sqrt(fan_in)` of zero, where `fan_in` is the size of one filter.
        bias: `(out_channels,)`, drawn like the weight, or None.

    Shape:
        - Input: `(N, in_channels, H, W)`. The batch dimension `N` may be left out.
        - Output: `(N, out_channels, H_out, W_out)`, where `H_out = (H + 2 * padding - dilation *
          (KH - 1) - 1) // stride + 1`, and likewise `W_out`.

    Examples:
        >>> conv = nn.Conv2d(3, 16, kernel_size=3, stride=2, padding=1)
        >>> conv(ft.randn(8, 3, 32, 32)).shape
        faltung.Size([8, 16, 16, 16])
    """

    _rank = 2


class Conv3d(_Conv):
    """A convolution through volumes or video, with learned filters.

    The arguments are those of `Conv2d`. Those with a value for each axis take one number, or
    `(depth, height, width)`.

    Shape:
        - Input: `(N, in_channels, D, H, W)`. The batch dimension `N` may be left out.
        - Output: `(N, out_channels, D_out, H_out, W_out)`, with each size as for `Conv2d`.
        - Weight: `(out_channels, in_channels / groups, KD, KH, KW)`.

    Examples:
        >>> nn.Conv3d(1, 4, 3, stride=(1, 2, 2), padding=1)(ft.randn(2, 1, 8, 16, 16)).shape
        faltung.Size([2, 4, 8, 8, 8])
    """

    _rank = 3


class _ConvTranspose(_ConvBase):
    transposed = True
    max_norm_dims = (1, 0)

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Padding = 0,
        output_padding: Ints = 0,
        groups: int = 1,
        bias: bool = True,
        dilation: Ints = 1,
        padding_mode: str = "zeros",
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        geometry = kernel_size, stride, padding, dilation
        super().__init__(
            in_channels, out_channels, *geometry, groups, bias, padding_mode, device, dtype
        )
        op = type(self).__name__
        self.output_padding = per_axis(op, "output_padding", output_padding, self._rank, 0)

    def forward(self, input: Tensor, output_size: Sequence[int] | None = None) -> Tensor:
        """Applies the layer. `output_size` asks for a size, in place of `output_padding`."""
        extra = self.output_padding if output_size is None else self._extra(input, output_size)
        geometry = self.stride, self.padding, extra, self.dilation
        return conv_transpose(self._rank, input, self.weight, self.bias, *geometry, self.groups)

    def _extra(self, input: Tensor, output_size: Sequence[int]) -> tuple[int, ...]:
        op, sizes = type(self).__name__, self._spatial_sizes(input)
        if len(output_size) not in (self._rank, input.ndim):
            raise ValueError(
                f"{op}: output_size must have {self._rank} or {input.ndim} entries, "
                f"but got {tuple(output_size)}"
            )
        axes = zip(sizes, self.stride, self._reaches(), self._sides(sizes), strict=True)
        least = tuple((n - 1) * stride + reach + 1 - sum(side) for n, stride, reach, side in axes)
        most = tuple(n + stride - 1 for n, stride in zip(least, self.stride, strict=True))
        wanted = tuple(output_size)[-self._rank :]
        if not all(low <= n <= high for low, n, high in zip(least, wanted, most, strict=True)):
            raise ValueError(
                f"{op}: an input of size {sizes} gives outputs from {least} to {most}, not {wanted}"
            )
        return tuple(n - low for n, low in zip(wanted, least, strict=True))


class ConvTranspose1d(_ConvTranspose):
    """A transposed convolution along `(N, C, L)` or `(C, L)`, which lengthens it by its stride.

    The arguments and the size of the output are those of `ConvTranspose2d`, for one axis.
    """

    _rank = 1


class ConvTranspose2d(_ConvTranspose):
    """A transposed convolution over images, which enlarges them by its stride.

    Each input pixel adds a scaled copy of a filter to the output. That is the gradient of `Conv2d`
    with the same settings. Arguments with a value for each axis take one number for both, or
    `(height, width)`.

    Args:
        in_channels: the number of channels of the input.
        out_channels: the number of channels of the output.
        kernel_size: the size of a filter.
        stride: how far apart the copies of neighbouring input pixels land.
        padding: how much is cut from both ends of each axis of the output.
        output_padding: how much is added to the bottom and the right of the output. With a stride,
            `Conv2d` shrinks several sizes to the same one, and this chooses among them.
        groups: splits the channels into this many groups, each with filters of its own. It must
            divide both channel counts. With `groups=in_channels` the convolution is depthwise.
        bias: whether to add a learned number to each output channel.
        dilation: the distance between neighbouring taps of a filter.
        padding_mode: must be `"zeros"`.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Shape:
        - Input: `(N, in_channels, H, W)`. The batch dimension `N` may be left out.
        - Output: `(N, out_channels, H_out, W_out)`, where `H_out = (H - 1) * stride - 2 * padding +
          dilation * (KH - 1) + output_padding + 1`, and likewise `W_out`.
        - Weight: `(in_channels, out_channels / groups, KH, KW)`.

    Examples:
        >>> up = nn.ConvTranspose2d(16, 8, kernel_size=4, stride=2, padding=1)
        >>> up(ft.randn(1, 16, 7, 7)).shape
        faltung.Size([1, 8, 14, 14])
    """

    _rank = 2


class ConvTranspose3d(_ConvTranspose):
    """A transposed convolution through `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments and the size of the output are those of `ConvTranspose2d`, for three axes.
    """

    _rank = 3
