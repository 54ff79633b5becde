"""Normalisation of activations and of vectors."""

import math
from collections.abc import Sequence

from faltung import _native, _ops
from faltung._core.precision import (
    autocast_float32_on_gpu,
    autocast_upcast,
    computed_in_float32,
    upcast,
)
from faltung._core.tensor import Tensor
from faltung._core.types import finfo
from faltung._native import Pointwise
from faltung.nn._arguments import checked_int, refuse, shape_of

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

    Args:
        running_mean: the running average of the mean, `(C,)`. It may be None in training.
        running_var: the running average of the variance, likewise.
        weight: the scale of each channel, `(C,)`.
        bias: the shift of each channel, `(C,)`.
        training: whether to use the batch's statistics, and update the running averages in place.
            Otherwise the running averages are used.
        momentum: the share by which the batch moves the running averages.
        eps: what is added to the variance before its root is taken.
    """
    return _native.batch_norm(
        input, running_mean, running_var, weight, bias, training, momentum, eps
    )


def _check_shapes(op: str, expected: tuple[int, ...], **tensors: Tensor | None) -> None:
    for name, tensor in tensors.items():
        if tensor is not None and shape_of(op, tensor) != expected:
            raise ValueError(f"{op}: {name} must have shape {expected}, but has {tensor._shape}")


def group_norm(
    input: Tensor,
    num_groups: int,
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises each sample of `(N, C, ...)` within `num_groups` groups of neighbouring channels.

    The other arguments are those of `batch_norm`.
    """
    shape_of("group_norm", input)
    groups = checked_int("group_norm", "num_groups", num_groups, 1)
    return _native.group_norm(autocast_upcast(input, "cuda"), groups, weight, bias, eps)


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
    """Normalises each channel of each sample of `(N, C, ...)` on its own.

    Without `use_input_stats` it uses the running averages instead. The other arguments are those of
    `batch_norm`.
    """
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    op = "instance_norm"
    shape = shape_of(op, input)
    if math.prod(shape[2:]) < 2 or not shape[1]:
        raise ValueError(f"{op}: each channel needs more than one value, but got shape {shape}")
    _check_shapes(op, shape[1:2], running_mean=running_mean, running_var=running_var)
    output = _native.group_norm(input, None, weight, bias, eps)
    for running, measure in (running_mean, Tensor.mean), (running_var, Tensor.var):
        if running is not None and shape[0]:
            seen = measure(upcast(input.detach()), tuple(range(2, len(shape))))
            _LERP.update(running, seen.mean(0), momentum)
    return output


def _ending(op: str, input: Tensor, normalized_shape: Sequence[int]) -> tuple[int, ...]:
    """The sizes as a tuple, which must be the input's last."""
    shape_of(op, input)
    shape, last = tuple(input.shape), tuple(normalized_shape)
    if not last or shape[-len(last) :] != last:
        raise ValueError(f"{op}: expected a shape that ends in {last}, but got {shape}")
    return last


def layer_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    bias: Tensor | None = None,
    eps: float = 1e-5,
) -> Tensor:
    """Normalises over the last dimensions, which must be `normalized_shape`.

    `eps` is added to the variance. The result is multiplied by `weight`, and `bias` is added to it.
    Both have the shape `normalized_shape`.
    """
    last = _ending("layer_norm", input, normalized_shape)
    return _native.layer_norm(autocast_upcast(input, "cuda"), len(last), weight, bias, eps)


@computed_in_float32
def rms_norm(
    input: Tensor,
    normalized_shape: Sequence[int],
    weight: Tensor | None = None,
    eps: float | None = None,
) -> Tensor:
    """Divides by the root of the mean square over the last dimensions, `normalized_shape`.

    `eps` is added to that mean, and defaults to the precision of float32, or of float64 for that.
    The result is multiplied by `weight`.
    """
    last = _ending("rms_norm", input, normalized_shape)
    _check_shapes("rms_norm", last, weight=weight)
    power = input.square().mean(tuple(range(-len(last), 0)), keepdim=True)
    output = input * (power + (finfo(input.dtype).eps if eps is None else eps)).rsqrt()
    return output if weight is None else output * weight


def normalize(
    input: Tensor,
    p: float = 2.0,
    dim: int | Sequence[int] = 1,
    eps: float = 1e-12,
    out: Tensor | None = None,
) -> Tensor:
    """Divides by the `p`-norm along `dim`, or by `eps` where that is larger. `out` must be None."""
    refuse("normalize", out=out)
    shape_of("normalize", input)
    return input / input.norm(p, dim, keepdim=True).clamp(min=eps)


@autocast_float32_on_gpu
def cosine_similarity(x1: Tensor, x2: Tensor, dim: int = 1, eps: float = 1e-8) -> Tensor:
    """The cosine of the angle between the vectors along `dim` of `x1` and `x2`, which broadcast.

    A vector's length counts as at least `eps`.
    """
    shapes = shape_of("cosine_similarity", x1), shape_of("cosine_similarity", x2)
    if shapes[0] != shapes[1]:
        x1, x2 = _ops.broadcast_tensors(x1, x2)
    return (normalize(x1, 2, dim, eps) * normalize(x2, 2, dim, eps)).sum(dim)
