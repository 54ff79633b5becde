"""Transforms that draw from faltung's default generator, which a `DataLoader` seeds in workers."""

import math
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._core.types import float64
from faltung.data.transforms import functional as TF
from faltung.data.transforms._convert import Picture, height_and_width
from faltung.data.transforms._fixed import Transform
from faltung.data.transforms._geometry import Fill, Interpolation, InterpolationMode
from faltung.data.transforms._modes import is_deep
from faltung.nn._arguments import Ints, each_axis, per_axis

# `(low, high)`, or how far to go either way.
_Spread: TypeAlias = float | Sequence[float]
# Top, left, height and width.
_Box: TypeAlias = tuple[int, int, int, int]

# How often a rectangle is drawn before giving up on one that fits.
_ATTEMPTS = 10


def _uniform(low: float = 0, high: float = 1) -> float:
    return low + (high - low) * _ops.rand((), dtype=float64).item()


def _happens(transform: Transform) -> bool:
    if not 0 <= transform.p <= 1:
        raise ValueError(f"{type(transform).__name__}: p must be from 0 to 1, not {transform.p}")
    return bool(_uniform() < transform.p)


def _range(
    name: str, spread: Any, middle: float = 0, least: float = -math.inf, most: float = math.inf
) -> tuple[float, float]:
    bounds = spread if np.ndim(spread) else (max(middle - spread, least), middle + spread)
    if len(bounds) != 2 or not least <= bounds[0] <= bounds[1] <= most:
        raise ValueError(
            f"{name} must give a range (low, high) with {least} <= low <= high <= {most}, but got "
            f"{spread}"
        )
    if not math.isfinite(bounds[1] - bounds[0]):
        raise ValueError(f"{name} must be a finite range, not {spread}")
    return bounds[0], bounds[1]


def _place(height: int, width: int, within: tuple[int, int]) -> _Box:
    top, left = (int(_uniform(0, spare + 1)) for spare in (within[0] - height, within[1] - width))
    return top, left, height, width


def _rectangles(
    area: int, scale: Sequence[float], ratio: Sequence[float]
) -> Iterator[tuple[int, int]]:
    """Pairs of sides: `scale` is the share of `area`, and `ratio` the first over the second."""
    shares, ratios = _range("scale", scale, least=0), _range("ratio", ratio, least=math.ulp(0))
    for _ in range(_ATTEMPTS):
        covered = area * _uniform(*shares)
        aspect = math.exp(_uniform(*map(math.log, ratios)))
        # A side that is longer than the area cannot fit, and may be infinite.
        first, second = (min(math.sqrt(x), area + 1) for x in (covered * aspect, covered / aspect))
        yield round(first), round(second)


@dataclass(eq=False)
class RandomApply(Transform):
    """Applies all of `transforms` with probability `p`."""

    transforms: Sequence[Callable[[Any], Any]]
    p: float = 0.5

    def forward(self, img: Any) -> Any:
        for transform in self.transforms if _happens(self) else ():
            img = transform(img)
        return img


@dataclass(eq=False)
class RandomChoice(Transform):
    """Applies one of `transforms`, chosen with the weights `p`."""

    transforms: Sequence[Callable[[Any], Any]]
    p: Sequence[float] | None = None

    def forward(self, img: Any) -> Any:
        weights = each_axis("RandomChoice", "p", self.p or 1, len(self.transforms))
        return self.transforms[int(_ops.multinomial(_ops.tensor(weights), 1))](img)


@dataclass(eq=False)
class RandomHorizontalFlip(Transform):
    """Swaps left and right with probability `p`."""

    p: float = 0.5

    def forward(self, img: Picture) -> Picture:
        return TF.hflip(img) if _happens(self) else img


@dataclass(eq=False)
class RandomVerticalFlip(Transform):
    """Swaps top and bottom with probability `p`."""

    p: float = 0.5

    def forward(self, img: Picture) -> Picture:
        return TF.vflip(img) if _happens(self) else img


@dataclass(eq=False)
class RandomGrayscale(Transform):
    """Takes the colour out with probability `p`, and keeps the number of channels."""

    p: float = 0.1

    def forward(self, img: Picture) -> Picture:
        if not _happens(self):
            return img
        channels = TF.get_dimensions(img)[0]
        if not isinstance(img, Tensor) and (channels in (2, 4) or is_deep(img)):
            return TF.adjust_saturation(img, 0)
        return TF.rgb_to_grayscale(img, channels)


