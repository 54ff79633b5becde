"""Fourier transforms. The last axis holds a real number, or a real and an imaginary part."""

from typing import Any

from faltung import _ops, fft
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import Context, operator, single


def _values(x: Tensor) -> Any:
    # In float32 a faint bin can come out as exactly 0, and models divide its parts for the phase.
    return x[..., 0].double() if x.shape[-1] == 1 else _ops.view_as_complex(x.double())


def _transform(x: Any, length: int | None, axis: int, onesided: int) -> Tensor:
    if onesided and x.is_complex():
        raise ValueError("a complex signal has no one-sided spectrum; it needs onesided=0")
    return _ops.view_as_real((fft.rfft if onesided else fft.fft)(x, length, axis))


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
    values, axis = _values(x), axis % x.ndim
    if length is not None and (length := single(length)) < 1:
        raise ValueError(f"the length of a transform must be positive, but is {length}")
    if inverse and onesided:
        return _ops.unsqueeze(fft.irfft(values, length, axis), -1).to(x.dtype)
    if inverse:
        return _ops.view_as_real(fft.ifft(values, length, axis)).to(x.dtype)
    return _transform(values, length, axis, onesided).to(x.dtype)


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
    frames = _values(signal).unfold(1, length, single(step))
    frames = frames if window is None else frames * window
    return _transform(frames, None, -1, onesided).to(signal.dtype)
