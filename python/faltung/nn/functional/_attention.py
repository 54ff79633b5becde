"""Attention."""

import math

from faltung import _native, _ops
from faltung._core.precision import autocast_downcast, computed_in_float32
from faltung._core.sizes import maximum
from faltung._core.tensor import Tensor
from faltung.nn.functional._activations import softmax
from faltung.nn.functional._dropout import dropout


def scaled_dot_product_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """Computes `softmax(query @ key.mT * scale + attn_mask) @ value`.

    A query that may see no key gives zeros.

    Args:
        query: `(..., L, E)`.
        key: `(..., S, E)`.
        value: `(..., S, V)`.
        attn_mask: floats to add to the scores `(..., L, S)`, or bools that are True for the keys
            that count.
        dropout_p: the probability of dropping a weight. Pass 0 outside training.
        is_causal: lets query `i` see only the keys up to `i`. It excludes `attn_mask`.
        scale: the factor on the scores, which defaults to `E ** -0.5`.
        enable_gqa: repeats the heads (dimension -3) of the keys and values to match the queries'.

    Returns:
        A tensor `(..., L, V)`.
    """
    op = "scaled_dot_product_attention"
    if not all(isinstance(x, Tensor) and x.ndim >= 2 + enable_gqa for x in (query, key, value)):
        raise ValueError(f"{op}: query, key and value need {2 + enable_gqa} or more dimensions")
    if not isinstance(attn_mask, Tensor | None):
        raise TypeError(f"{op}: attn_mask must be a tensor, but got {type(attn_mask).__name__}")
    if is_causal:
        if attn_mask is not None:
            raise ValueError(f"{op}: give either attn_mask or is_causal")
        rows, columns = (_ops.arange(x.shape[-2], device=x.device) for x in (query, key))
        attn_mask = rows.unsqueeze(1) >= columns
    if enable_gqa:
        key, value = (x.repeat_interleave(query.shape[-3] // x.shape[-3], -3) for x in (key, value))
    scale = maximum(query.shape[-1], 1) ** -0.5 if scale is None else scale
    return _attend(
        autocast_downcast(query),
        autocast_downcast(key),
        autocast_downcast(value),
        attn_mask,
        dropout_p,
        scale,
    )


@computed_in_float32
def _attend(
    query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None, dropout_p: float, scale: float
) -> Tensor:
    scores = (query * scale) @ key.transpose(-2, -1)
    if mask is None:
        return dropout(softmax(scores, -1), dropout_p) @ value
    if mask.dtype is _native.bool_:
        mask = _ops.where(mask, 0.0, -math.inf).to(scores.dtype)
    sees_any = (mask != -math.inf).any(-1, keepdim=True)
    weights = softmax(scores + _ops.where(sees_any, mask, 0.0), -1)
    return (dropout(weights, dropout_p) @ value) * sees_any
