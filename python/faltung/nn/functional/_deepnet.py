"""deepnet's ConvolveUp and its stages: local filters, random pooling and response normalisation."""

import math
from dataclasses import dataclass
from typing import Any

from faltung import _native
from faltung._core.precision import autocast_upcast
from faltung._core.tensor import Tensor
from faltung.nn._arguments import Ints, Padding, checked_int, one_of, shape_of

PROB_MODES = ("gumbel", "exponential")


def local_conv2d(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: Ints = 1,
    padding: Padding = 0,
) -> Tensor:
    """A convolution with filters of its own at each of the `OH` by `OW` output positions.

    `input` is `(N, C, H, W)` or `(C, H, W)`, `weight` is `(OH, OW, O, C, KH, KW)` and `bias` is
    `(O, OH, OW)`. `stride` and `padding` are as for `conv2d`.
    """
    return _native.local_conv2d(input, weight, bias, stride, padding)


def prob_max_pool2d(
    input: Tensor,
    kernel_size: Ints,
    stride: Ints | None = None,
    *,
    mode: str = "gumbel",
    noise: Tensor | None = None,
    training: bool = True,
    stochastic: bool = False,
) -> Tensor:
    """The value at a random position of each window, which is also where its gradient goes.

    Args:
        kernel_size: the size of a window, as one number or `(height, width)`.
        stride: how far apart the windows are. It defaults to `kernel_size`.
        mode: with `"gumbel"` the largest `x + noise` wins, so that the odds are the window's
            softmax. With `"exponential"` the largest `x * noise` wins.
        noise: a number for each element of the input, in place of random draws from that
            distribution.
        training: with False this is plain max pooling, unless `stochastic` is set.
        stochastic: whether to choose at random outside training too.
    """
    one_of("prob_max_pool2d", "mode", mode, PROB_MODES)
    if not (training or stochastic):
        return _native.max_pool(2, input, kernel_size, stride, 0, 1, False, False)[0]
    stride = kernel_size if stride is None else stride
    return _native.prob_max_pool2d(input, kernel_size, stride, mode == "gumbel", noise)


def response_norm(
    input: Tensor,
    norm_size: int,
    add_scale: float = 0.001,
    pow_scale: float = 0.75,
    *,
    cross_map: bool = False,
    blocked: bool = False,
) -> Tensor:
    """`x * (1 + add_scale * sum(x ** 2)) ** -pow_scale` for `(N, C, H, W)` or `(C, H, W)`.

    The sum is over a square of side `norm_size` in the same map, cut off at the borders. With
    `cross_map` it is over that many neighbouring channels at the same pixel, and with `blocked`
    over fixed runs of that many channels. An even window reaches further back than ahead.
    """
    shape = shape_of("response_norm", input, 3, 4)
    size = checked_int("response_norm", "norm_size", norm_size, 1)
    if blocked and not cross_map:
        raise ValueError("response_norm: blocked=True needs cross_map=True")
    batch = input if len(shape) == 4 else _native.unsqueeze(input, 0)
    output = _native.response_norm(batch, cross_map, blocked, size, 1, add_scale, pow_scale)
    return output if len(shape) == 4 else _native.squeeze(output, [0])


def local_response_norm(
    input: Tensor, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0
) -> Tensor:
    """`x * (k + alpha * mean(x ** 2)) ** -beta` over `size` neighbouring channels of `(N, C, ...)`.

    Channels beyond the ends count as zeros in the mean.
    """
    if len(shape := shape_of("local_response_norm", input)) < 3:
        raise ValueError(f"local_response_norm: expected (N, C, L, ...), but got shape {shape}")
    size = checked_int("local_response_norm", "size", size, 1)
    return _native.response_norm(
        autocast_upcast(input, "cpu"), True, False, size, k, alpha / size, beta
    )


