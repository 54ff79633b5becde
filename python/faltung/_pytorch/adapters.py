"""PyTorch's ops that faltung has under other names or with other arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._ops.complex_pair import ComplexPair
from faltung._ops.spectral import centred_window
from faltung.nn import functional as F
from faltung.nn._module.weight_norm import lengths
from faltung.nn.functional._recurrent import GATES, Weights, recur

ADAPTERS: dict[str, Callable[..., Any]] = {}


def _adapts(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        ADAPTERS.update(dict.fromkeys(names, function))
        return function

    return enter


@_adapts("torch._weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return v * (g / lengths(v, dim if dim == -1 else dim % v.ndim))


@_adapts("torch.batch_norm")
def _batch_norm(
    input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *settings: Any
) -> Tensor:
    training, momentum, eps, _cudnn = settings
    return F.batch_norm(input, mean, var, weight, bias, training, momentum, eps)


@_adapts("torch.layer_norm")
def _layer_norm(*args: Any, cudnn_enable: bool = True, **kwargs: Any) -> Tensor:
    return F.layer_norm(*args[:5], **kwargs)


@_adapts("torch.group_norm")
def _group_norm(*args: Any, cudnn_enabled: bool = True, **kwargs: Any) -> Tensor:
    return F.group_norm(*args[:5], **kwargs)


@_adapts("torch.dropout")
def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return F.dropout(input, p, train)


@_adapts("torch.nn.functional.normalize")
def _normalize(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = F.normalize(*args, **kwargs)
    return result if out is None else out.copy_(result)


@_adapts("torch.nn.functional.softmax")
def _softmax(input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    return F.softmax(input, dim, dtype=dtype)


@_adapts("torch.nn.functional.log_softmax")
def _log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None
) -> Any:
    return F.log_softmax(input, dim, dtype=dtype)


def _with_indices(pool: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(pool).bind(*args, **kwargs).arguments
    return pool(**given | {"return_indices": True})


ADAPTERS.update(
    (f"torch.nn.functional.{name}_with_indices", functools.partial(_with_indices, getattr(F, name)))
    for name in F.__all__
    if name.startswith(("max_pool", "adaptive_max_pool"))
)


@_adapts("torch.rsub")
def _rsub(input: Tensor, other: Any, alpha: float = 1) -> Any:
    return other - input * alpha


@_adapts("torch.scalar_tensor")
def _scalar_tensor(value: float, **options: Any) -> Tensor:
    return _ops.full((), value * 1.0, **options)


@_adapts("torch.Tensor.item")
def _item(input: Tensor) -> Any:
    return input.item()


@_adapts("torch.nn.functional.pad")
def _pad(input: Any, *args: Any, **kwargs: Any) -> Any:
    if isinstance(input, ComplexPair):
        return ComplexPair(*(F.pad(part, *args, **kwargs) for part in (input.real, input.imag)))
    return F.pad(input, *args, **kwargs)


@_adapts("torch.Tensor.div_")
def _div_(input: Any, *args: Any, **kwargs: Any) -> Any:
    """torchaudio normalises a spectrum so."""
    if isinstance(input, ComplexPair):
        input.real, input.imag = (part.div(*args, **kwargs) for part in (input.real, input.imag))
        return input
    return input.div_(*args, **kwargs)


@_adapts("torch.istft")
def _istft(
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
) -> Tensor:
    """The inverse transforms and their overlapping sum are one transposed convolution."""
    if return_complex or input.shape[-2] != n_fft // 2 + 1:
        raise NotImplementedError("only one-sided spectra are supported")
    parts, hop = _ops.cat([input.real, input.imag], -2), hop_length or n_fft // 4
    weights = centred_window(parts, window, win_length or n_fft, n_fft)
    waves = _waves(n_fft, parts.dtype, parts.device) * (
        weights * n_fft ** (-0.5 if normalized else -1)
    )
    summed = F.conv_transpose1d(parts, waves.unsqueeze(1), stride=hop).squeeze(-2)
    frames = parts.new_ones(1, parts.shape[-1])
    envelope = F.conv_transpose1d(frames, weights.square().view(1, 1, -1), stride=hop)[0]
    start = n_fft // 2 if center else 0
    kept = slice(start, (-start or None) if length is None else start + length)
    signal = summed[..., kept] / envelope[kept]
    return signal if length is None else F.pad(signal, (0, length - signal.shape[-1]))


@functools.lru_cache(maxsize=4)
def _waves(length: int, dtype: Any, device: Any) -> Tensor:
    """The signal of each real part of a one-sided spectrum, and then of each imaginary part."""
    bins, times = np.ogrid[: length // 2 + 1, :length]
    angles = 2 * np.pi * (bins * times % length) / length
    counts = np.where(2 * bins % length, 2, 1)
    waves = np.concatenate([counts * np.cos(angles), -counts * np.sin(angles)])
    return _ops.tensor(waves, dtype=dtype, device=device)


def _recurrent(
    mode: str,
    input: Tensor,
    states: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if isinstance(parameters, Tensor) or not isinstance(has_biases, bool):
        raise NotImplementedError("packed sequences are not supported")
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    absent = [] if has_biases else [None, None]
    own = (parameters[first : first + each] for first in range(0, len(parameters), each))
    units = (Weights(unit[0], unit[1], *absent, *unit[2:]) for unit in own)
    weights = [[next(units) for _ in range(directions)] for _ in range(layers)]
    sequence = input.transpose(0, 1) if batch_first else input
    first_states = [states] if isinstance(states, Tensor) else states
    output, *last_states = recur(mode, sequence, None, first_states, weights, dropout * train)
    return output.transpose(0, 1) if batch_first else output, *last_states


ADAPTERS.update({f"torch.{mode.lower()}": functools.partial(_recurrent, mode) for mode in GATES})
