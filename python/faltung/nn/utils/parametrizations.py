"""Weights that are computed from other parameters."""

from faltung.nn.utils._spectral_norm import apply_spectral_norm
from faltung.nn.utils._weight_norm import M, nested_weight_norm

__all__ = ["spectral_norm", "weight_norm"]


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Like `nn.utils.weight_norm`, with the names that newer PyTorch gives the two parameters.

    The length is `parametrizations.weight.original0` and the direction is `original1`. The
    arguments are those of `nn.utils.weight_norm`.
    """
    return nested_weight_norm(module, name, dim)


def spectral_norm(
    module: M,
    name: str = "weight",
    n_power_iterations: int = 1,
    eps: float = 1e-12,
    dim: int | None = None,
) -> M:
    """Like `nn.utils.spectral_norm`, with the names that newer PyTorch gives the tensors.

    The plain weight is `parametrizations.weight.original`. The arguments are those of
    `nn.utils.spectral_norm`.
    """
    return apply_spectral_norm(module, name, n_power_iterations, eps, dim, is_nested=True)
