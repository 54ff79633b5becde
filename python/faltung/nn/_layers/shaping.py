"""Layers that reshape, resize or pad."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._arguments import Ints, checked_int
from faltung.nn._layers.base import Layer


class Identity(Layer):
    """Passes its input on. It ignores `args` and `kwargs`, so it can stand in for any layer."""

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__()

    def forward(self, input: Any) -> Any:
        return input


class Flatten(Layer):
    """Merges the dimensions from `start_dim` to `end_dim`: by default, all but the batch.

    Examples:
        >>> nn.Flatten()(ft.randn(8, 3, 4, 4)).shape
        faltung.Size([8, 48])
    """

    _repr_fields = ("start_dim", "end_dim")

    def __init__(self, start_dim: int = 1, end_dim: int = -1) -> None:
        super().__init__()
        self.start_dim = start_dim
        self.end_dim = end_dim

    def forward(self, input: Tensor) -> Tensor:
        return _native.flatten(input, self.start_dim, self.end_dim)


class Unflatten(Layer):
    """Splits dimension `dim` into `unflattened_size`."""

    _repr_fields = ("dim", "unflattened_size")

    def __init__(self, dim: int, unflattened_size: Sequence[int]) -> None:
        super().__init__()
        self.dim = dim
        self.unflattened_size = unflattened_size

    def forward(self, input: Tensor) -> Tensor:
        return _ops.unflatten(input, self.dim, self.unflattened_size)


class ChannelShuffle(Layer):
    """Interleaves `groups` equal runs of the channels of `(N, C, ...)`."""

    _repr_fields = ("groups",)

    def __init__(self, groups: int) -> None:
        super().__init__()
        self.groups = groups

    def forward(self, input: Tensor) -> Tensor:
        return F.channel_shuffle(input, self.groups)


class PixelShuffle(Layer):
    """Turns `(..., C * r * r, H, W)` into `(..., C, H * r, W * r)`. `r` is `upscale_factor`."""

    _repr_fields = ("upscale_factor",)

    def __init__(self, upscale_factor: int) -> None:
        super().__init__()
        self.upscale_factor = upscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_shuffle(input, self.upscale_factor)


class PixelUnshuffle(Layer):
    """Turns `(..., C, H * r, W * r)` into `(..., C * r * r, H, W)`. `r` is `downscale_factor`."""

    _repr_fields = ("downscale_factor",)

    def __init__(self, downscale_factor: int) -> None:
        super().__init__()
        self.downscale_factor = downscale_factor

    def forward(self, input: Tensor) -> Tensor:
        return F.pixel_unshuffle(input, self.downscale_factor)


Scale = float | Sequence[float] | None


class Upsample(Layer):
    """Resizes `(N, C, L)`, `(N, C, H, W)` or `(N, C, D, H, W)` along its spatial axes.

    Args:
        size: the new size, as one number or one for each axis. Give either this or `scale_factor`.
        scale_factor: the factor on the size, as one number or one for each axis. The new size is
            rounded down.
        mode: `"nearest"`, `"nearest-exact"` or `"area"` for any input, `"linear"` for one axis,
            `"bilinear"` or `"bicubic"` for two, and `"trilinear"` for three.
        align_corners: for the linear and cubic modes, whether the centres of the old and new corner
            pixels coincide. Otherwise their outer edges do.
        recompute_scale_factor: whether pixels are placed by the ratio of the rounded sizes, instead
            of by `scale_factor` itself.

    Examples:
        >>> nn.Upsample(scale_factor=2, mode="bilinear")(ft.randn(1, 3, 8, 8)).shape
        faltung.Size([1, 3, 16, 16])
    """

    def __init__(
        self,
        size: Ints | None = None,
        scale_factor: Scale = None,
        mode: str = "nearest",
        align_corners: bool | None = None,
        recompute_scale_factor: bool | None = None,
    ) -> None:
        super().__init__()
        self.size = size
        self.scale_factor: Scale = None
        if isinstance(scale_factor, Iterable):
            self.scale_factor = tuple(map(float, scale_factor))
        elif scale_factor is not None:
            self.scale_factor = float(scale_factor)
        self.mode = mode
        self.align_corners = align_corners
        self.recompute_scale_factor = recompute_scale_factor

    def forward(self, input: Tensor) -> Tensor:
        settings = self.mode, self.align_corners, self.recompute_scale_factor
        return F.interpolate(input, self.size, self.scale_factor, *settings)

    def extra_repr(self) -> str:
        name = "size" if self.scale_factor is None else "scale_factor"
        return f"{name}={getattr(self, name)!r}, mode={self.mode!r}"


class UpsamplingNearest2d(Upsample):
    """`Upsample` to `size` or by `scale_factor`, with `mode="nearest"`."""

    def __init__(self, size: Ints | None = None, scale_factor: Scale = None) -> None:
        super().__init__(size, scale_factor, "nearest")


class UpsamplingBilinear2d(Upsample):
    """`Upsample` to `size` or by `scale_factor`, bilinear and with `align_corners=True`."""

    def __init__(self, size: Ints | None = None, scale_factor: Scale = None) -> None:
        super().__init__(size, scale_factor, "bilinear", True)


class _Pad(Layer):
    _rank: ClassVar[int]
    _mode: ClassVar[str] = "constant"
    value = 0.0

    def __init__(self, padding: Ints) -> None:
        super().__init__()
        amounts = padding if isinstance(padding, Iterable) else [padding] * 2 * self._rank
        self.padding = tuple(
            checked_int(type(self).__name__, "padding", amount) for amount in amounts
        )

    def forward(self, input: Tensor) -> Tensor:
        return F.pad(input, self.padding, self._mode, self.value)

    def extra_repr(self) -> str:
        return str(self.padding)


class _ConstantPad(_Pad):
    def __init__(self, padding: Ints, value: float) -> None:
        super().__init__(padding)
        self.value = value

    def extra_repr(self) -> str:
        return f"padding={self.padding}, value={self.value}"


class ZeroPad1d(_Pad):
    """Pads the input with zeros. `padding` is one amount, or `(left, right)`."""

    _rank = 1


class ZeroPad2d(_Pad):
    """Pads the input with zeros. `padding` is one amount, or `(left, right, top, bottom)`."""

    _rank = 2


class ZeroPad3d(_Pad):
    """Pads the input with zeros.

    `padding` is one amount, or `(left, right, top, bottom, front, back)`.
    """

    _rank = 3


class ConstantPad1d(_ConstantPad):
    """Pads the input with `value`. `padding` is one amount, or `(left, right)`."""

    _rank = 1


class ConstantPad2d(_ConstantPad):
    """Pads the input with `value`. `padding` is one amount, or `(left, right, top, bottom)`."""

    _rank = 2


class ConstantPad3d(_ConstantPad):
    """Pads the input with `value`.

    `padding` is one amount, or `(left, right, top, bottom, front, back)`.
    """

    _rank = 3


class ReflectionPad1d(_Pad):
    """Pads the input with its mirror image. `padding` is one amount, or `(left, right)`."""

    _rank = 1
    _mode = "reflect"


class ReflectionPad2d(_Pad):
    """Pads the input with its mirror image.

    `padding` is one amount, or `(left, right, top, bottom)`.
    """

    _rank = 2
    _mode = "reflect"


class ReflectionPad3d(_Pad):
    """Pads the input with its mirror image.

    `padding` is one amount, or `(left, right, top, bottom, front, back)`.
    """

    _rank = 3
    _mode = "reflect"


class ReplicationPad1d(_Pad):
    """Pads the input by repeating its edge. `padding` is one amount, or `(left, right)`."""

    _rank = 1
    _mode = "replicate"


class ReplicationPad2d(_Pad):
    """Pads the input by repeating its edge.

    `padding` is one amount, or `(left, right, top, bottom)`.
    """

    _rank = 2
    _mode = "replicate"


class ReplicationPad3d(_Pad):
    """Pads the input by repeating its edge.

    `padding` is one amount, or `(left, right, top, bottom, front, back)`.
    """

    _rank = 3
    _mode = "replicate"


class CircularPad1d(_Pad):
    """Pads the input with its other end. `padding` is one amount, or `(left, right)`."""

    _rank = 1
    _mode = "circular"


class CircularPad2d(_Pad):
    """Pads the input with its other end.

    `padding` is one amount, or `(left, right, top, bottom)`.
    """

    _rank = 2
    _mode = "circular"


class CircularPad3d(_Pad):
    """Pads the input with its other end.

    `padding` is one amount, or `(left, right, top, bottom, front, back)`.
    """

    _rank = 3
    _mode = "circular"
