"""Finding and removing what `parametrizations` put on a layer."""

from faltung.nn._module import Module
from faltung.nn.utils._spectral_norm import remove_spectral_norm
from faltung.nn.utils._weight_norm import M, remove_weight_norm

__all__ = ["is_parametrized", "remove_parametrizations"]


def is_parametrized(module: Module, tensor_name: str | None = None) -> bool:
    """Whether a function of `parametrizations` was applied to the layer.

    Any `tensor_name` but `"weight"` and None gives False.
    """
    return tensor_name in (None, "weight") and module._has_nested_weight()


def remove_parametrizations(module: M, tensor_name: str, leave_parametrized: bool = True) -> M:
    """Makes the weight a plain parameter again. `tensor_name` must be `"weight"`.

    With `leave_parametrized` it keeps its normalised value. Otherwise it gets its original one,
    which only a spectral norm has.
    """
    if module._spectral_norm is not None and is_parametrized(module, tensor_name):
        original = module.parametrizations.weight.original
        remove_spectral_norm(module)
        if leave_parametrized:
            original.detach().copy_(module.weight.detach())
        module.weight = original  # An optimiser may hold it.
        return module
    if not leave_parametrized and tensor_name == "weight" and module._weight_norm_dim is not None:
        raise ValueError(
            "remove_parametrizations: leave_parametrized=False works only for a spectral norm, "
            "since a weight norm does not keep the original weight"
        )
    return remove_weight_norm(module, tensor_name)
