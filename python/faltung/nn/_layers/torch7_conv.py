"""Torch7's convolution layers. Their arguments give width before height; tensors do the reverse."""

import math
from typing import ClassVar

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import init
from faltung.nn._arguments import checked_int, shape_of
from faltung.nn._layers.base import Layer, new_parameter
from faltung.nn.functional._deepnet import local_conv2d
from faltung.nn.parameter import Parameter


class _Filters(Layer):
    _takes_stdv = True
    # The first of the weight's dimensions that one output sums over.
    _fan_in_from: ClassVar[int] = 1
    weight: Parameter
    bias: Parameter | None

    def __init__(self, **sizes: int) -> None:
        super().__init__()
        for name, size in sizes.items():
            least = 0 if name.startswith("pad") else 1
            setattr(self, name, checked_int(type(self).__name__, name, size, least))

    def _create(
        self,
        weight: tuple[int, ...],
        bias: tuple[int, ...],
        device: DeviceLike | None,
        dtype: _native.dtype | None,
    ) -> None:
        self.register_parameter("weight", new_parameter(weight, device, dtype))
        self.register_parameter("bias", new_parameter(bias, device, dtype))
        self.reset()

    def _fan_in(self) -> int:
        return math.prod(self.weight._shape[self._fan_in_from :])

    def reset_parameters(self) -> None:
        """The same as `reset()`."""
        bound = 1 / math.sqrt(self._fan_in())
        for parameter in self.parameters(recurse=False):
            init.uniform_(parameter, -bound, bound)

    def _multiply_adds(self, input: Tensor, output: Tensor) -> int:
        return output.numel() * self._fan_in()


