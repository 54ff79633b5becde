"""Reading a pickle as data.

`pickle.Unpickler`, even with a strict `find_class`, calls and changes whatever is on its stack and
allocates what a length claims. This interpreter builds containers itself, and calls only the
functions that it was given.
"""

import argparse
import pickletools
import re
from collections import Counter, OrderedDict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import PurePosixPath, PureWindowsPath
from typing import IO, Any

import numpy as np

from faltung._core.tensor import Tensor
from faltung._io.reading import BadFile, bytes_left, of_kind

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple, "EMPTY_SET": set}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
# How many items these take from the stack. Their plural forms take all down to a mark.
_OPERANDS = {"TUPLE1": 1, "TUPLE2": 2, "TUPLE3": 3, "APPEND": 1, "SETITEM": 2}
_MAX_KEY_LENGTH = 64
_MAX_LINE = 1 << 16
# Python's pickler gives up at half of this.
_MAX_DEPTH = 1000
# A pickle can name a long value in two bytes, and have it converted each time. This many times its
# own size may be converted in all. An array in protocol 2 takes two.
_MAX_CONVERSIONS = 8
_CONTAINERS = (list, tuple, set, frozenset, dict)


@dataclass(frozen=True)
class Maker:
    """What a pickle gets in place of a class or function: the one thing that it may call."""

    make: Callable[..., Any]


class Source:
    """The next `size` bytes of a file, or all the rest. A longer read fails without allocating."""

    def __init__(self, file: IO[bytes], size: int | None = None) -> None:
        self._file = file
        self.left = bytes_left(file) if size is None else size

    def read(self, count: int) -> bytes:
        data = self._file.read(count) if 0 <= count <= self.left else b""
        if len(data) != count:
            raise BadFile(f"it is cut short or corrupt: {count} bytes are due, {self.left} left")
        self.left -= count
        return data

    def readline(self) -> bytes:
        line = bytearray()
        while not line.endswith(b"\n"):
            if len(line) == _MAX_LINE:
                raise BadFile(f"it is corrupt: a name or number runs for over {_MAX_LINE} bytes")
            line += self.read(1)
        return bytes(line)


