"""Spectrograms, on linear and on mel frequencies."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._core.types import get_default_dtype
from faltung.nn import Module
from faltung.nn import functional as F
from faltung.nn._arguments import checked_int, one_of


class Spectrogram(Module):
    """Turns samples `(..., time)` into a spectrogram `(..., frequency, frame)`.

    Args:
        n_fft: the number of samples in a frame, which gives `n_fft // 2 + 1` frequencies.
        win_length: the length of the window, which defaults to `n_fft`.
        hop_length: the number of samples from one frame to the next. It defaults to half the
            window.
        pad: the number of zeros that are added to both ends of the signal.
        window_fn: makes the window from its length.
        power: the exponent of the magnitudes. With None the result is complex.
        normalized: True or `"window"` divides by the window's norm, and `"frame_length"` by
            `sqrt(n_fft)`.
        wkwargs: further keywords for `window_fn`.
        center: whether to pad both ends by `n_fft // 2`, so that frame `t` is centred on sample
            `t * hop_length`.
        pad_mode: what that padding holds, as for `nn.functional.pad`.
        onesided: with False the result has all `n_fft` frequencies, instead of the first
            `n_fft // 2 + 1`.

    Examples:
        >>> ft.audio.Spectrogram(n_fft=64)(ft.ones(2, 320)).shape
        faltung.Size([2, 33, 11])
    """

    window: Tensor

    def __init__(
        self,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        pad: int = 0,
        window_fn: Callable[..., Tensor] = _ops.hann_window,
        power: float | None = 2.0,
        normalized: bool | str = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        onesided: bool = True,
    ) -> None:
        super().__init__()
        op = "Spectrogram"
        one_of(op, "normalized", normalized, (False, True, "window", "frame_length"))
        self.n_fft, self.pad = checked_int(op, "n_fft", n_fft, 1), checked_int(op, "pad", pad, 0)
        self.win_length = (
            n_fft if win_length is None else checked_int(op, "win_length", win_length, 1)
        )
        self.hop_length = self.win_length // 2 if hop_length is None else hop_length
        self.power, self.normalized = power, normalized
        self.center, self.pad_mode, self.onesided = center, pad_mode, onesided
        self.register_buffer("window", window_fn(self.win_length, **wkwargs or {}))

    def forward(self, waveform: Tensor) -> Any:
        signals = F.pad(waveform, (self.pad, self.pad)) if self.pad else waveform
        is_unit = self.normalized in (True, "window")
        spectra = _ops.stft(
            signals.reshape(-1, signals.size(-1)),
            self.n_fft,
            self.hop_length,
            self.win_length,
            self.window / self.window.norm() if is_unit else self.window,
            self.center,
            self.pad_mode,
            self.normalized == "frame_length",
            self.onesided,
            return_complex=True,
        )
        spectra = spectra.reshape(*waveform.shape[:-1], *spectra.shape[1:])
        if self.power == 2:
            return spectra.real.square() + spectra.imag.square()
        return spectra if self.power is None else spectra.abs() ** self.power


class MelScale(Module):
    """Sums the frequencies of `(..., n_stft, frame)` into bands `(..., n_mels, frame)`.

    Args:
        n_mels: the number of bands, which are triangles evenly spaced on the mel scale.
        sample_rate: the rate of the signal, in hertz.
        f_min: the frequency at which the first band starts.
        f_max: the frequency at which the last band ends. It defaults to half the sample rate.
        n_stft: the number of frequencies in the input.
        norm: `"slaney"` gives all triangles the same area. With None they have the same height.
        mel_scale: the formula of the scale, `"htk"` or `"slaney"`.
    """

    fb: Tensor

    def __init__(
        self,
        n_mels: int = 128,
        sample_rate: int = 16000,
        f_min: float = 0.0,
        f_max: float | None = None,
        n_stft: int = 201,
        norm: str | None = None,
        mel_scale: str = "htk",
    ) -> None:
        super().__init__()
        op = "MelScale"
        one_of(op, "norm", norm, (None, "slaney"))
        one_of(op, "mel_scale", mel_scale, ("htk", "slaney"))
        self.n_mels = checked_int(op, "n_mels", n_mels, 1)
        self.sample_rate = checked_int(op, "sample_rate", sample_rate, 1)
        self.f_min, self.f_max = f_min, sample_rate // 2 if f_max is None else f_max
        if not 0 <= f_min < self.f_max:
            raise ValueError(f"{op}: f_min is {f_min}, but must be from 0 to below {self.f_max}")
        self.norm, self.mel_scale = norm, mel_scale
        corners = _evenly_in_mels(f_min, self.f_max, n_mels + 2, mel_scale)
        hertz = np.linspace(0, sample_rate // 2, checked_int(op, "n_stft", n_stft, 1))[:, None]
        low, peak, high = corners[:-2], corners[1:-1], corners[2:]
        heights = np.minimum((hertz - low) / (peak - low), (high - hertz) / (high - peak)).clip(0)
        heights *= 2 / (high - low) if norm else 1
        self.register_buffer("fb", _ops.tensor(heights, dtype=get_default_dtype()))

    def forward(self, specgram: Tensor) -> Tensor:
        return _ops.matmul(_ops.transpose(specgram, -1, -2), self.fb).mT


def _evenly_in_mels(low: float, high: float, count: int, scale: str) -> NDArray[np.float64]:
    """Slaney's scale is linear up to 15 mels at 1 kHz. Then 27 mels are a factor of 6.4."""
    if scale == "htk":
        return np.geomspace(700 + low, 700 + high, count) - 700
    rate = math.log(6.4) / 27
    ends = (15 * f / 1000 if f < 1000 else 15 + math.log(f / 1000) / rate for f in (low, high))
    mels = np.linspace(next(ends), next(ends), count)
    return np.where(mels < 15, mels / 15, np.exp(rate * (mels - 15))) * 1000


class MelSpectrogram(Module):
    """Turns samples `(..., time)` into a mel spectrogram `(..., n_mels, frame)`.

    The arguments are those of `Spectrogram` and `MelScale`, which it applies in turn. `onesided`
    has no effect.

    Examples:
        >>> ft.audio.MelSpectrogram(n_mels=40)(ft.randn(2, 16000)).shape
        faltung.Size([2, 40, 81])
    """

    def __init__(
        self,
        sample_rate: int = 16000,
        n_fft: int = 400,
        win_length: int | None = None,
        hop_length: int | None = None,
        f_min: float = 0.0,
        f_max: float | None = None,
        pad: int = 0,
        n_mels: int = 128,
        window_fn: Callable[..., Tensor] = _ops.hann_window,
        power: float = 2.0,
        normalized: bool | str = False,
        wkwargs: dict[str, Any] | None = None,
        center: bool = True,
        pad_mode: str = "reflect",
        onesided: bool | None = None,
        norm: str | None = None,
        mel_scale: str = "htk",
    ) -> None:
        super().__init__()
        self.spectrogram = Spectrogram(
            *(n_fft, win_length, hop_length, pad, window_fn),
            *(power, normalized, wkwargs, center, pad_mode),
        )
        self.mel_scale = MelScale(
            n_mels, sample_rate, f_min, f_max, n_fft // 2 + 1, norm, mel_scale
        )
        self.sample_rate, self.n_fft, self.n_mels = sample_rate, n_fft, n_mels
        self.win_length, self.hop_length = self.spectrogram.win_length, self.spectrogram.hop_length

    def forward(self, waveform: Tensor) -> Any:
        return self.mel_scale(self.spectrogram(waveform))
