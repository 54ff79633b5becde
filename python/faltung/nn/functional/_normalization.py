"""Normalisation of activations and of vectors."""

import math
from collections.abc import Sequence

from faltung import _native, _ops
from faltung._native import Pointwise
from faltung._tensor import Tensor
from faltung.nn._arguments import refuse, shape_of, whole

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


def _moments(input: Tensor, dims: Sequence[int]) -> tuple[Tensor, Tensor]:
    return _native.mean(input, dims, True), _native.var(input, dims, 0, True)


def _scale_and_shift(input: Tensor, scale: Tensor | None, shift: Tensor | None) -> Tensor:
    if scale is None:
        return input if shift is None else input + shift
    return input * scale if shift is None else _ADDCMUL(shift, input, scale, 1)


def _normalize_groups(
    input: Tensor, groups: int, weight: Tensor | None, bias: Tensor | None, eps: float
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and the mean and variance of each group of each sample."""
    batch, channels, *sizes = input._shape
    split = (groups, channels // groups)
    # Splitting a dimension needs no copy in any layout.
    grouped = _native.reshape(input, (batch, *split, *sizes))
    mean, variance = _moments(grouped, tuple(range(2, grouped.ndim)))
    per_channel = (*split, *[1] * len(sizes))
    scale = (variance + eps).rsqrt()
    if weight is not None:
        scale = scale * _native.reshape(weight, per_channel)
    shift = None if bias is None else _native.reshape(bias, per_channel)
    output = _scale_and_shift(grouped - mean, scale, shift)
    return _native.reshape(output, input._shape), mean, variance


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
    _check_shapes("group_norm", shape[1:2], weight=weight, bias=bias)
    return _normalize_groups(input, num_groups, weight, bias, eps)[0]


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
    count = math.prod(shape[2:])
    if count < 2 or not shape[1]:
        raise ValueError(f"{op}: each channel needs more than one value, but got shape {shape}")
    _check_shapes(op, shape[1:2], weight=weight, bias=bias)
    _check_shapes(op, shape[1:2], running_mean=running_mean, running_var=running_var)
    output, mean, variance = _normalize_groups(input, shape[1], weight, bias, eps)
    for running, seen, factor in (
        (running_mean, mean, 1),
        (running_var, variance, count / (count - 1)),
    ):
        if running is not None and shape[0]:
            _LERP.update(running, seen.detach().mean(0).flatten() * factor, momentum)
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
    _check_shapes("layer_norm", last, weight=weight, bias=bias)
    mean, variance = _moments(input, tuple(range(-len(last), 0)))
    return _scale_and_shift((input - mean) * (variance + eps).rsqrt(), weight, bias)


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


def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between vectors along `dim`. The inputs broadcast."""
    shapes = shape_of("cosine_similarity", x1), shape_of("cosine_similarity", x2)
    if shapes[0] != shapes[1]:
        x1, x2 = _ops.broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)
