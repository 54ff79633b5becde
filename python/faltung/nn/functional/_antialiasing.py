"""Resizing with a filter that widens as the picture shrinks, so that every pixel counts."""

import math
from collections.abc import Callable, Sequence

from faltung import _ops
from faltung._core.precision import computed_in_float32
from faltung._core.sizes import maximum
from faltung._core.tensor import Tensor
from faltung._core.types import float64
from faltung.nn.functional._filters import cubic, triangle

# Each with how far it reaches to either side. The cubic's slope is Pillow's, and not the -0.75 that
# `interpolate` has without antialiasing.
FILTERS: dict[str, tuple[Callable[[Tensor], Tensor], int]] = {
    "bilinear": (triangle, 1),
    "bicubic": (lambda distance: cubic(distance, -0.5), 2),
}


@computed_in_float32
def antialiased(input: Tensor, sizes: Sequence[int], steps: Sequence[float], mode: str) -> Tensor:
    """`(N, C, H, W)` resized to `sizes`. `steps` is how many old pixels a new one is wide."""
    # With the channels last, the pixels that are picked are runs of memory.
    pixels = input.permute(0, 2, 3, 1)
    for dim, size, step in zip((1, 2), sizes, steps, strict=True):
        pixels = _along(pixels, dim, size, step, mode)
    return pixels.permute(0, 3, 1, 2)


def _along(input: Tensor, dim: int, size: int, step: float, mode: str) -> Tensor:
    weigh, radius = FILTERS[mode]
    length, width, device = input.size(dim), maximum(step, 1.0), input.device
    reach = radius * width
    centres = (_ops.arange(size, dtype=float64, device=device).unsqueeze(1) + 0.5) * step
    first = (centres - reach + 0.5).floor().clamp(min=0)
    end = (centres + reach + 0.5).floor().clamp(max=length)
    sources = first + _ops.arange(math.ceil(2 * reach), dtype=float64, device=device)
    weights = weigh((sources + 0.5 - centres).abs() / width) * (sources < end)
    weights = (weights / weights.sum(1, keepdim=True)).to(input.dtype)
    picked = input.index_select(dim, sources.minimum(end - 1).long().flatten())
    weights = weights.reshape(*weights._shape, *[1] * (input.ndim - 1 - dim))
    # A pixel that does not count may be infinite.
    windows = picked.unflatten(dim, sources._shape).masked_fill(weights == 0, 0)
    return (windows * weights).sum(dim + 1)
