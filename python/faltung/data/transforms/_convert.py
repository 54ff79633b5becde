"""Between Pillow images, arrays and tensors."""

from __future__ import annotations

import functools
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ParamSpec, TypeAlias, TypeVar

import numpy as np

from faltung import _native, _ops
from faltung._core.extras import require
from faltung._core.precision import upcast
from faltung._core.tensor import Tensor
from faltung._core.types import DTypeLike, as_dtype, bool_, float32, get_default_dtype, iinfo, uint8

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from PIL.Image import Image

# A Pillow image or a tensor `(..., C, H, W)`. A transform gives the kind that it got.
Picture: TypeAlias = Any


P = ParamSpec("P")
R = TypeVar("R")


def delegating(op: Callable[P, R]) -> Callable[P, R]:
    """Turns Pillow's and NumPy's many ways of refusing a value into a `ValueError` naming `op`."""

    @functools.wraps(op)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        try:
            return op(*args, **kwargs)
        except (ImportError, IndexError, MemoryError, OSError, RuntimeError, TypeError):
            raise
        except Exception as error:
            if str(error).startswith(f"{op.__name__}:"):
                raise
            cause = f"there is no mode {error}" if isinstance(error, KeyError) else error
            raise ValueError(f"{op.__name__}: {cause}") from error

    return call


def is_pillow(op: str, img: Picture) -> bool:
    """Tells a Pillow image from a tensor, and refuses anything else."""
    pillow = sys.modules.get("PIL.Image")
    if pillow is not None and isinstance(img, pillow.Image):
        return True
    if not isinstance(img, Tensor):
        raise TypeError(f"{op}: expected a Pillow image or a tensor, but got {type(img).__name__}")
    if img.ndim < 2:
        raise ValueError(f"{op}: expected a tensor (..., H, W), but got shape {img._shape}")
    return False


def height_and_width(op: str, img: Picture) -> tuple[int, int]:
    return (img.height, img.width) if is_pillow(op, img) else img._shape[-2:]


def get_dimensions(img: Picture) -> list[int]:
    """`[channels, height, width]`."""
    if is_pillow("get_dimensions", img):
        return [len(img.getbands()), img.height, img.width]
    return [1, *img._shape][-3:]


def get_image_size(img: Picture) -> list[int]:
    """`[width, height]`."""
    return get_dimensions(img)[:0:-1]


def _channels_first(op: str, pic: Any) -> NDArray[Any]:
    if isinstance(pic, Tensor) or not (isinstance(pic, np.ndarray) or is_pillow(op, pic)):
        raise TypeError(f"{op}: expected a Pillow image or an array, but got a tensor")
    pixels = np.asarray(pic)
    if pixels.ndim not in (2, 3):
        raise ValueError(f"{op}: expected an array (H, W) or (H, W, C), but got {pixels.shape}")
    # Pillow's booleans are the bytes 0 and 255.
    pixels = pixels.view(np.uint8) != 0 if pixels.dtype == bool else pixels
    return np.atleast_3d(pixels).transpose(2, 0, 1)


def pil_to_tensor(pic: Image) -> Tensor:
    """A Pillow image's values as a tensor `(C, H, W)`, unscaled."""
    return _ops.from_numpy(_channels_first("pil_to_tensor", pic).copy())


def to_tensor(pic: Image | NDArray[Any]) -> Tensor:
    """A Pillow image or an array `(H, W, C)` as a tensor `(C, H, W)`.

    8-bit values become floats from 0 to 1, and so do those of a 1-bit or 16-bit Pillow image.
    """
    pixels = _channels_first("to_tensor", pic)
    mode = getattr(pic, "mode", "")
    if pixels.dtype != np.uint8 and not mode.startswith(("1", "I;16")):
        return _ops.from_numpy(pixels.copy())
    dtype = get_default_dtype()
    values = pixels.astype(f"f{max(dtype.itemsize, 4)}", order="C")
    values /= 1 if mode == "1" else np.iinfo(pixels.dtype).max
    return _ops.from_numpy(values).to(dtype)


