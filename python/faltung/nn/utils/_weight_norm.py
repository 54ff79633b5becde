"""Putting weight normalisation on a layer, and taking it off."""

from collections.abc import Iterable
from typing import TypeVar

from faltung.nn._layers.containers import ModuleDict, ModuleList
from faltung.nn._module import Module
from faltung.nn._module.weight_norm import lengths
from faltung.nn.parameter import Parameter

M = TypeVar("M", bound=Module)


class ParametrizationList(ModuleList):
    """Holds what a weight is computed from, under the names that PyTorch saves."""


def plain_weight(op: str, module: Module, name: str, dim: int | None) -> Parameter:
    """The parameter that is to be normalised along `dim`."""
    if name != "weight":
        raise NotImplementedError(f"{op}: only 'weight' can be normalised, not '{name}'")
    if module._weight_norm_dim is not None or module._spectral_norm is not None:
        raise ValueError(f"{op}: this {type(module).__name__} is already normalised")
    weight = module._parameters.get(name)
    if weight is None:
        raise ValueError(f"{op}: {type(module).__name__} has no parameter 'weight'")
    if dim is not None and not -weight.ndim <= dim < weight.ndim:
        raise IndexError(f"{op}: dim {dim} is out of range for shape {weight._shape}")
    return weight


def split_weight(module: Module, name: str, dim: int | None) -> tuple[Parameter, Parameter]:
    """Removes the layer's weight, and returns the length and direction that stand for it."""
    weight = plain_weight("weight_norm", module, name, dim)
    dim = -1 if dim is None or dim == -1 else dim % weight.ndim
    length = Parameter(lengths(weight.detach(), dim), weight.requires_grad)
    del module.weight
    module._weight_norm_dim = dim
    return length, Parameter(weight, weight.requires_grad)


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Replaces a layer's weight by the parameters `weight_g` and `weight_v`.

    `module.weight` is then `weight_g * weight_v / norm(weight_v)`. Checkpoints of
    `parametrizations.weight_norm` load too.

    Args:
        module: the layer, which is changed and returned.
        name: must be `"weight"`.
        dim: each slice along this dimension has a norm of its own. None gives one norm for all.
    """
    module.weight_g, module.weight_v = split_weight(module, name, dim)
    return module


def nested_weight_norm(module: M, name: str, dim: int | None) -> M:
    parts = ParametrizationList()
    parts.original0, parts.original1 = split_weight(module, name, dim)
    module.parametrizations = ModuleDict({name: parts})
    return module


def remove_parts(module: Module, names: Iterable[str]) -> None:
    """Deletes the members that hold the tensors of these names."""
    for member in {path.partition(".")[0] for path in names}:
        delattr(module, member)


def remove_weight_norm(module: M, name: str = "weight") -> M:
    """Makes the current weight a plain parameter again, after either form of `weight_norm`.

    `name` must be `"weight"`.
    """
    if name != "weight" or module._weight_norm_dim is None:
        raise ValueError(f"remove_weight_norm: '{name}' of {module._get_name()} is not normalised")
    names = module._weight_norm_names()
    weight = Parameter(module.weight, module.get_parameter(names[1]).requires_grad)
    remove_parts(module, names)
    del module._weight_norm_dim
    module.weight = weight
    return module