def unpickle(
    source: Source,
    names: Mapping[str, Any],
    unknown: Callable[[str], BadFile],
    persistent: Callable[[Any], Any],
) -> Any:
    """The next object in `source`, where a dotted name stands for its entry in `names`.

    Nonsense in the data raises `BadFile` or the built-in error of the operation that it breaks.
    """
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    opcodes: Any = source
    size, converted = source.left, 0

    def charge(values: tuple[Any, ...]) -> None:
        nonlocal converted
        lengths = (len(v) for v in values if isinstance(v, (str, bytes, bytearray, *_CONTAINERS)))
        converted += sum(length for length in (len(values), *lengths) if length > _MAX_KEY_LENGTH)
        if converted > _MAX_CONVERSIONS * (size - source.left):
            raise BadFile(f"its pickle expands to over {_MAX_CONVERSIONS} times its size")

    def named(name: str) -> Any:
        name = name.replace("__builtin__.", "builtins.").replace("numpy.core.", "numpy._core.")
        if name not in names and name not in _PLAIN_DATA:
            raise unknown(name)
        return names[name] if name in names else _PLAIN_DATA[name]

    argument: Any
    for opcode, argument, _ in pickletools.genops(opcodes):
        op = opcode.name
        if op in _OPERANDS:
            items = [stack.pop() for _ in range(_OPERANDS[op])][::-1]
        elif op in ("TUPLE", "APPENDS", "SETITEMS", "ADDITEMS", "FROZENSET"):
            items, stack = stack, marked.pop()
        match op:
            case "PROTO" | "FRAME" | "STOP":
                pass
            case _ if op in _LITERALS:
                stack.append(argument)
            case _ if op in _CONSTANTS:
                stack.append(_CONSTANTS[op])
            case _ if op in _EMPTY:
                stack.append(_EMPTY[op]())
            case "BINSTRING" | "SHORT_BINSTRING":  # Python 2 had one type for text and bytes
                stack.append(argument.encode("latin-1").decode(errors="surrogateescape"))
            case "MARK":
                marked.append(stack)
                stack = []
            case "BINPUT" | "LONG_BINPUT" | "MEMOIZE":
                memo[len(memo) if op == "MEMOIZE" else argument] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                list.extend(stack[-1], items)
            case "SETITEM" | "SETITEMS":
                _set_items(stack[-1], list(zip(items[::2], items[1::2], strict=True)))
            case "ADDITEMS":
                set.update(stack[-1], map(_key, items))
            case "FROZENSET":
                stack.append(frozenset(map(_key, items)))
            case "GLOBAL":
                stack.append(named(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                stack.append(named(".".join([stack.pop(-2), stack.pop()])))
            case "REDUCE" | "NEWOBJ":
                arguments, maker = stack.pop(), stack.pop()
                if not isinstance(maker, Maker) or not isinstance(arguments, tuple):
                    raise BadFile("it is corrupt: it calls something that is not a function")
                charge(arguments)
                stack.append(maker.make(*arguments))
            case "BUILD":
                state = stack.pop()
                charge(state if isinstance(state, tuple) else (state,))
                _set_state(stack[-1], state)
            case "BINPERSID":
                stack.append(persistent(stack.pop()))
            case _:
                raise BadFile(f"it is corrupt, or uses the unsupported pickle instruction {op}")
    _check_depth(stack[-1])
    return stack.pop()


def _check_depth(root: Any) -> None:
    """What is nested without limit would crash whoever hashes it."""
    level, seen = [root], set[int]()
    for _ in range(_MAX_DEPTH + 1):
        containers = {id(v): v for v in level if isinstance(v, _CONTAINERS) and id(v) not in seen}
        if not containers:
            return
        seen.update(containers)
        level = [x for v in containers.values() for x in (v.values() if isinstance(v, dict) else v)]
    raise BadFile(f"its values are nested deeper than the limit of {_MAX_DEPTH} levels")


def _key(value: Any) -> Any:
    """Hashing a deep tuple would overflow the C stack, so keys may be flat tuples at most."""
    parts = value if isinstance(value, tuple) else (value,)
    if len(parts) > _MAX_KEY_LENGTH or any(isinstance(part, tuple) for part in parts):
        raise BadFile("it has a long or nested tuple as a key, which is not supported")
    return value


def _set_items(target: Any, pairs: Any) -> Any:
    if not isinstance(target, dict) or not isinstance(pairs, list | tuple):
        raise BadFile("it is corrupt: it puts items into something that is not a dict")
    for key, value in pairs:
        target[_key(key)] = value
    return target


class _DType:
    """NumPy's, which a pickle makes first and gives its byte order later."""

    def __init__(self, code: str, *_flags: Any) -> None:
        if not re.fullmatch(r"[biufcUS]\d{1,4}", code):
            raise BadFile(f"it holds NumPy data of type {code!r}, which is not supported")
        self.dtype = np.dtype(code)


def _bytes(data: Any, encoding: str = "utf-8") -> bytes:
    if not isinstance(data, str | bytes | bytearray) or encoding not in ("utf-8", "latin1"):
        raise BadFile("it is corrupt: it has something else in place of bytes")
    return data.encode(encoding, "surrogateescape") if isinstance(data, str) else bytes(data)


def _array(data: Any, kind: _DType, shape: Any, order: Any = "C") -> Any:
    return np.frombuffer(_bytes(data), kind.dtype).reshape(shape, order=order).copy()


def _set_state(target: Any, state: Any) -> None:
    match target, state:
        case OrderedDict(), dict():
            pass  # the version numbers of a state dict's modules
        case argparse.Namespace(), dict():
            vars(target).update(state)
        case _DType(), (_, "<" | ">" | "|" | "=" as order, *_):
            target.dtype = target.dtype.newbyteorder(order)
        case np.ndarray(), (_, shape, _DType() as kind, fortran, data):
            values = _array(data, kind, shape, "F" if fortran else "C")
            target.__setstate__(values.__reduce__()[2])
        case Tensor(), (Tensor() as values, _, _, requires_grad, _):  # a parameter before 2018
            target._set_data(values)
            target.requires_grad = bool(requires_grad)
        case _:
            raise BadFile(f"it is corrupt: it gives a state to a {type(target).__name__}")


# What checkpoints hold besides tensors: settings, scores and the states of generators.
_PLAIN_DATA: dict[str, Any] = {
    name: Maker(make)
    for name, make in dict[str, Callable[..., Any]](
        {
            "collections.OrderedDict": lambda pairs=(): _set_items(OrderedDict(), pairs),
            "collections.Counter": lambda counts: Counter(of_kind(dict, counts)),
            "collections.defaultdict": lambda factory=None: {},
            "builtins.dict": lambda: {},
            "builtins.list": lambda: [],
            "builtins.set": lambda items=None: set(map(_key, of_kind(list, items or []))),
            "builtins.frozenset": lambda items: frozenset(map(_key, of_kind(list, items))),
            "builtins.bytes": lambda: b"",
            "builtins.bytearray": lambda data=b"": bytearray(_bytes(data)),
            "builtins.complex": lambda real, imag: complex(
                of_kind(float, real), of_kind(float, imag)
            ),
            "_codecs.encode": _bytes,
            "argparse.Namespace": lambda: argparse.Namespace(),
            **dict.fromkeys(["pathlib.PosixPath", "pathlib._local.PosixPath"], PurePosixPath),
            **dict.fromkeys(["pathlib.WindowsPath", "pathlib._local.WindowsPath"], PureWindowsPath),
            "numpy.dtype": _DType,
            "numpy.ndarray": lambda: np.empty(0),
            "numpy._core.multiarray._reconstruct": lambda *_: np.empty(0),
            "numpy._core.multiarray.scalar": lambda kind, data: _array(data, kind, ())[()],
            "numpy._core.numeric._frombuffer": _array,
        }
    ).items()
}
