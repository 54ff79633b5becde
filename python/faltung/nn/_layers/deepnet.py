"""deepnet's ConvolveUp and its stages as layers, and their relatives in PyTorch."""

import math
from dataclasses import fields
from typing import Any

from faltung import _native
from faltung._core.tensor import Tensor
from faltung._core.types import DeviceLike
from faltung.nn import functional as F
from faltung.nn._arguments import Ints, checked_int, one_of, per_axis
from faltung.nn._layers.base import Layer, new_parameter
from faltung.nn._layers.torch7_conv import SpatialConvolutionLocal
from faltung.nn._module import Module
from faltung.nn.functional._deepnet import PROB_MODES, ConvolveUpOptions
from faltung.nn.parameter import Parameter

_OPTIONS = {field.name: field.default for field in fields(ConvolveUpOptions)}


class ConvolveUp(Module):
    """deepnet's layer that filters, and then pools and normalises if asked.

    Args:
        num_colors: the number of input channels.
        num_filters: the number of output channels.
        size: the side of a square filter.
        stride: how far a filter moves from one output to the next.
        padding: the number of zeros around the image.
        image_size: the side of the input, or its height and width. Only local filters need it.
        device: where the parameters are made.
        dtype: the dtype of the parameters.
        **options: the settings of the stages, which `functional.convolve_up` lists.
    """

    _takes_stdv = True
    weight: Parameter

    def __init__(
        self,
        num_colors: int,
        num_filters: int,
        size: int,
        stride: int = 1,
        padding: int = 0,
        *,
        image_size: Ints | None = None,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        filters = dict(
            zip(_OPTIONS, (num_colors, num_filters, size, stride, padding), strict=False)
        )
        stages = ConvolveUpOptions(**filters, **options)  # type: ignore[arg-type]
        vars(self).update(vars(stages))
        if stages.local and image_size is None:
            raise ValueError(
                "ConvolveUp: local=True needs image_size, since each output position has filters "
                "of its own"
            )
        image = () if image_size is None else per_axis("ConvolveUp", "image_size", image_size, 2, 1)
        self.register_parameter("weight", new_parameter(stages.weight_shape(image), device, dtype))
        self.reset_parameters()

    def _fan_in(self) -> int:
        return int(self.num_colors * self.size**2)

    def reset_parameters(self) -> None:
        """Draws the weight uniformly within `1 / sqrt(num_colors * size * size)` of zero."""
        self.reset(1 / math.sqrt(3 * self._fan_in()))

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        """Applies the layer. `noise` replaces the random numbers that the pool would draw."""
        options = {name: getattr(self, name) for name in _OPTIONS}
        return F.convolve_up(input, self.weight, noise=noise, training=self.training, **options)

    def extra_repr(self) -> str:
        settings = ((name, getattr(self, name)) for name in _OPTIONS)
        return ", ".join(f"{name}={value!r}" for name, value in settings if value != _OPTIONS[name])


class LocalConv2d(SpatialConvolutionLocal):
    """A convolution with filters and biases of its own at each output position.

    Every input must have the `input_size`, which is one number or `(height, width)`. `padding` is a
    number of zeros. The other arguments are those of `Conv2d`.
    """

    def __init__(
        self,
        in_channels: int,
        out_channels: int,
        input_size: Ints,
        kernel_size: Ints,
        stride: Ints = 1,
        padding: Ints = 0,
        bias: bool = True,
        device: DeviceLike | None = None,
        dtype: _native.dtype | None = None,
    ) -> None:
        pairs = {"input_size": input_size, "kernel_size": kernel_size}
        pairs |= {"stride": stride, "padding": padding}
        sizes = [n for k, v in pairs.items() for n in per_axis("LocalConv2d", k, v, 2, None)[::-1]]
        super().__init__(in_channels, out_channels, *sizes, device=device, dtype=dtype)
        if not bias:
            self.bias = None


class ProbMaxPool2d(Layer):
    """Pools by a random choice in each window, which favours large values.

    The arguments are those of `functional.prob_max_pool2d`. In `eval()` mode it is plain max
    pooling, unless `stochastic` is set.
    """

    _repr_fields = ("kernel_size", "stride", "mode", "stochastic")

    def __init__(
        self,
        kernel_size: Ints,
        stride: Ints | None = None,
        mode: str = "gumbel",
        stochastic: bool = False,
    ) -> None:
        super().__init__()
        one_of("ProbMaxPool2d", "mode", mode, PROB_MODES)
        self.kernel_size = kernel_size
        self.stride = kernel_size if stride is None else stride
        self.mode = mode
        self.stochastic = stochastic

    def forward(self, input: Tensor, noise: Tensor | None = None) -> Tensor:
        """Applies the layer. `noise` replaces the random numbers that the pool would draw."""
        samples = self.training or self.stochastic
        window = self.kernel_size, self.stride
        return F.prob_max_pool2d(input, *window, mode=self.mode, noise=noise, training=samples)


class ResponseNorm(Layer):
    """Damps each value by the squares of its neighbours, within a channel or across channels.

    The arguments are those of `functional.response_norm`.
    """

    _repr_fields = ("norm_size", "add_scale", "pow_scale", "cross_map", "blocked")

    def __init__(
        self,
        norm_size: int,
        add_scale: float = 0.001,
        pow_scale: float = 0.75,
        cross_map: bool = False,
        blocked: bool = False,
    ) -> None:
        super().__init__()
        self.norm_size = checked_int("ResponseNorm", "norm_size", norm_size, 1)
        self.add_scale = add_scale
        self.pow_scale = pow_scale
        self.cross_map = cross_map
        self.blocked = blocked

    def forward(self, input: Tensor) -> Tensor:
        return F.response_norm(input, **{name: getattr(self, name) for name in self._repr_fields})


class LocalResponseNorm(Module):
    """AlexNet's normalisation, `x * (k + alpha * mean(x ** 2)) ** -beta`.

    The mean is over `size` neighbouring channels of `(N, C, ...)`. Channels beyond the ends count
    as zeros.
    """

    def __init__(self, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> None:
        super().__init__()
        self.size = checked_int("LocalResponseNorm", "size", size, 1)
        self.alpha = alpha
        self.beta = beta
        self.k = k

    def forward(self, input: Tensor) -> Tensor:
        return F.local_response_norm(input, self.size, self.alpha, self.beta, self.k)

    def extra_repr(self) -> str:
        return f"{self.size}, alpha={self.alpha}, beta={self.beta}, k={self.k}"
