"""Writes the zip archives of `torch.save`, with only what `weights_only=True` accepts.

The pickle is written by hand, since `pickle` names a class only after importing it.
"""

import enum
import pickle
import struct
import sys
import zipfile
from collections import Counter, OrderedDict
from collections.abc import Callable, Iterable
from typing import IO, Any

import numpy as np

from faltung import _native
from faltung._core import versions
from faltung._core.memory import ViewLayout, spans
from faltung._core.tensor import Tensor
from faltung._core.types import Size
from faltung._io.encode import Path, check_depth, refusal
from faltung._ops.interop import to_stored
from faltung.nn import Parameter

_STORAGES = {
    _native.bool_: "Bool",
    _native.uint8: "Byte",
    _native.int8: "Char",
    _native.int16: "Short",
    _native.int32: "Int",
    _native.int64: "Long",
    _native.float16: "Half",
    _native.bfloat16: "BFloat16",
    _native.float32: "Float",
    _native.float64: "Double",
}
# Where values start in the archive, so that `torch.load(mmap=True)` can use them in place.
_ALIGNMENT = 64


class _Name(str):
    """A class or function, as `module name`."""


class _Pickler:
    def __init__(self, root: object) -> None:
        # Bytes, and the tensors whose places are only known at the end.
        self._pieces: list[bytes | Tensor] = [pickle.PROTO + b"\2"]
        self._memo: dict[int, tuple[int, object]] = {}
        self._put(root, ())
        self.storages: list[Tensor] = []
        layouts = self._layouts([piece for piece in self._pieces if isinstance(piece, Tensor)])
        pieces, self._pieces = self._pieces, []
        for piece in pieces:
            if isinstance(piece, Tensor):
                self._put_layout(piece, *layouts[piece])
            else:
                self._pieces.append(piece)
        self.pickle = b"".join([*self._pieces, pickle.STOP])  # type: ignore[list-item]

    def _layouts(self, tensors: list[Tensor]) -> dict[Tensor, tuple[int, ViewLayout]]:
        """Tensors that overlap keep their places. The others become row-major, as in PyTorch."""
        layouts = {}
        for span in spans(tensors, join_neighbours=False):
            places = list(map(span.place, span.tensors))
            if len(set(places)) > 1:
                self.storages.append(span.memory())
            else:
                self.storages.append(span.tensors[0])
                places = [_row_major(places[0].shape)] * len(places)
            for tensor, place in zip(span.tensors, places, strict=True):
                layouts[tensor] = len(self.storages) - 1, place
        return layouts

    def _put_layout(self, tensor: Tensor, number: int, place: ViewLayout) -> None:
        kind = _Name(f"torch {_STORAGES[tensor.dtype]}Storage")
        self._put(("storage", kind, str(number), str(tensor.device), self.storages[number].numel()))
        self._pieces.append(pickle.BINPERSID)
        self._put_each([place.offset, tuple(place.shape), tuple(place.strides)], ())

    def _put(self, value: Any, path: Path = ()) -> None:
        check_depth(path)
        if isinstance(value, np.generic) and not isinstance(value.item(), np.generic):
            value = value.item()
        if id(value) in self._memo:
            self._pieces.append(pickle.LONG_BINGET + struct.pack("<I", self._memo[id(value)][0]))
        elif (opcodes := _atom(value)) is not None:
            self._pieces.append(opcodes)
        else:
            self._put_compound(value, path)

    def _put_compound(self, value: Any, path: Path) -> None:
        match value:
            case Tensor():
                self._put_tensor(value)
            case _native.dtype():
                self._put(_Name(f"torch {value.name}"))
            case _native.device():
                self._call("torch device", [str(value)])
            case Size():
                self._call("torch Size", [tuple(value)])
            case tuple():
                self._put_each(value, path, pickle.MARK, pickle.TUPLE)
            case list():
                self._pieces.append(pickle.EMPTY_LIST)
                self._remember(value)
                self._put_each(value, path, pickle.MARK, pickle.APPENDS)
            case dict():
                self._put_dict(value, path)
            case set():
                self._call("builtins set", [sorted(value, key=repr)], path)
            case complex():
                self._call("builtins complex", [value.real, value.imag])
            case bytes():
                self._call("_codecs encode", [value.decode("latin1"), "latin1"])
            case _:
                advice = "save its state_dict()" if hasattr(value, "state_dict") else _PLAIN
                raise refusal(path, f"torch.load would refuse a {type(value).__name__}; {advice}")

    def _put_dict(self, value: dict[Any, Any], path: Path) -> None:
        if isinstance(value, OrderedDict | Counter):
            self._call(
                f"collections {'Counter' if isinstance(value, Counter) else 'OrderedDict'}", []
            )
        else:
            self._pieces.append(pickle.EMPTY_DICT)
        self._remember(value)
        self._pieces.append(pickle.MARK)
        for key, item in value.items():
            self._put(key, (*path, key))
            self._put(item, (*path, key))
        self._pieces.append(pickle.SETITEMS)
        if isinstance(value, OrderedDict) and (numbers := versions.of(value)):
            metadata = {name: {"version": number} for name, number in numbers.items()}
            self._put_each([{versions.ATTRIBUTE: metadata}], path, b"", pickle.BUILD)

    def _put_tensor(self, tensor: Tensor) -> None:
        needs_grad, is_parameter = tensor.requires_grad, isinstance(tensor, Parameter)
        if is_parameter:
            self._put(_Name("torch._utils _rebuild_parameter"))
            self._pieces.append(pickle.MARK)
        self._put(_Name("torch._utils _rebuild_tensor_v2"))
        self._pieces += [pickle.MARK, tensor]
        for flag in [False, needs_grad] if is_parameter else [needs_grad]:
            self._put_each([flag, OrderedDict()], (), b"", pickle.TUPLE + pickle.REDUCE)
        self._remember(tensor)

    def _call(self, name: str, args: list[Any], path: Path = ()) -> None:
        self._put(_Name(name))
        self._put_each(args, path, pickle.MARK, pickle.TUPLE + pickle.REDUCE)

    def _put_each(
        self, items: Iterable[Any], path: Path, start: bytes = b"", end: bytes = b""
    ) -> None:
        self._pieces.append(start)
        for number, item in enumerate(items):
            self._put(item, (*path, number))
        self._pieces.append(end)

    def _remember(self, value: object) -> None:
        self._pieces.append(pickle.LONG_BINPUT + struct.pack("<I", len(self._memo)))
        self._memo[id(value)] = len(self._memo), value


