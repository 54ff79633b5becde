"""`unfold` and `fold` as layers."""

from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._arguments import Ints
from faltung.nn._layers.base import Layer

_WINDOW = ("kernel_size", "dilation", "padding", "stride")


class _Windows(Layer):
    def __init__(
        self, kernel_size: Ints, dilation: Ints = 1, padding: Ints = 0, stride: Ints = 1
    ) -> None:
        super().__init__()
        vars(self).update(zip(_WINDOW, (kernel_size, dilation, padding, stride), strict=True))


class Unfold(_Windows):
    """The `L` sliding windows of `(N, C, H, W)` as the columns of `(N, C * KH * KW, L)`.

    Each argument is one number for both axes, or `(height, width)`.

    Args:
        kernel_size: the size `(KH, KW)` of a window.
        dilation: the distance between the elements of a window.
        padding: the number of zeros that are added to both ends of each axis.
        stride: how far apart the windows are.
    """

    _repr_fields = _WINDOW

    def forward(self, input: Tensor) -> Tensor:
        return F.unfold(input, self.kernel_size, self.dilation, self.padding, self.stride)


class Fold(_Windows):
    """Adds the columns of `(N, C * KH * KW, L)` into the windows of `(N, C, *output_size)`.

    Where windows overlap, their values add up. The other arguments are those of `Unfold`.
    """

    _repr_fields = ("output_size", *_WINDOW)

    def __init__(
        self,
        output_size: Ints,
        kernel_size: Ints,
        dilation: Ints = 1,
        padding: Ints = 0,
        stride: Ints = 1,
    ) -> None:
        super().__init__(kernel_size, dilation, padding, stride)
        self.output_size = output_size

    def forward(self, input: Tensor) -> Tensor:
        return F.fold(input, *(getattr(self, name) for name in self._repr_fields))
