"""Samples of the gamma distribution, and the function that its score needs."""

from faltung import _ops
from faltung._core.tensor import Tensor

# Of the asymptotic series in 1 / x**2: the Bernoulli numbers B(2n) / 2n.
_SERIES = (1 / 12, -1 / 120, 1 / 252, -1 / 240, 1 / 132, -691 / 32760, 1 / 12)
# From here on, the series is exact in float64.
_SHIFT = 10


def digamma(x: Tensor) -> Tensor:
    """The derivative of `log(gamma(x))`, for positive `x`."""
    far = x + _SHIFT
    inverse_square, tail = 1 / far.square(), _ops.zeros_like(x)
    for coefficient in reversed(_SERIES):
        tail = (tail + coefficient) * inverse_square
    return far.log() - 0.5 / far - tail - sum(1 / (x + step) for step in range(_SHIFT))


def log_gamma_sample(shape: Tensor) -> Tensor:
    """The logarithms of samples of scale 1, by the method of Marsaglia and Tsang (2000)."""
    # The method needs a shape of 1 or more. A sample for `shape + 1` times U ** (1 / shape) is one
    # for `shape`.
    d = shape.double() + 2 / 3
    result, pending = _ops.zeros_like(d), _ops.ones_like(d).bool()
    while pending.any():
        normal = _ops.randn_like(d)
        root = 1 + normal / (9 * d).sqrt()
        log_v = 3 * root.log()  # NaN, and so rejected, where the root is negative
        bound = normal.square() / 2 + d * (log_v - log_v.expm1())
        accepted = pending & (_log_uniform(d) < bound)
        result, pending = _ops.where(accepted, d.log() + log_v, result), pending & ~accepted
    return (result + _log_uniform(d) / shape).to(shape.dtype)


def _log_uniform(like: Tensor) -> Tensor:
    return (-_ops.rand_like(like)).log1p()
