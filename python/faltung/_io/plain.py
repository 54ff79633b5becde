"""The values that checkpoints hold besides tensors, and how to build them from untrusted parts."""

import argparse
import datetime
import os
import re
import time
import types
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable
from dataclasses import dataclass, field
from decimal import Decimal
from fractions import Fraction
from pathlib import Path, PurePosixPath, PureWindowsPath
from typing import Any
from uuid import UUID
from zoneinfo import ZoneInfo

import numpy as np

from faltung._core import versions
from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile, expect_type

_MAX_KEY_ITEMS = 256


@dataclass(eq=False)
class Record:
    """What `load(weights_only=False)` gives for an object of an unknown class in a PyTorch file.

    Nothing was imported or called to make it.

    Args:
        name: of the class or function, such as `"train.Config"`.
        args: what that would have been called with, or `None` if the file only refers to it.
        state: what the object would have been given then, as a rule a dict of its attributes.
        list_items: its content if it is a kind of list; likewise `dict_items`.
    """

    name: str
    args: tuple[Any, ...] | None = None
    state: Any = None
    list_items: list[Any] = field(default_factory=list)
    dict_items: dict[Any, Any] = field(default_factory=dict)

    def state_dict(self) -> dict[str, Any]:
        """The parameters and buffers by dotted path, if this stands for a PyTorch module."""
        if not is_module(self):
            raise TypeError(f"state_dict: {self.name} is not a PyTorch module")
        unsaved = self.state.get("_non_persistent_buffers_set", ())
        own = {**self.state["_parameters"], **self.state["_buffers"]}
        found = {key: t for key, t in own.items() if t is not None and key not in unsaved}
        for name, child in self.state["_modules"].items():
            if child is not None:
                found |= {f"{name}.{key}": t for key, t in child.state_dict().items()}
        return found

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(
            f"the record of a {vars(self).get('name')} has no attribute {name!r}. The object's own "
            "attributes are in .state, and a model's weights in .state_dict()"
        )


def is_module(value: object) -> bool:
    state = value.state if isinstance(value, Record) else None
    return isinstance(state, dict) and state.keys() >= {"_parameters", "_buffers", "_modules"}


def key(value: Any) -> Any:
    """Hashing a deep tuple would overflow the C stack."""
    parts = [value]
    for part in parts:
        if isinstance(part, tuple):
            if len(parts) + len(part) > _MAX_KEY_ITEMS + 1:
                raise BadFile(f"it has a long or nested tuple of over {_MAX_KEY_ITEMS} as a key")
            parts += part
    return value


def _bytes(data: Any = b"", encoding: str = "utf-8") -> bytes:
    if not isinstance(data, str | bytes | bytearray) or encoding not in ("utf-8", "latin1"):
        raise BadFile("it is corrupt: it has something else in place of bytes")
    return data.encode(encoding, "surrogateescape") if isinstance(data, str) else bytes(data)


def _moment(cls: type) -> Callable[..., Any]:
    """Python 2 wrote the packed fields as text."""
    return lambda packed, *zone: cls(_bytes(packed), *zone)


def _fraction(*terms: Any) -> Fraction:
    # Its own parser would work out any power of ten.
    return Fraction(*(map(int, str.split(terms[0], "/")) if len(terms) == 1 else terms))


def _dtype(code: str, *_flags: Any) -> np.dtype[Any]:
    if not re.fullmatch(r"[biufcmMOSUV]\d{1,8}", code):
        raise BadFile(f"it holds NumPy data of type {code!r}, which is not supported")
    return np.dtype("O" if code[0] == "O" else code)


def _array(data: Any, kind: Any, shape: Any, order: Any = "C", axes: Any = None) -> Any:
    shape = expect_type(tuple, shape)
    if expect_type(np.dtype, kind).kind == "O":
        # NumPy frees arrays within arrays by recursion, which a list between them bounds.
        nested = (isinstance(x, np.ndarray) and x.dtype.hasobject for x in expect_type(list, data))
        items = (x.tolist() if deep else x for x, deep in zip(data, nested, strict=True))
        return np.fromiter(items, kind, len(data)).reshape(shape)
    values = np.frombuffer(_bytes(data), kind)
    if axes is not None:
        return values.reshape(shape).transpose(expect_type(tuple, axes)).copy()
    return values.reshape(shape, order=order).copy()


def _scalar(kind: Any, data: Any) -> Any:
    return _array(data, kind, ())[()] if expect_type(np.dtype, kind).itemsize else kind.type()


