"""Gradient clipping, weight normalisation, and folding batch norms."""

from faltung.nn.utils import fusion, parametrizations, parametrize
from faltung.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from faltung.nn.utils._weight_norm import remove_weight_norm, weight_norm
from faltung.nn.utils.fusion import (
    fuse_conv_bn_eval,
    fuse_conv_bn_weights,
    fuse_linear_bn_eval,
    fuse_linear_bn_weights,
)

__all__ = [
    "clip_grad_norm_",
    "clip_grad_value_",
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "fuse_linear_bn_weights",
    "fusion",
    "parametrizations",
    "parametrize",
    "remove_weight_norm",
    "weight_norm",
]
