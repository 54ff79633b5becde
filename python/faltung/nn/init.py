"""Initial values for parameters. Each function fills its tensor in place, outside autograd."""

import math
from typing import TypeVar

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._ops.random import Generator
from faltung.nn._arguments import checked_int, one_of, shape_of

__all__ = [
    "calculate_gain",
    "constant_",
    "dirac_",
    "eye_",
    "kaiming_normal_",
    "kaiming_uniform_",
    "normal_",
    "ones_",
    "orthogonal_",
    "trunc_normal_",
    "uniform_",
    "xavier_normal_",
    "xavier_uniform_",
    "zeros_",
]

_T = TypeVar("_T", bound=Tensor)

_LINEAR = ("linear", "sigmoid", *(f"conv{t}{n}d" for t in ("", "_transpose") for n in (1, 2, 3)))
_GAINS = {**dict.fromkeys(_LINEAR, 1.0), "tanh": 5 / 3, "relu": math.sqrt(2), "selu": 3 / 4}


def calculate_gain(nonlinearity: str, param: float | None = None) -> float:
    """The factor on the weights that keeps the variance through an activation.

    Args:
        nonlinearity: `"relu"`, `"leaky_relu"`, `"tanh"`, `"selu"`, `"sigmoid"`, `"linear"`, or the
            name of a convolution such as `"conv2d"`.
        param: the slope of `"leaky_relu"`, which defaults to 0.01.
    """
    one_of("calculate_gain", "nonlinearity", nonlinearity, (*_GAINS, "leaky_relu"))
    if nonlinearity == "leaky_relu":
        slope = 0.01 if param is None else param
        return math.sqrt(2 / (1 + slope * slope))
    return _GAINS[nonlinearity]


def _calculate_fan_in_and_fan_out(tensor: Tensor) -> tuple[int, int]:
    shape = shape_of("init", tensor)
    if len(shape) < 2:
        raise ValueError(f"init: a weight needs at least 2 dimensions, but got shape {shape}")
    taps = math.prod(shape[2:])
    return shape[1] * taps, shape[0] * taps


def constant_(tensor: _T, val: float) -> _T:
    """Fills with `val`."""
    _native.copy_(_native.detach(tensor), val)
    return tensor


def zeros_(tensor: _T) -> _T:
    """Fills with 0."""
    return constant_(tensor, 0)


def ones_(tensor: _T) -> _T:
    """Fills with 1."""
    return constant_(tensor, 1)


def uniform_(tensor: _T, a: float = 0.0, b: float = 1.0, generator: Generator | None = None) -> _T:
    """Draws uniformly from `a` to `b`."""
    _native.detach(tensor).uniform_(a, b, generator=generator)
    return tensor


def normal_(
    tensor: _T, mean: float = 0.0, std: float = 1.0, generator: Generator | None = None
) -> _T:
    """Draws from the normal distribution with this `mean` and standard deviation `std`."""
    _native.detach(tensor).normal_(mean, std, generator=generator)
    return tensor


def trunc_normal_(
    tensor: _T,
    mean: float = 0.0,
    std: float = 1.0,
    a: float = -2.0,
    b: float = 2.0,
    generator: Generator | None = None,
) -> _T:
    """Draws from the normal distribution of `mean` and `std`, but only from `a` to `b`."""
    if not (a < b and std > 0):
        raise ValueError(f"trunc_normal_: expected a < b and std > 0, but got {a}, {b} and {std}")
    shape = shape_of("trunc_normal_", tensor)
    low, high = (a - mean) / std, (b - mean) / std
    # Rejection sampling. Proposing from the likelier of the two keeps the rounds few.
    peak = min(max(0.0, low), high)
    if not math.isfinite(peak * peak):
        raise ValueError(f"trunc_normal_: {a} to {b} is too far from the mean {mean} for std {std}")
    wide = peak == 0 and high - low > 2.5
    reach = 6.5 if abs(peak) < 3 else 20 / abs(peak)  # the density beyond is below 1e-9 of the peak

    def draw() -> tuple[Tensor, Tensor]:
        values = _native.empty(shape, _native.float64, tensor.device)
        if wide:
            normal_(values, generator=generator)
            return values, (values < low) | (values > high)
        uniform_(values, max(low, peak - reach), min(high, peak + reach), generator)
        chance = uniform_(_ops.empty_like(values), generator=generator)
        return values, chance > ((peak**2 - values.square()) / 2).exp()

    values, rejected = draw()
    while rejected.any():
        fresh, rejected_again = draw()
        values, rejected = _ops.where(rejected, fresh, values), rejected & rejected_again
    _native.copy_(_native.detach(tensor), values * std + mean)
    return tensor


