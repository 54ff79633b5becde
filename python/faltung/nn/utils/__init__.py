"""Gradient clipping and weight normalisation."""

from faltung.nn.utils import parametrizations, parametrize
from faltung.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from faltung.nn.utils._weight_norm import remove_weight_norm, weight_norm

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "parametrizations",
    "parametrize",
    "remove_weight_norm",
    "weight_norm",
]