@dataclass(frozen=True, kw_only=True)
class ConvolveUpOptions:
    """The options of `convolve_up`."""

    num_colors: int
    num_filters: int
    size: int
    stride: int = 1
    padding: int = 0
    local: bool = False
    max_pool: bool = False
    pool_size: int | None = None
    pool_stride: int | None = None
    prob: bool = False
    prob_mode: str = "gumbel"
    stochastic: bool = False
    rnorm: bool = False
    norm_size: int | None = None
    add_scale: float = 0.001
    pow_scale: float = 0.75

    def __post_init__(self) -> None:
        needed = ["num_colors", "num_filters", "size", "stride", "padding"]
        needed += ["pool_size"] * bool(self.max_pool) + ["norm_size"] * bool(self.rnorm)
        for name in needed:
            if getattr(self, name) is None:
                raise ValueError(f"convolve_up: the option {name} must be given")
            checked_int("convolve_up", name, getattr(self, name), int(name != "padding"))
        one_of("convolve_up", "prob_mode", self.prob_mode, PROB_MODES)
        if self.prob and not self.max_pool:
            raise ValueError("convolve_up: prob=True needs max_pool=True")

    def weight_shape(self, image: tuple[int, ...]) -> tuple[int, int]:
        """For images of this height and width, which matter only to local filters."""
        copies = math.prod(self._positions(image)) if self.local else 1
        return self.num_filters, copies * self.num_colors * self.size**2

    def _positions(self, image: tuple[int, ...]) -> list[int]:
        if min(image) + 2 * self.padding < self.size:
            raise ValueError(
                f"convolve_up: a filter of size {self.size} does not fit images of size {image} "
                f"with padding {self.padding}"
            )
        return [(side + 2 * self.padding - self.size) // self.stride + 1 for side in image]

    def apply(self, input: Tensor, weight: Tensor, noise: Tensor | None, training: bool) -> Tensor:
        if noise is not None and not self.prob:
            raise ValueError("convolve_up: noise is for probabilistic pooling, but prob is False")
        maps = self._filter(self._images(input), weight)
        if self.max_pool:
            rows = maps.size(0), math.prod(maps._shape[1:])
            if noise is not None and shape_of("convolve_up", noise) == rows:
                noise = _native.reshape(noise, maps._shape)
            samples = self.prob and (training or self.stochastic)
            window: Any = self.pool_size, self.pool_stride
            maps = prob_max_pool2d(
                maps, *window, mode=self.prob_mode, noise=noise, training=samples
            )
        if self.rnorm and self.norm_size:
            maps = response_norm(maps, self.norm_size, self.add_scale, self.pow_scale)
        return maps if input.ndim == 4 else _native.flatten(maps, 1, -1)

    def _images(self, input: Tensor) -> Tensor:
        shape, colors = shape_of("convolve_up", input, 2, 4), self.num_colors
        side = math.isqrt(shape[1] // colors)
        if shape[1] != (colors if len(shape) == 4 else colors * side**2):
            raise ValueError(
                f"convolve_up: expected (N, {colors}, H, W), or square images as rows "
                f"(N, {colors} * S * S), but got shape {shape}"
            )
        return input if len(shape) == 4 else _native.reshape(input, (shape[0], colors, side, side))

    def _filter(self, images: Tensor, weight: Tensor) -> Tensor:
        image, kernel = images._shape[2:], (self.num_colors, self.size, self.size)
        if shape_of("convolve_up", weight) != (expected := self.weight_shape(image)):
            raise ValueError(
                f"convolve_up: for images of size {image} the weight must have shape {expected}, "
                f"but has {weight._shape}"
            )
        if not self.local:
            filters = _native.reshape(weight, (self.num_filters, *kernel))
            return _native.conv(2, images, filters, None, self.stride, self.padding, 1, 1)
        filters = _native.reshape(weight, (self.num_filters, *self._positions(image), *kernel))
        filters = _native.permute(filters, (1, 2, 0, 3, 4, 5))
        return local_conv2d(images, filters, None, self.stride, self.padding)


def convolve_up(
    input: Tensor,
    weight: Tensor,
    *,
    noise: Tensor | None = None,
    training: bool = True,
    **options: Any,
) -> Tensor:
    """Filters, then pools and normalises if asked. There is no bias and no activation.

    The `options` are keywords, which are listed here by stage:

    - Filters: `num_colors` channels become `num_filters`, by square filters of side `size`, with
      `stride=1` and `padding=0`. With `local=True` each output position has filters of its own.
    - Pooling, with `max_pool=True`: windows of side `pool_size` lie `pool_stride` apart, by
      default without overlap. `prob=True` makes it `prob_max_pool2d`, with `prob_mode="gumbel"`
      and `stochastic=False`.
    - Normalisation, with `rnorm=True`: `response_norm` with `norm_size`, `add_scale=0.001` and
      `pow_scale=0.75`.

    Args:
        input: images `(N, C, H, W)`, or square images as rows `(N, C * S * S)`, which give rows.
        weight: `(num_filters, C * size * size)`. Local filters have such a run of columns for
            each output position.
        noise: is passed to `prob_max_pool2d`.
        training: is passed to `prob_max_pool2d`.
    """
    return ConvolveUpOptions(**options).apply(input, weight, noise, training)
