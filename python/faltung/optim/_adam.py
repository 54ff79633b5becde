"""Adam and AdamW."""

from typing import Any

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.optim._builtin import Builtin, defaults_from
from faltung.optim.optimizer import ParamsT


class Adam(Builtin):
    """Steps by the running mean of the gradient, divided by its running root mean square.

    Args:
        params: the tensors to train, or dicts that each hold some under `"params"` along with
            settings of their own.
        lr: the learning rate.
        betas: the shares that each step keeps of the running mean and of the running mean square.
        eps: what is added to the divisor, so that it is never zero.
        weight_decay: this multiple of a parameter is added to its gradient.
        amsgrad: uses the largest running mean square so far.
        foreach: has no effect, since there is one implementation.
        maximize: climbs the gradient instead of descending it.
        capturable: is not supported, and must be False. `cuda.graph` works without it.
        differentiable: is not supported, and must be False.
        fused: has no effect.
        decoupled_weight_decay: applies the decay as `AdamW` does.

    Examples:
        >>> model = nn.Linear(4, 1)
        >>> optimizer = ft.optim.Adam(model.parameters(), lr=1e-3)
        >>> optimizer.zero_grad()
        >>> F.mse_loss(model(ft.randn(8, 4)), ft.randn(8, 1)).backward()
        >>> optimizer.step()
    """

    _not_negative = ("eps",)
    _own_setting = "betas"
    _state_names = ("step", "exp_avg", "exp_avg_sq")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0,
        amsgrad: bool = False,
        *,
        foreach: bool | None = None,
        maximize: bool = False,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
        decoupled_weight_decay: bool = False,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        betas = group["betas"]
        if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
            raise ValueError(
                f"{type(self).__name__}: betas must be two numbers in [0, 1), but got {betas}"
            )

    def _update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        extra = ["max_exp_avg_sq"] if group["amsgrad"] else []
        states = [self._state_of(param, "exp_avg", "exp_avg_sq", *extra) for param in params]
        _native.adam_step(
            params,
            [state["exp_avg"] for state in states],
            [state["exp_avg_sq"] for state in states],
            [state["max_exp_avg_sq"] for state in states] if extra else None,
            [state["step"] + 1 for state in states],
            group["lr"],
            (group["betas"][0], group["betas"][1]),
            group["eps"],
            group["weight_decay"],
            bool(group["decoupled_weight_decay"]),
            bool(group["maximize"]),
        )
        for state in states:
            state["step"] += 1


class AdamW(Adam):
    """Adam whose weight decay shrinks the weights directly, instead of through the gradient.

    Each step multiplies them by `1 - lr * weight_decay`. The other arguments are those of `Adam`.

    Examples:
        >>> layer = nn.Linear(4, 1)
        >>> groups = [{"params": [layer.weight]}, {"params": [layer.bias], "weight_decay": 0}]
        >>> [group["weight_decay"] for group in ft.optim.AdamW(groups).param_groups]
        [0.01, 0]
    """

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 1e-2,
        amsgrad: bool = False,
        *,
        maximize: bool = False,
        foreach: bool | None = None,
        capturable: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, **defaults_from(locals()), decoupled_weight_decay=True)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        for group in self.param_groups:  # the state of Adam says otherwise
            group["decoupled_weight_decay"] = True
