"""The Lua objects of a Torch7 file, as inert data."""

import math
import re
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from faltung import _native
from faltung._io.reading import BadFile, Options
from faltung._io.t7.streams import Stream
from faltung._memory import Place
from faltung._ops.interop import from_numpy
from faltung._tensor import Tensor

_NIL, _NUMBER, _STRING, _TABLE, _INSTANCE, _BOOLEAN, _PLAIN_FUNCTION = range(7)
_FUNCTIONS = (7, 8)
_ARRAY_CLASS = re.compile(
    r"torch\.(?:Cuda)?(Byte|Char|Short|Int|Long|Half|Float|Double|)(Tensor|Storage)"
)
_ELEMENTS = {
    **{"Byte": "u1", "Char": "i1", "Short": "i2", "Int": "i4", "Long": "i8"},
    **{"Half": "f2", "Float": "f4", "": "f4", "Double": "f8"},
}
_MAX_RANK = 64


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
    def __init__(self, stream: Stream, options: Options) -> None:
        self._stream, self._options = stream, options
        self._objects: dict[int, Any] = {}

    def object(self) -> Any:
        """The next object. Whole numbers become ints, and functions None."""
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
            return self._skip_function()
        if tag not in (_TABLE, _INSTANCE, *_FUNCTIONS):
            raise BadFile(f"it is corrupt: {tag} is not the tag of a Torch7 object")
        number = stream.int()
        if number not in self._objects:
            self._objects[number] = None
            if tag == _TABLE:
                self._table(number)
            elif tag == _INSTANCE:
                self._instance(number)
            else:
                self._skip_function()
        return self._objects[number]

    def _string(self) -> str:
        # Lua's strings are bytes, which this keeps whatever their encoding.
        return self._stream.raw(self._stream.int()).decode(errors="surrogateescape")

    def _skip_function(self) -> None:
        self._string()
        self.object()  # its upvalues

    def _table(self, number: int) -> None:
        table = self._objects[number] = Table()
        for _ in range(self._stream.int()):
            key = self.object()
            table.entries[key] = self.object()

    def _instance(self, number: int) -> None:
        name = self._string()
        if name.startswith("V "):
            name = self._string()
        if array := _ARRAY_CLASS.fullmatch(name):
            read = self._tensor if array[2] == "Tensor" else self._storage
            self._objects[number] = read(_ELEMENTS[array[1]])
            return
        instance = self._objects[number] = Instance(name)
        try:
            instance.fields = self.object()
        except BadFile as error:
            # A class of another package may write itself in any way.
            if name.startswith(("nn.", "cudnn.")):
                raise
            raise BadFile(f"{error}, within an object of the unknown class {name}") from None

    def _storage(self, dtype: str) -> Tensor:
        values = self._stream.array(dtype, self._stream.long())
        return self._options.place(_native.clone(from_numpy(values)))

    def _tensor(self, dtype: str) -> Tensor:
        rank = self._stream.int()
        shape, strides = (tuple(self._stream.array("i8", rank).tolist()) for _ in range(2))
        place, storage = Place(shape, strides, self._stream.long() - 1), self.object()
        if not shape:
            return self._options.place(_native.clone(from_numpy(np.empty(0, dtype))))
        if not (
            isinstance(storage, Tensor)
            and storage._strides == (1,)
            and rank <= _MAX_RANK
            and min(*shape, *strides, place.offset) >= 0
            and math.prod(filter(None, shape)) < 2**59
            and place.end <= storage.numel()
        ):
            raise BadFile(
                f"it is corrupt: a tensor of shape {shape}, strides {strides} and offset "
                f"{place.offset} does not lie within its storage"
            )
        return place.within(storage)
