"""Stochastic gradient descent."""

from typing import Any

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.optim._builtin import Builtin, defaults_from
from faltung.optim.optimizer import ParamsT


class SGD(Builtin):
    """Stochastic gradient descent, with optional momentum and weight decay.

    The velocity starts as the first gradient, and then follows
    `v = momentum * v + (1 - dampening) * gradient`. Each step subtracts `lr * v`.

    Args:
        params: the tensors to train, or dicts that each hold some under `"params"` along with
            settings of their own.
        lr: the learning rate.
        momentum: the share of the velocity that each step keeps.
        dampening: the share of the gradient that is left out of the velocity.
        weight_decay: this multiple of a parameter is added to its gradient.
        nesterov: steps along `gradient + momentum * v` instead. It needs a momentum, and no
            dampening.
        maximize: climbs the gradient instead of descending it.
        foreach: has no effect, since there is one implementation.
        differentiable: is not supported, and must be False.
        fused: has no effect.

    Examples:
        >>> weight = nn.Parameter(ft.tensor([1.0]))
        >>> optimizer = ft.optim.SGD([weight], lr=0.25)
        >>> weight.square().sum().backward()
        >>> optimizer.step()
        >>> weight.item()
        0.5
    """

    _not_negative = ("momentum",)
    _own_setting = "dampening"
    _state_names = ("momentum_buffer",)

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        momentum: float = 0,
        dampening: float = 0,
        weight_decay: float = 0,
        nesterov: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["nesterov"] and (group["momentum"] == 0 or group["dampening"] != 0):
            raise ValueError("SGD: nesterov=True needs a momentum above 0, and dampening=0")

    def _update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        states: list[Any] = [self.state[param] if group["momentum"] else {} for param in params]
        created = _native.sgd_step(
            params,
            None,
            [state.get("momentum_buffer") for state in states],
            group["lr"],
            group["momentum"],
            group["dampening"],
            group["weight_decay"],
            bool(group["nesterov"]),
            bool(group["maximize"]),
        )
        for index, velocity in created:
            states[index]["momentum_buffer"] = velocity
