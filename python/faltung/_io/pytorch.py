"""PyTorch's files: a pickle whose tensors refer to storages that are kept beside it.

The container is a zip archive (from PyTorch 1.6), a run of pickles and arrays (before that), or a
tar archive (before 0.1.11, as in the first weights that torchvision published).
"""

import functools
import itertools
import struct
import tarfile
import zipfile
import zlib
from collections.abc import Callable
from dataclasses import dataclass
from reprlib import repr as brief
from typing import IO, Any

import numpy as np

from faltung import _native
from faltung._core import types
from faltung._core.memory import ViewLayout
from faltung._core.tensor import Tensor
from faltung._io import names
from faltung._io.plain import Record
from faltung._io.reading import BadFile, LoadOptions, are_counts, bytes_left, expect_type, view_of
from faltung._io.unpickle import Builder, Source, unpickle
from faltung._ops.interop import decode_bfloat16, from_numpy
from faltung.nn import Module, Parameter

_ZIP = b"PK\x03\x04"
_TAR = (b"././@PaxHeader\0", b"sys_info\0")
_MAGIC_NUMBER = 0x1950A86A20F9469CFC6C
_STREAM_VERSION = 1001
# PyTorch does not compress. An archive that was packed again may expand this many times.
_MAX_EXPANSION = 100
# PyTorch's tar archives have four.
_MAX_TAR_MEMBERS = 16
# Elements are converted this many at a time.
_CHUNK = 1 << 18
_COMPRESSIONS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
_SAVE_WEIGHTS = "Save its weights with torch.save(model.state_dict(), path)"

# What broken data makes the standard library, or one of the functions below, raise.
_NONSENSE = (
    *(
        ArithmeticError,
        AttributeError,
        EOFError,
        LookupError,
        RecursionError,
        TypeError,
        ValueError,
        DeprecationWarning,  # of a backslash in a name, where warnings are errors
    ),
    *(NotImplementedError, struct.error, tarfile.TarError, zipfile.BadZipFile, zlib.error),
)


@dataclass(frozen=True)
class _Element:
    """A type of element: how it is stored, and the dtype that holds it here."""

    stored: np.dtype[Any]
    dtype: _native.dtype

    def decode(self, data: bytes, byte_order: Any) -> Tensor:
        values = np.frombuffer(data, self.stored.newbyteorder(byte_order))
        return from_numpy(decode_bfloat16(values) if self is _ELEMENTS["BFloat16"] else values)


_ELEMENTS = {
    "Bool": _Element(np.dtype("u1"), _native.bool_),
    "Byte": _Element(np.dtype("u1"), _native.uint8),
    "Char": _Element(np.dtype("i1"), _native.int64),
    "Short": _Element(np.dtype("i2"), _native.int64),
    "Int": _Element(np.dtype("i4"), _native.int64),
    "Long": _Element(np.dtype("i8"), _native.int64),
    "Half": _Element(np.dtype("f2"), _native.float32),
    "BFloat16": _Element(np.dtype("u2"), _native.float32),
    "Float": _Element(np.dtype("f4"), _native.float32),
    "Double": _Element(np.dtype("f8"), _native.float64),
}
# For the storages of tensors that faltung lacks: a type that holds them, and how many per element.
_FOREIGN = {
    f"torch.{name}Storage": (_ELEMENTS[element], count)
    for name, element, count in [
        *(("ComplexFloat", "Float", 2), ("ComplexDouble", "Double", 2), ("QInt32", "Int", 1)),
        *(("QInt8", "Char", 1), ("QUInt8", "Byte", 1), ("QUInt4x2", "Byte", 1)),
    ]
}


class _Storage:
    def __init__(self, element: _Element, values: Tensor, count: int) -> None:
        self.element, self.values, self.count = element, values, count

    def fill(self, source: Source, byte_order: Any = "<") -> None:
        for start in range(0, len(self.values), _CHUNK):
            part = self.values[start : start + _CHUNK]
            data = source.read(len(part) * self.element.stored.itemsize)
            _native.copy_(part, self.element.decode(data, byte_order))

    def part(self, start: Any, count: Any) -> Tensor:
        return _tensor(self.values, start, (count,), (1,))


