"""Sums between GPUs by NVIDIA's NCCL, which spares gradients the way through the host."""

import ctypes
import os
import sys
import warnings
from collections.abc import Callable
from contextlib import suppress
from ctypes import POINTER, byref, c_char_p, c_int, c_size_t, c_void_p
from functools import partial
from pathlib import Path
from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.distributed._group import Group

_LIBRARY = "libnccl.so.2"
# The values of ncclDataType_t and ncclRedOp_t.
_DTYPES = {_native.float32: 7, _native.float64: 8}
_SUM = 0


class _UniqueId(ctypes.Structure):
    _fields_ = (("internal", ctypes.c_ubyte * 128),)


_SIGNATURES: dict[str, list[Any]] = {
    "ncclGetUniqueId": [POINTER(_UniqueId)],
    "ncclCommInitRank": [POINTER(c_void_p), c_int, _UniqueId, c_int],
    "ncclAllReduce": [c_void_p, c_void_p, c_size_t, c_int, c_int, c_void_p, c_void_p],
}


def _load() -> ctypes.CDLL | None:
    """The library of NVIDIA's wheel, or else the system's."""
    in_wheels = (Path(folder, "nvidia", "nccl", "lib", _LIBRARY) for folder in sys.path)
    for path in (*filter(Path.exists, in_wheels), _LIBRARY):
        with suppress(OSError):
            library = ctypes.CDLL(str(path))
            library.ncclGetErrorString.restype = c_char_p
            for name, arguments in _SIGNATURES.items():
                getattr(library, name).argtypes = arguments
            return library
    return None


class Nccl:
    """A communicator of all ranks, each with one GPU. It lasts as long as the process."""

    def __init__(self, library: ctypes.CDLL, device: _native.device) -> None:
        self._library, self.device = library, device
        self._communicator = c_void_p()

    def unique_id(self) -> bytes:
        self._call("ncclGetUniqueId", byref(identity := _UniqueId()))
        return bytes(identity)

    def join(self, identity: bytes, rank: int, size: int) -> None:
        arguments = size, _UniqueId.from_buffer_copy(identity), rank
        self._call("ncclCommInitRank", byref(self._communicator), *arguments)

    def reduce_(self, flat: Tensor) -> None:
        """Sums a dense vector on this GPU over the ranks."""
        address = flat.data_ptr()
        vector = address, address, flat.numel(), _DTYPES[flat.dtype]
        # On the default stream, which keeps in order with faltung's own.
        self._call("ncclAllReduce", *vector, _SUM, self._communicator, None)

    def check(self, rank: int, size: int) -> None:
        for dtype in _DTYPES:
            self.reduce_(probe := _ops.full([4], rank + 1, dtype=dtype, device=self.device))
            if probe.tolist() != [size * (size + 1) / 2] * 4:
                raise RuntimeError("a trial sum came out wrong")

    def _call(self, name: str, *arguments: Any) -> None:
        call = partial(getattr(self._library, name), *arguments)
        if status := _native.cuda_with_context(self.device.index or 0, call):
            raise RuntimeError(f"{name}: {self._library.ncclGetErrorString(status).decode()}")


# By the devices of all ranks, so that all agree on whether there is one already.
_connections: dict[tuple[str, ...], Nccl | None] = {}


def connect(world: Group, device: _native.device) -> Nccl | None:
    """A communicator, if every rank has a GPU and NCCL, and it passes a trial. All must call."""
    devices = tuple(world.gather(str(device)))
    if devices not in _connections:
        wanted = device.type == "cuda" and os.environ.get("FALTUNG_NCCL") != "0"
        library = _load() if wanted else None
        usable = all(world.gather(library is not None))
        _connections[devices] = _open(world, Nccl(library, device)) if library and usable else None
    return _connections[devices]


def _open(world: Group, nccl: Nccl) -> Nccl | None:
    def together(step: Callable[[], Any]) -> Any:
        """Rank 0's result of a step. If it fails on any rank, it fails on all."""
        try:
            outcome = step()
        except RuntimeError as error:
            outcome = error
        outcomes = world.gather(outcome)
        for each in outcomes:
            if isinstance(each, RuntimeError):
                raise each
        return outcomes[0]

    try:
        identity = together(lambda: None if world.rank else nccl.unique_id())
        together(lambda: nccl.join(identity, world.rank, world.size))
        together(lambda: nccl.check(world.rank, world.size))
    except RuntimeError as error:
        if world.rank == 0:
            message = f"DataParallel: gradients go through the host, since NCCL failed: {error}"
            warnings.warn(message, RuntimeWarning, stacklevel=4)
        return None
    return nccl
