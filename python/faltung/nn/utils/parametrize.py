"""Finding and removing what `parametrizations` put on a layer."""

from faltung.nn._module import Module
from faltung.nn.utils._weight_norm import M, remove_weight_norm

__all__ = ["is_parametrized", "remove_parametrizations"]


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether `parametrizations.weight_norm` was applied to the layer."""
    return tensor_name in (None, "weight") and module._has_nested_weight()


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Makes the current weight a plain parameter again."""
    if not leave_parametrized:
        raise ValueError("remove_parametrizations: a normalised weight has no single original")
    return remove_weight_norm(module, tensor_name)
