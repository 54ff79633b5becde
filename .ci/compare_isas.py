"""Runs every family of CPU kernels with AVX-512, and compares with AVX2, which the suite checks.

It is small enough for an emulator. If `.ci/avx512` finds a kernel that is never entered, add a call
here. Sizes are odd, so that loops run both their whole vectors and their tails.
"""

import itertools
import re
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import _native, nn

FORMULAS = Path(__file__).parents[1] / "rust/src/backend/pointwise.rs"
COMPOSITES = Path(__file__).parents[1] / "rust/src/cpu/composites.rs"
DTYPES = [ft.bool, ft.uint8, ft.int64, ft.bfloat16, ft.float32, ft.float64]
# The suite's bound for float32, as a share of the largest value (or of 1, if that is more).
ROUNDING = 2e-5
EXACT = 0.0

Results = Iterator[tuple[str, ft.Tensor]]


def noise(*shape: int) -> ft.Tensor:
    """The same values on either instruction set."""
    return ft.tensor(np.random.default_rng(int(ft.randint(2**31, ()))).normal(size=shape)).float()


def images(batch: int, channels: int, height: int, width: int) -> ft.Tensor:
    return noise(batch, height, width, channels).permute(0, 3, 1, 2)


def both_passes(name: str, op: Callable[..., ft.Tensor], *inputs: ft.Tensor) -> Results:
    leaves = [x.detach().requires_grad_() for x in inputs]
    output = op(*leaves)
    yield name, output
    if isinstance(op, nn.Module):
        leaves += op.parameters()
    for index, gradient in enumerate(ft.autograd.grad(output, leaves, noise(*output.shape))):
        yield f"{name}, gradient {index}", gradient


def formula_rows() -> dict[str, tuple[str, int]]:
    """By its variant in Rust, the name of each formula for floats, and its number of operands."""
    rows = re.findall(r"(?:Number|Test|Float) (\w+): (\w+)\((.*?)\) =", FORMULAS.read_text())
    return {variant: (name, operands.count(",") + 1) for variant, name, operands in rows}


def formulas() -> Results:
    values = noise(4, 211) * 3
    values[:, ::13] = values[0, ::13].round()
    values[0, 1:6] = ft.tensor([0.0, 1e30, np.inf, -np.inf, np.nan])
    values[:2, 100:140] = values[:2, 100:140].sigmoid()
    for name, count in formula_rows().values():
        first, *others = values[:count]
        yield name, _native.Pointwise(name)(first > 0 if name == "where" else first, *others)


def composites() -> Results:
    rows, values = formula_rows(), noise(8, 8207).unbind()

    @ft.compile
    def chain(first: str, later: list[tuple[str, str]]) -> ft.Tensor:
        unused, (name, count) = iter(values), rows[first]
        result = _native.Pointwise(name)(*itertools.islice(unused, count))
        for variant, place in later:
            name, count = rows[variant]
            op = _native.Pointwise(name)
            result = op(*[result if at == int(place) else next(unused) for at in range(count)])
        return result

    for name, first, later in re.findall(r"(\w+): (\w+)( => .*);", COMPOSITES.read_text()):
        yield name, chain(first, re.findall(r"(\w+)\[(\d)\]", later))


def copies() -> Results:
    values = (noise(211) * 40).abs().clamp(max=255) * (noise(211) > -1)
    for dtype in DTYPES:
        yield f"to {dtype}", values.to(dtype)
        yield f"from {dtype}", values.to(dtype).float()
        for shape in [(2, 211), (3, 211), (211, 2), (211, 3), (37, 43)]:
            yield f"transposed {shape} {dtype}", (noise(*shape).abs() * 9).to(dtype).T.contiguous()


def random_numbers() -> Results:
    yield "rand", ft.rand(1001)
    yield "randn", ft.randn(1001)
    yield "dropout", F.dropout(noise(1001), 0.3)


def reductions() -> Results:
    x = 1 + noise(77, 83) / 20
    for op, dim in itertools.product([ft.sum, ft.prod, ft.amax, ft.amin, ft.norm, ft.var], [0, 1]):
        yield f"{op.__name__} over {dim}", op(x, dim=dim)


