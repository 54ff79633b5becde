"""Running the backward pass."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

from faltung import _native
from faltung._core import exchange
from faltung._ops import passes

if TYPE_CHECKING:
    from faltung._core.tensor import Tensor

Tensors: TypeAlias = "Tensor | Iterable[Tensor]"
Gradients: TypeAlias = "Tensor | Sequence[Tensor | None] | None"
_ONE_GRADIENT = (_native.TensorBase, type(None))


def _as_list(tensors: Any) -> list[Any]:
    return [tensors] if isinstance(tensors, _native.TensorBase) else list(tensors)


def _roots(op: str, outputs: Tensors, grads: Gradients) -> tuple[list[Tensor], list[Tensor | None]]:
    if isinstance(outputs, _native.TensorBase) and isinstance(grads, _ONE_GRADIENT):
        return [outputs], [grads]
    roots = _as_list(outputs)
    seeds = [None] * len(roots) if grads is None else _as_list(grads)
    if len(seeds) != len(roots):
        raise ValueError(f"{op}: got {len(seeds)} gradients for {len(roots)} outputs")
    return roots, seeds


def _inputs(op: str, inputs: Tensors) -> list[Tensor]:
    if tensors := _as_list(inputs):
        return tensors
    raise ValueError(f"{op}: `inputs` is empty")


def backward(
    tensors: Tensors,
    grad_tensors: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    *,
    inputs: Tensors | None = None,
) -> None:
    """Adds the gradient of `tensors` into `.grad` of `inputs`, or of every leaf they depend on.

    An output with several elements needs its own gradient in `grad_tensors`. The graph is freed
    unless `retain_graph` is set. With `create_graph`, the gradients are differentiable too.
    """
    roots, seeds = _roots("backward", tensors, grad_tensors)
    leaves = [] if inputs is None else _inputs("backward", inputs)
    retain = create_graph if retain_graph is None else retain_graph
    with exchange.current.accumulating():
        passes.backward(roots, seeds, leaves, retain, create_graph)


def grad(
    outputs: Tensors,
    inputs: Tensors,
    grad_outputs: Gradients = None,
    retain_graph: bool | None = None,
    create_graph: bool = False,
    only_inputs: bool = True,
    allow_unused: bool | None = None,
    is_grads_batched: bool = False,
    materialize_grads: bool = False,
) -> tuple[Any, ...]:
    """The gradients of `outputs` with respect to `inputs`. No `.grad` is touched.

    Args:
        outputs: the tensors to differentiate. Their gradients add up.
        inputs: the tensors to differentiate by.
        grad_outputs: the gradient of the loss with respect to each output. An output of one element
            needs none.
        retain_graph: keeps the graph for another backward pass. It defaults to `create_graph`.
        create_graph: records the backward pass too, so that gradients can be differentiated.
        only_inputs: must be True.
        allow_unused: gives None for an input that the outputs do not depend on, which is otherwise
            an error.
        is_grads_batched: is not supported, and must be False.
        materialize_grads: gives zeros for such an input.

    Returns:
        A tuple with the gradient of each input.

    Examples:
        >>> x = ft.tensor(3.0, requires_grad=True)
        >>> ft.autograd.grad(x**2, x)
        (tensor(6.),)
    """
    if is_grads_batched or not only_inputs:
        raise NotImplementedError(
            "grad: is_grads_batched=True and only_inputs=False are not supported"
        )
    roots, seeds = _roots("grad", outputs, grad_outputs)
    leaves = _inputs("grad", inputs)
    retain = create_graph if retain_graph is None else retain_graph
    grads = passes.grad(roots, seeds, leaves, retain, create_graph)
    for position, leaf in enumerate(leaves):
        if grads[position] is None and materialize_grads:
            grads[position] = leaf.new_zeros(leaf._shape, requires_grad=create_graph)
        elif grads[position] is None and not allow_unused:
            raise RuntimeError(
                f"grad: the outputs do not depend on input {position}; "
                "pass allow_unused=True to get None for it"
            )
    return tuple(grads)
