"""Elementwise ops, reductions and products in ONNX's operators."""

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from faltung import _native, _ops
from faltung.onnx._export.builder import Value
from faltung.onnx._export.call import Call, product, rule
from faltung.onnx._operators.elementwise import BINARY, UNARY

_SAME = {row: op for op, row in (UNARY | BINARY).items()} | {
    "div": "Div",
    "pow": "Pow",
    "where": "Where",
    **dict.fromkeys(["maximum", "clamp_min"], "Max"),
    **dict.fromkeys(["minimum", "clamp_max"], "Min"),
}
_ROUNDINGS = ("floor", "ceil", "round", "trunc")
_REDUCTIONS = {
    "sum": "Sum",
    "prod": "Prod",
    "amax": "Max",
    "amin": "Min",
    "mean": "Mean",
    "norm": "L2",
}


def _where(condition: Value, a: Value, b: Any) -> Value:
    return condition.then("Where", a, a.like(b))


def _trunc(x: Value) -> Value:
    return _where(x < 0, x.then("Ceil"), x.then("Floor"))


def _clamp(x: Value, low: Value, high: Value) -> Value:
    if low.dims == high.dims == []:
        return x.then("Clip", low, high)
    return x.then("Max", low).then("Min", high)


def _leaky_relu(x: Value, slope: Value) -> Value:
    if slope.known is None or slope.dims:
        return _where(x > 0, x, x * slope)
    return x.then("LeakyRelu", alpha=float(slope.known))


def _elu(x: Value, alpha: Value) -> Value:
    if alpha.known is None:
        return _where(x > 0, x, x.then("Elu") * alpha)
    return x.then("Elu", alpha=float(alpha.known))


def _atan2(y: Value, x: Value) -> Value:
    angle, half_turn = (y / x).then("Atan"), _where(y < 0, y.like(-math.pi), math.pi)
    beyond_origin = x.then("Abs") + y.then("Abs") > 0
    return _where(beyond_origin, _where(x < 0, angle + half_turn, angle), 0)


def _hypot(a: Value, b: Value) -> Value:
    """Both are divided by the larger, so that their squares neither overflow nor underflow."""
    larger = a.then("Abs").then("Max", b.then("Abs"))
    scale = _where(larger > 0, _where(larger < math.inf, larger, 1), 1)
    a, b = a / scale, b / scale
    return scale.then("Mul", (a * a + b * b).then("Sqrt"))


_FORMULAS: dict[str, Callable[..., Any]] = {
    "add_scaled": lambda a, b, alpha: a + alpha * b,
    "addcmul": lambda x, a, b, value: x + (a * b if np.all(value.known == 1) else value * a * b),
    "addcdiv": lambda x, a, b, value: x + value * a / b,
    "lerp": lambda a, b, t: a + t * (b - a),
    "floor_divide": lambda a, b: a // b,
    "trunc_divide": lambda a, b: _trunc(a / b) if a.is_float else a / b,
    "remainder": lambda a, b: a % b,
    "fmod": lambda a, b: a.then("Mod", b, fmod=1),
    "square": lambda x: x * x,
    "trunc": _trunc,
    "clamp": _clamp,
    "hardtanh": _clamp,
    "ne": lambda a, b: a.then("Equal", b).then("Not"),
    "isinf": lambda x: x.then("IsInf"),
    "isfinite": lambda x: x.then("Abs") < math.inf,
    "rsqrt": lambda x: x.then("Sqrt").then("Reciprocal"),
    "expm1": lambda x: (x / 2).then("Tanh") * (x.then("Exp") + 1),
    "log1p": lambda x: (x + 1).then("Log"),
    "log2": lambda x: x.then("Log") / math.log(2),
    "log10": lambda x: x.then("Log") / math.log(10),
    "atan2": _atan2,
    "hypot": _hypot,
    "leaky_relu": _leaky_relu,
    "log_sigmoid": lambda x: x.then("Neg").then("Softplus").then("Neg"),
    "elu": _elu,
    "silu": lambda x: x * x.then("Sigmoid"),
    "gate": lambda x, b: x * b.then("Sigmoid"),
    "huber": lambda x, delta: _where(
        x.then("Abs") < delta, x * x * 0.5, delta * (x.then("Abs") - delta * 0.5)
    ),
    "gelu": lambda x: x * ((x / math.sqrt(2)).then("Erf") + 1) * 0.5,
    "softplus": lambda x, beta, limit: _where(
        x * beta > limit, x, (x * beta).then("Softplus") / beta
    ),
    "hardsigmoid": lambda x: x.then("HardSigmoid", alpha=1 / 6, beta=0.5),
}


