"""Weights that are computed from other parameters."""

from faltung.nn.utils._weight_norm import M, nested_weight_norm

__all__ = ["weight_norm"]


def weight_norm(module: M, name: str = "weight", dim: int | None = 0) -> M:
    """Like `nn.utils.weight_norm`, with the names that newer PyTorch gives the two parameters.

    The length is `parametrizations.weight.original0` and the direction is `original1`.
    """
    return nested_weight_norm(module, name, dim)