class _Reader:
    """Reads one file, and allocates no more elements than that can hold."""

    def __init__(self, file: IO[bytes], options: LoadOptions) -> None:
        self._file, self._options = file, options
        self._room = bytes_left(file)
        self._storages: dict[str | int, _Storage] = {}
        self._builder = Builder(_CONSTANTS, _MAKERS, functools.partial(_admit, options))

    def _load(self, source: Source, persistent: Callable[[Any], Any] = {}.__getitem__) -> Any:
        return unpickle(source, self._builder, persistent)

    def _new_storage(self, key: str | int, element: Any, count: Any) -> _Storage:
        element, each = _FOREIGN[element.name] if isinstance(element, Record) else (element, 1)
        if not isinstance(element, _Element) or not are_counts(count):
            raise BadFile(f"it is corrupt: storage {key} lacks a type or a size")
        self._room -= count * each * element.stored.itemsize
        if self._room < 0:
            raise BadFile("it is cut short or corrupt: its tensors need more bytes than it has")
        values = _native.empty([count * each], element.dtype, None)
        self._storages[key] = _Storage(element, values, count)
        return self._storages[key]

    def _resolver(self, prepare: Callable[[str, _Storage], object]) -> Callable[[Any], Any]:
        """Turns the pickle's references into vectors, and has each new one prepared."""

        def resolve(reference: Any) -> Tensor | Record:
            match reference:
                case ("storage", element, str(key), str(location), count, *view):
                    if key not in self._storages:
                        prepare(key, storage := self._new_storage(key, element, count))
                        storage.values = self._options.place(storage.values, location)
                    storage = self._storages[key]
                    if isinstance(element, Record):
                        return Record(element.name, (storage.values,))
                    if storage.element != element:
                        raise BadFile(f"it is corrupt: storage {key} has two types")
                    start, count = view[0][1:] if view and view[0] else (0, storage.count)
                    return storage.part(start, count)
                case ("module", Record() as cls, *_source_code):  # in the format before 1.6
                    return cls
            raise BadFile("it is corrupt: it refers to something that is not a storage")

        return resolve

    def read_zip(self) -> Any:
        try:
            archive = zipfile.ZipFile(self._file)
        except zipfile.BadZipFile as error:
            raise BadFile(f"it is a zip archive that is cut short or corrupt ({error})") from None
        roots = [n.removesuffix("data.pkl") for n in archive.namelist() if _is_main_pickle(n)]
        if len(roots) != 1:
            if (listed := archive.namelist()) and all(name.endswith(".npy") for name in listed):
                raise BadFile("it is a NumPy .npz archive; read it with numpy.load")
            raise BadFile(
                f"it is a zip archive of {brief(listed)}, not one of torch.save; unpack it first"
            )
        members = {info.filename.removeprefix(roots[0]): info for info in archive.infolist()}
        if "constants.pkl" in members:
            raise BadFile(f"it is a TorchScript program. {_SAVE_WEIGHTS}, or export it to ONNX")
        if any(info.compress_type != zipfile.ZIP_STORED for info in members.values()):
            self._room *= _MAX_EXPANSION
        if sum(info.file_size for info in members.values()) > self._room:
            raise BadFile(f"it is corrupt, or compressed over {_MAX_EXPANSION} times")

        def member(name: str) -> Source:
            if name not in members or members[name].header_offset < 0:
                raise BadFile(f"it is corrupt: the archive lacks {name}")
            info: Any = members[name]
            if info.flag_bits & 1 or info.compress_type not in _COMPRESSIONS:
                raise BadFile("it is corrupt, encrypted, or compressed otherwise than by deflate")
            info.CRC = info.CRC or None  # PyTorch can be told to write no checksums
            return Source(archive.open(info), info.file_size)

        order = "<"
        if "byteorder" in members:
            source = member("byteorder")
            order = {b"little": "<", b"big": ">"}[source.read(source.left)]

        def fill(key: str, storage: _Storage) -> None:
            source = member(f"data/{key}")
            storage.fill(source, order)
            if source.left:
                raise BadFile(f"it is corrupt: storage {key} has {source.left} bytes too many")

        return self._load(member("data.pkl"), self._resolver(fill))

    def read_stream(self) -> Any:
        source = Source(self._file)
        if (self._load(source), self._load(source)) != (_MAGIC_NUMBER, _STREAM_VERSION):
            raise BadFile("it is corrupt: it starts like a file of PyTorch, of no known version")
        self._load(source)  # a description of the machine; the data is little-endian on any
        # The first reading converts values that are yet to come, and must not stumble over them.
        resolve = self._resolver(lambda _, storage: storage.values.zero_())
        start = self._file.tell()
        self._load(source, resolve)
        keys = self._load(source)
        if not all(isinstance(key, str) for key in keys) or sorted(keys) != sorted(self._storages):
            raise BadFile("it is corrupt: its storages are not the ones that its tensors use")
        for key in keys:
            if _integers(source, 1) != (self._storages[key].count,):
                raise BadFile(f"it is corrupt: storage {key} has the wrong size")
            self._storages[key].fill(source)
        # The values come last, and some tensors are converted from them, so this reading counts.
        end = self._file.tell()
        self._file.seek(start)
        result = self._load(Source(self._file), resolve)
        self._file.seek(end)
        return result

    def read_tar(self) -> Any:
        with tarfile.open(fileobj=self._file, mode="r:") as archive:
            # A negative size leads `tarfile` in a circle.
            listed = itertools.islice(archive, _MAX_TAR_MEMBERS)
            members = {info.name: info for info in listed if info.isreg()}
        if not members.keys() >= {"storages", "tensors", "pickle"}:
            raise BadFile(
                "it is a tar archive that is cut short, or not one of torch.save; unpack it first"
            )

        def member(name: str) -> Source:
            self._file.seek(members[name].offset_data)
            return Source(self._file, min(members[name].size, bytes_left(self._file)))

        source = member("storages")
        for _ in range(self._load(source)):
            key, location, element = self._load(source)
            storage = self._new_storage(int(key), element, *_integers(source, 1))
            storage.fill(source)
            storage.values = self._options.place(storage.values, str.strip(location))
        objects: dict[Any, Tensor] = {key: found.values for key, found in self._storages.items()}
        for key, whole, start, count in expect_type(list, self._load(source)):
            objects[int(key)] = _tensor(objects[int(whole)], start, (count,), (1,))

        source = member("tensors")
        for _ in range(self._load(source)):
            key, whole, _ = self._load(source)
            rank, _ = struct.unpack("<ii", source.read(8))
            shape, strides, (offset,) = (_integers(source, count) for count in (rank, rank, 1))
            # Back then a tensor without dimensions was empty.
            layout = (shape, strides) if rank else ((0,), (1,))
            objects[int(key)] = _tensor(objects[int(whole)], offset, *layout)
        return self._load(member("pickle"), lambda key: objects[int(key)])


