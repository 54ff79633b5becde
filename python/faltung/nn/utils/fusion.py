"""Folding a batch norm into the layer before it. `freeze` does this by itself."""

import copy

from faltung._core.grad_mode import no_grad
from faltung._core.tensor import Tensor
from faltung.nn._arguments import shape_of
from faltung.nn._module import Module
from faltung.nn.parameter import Parameter
from faltung.nn.utils._weight_norm import M

__all__ = [
    "fuse_conv_bn_eval",
    "fuse_conv_bn_weights",
    "fuse_linear_bn_eval",
    "fuse_linear_bn_weights",
]


def fuse_conv_bn_weights(
    conv_w: Tensor,
    conv_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
    transpose: bool = False,
) -> tuple[Parameter, Parameter]:
    """The weight and the bias of one convolution that also does the work of a batch norm.

    Args:
        conv_w: the convolution's weight.
        conv_b: the convolution's bias.
        bn_rm: the batch norm's running mean.
        bn_rv: the batch norm's running variance.
        bn_eps: the batch norm's `eps`.
        bn_w: the batch norm's weight.
        bn_b: the batch norm's bias.
        transpose: whether the convolution is a transposed one.
    """
    op, axis = "fuse_conv_bn_weights", 1 if transpose else 0
    channels = shape_of(op, conv_w, 2, 3, 4, 5)[axis]
    for values in bn_rm, bn_rv, *(x for x in (conv_b, bn_w, bn_b) if x is not None):
        if shape_of(op, values) != (channels,):
            raise ValueError(f"{op}: expected {channels} values, but got shape {values._shape}")
    with no_grad():
        scale = (bn_rv + bn_eps).rsqrt() * (1 if bn_w is None else bn_w)
        weight = conv_w * scale.reshape(-1, *[1] * (conv_w.ndim - 1 - axis))
        bias = ((0 if conv_b is None else conv_b) - bn_rm) * scale + (0 if bn_b is None else bn_b)
    learns = conv_b is not None and conv_b.requires_grad
    return (
        Parameter(weight.to(conv_w.dtype), conv_w.requires_grad),
        Parameter(bias.to((conv_w if conv_b is None else conv_b).dtype), learns),
    )


def fuse_linear_bn_weights(
    linear_w: Tensor,
    linear_b: Tensor | None,
    bn_rm: Tensor,
    bn_rv: Tensor,
    bn_eps: float,
    bn_w: Tensor | None,
    bn_b: Tensor | None,
) -> tuple[Parameter, Parameter]:
    """Folds a batch norm into a dense layer's weight `linear_w` and bias `linear_b`.

    The other arguments are those of `fuse_conv_bn_weights`.
    """
    return fuse_conv_bn_weights(linear_w, linear_b, bn_rm, bn_rv, bn_eps, bn_w, bn_b)


def fuse_conv_bn_eval(conv: M, bn: Module, transpose: bool = False) -> M:
    """A copy of `conv` that gives what `bn(conv(x))` does. Both must be in `eval()` mode.

    Set `transpose` for a transposed convolution.
    """
    if conv.training or bn.training or bn.running_mean is None:
        raise ValueError(
            "a batch norm can be folded only if it tracks running statistics, and both layers are "
            "in eval() mode"
        )
    norm = bn.running_mean, bn.running_var, bn.eps, bn.weight, bn.bias
    fused = copy.deepcopy(conv)
    fused.weight, fused.bias = fuse_conv_bn_weights(conv.weight, conv.bias, *norm, transpose)
    return fused


def fuse_linear_bn_eval(linear: M, bn: Module) -> M:
    """A copy of `linear` that gives what `bn(linear(x))` does. Both must be in `eval()` mode."""
    return fuse_conv_bn_eval(linear, bn)