def softmaxes() -> Results:
    for op, length in itertools.product([F.softmax, F.log_softmax], [3, 10, 17, 32, 101]):
        yield from both_passes(f"{op.__name__} of {length}", partial(op, dim=1), noise(37, length))


def pools() -> Results:
    ops = {
        "max": partial(F.max_pool2d, kernel_size=3, stride=2, padding=1),
        "max with indices": lambda x: F.max_pool2d(x, 2, return_indices=True)[0],
        "average": partial(F.avg_pool2d, kernel_size=3, stride=2, padding=1),
    }
    for (name, op), channels in itertools.product(ops.items(), [3, 13, 37]):
        x = images(2, channels, 5, 15)
        yield f"{name} of {channels} without gradients", op(x)
        yield from both_passes(f"{name} of {channels}", op, x)


def resampling() -> Results:
    for mode, channels in itertools.product(["nearest", "bilinear", "bicubic"], [3, 37]):
        op = partial(F.interpolate, size=(11, 8), mode=mode)
        yield from both_passes(f"{mode} of {channels}", op, images(2, channels, 7, 5))
        op = partial(F.grid_sample, mode=mode, padding_mode="reflection")
        inputs = images(2, channels, 7, 5), noise(2, 9, 11, 2)
        yield from both_passes(f"{mode} grid of {channels}", op, *inputs)


def norms() -> Results:
    x = images(3, 38, 5, 7)
    layers = [nn.BatchNorm2d(38), nn.BatchNorm2d(38).eval(), nn.GroupNorm(2, 38)]
    for index, layer in enumerate([*layers, nn.LocalResponseNorm(5)]):
        yield from both_passes(f"{index}: {layer}", layer, x)
    yield from both_passes("layer norm", nn.LayerNorm(83), noise(7, 83))
    yield from both_passes("weight norm", _native.weight_norm, noise(7, 83), noise(7, 1))
    yield from both_passes("residual", lambda x, skip: F.relu(layers[0](x) + skip), x, x.flip(0))


def optimizers() -> Results:
    sgd = partial(ft.optim.SGD, lr=0.1, momentum=0.9, weight_decay=0.1)
    for make in [
        sgd,
        partial(ft.optim.Adam, lr=0.1),
        partial(ft.optim.AdamW, lr=0.1, amsgrad=True),
    ]:
        parameter = noise(211).requires_grad_()
        optimizer = make([parameter])
        for _ in range(3):
            parameter.grad = noise(211)
            optimizer.step()
        yield type(optimizer).__name__, parameter


def products() -> Results:
    narrow = [(13, columns) for columns in (1, 7, 11, 19, 35)]
    for rows, columns in [*((rows, 83) for rows in range(1, 8)), *narrow]:
        yield from both_passes(
            f"{rows} by {columns}", ft.matmul, noise(rows, 37), noise(37, columns)
        )


def recurrences() -> Results:
    layers = [nn.LSTM(5, 19), nn.LSTM(5, 70, proj_size=21), nn.GRU(5, 19)]
    layers += [nn.RNN(5, 19), nn.RNN(5, 37, nonlinearity="relu")]
    for layer, batch in itertools.product(layers, [1, 2, 7]):
        x = noise(4, batch, 5).requires_grad_()
        output = layer(x)[0]
        gradients = ft.autograd.grad(output, [x, *layer.parameters()], noise(*output.shape))
        for index, result in enumerate([output, *gradients]):
            yield f"{layer} on {batch}, result {index}", result
    targets = ft.randint(1, 5, (2, 9))
    loss = partial(F.ctc_loss, targets=targets, input_lengths=[23, 19], target_lengths=[9, 4])
    yield from both_passes("CTC", loss, noise(23, 2, 5).log_softmax(2))


