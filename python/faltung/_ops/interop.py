"""Tensors from and to Python data, NumPy and DLPack."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any, cast

import numpy as np

from faltung import _native
from faltung._core.sizes import pin
from faltung._core.types import (
    COMPLEX_PARTS,
    CPU,
    as_device,
    as_dtype,
    bfloat16,
    complex64,
    float64,
    get_default_dtype,
    iinfo,
)
from faltung._ops.complex_pair import ComplexPair, as_pair

if TYPE_CHECKING:
    from numpy.typing import NDArray
    from typing_extensions import CapsuleType

    from faltung._core.tensor import Tensor
    from faltung._core.types import DeviceLike, DTypeLike

__all__ = ["as_tensor", "from_dlpack", "from_numpy", "frombuffer", "is_tensor", "tensor"]

_DLPACK_VERSION = (1, 0)
_DLPACK_DEVICE_TYPES = {"cpu": 1, "cuda": 2}
_PYTHON_NUMBERS = {bool, int, float}
_WIDER_FLOATS = ("float16", "float32", "float64")
_FLOAT32 = np.dtype(np.float32)
# Tensors have these too, but arrays of them have always been widened.
_WIDENED = frozenset(map(np.dtype, ["int8", "int16", "int32", "float16"]))
# By NumPy's kind and size: the dtype here that holds every such value.
_HOLDERS = {
    "b1": "bool",
    "u1": "uint8",
    **dict.fromkeys(["i1", "i2", "i4", "i8", "u2", "u4", "u8"], "int64"),
    "f2": "float32",
    "f4": "float32",
    "f8": "float64",
}


def is_tensor(obj: object, /) -> bool:
    """Whether `obj` is a tensor."""
    return isinstance(obj, (_native.TensorBase, ComplexPair))


def from_numpy(array: NDArray[Any], /) -> Tensor:
    """A tensor that shares the array's memory, and is read-only if the array is.

    Reversed, misaligned and byte-swapped arrays are copied. So are float16, as float32, and
    integers other than uint8 and int64, as int64.
    """
    if not isinstance(array, np.ndarray):
        raise TypeError(f"from_numpy: takes a NumPy array, but got {type(array).__name__}")
    if array.dtype is _FLOAT32:  # After a model has emptied the caches, each test is slow.
        return _shared(array)
    if array.dtype.kind == "c":
        return cast("Tensor", ComplexPair(from_numpy(array.real), from_numpy(array.imag)))
    return _shared(_shareable_copy(array) if array.dtype in _WIDENED else array)


def _shared(array: NDArray[Any]) -> Tensor:
    try:
        return _native.from_dlpack(array.__dlpack__(max_version=_DLPACK_VERSION))
    except (BufferError, TypeError):
        return _native.from_dlpack(_shareable_copy(array).__dlpack__(max_version=_DLPACK_VERSION))


def _shareable_copy(array: NDArray[Any]) -> NDArray[Any]:
    code = f"{array.dtype.kind}{array.itemsize}"
    if code not in _HOLDERS:
        raise TypeError(
            f"a tensor holds bools, integers, floats or complex numbers, but got {array.dtype}"
        )
    if code == "u8" and array.max(initial=0) > np.iinfo(np.int64).max:
        raise ValueError(f"{array.max()} is too large for int64, the widest integer dtype")
    return array.astype(_HOLDERS[code])


def frombuffer(
    buffer: Any, *, dtype: DTypeLike, count: int = -1, offset: int = 0, requires_grad: bool = False
) -> Tensor:
    """A vector of `count` elements, or of all, that start `offset` bytes into `buffer`.

    It shares the buffer's memory, and is read-only if that is, as `bytes` are. Misaligned elements
    and those of bfloat16 are copied.
    """
    dtype = as_dtype(dtype)
    try:
        array = np.frombuffer(buffer, "uint16" if dtype is bfloat16 else dtype.name, count, offset)
    except (ValueError, OverflowError) as error:
        raise ValueError(f"frombuffer: {error}") from None
    if array.dtype == bool and array.view(np.uint8).max(initial=0) > 1:
        raise ValueError("frombuffer: the byte of a bool must be 0 or 1; read uint8, and compare")
    return from_stored(array).requires_grad_(requires_grad)


def from_dlpack(source: Any, /) -> Tensor:
    """A tensor that shares memory with a DLPack capsule, or any object that exports one."""
    if isinstance(source, np.ndarray):
        return from_numpy(source)
    if not hasattr(source, "__dlpack__"):
        return _native.from_dlpack(source)
    kind, index = source.__dlpack_device__() if hasattr(source, "__dlpack_device__") else (None, 0)
    # The exporter makes our stream wait for the work that fills its memory.
    stream = {"stream": _native.cuda_stream(index)} if kind == _DLPACK_DEVICE_TYPES["cuda"] else {}
    try:
        capsule = source.__dlpack__(max_version=_DLPACK_VERSION, **stream)
    except TypeError:  # The exporter is older than DLPack 1.0.
        capsule = source.__dlpack__(**stream)
    return _native.from_dlpack(capsule)


def tensor(
    data: Any,
    *,
    dtype: DTypeLike | None = None,
    device: DeviceLike | None = None,
    requires_grad: bool = False,
) -> Tensor:
    """A new tensor with a copy of `data`: a number, nested sequences, an array or a tensor.

    Python floats become the default dtype. Arrays keep theirs, widened as `from_numpy` says.

    Examples:
        >>> ft.tensor([[1, 2], [3, 4]], dtype=ft.float32)
        tensor([[1., 2.],
                [3., 4.]])
    """
    source = data.detach() if is_tensor(data) else data
    result = as_tensor(source, dtype, device)
    if not isinstance(data, (list, tuple, int, float)):
        result = result.clone()
    return result.requires_grad_() if requires_grad else result


def as_tensor(
    data: Any, dtype: DTypeLike | None = None, device: DeviceLike | None = None
) -> Tensor:
    """`data` as a tensor. Unlike `tensor`, it avoids a copy where it can.

    It shares an array's memory and keeps a tensor's history, unless `dtype` or `device` rules that
    out.
    """
    if isinstance(data, ComplexPair) or dtype in COMPLEX_PARTS:
        return _complex(data, dtype, device)
    if isinstance(data, _native.TensorBase):
        return _native.to(data, as_dtype(dtype, data.dtype), as_device(device, data.device))
    array_dtypes: set[str] = set()
    array = np.asarray(_without_tensors(data, array_dtypes))
    source = from_numpy(array)
    if array.dtype.kind == "c":
        is_double = array_dtypes & {"float64", "complex128"} or get_default_dtype() is float64
        return _complex(source, dtype or (None if is_double else complex64), device)
    natural = source.dtype
    if natural == float64 and "float64" not in array_dtypes:
        natural = get_default_dtype()
    if "bfloat16" in array_dtypes and array_dtypes.isdisjoint(_WIDER_FLOATS):
        natural = bfloat16
    elif f"faltung.{array.dtype}" in array_dtypes and array.dtype in _WIDENED:
        natural = getattr(_native, array.dtype.name)  # Only arrays are widened, not tensors.
    target = as_dtype(dtype, natural)
    if target != natural and "int" in target.name and not array_dtypes:
        low, high = float(iinfo(target).min), iinfo(target).max + 1.0
        if (wrong := array[~((array >= low) & (array < high))]).size:
            raise ValueError(f"tensor: {wrong[0]} does not fit in {target.name}")
    return _native.to(source, target, as_device(device))


def _complex(data: Any, dtype: DTypeLike | None, device: DeviceLike | None) -> Tensor:
    source = data if is_tensor(data) else from_numpy(np.asarray(data, np.complex128))
    return cast("Tensor", as_pair(source).to(device=device, dtype=dtype))


def _without_tensors(data: Any, array_dtypes: set[str]) -> Any:
    """`data` with arrays for tensors. Notes the dtypes of all parts that have one of their own."""
    if isinstance(data, (list, tuple)):
        if set(map(type, data)) <= _PYTHON_NUMBERS:
            return data
        return [_without_tensors(item, array_dtypes) for item in data]
    if isinstance(data, _native.TensorBase):
        # PyTorch reads a tensor of one element as a number, whatever its shape.
        array_dtypes.update((data.dtype.name, str(data.dtype)))
        return _native.to_numpy(data).reshape(() if data.numel() == 1 else data._shape)
    data = pin(data, "makes a size a constant")
    if type(data) not in _PYTHON_NUMBERS | {complex}:
        data = np.asarray(data)
        array_dtypes.add(data.dtype.name)
    return data


def to_stored(input: _native.TensorBase) -> NDArray[Any]:
    """The elements as files and messages hold them: for bfloat16, their bits as uint16."""
    array = _native.to_numpy(input)
    return np.asarray(array.view(np.uint32) >> 16, np.uint16) if input.dtype is bfloat16 else array


def from_stored(array: NDArray[Any]) -> Tensor:
    """The inverse of `to_stored`. It shares the array's memory where it can."""
    if array.dtype != np.uint16:
        return _shared(array)
    return _native.to(from_numpy(decode_bfloat16(array)), bfloat16, CPU)