@dataclass(eq=False)
class RandomCrop(Transform):
    """Cuts out a rectangle at a random place.

    Args:
        size: the side of a square, or `(height, width)`.
        padding: a border to add first, as for `Pad`.
        pad_if_needed: whether an image that is still too small is padded on both sides. Otherwise
            that is an error.
        fill: the colour of a constant border, as one number or one for each channel.
        padding_mode: what the border holds. It is `"constant"`, `"edge"`, `"reflect"` (a mirror
            image without the edge) or `"symmetric"` (one with it).
    """

    size: Ints
    padding: Ints | None = None
    pad_if_needed: bool = False
    fill: Fill = 0
    padding_mode: str = "constant"

    @staticmethod
    def get_params(img: Picture, output_size: Ints) -> _Box:
        """Draws `(top, left, height, width)` for a crop of `output_size`."""
        height, width = per_axis("RandomCrop", "size", output_size, 2, 1)
        old = height_and_width("RandomCrop", img)
        if height > old[0] or width > old[1]:
            raise ValueError(
                f"RandomCrop: the crop {height, width} is larger than the image {old}; pass "
                "pad_if_needed=True"
            )
        return _place(height, width, old)

    def forward(self, img: Picture) -> Picture:
        if self.padding is not None:
            img = TF.pad(img, self.padding, self.fill, self.padding_mode)
        if self.pad_if_needed:
            wanted = per_axis("RandomCrop", "size", self.size, 2, 1)
            lacking = np.subtract(wanted, height_and_width("RandomCrop", img)).clip(0)
            img = TF.pad(img, lacking[::-1].tolist(), self.fill, self.padding_mode)
        return TF.crop(img, *self.get_params(img, self.size))


@dataclass(eq=False)
class RandomResizedCrop(Transform):
    """Cuts out a rectangle of random size, shape and place, and resizes it.

    Args:
        size: the side of the square result, or its `(height, width)`.
        scale: the range of the rectangle's share of the area.
        ratio: the range of its width divided by its height.
        interpolation: how values between pixels are found, as an `InterpolationMode`.
        antialias: whether shrinking averages all the pixels that a new one covers. A Pillow image
            always does.
    """

    size: Ints
    scale: Sequence[float] = (0.08, 1.0)
    ratio: Sequence[float] = (3 / 4, 4 / 3)
    interpolation: Interpolation = InterpolationMode.BILINEAR
    antialias: bool | None = True

    @staticmethod
    def get_params(img: Picture, scale: Sequence[float], ratio: Sequence[float]) -> _Box:
        """Draws `(top, left, height, width)` for a crop within the ranges `scale` and `ratio`."""
        rows, columns = height_and_width("RandomResizedCrop", img)
        for width, height in _rectangles(rows * columns, scale, ratio):
            if 0 < height <= rows and 0 < width <= columns:
                return _place(height, width, (rows, columns))
        # The largest middle part that has such a ratio.
        height = max(min(rows, round(columns / ratio[0])), 1)
        width = max(min(columns, round(rows * ratio[1])), 1)
        return (rows - height) // 2, (columns - width) // 2, height, width

    def forward(self, img: Picture) -> Picture:
        size = per_axis("RandomResizedCrop", "size", self.size, 2, 1)
        box = self.get_params(img, self.scale, self.ratio)
        return TF.resized_crop(img, *box, size, self.interpolation, self.antialias)


@dataclass(eq=False)
class RandomRotation(Transform):
    """Turns an image by a random angle.

    Args:
        degrees: the largest angle either way, or a range `(low, high)`.
        interpolation: how values between pixels are found, as an `InterpolationMode`.
        expand: whether the image grows so that its corners stay inside.
        center: the point `(x, y)` that stays in place, from the top left corner. It defaults to the
            middle.
        fill: the colour of the background, as one number or one for each channel.
    """

    degrees: _Spread
    interpolation: Interpolation = InterpolationMode.NEAREST
    expand: bool = False
    center: Sequence[float] | None = None
    fill: Fill = 0

    @staticmethod
    def get_params(degrees: _Spread) -> float:
        """Draws an angle."""
        return _uniform(*_range("degrees", degrees))

    def forward(self, img: Picture) -> Picture:
        angle = self.get_params(self.degrees)
        return TF.rotate(img, angle, self.interpolation, self.expand, self.center, self.fill)


