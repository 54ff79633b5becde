"""Convolution and pooling."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from faltung import _native, _ops
from faltung._core.sizes import maximum
from faltung._core.tensor import Tensor
from faltung.onnx._operators.table import Bias, Context, Ints, Weight, operator

AUTO_PADS = ("NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER")


def ceil_padding(after: int, span: int, stride: int) -> int:
    """The padding at the end with which rounding down gives the windows of `ceil_mode`.

    No window may start in that padding, so it stays below the span.
    """
    return max(min(after + stride - 1, span - 1), after)


def _halves(total: int, auto_pad: str) -> tuple[int, int]:
    less = total // 2
    return (less, total - less) if auto_pad == "SAME_UPPER" else (total - less, less)


@dataclass
class _Window:
    """For each spatial axis, with ONNX's defaults filled in."""

    kernel: Ints
    strides: Ints
    dilations: Ints
    sides: list[tuple[int, int]]

    @classmethod
    def of(
        cls, kernel: Ints, strides: Ints | None, dilations: Ints | None, pads: Ints | None
    ) -> "_Window":
        rank = len(kernel)
        if rank not in (1, 2, 3):
            raise NotImplementedError(f"windows of {rank} dimensions are not supported")
        pads = pads or [0] * 2 * rank
        sides = list(zip(pads[:rank], pads[rank:], strict=True))
        return cls(kernel, strides or [1] * rank, dilations or [1] * rank, sides)

    @property
    def rank(self) -> int:
        return len(self.kernel)

    @property
    def spans(self) -> list[int]:
        return [(k - 1) * d + 1 for k, d in zip(self.kernel, self.dilations, strict=True)]

    def padded_as(self, auto_pad: str, x: Tensor) -> "_Window":
        if auto_pad == "VALID":
            self.sides = [(0, 0)] * self.rank
        elif auto_pad.startswith("SAME"):
            for axis, (span, stride) in enumerate(zip(self.spans, self.strides, strict=True)):
                unused = 0 if stride == 1 else (x.shape[2 + axis] - 1) % stride
                self.sides[axis] = _halves(maximum(span - 1 - unused, 0), auto_pad)
        return self

    def roundings(self, ceil_mode: int, auto_pad: str, x: Tensor) -> list[bool]:
        """For each axis, whether a last window may overhang. Runtimes let an only one do so."""
        ceil = bool(ceil_mode) and auto_pad == "NOTSET"
        axes = zip(x.shape[2:], self.sides, self.spans, strict=True)
        return [
            ceil or (span > 1 + sum(sides) and n + sum(sides) < span) for n, sides, span in axes
        ]

    def even_padding(self, ceils: list[bool]) -> list[int] | None:
        """The padding in the form that faltung's pools take, if it has one."""
        sides = zip(self.sides, self.kernel, strict=True)
        fits = all(before == after <= size // 2 for (before, after), size in sides)
        return [before for before, _ in self.sides] if fits and len(set(ceils)) == 1 else None

    def rounded_sides(self, ceils: list[bool]) -> list[tuple[int, int]]:
        return [
            (before, ceil_padding(after, span, stride) if ceil else after)
            for (before, after), span, stride, ceil in zip(
                self.sides, self.spans, self.strides, ceils, strict=True
            )
        ]

    def sums(self, x: Tensor, sides: Sequence[tuple[int, int]]) -> Tensor:
        ones = x.new_ones(x._shape[1], 1, *self.kernel)
        return _native.conv(
            self.rank, x, ones, None, self.strides, sides, self.dilations, ones.size(0)
        )


@operator("Conv", auto_pad=AUTO_PADS)
def conv(
    x: Tensor,
    weight: Weight,
    bias: Bias = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = _Window.of(weight._shape[2:], strides, dilations, pads)
    padding = "same" if auto_pad == "SAME_UPPER" else w.padded_as(auto_pad, x).sides
    return _native.conv(w.rank, x, weight, bias, w.strides, padding, w.dilations, group)


@operator("ConvTranspose", auto_pad=AUTO_PADS)
def conv_transpose(
    x: Tensor,
    weight: Weight,
    bias: Bias = None,
    *,
    auto_pad: str = "NOTSET",
    dilations: Ints | None = None,
    group: int = 1,
    kernel_shape: Ints | None = None,
    output_padding: Ints | None = None,
    output_shape: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = _Window.of(weight._shape[2:], strides, dilations, pads)
    sides, extras = [], []
    for axis, (span, stride) in enumerate(zip(w.spans, w.strides, strict=True)):
        extra = output_padding[axis] if output_padding else 0
        before, after = w.sides[axis]
        if output_shape or auto_pad.startswith("SAME"):
            excess = span + extra - stride
            if output_shape:
                excess += x.shape[2 + axis] * stride - output_shape[axis - w.rank]
            before, after = _halves(excess, auto_pad) if excess > 0 else (0, excess)
        sides.append((before, max(after - extra, 0)))
        extras.append(max(extra - after, 0))

    def run(bias: Tensor | None, extras: Ints) -> Tensor:
        return _native.conv_transpose(
            w.rank, x, weight, bias, w.strides, sides, extras, w.dilations, group
        )

    if all(extra < stride for extra, stride in zip(extras, w.strides, strict=True)):
        return run(bias, extras)
    y = _native.constant_pad(run(None, [0] * w.rank), [(0, extra) for extra in extras], 0)
    return y if bias is None else y + bias.reshape(-1, *[1] * w.rank)


@operator("MaxPool", auto_pad=AUTO_PADS)
def max_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    storage_order: int = 0,
    strides: Ints | None = None,
    context: Context,
) -> Any:
    w = _Window.of(kernel_shape, strides, dilations, pads).padded_as(auto_pad, x)
    ceils = w.roundings(ceil_mode, auto_pad, x)
    ceil, padding = ceils[0], w.even_padding(ceils)
    source, added = x if x.is_floating_point() else x.double(), [(0, 0)] * w.rank
    if padding is None:
        added, padding, ceil = w.rounded_sides(ceils), [0] * w.rank, False
        source = _native.constant_pad(source, added, -math.inf)
    y, winners = _native.max_pool(
        w.rank, source, w.kernel, w.strides, padding, w.dilations, ceil, any(context.outputs[1:])
    )
    if winners is None:
        return y.to(x.dtype)
    # ONNX counts through the whole input, where faltung counts within each padded plane.
    batch, channels, *sizes = x.shape
    places: Any = 0
    for axis in range(w.rank)[:: -1 if storage_order else 1]:
        own = winners // math.prod(source.shape[3 + axis :]) % source.shape[2 + axis]
        places = places * sizes[axis] + own - added[axis][0]
    planes = _ops.arange(batch * channels, device=x.device).reshape(batch, channels, *[1] * w.rank)
    return y.to(x.dtype), planes * math.prod(sizes) + places


@operator("AveragePool", auto_pad=AUTO_PADS)
def average_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    count_include_pad: int = 0,
    dilations: Ints | None = None,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = _Window.of(kernel_shape, strides, dilations, pads).padded_as(auto_pad, x)
    padding = w.even_padding(ceils := w.roundings(ceil_mode, auto_pad, x))
    if padding is not None and set(w.dilations) == {1}:
        return _native.avg_pool(
            w.rank, x, w.kernel, w.strides, padding, ceils[0], bool(count_include_pad), None
        )
    sides = w.rounded_sides(ceils)
    counted = _native.constant_pad(x.new_ones(1, 1, *x.shape[2:]), w.sides, count_include_pad)
    overhangs = [(0, more[1] - less[1]) for more, less in zip(sides, w.sides, strict=True)]
    return w.sums(x, sides) / w.sums(counted, overhangs)


@operator("LpPool", auto_pad=AUTO_PADS)
def lp_pool(
    x: Tensor,
    *,
    kernel_shape: Ints,
    auto_pad: str = "NOTSET",
    ceil_mode: int = 0,
    dilations: Ints | None = None,
    p: int = 2,
    pads: Ints | None = None,
    strides: Ints | None = None,
) -> Tensor:
    w = _Window.of(kernel_shape, strides, dilations, pads).padded_as(auto_pad, x)
    sums = w.sums(x.abs() ** p, w.rounded_sides(w.roundings(ceil_mode, auto_pad, x)))
    # The root has no finite slope at zero.
    return _ops.where(sums == 0, 0.0, _ops.where(sums == 0, 1.0, sums) ** (1 / p))


operator("GlobalAveragePool")(lambda x: _native.mean(x, range(2, x.ndim), True))
operator("GlobalMaxPool")(lambda x: _native.amax(x, range(2, x.ndim), True))
operator("GlobalLpPool")(lambda x, *, p=2: x.norm(p, list(range(2, x.ndim)), True))
