"""Dropout of elements and of whole channels."""

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn._arguments import shape_of


def check_probability(op: str, p: float) -> None:
    if not 0 <= p <= 1:
        raise ValueError(f"{op}: the probability must be from 0 to 1, but got {p}")


def dropout(input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False) -> Tensor:
    """Zeroes each element with probability `p` and scales the rest by `1 / (1 - p)`.

    Without `training` it returns the input as it is.
    """
    check_probability("dropout", p)
    if not training or p == 0:
        return input
    output = _native.dropout(input, p)
    return input.copy_(output) if inplace else output


def _drop_channels(
    op: str, input: Tensor, leading: int, p: float, training: bool, inplace: bool
) -> Tensor:
    check_probability(op, p)
    if not training or p == 0:
        return input
    shape = (*input._shape[:leading], *[1] * (input.ndim - leading))
    mask = _native.dropout(_native.full(shape, 1, input.dtype, input.device), p)
    return input.mul_(mask) if inplace else input * mask


def dropout1d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of `(N, C, L)` or `(C, L)`.

    The arguments are those of `dropout`.
    """
    leading = len(shape_of("dropout1d", input, 2, 3)) - 1
    return _drop_channels("dropout1d", input, leading, p, training, inplace)


def dropout2d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels. The first two dimensions are always batch and channels.

    The arguments are those of `dropout`.
    """
    shape_of("dropout2d", input, 2, 3, 4)
    return _drop_channels("dropout2d", input, 2, p, training, inplace)


def dropout3d(
    input: Tensor, p: float = 0.5, training: bool = True, inplace: bool = False
) -> Tensor:
    """Dropout of whole channels of `(N, C, D, H, W)` or `(C, D, H, W)`.

    The arguments are those of `dropout`.
    """
    leading = len(shape_of("dropout3d", input, 4, 5)) - 3
    return _drop_channels("dropout3d", input, leading, p, training, inplace)
