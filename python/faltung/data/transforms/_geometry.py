"""Functions that move pixels."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.data.transforms._convert import (
    Picture,
    delegating,
    get_dimensions,
    height_and_width,
    is_pillow,
    map_planes,
    rounded_to,
)
from faltung.data.transforms._modes import resampled
from faltung.nn import functional as F
from faltung.nn._arguments import Ints, checked_int, each_axis, one_of, per_axis

if TYPE_CHECKING:
    from PIL.Image import Image


class InterpolationMode:
    """How values between pixels are found. They are plain strings, which any file can hold."""

    NEAREST = "nearest"
    NEAREST_EXACT = "nearest-exact"
    BILINEAR = "bilinear"
    BICUBIC = "bicubic"
    BOX = "box"
    HAMMING = "hamming"
    LANCZOS = "lanczos"


Interpolation: TypeAlias = str | int
Fill: TypeAlias = float | Sequence[float] | None

# In the order of Pillow's numbers for them.
_FILTERS = ("nearest", "lanczos", "bilinear", "bicubic", "box", "hamming")
# Pillow's numbers for its two mirrorings, and for an affine map.
_LEFT_RIGHT, _TOP_BOTTOM = 0, 1
_AFFINE: Any = 0
_PAD_MODES = ("constant", "edge", "reflect", "symmetric")


def _filter(interpolation: Interpolation) -> tuple[str, Any]:
    """Its name, and Pillow's number for it."""
    if isinstance(interpolation, int) and interpolation in range(len(_FILTERS)):
        interpolation = _FILTERS[interpolation]
    one_of("transforms", "interpolation", interpolation, (*_FILTERS, "nearest-exact"))
    name = str(interpolation)
    return name, _FILTERS.index(name.removesuffix("-exact"))


@delegating
def resize(
    img: Picture,
    size: Ints,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    max_size: int | None = None,
    antialias: bool | None = True,
) -> Picture:
    """Scales an image. The arguments are those of `Resize`."""
    old = height_and_width("resize", img)
    height, width = _resized(old, size, max_size)
    name, number = _filter(interpolation)
    if (height, width) == old:
        return img
    if not isinstance(img, Tensor):
        return resampled(img, lambda image: image.resize((width, height), number))
    if name.startswith("nearest") or (not antialias and name in ("bilinear", "bicubic")):
        values = img if img.dtype.is_floating_point or name.startswith("nearest") else img.float()
        scaled = F.interpolate(values.reshape(-1, 1, *old), (height, width), mode=name)
        scaled = scaled.reshape(*img._shape[:-2], height, width)
        return scaled if scaled.dtype == img.dtype else rounded_to(scaled, img.dtype)
    return map_planes("resize", img, lambda plane, _: plane.resize((width, height), number))


