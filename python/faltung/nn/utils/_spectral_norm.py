"""Putting spectral normalisation on a layer, and taking it off."""

from faltung import _ops
from faltung.nn._arguments import checked_int
from faltung.nn._layers.containers import ModuleDict
from faltung.nn._layers.conv import _ConvTranspose
from faltung.nn._module import Module
from faltung.nn._module.spectral_norm import names_in, normalized, unit
from faltung.nn.parameter import Parameter
from faltung.nn.utils._weight_norm import M, ParametrizationList, plain_weight, remove_parts

# The steps that the newer spelling takes at once, so that its first weight is normalised too.
_FIRST_ITERATIONS = 15


def apply_spectral_norm(
    module: M, name: str, iterations: int, eps: float, dim: int | None, is_nested: bool
) -> M:
    dim = int(isinstance(module, _ConvTranspose)) if dim is None else dim
    weight = plain_weight("spectral_norm", module, name, dim)
    iterations = checked_int("spectral_norm", "n_power_iterations", iterations, 1)
    sizes = weight.size(dim), weight.numel() // max(weight.size(dim), 1)
    u, v = (unit(_ops.randn(n, dtype=weight.dtype, device=weight.device), eps) for n in sizes)
    del module.weight
    module._spectral_norm = iterations, dim, eps
    if not is_nested:
        module.weight_orig = weight
        module.register_buffer("weight_u", u)
        module.register_buffer("weight_v", v)
        return module
    parts = ParametrizationList([vectors := Module()])
    parts.original = weight
    vectors.register_buffer("_u", u)
    vectors.register_buffer("_v", v)
    module.parametrizations = ModuleDict({name: parts})
    normalized(module, _FIRST_ITERATIONS, dim, eps)
    return module


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Replaces a layer's weight by `weight_orig`, divided by its largest singular value.

    Writing to `weight` changes nothing from then on, so initialise it first, or write to
    `weight_orig`.

    Args:
        module: the layer, which is changed and returned.
        name: must be `"weight"`.
        n_power_iterations: the steps by which each use in training improves `weight_u` and
            `weight_v`, the estimates of the singular vectors.
        eps: the least length that those vectors are divided by.
        dim: the dimension whose slices are the rows of the matrix. It defaults to that of the
            outputs.
    """
    return apply_spectral_norm(module, name, n_power_iterations, eps, dim, is_nested=False)


def remove_spectral_norm(module: M, name: str = "weight") -> M:
    """Makes the current weight a plain parameter again, after either form of `spectral_norm`.

    `name` must be `"weight"`.
    """
    if name != "weight" or module._spectral_norm is None:
        raise ValueError(
            f"remove_spectral_norm: '{name}' of {module._get_name()} is not normalised"
        )
    names, (_, dim, eps) = names_in(module), module._spectral_norm
    weight = Parameter(
        normalized(module, 0, dim, eps), module.get_parameter(names[0]).requires_grad
    )
    remove_parts(module, names)
    del module._spectral_norm
    module.weight = weight
    return module
