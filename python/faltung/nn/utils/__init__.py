"""Gradient clipping, normalised weights, folded batch norms and packed sequences."""

from faltung.nn.utils import fusion, parametrizations, parametrize, rnn
from faltung.nn.utils._clipping import clip_grad_norm_, clip_grad_value_
from faltung.nn.utils._spectral_norm import remove_spectral_norm, spectral_norm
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
    "remove_spectral_norm",
    "remove_weight_norm",
    "rnn",
    "spectral_norm",
    "weight_norm",
]
