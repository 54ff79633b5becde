"""Attention with several heads."""

import math

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import functional as F
from faltung.nn import init
from faltung.nn._arguments import checked_int, shape_of
from faltung.nn._layers.base import new_parameter
from faltung.nn._layers.linear import Linear
from faltung.nn._module import Module
from faltung.nn.functional._dropout import check_probability
from faltung.nn.parameter import Parameter

_OP = "MultiheadAttention"


def _additive(name: str, mask: Tensor, shapes: list[tuple[int, ...]], like: Tensor) -> Tensor:
    """What a mask adds to the scores."""
    if shape_of(_OP, mask) not in shapes:
        expected = " or ".join(map(str, shapes))
        raise ValueError(f"{_OP}: {name} must have shape {expected}, but has {mask._shape}")
    if mask.dtype is _native.bool_:
        return _ops.where(mask, -math.inf, 0.0).to(like.dtype)
    if not mask.is_floating_point():
        raise TypeError(f"{_OP}: {name} must hold bools or floats, but got {mask.dtype}")
    return mask


class MultiheadAttention(Module):
    """Attention with several heads, between learned projections.

    Queries, keys and values are projected and split into heads. Each head attends by itself, and
    the joined results are projected again.

    Args:
        embed_dim: the number of features `E` of the queries and of the output.
        num_heads: the number of heads, which must divide `embed_dim`.
        dropout: the probability of dropping an attention weight in training.
        bias: whether the projections have biases.
        add_bias_kv: appends a learned key and value to each sequence.
        add_zero_attn: appends a key and a value of zeros to each sequence.
        kdim: the number of features of the keys, if that is not `embed_dim`.
        vdim: the number of features of the values, if that is not `embed_dim`.
        batch_first: whether sequences are `(N, L, E)` instead of `(L, N, E)`. One without a batch
            is `(L, E)`.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Examples:
        >>> attention = nn.MultiheadAttention(32, num_heads=4, batch_first=True)
        >>> x = ft.randn(2, 10, 32)
        >>> output, weights = attention(x, x, x)
        >>> output.shape, weights.shape
        (faltung.Size([2, 10, 32]), faltung.Size([2, 10, 10]))
    """

    in_proj_weight: Parameter | None
    in_proj_bias: Parameter | None

    def __init__(
        self,
        embed_dim: int,
        num_heads: int,
        dropout: float = 0.0,
        bias: bool = True,
        add_bias_kv: bool = False,
        add_zero_attn: bool = False,
        kdim: int | None = None,
        vdim: int | None = None,
        batch_first: bool = False,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        if checked_int(_OP, "embed_dim", embed_dim, 1) % checked_int(
            _OP, "num_heads", num_heads, 1
        ):
            raise ValueError(
                f"{_OP}: embed_dim={embed_dim} must be divisible by num_heads={num_heads}"
            )
        check_probability(_OP, dropout)
        self.embed_dim, self.num_heads, self.head_dim = embed_dim, num_heads, embed_dim // num_heads
        self.kdim = embed_dim if kdim is None else checked_int(_OP, "kdim", kdim, 1)
        self.vdim = embed_dim if vdim is None else checked_int(_OP, "vdim", vdim, 1)
        self.dropout, self.batch_first, self.add_zero_attn = dropout, batch_first, add_zero_attn
        are_alike = self.kdim == self.vdim == embed_dim
        parameters = {
            "in_proj_weight": ((3 * embed_dim, embed_dim), are_alike),
            "q_proj_weight": ((embed_dim, embed_dim), not are_alike),
            "k_proj_weight": ((embed_dim, self.kdim), not are_alike),
            "v_proj_weight": ((embed_dim, self.vdim), not are_alike),
            "in_proj_bias": ((3 * embed_dim,), bias),
            "bias_k": ((1, 1, embed_dim), add_bias_kv),
            "bias_v": ((1, 1, embed_dim), add_bias_kv),
        }
        for name, (shape, wanted) in parameters.items():
            self.register_parameter(name, new_parameter(shape, device, dtype, wanted))
        self.out_proj = Linear(embed_dim, embed_dim, bias, device, dtype)
        self._reset_parameters()

    def _reset_parameters(self) -> None:
        for name, parameter in self.named_parameters():
            if name.endswith("proj_weight"):
                init.xavier_uniform_(parameter)
            elif name.startswith("bias_"):
                init.xavier_normal_(parameter)
            elif name.endswith("bias"):
                init.zeros_(parameter)

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_padding_mask: Tensor | None = None,
        need_weights: bool = True,
        attn_mask: Tensor | None = None,
        average_attn_weights: bool = True,
        is_causal: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Lets each of `L` queries attend to `S` keys.

        In either mask, True hides a key, and a float is added to the key's score.

        Args:
            query: `(L, N, E)`, or `(N, L, E)` with `batch_first`.
            key: `(S, N, kdim)`, or `(N, S, kdim)` with `batch_first`.
            value: shaped like `key`, with `vdim` features.
            key_padding_mask: a mask `(N, S)` for all queries of a sample.
            need_weights: whether to return the attention weights.
            attn_mask: a mask `(L, S)` or `(N * num_heads, L, S)` for pairs of query and key.
            average_attn_weights: whether the returned weights are the mean over the heads.
            is_causal: declares that `attn_mask` is causal. It makes no mask itself.

        Returns:
            The output, shaped like `query`, and the weights. Those are `(N, L, S)`,
            `(N, num_heads, L, S)` or None.
        """
        rank = len(shape_of(_OP, query, 2, 3))
        if shape_of(_OP, key, rank)[:-1] != shape_of(_OP, value, rank)[:-1]:
            raise ValueError(f"{_OP}: key {key._shape} and value {value._shape} do not match")
        if is_causal and attn_mask is None:
            raise ValueError(
                f"{_OP}: is_causal=True only declares that attn_mask is causal, so attn_mask must "
                "be given too"
            )
        q, k, v = map(self._batch_first, self._projected(query, key, value))
        if q._shape[0] != k._shape[0]:
            raise ValueError(
                f"{_OP}: query and key need the same batch size, but have the shapes "
                f"{query._shape} and {key._shape}"
            )
        mask = self._mask(q, k, attn_mask, key_padding_mask, is_batched=rank == 3)
        q, k, v = self._heads(q), self._heads(k, self.bias_k), self._heads(v, self.bias_v)
        if self.add_zero_attn:
            k, v = (F.pad(x, (0, 0, 0, 1)) for x in (k, v))
        dropout, weights = self.dropout if self.training else 0.0, None
        if need_weights:
            scores = (q * self.head_dim**-0.5) @ k.transpose(-2, -1)
            weights = F.dropout(F.softmax(scores if mask is None else scores + mask, -1), dropout)
            mixed, weights = weights @ v, weights.mean(1) if average_attn_weights else weights
        else:
            mixed = F.scaled_dot_product_attention(q, k, v, mask, dropout)
        order = (0, 2, 1, 3) if self.batch_first or rank == 2 else (2, 0, 1, 3)
        output = F.linear(mixed.permute(order).flatten(2), self.out_proj.weight, self.out_proj.bias)
        if rank == 2:
            return output.squeeze(0), None if weights is None else weights.squeeze(0)
        return output, weights

    def _projected(self, query: Tensor, key: Tensor, value: Tensor) -> list[Tensor]:
        weight, bias = self.in_proj_weight, self.in_proj_bias
        if weight is not None and query is key is value:
            return list(F.linear(query, weight, bias).chunk(3, -1))
        separate = self.q_proj_weight, self.k_proj_weight, self.v_proj_weight
        weights = separate if weight is None else weight.chunk(3)
        biases = [None] * 3 if bias is None else bias.chunk(3)
        return list(map(F.linear, (query, key, value), weights, biases))

    def _batch_first(self, sequence: Tensor) -> Tensor:
        if sequence.ndim == 2:
            return sequence.unsqueeze(0)
        return sequence if self.batch_first else sequence.transpose(0, 1)

    def _heads(self, sequence: Tensor, last: Tensor | None = None) -> Tensor:
        """From `(N, L, E)` to `(N, heads, L, E / heads)`."""
        if last is not None:
            sequence = _ops.cat([sequence, last.expand(sequence.size(0), 1, -1)], 1)
        return sequence.unflatten(2, (self.num_heads, self.head_dim)).transpose(1, 2)

    def _mask(
        self, q: Tensor, k: Tensor, pairs: Tensor | None, keys: Tensor | None, is_batched: bool
    ) -> Tensor | None:
        """What both masks add to the scores `(N, heads, L, S)`."""
        (batch, rows, _), columns, total = q._shape, k._shape[1], None
        if pairs is not None:
            shapes = [(rows, columns), (batch * self.num_heads, rows, columns)]
            total = _additive("attn_mask", pairs, shapes, q)
            total = total.unflatten(0, (-1, self.num_heads)) if total.ndim == 3 else total
        if keys is not None:
            shapes = [(batch, columns) if is_batched else (columns,)]
            hidden = _additive("key_padding_mask", keys, shapes, q).unsqueeze(-2).unsqueeze(-2)
            total = hidden if total is None else total + hidden
        appended = (self.bias_k is not None) + bool(self.add_zero_attn)
        return F.pad(total, (0, appended)) if total is not None and appended else total
