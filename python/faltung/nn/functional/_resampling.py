"""Padding, resizing and rearranging the spatial axes."""

import math
from collections.abc import Sequence

from faltung import _native
from faltung._core.precision import autocast_upcast
from faltung._core.sizes import present, truncated
from faltung._core.tensor import Tensor
from faltung._ops.complex_pair import ComplexPair, parts
from faltung.nn._arguments import Ints, checked_int, each_axis, one_of, per_axis, shape_of
from faltung.nn.functional._antialiasing import FILTERS, antialiased

_PAD_MODES = ("constant", "reflect", "replicate", "circular")
# The number of spatial axes that a mode is for, where it matters.
_RESIZE_MODES = {
    "nearest": None,
    "nearest-exact": None,
    "area": None,
    "linear": 1,
    "bilinear": 2,
    "bicubic": 2,
    "trilinear": 3,
}


def pad(
    input: Tensor, pad: Sequence[int], mode: str = "constant", value: float | None = None
) -> Tensor:
    """Extends the last dimensions of a tensor.

    Args:
        pad: the amounts `(left, right, top, bottom, ...)`, in pairs from the last dimension
            backwards. A negative amount crops.
        mode: what the new elements hold. It is `"constant"`, `"reflect"` (a mirror image without
            the edge), `"replicate"` (the edge) or `"circular"` (the other end).
        value: the constant, which defaults to 0.

    Examples:
        >>> F.pad(ft.tensor([[1.0, 2.0, 3.0]]), (2, 1), mode="reflect")
        tensor([[3., 2., 1., 2., 3., 2.]])
    """
    if isinstance(input, ComplexPair):
        return ComplexPair(*map(_pad, parts(input), [pad] * 2, [mode] * 2, parts(value or 0)))
    return _pad(input, pad, mode, value)


def _pad(input: Tensor, pad: Sequence[int], mode: str, value: float | None) -> Tensor:
    shape = shape_of("pad", input)
    one_of("pad", "mode", mode, _PAD_MODES)
    if len(pad) % 2 or len(pad) > 2 * len(shape):
        raise ValueError(
            f"pad: expected a pair of amounts for each of the last dimensions of shape {shape}, "
            f"but got {tuple(pad)}"
        )
    amounts = [n if type(n) is int else checked_int("pad", "each amount", n) for n in pad]
    sides = list(zip(amounts[::2], amounts[1::2], strict=True))[::-1]
    if mode == "constant":
        return _native.constant_pad(input, sides, 0 if value is None else value)
    if value:
        raise ValueError(f"pad: mode '{mode}' takes no value, but got {value}")
    return _native.pad_with(
        input if mode == "circular" else autocast_upcast(input, "cpu"), sides, mode
    )


