"""Changing the sample rate, by a bank of windowed sinc filters."""

import math

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._core.types import DTypeLike, float32
from faltung._ops.arguments import require_room
from faltung.nn import Module
from faltung.nn import functional as F
from faltung.nn._arguments import checked_int, one_of

_KAISER_BETA = 14.769656459379492


class Resample(Module):
    """Changes the sample rate of `(..., time)`, with a windowed sinc filter.

    Args:
        orig_freq: the rate of the input, in hertz.
        new_freq: the rate of the output.
        resampling_method: the window, `"sinc_interp_hann"` or `"sinc_interp_kaiser"`.
        lowpass_filter_width: the number of zero crossings on each side of the filter. More make it
            sharper and slower.
        rolloff: the cut-off, as a share of half the lower rate.
        beta: the shape of Kaiser's window.
        dtype: the dtype of the filter, which defaults to float32.

    Examples:
        >>> ft.audio.Resample(48000, 16000)(ft.ones(2, 100)).shape
        faltung.Size([2, 34])
    """

    kernel: Tensor

    def __init__(
        self,
        orig_freq: int = 16000,
        new_freq: int = 16000,
        resampling_method: str = "sinc_interp_hann",
        lowpass_filter_width: int = 6,
        rolloff: float = 0.99,
        beta: float | None = None,
        *,
        dtype: DTypeLike | None = None,
    ) -> None:
        super().__init__()
        op, methods = "Resample", ("sinc_interp_hann", "sinc_interp_kaiser")
        one_of(op, "resampling_method", resampling_method, methods)
        self.orig_freq = _rate("orig_freq", orig_freq)
        self.new_freq = _rate("new_freq", new_freq)
        self.gcd = math.gcd(self.orig_freq, self.new_freq)
        crossings = checked_int(op, "lowpass_filter_width", lowpass_filter_width, 1)
        if not 0 < rolloff < math.inf:
            raise ValueError(f"{op}: rolloff must be above 0, but is {rolloff}")
        if orig_freq == new_freq:
            return
        # Each `old` samples become `new` ones, and each of those has a filter of its own.
        old, new = self.orig_freq // self.gcd, self.new_freq // self.gcd
        cutoff = min(old, new) * rolloff
        self.width = math.ceil(crossings * old / cutoff)
        require_room(op, new * (old + 2 * self.width), "taps", 32)
        distances = np.arange(-self.width, old + self.width) / old - np.arange(new)[:, None] / new
        places = (distances * cutoff / crossings).clip(-1, 1)
        if resampling_method == methods[0]:
            window = np.cos(places * np.pi / 2) ** 2
        else:
            beta = _KAISER_BETA if beta is None else beta
            window = np.i0(beta * np.sqrt(1 - places**2)) / np.i0(beta)
        taps = np.sinc(places * crossings) * window * (cutoff / old)
        self.register_buffer("kernel", _ops.tensor(taps[:, None], dtype=dtype or float32))

    def forward(self, waveform: Tensor) -> Tensor:
        if self.orig_freq == self.new_freq:
            return waveform
        old, new = self.orig_freq // self.gcd, self.new_freq // self.gcd
        padded = F.pad(waveform, (self.width, self.width + old))
        phases = F.conv1d(padded.reshape(-1, 1, padded.size(-1)), self.kernel, stride=old)
        length = (new * waveform.size(-1) + old - 1) // old
        return phases.mT.flatten(1)[:, :length].reshape(*waveform.shape[:-1], length)


def _rate(name: str, rate: float) -> int:
    """Rates are often written as floats, such as `16e3`."""
    is_whole = isinstance(rate, float) and rate.is_integer()
    return checked_int("Resample", name, int(rate) if is_whole else rate, 1)
