"""Pooling layers. The stride of a sliding pool defaults to its kernel size."""

from collections.abc import Sequence
from typing import Any, ClassVar

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._arguments import Ints, each_axis
from faltung.nn._layers.base import Layer
from faltung.nn.functional._pooling import OutputSize, max_unpool


class _MaxPool(Layer):
    _rank: ClassVar[int]
    _repr_fields = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        dilation: Ints = 1,
        return_indices: bool = False,
        ceil_mode: bool = False,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.dilation = dilation
        self.return_indices = return_indices
        self.ceil_mode = ceil_mode

    def forward(self, input: Tensor) -> Any:
        window = self.kernel_size, self.stride, self.padding, self.dilation
        pair = _native.max_pool(self._rank, input, *window, self.ceil_mode, self.return_indices)
        return pair if self.return_indices else pair[0]


class MaxPool1d(_MaxPool):
    """The largest value in each window of `(N, C, L)` or `(C, L)`.

    The arguments and the size of the output are those of `MaxPool2d`.
    """

    _rank = 1


class MaxPool2d(_MaxPool):
    """The largest value in each window of an image.

    NaN wins over any number, and the first of equal values wins over the others. Arguments with a
    value for each axis take one number for both, or `(height, width)`.

    Args:
        kernel_size: the size of a window.
        stride: how far a window moves from one output to the next. It defaults to `kernel_size`.
        padding: how far windows may reach beyond both ends of each axis. Padding never wins.
        dilation: the distance between the elements of a window.
        return_indices: whether to return a pair of the maxima and their positions in the flattened
            image, which `MaxUnpool2d` takes.
        ceil_mode: whether to keep a last window that reaches beyond the end.

    Shape:
        - Input: `(N, C, H, W)` or `(C, H, W)`.
        - Output: `(N, C, H_out, W_out)`, where `H_out = (H + 2 * padding - dilation * (KH - 1) - 1)
          // stride + 1`, and likewise `W_out`. `ceil_mode` rounds the division up.

    Examples:
        >>> nn.MaxPool2d(2)(ft.arange(16.0).reshape(1, 4, 4))
        tensor([[[ 5.,  7.],
                 [13., 15.]]])
    """

    _rank = 2


class MaxPool3d(_MaxPool):
    """The largest value in each window of `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments and the size of the output are those of `MaxPool2d`.
    """

    _rank = 3


class _MaxUnpool(Layer):
    _rank: ClassVar[int]
    _repr_fields = ("kernel_size", "stride", "padding")

    def __init__(self, kernel_size: Ints, stride: Ints | None = None, padding: Ints = 0) -> None:
        super().__init__()
        op, stride = type(self).__name__, kernel_size if stride is None else stride
        self.kernel_size = each_axis(op, "kernel_size", kernel_size, self._rank)
        self.stride = each_axis(op, "stride", stride, self._rank)
        self.padding = each_axis(op, "padding", padding, self._rank)

    def forward(
        self, input: Tensor, indices: Tensor, output_size: Sequence[int] | None = None
    ) -> Tensor:
        window = self.kernel_size, self.stride, self.padding
        return max_unpool(self._rank, input, indices, window, output_size)


class MaxUnpool1d(_MaxUnpool):
    """Puts the maxima of `MaxPool1d` back where its indices say, among zeros.

    The arguments are those of `MaxUnpool2d`.
    """

    _rank = 1


class MaxUnpool2d(_MaxUnpool):
    """Puts the maxima of `MaxPool2d` back where its indices say, among zeros.

    Call it with the maxima and their `indices`. A stride shrinks several sizes to the same one, so
    the call may also name the `output_size`.

    Args:
        kernel_size: that of the pool.
        stride: that of the pool, which defaults to `kernel_size`.
        padding: that of the pool.
    """

    _rank = 2


class MaxUnpool3d(_MaxUnpool):
    """Puts the maxima of `MaxPool3d` back where its indices say, among zeros.

    The arguments are those of `MaxUnpool2d`.
    """

    _rank = 3


