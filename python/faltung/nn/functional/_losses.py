"""Loss functions.

`reduction` is `"mean"`, `"sum"` or `"none"`. The older `size_average` and `reduce` override it.
"""

import warnings
from typing import Any

from faltung import _native
from faltung._core.precision import autocast_float32
from faltung._core.tensor import Tensor
from faltung.autograd import Function
from faltung.nn._arguments import one_of, refuse, shape_of
from faltung.nn.functional._activations import logsigmoid

_HUBER = _native.Pointwise("huber")


def reduction_name(size_average: bool | None, reduce: bool | None, reduction: str) -> str:
    if size_average is None and reduce is None:
        return reduction
    if reduce is not None and not reduce:
        return "none"
    return "mean" if size_average is None or size_average else "sum"


def _reduced(op: str, losses: Tensor, reduction: str) -> Tensor:
    if reduction == "mean":
        return _native.mean(losses, None, False)
    one_of(op, "reduction", reduction, ("mean", "sum", "none"))
    return _native.sum(losses, None, False) if reduction == "sum" else losses


def _check_same_shape(op: str, input: Tensor, target: Tensor) -> None:
    if shape_of(op, input) != shape_of(op, target):
        raise ValueError(
            f"{op}: the target must have the input's shape {input._shape}, but has shape "
            f"{target._shape}"
        )


def _difference(op: str, input: Tensor, target: Tensor) -> Tensor:
    shapes = shape_of(op, input), shape_of(op, target)
    difference = input - target
    if shapes[0] != shapes[1]:
        warnings.warn(
            f"{op}: input {shapes[0]} and target {shapes[1]} differ in shape and broadcast to "
            f"{difference._shape}, which is rarely meant",
            stacklevel=4,
        )
    return difference


def cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Tensor:
    """The loss for classification, computed from raw scores.

    The arguments and shapes are those of `nn.CrossEntropyLoss`.

    Examples:
        >>> F.cross_entropy(ft.zeros(2, 4), ft.tensor([0, 3]), reduction="none")
        tensor([1.3863, 1.3863])
    """
    op, reduction = "cross_entropy", reduction_name(size_average, reduce, reduction)
    shape = shape_of(op, input)
    has_classes = isinstance(target, Tensor) and not target.dtype.is_floating_point
    if has_classes or shape_of(op, target) != shape or not shape:
        return _native.class_loss(
            True, input, target, weight, ignore_index, reduction, label_smoothing
        )
    if ignore_index >= 0:
        raise ValueError(
            f"{op}: ignore_index needs class indices, but the target has probabilities"
        )
    return _soft_cross_entropy(input, target, weight, reduction, label_smoothing)


@autocast_float32
def _soft_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, reduction: str, label_smoothing: float
) -> Tensor:
    op, shape = "cross_entropy", input._shape
    if not 0 <= label_smoothing <= 1:
        raise ValueError(f"{op}: label_smoothing must be from 0 to 1, but got {label_smoothing}")
    dim = min(1, len(shape) - 1)
    if label_smoothing:
        target = target * (1 - label_smoothing) + label_smoothing / max(shape[dim], 1)
    if weight is not None:
        if shape_of(op, weight) != (shape[dim],):
            raise ValueError(f"{op}: expected {shape[dim]} weights, but got shape {weight._shape}")
        target = target * weight.reshape(-1, *[1] * (len(shape) - 2))
    return _reduced(op, -(_native.log_softmax(input, dim) * target).sum(dim), reduction)


