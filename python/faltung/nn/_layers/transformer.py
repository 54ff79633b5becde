"""The encoder of a transformer."""

import copy
from collections.abc import Callable

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import functional as F
from faltung.nn._arguments import layer_count, one_of
from faltung.nn._layers.attention import MultiheadAttention
from faltung.nn._layers.containers import ModuleList
from faltung.nn._layers.dropout import Dropout
from faltung.nn._layers.linear import Linear
from faltung.nn._layers.normalization import LayerNorm
from faltung.nn._module import Module


class TransformerEncoderLayer(Module):
    """Self-attention and then two dense layers, each part with a shortcut and a layer norm.

    Args:
        d_model: the number of features of the input and of the output.
        nhead: the number of attention heads, which must divide `d_model`.
        dim_feedforward: the number of features between the two dense layers.
        dropout: the probability of each of the layer's dropouts.
        activation: what follows the first dense layer, as `"relu"`, `"gelu"` or a function.
        layer_norm_eps: the `eps` of both layer norms.
        batch_first: whether sequences are `(N, L, E)` instead of `(L, N, E)`. One without a batch
            is `(L, E)`.
        norm_first: whether each norm comes before its part, instead of after the sum with the
            shortcut.
        bias: whether the dense layers and the norms have biases.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
    """

    def __init__(
        self,
        d_model: int,
        nhead: int,
        dim_feedforward: int = 2048,
        dropout: float = 0.1,
        activation: str | Callable[[Tensor], Tensor] = F.relu,
        layer_norm_eps: float = 1e-5,
        batch_first: bool = False,
        norm_first: bool = False,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        if isinstance(activation, str):
            one_of("TransformerEncoderLayer", "activation", activation, ("relu", "gelu"))
            activation = F.relu if activation == "relu" else F.gelu
        self.self_attn = MultiheadAttention(
            d_model, nhead, dropout, bias, batch_first=batch_first, device=device, dtype=dtype
        )
        self.linear1 = Linear(d_model, dim_feedforward, bias, device, dtype)
        self.dropout = Dropout(dropout)
        self.linear2 = Linear(dim_feedforward, d_model, bias, device, dtype)
        self.norm_first = norm_first
        self.norm1 = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
        self.norm2 = LayerNorm(d_model, layer_norm_eps, True, bias, device, dtype)
        self.dropout1, self.dropout2 = Dropout(dropout), Dropout(dropout)
        self.activation = activation

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        """Encodes the sequences `src`, and returns a tensor of the same shape.

        `src_mask`, `src_key_padding_mask` and `is_causal` are what `MultiheadAttention` calls
        `attn_mask`, `key_padding_mask` and `is_causal`.
        """
        masks = src_mask, src_key_padding_mask, is_causal
        if self.norm_first:
            attended = src + self._sa_block(self.norm1(src), *masks)
            return attended + self._ff_block(self.norm2(attended))
        attended = self.norm1(src + self._sa_block(src, *masks))
        output: Tensor = self.norm2(attended + self._ff_block(attended))
        return output

    # Subclasses that were written for PyTorch call these two by name.
    def _sa_block(
        self,
        x: Tensor,
        attn_mask: Tensor | None,
        key_padding_mask: Tensor | None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = {"attn_mask": attn_mask, "key_padding_mask": key_padding_mask}
        attended, _ = self.self_attn(x, x, x, need_weights=False, is_causal=is_causal, **masks)
        output: Tensor = self.dropout1(attended)
        return output

    def _ff_block(self, x: Tensor) -> Tensor:
        output: Tensor = self.dropout2(self.linear2(self.dropout(self.activation(self.linear1(x)))))
        return output


class TransformerEncoder(Module):
    """A stack of encoder layers.

    Args:
        encoder_layer: the layer to copy. All copies start with its weights.
        num_layers: the number of copies.
        norm: a module to apply after the last layer.
        enable_nested_tensor: has no effect. Padded positions are always computed.
        mask_check: has no effect.
    """

    def __init__(
        self,
        encoder_layer: Module,
        num_layers: int,
        norm: Module | None = None,
        enable_nested_tensor: bool = True,
        mask_check: bool = True,
    ) -> None:
        super().__init__()
        count = layer_count("TransformerEncoder", num_layers, 0)
        self.layers = ModuleList(copy.deepcopy(encoder_layer) for _ in range(count))
        self.num_layers = count
        self.norm = norm

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        """Encodes `src`. Each layer gets `mask`, `src_key_padding_mask` and `is_causal`."""
        masks = {"src_mask": mask, "src_key_padding_mask": src_key_padding_mask}
        for layer in self.layers:
            src = layer(src, is_causal=bool(is_causal), **masks)
        return src if self.norm is None else self.norm(src)