class TemporalConvolution(_Filters):
    """Torch7's convolution along a sequence of frames, without padding.

    Args:
        input_frame_size: the number of features `I` of an input frame.
        output_frame_size: the number of features `O` of an output frame.
        kw: the number of frames in a window.
        dw: the stride, in frames.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Shape:
        - Input: `(N, T, I)` or `(T, I)`.
        - Output: `(N, (T - kw) // dw + 1, O)`.
        - Weight: `(O, kw * I)`. Each row lists its window frame by frame.
    """

    _repr_fields = ("input_frame_size", "output_frame_size", "kw", "dw")

    def __init__(
        self,
        input_frame_size: int,
        output_frame_size: int,
        kw: int,
        dw: int = 1,
        *,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__(
            input_frame_size=input_frame_size, output_frame_size=output_frame_size, kw=kw, dw=dw
        )
        self._create(
            (output_frame_size, kw * input_frame_size), (output_frame_size,), device, dtype
        )

    def forward(self, input: Tensor) -> Tensor:
        shape, kw = shape_of("TemporalConvolution", input, 2, 3), self.kw
        if shape[-1] != self.input_frame_size or shape[-2] < kw:
            raise ValueError(
                f"TemporalConvolution: expected at least {kw} frames of size "
                f"{self.input_frame_size}, as (T, I) or (N, T, I), but got shape {shape}"
            )
        # Frames of features are channels last, as the kernels want them: all of these are views.
        weight = _native.transpose(_native.reshape(self.weight, (-1, kw, shape[-1])), 1, 2)
        output = _native.conv(
            1, _native.transpose(input, -1, -2), weight, self.bias, self.dw, 0, 1, 1
        )
        return _native.transpose(output, -1, -2)


class SpatialConvolutionFast(_Filters):
    """A convolution over `(C, H, W)` or `(N, C, H, W)`, without padding.

    Each row of the weight `(O, C * kh * kw)` lists its window channel by channel. The arguments are
    those of `SpatialConvolution`.
    """

    _repr_fields: ClassVar[tuple[str, ...]] = (
        "n_input_plane",
        "n_output_plane",
        "kw",
        "kh",
        "dw",
        "dh",
    )
    # Torch7's SpatialConvolutionMM has the same weight, and padding.
    pad_w = pad_h = 0

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        kw: int,
        kh: int,
        dw: int = 1,
        dh: int = 1,
        *,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__(
            n_input_plane=n_input_plane, n_output_plane=n_output_plane, kw=kw, kh=kh, dw=dw, dh=dh
        )
        self._create((n_output_plane, n_input_plane * kh * kw), (n_output_plane,), device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        weight = _native.reshape(self.weight, (-1, self.n_input_plane, self.kh, self.kw))
        window = (self.dh, self.dw), (self.pad_h, self.pad_w)
        return _native.conv(2, input, weight, self.bias, *window, 1, 1)


class SpatialConvolution(_Filters):
    """Torch7's convolution over `(C, H, W)` or `(N, C, H, W)`, with a weight `(O, C, kh, kw)`.

    Args:
        n_input_plane: the number of input channels `C`.
        n_output_plane: the number of output channels `O`.
        kw: the width of a filter.
        kh: the height of a filter.
        dw: the stride along the width.
        dh: the stride along the height.
        pad_w: the number of zeros that are added to the left and to the right.
        pad_h: the number of zeros that are added above and below. It defaults to `pad_w`.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
    """

    _repr_fields = (*SpatialConvolutionFast._repr_fields, "pad_w", "pad_h")

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        kw: int,
        kh: int,
        dw: int = 1,
        dh: int = 1,
        pad_w: int = 0,
        pad_h: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        pad_h = pad_w if pad_h is None else pad_h
        sizes = n_input_plane, n_output_plane, kw, kh, dw, dh, pad_w, pad_h
        super().__init__(**dict(zip(SpatialConvolution._repr_fields, sizes, strict=True)))
        self._create((n_output_plane, n_input_plane, kh, kw), (n_output_plane,), device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        window = (self.dh, self.dw), (self.pad_h, self.pad_w)
        return _native.conv(2, input, self.weight, self.bias, *window, 1, 1)


class SpatialConvolutionLocal(_Filters):
    """A convolution with filters and biases of its own at each output position.

    The input must be `ih` high and `iw` wide. The other arguments are those of
    `SpatialConvolution`. For an output of `oh` by `ow`, the weight is `(oh, ow, O, C, kh, kw)` and
    the bias is `(O, oh, ow)`.
    """

    _repr_fields = (
        *SpatialConvolution._repr_fields[:2],
        "iw",
        "ih",
        *SpatialConvolution._repr_fields[2:],
    )
    _fan_in_from = 3

    def __init__(
        self,
        n_input_plane: int,
        n_output_plane: int,
        iw: int,
        ih: int,
        kw: int,
        kh: int,
        dw: int = 1,
        dh: int = 1,
        pad_w: int = 0,
        pad_h: int | None = None,
        *,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        pad_h = pad_w if pad_h is None else pad_h
        sizes = n_input_plane, n_output_plane, iw, ih, kw, kh, dw, dh, pad_w, pad_h
        super().__init__(**dict(zip(SpatialConvolutionLocal._repr_fields, sizes, strict=True)))
        self.oh, self.ow = (ih + 2 * pad_h - kh) // dh + 1, (iw + 2 * pad_w - kw) // dw + 1
        if min(self.oh, self.ow) < 1:
            raise ValueError(
                f"SpatialConvolutionLocal: a kernel {kw} wide and {kh} high does not fit an input "
                f"{iw + 2 * pad_w} wide and {ih + 2 * pad_h} high with its padding"
            )
        weight = self.oh, self.ow, n_output_plane, n_input_plane, kh, kw
        self._create(weight, (n_output_plane, self.oh, self.ow), device, dtype)

    def forward(self, input: Tensor) -> Tensor:
        shape = shape_of("SpatialConvolutionLocal", input, 3, 4)
        if shape[-3:] != (expected := (self.n_input_plane, self.ih, self.iw)):
            raise ValueError(
                f"SpatialConvolutionLocal: expected samples of shape {expected}, but got {shape}"
            )
        window = (self.dh, self.dw), (self.pad_h, self.pad_w)
        return local_conv2d(input, self.weight, self.bias, *window)
