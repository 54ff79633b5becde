"""Sampling images and volumes at the positions of a grid."""

from collections.abc import Sequence

from faltung import _native, _ops
from faltung._core.precision import autocast_float32
from faltung._core.sizes import maximum
from faltung._core.tensor import Tensor
from faltung.nn._arguments import checked_int, one_of, shape_of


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
    op, rank = "grid_sample", len(shape_of("grid_sample", input, 4, 5))
    one_of(op, "mode", mode, ("bilinear", "nearest", "bicubic")[: 7 - rank])
    one_of(op, "padding_mode", padding_mode, ("zeros", "border", "reflection"))
    shape_of(op, grid, rank)
    return _native.grid_sample(input, grid, mode, padding_mode, bool(align_corners))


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
