"""Checking gradients against finite differences."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from faltung import _ops
from faltung._core.tensor import Tensor
from faltung._core.types import float64
from faltung._ops.gradients import grad

if TYPE_CHECKING:
    from numpy.typing import NDArray


class GradcheckError(RuntimeError):
    """A gradient differs from its finite differences."""


def gradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    *,
    eps: float = 1e-6,
    atol: float = 1e-5,
    rtol: float = 1e-3,
    raise_exception: bool = True,
    nondet_tol: float = 0.0,
    fast_mode: bool = False,
) -> bool:
    """Whether the Jacobian of `func(*inputs)` from autograd agrees with central differences.

    Args:
        func: a function that returns one or more tensors.
        inputs: its arguments. Those that require a gradient are checked, and should be float64.
        eps: the step of the differences.
        atol: the absolute error that is allowed.
        rtol: the relative error that is allowed on top of that.
        raise_exception: whether a mismatch raises `GradcheckError`, instead of returning False.
        nondet_tol: is added to `atol`.
        fast_mode: has no effect. The whole Jacobian is always compared.
    """
    arguments = _as_tuple(inputs)
    variables = _variables(arguments)
    if any(x.dtype != float64 for x in variables.values()):
        warnings.warn("gradcheck: inputs that are not float64 will likely fail", stacklevel=2)

    def evaluate() -> Tensor:
        return _ops.cat([y.flatten().double() for y in _float_outputs(func(*arguments))])

    for position, variable in variables.items():
        analytic = _analytic_jacobian(evaluate(), variable)
        numeric = _numeric_jacobian(evaluate, variable, eps).reshape(analytic.shape[::-1]).T
        wrong = ~np.isclose(analytic, numeric, rtol, atol + nondet_tol)
        if wrong.any() and raise_exception:
            row, column = np.argwhere(wrong)[0]
            raise GradcheckError(
                f"gradcheck: {wrong.sum()} of {wrong.size} derivatives by input {position} are "
                f"wrong. That of output element {row} by element {column} is "
                f"{analytic[row, column]}, but finite differences give {numeric[row, column]}"
            )
        if wrong.any():
            return False
    return True


def gradgradcheck(
    func: Callable[..., Any],
    inputs: Tensor | Sequence[Any],
    grad_outputs: Tensor | Sequence[Tensor] | None = None,
    **options: Any,
) -> bool:
    """`gradcheck` for the gradient of `func`, as a function of `inputs` and `grad_outputs`.

    `options` are further arguments of `gradcheck`.
    """
    arguments = _as_tuple(inputs)
    if grad_outputs is None:
        generator = _ops.Generator()
        grad_outputs = [
            _ops.randn_like(y, generator=generator, requires_grad=True)
            for y in _float_outputs(func(*arguments))
        ]

    def gradients(*values: Any) -> tuple[Tensor, ...]:
        own, seeds = values[: len(arguments)], values[len(arguments) :]
        results, variables = _float_outputs(func(*own)), _variables(own).values()
        if len(results) != len(seeds):
            raise ValueError(
                f"gradgradcheck: got {len(seeds)} gradients for {len(results)} outputs"
            )
        outputs = [y for y in results if y.requires_grad]
        used = [seed for y, seed in zip(results, seeds, strict=True) if y.requires_grad]
        return grad(outputs, variables, used, create_graph=True, materialize_grads=True)

    return gradcheck(gradients, (*arguments, *_as_tuple(grad_outputs)), **options)


def _as_tuple(values: Any) -> tuple[Any, ...]:
    return tuple(values) if isinstance(values, tuple | list) else (values,)


def _variables(arguments: tuple[Any, ...]) -> dict[int, Tensor]:
    found = {i: x for i, x in enumerate(arguments) if isinstance(x, Tensor) and x.requires_grad}
    if not found:
        raise ValueError("gradcheck: at least one input must require a gradient")
    return found


def _float_outputs(result: Any) -> list[Tensor]:
    return [y for y in _as_tuple(result) if isinstance(y, Tensor) and y.is_floating_point()]


def _analytic_jacobian(output: Tensor, variable: Tensor) -> NDArray[np.float64]:
    jacobian = np.zeros((output.numel(), variable.numel()))
    for row in range(output.numel() if output.requires_grad else 0):
        (gradient,) = grad(output[row], variable, retain_graph=True, materialize_grads=True)
        jacobian[row] = gradient.double().numpy(force=True).ravel()
    return jacobian


def _numeric_jacobian(
    evaluate: Callable[[], Tensor], variable: Tensor, eps: float
) -> NDArray[np.float64]:
    """One row per element of `variable`. That is moved in place, for `func` may hold it."""
    values, rows = variable.detach(), []
    for index in np.ndindex(variable.shape):
        original = values[index].item()
        try:
            values[index] = original + eps
            after = evaluate().numpy(force=True)
            values[index] = original - eps
            before = evaluate().numpy(force=True)
        finally:
            values[index] = original
        rows.append((after - before) / (2 * eps))
    return np.array(rows)
