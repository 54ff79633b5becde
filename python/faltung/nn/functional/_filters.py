"""The weights of linear and cubic interpolation, by the distance from a sample in pixels."""

from faltung import _ops
from faltung._core.tensor import Tensor


def triangle(distance: Tensor) -> Tensor:
    return (1 - distance).clamp(min=0)


def cubic(distance: Tensor, slope: float) -> Tensor:
    """Keys' filter, which has that `slope` at a distance of 1."""
    inner = ((slope + 2) * distance - (slope + 3)) * distance.square() + 1
    far = distance.clamp(max=2)
    return _ops.where(distance < 1, inner, slope * (far - 1) * (far - 2).square())
