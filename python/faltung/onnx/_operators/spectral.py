"""Fourier transforms. The last axis holds a real number, or a real and an imaginary part."""

import math

from faltung import _native, _ops
from faltung._core.sizes import pin
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import Context, operator, single


def _real_transform(x: Tensor, onesided: bool) -> Tensor:
    """The spectra `(..., bins, 2)` of real signals `(..., length)`."""
    *leading, length = x.shape
    length = pin(length, "takes a Fourier transform of this length")
    rows = x.reshape(math.prod(leading), length)
    spectra: Tensor = _ops.stft(
        rows, length, length, center=False, onesided=onesided, return_complex=False
    )
    return spectra.reshape(*leading, spectra.shape[1], 2)


def _transform(x: Tensor, onesided: bool = False) -> Tensor:
    """Along the axis before that of the parts."""
    if x.shape[-1] == 1:
        return _real_transform(x[..., 0], onesided)
    if onesided:
        raise ValueError("a complex signal has no one-sided spectrum; it needs onesided=0")
    of_real, of_imaginary = _real_transform(x.movedim(-1, 0), False).unbind()
    return of_real + _conjugate(of_imaginary).flip(-1)


def _conjugate(x: Tensor) -> Tensor:
    return x if x.shape[-1] == 1 else x * x.new_tensor([1, -1])


def _inverse(x: Tensor) -> Tensor:
    return _conjugate(_transform(_conjugate(x))) / x.shape[-2]


def _resized(x: Tensor, length: int) -> Tensor:
    """Cut short, or continued with zeros."""
    return _native.constant_pad(x, [(0, length - x.shape[-2]), (0, 0)], 0)


def _check_parts(x: Tensor) -> None:
    if x.ndim < 2 or x.shape[-1] not in (1, 2):
        raise ValueError(
            f"a signal needs a last axis of 1 or 2, for real or complex, but has shape {x._shape}"
        )


@operator("DFT")
def dft(
    x: Tensor,
    length: int | None = None,
    axis: int | None = None,
    *,
    inverse: int = 0,
    onesided: int = 0,
    context: Context,
) -> Tensor:
    _check_parts(x)
    axis = (1 if context.opset < 20 else -2) if axis is None else single(axis)
    if not -x.ndim <= axis < x.ndim - 1 or axis == -1:
        raise ValueError(f"a signal of shape {x._shape} cannot be transformed along axis {axis}")
    x, gives_real = x.movedim(axis, -2), inverse and onesided
    if length is None:
        length = 2 * (x.shape[-2] - 1) if gives_real else x.shape[-2]
    if (length := single(length)) < 1:
        raise ValueError(f"the length of a transform must be positive, but is {length}")
    if gives_real:
        half = _resized(x, length // 2 + 1)
        mirrored = _conjugate(half[..., 1 : (length + 1) // 2, :]).flip(-2)
        y = _inverse(_ops.cat([half, mirrored], -2))[..., :1]
    else:
        x = _resized(x, length)
        y = _inverse(x) if inverse else _transform(x, bool(onesided))
    return y.movedim(-2, axis)


@operator("STFT")
def stft(
    signal: Tensor,
    step: int,
    window: Tensor | None = None,
    length: int | None = None,
    *,
    onesided: int = 1,
) -> Tensor:
    signal = signal.unsqueeze(-1) if signal.ndim == 2 else signal  # as PyTorch exports it
    _check_parts(signal)
    if length is None:
        length = signal.shape[1] if window is None else window.shape[0]
    length = single(length)
    if window is not None and window.shape != (length,):
        raise ValueError(f"a window of shape {window._shape} does not suit frames of {length}")
    # In float32 a faint bin can come out as exactly 0, and models divide its parts for the phase.
    frames = signal.double().unfold(1, length, single(step))
    frames = frames if window is None else frames * window
    return _transform(frames.transpose(-2, -1), bool(onesided)).to(signal.dtype)
