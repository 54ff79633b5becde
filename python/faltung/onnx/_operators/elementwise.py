"""Arithmetic, activations, casts and reductions."""

import functools
from collections.abc import Callable
from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.onnx._operators.table import Context, Ints, NumberOrTensor, Weight, operator, single

# By ONNX's number for an element type, the dtype here that holds it.
DTYPES = {
    **dict.fromkeys([1, 10, 16], _native.float32),  # also float16 and bfloat16
    **dict.fromkeys([3, 4, 5, 6, 7, 12, 13], _native.int64),
    2: _native.uint8,
    9: _native.bool_,
    11: _native.float64,
}
# The operators that are a row of faltung's table of elementwise ops, without a difference.
_LOWER_CASE = (
    *("Abs", "Neg", "Sign", "Floor", "Ceil", "Round", "Reciprocal", "Sqrt", "Exp", "Log", "Erf"),
    *("Sin", "Cos", "Tan", "Asin", "Acos", "Atan", "Sinh", "Cosh", "Tanh"),
    *("Sigmoid", "Relu", "HardSwish", "IsNaN"),
)
UNARY = {
    **{name: name.lower() for name in _LOWER_CASE},
    "Not": "logical_not",
    "BitwiseNot": "bitwise_not",
}
BINARY = {
    **{name: name.lower() for name in ("Add", "Sub", "Mul")},
    **{"Equal": "eq", "Less": "lt", "LessOrEqual": "le", "Greater": "gt", "GreaterOrEqual": "ge"},
    **{name: f"logical_{name.lower()}" for name in ("And", "Or", "Xor")},
    **{f"Bitwise{name}": f"bitwise_{name.lower()}" for name in ("And", "Or", "Xor")},
}
_LEAKY_RELU = _native.Pointwise("leaky_relu")


def _from_axis(axis: int | None, a: Tensor, b: Tensor) -> Tensor:
    """Before opset 7, the dimensions of `b` could face those of `a` from any axis on."""
    return b if axis is None else b.reshape([*b.shape, *[1] * (a.ndim - axis % a.ndim - b.ndim)])


def _chained(row: str) -> Callable[..., Tensor]:
    """The op on one input if it takes one, and otherwise on all of them from left to right."""
    op = _native.Pointwise(row)
    if row in UNARY.values():
        return lambda x: op(x)

    def apply(*xs: Tensor, axis: int | None = None) -> Tensor:
        join = op if axis is None else lambda a, b: op(a, _from_axis(axis, a, b))
        return functools.reduce(join, xs)

    return apply


for _name, _row in (UNARY | BINARY | {"Sum": "add", "Max": "maximum", "Min": "minimum"}).items():
    operator(_name)(_chained(_row))

operator("Identity")(lambda x: x)
operator("Mean")(lambda *xs: functools.reduce(_ops.add, xs) / len(xs))
operator("Where")(lambda condition, a, b: _ops.where(condition, a, b))
operator("Softplus")(lambda x: F.softplus(x))
operator("Softsign")(lambda x: x / (1 + x.abs()))
operator("Mish")(lambda x: F.mish(x))
operator("LeakyRelu")(lambda x, *, alpha=0.01: F.leaky_relu(x, alpha))
operator("Elu")(lambda x, *, alpha=1.0: F.elu(x, alpha))
operator("Celu")(lambda x, *, alpha=1.0: alpha * F.elu(x / alpha))
operator("Selu")(
    lambda x, *, alpha=1.6732632423543772, gamma=1.0507009873554805: gamma * F.elu(x, alpha)
)
operator("Swish")(lambda x, *, alpha=1.0: F.silu(x) if alpha == 1 else x * (alpha * x).sigmoid())
operator("Gelu")(lambda x, *, approximate="none": F.gelu(x, approximate=approximate))
operator("HardSigmoid")(lambda x, *, alpha=0.2, beta=0.5: F.hardtanh(alpha * x + beta, 0, 1))
operator("ThresholdedRelu")(lambda x, *, alpha=1.0: _ops.where(x > alpha, x, 0))


# `all_ones` is the greatest value of an unsigned type that is held in a wider dtype here.
@operator("BitwiseNot")
def bitwise_not(x: Tensor, *, all_ones: int | None = None) -> Tensor:
    return ~x if all_ones is None else x ^ all_ones


@operator("Div")
def div(a: Tensor, b: Tensor, *, axis: int | None = None) -> Tensor:
    b = _from_axis(axis, a, b)
    return a / b if a.is_floating_point() else _ops.div(a, b, rounding_mode="trunc")


@operator("Mod")
def mod(a: Tensor, b: Tensor, *, fmod: int = 0) -> Tensor:
    return _ops.fmod(a, b) if fmod else _ops.remainder(a, b)


