"""The short-time Fourier transform, its inverse and their windows."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any, Unpack

import numpy as np

from faltung import _native
from faltung._core.precision import autocast_float32
from faltung._core.sizes import is_recording, present
from faltung._ops.arguments import public_op, require_room
from faltung._ops.complex_pair import ComplexPair
from faltung._ops.factories import Options, from_doubles

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

__all__ = [
    "bartlett_window",
    "blackman_window",
    "hamming_window",
    "hann_window",
    "istft",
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
    """The Hann window of `window_length` samples.

    A `periodic` window, which suits `stft`, is the symmetric one that is a sample longer, without
    its last sample.
    """
    return _window(np.hanning, window_length, periodic, options)


def hamming_window(
    window_length: int,
    periodic: bool = True,
    alpha: float = 0.54,
    beta: float = 0.46,
    **options: Unpack[Options],
) -> Tensor:
    """The Hamming window: `alpha` less `beta` times a period of the cosine.

    The other arguments are those of `hann_window`.
    """

    def symmetric(length: int) -> Any:
        return np.ones(1) if length == 1 else alpha - beta * (1 - 2 * np.hanning(length))

    return _window(symmetric, window_length, periodic, options)


def blackman_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """The Blackman window. The arguments are those of `hann_window`."""
    return _window(np.blackman, window_length, periodic, options)


def bartlett_window(
    window_length: int, periodic: bool = True, **options: Unpack[Options]
) -> Tensor:
    """The triangular window. The arguments are those of `hann_window`."""
    return _window(np.bartlett, window_length, periodic, options)


def kaiser_window(
    window_length: int, periodic: bool = True, beta: float = 12.0, **options: Unpack[Options]
) -> Tensor:
    """The Kaiser window, which is narrower for a greater `beta`.

    The other arguments are those of `hann_window`.
    """
    return _window(lambda length: np.kaiser(length, beta), window_length, periodic, options)


@public_op
@autocast_float32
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
    """The short-time Fourier transform, with gradients.

    Args:
        input: the samples, `(L,)` or `(N, L)`.
        n_fft: the number of samples in a frame.
        hop_length: the number of samples from one frame to the next. It defaults to `n_fft // 4`.
        win_length: the length of the window, which defaults to `n_fft`. A shorter window is centred
            among zeros.
        window: the `win_length` factors for each frame, such as `hann_window` gives. It defaults to
            ones.
        center: whether to pad both ends by `n_fft // 2`, so that frame `t` is centred on sample
            `t * hop_length`.
        pad_mode: what that padding holds, as for `nn.functional.pad`.
        normalized: whether to divide the result by `sqrt(n_fft)`.
        onesided: with False the result has all `n_fft` frequencies, instead of the first
            `n_fft // 2 + 1`.
        return_complex: must be given. With False the result is real, and has both parts in a last
            dimension of size 2.

    Returns:
        A tensor `(frequencies, frames)` or `(N, frequencies, frames)`.

    Examples:
        >>> ft.stft(ft.randn(1000), 64, window=ft.hann_window(64), return_complex=True).shape
        faltung.Size([33, 63])
    """
    hop = n_fft // 4 if hop_length is None else hop_length
    if return_complex is None:
        raise ValueError(
            "stft: return_complex must be given; pass True for a complex result, or False for a "
            "real one with both parts in a last dimension of size 2"
        )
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
    weights = _centred_window(
        "stft", input, window, n_fft if win_length is None else win_length, n_fft
    )
    frames = signal.unfold(-1, n_fft, hop) * (weights / math.sqrt(n_fft) if normalized else weights)
    imag = frames.new_zeros(frames._shape) if onesided is False else None
    parts = _native.fourier(
        "from_real" if imag is None else "forward", frames, imag, n_fft, False
    ).mT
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


def _centred_window(
    op: str, input: Tensor, window: Tensor | None, length: int, n_fft: int
) -> Tensor:
    if not 0 < length <= n_fft:
        raise ValueError(f"{op}: win_length is {length}, but must be from 1 to n_fft, {n_fft}")
    if window is None:
        window = input.new_ones(length)
    if isinstance(window, ComplexPair):
        raise TypeError(f"{op}: the window must be real")
    if window._shape != (length,):
        raise ValueError(f"{op}: the window has shape {window._shape}, but win_length is {length}")
    before = (n_fft - length) // 2
    return _native.constant_pad(window, [(before, n_fft - length - before)], 0)


def istft(
    input: ComplexPair,
    n_fft: int,
    hop_length: int | None = None,
    win_length: int | None = None,
    window: Tensor | None = None,
    center: bool = True,
    normalized: bool = False,
    onesided: bool | None = None,
    length: int | None = None,
    return_complex: bool = False,
) -> Any:
    """The inverse of `stft` with the same arguments, for `(..., frequencies, frames)`.

    The windows must leave out no sample. `length` cuts the result, or fills it up with zeros.

    Examples:
        >>> x, window = ft.randn(100), ft.hann_window(16)
        >>> spectrum = ft.stft(x, 16, window=window, return_complex=True)
        >>> ft.allclose(ft.istft(spectrum, 16, window=window, length=100), x, atol=1e-5)
        True
    """
    if not isinstance(input, ComplexPair):
        raise TypeError(f"istft: takes a complex tensor, but got {type(input).__name__}")
    if length is not None and present(length) < 0:
        raise ValueError(f"istft: got the length {length}, but it cannot be negative")
    hop = n_fft // 4 if hop_length is None else hop_length
    span = n_fft if win_length is None else win_length
    if input.ndim not in (2, 3) or not 0 < hop <= span:
        raise ValueError(
            "istft: takes 2-D or 3-D input, and a hop_length from 1 to win_length, "
            f"but got shape {input.real._shape}, {hop} and {span}"
        )
    bins = present(input.shape[-2])
    onesided = bins != n_fft if onesided is None else onesided
    if bins != (n_fft // 2 + 1 if onesided else n_fft) or (onesided and return_complex):
        raise ValueError(
            f"istft: {bins} frequencies do not go with n_fft {n_fft}, onesided={onesided} and "
            f"return_complex={return_complex}"
        )
    weights = _centred_window("istft", input.real, window, span, n_fft)
    if return_complex:
        frames = _native.fourier("inverse", input.real.mT, input.imag.mT, n_fft, False)
    else:
        half = input[..., : n_fft // 2 + 1, :].mT
        frames = _native.fourier("to_real", half.real, half.imag, n_fft, True)
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    envelope = _overlap_add(weights.square().expand(frames._shape[-2], n_fft), hop)[kept]
    if not is_recording() and envelope.numel() and envelope.min().item() < 1e-11:
        raise ValueError(
            "istft: some samples cannot be recovered, since no window covers them or every window "
            "is zero there; use a smaller hop_length, or center=True"
        )
    signal = _overlap_add(frames * (weights * n_fft ** (-0.5 if normalized else -1)), hop)
    signal = signal[..., kept] / envelope
    if length is not None:
        signal = _native.constant_pad(signal, [(0, length - signal._shape[-1])], 0)
    return ComplexPair(*signal.unbind(0)) if return_complex else signal


def _overlap_add(frames: Tensor, hop: int) -> Tensor:
    """Sums the rows of `(..., frames, size)`, each `hop` later than the one before."""
    count, size = frames._shape[-2:]
    pieces = -(-size // hop)
    whole = _native.constant_pad(frames, [(0, pieces * hop - size)], 0) if size % hop else frames
    rows = whole.unflatten(-1, (pieces, hop))
    # Piece `k` of every frame is due `k` frames later. Each round delays the later half of the
    # pieces and adds it to the earlier half. Time stays an axis of its own, so that this streams.
    while pieces > 1:
        half = -(-pieces // 2)
        early = _native.constant_pad(rows[..., :half, :], [(0, half), (0, 0), (0, 0)], 0)
        late = _native.constant_pad(rows[..., half:, :], [(half, 0), (0, pieces % 2), (0, 0)], 0)
        rows, pieces = early + late, half
    return rows.flatten(-3)[..., : (count - 1) * hop + size]
