"""Every family of CPU kernels on ragged shapes, for a memory checker to watch."""

import random
import zlib

import faltung as ft
import faltung.nn.functional as F
from faltung import _native, nn
from hard_use.limits import attempting

ALGORITHMS = ["auto", "direct", "gemm", "depthwise", "thin", "winograd", "toeplitz"]
# Around the widths of vectors, tiles and chunks.
CHANNELS = [1, 1, 2, 3, 5, 7, 8, 9, 15, 16, 17, 33, 65]


class Cases:
    """Each public method runs one random case, and returns its results."""

    def __init__(self, seed):
        self._random = random.Random(seed)
        self._pick, self._between = self._random.choice, self._random.randint
        self._dtype = self._pick([ft.float32] * 4 + [ft.float64])

    def _leaf(self, *shape):
        """Its axes lie in memory in any order, and its last element is its storage's last."""
        order = self._random.sample(range(len(shape)), len(shape))
        if self._between(0, 1):
            order = [0, *range(2, len(shape)), 1][: len(shape)]
        values = ft.randn([shape[axis] for axis in order], dtype=self._dtype)
        return values.permute([order.index(axis) for axis in range(len(shape))]).requires_grad_()

    def _images(self, least=1):
        sizes = self._between(least, least + 8), self._between(least, least + 18)
        return self._leaf(self._between(1, 3), self._pick(CHANNELS), *sizes)

    def _conv_layer(self, algorithm):
        """A layer that suits the algorithm, and an input for it."""
        rank, groups = self._pick([1, 2]), self._pick([1, 1, 1, 2, 3])
        inputs, outputs = self._pick(CHANNELS), self._pick(CHANNELS)
        kernel = [self._pick([1, 2, 3, 3, 3, 4, 5, 7]) for _ in range(rank)]
        if algorithm == "depthwise":
            groups, (inputs, outputs) = inputs, self._pick([(1, 1), (1, 1), (1, 2), (2, 2), (3, 2)])
        elif algorithm == "thin":
            groups, (inputs, outputs) = 1, self._random.sample([inputs, self._between(1, 3)], 2)
        elif algorithm == "toeplitz":
            inputs, outputs, kernel[-1] = self._between(1, 3), outputs % 9 + 1, self._between(4, 40)
        stride, dilation = ([self._pick([1, 1, 1, 2, 3]) for _ in kernel] for _ in range(2))
        padding = [(self._between(0, k), self._between(0, k)) for k in kernel]
        spare = self._pick([3, 12, 40 if inputs * outputs < 100 else 20]) ** (3 - rank) // 2
        sizes = [(k - 1) * d + self._between(1, spare + 1) for k, d in zip(kernel, dilation)]  # noqa: B905
        kind = [nn.Conv1d, nn.Conv2d][rank - 1]
        if self._between(0, 3) == 0:
            kind, padding = [nn.ConvTranspose1d, nn.ConvTranspose2d][rank - 1], 0
        options = {"dilation": dilation, "groups": groups, "bias": self._pick([True, False])}
        layer = kind(groups * inputs, groups * outputs, kernel, stride, padding, **options)
        return layer.to(self._dtype), self._leaf(self._between(1, 2), groups * inputs, *sizes)

    def convolutions(self):
        results = []
        for algorithm in ALGORITHMS:
            layer, x = self._conv_layer(algorithm)
            with ft.conv_algorithm(algorithm):
                results += _with_gradients(layer(x), x, *layer.parameters())
        return results

    def frozen(self):
        layer, x = self._conv_layer(algorithm := self._pick(ALGORITHMS))
        skip, x = ft.randn_like(layer(x)), x.detach()
        with ft.conv_algorithm(algorithm):
            model = ft.freeze(lambda x, skip: F.relu6(layer(x) + skip), (x, skip))
            return [model(x, skip)]

    def streamed(self):
        a, b = self._pick(CHANNELS), self._pick(CHANNELS)
        layers = nn.Conv1d(a, b, 3, dilation=2), nn.Tanh(), nn.Conv1d(b, b, 4, groups=b)
        model = nn.Sequential(*layers, nn.MaxPool1d(2), nn.ConvTranspose1d(b, a, 3, 2))
        stream = ft.stream(model, ft.randn(1, a, 40))
        return [*(stream(ft.randn(1, a, self._between(5, 30))) for _ in range(4)), stream.flush()]

    def products(self):
        batch, (m, k, n) = self._between(1, 2), (self._pick([*CHANNELS, 390]) for _ in range(3))
        a, b, w, bias = (
            self._leaf(batch, m, k),
            self._leaf(batch, k, n),
            self._leaf(n, k),
            self._leaf(n),
        )
        return _with_gradients(a @ b + F.linear(a, w, bias), a, b, w, bias)

    def recurrences(self):
        results, units = [], self._pick(CHANNELS) + 1
        layers = nn.RNN(2, units), nn.GRU(2, units), nn.LSTM(2, units, bidirectional=True)
        for layer in *layers, nn.LSTM(2, units, proj_size=self._between(1, units - 1)):
            x = self._leaf(self._between(1, 3), self._pick([1, 2, 3, 7]), 2)
            results += _with_gradients(layer.to(self._dtype)(x)[0], x, *layer.parameters())
        return results

    def local(self):
        (n, c, o), k, stride = (self._pick(CHANNELS[:-2]) for _ in range(3)), 3, self._between(1, 2)
        x, side = self._leaf(n, c, 4, 4), 3 // stride + 1
        weight, bias = self._leaf(side, side, o, c, k, k), self._leaf(o, side, side)
        return _with_gradients(F.local_conv2d(x, weight, bias, stride, 1), x, weight, bias)

    def pools(self):
        x, k, stride = self._images(5), self._between(2, 3), self._between(1, 3)
        pad, ceil, size = self._between(0, 1), self._pick([True, False]), self._between(1, 7)
        outputs = [
            F.max_pool2d(x, k, stride, pad, self._between(1, 2), ceil),
            F.max_pool2d(x.relu(), k, return_indices=True)[0],
            F.avg_pool2d(x, k, stride, pad, ceil),
            F.adaptive_avg_pool2d(x, size),
            F.adaptive_max_pool2d(x, size),
            F.prob_max_pool2d(x, k, stride),
        ]
        return [result for y in outputs for result in _with_gradients(y, x)]

    def norms(self):
        x = self._images(2)
        norm, size = nn.BatchNorm2d(x.size(1), dtype=self._dtype), self._between(1, 5)
        count = self._pick([n for n in CHANNELS if x.size(1) % n == 0])
        groups = nn.GroupNorm(count, x.size(1), dtype=self._dtype)
        last = nn.LayerNorm(x.shape[self._between(1, 3) :], dtype=self._dtype)
        outputs = [
            *(norm(x), norm(x).relu(), F.relu6(norm(x) + x), norm.eval()(x)),
            *(groups(x), last(x), F.instance_norm(x)),
            *(F.response_norm(x, size), F.local_response_norm(x, size)),
            F.response_norm(x, size, cross_map=True, blocked=True),
            *(x.softmax(self._between(0, 3)), x.log_softmax(self._between(0, 3))),
            F.cross_entropy(x, ft.randint(x.size(1), x[:, 0].shape)),
        ]
        return [result for y in outputs for result in _with_gradients(y, x)]

    def elements(self):
        x = self._images()
        row, dim = self._leaf(x.size(3)), self._between(0, 3)
        outputs = [
            *(
                x * row,
                x.tanh(),
                F.gelu(x),
                F.glu(ft.cat([x, x], 1), 1),
                x.topk(1, dim, False)[0],
                x.exp(),
                x.contiguous(),
                x[..., ::2].double(),
            ),
            *(x.sum(dim), x.mean((0, 2, 3)), x.amax(dim), x.var(), x.norm(2, dim), x.cumsum(dim)),
            *(x.sort(dim)[0], x.max(dim)[0], x.flip(dim), ft.cat([x, x], dim), F.dropout(x, 0.3)),
            x.index_select(dim, ft.randint(x.size(dim), (5,))),
        ]
        others = [
            x.byte() + 1,
            x.bfloat16() * 2,
            (x > 0).any(dim),
            x.long().sum(dim),
            x.nonzero(),
            ft.rand_like(x),
        ]
        return [*others, *(result for y in outputs for result in _with_gradients(y, x))]

    def resampling(self):
        x, size = self._images(3), (self._between(1, 12), self._between(1, 25))
        sides = [self._between(0, 2) for _ in range(4)]
        outputs = [
            *(F.interpolate(x, size, mode=mode) for mode in ("nearest", "bilinear", "bicubic")),
            *(F.interpolate(x, scale_factor=2), F.interpolate(x[:, :, 0], size[1], mode="linear")),
            *(F.pad(x, sides, mode) for mode in ("constant", "reflect", "replicate", "circular")),
        ]
        return [result for y in outputs for result in _with_gradients(y, x)]

    def steps(self):
        weights = [self._images(), self._leaf(self._pick(CHANNELS))]
        for weight in weights:
            weight.grad = ft.randn_like(weight)
        sgd, adam = ft.optim.SGD(weights, momentum=0.9), ft.optim.Adam(weights, amsgrad=True)
        sgd.step(), sgd.step(), adam.step()
        return weights


def _with_gradients(y, *inputs):
    return [y, *ft.autograd.grad(y, inputs, ft.randn_like(y))]


def run(seeds):
    """Prints a checksum for each case, which shows if it depends on bytes that nobody wrote."""
    isas = _native.available_isas()
    for seed in range(seeds):
        isa = isas[seed % len(isas)] if seed % 2 else isas[0]
        _native.set_isa(isa)
        ft.set_num_threads(3 if seed % 4 == 3 else 1)
        for family in [name for name in vars(Cases) if not name.startswith("_")]:
            attempting(f"Cases({seed}).{family}() on {isa}", 600)
            ft.manual_seed(seed)
            results = getattr(Cases(seed), family)()
            values = b"".join(result.double().numpy(force=True).tobytes() for result in results)
            print(zlib.crc32(values), flush=True)
