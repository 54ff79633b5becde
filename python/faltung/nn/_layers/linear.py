"""The dense layer and the look-up table."""

from typing import Any, Self

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import functional as F
from faltung.nn import init
from faltung.nn._arguments import checked_int, refuse, shape_of
from faltung.nn._layers.base import draw_weight_and_bias, new_parameter
from faltung.nn._module import Module
from faltung.nn.functional._linear import padding_row
from faltung.nn.parameter import Parameter


class Linear(Module):
    """A dense layer, which computes `input @ weight.T + bias`.

    Args:
        in_features: the size of the input's last dimension.
        out_features: the size of the output's last dimension.
        bias: whether to add a learned number to each output.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Attributes:
        weight: `(out_features, in_features)`. It starts uniform within `1 / sqrt(in_features)` of
            zero.
        bias: `(out_features,)`, drawn like the weight, or None.

    Examples:
        >>> nn.Linear(64, 10)(ft.randn(8, 64)).shape
        faltung.Size([8, 10])
    """

    _takes_stdv = True
    weight: Parameter
    bias: Parameter | None

    def __init__(
        self,
        in_features: int,
        out_features: int,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        self.in_features = checked_int("Linear", "in_features", in_features, 0)
        self.out_features = checked_int("Linear", "out_features", out_features, 0)
        self.register_parameter("weight", new_parameter((out_features, in_features), device, dtype))
        self.register_parameter("bias", new_parameter((out_features,), device, dtype, bias))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Draws new initial values."""
        draw_weight_and_bias(self)

    def forward(self, input: Tensor) -> Tensor:
        return _native.linear(input, self.weight, self.bias)

    def _multiply_adds(self, input: Tensor, output: Tensor) -> int:
        return output.numel() * self.in_features

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={self.bias is not None}"
        )


class Embedding(Module):
    """A table with a learned vector for each index. The vectors start as standard normal noise.

    Args:
        num_embeddings: the number of rows. Indices run from 0 to one less.
        embedding_dim: the length of each vector.
        padding_idx: a row that starts as zeros and gets no gradient.
        max_norm: is not supported, and must be None.
        norm_type: has no effect, since it belongs to `max_norm`.
        scale_grad_by_freq: is not supported, and must be False.
        sparse: is not supported, and must be False.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Shape:
        - Input: int64 or int32 indices of any shape `(...)`.
        - Output: `(..., embedding_dim)`.

    Examples:
        >>> nn.Embedding(100, 16)(ft.tensor([[4, 7, 7]])).shape
        faltung.Size([1, 3, 16])
    """

    max_norm_dims = (1, 0)
    weight: Parameter

    def __init__(
        self,
        num_embeddings: int,
        embedding_dim: int,
        padding_idx: int | None = None,
        max_norm: float | None = None,
        norm_type: float = 2.0,
        scale_grad_by_freq: bool = False,
        sparse: bool = False,
        _weight: Tensor | None = None,
        _freeze: bool = False,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        op = "Embedding"
        refuse(op, max_norm=max_norm, scale_grad_by_freq=scale_grad_by_freq, sparse=sparse)
        self.num_embeddings = checked_int(op, "num_embeddings", num_embeddings, 0)
        self.embedding_dim = checked_int(op, "embedding_dim", embedding_dim, 0)
        self.padding_idx = (
            None if padding_idx is None else padding_row(op, padding_idx, num_embeddings)
        )
        shape = (num_embeddings, embedding_dim)
        if _weight is None:
            self.register_parameter("weight", new_parameter(shape, device, dtype))
            self.reset_parameters()
        elif shape_of(op, _weight) == shape:
            self.weight = Parameter(_weight)
        else:
            raise ValueError(f"{op}: the weight must have shape {shape}, but has {_weight._shape}")
        self.weight.requires_grad = not _freeze

    @classmethod
    def from_pretrained(
        cls, embeddings: Tensor, freeze: bool = True, padding_idx: int | None = None, **options: Any
    ) -> Self:
        """A table that uses the rows of `embeddings`, and with `freeze` does not train them.

        `padding_idx` and `options` are arguments of `Embedding`.
        """
        count, width = shape_of("Embedding", embeddings, 2)
        return cls(count, width, padding_idx, _weight=embeddings, _freeze=freeze, **options)

    def reset_parameters(self) -> None:
        """Draws new initial values."""
        init.normal_(self.weight)
        if self.padding_idx is not None:
            init.zeros_(self.weight.detach()[self.padding_idx])

    def forward(self, input: Tensor) -> Tensor:
        return F.embedding(input, self.weight, self.padding_idx)

    def extra_repr(self) -> str:
        padding = "" if self.padding_idx is None else f", padding_idx={self.padding_idx}"
        return f"{self.num_embeddings}, {self.embedding_dim}{padding}"