def _stand_in(operand: Any, is_number: bool) -> Any:
    """Something that promotes as the operand does."""
    if not isinstance(operand, Value):
        return operand
    if is_number:
        return 1.0 if operand.is_float else 1
    dtype = getattr(_native, operand.dtype.replace("bool", "bool_"))
    return _ops.ones([1] * len(operand.shape), dtype=dtype)


@rule
def pointwise(call: Call, *operands: Any) -> Any:
    nodes, name = call.translation.nodes, call.name
    is_number = [nodes[index].op == "number" for index in call.node.inputs if index is not None]
    stand_ins = list(map(_stand_in, operands, is_number))
    result = _native.Pointwise(name)(*stand_ins).dtype.name
    dtype = _native.result_type(*stand_ins).name if result == "bool" else result
    if name.startswith("logical") or (name.startswith("bitwise") and dtype == "bool"):
        name, dtype = name.replace("bitwise", "logical"), "bool"
    elif name in ("isnan", "isinf", "isfinite"):
        dtype = dtype if dtype.startswith("float") else "float32"
    elif not dtype.startswith("float"):  # as in our kernels
        dtype = "int64"
    dtypes = ["bool" if name == "where" else dtype, *[dtype] * (len(operands) - 1)]
    x, *others = map(call.typed, operands, dtypes)
    if not dtype.startswith("float") and name in (*_ROUNDINGS, "relu"):
        return x.then("Max", x.like(0)) if name == "relu" else x
    if name not in _SAME and name not in _FORMULAS:
        raise NotImplementedError(f"ONNX has no {name}")
    y = x.then(_SAME[name], *others) if name in _SAME else _FORMULAS[name](x, *others)
    return y.to(result)


def variance(x: Value, axes: list[int], keep: bool) -> tuple[Value, Value]:
    """The differences from the mean, and the mean of their squares."""
    centred = x - x.then("ReduceMean", axes or None)
    return centred, (centred * centred).then("ReduceMean", axes or None, keepdims=int(keep))


@rule
def reduce(call: Call, x: Value) -> Any:
    axes = call.axes or list(range(len(x.shape)))
    dtype = call.node.dtype if call.node.dtype.startswith("float") else x.dtype
    x = x.to(dtype if dtype.startswith("float") else "int64")
    if call.name in ("argmax", "argmin"):
        op = "ArgMax" if call.name == "argmax" else "ArgMin"
        if len(axes) == 1:
            return x.then(op, axis=axes[0], keepdims=int(call.keep))
        return x.then("Reshape", [-1]).then(op).then("Reshape", list(call.node.shape))
    if call.name == "var":
        _, biased = variance(x, axes, call.keep)
        if not call.correction:
            return biased
        count = call.builder.scalar(product([x.size(axis) for axis in axes])).to(x.dtype)
        return biased * (count / (count - call.correction))
    return x.then(f"Reduce{_REDUCTIONS[call.name]}", axes or None, keepdims=int(call.keep))


@rule
def cumsum(call: Call, x: Value) -> Value:
    return x.to(call.node.dtype).then("CumSum", call.builder.scalar(call.axis))


@rule
def argsort(call: Call, x: Value) -> Value:
    settings = {"axis": call.axis, "largest": int(call.descending)}
    x = x if x.is_float else x.to("int64")
    return x.then("TopK", [x.size(call.axis)], output=1, count=2, **settings).shaped(x.shape)


@rule
def softmax(call: Call, x: Value) -> Value:
    return x.then("LogSoftmax" if call.log else "Softmax", axis=call.axis)


@rule
def matmul(call: Call, a: Value, b: Value) -> Value:
    return a.then("MatMul", b)


@rule
def linear(call: Call, x: Value, weight: Value, bias: Value | None = None) -> Any:
    if len(x.shape) == len(weight.shape) == 2:
        return x.then("Gemm", weight, bias, transB=1)
    y = x.then("MatMul", weight.then("Transpose"))
    return y if bias is None else y + bias


@rule
def batch_norm(call: Call, x: Value, *state: Value | None) -> Any:
    weight, bias, mean, running_variance = (*state, *[None] * 4)[:4]
    if mean is not None:
        channels = call.node.shape[1]
        weight, bias = weight or x.like(np.ones(channels)), bias or x.like(np.zeros(channels))
        return x.then("BatchNormalization", weight, bias, mean, running_variance, epsilon=call.eps)
    column = [-1, *[1] * (len(x.shape) - 2)]
    centred, spread = variance(x, [0, *range(2, len(x.shape))], True)
    y = centred / (spread + call.eps).then("Sqrt")
    y = y if weight is None else y * weight.then("Reshape", column)
    return y if bias is None else y + bias.then("Reshape", column)