def recognises(head: bytes) -> bool:
    is_stream = head.startswith(b"\x80") and _MAGIC_NUMBER.to_bytes(10, "little") in head[:32]
    return is_stream or head.startswith((_ZIP, *_TAR))


def read(file: IO[bytes], options: LoadOptions) -> Any:
    reader, start = _Reader(file, options), file.tell()
    head = file.read(16)
    file.seek(start)
    try:
        if head.startswith(_ZIP):
            return reader.read_zip()
        return reader.read_tar() if head.startswith(_TAR) else reader.read_stream()
    except _NONSENSE as error:
        raise BadFile(f"it is cut short or corrupt ({type(error).__name__}: {error})") from error


def _is_main_pickle(name: str) -> bool:
    return name.split("/")[1:] == ["data.pkl"]


def _integers(source: Source, count: int) -> tuple[int, ...]:
    data = source.read(8 * count)
    return struct.unpack(f"<{count}q", data)


def _admit(options: LoadOptions, name: str) -> Any:
    """The user's class or function of that name, or None if a record may stand for it."""
    own = names.given_for_pickle(name, options)
    # A module's state in PyTorch is not what a module here needs.
    if own is not None and not (isinstance(own, type) and issubclass(own, Module)):
        return own
    if options.any_module:
        return None
    special = ("sparse", "layout", "qtensor", "Int", "Complex", "float8", "nested", "meta")
    if name.startswith("torch.") and any(word in name for word in special):
        cause = f"it holds tensors of a kind or dtype that faltung lacks ({name})"
    else:
        cause = f"it holds a pickled {name}, which only running its code could rebuild"
    raise BadFile(
        f"{cause}. With weights_only=False the rest loads, no code runs, and that becomes a record "
        "of its name and state. The record of a whole model has a state_dict()"
    )


