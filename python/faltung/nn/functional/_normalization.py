"""Normalisation of activations and of vectors."""

import math
from collections.abc import Sequence
from typing import Any

from faltung import _native, _ops
from faltung._native import Pointwise
from faltung._precision import full_on_gpu, raised, rounded_like_input, widened
from faltung._tensor import Tensor
from faltung.autograd import Function
from faltung.nn._arguments import check_floating, refuse, shape_of, whole

_ADDCMUL = Pointwise("addcmul")
_LERP = Pointwise("lerp")


def batch_norm(
    input: Tensor,
    running_mean: Tensor | None,
    running_var: Tensor | None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of `(N, C, ...)`, then scales and shifts it.

    In training it uses the batch's statistics and moves the running ones towards them by
    `momentum`. Otherwise it uses the running ones.
    """
    return _native.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )


def _check_shapes(op: str, expected: tuple[int, ...], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and shape_of(op, tensor) != expected:
            raise ValueError(f"{op}: {name} must have shape {expected}, but has {tensor._shape}")


def _scale_and_shift(input: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale is None:
        return input if shift is None else input + shift
    return input * scale if shift is None else _ADDCMUL(shift, input, scale, 1)


def _channel_means(input: Tensor) -> Tensor:
    """The mean over space, as `(N, C, 1, ...)`."""
    return _native.mean(input, tuple(range(2, input.ndim)), True) if input.ndim > 2 else input


def _group_means(means: Tensor, groups: int) -> Tensor:
    """Replaces each of `(N, C, 1, ...)` by the mean of its group of channels."""
    channels, *ones = means._shape[1:]
    width = channels // groups
    if width <= 1:
        return means
    pooled = _native.mean(_native.reshape(means, (-1, groups, width)), 2, True)
    return _native.reshape(pooled.expand(-1, -1, width), (-1, channels, *ones))


def _standardize(input: Tensor, groups: int, eps: float) -> tuple[Tensor, Tensor]:
    """The input less its group's mean, and the inverse of the group's standard deviation."""
    centred = input - _group_means(_channel_means(input), groups)
    return centred, (_group_means(_channel_means(centred.square()), groups) + eps).rsqrt()


class _GroupNorm(Function):
    """Takes `weight` and `bias` as `(C, 1, ...)`.

    Every large op runs along whole rows of channels, and groups are combined on the small results.
    The gradient is written out because the chain rule makes three times the passes over memory.
    """

    @staticmethod
    def forward(
        ctx: Any, input: Tensor, weight: Tensor | None, bias: Tensor | None, groups: int, eps: float
    ) -> Tensor:
        centred, inv_std = _standardize(input, groups, eps)
        ctx.save_for_backward(input, weight, centred, inv_std)
        ctx.groups, ctx.eps = groups, eps
        return _scale_and_shift(centred, _scale_and_shift(inv_std, weight, None), bias)

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        input, weight, centred, inv_std = ctx.saved_tensors
        if _native.is_grad_enabled():  # a second derivative needs their history
            centred, inv_std = _standardize(input, ctx.groups, ctx.eps)
        plain, along = _channel_means(grad), _channel_means(grad * centred) * inv_std
        grad_input = None
        if ctx.needs_input_grad[0]:
            offset, slope = (
                -inv_std * _group_means(_scale_and_shift(means, weight, None), ctx.groups)
                for means in (plain, along)
            )
            absorbed = _scale_and_shift(centred, slope * inv_std, offset)
            grad_input = _scale_and_shift(grad, _scale_and_shift(inv_std, weight, None), absorbed)
        count = math.prod(input._shape[2:])
        grad_weight, grad_bias = (
            means.sum(0) * count if needed else None
            for means, needed in zip((along, plain), ctx.needs_input_grad[1:3], strict=True)
        )
        return grad_input, grad_weight, grad_bias, None, None


@rounded_like_input
def _normalize_groups(
    input: Tensor, op: str, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    check_floating(op, input)
    _check_shapes(op, input._shape[1:2], weight=weight, bias=bias)
    column = (-1, *[1] * (input.ndim - 2))
    weight, bias = (None if t is None else _native.reshape(t, column) for t in (weight, bias))
    output: Tensor = _GroupNorm.apply(input, weight, bias, groups, eps)
    return output


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each sample of `(N, C, ...)` within each of `num_groups` runs of channels."""
    shape = shape_of("group_norm", input)
    if len(shape) < 2 or shape[1] % whole("group_norm", "num_groups", num_groups, 1):
        raise ValueError(
            f"group_norm: expected (N, C, ...) with C a multiple of {num_groups}, "
            f"but got shape {shape}"
        )
    return _normalize_groups(raised(input, "cuda"), "group_norm", num_groups, weight, bias, eps)


def instance_norm(
    input: Tensor,
    running_mean: Tensor | None = None,
    running_var: Tensor | None = None,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each channel of each sample of `(N, C, ...)` on its own."""
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    op = "instance_norm"
    shape = shape_of(op, input)
    if math.prod(shape[2:]) < 2 or not shape[1]:
        raise ValueError(f"{op}: each channel needs more than one value, but got shape {shape}")
    _check_shapes(op, shape[1:2], running_mean=running_mean, running_var=running_var)
    output = _normalize_groups(input, op, shape[1], weight, bias, eps)
    for running, measure in (running_mean, Tensor.mean), (running_var, Tensor.var):
        if running is not None and shape[0]:
            seen = measure(widened(input.detach()), tuple(range(2, len(shape))))
            _LERP.update(running, seen.mean(0), momentum)
    return output


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dimensions, which must be `normalized_shape`."""
    shape, last = shape_of("layer_norm", input), tuple(normalized_shape)
    if not last or shape[-len(last) :] != last:
        raise ValueError(f"layer_norm: expected a shape that ends in {last}, but got {shape}")
    check_floating("layer_norm", input)
    _check_shapes("layer_norm", last, weight=weight, bias=bias)
    return _normalize_last(raised(input, "cuda"), tuple(range(-len(last), 0)), weight, bias, eps)


@rounded_like_input
def _normalize_last(
    input: Tensor, dims: tuple[int, ...], weight: Tensor | None, bias: Tensor | None, eps: float
) -> Tensor:
    centred = input - _native.mean(input, dims, True)
    variance = _native.mean(centred.square(), dims, True)
    return _scale_and_shift(centred * (variance + eps).rsqrt(), weight, bias)


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """Divides by the `p`-norm along `dim`, or by `eps` where that is larger."""
    refuse("normalize", out=out)
    shape_of("normalize", input)
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


@full_on_gpu
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. The inputs broadcast."""
    shapes = shape_of("cosine_similarity", x1), shape_of("cosine_similarity", x2)
    if shapes[0] != shapes[1]:
        x1, x2 = _ops.broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)
