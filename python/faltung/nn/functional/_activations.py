"""Elementwise activations and softmax."""

import math

from faltung import _native
from faltung._core.precision import autocast_downcast, computed_in_float32
from faltung._core.tensor import Tensor
from faltung._core.types import iinfo, uint8
from faltung._native import Pointwise
from faltung._ops.convert import cast
from faltung.nn._arguments import one_of, shape_of

_RELU = Pointwise("relu")
_HARDTANH = Pointwise("hardtanh")
_LEAKY_RELU = Pointwise("leaky_relu")
_ELU = Pointwise("elu")
_GELU = Pointwise("gelu")
_SILU = Pointwise("silu")
_SIGMOID = Pointwise("sigmoid")
_GATE = Pointwise("gate")
_LOG_SIGMOID = Pointwise("log_sigmoid")
_TANH = Pointwise("tanh")
_SOFTPLUS = Pointwise("softplus")
_HARDSIGMOID = Pointwise("hardsigmoid")
_HARDSWISH = Pointwise("hardswish")

_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


def _activate(kernel: Pointwise, inplace: bool, input: Tensor, *settings: float) -> Tensor:
    if not inplace:
        return kernel(input, *settings)
    kernel.update(input, *settings)
    return input


def relu(input: Tensor, inplace: bool = False) -> Tensor:
    """`max(x, 0)`. NaN stays NaN."""
    return _activate(_RELU, True, input) if inplace else _RELU(input)


def relu_(input: Tensor) -> Tensor:
    """`relu` in place."""
    return _activate(_RELU, True, input)


def hardtanh(
    input: Tensor, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False
) -> Tensor:
    """Clamps to `[min_val, max_val]`. Integers keep their dtype, and the bounds are truncated."""
    if min_val > max_val:
        raise ValueError(f"hardtanh: min_val {min_val} is greater than max_val {max_val}")
    if isinstance(input, Tensor) and not input.dtype.is_floating_point:
        limits = iinfo(uint8 if input.dtype is _native.bool_ else input.dtype)
        min_val, max_val = (int(min(max(x, limits.min), limits.max)) for x in (min_val, max_val))
    return _activate(_HARDTANH, inplace, input, min_val, max_val)


def relu6(input: Tensor, inplace: bool = False) -> Tensor:
    """Clamps to `[0, 6]`."""
    return _activate(_HARDTANH, inplace, input, 0, 6)