def with_state(target: Any, state: Any) -> Any:
    """`target` after pickle's BUILD, or a new object in its place. None if they do not fit.

    Rows within rows and rows of objects do not, since NumPy recurses through them without limit.
    """
    match target, state:
        case OrderedDict() | datetime.timezone(), dict():
            versions.add(target, versions.parse(state.get(versions.ATTRIBUTE)))
            return target
        case argparse.Namespace() | types.SimpleNamespace(), dict():
            vars(target).update(state)
            return target
        case UUID(), {"int": int(number)}:
            return UUID(int=number)
        case np.dtype(), (_, _, (np.dtype() as base, tuple(shape)), *_):
            return None if base.kind == "V" else np.dtype((base, shape))
        case np.dtype(), (_, _, _, tuple(names), dict(fields), int(size), *_):
            formats = [expect_type(np.dtype, fields[name][0]) for name in names]
            offsets = [fields[name][1] for name in names]
            layout: Any = {"names": names, "formats": formats, "offsets": offsets, "itemsize": size}
            return None if any(f.base.names or f.hasobject for f in formats) else np.dtype(layout)
        case np.dtype(kind="m" | "M"), (_, str(order), *_, (_, (unit, int(count), *_))):
            return np.dtype(f"{order}{target.kind}8[{count}{_bytes(unit).decode()}]")
        case np.dtype(), (_, "<" | ">" | "|" | "=" as order, *_):
            return np.dtype(order + target.str[1:])
        case np.ndarray(), (_, shape, np.dtype() as kind, fortran, data):
            return _array(data, kind, shape, "F" if fortran else "C")
        case Tensor(), (Tensor() as values, _, _, requires_grad, _):  # a parameter before 2018
            target._set_data(values)
            return target.requires_grad_(bool(requires_grad))
    return None


def full_name(thing: Any) -> str:
    return f"{thing.__module__}.{thing.__qualname__}"


_Maker = Callable[..., Any]
# These are immutable, and their `__reduce_ex__` gives all there is to them.
VALUES: dict[type, _Maker] = {
    **{cls: _moment(cls) for cls in (datetime.date, datetime.time, datetime.datetime)},
    datetime.timedelta: datetime.timedelta,
    datetime.timezone: datetime.timezone,
    Decimal: lambda text: Decimal(expect_type(str, text)),
    Fraction: _fraction,
    ZoneInfo: lambda name, _cached=True: ZoneInfo(name),
    UUID: lambda text="0" * 32: UUID(text),
}
_CLASSES: dict[type, _Maker] = {
    **VALUES,
    OrderedDict: lambda pairs=(): OrderedDict(
        (key(k), v) for k, v in expect_type(list | tuple, pairs)
    ),
    Counter: lambda counts: Counter(expect_type(dict, counts)),
    defaultdict: lambda factory=None: defaultdict(factory if isinstance(factory, type) else None),
    deque: lambda items=(), maxlen=None: deque(expect_type(list | tuple, items), maxlen),
    dict: lambda: {},
    list: lambda: [],
    set: lambda items=None: set(map(key, expect_type(list, items or []))),
    frozenset: lambda items: frozenset(map(key, expect_type(list, items))),
    bytes: lambda: b"",
    bytearray: lambda *data: bytearray(_bytes(*data)),
    complex: lambda real, imag: complex(expect_type(float, real), expect_type(float, imag)),
    range: range,
    slice: lambda *bounds: slice(*(expect_type(int | np.integer | None, x) for x in bounds)),
    time.struct_time: lambda fields, more: time.struct_time(expect_type(tuple, fields), more),
    argparse.Namespace: lambda: argparse.Namespace(),
    types.SimpleNamespace: lambda: types.SimpleNamespace(),
    np.dtype: _dtype,
    np.ndarray: lambda: np.empty(0),
}
_PATHS = {
    **{"Path": Path, "PurePosixPath": PurePosixPath, "PureWindowsPath": PureWindowsPath},
    "PosixPath": PurePosixPath if os.name == "nt" else Path,
    "WindowsPath": Path if os.name == "nt" else PureWindowsPath,
}
# By dotted name, what a pickle gets when it calls that.
MAKERS: dict[str, _Maker] = {
    **{full_name(cls): make for cls, make in _CLASSES.items()},
    **{f"pathlib.{name}": cls for name, cls in _PATHS.items()},
    "zoneinfo.ZoneInfo._unpickle": VALUES[ZoneInfo],
    "_codecs.encode": _bytes,
    "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
    "numpy._core.multiarray.scalar": _scalar,
    "numpy._core.numeric._frombuffer": _array,
}
# And what it gets when it only refers to it, as a `defaultdict(int)` does.
CONSTANTS: dict[str, Any] = {
    **{
        full_name(cls): cls
        for cls in (*_CLASSES, bool, int, float, str, tuple, *np.sctypeDict.values())
    },
    "builtins.Ellipsis": ...,
}
