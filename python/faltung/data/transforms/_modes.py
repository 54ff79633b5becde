"""The modes of Pillow images that Pillow's own operations refuse or misread."""

from __future__ import annotations

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image


def is_deep(img: Image) -> bool:
    """Whether it is grey of over 8 bits, which Pillow's conversions would clip at 255."""
    return img.mode[0] in "IF"


def black_and_white(img: Image, levels: NDArray[Any], white: int = 0) -> tuple[float, float]:
    """The levels of a deep image that stand for them. Values beyond them widen the range."""
    finite = levels[np.isfinite(levels)]
    low, high = float(finite.min(initial=0)), float(finite.max(initial=0))
    if img.mode == "F":  # from 0 to 1, give or take a filter's overshoot, or as Pillow has them
        white = 1 if high < 2 else 255
    return low, max(high, white or (255 if img.mode == "I" and high <= 255 else 2**16 - 1))


def as_8_bit(img: Image, levels: NDArray[Any], white: int = 0) -> Image:
    """The `levels` of a deep image in mode L. NaN becomes black."""
    import PIL.Image

    low, high = black_and_white(img, levels, white)
    scaled = np.nan_to_num((levels.astype(np.float64) - low) * (255 / (high - low)))
    return PIL.Image.fromarray(np.rint(scaled.clip(0, 255)).astype(np.uint8))


def with_levels(img: Image, levels: NDArray[Any], dtype: np.dtype[Any]) -> Image:
    """These `levels` in the mode of a deep image, whose values have `dtype`."""
    import PIL.Image

    if dtype.kind != "f":
        levels = np.rint(levels).clip(np.iinfo(dtype).min, np.iinfo(dtype).max)
    return PIL.Image.frombytes(img.mode, levels.shape[::-1], levels.astype(dtype).tobytes())


def resampled(img: Image, change: Callable[[Image], Image]) -> Image:
    """`change(img)`. Pillow would filter or fill the bytes of 16-bit values one by one."""
    if not img.mode.startswith("I;16"):
        return change(img)
    import PIL.Image

    levels = np.asarray(img)
    changed = change(PIL.Image.fromarray(levels.astype(np.int32)))
    return with_levels(img, np.asarray(changed), levels.dtype)


def recoloured(img: Image, change: Callable[[Image], Image]) -> Image:
    """`change` of the image as grey or RGB. One bit or a palette cannot hold what comes of that."""
    if img.mode in ("L", "LA", "RGB", "RGBA", "RGBX"):
        return change(img)
    colours = "RGBA" if img.has_transparency_data else "RGB"
    changed = change(img.convert({"1": "L", "La": "LA"}.get(img.mode, colours)))
    return changed if img.mode in ("1", "P", "PA") else changed.convert(img.mode)
