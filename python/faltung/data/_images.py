"""Folders of images as data sets."""

from __future__ import annotations

import os
import unicodedata
import warnings
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from faltung._core.extras import require
from faltung.data._decode import open_image
from faltung.data.dataset import Dataset

_SUFFIXES = {
    *(".jpg", ".jpeg", ".jfif", ".png", ".webp", ".avif", ".gif", ".bmp"),
    *(".tif", ".tiff", ".ppm", ".pgm"),
}
# Phones write these, and Pillow reads them only through a plugin.
_PLUGIN_SUFFIXES = {".heic", ".heif"}
# What Windows, macOS archives and network drives leave behind, besides names with a leading dot.
_SYSTEM_FOLDERS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "System Volume Information"}


class ImageFolder(Dataset[tuple[Any, Any]]):
    """The images under `root/<class>/`, at any depth, as pairs of image and class index.

    Hidden files and folders are left out, and so are files without an image's extension.

    Args:
        root: the folder that has a folder for each class.
        transform: is applied to each image.
        target_transform: is applied to each class index.
        loader: makes the image from a path.
        is_valid_file: decides from its path whether a file is a sample, in place of the rule above.
        allow_empty: whether a class may have no images.

    Attributes:
        classes: the names of the folders, in sorted order.
        class_to_idx: the index of each name.
        samples: the path and the class index of each image.
        targets: the class indices alone.
    """

    def __init__(
        self,
        root: str | os.PathLike[str],
        transform: Callable[[Any], Any] | None = None,
        target_transform: Callable[[int], Any] | None = None,
        loader: Callable[[str], Any] = open_image,
        is_valid_file: Callable[[str], bool] | None = None,
        allow_empty: bool = False,
    ) -> None:
        self.root = str(Path(root).expanduser())
        self.transform = transform
        self.target_transform = target_transform
        self.loader = loader
        self.classes, self.class_to_idx = self.find_classes(self.root)
        self.samples = _find_samples(
            Path(self.root), self.class_to_idx, is_valid_file or _has_image_name(loader)
        )
        self.imgs = self.samples
        self.targets = [target for _, target in self.samples]
        found = set(self.targets)
        empty = [name for name, index in self.class_to_idx.items() if index not in found]
        if empty and not allow_empty:
            raise FileNotFoundError(
                f"ImageFolder: {self.root} has no images in {', '.join(empty)}; "
                "remove such folders, or pass allow_empty=True"
            )

    def find_classes(self, directory: str) -> tuple[list[str], dict[str, int]]:
        """The names of the classes and the index of each. A subclass may choose others."""
        classes = sorted({_name(folder) for folder in _subfolders(Path(directory))})
        if not classes:
            raise FileNotFoundError(f"ImageFolder: {directory} needs a folder for each class")
        return classes, {name: index for index, name in enumerate(classes)}

    def __len__(self) -> int:
        return len(self.samples)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.samples[index]
        image = self.loader(path)
        if self.transform is not None:
            try:
                image = self.transform(image)
            except Exception as error:
                error.add_note(f"while transforming {path}")
                raise
        return image, target if self.target_transform is None else self.target_transform(target)

    def __repr__(self) -> str:
        return (
            f"{type(self).__name__}({self.root}: {len(self)} images, {len(self.classes)} classes)"
        )


def _name(path: Path) -> str:
    """macOS stores an accent apart from its letter, which would change the order of names."""
    return unicodedata.normalize("NFC", path.name)


def _subfolders(folder: Path) -> list[Path]:
    visible = (p for p in folder.iterdir() if p.name[0] != "." and p.name not in _SYSTEM_FOLDERS)
    return sorted((path for path in visible if path.is_dir()), key=lambda p: (_name(p), p))


def _find_samples(
    root: Path, indices: dict[str, int], is_valid: Callable[[str], bool]
) -> list[tuple[str, int]]:
    return [
        (str(path), indices[_name(folder)])
        for folder in _subfolders(root)
        if _name(folder) in indices
        for path in _files_under(folder, {root.resolve()})
        if is_valid(str(path))
    ]


def _files_under(folder: Path, ancestors: set[Path]) -> Iterator[Path]:
    """In an order that is the same on any system. Links are followed, but not in a circle."""
    if (place := folder.resolve()) not in ancestors:
        with os.scandir(folder) as entries:
            yield from sorted((Path(e) for e in entries if not e.is_dir()), key=_name)
        for subfolder in _subfolders(folder):
            yield from _files_under(subfolder, ancestors | {place})


def _has_image_name(loader: Callable[[str], Any]) -> Callable[[str], bool]:
    suffixes, unreadable = _SUFFIXES | _PLUGIN_SUFFIXES, set()
    if loader is open_image:
        pillow = require("PIL.Image", extra="vision", needed_by="ImageFolder")
        unreadable = _PLUGIN_SUFFIXES - pillow.registered_extensions().keys()

    def is_image(path: str) -> bool:
        name = Path(path)
        suffix = "" if name.name[0] == "." else name.suffix.lower()
        if suffix in unreadable:
            message = f"ImageFolder leaves out {suffix} files: Pillow has no plugin for them"
            warnings.warn(message, stacklevel=1)
        return suffix in suffixes and suffix not in unreadable

    return is_image
