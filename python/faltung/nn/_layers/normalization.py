"""Normalisation layers."""

from collections.abc import Iterable, Sequence
from typing import Any, ClassVar

from faltung import _native, _ops
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import functional as F
from faltung.nn import init
from faltung.nn._arguments import Ints, checked_int, shape_of
from faltung.nn._layers.base import Layer, new_parameter
from faltung.nn._module import Module
from faltung.nn.parameter import Parameter

_ADD = _native.Pointwise("add")


class _Norm(Module):
    """Has an optional scale and shift, which start as the identity."""

    weight: Parameter | None
    bias: Parameter | None

    def __init__(
        self,
        shape: Sequence[int],
        eps: float,
        affine: bool,
        bias: bool,
        device: DeviceLike | None,
        dtype: _native.dtype | None,
    ) -> None:
        super().__init__()
        self.eps = eps
        self.register_parameter("weight", new_parameter(shape, device, dtype, affine))
        self.register_parameter("bias", new_parameter(shape, device, dtype, affine and bias))

    def reset_parameters(self) -> None:
        """Sets the scale to 1 and the shift to 0."""
        if self.weight is not None:
            init.ones_(self.weight)
        if self.bias is not None:
            init.zeros_(self.bias)


class _RunningNorm(_Norm):
    """Can keep running statistics for each channel."""

    _owns_buffers = True
    _ranks: ClassVar[tuple[int, ...]]
    running_mean: Tensor | None
    running_var: Tensor | None
    num_batches_tracked: Tensor | None

    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = True,
        track_running_stats: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        shape = (checked_int(type(self).__name__, "num_features", num_features, 0),)
        super().__init__(shape, eps, affine, bias, device, dtype)
        self.num_features = num_features
        self.momentum = momentum
        self.affine = affine
        self.track_running_stats = track_running_stats
        buffers = {
            "running_mean": _ops.empty(shape, dtype=dtype, device=device),
            "running_var": _ops.empty(shape, dtype=dtype, device=device),
            "num_batches_tracked": _ops.empty((), dtype=_native.int64, device=device),
        }
        for name, buffer in buffers.items():
            self.register_buffer(name, buffer if track_running_stats else None)
        self.reset_parameters()

    def reset_running_stats(self) -> None:
        """Forgets the batches seen so far."""
        for name, value in ("running_mean", 0), ("running_var", 1), ("num_batches_tracked", 0):
            if (buffer := getattr(self, name)) is not None:
                init.constant_(buffer, value)

    def reset_parameters(self) -> None:
        """Sets the scale to 1 and the shift to 0, and forgets the batches seen so far."""
        super().reset_parameters()
        self.reset_running_stats()

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *rest: Any) -> None:
        super()._load_from_state_dict(state_dict, prefix, *rest)
        if self.num_batches_tracked is not None:  # old checkpoints have no counter
            state_dict.setdefault(prefix + "num_batches_tracked", self.num_batches_tracked)

    def extra_repr(self) -> str:
        return (
            f"{self.num_features}, eps={self.eps}, momentum={self.momentum}, affine={self.affine}, "
            f"bias={self.bias is not None}, track_running_stats={self.track_running_stats}"
        )


class _BatchNorm(_RunningNorm):
    def forward(self, input: Tensor) -> Tensor:
        shape_of(type(self).__name__, input, *self._ranks)
        mean, variance, counter = self.running_mean, self.running_var, self.num_batches_tracked
        if not self.training:
            counter = None
        elif not self.track_running_stats:
            mean = variance = counter = None
        momentum = self.momentum
        if momentum is None:
            momentum = 0.0 if counter is None else 1 / (counter.item() + 1)
        from_batch = self.training or mean is None
        output = _native.batch_norm(
            input, mean, variance, self.weight, self.bias, from_batch, momentum, self.eps
        )
        if counter is not None:
            _ADD.update(counter, 1)
        return output


class BatchNorm1d(_BatchNorm):
    """Normalises each channel of `(N, C)` or `(N, C, L)` over the batch.

    The arguments are those of `BatchNorm2d`.
    """

    _ranks = (2, 3)