def _resized(old: tuple[int, int], size: Ints, max_size: int | None) -> tuple[int, ...]:
    sizes = per_axis("resize", "size", size, 2, 1)
    if np.size(size) == 2:
        if max_size is not None:
            raise ValueError(
                "resize: max_size can be used only when size is one number, the length of the "
                "shorter side"
            )
        return sizes
    if min(old) == 0:
        raise ValueError(f"resize: got an empty image of size {old}")
    short, long = sizes[0], sizes[0] * max(old) // min(old)
    if max_size is not None and long > checked_int("resize", "max_size", max_size, short + 1):
        short, long = max(max_size * short // long, 1), max_size
    return (short, long) if old[0] < old[1] else (long, short)


@delegating
def crop(img: Picture, top: int, left: int, height: int, width: int) -> Picture:
    """The rectangle of `height` by `width` whose corner is at row `top` and column `left`.

    Where it reaches outside the image, it is zero.
    """
    old_height, old_width = height_and_width("crop", img)
    bottom, right = (
        top + checked_int("crop", "height", height, 0),
        left + checked_int("crop", "width", width, 0),
    )
    if not isinstance(img, Tensor):
        return img.crop((left, top, right, bottom))
    above, before = max(-top, 0), max(-left, 0)
    sides = [(above, max(bottom - old_height, 0)), (before, max(right - old_width, 0))]
    if np.any(sides):
        img = _native.constant_pad(img, sides, 0)
    return img[..., top + above : bottom + above, left + before : right + before]


def center_crop(img: Picture, output_size: Ints) -> Picture:
    """The middle of the image, with zeros around it if the image is smaller.

    `output_size` is the side of a square, or `(height, width)`.
    """
    new = per_axis("center_crop", "size", output_size, 2, 1)
    spares = np.subtract(height_and_width("center_crop", img), new).tolist()
    top, left = (round(spare / 2) if spare >= 0 else -(-spare // 2) for spare in spares)
    return crop(img, top, left, *new)


def resized_crop(
    img: Picture,
    top: int,
    left: int,
    height: int,
    width: int,
    size: Ints,
    interpolation: Interpolation = InterpolationMode.BILINEAR,
    antialias: bool | None = True,
) -> Picture:
    """`crop` and then `resize`, with the arguments of both."""
    return resize(crop(img, top, left, height, width), size, interpolation, antialias=antialias)


@delegating
def pad(img: Picture, padding: Ints, fill: Fill = 0, padding_mode: str = "constant") -> Picture:
    """Adds a border. The arguments are those of `Pad`."""
    one_of("pad", "padding_mode", padding_mode, _PAD_MODES)
    widths = [*np.ravel(padding)] * 2 if np.size(padding) == 2 else padding
    left, top, right, bottom = per_axis("pad", "padding", widths, 4, None)
    height, width = height_and_width("pad", img)
    if min(left, top, right, bottom) < 0:
        height, width = height + min(top, 0) + min(bottom, 0), width + min(left, 0) + min(right, 0)
        img = crop(img, max(-top, 0), max(-left, 0), height, width)
        left, top, right, bottom = (max(side, 0) for side in (left, top, right, bottom))
    if padding_mode != "constant":
        mode: Any = padding_mode
        rows = np.pad(np.arange(height), (top, bottom), mode)
        return _pick(img, rows, np.pad(np.arange(width), (left, right), mode))
    padded = crop(img, -top, -left, top + height + bottom, left + width + right)
    if isinstance(img, Tensor) and np.any(fill) and (left or top or right or bottom):
        colour = img.new_tensor(each_axis("pad", "fill", fill, get_dimensions(img)[0]))
        padded[...] = colour.reshape(-1, 1, 1) if img.ndim > 2 else colour
        padded[..., top : top + height, left : left + width] = img
    elif not isinstance(img, Tensor):
        padded = resampled(padded, lambda image: _filled(image, fill))
        padded.paste(img, (left, top))
    return padded


def _filled(img: Image, fill: Fill) -> Image:
    img.paste(_colour("pad", img, fill), (0, 0, *img.size))
    return img


def _pick(img: Picture, rows: Any, columns: Any) -> Picture:
    if isinstance(img, Tensor):
        return img[..., rows, :][..., columns]
    import PIL.Image

    picked = img.crop((0, 0, len(columns), len(rows)))  # keeps the mode and the palette
    picked.frombytes(PIL.Image.fromarray(np.asarray(img)[rows][:, columns]).tobytes())
    return picked


def _colour(op: str, img: Image, fill: Fill) -> Any:
    values = each_axis(op, "fill", 0 if fill is None else fill, len(img.getbands()))
    values = values if img.mode == "F" else tuple(map(int, values))
    return values[0] if len(values) == 1 else values


def hflip(img: Picture) -> Picture:
    """Swaps left and right."""
    return img.transpose(_LEFT_RIGHT) if is_pillow("hflip", img) else img.flip(-1)


def vflip(img: Picture) -> Picture:
    """Swaps top and bottom."""
    return img.transpose(_TOP_BOTTOM) if is_pillow("vflip", img) else img.flip(-2)


def _warp(op: str, img: Picture, fill: Fill, change: Callable[[Image, Any], Image]) -> Picture:
    """Applies `change(image, colour of the background)`."""
    if is_pillow(op, img):
        return resampled(img, lambda image: change(image, _colour(op, img, fill)))
    levels = each_axis(op, "fill", 0 if fill is None else fill, get_dimensions(img)[0])
    return map_planes(op, img, lambda plane, channel: change(plane, levels[channel]))


@delegating
def rotate(
    img: Picture,
    angle: float,
    interpolation: Interpolation = InterpolationMode.NEAREST,
    expand: bool = False,
    center: Sequence[float] | None = None,
    fill: Fill = None,
) -> Picture:
    """Turns anticlockwise by `angle` degrees. The other arguments are those of `RandomRotation`."""
    _, number = _filter(interpolation)
    pivot = None if center is None else each_axis("rotate", "center", center, 2)
    return _warp(
        "rotate",
        img,
        fill,
        lambda image, colour: image.rotate(angle, number, expand, pivot, fillcolor=colour),
    )


@delegating
def affine(
    img: Picture,
    angle: float,
    translate: Sequence[float],
    scale: float,
    shear: float | Sequence[float],
    interpolation: Interpolation = InterpolationMode.NEAREST,
    fill: Fill = None,
    center: Sequence[float] | None = None,
) -> Picture:
    """Shears, turns and scales an image about `center`, and then shifts it.

    Args:
        angle: the clockwise turn, in degrees.
        translate: the shift `(x, y)`, in pixels.
        scale: the factor on the size.
        shear: the angle of a shear along x, or the angles along x and y, in degrees.
        interpolation: how values between pixels are found, as an `InterpolationMode`.
        fill: the colour of the background, as one number or one for each channel.
        center: the point `(x, y)` that stays in place, from the top left corner. It defaults to the
            middle.
    """
    if not scale > 0:
        raise ValueError(f"affine: scale must be positive, but got {scale}")
    height, width = height_and_width("affine", img)
    pivot = np.array(each_axis("affine", "center", center or (width / 2, height / 2), 2))
    shears = each_axis("affine", "shear", shear, 2) if np.ndim(shear) else (shear, 0)
    slope_x, slope_y = np.tan(np.radians(shears))
    cos, sin = math.cos(math.radians(angle)), math.sin(math.radians(angle))
    forward = (
        np.array([[cos, -sin], [sin, cos]]) @ [[1, 0], [-slope_y, 1]] @ [[1, -slope_x], [0, 1]]
    )
    # Pillow asks where each new pixel comes from.
    backward = np.linalg.inv(scale * forward)
    origin = pivot - backward @ (pivot + each_axis("affine", "translate", translate, 2))
    matrix = np.column_stack([backward, origin]).ravel().tolist()
    _, number = _filter(interpolation)
    return _warp(
        "affine",
        img,
        fill,
        lambda image, colour: image.transform(
            image.size, _AFFINE, matrix, number, fillcolor=colour
        ),
    )
