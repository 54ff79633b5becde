"""PyTorch's ops that faltung has under other names or with other arguments."""

import functools
import inspect
from collections.abc import Callable, Sequence
from typing import Any

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.nn import functional as F
from faltung.nn._module.weight_norm import scaled_to
from faltung.nn.functional._recurrent import GATES, Weights, recur

ADAPTERS: dict[str, Callable[..., Any]] = {}


def _adapts(*names: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def enter(function: Callable[..., Any]) -> Callable[..., Any]:
        ADAPTERS.update(dict.fromkeys(names, function))
        return function

    return enter


@_adapts("torch._weight_norm")
def _weight_norm(v: Tensor, g: Tensor, dim: int = 0) -> Tensor:
    return scaled_to(v, g, dim if dim == -1 else dim % v.ndim)


@_adapts("torch.batch_norm")
def _batch_norm(
    input: Tensor, weight: Tensor, bias: Tensor, mean: Tensor, var: Tensor, *settings: Any
) -> Tensor:
    training, momentum, eps, _cudnn = settings
    return F.batch_norm(input, mean, var, weight, bias, training, momentum, eps)


@_adapts("torch.layer_norm")
def _layer_norm(*args: Any, cudnn_enable: bool = True, **kwargs: Any) -> Tensor:
    return F.layer_norm(*args[:5], **kwargs)


@_adapts("torch.group_norm")
def _group_norm(*args: Any, cudnn_enabled: bool = True, **kwargs: Any) -> Tensor:
    return F.group_norm(*args[:5], **kwargs)


@_adapts("torch.dropout")
def _dropout(input: Tensor, p: float, train: bool) -> Tensor:
    return F.dropout(input, p, train)


@_adapts("torch.nn.functional.normalize")
def _normalize(*args: Any, out: Tensor | None = None, **kwargs: Any) -> Tensor:
    result = F.normalize(*args, **kwargs)
    return result if out is None else out.copy_(result)


@_adapts("torch._assert_async")
def _assert(condition: Tensor, assert_msg: str = "assertion failed") -> None:
    if not condition:
        raise RuntimeError(assert_msg)


def _with_indices(pool: Callable[..., Any], *args: Any, **kwargs: Any) -> Any:
    given = inspect.signature(pool).bind(*args, **kwargs).arguments
    return pool(**given | {"return_indices": True})


ADAPTERS.update(
    (f"torch.nn.functional.{name}_with_indices", functools.partial(_with_indices, getattr(F, name)))
    for name in F.__all__
    if name.startswith(("max_pool", "adaptive_max_pool"))
)


@_adapts("torch.rsub")
def _rsub(input: Tensor, other: Any, alpha: float = 1) -> Any:
    return other - input * alpha


@_adapts("torch.scalar_tensor")
def _scalar_tensor(value: float, **options: Any) -> Tensor:
    return _ops.full((), value * 1.0, **options)


@_adapts("torch.Tensor.item")
def _item(input: Tensor) -> Any:
    return input.item()


@_adapts("torch.Tensor.H", "torch.Tensor.mH")
def _adjoint(input: Tensor) -> Tensor:
    return (input.mT if input.ndim else input).conj()


def _recurrent(
    mode: str,
    input: Tensor,
    states: Tensor | Sequence[Tensor],
    parameters: Sequence[Tensor],
    has_biases: bool,
    layers: int,
    dropout: float,
    train: bool,
    bidirectional: bool,
    batch_first: bool,
) -> tuple[Tensor, ...]:
    if isinstance(parameters, Tensor) or not isinstance(has_biases, bool):
        raise NotImplementedError("packed sequences are not supported")
    directions = 1 + bidirectional
    each = len(parameters) // (layers * directions)
    absent = [] if has_biases else [None, None]
    own = (parameters[first : first + each] for first in range(0, len(parameters), each))
    units = (Weights(unit[0], unit[1], *absent, *unit[2:]) for unit in own)
    weights = [[next(units) for _ in range(directions)] for _ in range(layers)]
    sequence = input.transpose(0, 1) if batch_first else input
    first_states = [states] if isinstance(states, Tensor) else states
    output, *last_states = recur(mode, sequence, None, first_states, weights, dropout * train)
    return output.transpose(0, 1) if batch_first else output, *last_states


ADAPTERS.update({f"torch.{mode.lower()}": functools.partial(_recurrent, mode) for mode in GATES})