class _AvgPool(Layer):
    _rank: ClassVar[int]
    _repr_fields = ("kernel_size", "stride", "padding")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> None:
        super().__init__()
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.padding = padding
        self.ceil_mode = ceil_mode
        self.count_include_pad = count_include_pad
        self.divisor_override = divisor_override

    def forward(self, input: Tensor) -> Tensor:
        window = self.kernel_size, self.stride, self.padding, self.ceil_mode
        return _native.avg_pool(
            self._rank, input, *window, self.count_include_pad, self.divisor_override
        )


class AvgPool1d(_AvgPool):
    """The mean of each window of `(N, C, L)` or `(C, L)`.

    The arguments and the size of the output are those of `AvgPool2d`.
    """

    _rank = 1

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        padding: Ints = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
    ) -> None:
        given = {
            "kernel_size": kernel_size,
            "stride": kernel_size if stride is None else stride,
            "padding": padding,
        }
        window = [each_axis("AvgPool1d", name, value, 1) for name, value in given.items()]
        super().__init__(window[0], window[1], window[2], ceil_mode, count_include_pad)


class AvgPool2d(_AvgPool):
    """The mean of each window of `(N, C, H, W)` or `(C, H, W)`.

    Args:
        kernel_size: the size of a window.
        stride: how far a window moves from one output to the next. It defaults to `kernel_size`.
        padding: the number of zeros that are added to both ends of each axis.
        ceil_mode: whether to keep a last window that reaches beyond the end.
        count_include_pad: whether those zeros count towards the divisor.
        divisor_override: a number to divide each window's sum by, in place of its size.

    Shape:
        - Output: `(N, C, H_out, W_out)`, where `H_out = (H + 2 * padding - KH) // stride + 1`, and
          likewise `W_out`.

    Examples:
        >>> nn.AvgPool2d(2)(ft.tensor([[[1.0, 2.0], [3.0, 6.0]]]))
        tensor([[[3.]]])
    """

    _rank = 2


class AvgPool3d(_AvgPool):
    """The mean of each window of `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments and the size of the output are those of `AvgPool2d`.
    """

    _rank = 3


class _AdaptivePool(Layer):
    _repr_fields = ("output_size",)

    def __init__(self, output_size: OutputSize) -> None:
        super().__init__()
        self.output_size: Any = output_size


class AdaptiveAvgPool1d(_AdaptivePool):
    """Averages an input of any length down to `output_size`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool1d(input, self.output_size)


class AdaptiveAvgPool2d(_AdaptivePool):
    """Averages `(N, C, H, W)` or `(C, H, W)` down to a fixed size, whatever the size of the input.

    Args:
        output_size: one number or `(height, width)`, where None keeps that axis as it is. 1 gives
            global average pooling.

    Examples:
        >>> nn.AdaptiveAvgPool2d(1)(ft.randn(8, 64, 7, 5)).shape
        faltung.Size([8, 64, 1, 1])
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool2d(input, self.output_size)


class AdaptiveAvgPool3d(_AdaptivePool):
    """Averages a volume of any size down to `output_size`. With 1 it is global average pooling."""

    def forward(self, input: Tensor) -> Tensor:
        return F.adaptive_avg_pool3d(input, self.output_size)


class _AdaptiveMaxPool(_AdaptivePool):
    def __init__(self, output_size: OutputSize, return_indices: bool = False) -> None:
        super().__init__(output_size)
        self.return_indices = return_indices


class AdaptiveMaxPool1d(_AdaptiveMaxPool):
    """Max-pools an input of any length down to `output_size`.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool1d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool2d(_AdaptiveMaxPool):
    """Max-pools an input of any size down to `output_size`.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool2d(input, self.output_size, self.return_indices)


class AdaptiveMaxPool3d(_AdaptiveMaxPool):
    """Max-pools a volume of any size down to `output_size`.

    With `return_indices` the result is a pair of the maxima and their flat positions.
    """

    def forward(self, input: Tensor) -> Any:
        return F.adaptive_max_pool3d(input, self.output_size, self.return_indices)
