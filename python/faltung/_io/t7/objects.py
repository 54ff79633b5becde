"""The Lua objects of a Torch7 file, as inert data."""

import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faltung import _native
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._io.reading import MAX_RANK, BadFile, LoadOptions, view_of
from faltung._io.t7.streams import Stream
from faltung._ops.interop import from_numpy

_NIL, _NUMBER, _STRING, _TABLE, _INSTANCE, _BOOLEAN, _PLAIN_FUNCTION = range(7)
_FUNCTIONS = (7, 8)
_ARRAY_CLASS = re.compile(
    r"torch\.(?:Cuda)?(Byte|Char|Short|Int|Long|Half|Float|Double|)(Tensor|Storage)"
)
_ELEMENTS = {
    **{"Byte": "u1", "Char": "i1", "Short": "i2", "Int": "i4"},
    **{"Half": "f2", "Float": "f4", "": "f4", "Double": "f8"},
}
# A container of layers takes three levels: itself, its fields and its list.
_MAX_DEPTH = 300
TOO_DEEP = f"its tables are nested too deeply; the limit is {_MAX_DEPTH} levels"


@dataclass(eq=False)
class Table:
    entries: dict[Any, Any] = field(default_factory=dict)

    def as_list(self) -> list[Any] | None:
        """Its values, if its keys are 1, 2, ..."""
        keys = range(1, len(self.entries) + 1)
        return [self.entries[k] for k in keys] if self.entries.keys() == set(keys) else None


@dataclass(eq=False)
class Instance:
    """An object of a Lua class. `fields` is a table unless the class wrote something of its own."""

    name: str
    fields: Any = None


class Parser:
    def __init__(self, stream: Stream, options: LoadOptions) -> None:
        self._stream, self._options = stream, options
        self._objects: dict[int, Any] = {}
        self.has_tensors = False

    def object(self, depth: int = 0) -> Any:
        """The next object. Whole numbers become ints, and functions None."""
        if depth > _MAX_DEPTH:
            raise BadFile(TOO_DEEP)
        stream = self._stream
        tag = stream.int()
        if tag == _NIL:
            return None
        if tag == _NUMBER:
            number = stream.array("f8", 1).item()
            return int(number) if number.is_integer() and abs(number) <= 2**53 else number
        if tag == _STRING:
            return self._string()
        if tag == _BOOLEAN:
            return stream.int() != 0
        if tag == _PLAIN_FUNCTION:
            return self._skip_function(depth + 1)
        if tag not in (_TABLE, _INSTANCE, *_FUNCTIONS):
            raise BadFile(f"it is corrupt: {tag} is not the tag of a Torch7 object")
        number = stream.int()
        if number not in self._objects:
            self._objects[number] = None
            if tag == _TABLE:
                self._table(number, depth + 1)
            elif tag == _INSTANCE:
                self._instance(number, depth + 1)
            else:
                self._skip_function(depth + 1)
        return self._objects[number]

    def _string(self) -> str:
        # Lua's strings are bytes, which this keeps whatever their encoding.
        return self._stream.raw(self._stream.int()).decode(errors="surrogateescape")

    def _skip_function(self, depth: int) -> None:
        self._string()
        self.object(depth)  # its upvalues

    def _table(self, number: int, depth: int) -> None:
        table = self._objects[number] = Table()
        for _ in range(self._stream.int()):
            key = self.object(depth)
            table.entries[key] = self.object(depth)

    def _instance(self, number: int, depth: int) -> None:
        name = self._string()
        if name.startswith("V "):
            name = self._string()
        if array := _ARRAY_CLASS.fullmatch(name):
            dtype = self._stream.long_dtype if array[1] == "Long" else _ELEMENTS[array[1]]
            is_tensor = array[2] == "Tensor"
            self._objects[number] = (
                self._tensor(dtype, depth) if is_tensor else self._storage(dtype)
            )
            return
        instance = self._objects[number] = Instance(name)
        try:
            instance.fields = self.object(depth)
        except BadFile as error:
            # A class of another package may write itself in any way.
            if name.startswith(("nn.", "cudnn.")) or "unknown class" in str(error):
                raise
            raise BadFile(f"{error}, within an object of the unknown class {name[:80]}") from None

    def _storage(self, dtype: str) -> Tensor:
        values = self._stream.array(dtype, self._stream.long())
        return self._options.place(_native.clone(from_numpy(values)))

    def _tensor(self, dtype: str, depth: int) -> Tensor:
        rank, self.has_tensors = self._stream.int(), True
        shape, strides = (
            tuple(self._stream.array(self._stream.long_dtype, rank).tolist()) for _ in range(2)
        )
        place, storage = ViewLayout(shape, strides, self._stream.long() - 1), self.object(depth)
        if not shape:
            return self._options.place(_native.clone(from_numpy(np.empty(0, dtype))))
        if not (isinstance(storage, Tensor) and storage._strides == (1,)):
            raise BadFile(f"it is corrupt: a tensor of shape {shape[:MAX_RANK]} has no storage")
        return view_of(storage, place)