class BatchNorm2d(_BatchNorm):
    """Normalises each channel of `(N, C, H, W)` over the batch, then scales and shifts it.

    In training it uses the mean and variance of the batch, and keeps running averages of both. In
    `eval()` mode it uses those averages.

    Args:
        num_features: the number of channels `C`.
        eps: what is added to the variance before its root is taken.
        momentum: the share by which each batch moves the running averages. With None they are the
            plain mean of all batches.
        affine: whether to learn a scale and a shift for each channel.
        track_running_stats: whether to keep the running averages. Without them, `eval()` mode uses
            the batch's statistics too.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
        bias: with False, `affine` learns only the scale.

    Attributes:
        weight: the scale `(C,)`, which starts at 1.
        bias: the shift `(C,)`, which starts at 0.
        running_mean: the running average of the mean, `(C,)`.
        running_var: the running average of the unbiased variance, `(C,)`.

    Examples:
        >>> norm = nn.BatchNorm2d(2)
        >>> output = norm(ft.full((8, 2, 4, 4), 5.0))
        >>> norm.running_mean
        tensor([0.5000, 0.5000])
    """

    _ranks = (4,)


class BatchNorm3d(_BatchNorm):
    """Normalises each channel of `(N, C, D, H, W)` over the batch.

    The arguments are those of `BatchNorm2d`.
    """

    _ranks = (5,)


class _InstanceNorm(_RunningNorm):
    def __init__(
        self,
        num_features: int,
        eps: float = 1e-5,
        momentum: float | None = 0.1,
        affine: bool = False,
        track_running_stats: bool = False,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        super().__init__(
            num_features, eps, momentum, affine, track_running_stats, device, dtype, bias=bias
        )

    def forward(self, input: Tensor) -> Tensor:
        if len(shape_of(type(self).__name__, input, *self._ranks)) == self._ranks[0]:
            return self._normalize(input.unsqueeze(0)).squeeze(0)
        return self._normalize(input)

    def _normalize(self, batch: Tensor) -> Tensor:
        tracks = self.track_running_stats
        mean, variance = (self.running_mean, self.running_var) if tracks else (None, None)
        settings = self.training or not tracks, self.momentum or 0.0, self.eps
        return F.instance_norm(batch, mean, variance, self.weight, self.bias, *settings)


class InstanceNorm1d(_InstanceNorm):
    """Normalises each channel of each sample of `(N, C, L)` or `(C, L)` on its own.

    The arguments are those of `InstanceNorm2d`.
    """

    _ranks = (2, 3)


class InstanceNorm2d(_InstanceNorm):
    """Normalises each channel of each sample of `(N, C, H, W)` or `(C, H, W)` on its own.

    Args:
        num_features: the number of channels `C`.
        eps: what is added to the variance before its root is taken.
        momentum: the share by which each batch moves the running averages. None counts as 0.
        affine: whether to learn a scale and a shift for each channel.
        track_running_stats: whether to keep running averages of the samples' means and variances,
            which `eval()` mode then uses.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
        bias: with False, `affine` learns only the scale.
    """

    _ranks = (3, 4)


class InstanceNorm3d(_InstanceNorm):
    """Normalises each channel of each sample of `(N, C, D, H, W)` or `(C, D, H, W)` on its own.

    The arguments are those of `InstanceNorm2d`.
    """

    _ranks = (4, 5)


class GroupNorm(_Norm):
    """Normalises each sample of `(N, C, ...)` within groups of neighbouring channels.

    It does the same in training and in `eval()` mode, and for any size of batch.

    Args:
        num_groups: the number of groups, which must divide `num_channels`.
        num_channels: the number of channels `C`.
        eps: what is added to the variance before its root is taken.
        affine: whether to learn a scale and a shift for each channel.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
        bias: with False, `affine` learns only the scale.

    Examples:
        >>> nn.GroupNorm(4, 32)(ft.randn(1, 32, 8, 8)).shape
        faltung.Size([1, 32, 8, 8])
    """

    def __init__(
        self,
        num_groups: int,
        num_channels: int,
        eps: float = 1e-5,
        affine: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
        *,
        bias: bool = True,
    ) -> None:
        checked_int("GroupNorm", "num_channels", num_channels, 0)
        if num_channels % checked_int("GroupNorm", "num_groups", num_groups, 1):
            raise ValueError(
                f"GroupNorm: {num_channels} channels do not divide into {num_groups} groups"
            )
        super().__init__((num_channels,), eps, affine, bias, device, dtype)
        self.num_groups = num_groups
        self.num_channels = num_channels
        self.affine = affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.group_norm(input, self.num_groups, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.num_groups}, {self.num_channels}, eps={self.eps}, affine={self.affine}, "
            f"bias={self.bias is not None}"
        )


