"""Reading a pickle as data.

`pickle.Unpickler`, even with a strict `find_class`, calls and changes whatever is on its stack and
allocates what a length claims. This interpreter builds containers itself, and calls only the
functions that it was given.
"""

import argparse
import pickletools
import re
import types
from collections import deque
from collections.abc import Callable, Mapping
from typing import IO, Any
from zoneinfo import ZoneInfoNotFoundError

import numpy as np

from faltung._io import plain
from faltung._io.plain import Record
from faltung._io.reading import BadFile, bytes_left, expect_type

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False}
_EMPTY = {"EMPTY_LIST": list, "EMPTY_DICT": dict, "EMPTY_TUPLE": tuple, "EMPTY_SET": set}
_LITERALS = {
    *("INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "BINFLOAT"),
    *("BINUNICODE", "SHORT_BINUNICODE", "BINUNICODE8"),
    *("BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"),
}
# How many items these take from the stack.
_OPERANDS = {
    **dict.fromkeys(["TUPLE1", "APPEND", "BUILD", "BINPERSID", "POP"], 1),
    **dict.fromkeys(["TUPLE2", "SETITEM", "STACK_GLOBAL", "REDUCE", "NEWOBJ"], 2),
    **dict.fromkeys(["TUPLE3", "NEWOBJ_EX"], 3),
}
_TAKE_ALL_TO_MARK = ("TUPLE", "APPENDS", "SETITEMS", "ADDITEMS", "FROZENSET", "POP_MARK", "OBJ")
# Patterns for what other versions of Python and NumPy call things. Protocol 2 has Python 2's names.
_RENAMED = {
    r"^__builtin__\.": "builtins.",
    r"^builtins\.xrange$": "builtins.range",
    r"^builtins\.long$": "builtins.int",
    r"^builtins\.unicode$": "builtins.str",
    r"^copy_reg\.": "copyreg.",
    r"^numpy\.core\.": "numpy._core.",
    r"^pathlib\._local\.": "pathlib.",
}
# Protocol 2 reaches a nested class or a class method through this.
_GETATTR = "builtins.getattr"
# It wraps the call that makes a tensor, to add a subclass and attributes, which are dropped.
_SUBCLASSED = "torch._tensor._rebuild_from_type_v2"
_MAX_LINE = 1 << 16
_MAX_NAME = 300
# Python's pickler gives up at half of this.
_MAX_DEPTH = 1000
# A pickle can name a long value in two bytes, and have it converted each time. This many times its
# own size may be converted in all. An array in protocol 2 takes two.
_MAX_CONVERSIONS = 8
_MAX_FREE_LENGTH = 64
_CONTAINERS = (list, tuple, set, frozenset, dict, deque)
_OBJECTS = (Record, argparse.Namespace, types.SimpleNamespace)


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


class Builder:
    """Does what a pickle asks of classes and functions, which it knows by dotted name.

    A name in `constants` stands for its entry, and a call of one in `makers` is a call of its
    entry. For any other, `admit` gives a class or function that the user trusts, gives None to have
    records made, or raises.
    """

    def __init__(
        self,
        constants: Mapping[str, Any],
        makers: Mapping[str, Callable[..., Any]],
        admit: Callable[[str], Any],
    ) -> None:
        self._constants, self._makers = {**plain.CONSTANTS, **constants}, {**plain.MAKERS, **makers}
        self._admit = admit
        self._things: dict[str, Any] = {}
        # These two go by `id`, of what `_things` keeps alive.
        self._names: dict[int, str] = {}
        self._trusted: set[int] = set()

    def named(self, name: str) -> Any:
        if name not in self._things:
            modern = name[:_MAX_NAME]
            for old, new in _RENAMED.items():
                modern = re.sub(old, new, modern)
            thing = self._constants.get(modern, Record(modern))
            is_known = modern in self._constants or modern in self._makers
            if (
                not is_known
                and modern not in (_GETATTR, _SUBCLASSED)
                and (own := self._admit(modern))
            ):
                self._trusted.add(id(thing := own))
            self._things[name], self._names[id(thing)] = thing, modern
        return self._things[name]

    def call(self, op: str, callee: Any, arguments: Any, keywords: Any = None) -> Any:
        name, arguments = self._names.get(id(callee)), expect_type(tuple, arguments)
        if id(callee) in self._trusted:
            if op == "REDUCE":
                return callee(*arguments)
            return callee.__new__(callee, *arguments, **keywords or {})
        match name, arguments:
            case _, (owner, str(member)) if name == _GETATTR and id(owner) in self._names:
                if id(owner) in self._trusted and isinstance(vars(owner).get(member), owner):
                    return vars(owner)[member]  # of an enum
                return self.named(f"{self._names[id(owner)]}.{member}")
            case _, (function, _, inner, _) if name == _SUBCLASSED:
                return self.call(op, function, inner)
            case str(), _ if name in self._makers:
                try:
                    return self._makers[name](*arguments)
                except ZoneInfoNotFoundError:  # this machine lacks the zone
                    self._admit(name)
                except (BadFile, TypeError):
                    if not _has_record(arguments):  # such as a date in a zone of another package
                        raise
            case str(), _:
                self._admit(name)
            case _ if isinstance(callee, Record):
                name, arguments = "operator.call", (callee, *arguments)
            case _:
                raise BadFile("it is corrupt: it calls something that is not a function")
        return Record(name, (*arguments, keywords) if keywords else arguments)

    def with_state(self, target: Any, state: Any) -> Any:
        """The target, or what takes its place."""
        if isinstance(target, Record) and target.args is not None:
            target.state = state
        elif id(type(target)) in self._trusted and hasattr(target, "__setstate__"):
            target.__setstate__(state)
        elif id(type(target)) in self._trusted:
            # A class with slots has a second table.
            for table in state if isinstance(state, tuple) else [state]:
                for name, value in (table or {}).items():
                    object.__setattr__(target, name, value)
        elif (built := plain.with_state(target, state)) is not None:
            return built
        elif isinstance(target, np.dtype | np.ndarray):
            self._admit(name := plain.full_name(type(target)))
            return Record(name, (), state)
        else:
            raise BadFile(f"it is corrupt: it gives a state to a {type(target).__name__}")
        return target


def _has_record(values: tuple[Any, ...]) -> bool:
    return any(isinstance(value, Record) for value in values)


def unpickle(source: Source, builder: Builder, persistent: Callable[[Any], Any]) -> Any:
    """The next object in `source`.

    Nonsense in the data raises `BadFile` or the built-in error of the operation that it breaks.
    """
    stack: list[Any] = []
    marked: list[list[Any]] = []
    memo: dict[Any, Any] = {}
    memo_keys: dict[int, Any] = {}
    opcodes: Any = source
    size, converted = source.left, 0

    def charge(values: tuple[Any, ...]) -> None:
        nonlocal converted
        lengths = (len(v) for v in values if isinstance(v, (str, bytes, bytearray, *_CONTAINERS)))
        converted += sum(length for length in (len(values), *lengths) if length > _MAX_FREE_LENGTH)
        if converted > _MAX_CONVERSIONS * (size - source.left):
            raise BadFile(f"its pickle expands to over {_MAX_CONVERSIONS} times its size")

    argument: Any
    for opcode, argument, _ in pickletools.genops(opcodes):
        op = opcode.name
        if op in _OPERANDS:
            items = [stack.pop() for _ in range(_OPERANDS[op])][::-1]
        elif op in _TAKE_ALL_TO_MARK:
            items, stack = stack, marked.pop()
        match op:
            case "PROTO" | "FRAME" | "STOP" | "POP" | "POP_MARK":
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
                place = memo_keys[id(stack[-1])] = len(memo) if op == "MEMOIZE" else argument
                memo[place] = stack[-1]
            case "BINGET" | "LONG_BINGET":
                stack.append(memo[argument])
            case "TUPLE" | "TUPLE1" | "TUPLE2" | "TUPLE3":
                stack.append(tuple(items))
            case "APPEND" | "APPENDS":
                target = stack[-1].list_items if isinstance(stack[-1], Record) else stack[-1]
                expect_type(list | deque, target).extend(items)
            case "SETITEM" | "SETITEMS":
                target = stack[-1].dict_items if isinstance(stack[-1], Record) else stack[-1]
                for key, value in zip(items[::2], items[1::2], strict=True):
                    expect_type(dict, target)[plain.key(key)] = value
            case "ADDITEMS":
                set.update(stack[-1], map(plain.key, items))
            case "FROZENSET":
                stack.append(frozenset(map(plain.key, items)))
            case "GLOBAL":
                stack.append(builder.named(argument.replace(" ", ".")))
            case "STACK_GLOBAL":
                charge(tuple(items))
                stack.append(builder.named(".".join(items)))
            case "REDUCE" | "NEWOBJ" | "NEWOBJ_EX":
                charge(expect_type(tuple, items[1]))
                stack.append(builder.call(op, *items))
            case "OBJ":  # an old-style class of Python 2
                charge(tuple(items))
                stack.append(builder.call(op, items[0], tuple(items[1:])))
            case "BUILD":
                target, (state,) = stack.pop(), items
                charge(state if isinstance(state, tuple) else (state,))
                stack.append(builder.with_state(target, state))
                if memo.get(place := memo_keys.get(id(target))) is target:
                    memo[place] = stack[-1]
            case "BINPERSID":
                stack.append(persistent(*items))
            case _:
                raise BadFile(f"it is corrupt, or uses the unsupported pickle instruction {op}")
    _check_depth(stack[-1])
    return stack.pop()


def _check_depth(root: Any) -> None:
    """What is nested without limit would crash whoever hashes it."""
    level, seen = [root], set[int]()
    for _ in range(_MAX_DEPTH + 1):
        level = [vars(v) if isinstance(v, _OBJECTS) else v for v in level]
        containers = {id(v): v for v in level if isinstance(v, _CONTAINERS) and id(v) not in seen}
        if not containers:
            return
        seen.update(containers)
        level = [x for v in containers.values() for x in (v.values() if isinstance(v, dict) else v)]
    raise BadFile(f"its values are nested deeper than the limit of {_MAX_DEPTH} levels")