def nll_loss(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss for classification, from log-probabilities and class indices.

    The arguments and shapes are those of `nn.CrossEntropyLoss`.
    """
    reduction = reduction_name(size_average, reduce, reduction)
    return _native.class_loss(False, input, target, weight, ignore_index, reduction, 0.0)


def _floored_logs(probability: Tensor) -> tuple[Tensor, Tensor]:
    return probability.log().clamp(min=-100), (-probability).log1p().clamp(min=-100)


class _BinaryCrossEntropy(Function):
    """Has a rule of its own, since the chain rule gives NaN at probabilities of 0 and 1."""

    @staticmethod
    def forward(ctx: Any, input: Tensor, target: Tensor) -> Tensor:
        ctx.save_for_backward(input, target)
        log_yes, log_no = _floored_logs(input)
        return (target - 1) * log_no - target * log_yes

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, Tensor | None]:
        input, target = ctx.saved_tensors
        grad_input = grad * (input - target) / (input * (1 - input)).clamp(min=1e-12)
        if not ctx.needs_input_grad[1]:
            return grad_input, None
        log_yes, log_no = _floored_logs(input)
        return grad_input, grad * (log_no - log_yes)


def _weighted(op: str, losses: Tensor, weight: Tensor | None) -> Tensor:
    if weight is None:
        return losses
    weighted = losses * weight
    if weighted._shape != losses._shape:
        raise ValueError(f"{op}: weights {weight._shape} do not broadcast to {losses._shape}")
    return weighted


@autocast_float32
def binary_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
) -> Tensor:
    """The loss for yes-or-no targets, from probabilities. Logarithms are floored at -100.

    The arguments are those of `nn.BCELoss`.
    """
    op = "binary_cross_entropy"
    _check_same_shape(op, input, target)
    for name, values in ("input", input), ("target", target):
        if not ((values >= 0) & (values <= 1)).all():
            raise ValueError(
                f"{op}: the {name} must lie from 0 to 1; for raw scores use {op}_with_logits"
            )
    losses = _weighted(op, _BinaryCrossEntropy.apply(input, target.to(input.dtype)), weight)
    return _reduced(op, losses, reduction_name(size_average, reduce, reduction))


@autocast_float32
def binary_cross_entropy_with_logits(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    pos_weight: Tensor | None = None,
) -> Tensor:
    """`binary_cross_entropy` of `sigmoid(input)`, exact for any score.

    The arguments are those of `nn.BCEWithLogitsLoss`.
    """
    op = "binary_cross_entropy_with_logits"
    _check_same_shape(op, input, target)
    target = target.to(input.dtype)
    logs = logsigmoid(input)
    if pos_weight is not None:
        logs = logs * (1 + _weighted(op, target, pos_weight - 1))
    losses = _weighted(op, (1 - target) * input - logs, weight)
    return _reduced(op, losses, reduction_name(size_average, reduce, reduction))


@autocast_float32
def kl_div(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    log_target: bool = False,
) -> Tensor:
    """`target * (log(target) - input)`, for an input of log-probabilities.

    The arguments are those of `nn.KLDivLoss`.
    """
    shape, reduction = shape_of("kl_div", input), reduction_name(size_average, reduce, reduction)
    shape_of("kl_div", target)
    logs = target if log_target else target.masked_fill(target == 0, 1).log()
    losses = (target.exp() if log_target else target) * (logs - input)
    if reduction == "batchmean":
        return losses.sum() / (shape[0] if shape else 1)
    return _reduced("kl_div", losses, reduction)


@autocast_float32
def mse_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The squared error. The arguments are those of `nn.MSELoss`, and `weight` must be None."""
    refuse("mse_loss", weight=weight)
    losses = _difference("mse_loss", input, target).square()
    return _reduced("mse_loss", losses, reduction_name(size_average, reduce, reduction))


@autocast_float32
def l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    weight: Tensor | None = None,
) -> Tensor:
    """The absolute error. The arguments are those of `nn.MSELoss`, and `weight` must be None."""
    refuse("l1_loss", weight=weight)
    losses = _difference("l1_loss", input, target).abs()
    return _reduced("l1_loss", losses, reduction_name(size_average, reduce, reduction))


@autocast_float32
def huber_loss(
    input: Tensor,
    target: Tensor,
    reduction: str = "mean",
    delta: float = 1.0,
    weight: Tensor | None = None,
) -> Tensor:
    """Half the squared error up to an error of `delta`, and a straight line beyond.

    The arguments are those of `nn.HuberLoss`, and `weight` must be None.
    """
    refuse("huber_loss", weight=weight)
    if not delta > 0:
        raise ValueError(f"huber_loss: delta must be positive, but got {delta}")
    losses = _HUBER(_difference("huber_loss", input, target), float(delta))
    return _reduced("huber_loss", losses, reduction)


@autocast_float32
def smooth_l1_loss(
    input: Tensor,
    target: Tensor,
    size_average: bool | None = None,
    reduce: bool | None = None,
    reduction: str = "mean",
    beta: float = 1.0,
) -> Tensor:
    """`huber_loss` with `delta=beta`, divided by `beta`. At 0 it is `l1_loss`.

    The other arguments are those of `nn.MSELoss`.
    """
    if not beta >= 0:
        raise ValueError(f"smooth_l1_loss: beta must not be negative, but got {beta}")
    difference = _difference("smooth_l1_loss", input, target)
    losses = _HUBER(difference, float(beta)) / beta if beta else difference.abs()
    return _reduced("smooth_l1_loss", losses, reduction_name(size_average, reduce, reduction))
