"""Transforms that do the same each time."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from faltung import nn
from faltung._core.tensor import Tensor
from faltung._core.types import DTypeLike
from faltung.data.transforms import functional as TF
from faltung.data.transforms._convert import Picture
from faltung.data.transforms._geometry import Fill, Interpolation, InterpolationMode
from faltung.nn._arguments import Ints


class Transform(nn.Module):
    """A module, so that it fits in a `Sequential`, whose settings are dataclass fields.

    Subclasses need `eq=False`, which leaves them hashable by identity as modules must be.
    """

    def __new__(cls, *args: Any, **kwargs: Any) -> Any:
        self = super().__new__(cls)
        nn.Module.__init__(self)  # which the `__init__` of a dataclass does not call
        return self


@dataclass(eq=False)
class Compose(Transform):
    """Applies `transforms` in turn.

    Examples:
        >>> steps = [transforms.CenterCrop(24), transforms.Normalize(0.5, 0.25)]
        >>> transforms.Compose(steps)(ft.rand(3, 32, 32)).shape
        faltung.Size([3, 24, 24])
    """

    transforms: Sequence[Callable[[Any], Any]]

    def forward(self, img: Any) -> Any:
        for transform in self.transforms:
            img = transform(img)
        return img


@dataclass(eq=False)
class Lambda(Transform):
    """Applies the function `lambd`."""

    lambd: Callable[[Any], Any]

    def forward(self, img: Any) -> Any:
        return self.lambd(img)


class ToTensor(Transform):
    """Makes a Pillow image, or a uint8 array `(H, W, C)`, a tensor `(C, H, W)` from 0 to 1."""

    def forward(self, pic: Any) -> Tensor:
        return TF.to_tensor(pic)


class PILToTensor(Transform):
    """Makes a Pillow image a tensor `(C, H, W)` of the same values."""

    def forward(self, pic: Any) -> Tensor:
        return TF.pil_to_tensor(pic)


@dataclass(eq=False)
class ToPILImage(Transform):
    """Makes a tensor `(C, H, W)` or an array `(H, W, C)` a Pillow image.

    `mode` is Pillow's name for what the channels mean, such as `"HSV"`. By default their number and
    dtype decide.
    """

    mode: str | None = None

    def forward(self, pic: Any) -> Picture:
        return TF.to_pil_image(pic, self.mode)


@dataclass(eq=False)
class ConvertImageDtype(Transform):
    """Converts between uint8 from 0 to 255 and floats from 0 to 1."""

    dtype: DTypeLike

    def forward(self, image: Tensor) -> Tensor:
        return TF.convert_image_dtype(image, self.dtype)


@dataclass(eq=False)
class Normalize(Transform):
    """Subtracts each channel's `mean` from a tensor, and divides by its `std`."""

    mean: float | Sequence[float] | Tensor
    std: float | Sequence[float] | Tensor
    inplace: bool = False

    def forward(self, tensor: Tensor) -> Tensor:
        return TF.normalize(tensor, self.mean, self.std, self.inplace)


@dataclass(eq=False)
class Resize(Transform):
    """Scales an image.

    Args:
        size: the new `(height, width)`. One number is the new shorter side, and the longer one
            follows in proportion.
        interpolation: how values between pixels are found, as an `InterpolationMode`.
        max_size: with one number as `size`, the most that the longer side may have.
        antialias: whether shrinking averages all the pixels that a new one covers. A Pillow image
            always does.

    Examples:
        >>> transforms.Resize(16)(ft.rand(3, 32, 64)).shape
        faltung.Size([3, 16, 32])
    """

    size: Ints
    interpolation: Interpolation = InterpolationMode.BILINEAR
    max_size: int | None = None
    antialias: bool | None = True

    def forward(self, img: Picture) -> Picture:
        return TF.resize(img, self.size, self.interpolation, self.max_size, self.antialias)


@dataclass(eq=False)
class CenterCrop(Transform):
    """Cuts out the middle, with zeros around it if the image is smaller.

    `size` is the side of a square, or `(height, width)`.
    """

    size: Ints

    def forward(self, img: Picture) -> Picture:
        return TF.center_crop(img, self.size)


@dataclass(eq=False)
class Pad(Transform):
    """Adds a border.

    Args:
        padding: one width for all sides, `(left and right, top and bottom)`, or
            `(left, top, right, bottom)`. A negative width crops.
        fill: the colour of a constant border, as one number or one for each channel.
        padding_mode: what the border holds. It is `"constant"`, `"edge"`, `"reflect"` (a mirror
            image without the edge) or `"symmetric"` (one with it).
    """

    padding: Ints
    fill: Fill = 0
    padding_mode: str = "constant"

    def forward(self, img: Picture) -> Picture:
        return TF.pad(img, self.padding, self.fill, self.padding_mode)


@dataclass(eq=False)
class Grayscale(Transform):
    """Keeps the brightness of each pixel, in `num_output_channels` equal channels: 1 or 3."""

    num_output_channels: int = 1

    def forward(self, img: Picture) -> Picture:
        return TF.rgb_to_grayscale(img, self.num_output_channels)
