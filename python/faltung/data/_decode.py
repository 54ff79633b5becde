"""Reading an image file as a viewer shows it."""

from __future__ import annotations

import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np

from faltung._core.extras import require
from faltung._io.reading import HEAD_BYTES, describe_file_type
from faltung.data.transforms._modes import as_8_bit, is_deep

if TYPE_CHECKING:
    from PIL.Image import Image
    from PIL.ImageFile import ImageFile

# The numbers of TIFF's tags.
_BITS, _PHOTOMETRIC, _SAMPLE_FORMAT = 258, 262, 339


def open_image(path: str | os.PathLike[str]) -> Image:
    """The picture in a file as a viewer shows it: upright, on white, in 8-bit RGB.

    A file that cannot be decoded raises a `ValueError` that names it.
    """
    require("PIL", extra="vision", needed_by="reading an image")
    from PIL import ImageOps

    with Path(path).open("rb") as file, warnings.catch_warnings():
        # Pillow's remarks on odd EXIF name no file, and do not bear on the pixels.
        warnings.filterwarnings("ignore", category=UserWarning, module="PIL.TiffImagePlugin")
        try:
            image = _identify(file)
            image.tile = [_in_native_order(tile) for tile in image.tile]
            image.load()
            try:
                ImageOps.exif_transpose(image, in_place=True)
            except MemoryError:
                raise
            except Exception:
                # It turns the pixels before it rewrites the tags, which must not turn them again.
                for name in ("exif", "Raw profile type exif", "xmp", "XML:com.adobe.xmp"):
                    image.info.pop(name, None)
            return _as_rgb(image)
        except MemoryError:
            raise
        except Exception as error:  # Pillow's decoders raise a dozen classes
            file.seek(0)
            kind = describe_file_type(file.read(HEAD_BYTES))
            cause = error if kind is None or "open_image" in kind else kind
            raise ValueError(f"cannot read the image {path}: {cause}") from error


def _identify(file: BinaryIO) -> ImageFile:
    """Pillow refuses a whole JPEG if the resolution in its EXIF is cut short."""
    import PIL.Image

    try:
        return PIL.Image.open(file)
    except PIL.UnidentifiedImageError:
        from PIL.JpegImagePlugin import JpegImageFile

        class WithoutResolution(JpegImageFile):
            def _read_dpi_from_exif(self) -> None:
                pass

        file.seek(0)
        with suppress(SyntaxError):
            image = WithoutResolution(file)
            PIL.Image._decompression_bomb_check(image.size)  # as `open` does
            return image
        raise


def _in_native_order(tile: Any) -> Any:
    """libtiff puts these in the machine's byte order, and Pillow would swap them again."""
    if tile[0] != "libtiff" or tile.args[0] not in ("I;16BS", "I;32BS", "F;32BF"):
        return tile
    return tile._replace(args=(tile.args[0].replace("B", "N"), *tile.args[1:]))


def _as_rgb(image: Image) -> Image:
    import PIL.Image

    if is_deep(image):
        image = _as_grey(image)
    if image.mode == "P" or image.has_transparency_data:
        paper = PIL.Image.new("RGBA", image.size, "white")
        image = PIL.Image.alpha_composite(paper, image.convert("RGBA"))
    return image.convert("RGB")


def _as_grey(image: Image) -> Image:
    """Pillow leaves the values of a deep image as they are stored, whatever its tags say."""
    import PIL.Image

    levels, tags = np.asarray(image), getattr(image, "tag_v2", {})
    bits, kind = tags.get(_BITS, (16,))[0], tags.get(_SAMPLE_FORMAT, (1,))[0]
    if (image.mode, bits, kind) == ("I", 32, 1):
        levels = levels.view(np.uint32)
    grey = as_8_bit(image, levels, 2 ** min(bits, 16) - 1)
    if tags.get(_PHOTOMETRIC) == 0:  # zero is white
        grey = grey.point(lambda level: 255 - level)
    if "transparency" in image.info:
        grey.putalpha(PIL.Image.fromarray(levels != image.info["transparency"]))
    return grey
