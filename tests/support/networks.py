"""Random networks that are ragged in every way, and large enough for plans to cut them."""

import math
from functools import partial

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

# Rounding would move a kink past some elements, so these have continuous derivatives.
SMOOTH = [ft.tanh, ft.sigmoid, F.silu, F.gelu, lambda x: F.relu(x) * ft.tanh(x), lambda x: 1 - x]
KINKED = [F.relu, F.relu, F.relu6, F.hardswish, F.leaky_relu]
WIDTHS = [1, 2, 3, 7, 8, 16, 17, 24, 32, 40, 64, 65, 96, 130]


class Network(nn.Module):
    """A random graph of layers, with an `example` of its input. It gives a tuple."""

    def __init__(self, seed, *, smooth, elements=200_000):
        super().__init__()
        ft.manual_seed(seed)
        self.rng, self.smooth, self.most = np.random.default_rng(seed), smooth, 3 * elements
        self.layers, self.steps = nn.ModuleList(), []
        self.example = self._input(elements)
        self.values = [self.example]
        blocks = [self._conv] * 5 + [self._activation] * 3 + [self._residual, self._cat] * 2
        blocks += [self._norm, self._norm, self._split, self._shuffle, self._excite]
        blocks += [self._bottleneck, self._dense, self._attention, self._other]
        with ft.no_grad():
            last = 0
            for _ in range(self.rng.integers(2, 9)):
                last = self._pick(blocks)(last)
        self.outputs = sorted({last, *self.rng.integers(last + 1, size=self._pick([0, 0, 1, 2]))})
        del self.values

    def forward(self, x):
        values = [x]
        for step, sources in self.steps:
            layer = self.layers[step] if isinstance(step, int) else step
            values.append(layer(*(values[source] for source in sources)))
        return tuple(values[output] for output in self.outputs)

    def _pick(self, choices):
        return choices[self.rng.integers(len(choices))]

    def _input(self, elements):
        batch, channels = self._pick([1, 1, 2, 3, 5, 16]), self._pick([*WIDTHS, 200, 256])
        pixels = max(int(elements * self.rng.uniform(0.05, 1)) // batch // max(channels, 12), 4)
        height = self._pick(
            [1, pixels, 3, *[max(1, round(self.rng.uniform(0.5, 2) * pixels**0.5))] * 5]
        )
        size = self._pick([(pixels,), *[(height, max(1, pixels // height))] * 3])
        if self._pick([False, True]):
            return ft.randn(batch, *size, channels).movedim(-1, 1)
        return ft.randn(batch, channels, *size)

    def _add(self, layer, *sources):
        """Adds a layer or a function, and returns the number of its value."""
        self.values.append(layer(*(self.values[source] for source in sources)))
        if isinstance(layer, nn.Module):
            self.layers.append(layer)
            layer = len(self.layers) - 1
        self.steps.append((layer, sources))
        return len(self.values) - 1

    def _width(self, x):
        pixels = self.values[x].numel() // self.values[x].shape[1]
        return self._pick([width for width in WIDTHS if width == 1 or width * pixels <= self.most])

    def _conv(self, x, outputs=None, keeps_size=False):
        batch, inputs, *size = self.values[x].shape
        kind = self._pick(["pointwise", "pointwise", "dense", "dense", "depthwise", "groups"])
        outputs = outputs or (inputs if kind == "depthwise" else self._width(x))
        groups = math.gcd(inputs, outputs, {"depthwise": 0, "groups": 12}.get(kind, 1))
        transposed = self._pick([False, False, False, True])
        while True:
            axes = [self._axis(n, kind == "pointwise", keeps_size, transposed) for n in size]
            *settings, sizes = zip(*axes, strict=True)
            pixels = math.prod(sizes)
            if min(sizes) > 0 and (
                pixels <= math.prod(size) or batch * outputs * pixels < self.most
            ):
                break
        layer = Conv(inputs, outputs, groups, transposed, self._pick([False, True]), *settings)
        return self._add(layer, x)

    def _axis(self, size, is_pointwise, keeps_size, transposed):
        """The kernel, stride, dilation and padding, and the size of the result."""
        kernel = 1 if is_pointwise else self._pick([1, 2, 3, 3, 3, 3, 4, 5])
        dilation = self._pick([1, 1, 1, 1, 2, 3])
        reach = (kernel - 1) * dilation
        if keeps_size or self._pick([False, True]):
            if not transposed:
                before = self._pick([reach // 2, reach // 2, reach, 0])
                return kernel, 1, dilation, (before, reach - before), size
            kernel -= reach % 2
            return kernel, 1, dilation, ((kernel - 1) * dilation // 2, 0), size
        stride = self._pick([1, 2, 2, 3])
        before, after = (self._pick([0, 0, reach // 2, reach, reach + 2]) for _ in range(2))
        if transposed:
            after %= max(stride, dilation)
            result = (size - 1) * stride + reach + 1 - 2 * before + after
        else:
            result = (size + before + after - reach - 1) // stride + 1
        return kernel, stride, dilation, (before, after), result

    def _activation(self, x):
        return self._add(self._pick(SMOOTH if self.smooth else SMOOTH + 2 * KINKED), x)

    def _norm(self, x):
        shape = self.values[x].shape
        if math.prod(shape) < 32 * shape[1]:
            return self._activation(x)
        kind = nn.BatchNorm1d if len(shape) == 3 else nn.BatchNorm2d
        layer = kind(shape[1], eps=0.01, affine=self._pick([False, True, True]))
        for parameter in layer.parameters():
            parameter.uniform_(0.5, 1.5)
        return self._activation(self._add(layer, x))

    def _branch(self, x, outputs):
        y = self._conv(x, outputs, keeps_size=True)
        return self._pick([self._activation, self._activation, self._norm, lambda y: y])(y)

    def _alike(self, x, first_axis):
        """Any value whose batch, and whose sizes from an axis on, are those of `x`."""
        shape = self.values[x].shape
        same = lambda y: (y.shape[0], y.shape[first_axis:]) == (shape[0], shape[first_axis:])  # noqa: E731
        return self._pick([index for index, value in enumerate(self.values) if same(value)])

    def _residual(self, x):
        y = self._conv(self._branch(x, self._width(x)), self.values[x].shape[1], keeps_size=True)
        return self._activation(self._add(ft.add, y, self._pick([x, self._alike(x, 1)])))

    def _bottleneck(self, x):
        shape, width = self.values[x].shape, max(self._width(x), self._width(x))
        kind = nn.Conv1d if len(shape) == 3 else nn.Conv2d
        x = self._pick([self._norm, self._activation])(self._add(kind(shape[1], width, 1), x))
        x = self._add(kind(width, width, 3, self._pick([1, 2]), 1, groups=width), x)
        return self._pick([self._excite, self._norm, self._activation])(x)

    def _cat(self, x):
        parts = [self._pick([x, self._alike(x, 2), self._branch(x, self._width(x))])]
        for _ in range(self.rng.integers(1, 3)):
            parts.append(self._branch(self._pick([x, parts[-1]]), self._pick(WIDTHS[:8])))
        return self._add(lambda *parts: ft.cat(parts, 1), *self.rng.permutation(parts))

    def _split(self, x):
        shape = self.values[x].shape
        axis = self._pick([1, 1, 1, 1, 0, 2, len(shape) - 1])
        if shape[axis] < 2:
            return self._conv(x)
        at = self._pick([shape[axis] // 2, int(self.rng.integers(1, shape[axis]))])
        first, second = (
            self._add(lambda x, i=i: x.split([at, shape[axis] - at], axis)[i], x) for i in range(2)
        )
        second = self._branch(second, self.values[second].shape[1])
        return self._add(lambda *parts: ft.cat(parts, axis), *self.rng.permutation([first, second]))

    def _shuffle(self, x):
        groups = math.gcd(self.values[x].shape[1], self._pick([2, 2, 12]))
        return self._add(lambda x: x.unflatten(1, (groups, -1)).transpose(1, 2).flatten(1, 2), x)

    def _excite(self, x):
        axes = tuple(range(2, self.values[x].dim()))
        means = self._add(partial(ft.mean, dim=axes, keepdim=True), x)
        gates = self._conv(means, self.values[x].shape[1], keeps_size=True)
        return self._add(lambda x, gates: x * gates.sigmoid(), x, gates)

    def _dense(self, x):
        channels, width = self.values[x].shape[1], self._width(x)
        x = self._add(lambda x: x.movedim(1, -1), x)
        if channels > 3:
            x = self._add(nn.LayerNorm(channels, 0.01, self._pick([False, True])), x)
        x = self._activation(self._add(nn.Linear(channels, width), x))
        x = self._add(nn.Linear(width, channels, self._pick([False, True])), x)
        return self._add(lambda x: x.movedim(-1, 1), x)

    def _attention(self, x):
        shape = self.values[x].shape
        heads, step = math.gcd(shape[1], self._pick([1, 2, 4])), math.prod(shape[2:]) // 40 + 1

        def attend(queries, keys):
            q, k = (y.flatten(2).unflatten(1, (heads, -1)).transpose(2, 3) for y in (queries, keys))
            k = k[:, :, ::step]
            mixed = (q @ k.transpose(2, 3) / shape[1]).softmax(-1) @ k
            return mixed.transpose(2, 3).reshape(shape)

        return self._add(attend, self._conv(x, shape[1], keeps_size=True), x)

    def _other(self, x):
        shape = self.values[x].shape
        pool = F.avg_pool1d if len(shape) == 3 else F.avg_pool2d
        choices = [
            lambda x: x.softmax(1),
            lambda x: x.log_softmax(1),
            lambda x: x.transpose(2, -1),
            lambda x: x.contiguous(),
            lambda x: x[..., ::2],
            lambda x: x[:, :, shape[2] // 3 :],
            lambda x: x[:, ::2],
            lambda x: x - x.mean((0, *range(2, x.dim())), keepdim=True),
            lambda x: x + x.mean(2, keepdim=True),
            lambda x: x * x[:, :1].tanh(),
            lambda x: x[:, :, :1].expand(shape).clone(),
            lambda x: x.flatten()[x.numel() // 2].where(x > -1e9, x) + x,
            lambda x: F.pad(x, (1, 2)),
            lambda x: pool(x, 3, 1, 1),
        ]
        return self._add(self._pick(choices), x)


class Conv(nn.Module):
    """`padding` has both sides of each axis, or if `transposed` the padding and output padding."""

    def __init__(
        self, inputs, outputs, groups, transposed, bias, kernel, stride, dilation, padding
    ):
        super().__init__()
        shape = (inputs, outputs // groups) if transposed else (outputs, inputs // groups)
        scale = (math.prod(kernel) * inputs / groups) ** -0.5
        self.weight = nn.Parameter(scale * ft.randn(*shape, *kernel))
        self.bias = nn.Parameter(ft.randn(outputs) / 4) if bias else None
        options = {"stride": stride, "dilation": dilation, "groups": groups, "padding": padding}
        if transposed:
            options["padding"], options["output_padding"] = zip(*padding, strict=True)
        name = f"conv{'_transpose' * transposed}{len(kernel)}d"
        self.convolve = partial(getattr(F, name), **options)

    def forward(self, x):
        return self.convolve(x, self.weight, self.bias)
