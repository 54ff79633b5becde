"""Sampling images and volumes at the positions of a grid."""

import functools
import itertools
import operator
from collections.abc import Sequence
from typing import NamedTuple

from faltung import _native, _ops
from faltung._core.precision import autocast_float32
from faltung._core.sizes import maximum
from faltung._core.tensor import Tensor
from faltung.nn._arguments import checked_int, one_of, shape_of
from faltung.nn.functional._filters import cubic_inner, cubic_outer

# The slope of the cubic kernel at a distance of one pixel.
_SHARPNESS = -0.75


class _Tap(NamedTuple):
    """Along one axis, for each position of the grid."""

    pixel: Tensor
    weight: Tensor
    is_inside: Tensor


def _padded(x: Tensor, size: int, mode: str, align_corners: bool) -> Tensor:
    """Moves positions from the padding to those that it repeats."""
    if mode == "zeros":
        return x
    if mode == "reflection":
        low, span = (0, maximum(size - 1, 1)) if align_corners else (-0.5, size)
        x = low + span - ((x - low).remainder(2 * span) - span).abs()
    return _ops.where((x > 0) & (x < size - 1), x, x.detach().clamp(0, size - 1))


def _taps(grid: Tensor, size: int, mode: str, padding: str, align_corners: bool) -> list[_Tap]:
    def tap(position: Tensor, weight: Tensor) -> _Tap:
        is_inside = (position >= 0) & (position <= size - 1)
        return _Tap(_ops.where(is_inside, position, 0).long(), weight, is_inside)

    x = (grid + 1) / 2 * (size - 1) if align_corners else ((grid + 1) * size - 1) / 2
    pad = functools.partial(_padded, size=size, mode=padding, align_corners=align_corners)
    if mode == "nearest":
        return [tap(pad(x).detach().round(), _ops.ones_like(x))]
    x = x if mode == "bicubic" else pad(x)
    left = x.detach().floor()
    rest = x - left
    if mode == "bilinear":
        return [tap(left, 1 - rest), tap(left + 1, rest)]
    weights = (
        cubic_outer(rest + 1, _SHARPNESS),
        cubic_inner(rest, _SHARPNESS),
        cubic_inner(1 - rest, _SHARPNESS),
        cubic_outer(2 - rest, _SHARPNESS),
    )
    return [tap(pad(left + offset), weight) for offset, weight in enumerate(weights, -1)]


@autocast_float32
def grid_sample(
    input: Tensor,
    grid: Tensor,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Tensor:
    """Reads images or volumes at the positions in a grid.

    Args:
        input: images `(N, C, H, W)`, or volumes `(N, C, D, H, W)`.
        grid: positions `(N, H_out, W_out, 2)`, or `(N, D_out, H_out, W_out, 3)`. Each is `(x, y)`
            or `(x, y, z)`, from -1 at the top left to 1 at the bottom right.
        mode: `"bilinear"`, `"nearest"` or, for images only, `"bicubic"`.
        padding_mode: what lies outside the input, which is `"zeros"`, the `"border"` or a
            `"reflection"`.
        align_corners: whether -1 and 1 are the centres of the corner pixels. Otherwise they are
            their outer edges.

    Returns:
        A tensor `(N, C, H_out, W_out)`, or `(N, C, D_out, H_out, W_out)`.
    """
    op, shape = "grid_sample", shape_of("grid_sample", input, 4, 5)
    axes = len(shape) - 2
    one_of(op, "mode", mode, ("bilinear", "nearest", "bicubic")[: 5 - axes])
    one_of(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    if shape_of(op, grid, len(shape))[:: axes + 1] != (shape[0], axes) or 0 in shape[2:]:
        raise ValueError(
            f"{op}: cannot sample an input of shape {shape} with a grid of shape {grid._shape}; "
            "the input must not be empty, and the grid needs its batch size and a last size of "
            f"{axes}"
        )
    if not input.is_floating_point() or grid.dtype is not input.dtype:
        raise TypeError(f"{op}: needs one float dtype, but got {input.dtype} and {grid.dtype}")
    sizes, positions = input.shape[2:], grid.flatten(1, -2).unsqueeze(1).unbind(-1)[::-1]
    taps = [
        _taps(position, size, mode, padding_mode, bool(align_corners))
        for position, size in zip(positions, sizes, strict=True)
    ]
    pixels, terms = input.flatten(2), []
    for first, *others in itertools.product(*taps):
        pixel, weight, is_inside = first
        for tap, size in zip(others, sizes[1:], strict=True):
            pixel, weight = pixel * size + tap.pixel, weight * tap.weight
            is_inside = is_inside & tap.is_inside
        values = pixels.gather(2, pixel.expand(-1, input.size(1), -1))
        terms.append(_ops.where(is_inside, values, 0.0) * weight)
    return functools.reduce(operator.add, terms).unflatten(2, grid.shape[1:-1])


def affine_grid(theta: Tensor, size: Sequence[int], align_corners: bool | None = None) -> Tensor:
    """The grid with which `grid_sample` applies affine maps.

    Args:
        theta: matrices `(N, 2, 3)` that take an output position `(x, y, 1)` to an input position.
            Volumes need `(N, 3, 4)`.
        size: the shape of the sampled result, `(N, C, H, W)` or `(N, C, D, H, W)`.
        align_corners: the value that `grid_sample` will get.
    """
    op, axes = "affine_grid", len(size) - 2
    if axes not in (2, 3) or shape_of(op, theta) != (size[0], axes, axes + 1):
        raise ValueError(
            f"{op}: needs theta (N, 2, 3) for a size (N, C, H, W), or (N, 3, 4) for (N, C, D, H, "
            f"W), but got theta of shape {shape_of(op, theta)} and size {tuple(size)}"
        )
    if not theta.is_floating_point():
        raise TypeError(f"{op}: needs a floating-point input, but got {theta.dtype}")
    matrices = theta[(slice(None), *[None] * axes)]
    grid = matrices[..., axes]
    for axis, count in enumerate(checked_int(op, "each size", n, 1) for n in reversed(size[2:])):
        doubled = 2 * _ops.arange(count, device=theta.device).to(_native.float64) + (1 - count)
        line = (doubled / (maximum(count - 1, 1) if align_corners else count)).to(theta.dtype)
        grid = grid + line.reshape(-1, *[1] * (axis + 1)) * matrices[..., axis]
    return grid
