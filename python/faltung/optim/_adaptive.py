"""Optimisers that divide each gradient by a measure of its past sizes."""

from typing import Any, cast

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung.optim._builtin import Builtin, defaults_from
from faltung.optim.optimizer import ParamsT


class _Adaptive(Builtin):
    def _update(self, group: dict[str, Any], params: list[Tensor]) -> None:
        for param in params:
            grad = cast(Tensor, param._grad)
            if group["maximize"]:
                grad = -grad
            if group["weight_decay"]:
                grad = grad.add(param, alpha=group["weight_decay"])
            self._descend(group, param, grad)
            self.state[param]["step"] += 1

    def _descend(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        raise NotImplementedError


def _average_square(average: Tensor, values: Tensor, decay: float) -> Tensor:
    return average.mul_(decay).addcmul_(values, values, value=1 - decay)


class RMSprop(_Adaptive):
    """Divides the gradient by its running root mean square.

    The arguments that are not listed here are those of `Adam`.

    Args:
        alpha: the share of the running mean square that each step keeps.
        momentum: the share of the last step that is added to the next.
        centered: divides by the running standard deviation instead.
    """

    _not_negative = ("alpha", "eps", "momentum")
    _own_setting = "alpha"
    _state_names = ("step", "square_avg")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        alpha: float = 0.99,
        eps: float = 1e-8,
        weight_decay: float = 0,
        momentum: float = 0,
        centered: bool = False,
        capturable: bool = False,
        foreach: bool | None = None,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _descend(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        square = _average_square(
            self._state_of(param, "square_avg")["square_avg"], grad, group["alpha"]
        )
        if group["centered"]:
            mean = self._state_of(param, "grad_avg")["grad_avg"].lerp_(grad, 1 - group["alpha"])
            square = square.addcmul(mean, mean, value=-1)
        size = square.sqrt().add_(group["eps"])
        if group["momentum"]:
            velocity = self._state_of(param, "momentum_buffer")["momentum_buffer"]
            param.add_(velocity.mul_(group["momentum"]).addcdiv_(grad, size), alpha=-group["lr"])
        else:
            param.addcdiv_(grad, size, value=-group["lr"])


class Adadelta(_Adaptive):
    """Scales the gradient by the running root mean square of the steps over that of the gradients.

    Each step keeps the share `rho` of both running means, and `eps` is added under both roots. The
    other arguments are those of `Adam`.
    """

    _not_negative = ("rho", "eps")
    _own_setting = "rho"
    _state_names = ("step", "square_avg", "acc_delta")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1.0,
        rho: float = 0.9,
        eps: float = 1e-6,
        weight_decay: float = 0,
        foreach: bool | None = None,
        *,
        capturable: bool = False,
        maximize: bool = False,
        differentiable: bool = False,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _check_group(self, group: dict[str, Any]) -> None:
        super()._check_group(group)
        if group["rho"] > 1:
            raise ValueError(f"Adadelta: rho must be from 0 to 1, but got {group['rho']}")

    def _descend(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        state, eps = self._state_of(param, "square_avg", "acc_delta"), group["eps"]
        square = _average_square(state["square_avg"], grad, group["rho"])
        delta = (state["acc_delta"] + eps).div_(square + eps).sqrt_().mul_(grad)
        _average_square(state["acc_delta"], delta, group["rho"])
        param.add_(delta, alpha=-group["lr"])


class Adagrad(_Adaptive):
    """Divides the gradient by the root of the sum of all its squares so far.

    The arguments that are not listed here are those of `Adam`.

    Args:
        lr_decay: lowers the rate to `lr / (1 + steps * lr_decay)`.
        initial_accumulator_value: the value at which the sum starts.
    """

    _not_negative = ("lr_decay", "initial_accumulator_value", "eps")
    _own_setting = "lr_decay"
    _state_names = ("step", "sum")

    def __init__(
        self,
        params: ParamsT,
        lr: float = 1e-2,
        lr_decay: float = 0,
        weight_decay: float = 0,
        initial_accumulator_value: float = 0,
        eps: float = 1e-10,
        foreach: bool | None = None,
        *,
        maximize: bool = False,
        differentiable: bool = False,
        fused: bool | None = None,
    ) -> None:
        super().__init__(params, defaults_from(locals()))

    def _descend(self, group: dict[str, Any], param: Tensor, grad: Tensor) -> None:
        state = self._state_of(param)
        if "sum" not in state:
            state["sum"] = _ops.full_like(param, group["initial_accumulator_value"])
        size = state["sum"].addcmul_(grad, grad).sqrt().add_(group["eps"])
        param.addcdiv_(grad, size, value=-group["lr"] / (1 + state["step"] * group["lr_decay"]))
