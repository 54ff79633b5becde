"""Limits on the size of gradients."""

from collections.abc import Iterable

from faltung import _ops
from faltung._core.memory import distinct_gradients
from faltung._core.tensor import Tensor
from faltung.nn._arguments import shape_of


def _gradients(op: str, parameters: Tensor | Iterable[Tensor]) -> list[Tensor]:
    tensors = [parameters] if isinstance(parameters, Tensor) else list(parameters)
    for tensor in tensors:
        shape_of(op, tensor)
    return distinct_gradients(tensors)


def clip_grad_norm_(
    parameters: Tensor | Iterable[Tensor],
    max_norm: float,
    norm_type: float = 2.0,
    error_if_nonfinite: bool = False,
    foreach: bool | None = None,
) -> Tensor:
    """Scales all gradients by one factor, so that their joint norm is at most `max_norm`.

    Args:
        parameters: the tensors whose `.grad` is scaled in place.
        max_norm: the largest norm that is left alone.
        norm_type: the order of the norm, which may be `inf`.
        error_if_nonfinite: whether a norm of NaN or infinity raises a `RuntimeError`.
        foreach: has no effect.

    Returns:
        The norm that the gradients had before.

    Examples:
        >>> weight = nn.Parameter(ft.zeros(2))
        >>> weight.grad = ft.tensor([3.0, 4.0])
        >>> nn.utils.clip_grad_norm_([weight], max_norm=1.0), weight.grad
        (tensor(5.), tensor([0.6000, 0.8000]))
    """
    if not max_norm >= 0:
        raise ValueError(f"clip_grad_norm_: max_norm must not be negative, but got {max_norm}")
    grads, order = _gradients("clip_grad_norm_", parameters), float(norm_type)
    if not grads:
        return _ops.tensor(0.0)
    total = _ops.stack([grad.norm(order).to(grads[0].device) for grad in grads]).norm(order)
    if error_if_nonfinite and not total.isfinite():
        raise RuntimeError(f"clip_grad_norm_: the norm of the gradients is {total.item()}")
    factor = (max_norm / (total + 1e-6)).clamp(max=1.0)
    # On a GPU, looking at the factor would cost more than the multiplications.
    if factor.device.type != "cpu" or factor.item() != 1:
        for grad in grads:
            grad.mul_(factor.to(grad.device))
    return total


def clip_grad_value_(
    parameters: Tensor | Iterable[Tensor], clip_value: float, foreach: bool | None = None
) -> None:
    """Clamps each element of the gradients of `parameters` to within `clip_value` of zero.

    `foreach` has no effect.
    """
    if not clip_value >= 0:
        raise ValueError(f"clip_grad_value_: clip_value must not be negative, but got {clip_value}")
    for grad in _gradients("clip_grad_value_", parameters):
        grad.clamp_(-clip_value, clip_value)
