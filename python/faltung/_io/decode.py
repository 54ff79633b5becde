"""From the description in a file back to Python objects. See docs/internals/file-formats.md."""

import base64
import enum
import pathlib
from collections import deque
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from faltung import _native
from faltung._core import versions
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._io import modules, names, plain, safetensors, storages
from faltung._io.encode import COLLECTIONS, MAPPINGS, MAX_DEPTH
from faltung._io.reading import BadFile, LoadOptions, expect_type, view_of
from faltung._io.storages import JsonObject
from faltung._ops.random import Generator
from faltung._torch7.serial import DroppedGradient
from faltung.nn import Module, Parameter

T = TypeVar("T")

TOO_DEEP = f"its values are nested deeper than the limit of {MAX_DEPTH} levels"

_DTYPES = [dtype for dtype in vars(_native).values() if isinstance(dtype, _native.dtype)]
_LEAVES: dict[str, Callable[[JsonObject], object]] = {
    "float": lambda record: float(record["text"]),
    "int": lambda record: int(record["hex"], 16),
    "str": lambda record: "".join(map(chr, record["code_points"])),
    "bytes": lambda record: base64.b64decode(record["base64"]),
    "dtype": lambda record: {dtype.name: dtype for dtype in _DTYPES}[record["name"]],
    "device": lambda record: _native.device(record["name"]),
    "dropped_gradient": lambda _: DroppedGradient(),
}
_FROM_ITEMS: dict[str, Callable[..., object]] = {"complex": complex, "range": range, "slice": slice}


class Decoder:
    """Builds what one description describes."""

    def __init__(self, reader: safetensors.Reader, options: LoadOptions) -> None:
        self._reader, self._options = reader, options
        self._objects: dict[int, object] = {}
        self._storages: list[Tensor] = []
        self._classes: dict[str, Any] = {}
        self._depth = 0

    def build(self, description: JsonObject) -> Any:
        records = description["storages"]
        parts = [part["array"] for record in records for part in record["parts"]]
        if len(set(parts)) < len(parts):
            raise BadFile("it is corrupt: an array is part of two storages")
        self._storages = [storages.read(self._reader, record, self._options) for record in records]
        return self._value(description["root"])

    def _value(self, record: Any) -> Any:
        if not isinstance(record, dict):
            return record
        # A leaf may wrap a record or two of its own, as a complex number does its NaN.
        if self._depth > MAX_DEPTH + 2:
            raise BadFile(TOO_DEEP)
        self._depth += 1
        value = self._typed(record["type"], record)
        self._depth -= 1
        return value

    def _typed(self, kind: str, record: JsonObject) -> Any:
        if kind == "reference":
            return self._objects[record["to"]]
        if kind in _LEAVES:
            return self._keep(record, _LEAVES[kind](record))
        if kind in _FROM_ITEMS:
            return _FROM_ITEMS[kind](*self._items(record))
        if kind in MAPPINGS:
            mapping = self._keep(record, MAPPINGS[kind]())
            for pair in record["items"]:
                key, value = map(self._value, pair)
                mapping[key] = value
            versions.add(mapping, expect_type(dict, record.get("versions", {})))
            return mapping
        if kind in COLLECTIONS or kind == "deque":
            return self._collection(kind, record)
        if kind in ("tensor", "parameter"):
            return self._tensor(record, Parameter if kind == "parameter" else Tensor)
        return self._other(kind, record)

    def _other(self, kind: str, record: JsonObject) -> Any:
        match kind:
            case "module":
                cls = self._class(record, Module)
                module = self._keep(record, cls.__new__(cls))
                tables = {s: self._table(record, s) for s in vars(modules.Sections())}
                modules.put_together(module, modules.Sections(**tables))
                return module
            case "object":
                return self._with_attributes(record, object.__new__(self._class(record, object)))
            case "named_tuple":
                return self._class(record, tuple)._make(self._items(record))
            case "enum":
                return self._class(record, enum.Enum)(self._value(record["value"]))
            case "value" if record["class"] in map(plain.full_name, plain.VALUES):
                return plain.MAKERS[record["class"]](*self._items(record))
            case "name":
                return self._named(record["name"])
            case "path":
                return pathlib.Path(self._value(record["text"]))
            case "generator":
                generator = Generator(record["device"])
                seed, position = self._items(record)
                generator._core.state = seed, position
                return self._keep(record, generator)
            case "array":
                return self._keep(record, self._reader.array(record["array"]))
            case "text_array":
                texts = np.array([expect_type(str, text) for text in self._items(record)], str)
                shape = record["shape"]
                return self._keep(record, texts[0] if shape is None else texts.reshape(shape))
            case "numpy_scalar" if record["dtype"] in safetensors.CODES:
                number = expect_type(int | float, self._value(record["value"]))
                return np.dtype(record["dtype"]).type(number)
        raise BadFile(f"it holds a {kind!r}, which this version of faltung lacks; upgrade faltung")

    def _keep(self, record: JsonObject, value: T) -> T:
        """Makes the value known to references, its own contents' among them."""
        if "id" in record:
            self._objects[record["id"]] = value
        return value

    def _items(self, record: JsonObject) -> list[Any]:
        return list(map(self._value, record["items"]))

    def _table(self, record: JsonObject, key: str) -> dict[str, Any]:
        return {name: self._value(value) for name, value in record.get(key, {}).items()}

    def _collection(self, kind: str, record: JsonObject) -> Any:
        if "id" not in record:
            return COLLECTIONS[kind](self._items(record))
        empty: Any = deque(maxlen=record["maxlen"]) if kind == "deque" else COLLECTIONS[kind]()
        fill = (
            self._keep(record, empty).update if kind == "set" else self._keep(record, empty).extend
        )
        fill(self._items(record))
        return empty

    def _tensor(self, record: JsonObject, cls: type[Tensor]) -> Tensor:
        place = ViewLayout(record["shape"], record["strides"], record["offset"])
        tensor = _native.TensorBase.__new__(cls, view_of(self._storages[record["storage"]], place))
        tensor.requires_grad = record["requires_grad"]
        return self._with_attributes(record, tensor)

    def _with_attributes(self, record: JsonObject, target: T) -> T:
        self._keep(record, target)
        for name, value in self._table(record, "attributes").items():
            if hasattr(target, "__dict__") and name not in getattr(target, "__slots__", ()):
                vars(target)[name] = value
            elif not name.startswith("__"):
                object.__setattr__(target, name, value)
        return target

    def _named(self, name: str) -> Any:
        if name not in self._classes:
            self._classes[name] = names.look_up(name, self._options)
        return self._classes[name]

    def _class(self, record: JsonObject, base: type) -> Any:
        cls = self._named(record["class"])
        if not (isinstance(cls, type) and issubclass(cls, base)):
            raise BadFile(f"it needs {record['class']!r} to be a {base.__name__}, but got {cls!r}")
        return cls
