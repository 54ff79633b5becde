"""The short-time Fourier transform and its windows."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from faltung import _native
from faltung._core.precision import full
from faltung._core.sizes import present
from faltung._ops.arguments import public_op, require_room
from faltung._ops.complex_pair import ComplexPair
from faltung._ops.factories import Options, from_doubles
from faltung._ops.interop import tensor

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = [
    "bartlett_window",
    "blackman_window",
    "hamming_window",
    "hann_window",
    "kaiser_window",
    "stft",
]

_PAD_MODES = ["constant", "reflect", "replicate", "circular"]


def _window(
    symmetric: Callable[[int], Any], length: int, periodic: bool, options: Options
) -> Tensor:
    if length < 0:
        raise ValueError(f"a window cannot have the length {length}")
    require_room("window", length, "samples", 8)
    return from_doubles(symmetric(length + (periodic and length > 1))[:length], options)


def hann_window(window_length: int, periodic: bool = True, **options: Unpack[Options]) -> Tensor:
    """The Hann window. A periodic window is the symmetric one that is one longer, less its end."""
    return _window(np.hanning, window_length, periodic, options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """The Hamming window: `alpha` less `beta` times a period of the cosine."""

    def symmetric(length: int) -> Any:
        return np.ones(1) if length == 1 else alpha - beta * (1 - 2 * np.hanning(length))

    return _window(symmetric, window_length, periodic, options)


def blackman_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """The Blackman window."""
    return _window(np.blackman, window_length, periodic, options)


def bartlett_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """The triangular window."""
    return _window(np.bartlett, window_length, periodic, options)


def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]
) -> Tensor:
    """The Kaiser window, which is narrower for a greater `beta`."""
    return _window(lambda length: np.kaiser(length, beta), window_length, periodic, options)


@public_op
@full
def stft(
    input: Tensor,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    pad_mode: str = "reflect",
    normalized: bool = False,
    onesided: bool | None = None,
    return_complex: bool | None = None,
) -> Any:
    """The differentiable short-time Fourier transform of `(L)` or `(N, L)` samples.

    The result has the shape `(..., frequencies, frames)`. With `return_complex=True` it is a
    spectrum with `.abs()`, `.angle()`, `.real` and `.imag`; with `False`, a tensor that has the
    real and imaginary parts in a further dimension.
    """
    hop = n_fft // 4 if hop_length is None else hop_length
    if return_complex is None:
        raise ValueError("stft: say `return_complex=True`, or False for a last dimension of size 2")
    if not input.dtype.is_floating_point:
        raise TypeError(f"stft: takes floats, but got {input.dtype}")
    if input.ndim not in (1, 2) or n_fft < 1 or hop < 1:
        raise ValueError(
            "stft: takes 1-D or 2-D input, and a positive n_fft and hop_length, "
            f"but got shape {input._shape}, {n_fft} and {hop}"
        )
    signal = _pad(input, n_fft // 2, pad_mode) if center else input
    if present(signal._shape[-1]) < n_fft:
        raise ValueError(f"stft: n_fft is {n_fft}, but there are {signal._shape[-1]} samples")
    weights = centred_window(input, window, n_fft if win_length is None else win_length, n_fft)
    frames = signal.unfold(-1, n_fft, hop) * (weights / math.sqrt(n_fft) if normalized else weights)
    bins = n_fft if onesided is False else n_fft // 2 + 1
    parts = (
        _dft(frames.flatten(0, -2).t(), n_fft, bins).unflatten(2, frames._shape[:-1]).movedim(1, -2)
    )
    return ComplexPair(*parts.unbind(0)) if return_complex else parts.movedim(0, -1)


def _pad(input: Tensor, amount: int, mode: str) -> Tensor:
    if mode == "constant":
        return _native.constant_pad(input, [(amount, amount)], 0)
    if mode not in _PAD_MODES:
        raise ValueError(f"stft: got pad_mode {mode!r}; use one of {_PAD_MODES}")
    length = present(input._shape[-1])
    if length < {"reflect": amount + 1, "circular": amount}.get(mode, 1):
        raise ValueError(f"stft: {length} samples are too few for {mode} padding of {amount}")
    return _native.pad_with(input, [(amount, amount)], mode)


def centred_window(input: Tensor, window: Tensor | None, length: int, n_fft: int) -> Tensor:
    if not 0 < length <= n_fft:
        raise ValueError(f"stft: win_length is {length}, but must be from 1 to n_fft, {n_fft}")
    if window is None:
        window = input.new_ones(length)
    if window._shape != (length,):
        raise ValueError(f"stft: the window has shape {window._shape}, but win_length is {length}")
    before = (n_fft - length) // 2
    return _native.constant_pad(window, [(before, n_fft - length - before)], 0)


def _dft(columns: Tensor, length: int, bins: int) -> Tensor:
    """The first `bins` frequencies of each real column, in the shape `(2, bins, columns)`.

    One Cooley-Tukey step, `length = outer * inner`, turns the transform into two matrix products
    that cost `outer + inner` per sample instead of `length`, on any device.
    """
    count = columns._shape[1]
    first, second = _dft_matrices(length, bins, columns.dtype, columns.device)
    outer, runs = len(second), second._shape[1] // 2
    inner = length // outer
    partial = (first @ columns.reshape(outer, inner * count)).reshape(outer, 2 * inner, count)
    spectrum = (second @ partial).reshape(outer, 2, runs, count).permute(1, 2, 0, 3)
    return spectrum.reshape(2, runs * outer, count)[:, :bins]


@functools.lru_cache(maxsize=16)
def _dft_matrices(
    length: int, bins: int, dtype: _native.dtype, device: _native.device
) -> tuple[Tensor, Tensor]:
    """Sample `a * inner + b` and frequency `k + outer * run` meet first by `a`, then by `b`."""
    outer = max(d for d in range(1, math.isqrt(length) + 1) if length % d == 0)
    k, run, b = np.ogrid[:outer, : -(-bins // outer), : length // outer]
    coarse = np.exp(-2j * np.pi * (k[..., 0] * np.arange(outer) % outer) / outer)
    fine = np.exp(-2j * np.pi * ((k + outer * run) * b % length) / length)
    first = np.stack([coarse.real, coarse.imag], axis=1).reshape(2 * outer, outer)
    second = np.block([[fine.real, -fine.imag], [fine.imag, fine.real]])
    return tensor(first, dtype=dtype, device=device), tensor(second, dtype=dtype, device=device)