@operator("Pow")
def power(x: Tensor, exponent: NumberOrTensor) -> Tensor:
    if not x.is_floating_point() and (isinstance(exponent, Tensor) or exponent < 0):
        exponent = _ops.as_tensor(exponent, device=x.device)
        whole = _ops.pow(x, exponent.clamp(min=0)).to(x.dtype)
        return _ops.where(exponent < 0, _ops.pow(x.double(), exponent).to(x.dtype), whole)
    return _ops.pow(x, exponent).to(x.dtype)


@operator("IsInf")
def is_inf(x: Tensor, *, detect_negative: int = 1, detect_positive: int = 1) -> Tensor:
    return x.isinf() & _ops.where(x < 0, bool(detect_negative), bool(detect_positive))


@operator("Clip")
def clip(x: Tensor, min: NumberOrTensor = None, max: NumberOrTensor = None) -> Tensor:
    min, max = (b.reshape(()) if isinstance(b, Tensor) else b for b in (min, max))
    if isinstance(min, float) and isinstance(max, float) and min < max:
        return F.hardtanh(x, min, max)
    x = x if min is None else x.clamp(min=min)
    return x if max is None else x.clamp(max=max)


@operator("PRelu")
def prelu(x: Tensor, slope: Weight, *, context: Context) -> Tensor:
    if context.opset < 7 and slope.ndim == 1 < x.ndim:  # one for each channel
        slope = _from_axis(1, x, slope)
    return _LEAKY_RELU(x, slope) if x.is_floating_point() else _ops.where(x > 0, x, x * slope)


# `saturate` and `round_mode` concern only 8-bit floats, which DTYPES lacks.
@operator("Cast", to=DTYPES)
def cast(x: Tensor, *, to: int, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(DTYPES[to])


@operator("CastLike")
def cast_like(x: Tensor, like: Tensor, *, saturate: int = 1, round_mode: str = "up") -> Tensor:
    return x.to(like.dtype)


def distinct(axes: Ints | None, x: Tensor) -> list[int]:
    """Runtimes let an axis be named twice."""
    return sorted({axis + x.ndim * (-x.ndim <= axis < 0) for axis in axes or ()})


def _real(x: Tensor) -> Tensor:
    return x if x.is_floating_point() else x.double()


def _reduction(reduce: Callable[[Tensor, Ints | None, bool], Tensor]) -> Callable[..., Tensor]:
    def run(
        x: Tensor, axes: Ints | None = None, *, keepdims: int = 1, noop_with_empty_axes: int = 0
    ) -> Tensor:
        if noop_with_empty_axes and not axes:
            return reduce(x.unsqueeze(0), [0], False).to(x.dtype)
        return reduce(x, distinct(axes, x) or range(x.ndim), bool(keepdims)).to(x.dtype)

    return run


_REDUCTIONS: dict[str, Callable[[Tensor, Any, bool], Tensor]] = {
    "Sum": _native.sum,
    "Prod": _native.prod,
    "Max": _native.amax,
    "Min": _native.amin,
    "Mean": lambda x, *how: _native.mean(_real(x), *how),
    "L1": lambda x, *how: _native.sum(x.abs(), *how),
    "L2": lambda x, *how: _native.l2_norm(_real(x), *how),
    "SumSquare": lambda x, *how: _native.sum(x.square(), *how),
    "LogSum": lambda x, *how: _native.sum(_real(x), *how).log(),
    "LogSumExp": lambda x, *how: _ops.logsumexp(_real(x), *how),
}
for _name, _reduce in _REDUCTIONS.items():
    operator(f"Reduce{_name}")(_reduction(_reduce))


def _position(find: Callable[[Tensor, int, bool], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, axis: int = 0, keepdims: int = 1, select_last_index: int = 0) -> Tensor:
        if select_last_index:
            return x.shape[axis] - 1 - find(x.flip(axis), axis, bool(keepdims))
        return find(x, axis, bool(keepdims))

    return run


operator("ArgMax")(_position(_native.argmax))
operator("ArgMin")(_position(_native.argmin))


@operator("TopK")
def top_k(x: Tensor, k: Any, *, axis: int = -1, largest: int = 1, sorted: int = 1) -> Any:
    return tuple(x.topk(single(k), axis, bool(largest)))


@operator("CumSum")
def cumsum(x: Tensor, axis: Any, *, exclusive: int = 0, reverse: int = 0) -> Tensor:
    axis = single(axis) % x.ndim
    terms = x.flip(axis) if reverse else x
    if exclusive:
        terms = _native.constant_pad(terms, [(1, -1)] + [(0, 0)] * (x.ndim - 1 - axis), 0)
    sums = terms.cumsum(axis).to(x.dtype)
    return sums.flip(axis) if reverse else sums
