"""The weights of linear and cubic interpolation, by the distance from a sample in pixels."""

from faltung import _ops
from faltung._core.tensor import Tensor


def triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' filter, which has that `slope` at a distance of 1."""
    outer = cubic_outer(distance.clamp(max=2), slope)
    return _ops.where(distance < 1, cubic_inner(distance, slope), outer)


def cubic_inner(distance: Tensor, slope: float) -> Tensor:
    """`cubic` for distances up to 1."""
    return ((slope + 2) * distance - (slope + 3)) * distance.square() + 1


def cubic_outer(distance: Tensor, slope: float) -> Tensor:
    """`cubic` for distances from 1 to 2."""
    return slope * (distance - 1) * (distance - 2).square()
