"""Saving and loading tensors, nested state and whole modules."""

import io
import os
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO, Any, TypeVar

from faltung._core.atomic import PathOrFile, binary, replacing
from faltung._core.types import as_device
from faltung._io import formats, names, native, pytorch_writer
from faltung._io.plain import Record
from faltung._io.reading import BadFile, LoadOptions, MapLocation

__all__ = ["Record", "add_safe_globals", "load", "register", "save"]

T = TypeVar("T")

_WRITERS = {"faltung": native.writer, "torch": pytorch_writer.writer}


def save(obj: object, f: PathOrFile, *, format: str = "faltung", **options: object) -> None:
    """Writes a tensor, a module, or any nesting of them with plain data, as a safetensors file.

    Tensors that share memory still do after `load`. What cannot be saved, such as a lambda, raises
    a `TypeError` that says where it is.

    Args:
        obj: what to save.
        f: a path or a binary file. A path is replaced in one step, so that a kill or a full disk
            leaves the old file whole.
        format: `"torch"` writes a file that `torch.load` opens with `weights_only=True`. That can
            hold tensors and plain data, such as a `state_dict()`, but no module.
        **options: PyTorch's further options, none of which is supported.

    Examples:
        >>> ft.save({"epoch": 3, "weight": ft.ones(2)}, "state.safetensors")
        >>> ft.load("state.safetensors")
        {'epoch': 3, 'weight': tensor([1., 1.])}
    """
    _refuse("save", options)
    if format not in _WRITERS:
        raise ValueError(f"save: format must be 'faltung' or 'torch', but got {format!r}")
    write = _WRITERS[format](obj)
    with replacing(f) as file:
        write(file)


def load(
    f: PathOrFile,
    map_location: MapLocation | None = None,
    *,
    classes: Iterable[Any] | Mapping[str, Any] = (),
    weights_only: bool | None = None,
    **options: object,
) -> Any:
    """Reads a file of `save`, plain safetensors, or a file of PyTorch or Torch7, by its content.

    No code from the file runs, and nothing that it names is imported. A file that is cut short,
    corrupt or too new raises a `ValueError` with its name and the cause.

    Args:
        f: a path or a binary file.
        map_location: where tensors go, instead of to the device that they were saved from. It is a
            device, a dict from device names to others, or a function `(values, device_name)` that
            moves them.
        classes: your own classes and functions that the file names, as a list or as a dict by their
            saved names. Those that `register` was given need not be listed.
        weights_only: False also admits every `Module` subclass that the program has defined, and
            gives a `Record` for whatever else a file of PyTorch names, such as a whole model.
        **options: PyTorch's further options, none of which is supported.
    """
    _refuse("load", options)
    if not isinstance(classes, Mapping):
        given = [classes] if isinstance(classes, type) else classes
        classes = {}
        for thing in given:
            names.enter(classes, thing, _own_name("load", thing))
    if not (map_location is None or callable(map_location) or isinstance(map_location, Mapping)):
        map_location = as_device(map_location)
    settings = LoadOptions(map_location, classes, any_module=weights_only is False)
    if not isinstance(f, str | os.PathLike):
        return _read(binary("load", f, "read"), getattr(f, "name", "the file"), settings)
    with Path(f).open("rb") as file:
        return _read(file, os.fspath(f), settings)


def register(thing: T, name: str | None = None) -> T:
    """Lets `load` use `thing`, a class or function of yours. It also works as a decorator.

    Files know it by `name`, which defaults to its own. To rename a class, register it under the old
    name too: the last registration is the one that `save` writes.
    """
    name = _own_name("register", thing) if name is None else name
    if name.startswith(names.OWN_PREFIX):
        raise ValueError(f"register: names that start with {names.OWN_PREFIX!r} are reserved")
    names.enter(names.registered, thing, name)
    return thing


def add_safe_globals(safe_globals: Iterable[Any]) -> None:
    """Registers each class or function, or each pair of one and its name."""
    for item in safe_globals:
        thing, name = item if isinstance(item, tuple) else (item, None)
        if not getattr(thing, "__module__", "").startswith(names.OWN_PREFIX):
            register(thing, name)


def _refuse(op: str, options: Mapping[str, object]) -> None:
    """PyTorch's further options are about pickle, zip files and memory maps."""
    for name in options:
        raise NotImplementedError(f"{op}: {name} is not supported; leave it out")


def _own_name(op: str, thing: Any) -> str:
    name = names.name_of(thing) if hasattr(thing, "__qualname__") else None
    if name is None:
        raise TypeError(f"{op}: expected a class or a named function, but got {thing!r}")
    return name


def _read(file: IO[bytes], name: object, options: LoadOptions) -> Any:
    try:
        return formats.read(file if file.seekable() else io.BytesIO(file.read()), options)
    except BadFile as error:
        raise ValueError(f"load: cannot read {name}: {error}") from error.__cause__