def _tensor(
    storage: Any,
    offset: Any,
    shape: Any,
    strides: Any,
    requires_grad: Any = False,
    hooks: Any = None,
    flags: Any = None,
) -> Tensor:
    if expect_type(Tensor, storage)._strides != (1,) and storage._shape != (0,):
        raise BadFile("it is corrupt: a tensor has another in place of its storage")
    tensor = view_of(storage, ViewLayout(shape, strides, offset))
    if flags and flags.get("neg"):  # PyTorch negates lazily
        tensor = view_of(-storage, ViewLayout(shape, strides, offset))
    tensor.requires_grad = requires_grad is True and tensor.is_floating_point()
    return tensor


def _tensor_of_dtype(storage: Any, *rest: Any) -> Tensor:
    """For the dtypes that came after typed storages, whose storage is bytes."""
    layout, (dtype, *flags) = rest[:5], rest[5:]
    data = expect_type(Tensor, storage).cpu().numpy().view(expect_type(np.dtype, dtype))
    return _tensor(from_numpy(data).to(storage.device), *layout, *flags)


def _parameter(values: Any = None, requires_grad: Any = True, *_hooks_and_state: Any) -> Parameter:
    return Parameter(expect_type(Tensor | None, values), requires_grad is True)


def _device(kind: Any, index: Any = None) -> Any:
    return _native.device(kind, index) if kind in ("cpu", "cuda") else str.strip(kind)


_DTYPE_NAMES = (
    *("uint8", "int8", "int16", "int32", "int64"),
    *("float16", "bfloat16", "float32", "float64"),
)
_CONSTANTS: dict[str, Any] = {
    **{
        f"{package}.{name}{kind}": element
        for name, element in _ELEMENTS.items()
        for package in ("torch", "torch.cuda")
        for kind in ("Storage", "Tensor")
    },
    **{f"torch.{name}": getattr(types, name) for name in _DTYPE_NAMES},
    **{f"torch.{name}": np.dtype(name) for name in ("uint16", "uint32", "uint64")},
    "torch.bool": _native.bool_,
    "torch.Tensor": Tensor,
    "torch.storage.UntypedStorage": _ELEMENTS["Byte"],
}
_MAKERS: dict[str, Callable[..., Any]] = {
    "torch.Size": lambda sizes: types.Size(expect_type(tuple, sizes)),
    "torch.device": _device,
    "torch.torch_version.TorchVersion": lambda text: expect_type(str, text),
    "torch._utils._rebuild_tensor": _tensor,
    "torch._utils._rebuild_tensor_v2": _tensor,
    "torch._utils._rebuild_tensor_v3": _tensor_of_dtype,
    # What was saved from a TPU and its like.
    "torch._utils._rebuild_device_tensor_from_numpy": lambda array, *_: from_numpy(array),
    "torch._utils._rebuild_device_tensor_from_cpu_tensor": lambda t, *_: expect_type(Tensor, t),
    "torch._utils._rebuild_parameter": _parameter,
    "torch._utils._rebuild_parameter_with_state": _parameter,
    "torch.nn.parameter.Parameter": _parameter,
}