def _xavier_std(tensor: Tensor, gain: float) -> float:
    return gain * math.sqrt(2 / max(sum(_calculate_fan_in_and_fan_out(tensor)), 1))


def _kaiming_std(tensor: Tensor, a: float, mode: str, nonlinearity: str) -> float:
    one_of("init", "mode", mode.lower(), ("fan_in", "fan_out"))
    fan = _calculate_fan_in_and_fan_out(tensor)[mode.lower() == "fan_out"]
    return calculate_gain(nonlinearity, a) / math.sqrt(max(fan, 1))


def xavier_uniform_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Glorot's rule: uniform, with a variance of `gain**2 * 2 / (fan_in + fan_out)`."""
    bound = math.sqrt(3) * _xavier_std(tensor, gain)
    return uniform_(tensor, -bound, bound, generator)


def xavier_normal_(tensor: _T, gain: float = 1.0, generator: Generator | None = None) -> _T:
    """Glorot's rule: normal, with a variance of `gain**2 * 2 / (fan_in + fan_out)`."""
    return normal_(tensor, 0.0, _xavier_std(tensor, gain), generator)


def kaiming_uniform_(
    tensor: _T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> _T:
    """He's initialisation with a uniform distribution.

    The arguments and the variance are those of `kaiming_normal_`.
    """
    bound = math.sqrt(3) * _kaiming_std(tensor, a, mode, nonlinearity)
    return uniform_(tensor, -bound, bound, generator)


def kaiming_normal_(
    tensor: _T,
    a: float = 0,
    mode: str = "fan_in",
    nonlinearity: str = "leaky_relu",
    generator: Generator | None = None,
) -> _T:
    """He's initialisation, which draws normally with a variance of `gain**2 / fan`.

    Args:
        tensor: a weight `(outputs, inputs, ...)`.
        a: the slope of the leaky ReLU that follows the layer.
        mode: `"fan_in"` keeps the variance of the forward pass, and `"fan_out"` that of the
            backward pass.
        nonlinearity: the activation that follows, from which `calculate_gain` finds the gain.

    Examples:
        >>> weight = nn.init.kaiming_normal_(ft.empty(1000, 200), nonlinearity="relu")
        >>> round(weight.std().item(), 2)
        0.1
    """
    return normal_(tensor, 0.0, _kaiming_std(tensor, a, mode, nonlinearity), generator)


def orthogonal_(tensor: _T, gain: float = 1, generator: Generator | None = None) -> _T:
    """Makes the filters orthonormal (or their columns, if those are fewer), times `gain`."""
    import numpy as np

    columns, _ = _calculate_fan_in_and_fan_out(tensor)
    rows = tensor._shape[0]
    tall = _native.empty((max(rows, columns), min(rows, columns)), _native.float64, None)
    q, r = np.linalg.qr(normal_(tall, generator=generator).numpy())
    q *= gain * np.sign(np.diagonal(r))  # without the signs, QR favours some matrices
    values = _ops.from_numpy(q.T if rows < columns else q)
    _native.copy_(_native.detach(tensor), values.reshape(tensor._shape))
    return tensor


def eye_(tensor: _T) -> _T:
    """Makes a matrix the identity."""
    _native.copy_(_native.detach(tensor), _ops.eye(*shape_of("eye_", tensor, 2)))
    return tensor


def dirac_(tensor: _T, groups: int = 1) -> _T:
    """Makes a convolution's weight pass on as many channels unchanged as it can.

    With `groups`, each group of filters does so.
    """
    filters, channels, *kernel = shape_of("dirac_", tensor, 3, 4, 5)
    per_group, left_over = divmod(filters, checked_int("dirac_", "groups", groups, 1))
    if left_over:
        raise ValueError(f"dirac_: {filters} filters do not divide into {groups} groups")
    centre = _native.detach(zeros_(tensor))
    for size in kernel:
        centre = centre.select(2, size // 2)
    _native.copy_(centre, _ops.eye(per_group, channels).repeat(groups, 1))
    return tensor