def convolutions() -> Results:
    layers = [
        ("gemm", nn.Conv2d(19, 70, 1)),
        ("gemm", nn.Conv2d(5, 19, 3, stride=2, padding=1)),
        ("thin", nn.Conv2d(19, 3, 3, padding=1)),
        ("toeplitz", nn.Conv2d(1, 2, (1, 7))),
        ("winograd", nn.Conv2d(17, 19, 3, padding=1)),
        ("winograd", nn.Conv2d(17, 19, 5, padding=2)),
        ("depthwise", nn.Conv2d(20, 20, 3, padding=1, groups=10)),
        *(
            ("depthwise", nn.Conv2d(19, 19, kernel, stride, padding=1, groups=19))
            for kernel, stride in itertools.product([2, 3, 7], [1, 2])
        ),
    ]
    for algorithm, layer in layers:
        with ft.conv_algorithm(algorithm):
            yield from both_passes(
                f"{algorithm} {layer}", layer, images(2, layer.in_channels, 9, 23)
            )


class Block(nn.Module):
    """Has chains, statistics, a residual and a softmax for plans to fuse."""

    def __init__(self) -> None:
        super().__init__()
        self.expand = nn.Sequential(nn.Conv2d(19, 35, 1, bias=False), nn.BatchNorm2d(35), nn.SiLU())
        self.mix = nn.Sequential(nn.Conv2d(35, 35, 3, padding=1, groups=35), nn.GELU())
        self.project = nn.Conv2d(35, 19, 1)

    def forward(self, x: ft.Tensor) -> ft.Tensor:
        y = self.mix(self.expand(x))
        y = F.relu(self.project(y * y.mean((2, 3), keepdim=True).sigmoid()) + x)
        return F.layer_norm(y.permute(0, 2, 3, 1), (19,)).softmax(-1)


def plans() -> Results:
    block, x = Block(), images(2, 19, 21, 23)
    yield from both_passes("compiled", ft.compile(block), x)
    yield "frozen", ft.freeze(block.eval(), x)(x)
    with ft.conv_algorithm("winograd"):
        rectified = nn.Sequential(nn.Conv2d(19, 19, 3), nn.ReLU()).eval()
        yield "frozen with an epilogue", ft.freeze(rectified, x)(x)
    for activation in [nn.SiLU(), nn.GELU(), nn.Hardswish()]:
        activated = nn.Sequential(nn.Conv2d(19, 19, 1), activation).eval()
        yield f"frozen with {activation}", ft.freeze(activated, x)(x)


def streams() -> Results:
    def streamed(model: Callable[..., ft.Tensor], x: ft.Tensor) -> ft.Tensor:
        stream = ft.stream(model, x, dim=2)
        return ft.cat([stream(chunk) for chunk in x.split([1, 3, 19], 2)], -1)

    layers = [nn.Conv1d(19, width, 3) for width in (1, 13, 19, 37, 83)]
    for layer in [*layers, nn.Conv1d(19, 19, 3, groups=19)]:
        yield str(layer), streamed(layer, noise(1, 19, 23))
    x = 1 + noise(37, 43, 23) / 20
    for op, dim in itertools.product([ft.sum, ft.prod, ft.amax, ft.amin, ft.norm], [0, 1]):
        yield f"{op.__name__} over {dim}", streamed(partial(op, dim=dim), x)


def run(family: Callable[[], Results], isa: str) -> list[tuple[str, np.ndarray]]:
    _native.set_isa(isa)
    ft.manual_seed(0)
    return [(name, result.detach().double().numpy()) for name, result in family()]


def compare(family: Callable[[], Results], tolerance: float) -> None:
    pairs = list(zip(run(family, "avx512"), run(family, "avx2"), strict=True))
    for (name, actual), (_, expected) in pairs:
        scale = np.abs(expected[np.isfinite(expected)]).max(initial=1)
        np.testing.assert_allclose(actual, expected, rtol=0, atol=tolerance * scale, err_msg=name)
    print(f"{family.__name__}: {len(pairs)} results agree", flush=True)


if __name__ == "__main__":
    for family in [formulas, composites, copies, random_numbers]:
        compare(family, EXACT)
    for family in [reductions, softmaxes, pools, resampling, norms, optimizers]:
        compare(family, ROUNDING)
    for family in [products, recurrences, convolutions, plans, streams]:
        compare(family, ROUNDING)