def decode_bfloat16(bits: NDArray[Any]) -> NDArray[np.float32]:
    """The floats that these 16-bit integers stand for. Each is the upper half of a float32."""
    return np.asarray(bits.astype(np.uint32) << 16).view(np.float32)


def numpy(input: Tensor, *, force: bool = False) -> NDArray[Any]:
    """An array that shares the tensor's memory. Autograd does not notice writes through it.

    The tensor must be on the CPU and need no gradient, unless `force` is set.
    """
    if input.dtype is bfloat16:
        raise TypeError("numpy: NumPy has no bfloat16; use .float().numpy()")
    if not force:
        if input.requires_grad and _native.is_grad_enabled():
            raise RuntimeError("numpy: the tensor requires a gradient; use .detach().numpy()")
        if input.device != CPU:
            raise TypeError(f"numpy: the tensor is on {input.device}; use .cpu().numpy()")
    _native.rearrange_unless_known(input)  # so that NumPy's reshapes share as they do in PyTorch
    return _native.to_numpy(input)


def tolist(input: Tensor) -> Any:
    """The values as nested lists of Python numbers."""
    return _native.to_numpy(input).tolist()


def to_array(input: Tensor, dtype: Any = None, copy: bool | None = None) -> NDArray[Any]:
    return np.array(numpy(input), dtype, copy=copy)