def _last_sizes(op: str, normalized_shape: Ints) -> tuple[int, ...]:
    sizes = normalized_shape if isinstance(normalized_shape, Iterable) else [normalized_shape]
    return tuple(checked_int(op, "normalized_shape", size, 0) for size in sizes)


class LayerNorm(_Norm):
    """Normalises over the last dimensions, then scales and shifts each element.

    Args:
        normalized_shape: the sizes of those dimensions, or one number for the last alone.
        eps: what is added to the variance before its root is taken.
        elementwise_affine: whether to learn a scale and a shift of that shape.
        bias: with False, only the scale is learned.
        device: where the parameters are made.
        dtype: the dtype of the parameters.

    Examples:
        >>> nn.LayerNorm(2)(ft.tensor([[1.0, 3.0]])).detach()
        tensor([[-1.0000,  1.0000]])
    """

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float = 1e-5,
        elementwise_affine: bool = True,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        shape = _last_sizes("LayerNorm", normalized_shape)
        super().__init__(shape, eps, elementwise_affine, bias, device, dtype)
        self.normalized_shape = shape
        self.elementwise_affine = elementwise_affine
        self.reset_parameters()

    def forward(self, input: Tensor) -> Tensor:
        return F.layer_norm(input, self.normalized_shape, self.weight, self.bias, self.eps)

    def extra_repr(self) -> str:
        return (
            f"{self.normalized_shape}, eps={self.eps}, "
            f"elementwise_affine={self.elementwise_affine}, bias={self.bias is not None}"
        )


class RMSNorm(Module):
    """Divides by the root of the mean square over the last dimensions, and scales the result.

    Args:
        normalized_shape: the sizes of those dimensions, or one number for the last alone.
        eps: what is added to the mean square. It defaults to the precision of float32, or of
            float64 for such an input.
        elementwise_affine: whether to learn a scale of that shape.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
    """

    weight: Parameter | None

    def __init__(
        self,
        normalized_shape: Ints,
        eps: float | None = None,
        elementwise_affine: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        super().__init__()
        shape = self.normalized_shape = _last_sizes("RMSNorm", normalized_shape)
        self.eps = eps
        self.elementwise_affine = elementwise_affine
        self.register_parameter("weight", new_parameter(shape, device, dtype, elementwise_affine))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        """Sets the scale to 1."""
        if self.weight is not None:
            init.ones_(self.weight)

    def forward(self, input: Tensor) -> Tensor:
        return F.rms_norm(input, self.normalized_shape, self.weight, self.eps)

    def extra_repr(self) -> str:
        affine = f"elementwise_affine={self.elementwise_affine}"
        return f"{self.normalized_shape}, eps={self.eps}, {affine}"


class CosineSimilarity(Layer):
    """The cosine of the angle between the vectors along `dim` of `x1` and `x2`, which broadcast.

    A vector's length counts as at least `eps`.
    """

    def __init__(self, dim: int = 1, eps: float = 1e-8) -> None:
        super().__init__()
        self.dim = dim
        self.eps = eps

    def forward(self, x1: Tensor, x2: Tensor) -> Tensor:
        return F.cosine_similarity(x1, x2, self.dim, self.eps)
