"""A `weight` that is computed from a length and a direction whenever it is read.

PyTorch has two spellings, which differ in where the two parameters live: as `weight_g` and
`weight_v` on the layer, or as `original0` and `original1` on its child `parametrizations.weight`.
"""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from faltung import _native
from faltung._core.tensor import Tensor
from faltung.nn._module.spectral_norm import is_nested, normalized
from faltung.nn._module.state import State

FLAT_NAMES = ("weight_g", "weight_v")
NESTED_NAMES = ("parametrizations.weight.original0", "parametrizations.weight.original1")


def lengths(direction: Tensor, dim: int) -> Tensor:
    """The norm of each slice along `dim`. As in PyTorch, -1 means one norm for all."""
    if dim == -1:
        return _native.l2_norm(direction, None, False)
    others = [other for other in range(direction.ndim) if other != dim]
    return _native.l2_norm(direction, others, True) if others else direction.abs()


def scaled_to(direction: Tensor, length: Tensor, dim: int) -> Tensor:
    """The weight, whose slices along `dim` have these lengths."""
    is_alike = length.dtype is direction.dtype and length.ndim == direction.ndim > 1
    if dim == 0 and is_alike and length.size(0) == length.numel() == direction.size(0):
        return _native.weight_norm(direction, length)
    return direction * (length / lengths(direction, dim))


class _ComputedWeight:
    """Has no `__set__`, so a stored weight hides it. The layer keeps its class, and so pickles."""

    def __get__(self, module: WeightNorm | None, owner: type) -> Any:
        if module is None:
            return self
        if module._spectral_norm is not None:
            iterations, dim, eps = module._spectral_norm
            return normalized(module, iterations * module.training, dim, eps)
        if module._weight_norm_dim is None:
            raise AttributeError(f"'{owner.__name__}' object has no attribute 'weight'")
        length, direction = map(module.get_parameter, module._weight_norm_names())
        return scaled_to(direction, length, module._weight_norm_dim)


class WeightNorm(State):
    """What a module needs once `nn.utils.weight_norm` or `spectral_norm` has been applied to it."""

    _names_may_be_shadowed = True
    _weight_norm_dim: int | None = None
    # The steps of the power iteration, the dimension of the rows, and eps.
    _spectral_norm: tuple[int, int, float] | None = None
    if not TYPE_CHECKING:
        weight = _ComputedWeight()

    def _weight_norm_names(self) -> tuple[str, str]:
        return FLAT_NAMES if FLAT_NAMES[0] in self._parameter_names else NESTED_NAMES

    def _has_nested_weight(self) -> bool:
        if self._spectral_norm is not None:
            return is_nested(self)
        return self._weight_norm_dim is not None and self._weight_norm_names() is NESTED_NAMES

    def _get_name(self) -> str:
        return "Parametrized" * self._has_nested_weight() + super()._get_name()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self._weight_norm_dim is None:
            return
        others = FLAT_NAMES if self._has_nested_weight() else NESTED_NAMES
        for own, other in zip(self._weight_norm_names(), others, strict=True):
            if prefix + other in state_dict and prefix + own not in state_dict:
                state_dict[prefix + own] = state_dict.pop(prefix + other)