def leaky_relu(input: Tensor, negative_slope: float = 0.01, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `negative_slope * x`."""
    return _activate(_LEAKY_RELU, inplace, input, negative_slope)


def leaky_relu_(input: Tensor, negative_slope: float = 0.01) -> Tensor:
    """`leaky_relu` in place."""
    return _activate(_LEAKY_RELU, True, input, negative_slope)


def prelu(input: Tensor, weight: Tensor) -> Tensor:
    """`leaky_relu` whose slopes are in `weight`: one in all, or one per channel (dimension 1)."""
    shape, slopes = shape_of("prelu", input), math.prod(shape_of("prelu", weight, 0, 1))
    input, weight = autocast_downcast(input), autocast_downcast(weight)
    if slopes == 1:
        return _LEAKY_RELU(input, _native.reshape(weight, ()))
    if shape[1:2] != (slopes,):
        raise ValueError(
            f"prelu: the weight must have one slope, or one for each channel, but has {slopes} for "
            f"an input of shape {shape}"
        )
    return _LEAKY_RELU(input, _native.reshape(weight, (slopes, *[1] * (len(shape) - 2))))


def elu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x) - 1)`."""
    return _activate(_ELU, inplace, input, alpha)


def celu(input: Tensor, alpha: float = 1.0, inplace: bool = False) -> Tensor:
    """`x` where it is positive, else `alpha * (exp(x / alpha) - 1)`: an `elu` without a kink."""
    shape_of("celu", input)
    if alpha == 0:
        raise ValueError("celu: alpha cannot be 0")
    if not input.dtype.is_floating_point:
        raise TypeError(f"celu: takes floats, but got {input.dtype}")
    return input.copy_(_celu(input.clone(), alpha)) if inplace else _celu(input, alpha)


@computed_in_float32
def _celu(input: Tensor, alpha: float) -> Tensor:
    positive = input > 0
    return input.where(positive, (input.masked_fill(positive, 0) / alpha).expm1() * alpha)


def selu(input: Tensor, inplace: bool = False) -> Tensor:
    """`elu`, scaled so that it keeps a mean of 0 and a variance of 1."""
    output = _activate(_ELU, inplace, input, _SELU_ALPHA)
    return output.mul_(_SELU_SCALE) if inplace else output * _SELU_SCALE


def gelu(input: Tensor, approximate: str = "none") -> Tensor:
    """`x` times the normal distribution function of `x`, exact or with `approximate="tanh"`."""
    if approximate == "none":
        return _GELU(input)
    one_of("gelu", "approximate", approximate, ("none", "tanh"))
    return _gelu_by_tanh(input)


@computed_in_float32
def _gelu_by_tanh(input: Tensor) -> Tensor:
    # (1 + tanh(z)) / 2 is sigmoid(2 z).
    scale = math.sqrt(8 / math.pi)
    return input * _SIGMOID(input * (input.square() * (0.044715 * scale) + scale))


def silu(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * sigmoid(x)`, also called swish."""
    return _activate(_SILU, inplace, input)


def mish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * tanh(softplus(x))`."""
    return input.copy_(_mish(input.clone())) if inplace else _mish(input)


@computed_in_float32
def _mish(input: Tensor) -> Tensor:
    return input * _TANH(softplus(input))


def glu(input: Tensor, dim: int = -1) -> Tensor:
    """The first half of `dim`, gated by the sigmoid of the second half."""
    shape_of("glu", input)
    half, odd = divmod(input.size(dim), 2)
    if odd:
        raise ValueError(f"glu: dimension {dim} of shape {input._shape} must have an even size")
    values, gates = _native.split(input, (half, half), dim)
    return _GATE(values, gates)


def sigmoid(input: Tensor) -> Tensor:
    """`1 / (1 + exp(-x))`."""
    return _SIGMOID(input)


def logsigmoid(input: Tensor) -> Tensor:
    """`log(sigmoid(x))`, without overflow."""
    return _LOG_SIGMOID(input)


def tanh(input: Tensor) -> Tensor:
    """The hyperbolic tangent."""
    return _TANH(input)


def softplus(input: Tensor, beta: float = 1.0, threshold: float = 20.0) -> Tensor:
    """`log(1 + exp(beta * x)) / beta`, or `x` where `beta * x` exceeds `threshold`."""
    return _SOFTPLUS(input, beta, threshold)


def hardsigmoid(input: Tensor, inplace: bool = False) -> Tensor:
    """`relu6(x + 3) / 6`."""
    return _activate(_HARDSIGMOID, inplace, input)


def hardswish(input: Tensor, inplace: bool = False) -> Tensor:
    """`x * hardsigmoid(x)`."""
    return _activate(_HARDSWISH, inplace, input)


def _softmax_arguments(
    op: str, input: Tensor, dim: int | None, dtype: _native.dtype | None
) -> tuple[Tensor, int]:
    rank = len(shape_of(op, input))
    if dim is None:
        dim = 0 if rank in (0, 1, 3) else 1  # what old scripts for PyTorch rely on
    return input if dtype is None else input.to(dtype), dim


def softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _native.dtype | None = None
) -> Tensor:
    """Turns scores into probabilities that sum to 1 along `dim`."""
    return cast(_native.softmax(*_softmax_arguments("softmax", input, dim, dtype)), dtype)


def log_softmax(
    input: Tensor, dim: int | None = None, _stacklevel: int = 3, dtype: _native.dtype | None = None
) -> Tensor:
    """The logarithm of `softmax` along `dim`, computed without underflow."""
    return cast(_native.log_softmax(*_softmax_arguments("log_softmax", input, dim, dtype)), dtype)
