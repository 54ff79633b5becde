"""Functions that change the values of pixels. Float tensors run from 0 to 1."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from faltung import _ops
from faltung._core.precision import computed_in_float32
from faltung._core.tensor import Tensor
from faltung._core.types import float32
from faltung.data.transforms._convert import (
    Picture,
    convert_image_dtype,
    delegating,
    get_dimensions,
    is_pillow,
    pil_to_tensor,
    rounded_to,
    saturated,
    to_pil_image,
)
from faltung.data.transforms._modes import (
    as_8_bit,
    black_and_white,
    is_deep,
    recoloured,
    resampled,
    with_levels,
)
from faltung.nn import functional as F
from faltung.nn._arguments import Ints, each_axis, per_axis


def _is_grey(op: str, img: Tensor) -> bool:
    if img.ndim < 3 or img._shape[-3] not in (1, 3):
        raise ValueError(f"{op}: expected (..., 1 or 3, H, W), but got shape {img._shape}")
    return img._shape[-3] == 1


def _luma(op: str, img: Tensor) -> Tensor:
    if _is_grey(op, img):
        return img.clone()
    red, green, blue = img.split(1, -3)
    return (0.2989 * red + 0.587 * green + 0.114 * blue).to(img.dtype)


@delegating
def rgb_to_grayscale(img: Picture, num_output_channels: int = 1) -> Picture:
    """Keeps the brightness of each pixel, in `num_output_channels` equal channels: 1 or 3."""
    op = "rgb_to_grayscale"
    if num_output_channels not in (1, 3):
        raise ValueError(f"{op}: num_output_channels must be 1 or 3, not {num_output_channels}")
    if is_pillow(op, img):
        if img.mode.startswith("I;16") and num_output_channels == 1:
            return img.copy()
        if is_deep(img):
            img = as_8_bit(img, np.asarray(img))
        elif img.mode == "LAB":
            img = img.convert("RGB")
        return img.convert("L").convert("L" if num_output_channels == 1 else "RGB")
    return _ops.cat([_luma(op, img)] * num_output_channels, -3)


def _enhance(op: str, enhancer: str, img: Picture, factor: float) -> Picture:
    """Moves away from a plain image at factor 0, through `img` at 1."""
    if not factor >= 0:
        raise ValueError(f"{op}: the factor must not be negative, but got {factor}")
    if is_pillow(op, img):
        from PIL import ImageEnhance

        if not is_deep(img):
            return recoloured(img, lambda x: getattr(ImageEnhance, enhancer)(x).enhance(factor))
        levels = np.asarray(img)
        black, white = black_and_white(img, levels)
        flat = {"Brightness": black, "Contrast": np.nanmean(levels), "Color": levels}[enhancer]
        moved = flat + factor * (levels.astype(np.float64) - flat)
        return with_levels(img, moved.clip(black, white), levels.dtype)
    plain: Any = 0
    if enhancer != "Brightness":
        plain = _luma(op, img) * 1.0
        plain = plain.mean((-3, -2, -1), keepdim=True) if enhancer == "Contrast" else plain
    blend = float(factor) * img + (1 - factor) * plain
    if img.dtype.is_floating_point:
        return blend.clamp(0, 1).to(img.dtype)
    return saturated(blend.clamp(min=0), img.dtype)


@delegating
def adjust_brightness(img: Picture, brightness_factor: float) -> Picture:
    """Scales the brightness. A `brightness_factor` of 0 gives black, and 1 changes nothing."""
    return _enhance("adjust_brightness", "Brightness", img, brightness_factor)


@delegating
def adjust_contrast(img: Picture, contrast_factor: float) -> Picture:
    """Scales the contrast. A `contrast_factor` of 0 gives the mean grey, and 1 changes nothing."""
    return _enhance("adjust_contrast", "Contrast", img, contrast_factor)


@delegating
def adjust_saturation(img: Picture, saturation_factor: float) -> Picture:
    """Scales the saturation. A `saturation_factor` of 0 gives greys, and 1 changes nothing."""
    return _enhance("adjust_saturation", "Color", img, saturation_factor)


@delegating
def adjust_hue(img: Picture, hue_factor: float) -> Picture:
    """Moves each colour round the colour wheel by `hue_factor` of a turn, from -0.5 to 0.5."""
    if not -0.5 <= hue_factor <= 0.5:
        raise ValueError(f"adjust_hue: the factor must be from -0.5 to 0.5, but got {hue_factor}")
    if not is_pillow("adjust_hue", img):
        if _is_grey("adjust_hue", img):
            return img
        floats = convert_image_dtype(img, img.dtype if img.is_floating_point() else float32)
        return convert_image_dtype(_turn_hue(floats, hue_factor), img.dtype)
    if img.mode in ("1", "L", "LA", "La") or is_deep(img):
        return img
    table = [*((hue + int(hue_factor * 255)) % 256 for hue in range(256)), *range(256), *range(256)]

    def turn(image: Picture) -> Picture:
        turned = image.convert("HSV").point(table).convert(image.mode)
        if image.mode == "RGBA":
            turned.putalpha(image.getchannel("A"))
        return turned

    return turn(img) if img.mode in ("P", "HSV") else recoloured(img, turn)


def _turn_hue(rgb: Tensor, turn: float) -> Tensor:
    red, green, blue = rgb.split(1, -3)
    value = rgb.amax(-3, keepdim=True)
    chroma = value - rgb.amin(-3, keepdim=True)
    # The hue in sixths of a turn, times the chroma.
    beyond_red = _ops.where(green == value, blue - red + 2 * chroma, red - green + 4 * chroma)
    hue = _ops.where(red == value, green - blue, beyond_red) / _ops.where(chroma == 0, 1.0, chroma)
    phase = (hue + 6 * turn + rgb.new_tensor([5, 3, 1]).reshape(3, 1, 1)) % 6
    return value - chroma * _ops.minimum(phase, 4 - phase).clamp(0, 1)


@delegating
@computed_in_float32
def gaussian_blur(
    img: Picture, kernel_size: Ints, sigma: float | Sequence[float] | None = None
) -> Picture:
    """Blurs with a kernel of odd `kernel_size` and the standard deviation `sigma`.

    Each is one number or `(x, y)`. `sigma` defaults to `0.15 * kernel_size + 0.35`. The border is
    mirrored.
    """
    op = "gaussian_blur"
    if is_pillow(op, img):

        def blur(image: Picture) -> Picture:
            return to_pil_image(gaussian_blur(pil_to_tensor(image), kernel_size, sigma), image.mode)

        # The mean of two indices into a palette, or of two signed bytes, is no colour between them.
        return (recoloured if img.mode in ("P", "PA", "LAB") else resampled)(img, blur)
    sizes = per_axis(op, "kernel_size", kernel_size, 2, 1)
    spreads = each_axis(
        op, "sigma", [0.15 * n + 0.35 for n in sizes] if sigma is None else sigma, 2
    )
    if not all(size % 2 for size in sizes) or not min(spreads) > 0:
        raise ValueError(f"{op}: needs odd sizes and positive sigmas, not {sizes} and {spreads}")
    planes = (img * 1.0).reshape(-1, 1, *get_dimensions(img)[1:])
    planes = F.pad(planes, [size // 2 for size in sizes for _ in range(2)], "reflect")
    for size, spread, shape in zip(sizes, spreads, [(1, 1, 1, -1), (1, 1, -1, 1)], strict=True):
        bell = np.exp(-0.5 * ((np.arange(size) - size // 2) / spread) ** 2)
        planes = F.conv2d(planes, planes.new_tensor(bell / bell.sum()).reshape(shape))
    return rounded_to(planes.reshape(img._shape), img.dtype)


def erase(
    img: Tensor, i: int, j: int, h: int, w: int, v: Tensor | float, inplace: bool = False
) -> Tensor:
    """Sets `h` rows from row `i`, and `w` columns from column `j`, to `v`."""
    if is_pillow("erase", img):
        raise TypeError("erase: expected a tensor; apply ToTensor first")
    erased = img if inplace else img.clone()
    erased[..., i : i + h, j : j + w] = v
    return erased
