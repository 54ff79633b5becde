"""Settings of the process: threads, the instruction set and the convolution algorithm."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from faltung import _native

# Whether the user has set the number of threads, which `distributed.init` then leaves alone.
threads_were_chosen = False


def get_num_threads() -> int:
    """How many threads an op may use. By default, as many as the process has CPUs."""
    return _native.get_num_threads()


def set_num_threads(count: int, /) -> None:
    """Sets how many threads an op may use. Results are the same, to the bit, for any number."""
    global threads_were_chosen
    _native.set_num_threads(count)
    threads_were_chosen = True


@contextmanager
def conv_algorithm(name: str) -> Iterator[None]:
    """A context in which this thread's convolutions use the named algorithm.

    With `"direct"`, every output depends on its own window alone, to the bit. `"auto"`, the
    default, chooses by shape. For comparisons, `"gemm"`, `"depthwise"`, `"thin"`, `"winograd"` and
    `"toeplitz"` each force one family of CPU kernels, and act as `"auto"` where it does not apply.
    """
    previous = _native.set_conv_algorithm(name)
    try:
        yield
    finally:
        _native.set_conv_algorithm(previous)


@contextmanager
def queueing(*, shared: bool = False) -> Iterator[None]:
    """A context in which this thread's CPU kernels wait, and run fused when a value is needed.

    Its launches on a GPU are buffered, a few layers at a time, and become CUDA graphs.

    `shared` promises that no other library writes to memory that tensors show meanwhile.
    """
    previous = _native.set_queueing(2 if shared else 1)
    buffering = _native.cuda_begin_buffering(1)
    try:
        yield
    finally:
        _native.set_queueing(previous)
        try:
            _native.finish_queue()
        finally:
            _native.cuda_end_buffering(buffering)


@contextmanager
def buffering_step() -> Iterator[None]:
    """A context whose launches on a GPU wait until it ends, and become one CUDA graph."""
    previous = _native.cuda_begin_buffering(2)
    try:
        yield
    finally:
        _native.cuda_end_buffering(previous)


def use_deterministic_algorithms(mode: bool, *, warn_only: bool = False) -> None:
    """Ignores `mode` and `warn_only`, since every algorithm in faltung is deterministic."""


def apply_environment() -> None:
    """Reads `FALTUNG_NUM_THREADS` and `FALTUNG_ISA`."""
    _apply("FALTUNG_NUM_THREADS", _set_threads_from_text)
    _apply("FALTUNG_ISA", _native.set_isa)


def _set_threads_from_text(text: str) -> None:
    if not text.isdecimal():
        raise ValueError("it must be a positive whole number")
    set_num_threads(int(text))


def _apply(variable: str, setter: Callable[[str], None]) -> None:
    if text := os.environ.get(variable, "").strip():
        try:
            setter(text)
        except (ValueError, OverflowError) as error:
            raise ValueError(f"{variable} is {text!r}: {error}") from None
