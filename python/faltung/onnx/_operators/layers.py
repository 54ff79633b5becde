"""Products, normalisation, softmax and dropout."""

from collections.abc import Callable
from typing import Any

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.onnx._operators.table import Bias, Context, Statistic, Weight, operator


@operator("Gemm")
def gemm(
    a: Tensor,
    b: Weight,
    c: Bias = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: int = 0,
    transB: int = 0,
) -> Tensor:
    a, b = a.transpose(-2, -1) if transA and a.ndim > 1 else a, b if transB else b.t()
    c = c if beta else None
    if c is None or (alpha == beta == 1 and c._shape == b._shape[:1]):
        product = F.linear(a, b, c)
        return product if alpha == 1 else alpha * product
    return alpha * F.linear(a, b) + beta * c


@operator("MatMul")
def matmul(a: Tensor, b: Weight) -> Tensor:
    return a @ b


@operator("Einsum")
def einsum(*operands: Tensor, equation: str) -> Tensor:
    return _ops.einsum(equation, *operands)


@operator("BatchNormalization")
def batch_norm(
    x: Tensor,
    scale: Weight,
    bias: Weight,
    mean: Statistic,
    variance: Statistic,
    *,
    epsilon: float = 1e-5,
    momentum: float = 0.9,
    training_mode: int = 0,
    context: Context,
) -> Any:
    if context.training is not None or not training_mode:
        if x.ndim == 1 or scale.ndim > 1:
            # A vector is one channel. Until opset 9, each position could have its own statistics.
            tensors = (t.view(-1) for t in (scale, bias, mean, variance))
            rows = x.reshape(x.shape[0], -1)
            y = batch_norm(rows, *tensors, epsilon=epsilon, momentum=momentum, context=context)
            return y.reshape(x.shape)
        return F.batch_norm(
            x, mean, variance, scale, bias, bool(context.training), 1 - momentum, epsilon
        )
    # The statistics are the caller's, so their new values are results.
    axes = [0, *range(2, x.ndim)]
    return (
        F.batch_norm(
            x if x.ndim > 1 else x[:, None], None, None, scale, bias, True, 0, epsilon
        ).reshape(x.shape),
        _ops.lerp(x.mean(axes), mean, momentum),
        _ops.lerp(x.var(axes, correction=0), variance, momentum),
    )


@operator("InstanceNormalization")
def instance_norm(x: Tensor, scale: Weight, bias: Weight, *, epsilon: float = 1e-5) -> Tensor:
    return F.group_norm(x, x._shape[1], scale, bias, epsilon)


@operator("GroupNormalization", stash_type=[1])
def group_norm(
    x: Tensor,
    scale: Weight,
    bias: Weight,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Tensor:
    if context.opset < 21:  # which has one scale for each group
        scale, bias = (t.repeat_interleave(x._shape[1] // num_groups) for t in (scale, bias))
    return F.group_norm(x, num_groups, scale, bias, epsilon)


@operator("LayerNormalization", stash_type=[1])
def layer_norm(
    x: Tensor,
    scale: Weight,
    bias: Bias = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
    stash_type: int = 1,
    context: Context,
) -> Any:
    axes = range(axis % x.ndim, x.ndim)
    shapes = {tensor._shape for tensor in (scale, bias) if tensor is not None}
    # A size of 1 may stand for others.
    if not any(context.outputs[1:]) and shapes == {x._shape[axes[0] :]} and 1 not in scale._shape:
        return F.layer_norm(x, scale._shape, scale, bias, epsilon)
    mean = _native.mean(x, axes, True)
    inverse = (_native.var(x, axes, 0, True) + epsilon).rsqrt()
    y = (x - mean) * inverse * scale
    return y if bias is None else y + bias, mean, inverse


@operator("LpNormalization", p=[1, 2])
def lp_norm(x: Tensor, *, axis: int = -1, p: int = 2) -> Tensor:
    norms = x.norm(p, axis, True)
    return x / _ops.where(norms == 0, 1.0, norms)


@operator("LRN")
def local_response_norm(
    x: Tensor, *, size: int, alpha: float = 1e-4, beta: float = 0.75, bias: float = 1.0
) -> Tensor:
    sides = [((size - 1) // 2, size // 2)] + [(0, 0)] * (x.ndim - 2)
    sums = _native.constant_pad(x.square(), sides, 0).unfold(1, size, 1).sum(-1)
    return x * (bias + alpha / size * sums) ** -beta


def _softmax(function: Callable[[Tensor, int], Tensor]) -> Callable[..., Tensor]:
    def run(x: Tensor, *, axis: int | None = None, context: Context) -> Tensor:
        if context.opset >= 13:
            return function(x, -1 if axis is None else axis)
        # Earlier it spans all axes from this one on.
        return function(x.flatten(1 if axis is None else axis), -1).reshape(x.shape)

    return run


operator("Softmax")(_softmax(_native.softmax))
operator("LogSoftmax")(_softmax(_native.log_softmax))


# The numbers come from faltung's generator: no two runtimes draw the same ones from a `seed`.
@operator("Dropout")
def dropout(
    x: Tensor,
    ratio: float | None = None,
    training_mode: bool | None = None,
    *,
    seed: int = 0,
    context: Context,
) -> Any:
    training = bool(training_mode) if context.training is None else context.training
    ratio = 0.5 if ratio is None else ratio
    if not any(context.outputs[1:]):
        return F.dropout(x, ratio, training)
    factors = F.dropout(x.new_ones(x.shape), ratio, training)
    return x * factors, factors != 0