def wrap_array(input: Tensor, array: Any, context: Any = None, return_scalar: bool = False) -> Any:
    """Makes the result of a NumPy ufunc a tensor again, unless it is complex."""
    return array if np.iscomplexobj(array) else from_numpy(np.asarray(array))


def dlpack_device(input: Tensor) -> tuple[int, int]:
    return _DLPACK_DEVICE_TYPES[input.device.type], input.device.index or 0


def to_dlpack(
    input: Tensor,
    *,
    stream: Any = None,
    max_version: tuple[int, int] | None = None,
    dl_device: tuple[int, int] | None = None,
    copy: bool | None = None,
) -> CapsuleType:
    if input.requires_grad:
        raise BufferError("__dlpack__: the tensor requires a gradient; export its .detach()")
    if dl_device is not None and tuple(dl_device) != dlpack_device(input):
        if tuple(dl_device) != (_DLPACK_DEVICE_TYPES["cpu"], 0) or copy is False:
            raise BufferError(f"__dlpack__: the tensor is on {input.device}, not on {dl_device}")
        input, copy = input.cpu(), True
    if stream not in (None, -1) and input.device == CPU:
        raise ValueError(f"__dlpack__: a CPU tensor has no stream, but got {stream}")
    if stream is not None and (stream == 0 or stream < -1):
        raise ValueError(f"__dlpack__: {stream} is no CUDA stream; the default one is 1")
    shared = _native.clone(input) if copy else input
    _native.rearrange_unless_known(shared)
    # Making the capsule launches the kernel of a deferred value, so it comes first.
    capsule = _native.to_dlpack(shared, max_version is not None and max_version[0] >= 1, bool(copy))
    if input.device != CPU and stream != -1:
        _native.cuda_hand_over(input.device.index or 0, 1 if stream is None else stream)
    return capsule