@dataclass(eq=False)
class RandomAffine(Transform):
    """Turns, shifts, scales and shears an image by random amounts.

    Args:
        degrees: the largest angle either way, or a range `(low, high)`.
        translate: the largest shift, as shares of the width and of the height.
        scale: the range of the factor on the size.
        shear: like `degrees` for a shear along x, or four numbers for a range along x and one along
            y.
        interpolation: how values between pixels are found, as an `InterpolationMode`.
        fill: the colour of the background, as one number or one for each channel.
        center: the point `(x, y)` that stays in place, from the top left corner. It defaults to the
            middle.
    """

    degrees: _Spread
    translate: Sequence[float] | None = None
    scale: Sequence[float] | None = None
    shear: _Spread | None = None
    interpolation: Interpolation = InterpolationMode.NEAREST
    fill: Fill = 0
    center: Sequence[float] | None = None

    def forward(self, img: Picture) -> Picture:
        angle = _uniform(*_range("degrees", self.degrees))
        shares = each_axis("RandomAffine", "translate", self.translate or 0, 2)
        shift = [
            round(size * _uniform(*_range("translate", share, most=1)))
            for size, share in zip(TF.get_image_size(img), shares, strict=True)
        ]
        scale = _uniform(*_range("scale", self.scale or (1, 1), least=0))
        limits: Any = self.shear or 0
        ranges = (limits[:2], limits[2:]) if np.size(limits) == 4 else (limits, 0)
        shear = [_uniform(*_range("shear", spread)) for spread in ranges]
        return TF.affine(
            img, angle, shift, scale, shear, self.interpolation, self.fill, self.center
        )


@dataclass(eq=False)
class ColorJitter(Transform):
    """Changes brightness, contrast, saturation and hue by random amounts, in random order.

    Args:
        brightness: a range of factors, or how far the factor may stray from 1.
        contrast: likewise for the contrast.
        saturation: likewise for the saturation.
        hue: a range of turns of the colour wheel, or the largest turn either way, up to 0.5.
    """

    brightness: _Spread = 0
    contrast: _Spread = 0
    saturation: _Spread = 0
    hue: _Spread = 0

    def forward(self, img: Picture) -> Picture:
        changes = [
            (TF.adjust_brightness, _range("brightness", self.brightness, 1, 0), 1),
            (TF.adjust_contrast, _range("contrast", self.contrast, 1, 0), 1),
            (TF.adjust_saturation, _range("saturation", self.saturation, 1, 0), 1),
            (TF.adjust_hue, _range("hue", self.hue, 0, -0.5, 0.5), 0),
        ]
        for index in _ops.randperm(len(changes)).tolist():
            adjust, factors, neutral = changes[index]
            if factors != (neutral, neutral):
                img = adjust(img, _uniform(*factors))
        return img


@dataclass(eq=False)
class GaussianBlur(Transform):
    """Blurs an image by a random amount.

    Args:
        kernel_size: the odd size of the kernel, as one number or `(x, y)`.
        sigma: the range of the kernel's standard deviation, or one fixed value.
    """

    kernel_size: Ints
    sigma: float | Sequence[float] = (0.1, 2.0)

    def forward(self, img: Picture) -> Picture:
        sigmas = _range("sigma", each_axis("GaussianBlur", "sigma", self.sigma, 2), least=0)
        return TF.gaussian_blur(img, self.kernel_size, _uniform(*sigmas))


@dataclass(eq=False)
class RandomErasing(Transform):
    """Overwrites a random rectangle of a tensor (Zhong et al., 2017).

    Args:
        p: the probability of doing so.
        scale: the range of the rectangle's share of the area.
        ratio: the range of its height divided by its width.
        value: what to write, as a number, one for each channel, or `"random"` for normal noise.
        inplace: whether to change the input itself.
    """

    p: float = 0.5
    scale: Sequence[float] = (0.02, 0.33)
    ratio: Sequence[float] = (0.3, 3.3)
    value: float | Sequence[float] | str = 0
    inplace: bool = False

    def forward(self, img: Tensor) -> Tensor:
        if not isinstance(img, Tensor):
            raise TypeError("RandomErasing: expected a tensor; apply ToTensor first")
        if isinstance(self.value, str) and self.value != "random":
            raise ValueError(
                f"RandomErasing: value must be numbers or 'random', not {self.value!r}"
            )
        if not _happens(self):
            return img
        channels, rows, columns = TF.get_dimensions(img)
        for height, width in _rectangles(rows * columns, self.scale, self.ratio):
            if height < rows and width < columns:
                if self.value == "random":
                    patch = _ops.randn(channels, height, width, device=img.device)
                else:
                    levels = each_axis("RandomErasing", "value", self.value, channels)
                    patch = img.new_tensor(levels).reshape(-1, 1, 1)
                return TF.erase(img, *_place(height, width, (rows, columns)), patch, self.inplace)
        return img