def interpolate(
    input: Tensor,
    size: Ints | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Tensor:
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
        antialias: for `"bilinear"` and `"bicubic"`, whether a new pixel averages all the old ones
            that it covers, as in Pillow.

    Examples:
        >>> F.interpolate(ft.tensor([[[0.0, 3.0]]]), size=4, mode="linear", align_corners=True)
        tensor([[[0., 1., 2., 3.]]])
    """
    op = "interpolate"
    one_of(op, "mode", mode, tuple(_RESIZE_MODES))
    rank = _RESIZE_MODES[mode]
    sizes = shape_of(f"{op} ({mode})", input, *([rank + 2] if rank else [3, 4, 5]))[2:]
    if align_corners is not None and rank is None:
        raise ValueError(f"{op}: align_corners does not apply to mode '{mode}'")
    if rank and not input.dtype.is_floating_point:
        raise TypeError(f"{op}: mode '{mode}' needs a floating-point input, but got {input.dtype}")
    if antialias and mode not in FILTERS:
        raise ValueError(f"{op}: antialias is for the modes 'bilinear' and 'bicubic', not '{mode}'")
    if (size is None) == (scale_factor is None):
        raise ValueError(f"{op}: give either size or scale_factor")

    to, by = None, None
    if size is None:
        by = each_axis(op, "scale_factor", scale_factor, len(sizes))
        if not all(map(math.isfinite, by)):
            raise ValueError(f"{op}: scale_factor must be finite, but got {scale_factor}")
    else:
        to = per_axis(op, "size", size, len(sizes), None)
    if mode == "area" or antialias:
        to = to or tuple(truncated(n * factor) for n, factor in zip(sizes, by or (), strict=True))
        if min(map(present, (*sizes, *to))) < 1:
            raise ValueError(f"{op}: cannot resize {sizes} to {to}; sizes must be positive")
        if mode == "area":
            return _native.adaptive_avg_pool(len(sizes), input, to)
        scales = [None] * 2 if by is None or recompute_scale_factor else by
        steps = [_step(*axis, align_corners) for axis in zip(sizes, to, scales, strict=True)]
        return _native.as_row_major_result(
            antialiased(autocast_upcast(input, "cuda"), to, steps, mode)
        )
    input = autocast_upcast(input, "cuda")
    return _native.resize(input, to, by, mode, bool(recompute_scale_factor), bool(align_corners))


def _step(old: int, new: int, scale: float | None, align_corners: bool | None) -> float:
    """How many old pixels lie between two new ones."""
    if align_corners:
        return (old - 1) / (new - 1) if new > 1 else 0.0
    return old / new if scale is None or old == new else 1 / scale


def _last_three(op: str, input: Tensor) -> tuple[tuple[int, ...], int, int, int]:
    shape = shape_of(op, input)
    if len(shape) < 3:
        raise ValueError(f"{op}: expected (..., C, H, W), but got shape {shape}")
    return shape[:-3], shape[-3], shape[-2], shape[-1]


def _merge_channels_last(blocks: Tensor, order: Sequence[int], shape: Sequence[int]) -> Tensor:
    """Copies `blocks` in `order` into `(..., C, H, W)`, with the channels last in memory."""
    *leading, channels, height, width = shape
    merged = blocks.permute(order).reshape(blocks._shape[0], height, width, channels)
    if merged._storage_id == blocks._storage_id:
        merged = merged.clone()
    result = merged.permute(0, 3, 1, 2).reshape(*leading, channels, height, width)
    return _native.as_row_major_result(result)


def pixel_shuffle(input: Tensor, upscale_factor: int) -> Tensor:
    """Turns `(..., C * r * r, H, W)` into `(..., C, H * r, W * r)`. `r` is `upscale_factor`."""
    leading, channels, height, width = _last_three("pixel_shuffle", input)
    r = checked_int("pixel_shuffle", "upscale_factor", upscale_factor, 1)
    if present(channels) % (r * r):
        raise ValueError(f"pixel_shuffle: {channels} channels are not a multiple of {r} squared")
    channels //= r * r
    blocks = input.reshape(math.prod(leading), channels, r, r, height, width)
    shape = (*leading, channels, height * r, width * r)
    return _merge_channels_last(blocks, (0, 4, 2, 5, 3, 1), shape)


def pixel_unshuffle(input: Tensor, downscale_factor: int) -> Tensor:
    """Turns `(..., C, H * r, W * r)` into `(..., C * r * r, H, W)`. `r` is `downscale_factor`."""
    leading, channels, height, width = _last_three("pixel_unshuffle", input)
    r = checked_int("pixel_unshuffle", "downscale_factor", downscale_factor, 1)
    if present(height) % r or present(width) % r:
        raise ValueError(f"pixel_unshuffle: the size ({height}, {width}) is not a multiple of {r}")
    blocks = input.reshape(math.prod(leading), channels, height // r, r, width // r, r)
    shape = (*leading, channels * r * r, height // r, width // r)
    return _merge_channels_last(blocks, (0, 2, 4, 1, 3, 5), shape)


def channel_shuffle(input: Tensor, groups: int) -> Tensor:
    """Interleaves `groups` equal runs of the channels of `(N, C, ...)`."""
    shape, count = (
        shape_of("channel_shuffle", input),
        checked_int("channel_shuffle", "groups", groups, 1),
    )
    if len(shape) < 3:
        raise ValueError(f"channel_shuffle: expected at least 3 dimensions, but got shape {shape}")
    if shape[1] % count:
        raise ValueError(f"channel_shuffle: the channels of {shape} do not form {count} groups")
    runs = input.unflatten(1, (count, input.size(1) // count)).transpose(1, 2).flatten(1, 2)
    return runs.clone() if runs._storage_id == input._storage_id else runs
