"""Gradients by reverse-mode differentiation, and ops with a gradient of your own."""

from faltung import _native
from faltung._core.grad_mode import enable_grad, inference_mode, no_grad, set_grad_enabled
from faltung._core.tensor import Tensor
from faltung._ops.gradients import backward, grad
from faltung.autograd._check import GradcheckError, gradcheck, gradgradcheck
from faltung.autograd.function import Function

__all__ = [
    "Function",
    "GradcheckError",
    "Variable",
    "backward",
    "enable_grad",
    "grad",
    "gradcheck",
    "gradgradcheck",
    "inference_mode",
    "no_grad",
    "set_detect_anomaly",
    "set_grad_enabled",
]


def Variable(data: Tensor, requires_grad: bool = False) -> Tensor:
    """`data.detach().requires_grad_(requires_grad)`, as older PyTorch scripts write it."""
    return _native.detach(data).requires_grad_(requires_grad)


def set_detect_anomaly(mode: bool, check_nan: bool = True) -> None:
    """Accepts only `mode=False`, since there is no anomaly detection. `check_nan` is ignored."""
    if mode:
        raise NotImplementedError(
            "set_detect_anomaly: anomaly detection is not supported; to find where NaN enters the "
            "gradients, inspect them with Tensor.register_hook"
        )
