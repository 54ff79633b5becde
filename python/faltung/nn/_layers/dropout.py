"""Dropout layers. In `eval()` mode they pass their input on."""

from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._layers.base import Layer
from faltung.nn.functional._dropout import check_probability


class _Dropout(Layer):
    _repr_fields = ("p", "inplace")

    def __init__(self, p: float = 0.5, inplace: bool = False) -> None:
        super().__init__()
        check_probability(type(self).__name__, p)
        self.p = p
        self.inplace = inplace


class Dropout(_Dropout):
    """In training, zeroes each element with probability `p`, and scales the rest by `1 / (1 - p)`.

    In `eval()` mode it passes its input on.

    Examples:
        >>> dropout = nn.Dropout(p=0.5)
        >>> dropout(ft.ones(1000)).unique()
        tensor([0., 2.])
        >>> dropout.eval()(ft.ones(3))
        tensor([1., 1., 1.])
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout(input, self.p, self.training, self.inplace)


class Dropout1d(_Dropout):
    """`Dropout` that zeroes whole channels of `(N, C, L)` or `(C, L)` with probability `p`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout1d(input, self.p, self.training, self.inplace)


class Dropout2d(_Dropout):
    """`Dropout` that zeroes whole channels of `(N, C, H, W)` with probability `p`."""

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout2d(input, self.p, self.training, self.inplace)


class Dropout3d(_Dropout):
    """`Dropout` that zeroes whole channels of `(N, C, D, H, W)` with probability `p`.

    The batch dimension may be left out.
    """

    def forward(self, input: Tensor) -> Tensor:
        return F.dropout3d(input, self.p, self.training, self.inplace)
