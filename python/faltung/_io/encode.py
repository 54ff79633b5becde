"""From Python objects to the description in a file. See docs/internals/file-formats.md."""

import argparse
import base64
import dataclasses
import enum
import math
import types
from collections import Counter, OrderedDict, deque
from collections.abc import Iterable
from pathlib import PurePath
from typing import Any
from uuid import UUID

import numpy as np
from numpy.typing import NDArray

from faltung import _native
from faltung._capture.compiled import uncompiled
from faltung._core import copying, versions
from faltung._core.tensor import Tensor
from faltung._core.types import Size
from faltung._io import modules, names, plain, safetensors, storages
from faltung._io.storages import JsonObject
from faltung._ops.random import Generator
from faltung._torch7.serial import DroppedGradient
from faltung.nn import Module, Parameter

# How many containers and modules may lie within each other.
MAX_DEPTH = 100
# The integers that every JSON reader gets right.
_MAX_PLAIN_INT = 2**53

Path = tuple[object, ...]

# Subclasses come before their bases.
COLLECTIONS: dict[str, type] = {
    "size": Size,
    "tuple": tuple,
    "list": list,
    "set": set,
    "frozenset": frozenset,
}
MAPPINGS: dict[str, type] = {"ordered_dict": OrderedDict, "counter": Counter, "dict": dict}
_MUTABLE = (list, dict, set, deque, Tensor, Module, np.ndarray, Generator, DroppedGradient)


class Encoder:
    """Describes one object, and collects the arrays that go with the description."""

    def __init__(self) -> None:
        self.arrays: dict[str, Tensor | NDArray[Any]] = {}
        self._tensors: dict[Tensor, tuple[str, JsonObject]] = {}
        # By `id`: a number, and the object itself so that no other can take its address.
        self._seen: dict[int, tuple[int, object]] = {}
        # By name, the classes and functions that have it.
        self._named: dict[str, dict[str, object]] = {}

    def describe(self, root: object) -> JsonObject:
        described = self._value(root, ())
        return {"root": described, "storages": storages.describe(self._tensors, self._add_array)}

    def _add_array(self, path: str, values: Tensor | NDArray[Any]) -> str:
        name = path = path.encode(errors="replace").decode()
        number = len(self.arrays)
        while name in self.arrays or name == safetensors.METADATA:
            name, number = f"{path}#{number}", number + 1
        self.arrays[name] = values
        return name

    def _value(self, value: Any, path: Path) -> Any:
        if value is None or type(value) is bool:
            return value
        if isinstance(value, int | float | str) and not isinstance(value, enum.Enum | np.generic):
            return _scalar(value)
        if isinstance(value, Module):
            value = uncompiled(value)
        if id(value) in self._seen:
            return {"type": "reference", "to": self._seen[id(value)][0]}
        check_depth(path)
        record: JsonObject = {}
        if isinstance(value, _MUTABLE) or _is_plain_object(value):
            record["id"] = len(self._seen)
            self._seen[id(value)] = record["id"], value
        if isinstance(value, Tensor):
            self._tensors[value] = _dotted(path), record
        record |= _leaf(value) or self._compound(value, path)
        return record

    def _compound(self, value: Any, path: Path) -> JsonObject:
        if isinstance(value, Tensor):
            attributes = copying.attributes_of(value)
            return {
                "type": "parameter" if isinstance(value, Parameter) else "tensor",
                "requires_grad": value.requires_grad and value.is_leaf,
                **({"attributes": self._table(attributes, path)} if attributes else {}),
            }
        if isinstance(value, Module):
            return self._module(value, path)
        if isinstance(value, np.ndarray | np.generic):
            return self._numpy(value, path)
        if isinstance(value, type | types.FunctionType):
            return {"type": "name", "name": self._name(value, path)}
        if type(value) in plain.VALUES:
            parts = (value.hex,) if isinstance(value, UUID) else value.__reduce_ex__(4)[1]
            return {
                "type": "value",
                "class": plain.full_name(type(value)),
                **self._items(parts, path),
            }
        if isinstance(value, enum.Enum):
            member = self._value(value.value, (*path, "value"))
            return {"type": "enum", "class": self._name(type(value), path), "value": member}
        if isinstance(value, tuple) and hasattr(value, "_fields"):
            name = names.name_of(type(value))
            if name is not None:  # faltung's own become plain tuples
                items = self._items(value, path)
                return {"type": "named_tuple", "class": self._name(type(value), path), **items}
        if _is_plain_object(value):
            fields = dataclasses.fields(value) if dataclasses.is_dataclass(value) else ()
            state = {f.name: getattr(value, f.name) for f in fields} | getattr(
                value, "__dict__", {}
            )
            name, table = self._name(type(value), path), self._table(state, path)
            return {"type": "object", "class": name, "attributes": table}
        return self._collection(value, path)

    def _collection(self, value: Any, path: Path) -> JsonObject:
        for kind, cls in MAPPINGS.items():
            if isinstance(value, cls) and isinstance(value, dict):
                pairs = [[self._value(x, (*path, pair[0])) for x in pair] for pair in value.items()]
                numbers = versions.of(value)
                return {"type": kind, "items": pairs, **({"versions": numbers} if numbers else {})}
        for kind, cls in COLLECTIONS.items():
            if isinstance(value, cls) and isinstance(value, Iterable):
                # Sorted, so that equal sets give equal files.
                items = sorted(value, key=repr) if isinstance(value, set | frozenset) else value
                return {"type": kind, **self._items(items, path)}
        if isinstance(value, deque):
            return {"type": "deque", "maxlen": value.maxlen, **self._items(value, path)}
        if isinstance(value, range | slice):
            bounds = value.start, value.stop, value.step
            return {"type": type(value).__name__, **self._items(bounds, path)}
        advice = "save its state_dict()" if hasattr(value, "state_dict") else "convert it to data"
        raise refusal(path, f"a file cannot hold a {type(value).__name__}; {advice}")

    def _items(self, items: Iterable[Any], path: Path) -> JsonObject:
        return {"items": [self._value(item, (*path, i)) for i, item in enumerate(items)]}

    def _table(self, table: dict[str, Any], path: Path, suffix: str = "") -> JsonObject:
        return {name: self._value(value, (*path, name + suffix)) for name, value in table.items()}

    def _module(self, module: Module, path: Path) -> JsonObject:
        record: JsonObject = {"type": "module", "class": self._name(type(module), path)}
        try:
            sections = modules.take_apart(module)
        except TypeError as error:
            raise refusal(path, str(error)) from error
        for section, table in vars(sections).items():
            if table:
                record[section] = self._table(table, path, ".grad" * (section == "gradients"))
        return record

    def _numpy(self, value: Any, path: Path) -> JsonObject:
        kind = "array" if isinstance(value, np.ndarray) else "numpy_scalar"
        if value.dtype.kind == "U":
            items = self._items(np.ravel(value).tolist(), path)
            return {
                "type": "text_array",
                "shape": value.shape if kind == "array" else None,
                **items,
            }
        if value.dtype.name not in safetensors.CODES or isinstance(value, np.ma.MaskedArray):
            raise refusal(
                path, f"a file cannot hold a NumPy {type(value).__name__} of {value.dtype}"
            )
        if kind == "array":
            return {"type": kind, "array": self._add_array(_dotted(path), value)}
        return {"type": kind, "dtype": value.dtype.name, "value": self._value(value.item(), path)}

    def final_name(self, thing: Any) -> str:
        """The description holds a class or function itself, until all its namesakes are known."""
        name = str(names.name_of(thing))
        is_shared = len(self._named[name]) > 1 and name == names.default_name(thing)
        return plain.full_name(thing) if is_shared else name

    def _name(self, thing: Any, path: Path) -> Any:
        name = names.name_of(thing)
        if name is None:
            raise refusal(path, f"a file cannot refer to {thing.__qualname__}")
        if self._named.setdefault(name, {}).setdefault(plain.full_name(thing), thing) is not thing:
            raise refusal(
                path,
                f"two different things are called {name!r}; give one of them another name with "
                "faltung.serialization.register",
            )
        return thing


