"""Tensors that share memory, as plain arrays that any tool can read, and back.

A storage is described by its size and its parts: arrays of the file, each with the place where it
belongs. Tensors are views of the storage that those parts fill.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from faltung import _native
from faltung._core.memory import Span, ViewLayout, spans
from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile, LoadOptions, view_of
from faltung._io.safetensors import Reader

# Views that overlap are written one by one until that takes this many times their memory.
_MAX_REPEATS = 2

JsonObject = dict[str, Any]


def describe(
    tensors: Mapping[Tensor, tuple[str, JsonObject]], add_array: Callable[[str, Tensor], str]
) -> list[JsonObject]:
    """Describes the storages of tensors, and adds to each tensor's record where it lies.

    `tensors` gives each a path and its record. `add_array` puts values into the file under a name
    like the given one, which it returns.
    """
    storages: list[JsonObject] = []
    order = {tensor: number for number, tensor in enumerate(tensors)}
    for span in spans(tensors, join_neighbours=True):
        members = sorted(span.tensors, key=order.__getitem__)
        size, places, parts = _lay_out(span, members)
        for tensor, place in zip(members, places, strict=True):
            tensors[tensor][1].update(storage=len(storages), **place._asdict())
        described = []
        for place, owner in parts.items():
            path = tensors[members[0] if owner is None else owner][0]
            values = span.memory() if owner is None else owner
            name = add_array(f"{path}.storage" if owner is None else path, values)
            described.append({"array": name, "strides": place.strides, "offset": place.offset})
        storages.append({"size": size, "device": str(members[0].device), "parts": described})
    return storages


def _lay_out(
    span: Span, members: list[Tensor]
) -> tuple[int, list[ViewLayout], dict[ViewLayout, Tensor | None]]:
    """The storage's size, its tensors' places, and the parts to write. None is all its memory."""
    size, places = len(span), list(map(span.place, members))
    parts: dict[ViewLayout, Tensor | None] = {}
    for place, tensor in zip(places, members, strict=True):
        parts.setdefault(place, tensor)
    written = sum(math.prod(place.shape) for place in parts)
    whole = ViewLayout((size,), (1,), 0)
    if len(parts) == 1 and (written < size or not size):
        # A lone slice leaves its gaps behind.
        dense = ViewLayout.of(_native.empty_like(members[0], members[0].dtype, members[0].device))
        return written, [dense] * len(members), {dense: members[0]}
    if written > _MAX_REPEATS * size:
        return size, places, {whole: None}
    if written < size or any(map(_repeats_elements, parts)):
        return size, places, {whole: None} | parts
    return size, places, parts


def _repeats_elements(place: ViewLayout) -> bool:
    """False only if all its elements are distinct in memory."""
    reach = 0
    for stride, size in sorted(zip(place.strides, place.shape, strict=True)):
        if size > 1 and stride <= reach:
            return True
        reach += (size - 1) * stride
    return False


def read(reader: Reader, record: JsonObject, options: LoadOptions) -> Tensor:
    """The storage that `record` describes, as a vector."""
    size, parts = record["size"], record["parts"]
    shapes = [reader.entries[part["array"]].shape for part in parts]
    if not 0 <= size <= sum(map(math.prod, shapes)):
        raise BadFile(f"it is corrupt: a storage claims {size} elements, more than its parts have")
    memory = None
    for part, shape in zip(parts, shapes, strict=True):
        values = reader.tensor(part["array"], exact=True)
        place = ViewLayout(shape, tuple(part["strides"]), part["offset"])
        if (
            memory is None
            and values.numel() == size
            and (place == ViewLayout.of(values) or not size)
        ):
            memory = _native.view(values, [size])
        elif not _repeats_elements(place):
            if memory is None:
                memory = _native.full([size], 0, values.dtype, None)
            _native.copy_(view_of(memory, place), values)
    if memory is None:
        raise BadFile("it is corrupt: a storage has no values")
    return options.place(memory, record["device"])