_PLAIN = "convert it to tensors, numbers, text, lists or dicts"


def _atom(value: object) -> bytes | None:
    match value:
        case enum.Enum():
            return None
        case _Name():
            return pickle.GLOBAL + value.replace(" ", "\n").encode() + b"\n"
        case None:
            return pickle.NONE
        case bool():
            return pickle.NEWTRUE if value else pickle.NEWFALSE
        case int() if abs(value) < 2**31:
            return pickle.BININT + struct.pack("<i", value)
        case int() if (count := value.bit_length() // 8 + 1) < 256:
            return pickle.LONG1 + bytes([count]) + value.to_bytes(count, "little", signed=True)
        case float():
            return pickle.BINFLOAT + struct.pack(">d", value)
        case str():
            text = value.encode(errors="surrogatepass")
            return pickle.BINUNICODE + struct.pack("<I", len(text)) + text
    return None


def _row_major(shape: tuple[int, ...]) -> ViewLayout:
    strides = np.cumprod([1, *(max(size, 1) for size in reversed(shape))])[-2::-1]
    return ViewLayout(shape, tuple(strides.tolist()), 0)


def writer(root: object) -> Callable[[IO[bytes]], None]:
    """Raises now if `root` cannot be saved."""
    pickler = _Pickler(root)

    def write(file: IO[bytes]) -> None:
        with zipfile.ZipFile(file, "w") as archive:

            def add(name: str, data: Any) -> None:
                info = zipfile.ZipInfo(f"archive/{name}")
                # The header has 30 bytes, the name, 4 for this padding and 20 for 64-bit sizes.
                padding = -(file.tell() + 54 + len(info.filename)) % _ALIGNMENT
                info.extra = b"FB" + struct.pack("<H", padding) + bytes(padding)
                with archive.open(info, "w", force_zip64=True) as member:
                    member.write(data)

            add("data.pkl", pickler.pickle)
            add("byteorder", sys.byteorder.encode())
            for number, storage in enumerate(pickler.storages):
                values = np.ascontiguousarray(to_stored(storage.detach().contiguous()))
                add(f"data/{number}", values.reshape(-1).view(np.uint8).data)
            add("version", b"3\n")

    return write