def _scalar(value: int | float | str) -> Any:
    if isinstance(value, float):
        return (
            float(value) if math.isfinite(value) else {"type": "float", "text": str(float(value))}
        )
    if isinstance(value, int):
        return int(value) if abs(value) <= _MAX_PLAIN_INT else {"type": "int", "hex": hex(value)}
    try:
        return value.encode().decode()
    except UnicodeEncodeError:  # JSON would join lone surrogates
        return {"type": "str", "code_points": list(map(ord, value))}


def _leaf(value: object) -> JsonObject | None:
    """The record of a value that holds no others."""
    match value:
        case np.generic():
            return None
        case bytes() | bytearray():
            return {"type": "bytes", "base64": base64.b64encode(value).decode()}
        case complex():
            return {"type": "complex", "items": [_scalar(value.real), _scalar(value.imag)]}
        case PurePath():
            return {"type": "path", "text": _scalar(value.as_posix())}
        case _native.dtype():
            return {"type": "dtype", "name": value.name}
        case _native.device():
            return {"type": "device", "name": str(value)}
        case Generator():
            state = [_scalar(number) for number in value._core.state]
            return {"type": "generator", "device": str(value.device), "items": state}
        case DroppedGradient():
            return {"type": "dropped_gradient"}
    return None


def _is_plain_object(value: object) -> bool:
    """Whether its attributes are all there is to it."""
    if isinstance(value, type):
        return False
    return (
        dataclasses.is_dataclass(value)
        or isinstance(value, argparse.Namespace | types.SimpleNamespace)
        or (
            type(value) in names.registered.values()
            and type(value).__new__ is object.__new__
            and hasattr(value, "__dict__")
        )
    )


def _dotted(path: Path) -> str:
    return ".".join(map(str, path)) if path else "root"


def check_depth(path: Path) -> None:
    if len(path) > MAX_DEPTH:
        raise ValueError(f"save: {_dotted(path[:3])}... is nested over {MAX_DEPTH} levels deep")


def refusal(path: Path, reason: str) -> TypeError:
    return TypeError(f"save: cannot save {repr(_dotted(path)) if path else 'this'}: {reason}")
