"""NVIDIA GPUs. They need the NVIDIA driver and `pip install nvidia-cuda-nvrtc-cu12`.

Work on a GPU is queued and not waited for, until its result is read or `synchronize` is called.
Wherever a function takes a `device`, None stands for `cuda:0`.
"""

import atexit
import sys
from collections.abc import Callable
from typing import NamedTuple, TypeVar

from faltung import _native
from faltung._core.types import DeviceLike, as_device
from faltung._ops.random import manual_seed as _manual_seed
from faltung.cuda import amp as amp

__all__ = [
    "DeviceProperties",
    "current_device",
    "device_count",
    "empty_cache",
    "get_device_capability",
    "get_device_name",
    "get_device_properties",
    "get_tf32",
    "graph",
    "is_available",
    "is_bf16_supported",
    "manual_seed",
    "manual_seed_all",
    "max_memory_allocated",
    "mem_get_info",
    "memory_allocated",
    "memory_reserved",
    "reset_peak_memory_stats",
    "set_tf32",
    "synchronize",
]

# Nothing is looked for, or loaded, until a GPU is first asked for.
_native.cuda_set_package_folders([folder for folder in sys.path if isinstance(folder, str)])
_native.cuda_compile_in_background()
atexit.register(_native.cuda_finish_compiling)

_R = TypeVar("_R")


class DeviceProperties(NamedTuple):
    """What a GPU is. `major` and `minor` are its compute capability."""

    name: str
    major: int
    minor: int
    total_memory: int
    multi_processor_count: int


def _index(device: DeviceLike | None) -> int:
    named = as_device("cuda" if device is None else device)
    if named.type != "cuda":
        raise ValueError(f"expected a CUDA device, but got {named}")
    return named.index or 0


def device_count() -> int:
    """The number of GPUs that faltung can use. If it is 0, `python -m faltung` says why."""
    try:
        return _native.cuda_device_count()
    except RuntimeError:
        return 0


def is_available() -> bool:
    """Whether there is a GPU that faltung can use."""
    return device_count() > 0


def is_bf16_supported(including_emulation: bool = True) -> bool:
    """Whether there is a GPU.

    With `including_emulation=False` its tensor cores must take bfloat16.
    """
    return is_available() and (including_emulation or get_device_capability() >= (8, 0))


def current_device() -> int:
    """The GPU that "cuda" stands for, which is always 0. Name another as "cuda:1"."""
    _native.cuda_device_count()
    return 0


def get_device_properties(device: DeviceLike | None = None) -> DeviceProperties:
    """Describes a GPU."""
    return DeviceProperties(*_native.cuda_properties(_index(device)))


def get_device_name(device: DeviceLike | None = None) -> str:
    """The product name of a GPU."""
    return get_device_properties(device).name


def get_device_capability(device: DeviceLike | None = None) -> tuple[int, int]:
    """The compute capability of a GPU. Tensor cores are used from (8, 0) on."""
    properties = get_device_properties(device)
    return properties.major, properties.minor


def synchronize(device: DeviceLike | None = None) -> None:
    """Waits for the work queued on a GPU, and raises the error of any that failed."""
    _native.cuda_synchronize(_index(device))


def graph(step: Callable[..., _R]) -> Callable[..., _R]:
    """A function that does what `step` does, with the same bits, by replaying it as a CUDA graph.

    `step` is typically a whole training step. It takes tensors on the GPU, and returns tensors,
    which come back detached. The first three calls with each shape run it, and later ones skip its
    Python, except for the `step()` of optimisers and schedules. Dropout draws fresh masks.

    The step must not read a value back, as `item()` does, or use tensors on the CPU. That raises a
    `RuntimeError`. If the model is changed between calls, the step is recorded again.
    """
    from faltung._capture.replay.graphed import Graphed

    if not callable(step):
        raise TypeError(f"cuda.graph: expected a function, but got {type(step).__name__}")
    return Graphed(step)


def set_tf32(enabled: bool) -> None:
    """Lets float32 convolutions round their operands to 11 bits, or keeps all 24.

    TF32 is on at first. It is several times faster, at a relative error of about 3e-4. Matrix
    products never use it.
    """
    _native.cuda_set_tf32(enabled)


def get_tf32() -> bool:
    """Whether float32 convolutions may use TF32."""
    return _native.cuda_tf32()


def memory_allocated(device: DeviceLike | None = None) -> int:
    """The bytes that tensors hold on a GPU."""
    return _native.cuda_memory_use(_index(device))[0]


def max_memory_allocated(device: DeviceLike | None = None) -> int:
    """The peak of `memory_allocated`, with the temporaries of ops."""
    return _native.cuda_memory_use(_index(device))[1]


def reset_peak_memory_stats(device: DeviceLike | None = None) -> None:
    """Starts `max_memory_allocated` afresh."""
    _native.cuda_reset_peak_memory(_index(device))


def memory_reserved(device: DeviceLike | None = None) -> int:
    """The bytes that faltung's pool holds on a GPU, in use or not."""
    return _native.cuda_memory_use(_index(device))[2]


def mem_get_info(device: DeviceLike | None = None) -> tuple[int, int]:
    """The bytes of a GPU that no program holds, and all that it has."""
    return _native.cuda_memory_use(_index(device))[3], get_device_properties(device).total_memory


def empty_cache() -> None:
    """Gives the memory that no tensor uses back to the driver, on every GPU.

    It also drops the CUDA graphs of `compile` and `fit`. Those of `graph` stay, with their memory.
    """
    _native.cuda_release_spare_memory()


def manual_seed(seed: int) -> None:
    """The same as `faltung.manual_seed`: all devices draw from one generator."""
    _manual_seed(seed)


manual_seed_all = manual_seed


def _describe() -> str:
    """The GPUs, or why there is none."""
    try:
        gpus = [get_device_properties(index) for index in range(_native.cuda_device_count())]
    except RuntimeError as reason:
        return f"none: {reason}"
    names = [f"{g.name} (sm_{g.major}{g.minor}, {g.total_memory / 2**30:.0f} GiB)" for g in gpus]
    major, minor = _native.cuda_nvrtc_version()
    return f"{', '.join(names)}; NVRTC {major}.{minor}"