@delegating
def to_pil_image(pic: Tensor | NDArray[Any], mode: str | None = None) -> Image:
    """A tensor `(C, H, W)` or an array `(H, W, C)` as a Pillow image. Floats run from 0 to 1.

    `mode` is Pillow's name for what the channels mean, such as `"HSV"`. By default their number and
    dtype decide.
    """
    pillow = require("PIL.Image", extra="vision", needed_by="to_pil_image")
    if not isinstance(pic, Tensor | np.ndarray):
        raise TypeError(f"to_pil_image: expected a tensor or array, but got {type(pic).__name__}")
    pixels = _native.to_numpy(pic) if isinstance(pic, Tensor) else pic
    if isinstance(pic, Tensor) and pic.ndim == 3:
        pixels = pixels.transpose(1, 2, 0)
    if pixels.ndim not in (2, 3) or not 1 <= np.atleast_3d(pixels).shape[2] <= 4:
        raise ValueError(f"to_pil_image: expected 1 to 4 channels, but got {tuple(pic.shape)}")
    if pixels.dtype.kind == "f":
        pixels = pixels.astype("f4") if mode == "F" else (pixels.clip(0, 1) * 255).astype("u1")
    elif pixels.dtype == np.int64:
        pixels = pixels.astype(np.int32)
    image: Image = pillow.fromarray(pixels[..., 0] if pixels.shape[2:] == (1,) else pixels)
    if mode is None or mode == image.mode:
        return image
    if pixels.dtype != np.uint8 or pillow.getmodebands(mode) != len(image.getbands()):
        raise ValueError(f"to_pil_image: mode {mode} does not fit values of mode {image.mode}")
    relabelled: Image = pillow.frombytes(mode, image.size, image.tobytes())
    return relabelled


def convert_image_dtype(image: Tensor, dtype: DTypeLike = float32) -> Tensor:
    """Converts between uint8 from 0 to 255 and floats from 0 to 1."""
    if is_pillow("convert_image_dtype", image):
        raise TypeError("convert_image_dtype: expected a tensor; apply PILToTensor first")
    target = as_dtype(dtype)
    if image.dtype == target or (image.dtype.is_floating_point and target.is_floating_point):
        return image.to(target)
    if image.dtype == uint8 and target.is_floating_point:
        return image.to(target) / 255
    if image.dtype.is_floating_point and target == uint8:
        levels: Tensor = upcast(image).clamp(0, 1) * 255.999
        return levels.to(uint8)
    raise NotImplementedError(f"convert_image_dtype: {image.dtype} to {target} is not supported")


def normalize(
    tensor: Tensor,
    mean: float | Sequence[float] | Tensor,
    std: float | Sequence[float] | Tensor,
    inplace: bool = False,
) -> Tensor:
    """`(tensor - mean) / std` for a float tensor `(..., C, H, W)`, with values for each channel."""
    if is_pillow("normalize", tensor) or not tensor.dtype.is_floating_point:
        raise TypeError("normalize: expected a tensor of floats; apply ToTensor first")
    shift, scale = (
        _ops.as_tensor(values, tensor.dtype, tensor.device).reshape(-1, 1, 1)
        for values in (mean, std)
    )
    if tensor.ndim < 3 or not {len(shift), len(scale)} <= {1, tensor._shape[-3]}:
        raise ValueError(
            f"normalize: {len(shift)} means and {len(scale)} deviations do not fit the channels "
            f"of (..., C, H, W) = {tensor._shape}"
        )
    if not scale.all():
        raise ValueError(f"normalize: std must not be zero, but got {std}")
    return tensor.sub_(shift).div_(scale) if inplace else (tensor - shift) / scale


def rounded_to(values: Tensor, dtype: _native.dtype) -> Tensor:
    """Takes the float result of filtering an image back to the image's dtype."""
    return values.to(dtype) if dtype.is_floating_point else saturated(values.round(), dtype)


def saturated(values: Tensor, dtype: _native.dtype) -> Tensor:
    """Floats in an integer dtype, without wrapping around."""
    if dtype is bool_:
        return values.bool()
    # float32 does not hold the greatest int32.
    exact = values.double() if dtype.itemsize > 2 else values
    return exact.clamp(iinfo(dtype).min, iinfo(dtype).max).to(dtype)


def map_planes(op: str, img: Tensor, change: Callable[[Image, int], Image]) -> Tensor:
    """Has Pillow resample a tensor in float32, by `change(plane, channel)`."""
    pillow = require("PIL.Image", extra="vision", needed_by=op)
    if img.requires_grad and _native.is_grad_enabled():
        raise NotImplementedError(f"{op}: has no gradient; detach the tensor")
    if img.numel() == 0:
        raise ValueError(f"{op}: got an empty image of shape {img._shape}")
    channels, height, width = get_dimensions(img)
    planes = img.float().numpy(force=True).reshape(-1, height, width)
    changed = np.array([change(pillow.fromarray(p), i % channels) for i, p in enumerate(planes)])
    values = _ops.from_numpy(changed.reshape(*img._shape[:-2], *changed.shape[1:]))
    return rounded_to(values, img.dtype).to(img.device)
