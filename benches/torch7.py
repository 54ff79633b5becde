"""What Torch7's ways cost over the usual ones, and deepnet's stages beside PyTorch.

The groups are `layers`, `protocol`, `local` and `norm`; the last two need PyTorch.
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import harness
from harness import Library, Work, noise

# Batch, input channels, output channels, side or length, kernel.
TEMPORAL = [(16, 80, 256, 500, 3), (32, 64, 64, 200, 7), (32, 12, 64, 100, 5)]
SPATIAL = [(16, 64, 64, 32, 3), (32, 3, 32, 32, 5), (8, 128, 128, 14, 3)]
# The same, then stride and padding. The first two are cuda-convnet's, for CIFAR-10.
LOCAL = [
    (128, 64, 64, 6, 3, 1, 1),
    (128, 64, 32, 6, 3, 1, 1),
    (32, 16, 16, 25, 7, 2, 0),
    (64, 3, 16, 32, 5, 1, 0),
    (16, 32, 32, 16, 3, 1, 1),
    (1, 32, 32, 16, 3, 1, 1),
]
# Batch, channels, side.
NORM = [(16, 96, 55), (64, 64, 16)]

Call = Callable[[], object]
Pair = tuple[str, Call, Call]


def training(forward: Callable[[Any], Any], x: Any, leaves: list[Any], lib: Library) -> Work:
    """Forward and backward. It gives the gradients of the input and of `leaves`."""
    grad = lib.tensor(noise(*forward(x).shape, seed=1))
    if grad.ndim == 3 and x.is_contiguous():  # frames of features
        grad = grad.contiguous()
    return lambda: lib.module.autograd.grad(forward(x), [x, *leaves], grad)


def layer_pairs(lib: Library) -> Iterator[Pair]:
    nn = lib.module.nn
    cases = []
    for batch, inputs, outputs, size, k in TEMPORAL:
        x = lib.tensor(noise(batch, inputs, size))
        layer, twin = nn.TemporalConvolution(inputs, outputs, k), nn.Conv1d(inputs, outputs, k)
        cases.append((layer, x.mT, twin, x, k))
    for batch, inputs, outputs, size, k in SPATIAL:
        x = lib.tensor(noise(batch, inputs, size, size))
        for cls in nn.SpatialConvolutionFast, nn.SpatialConvolution:
            cases.append((cls(inputs, outputs, k, k), x, nn.Conv2d(inputs, outputs, k), x, k))
    for layer, input, twin, x, k in cases:
        name = f"{type(layer).__name__} {'x'.join(map(str, x.shape))} k{k}"
        sides = [
            (m.to(lib.device), t.detach().requires_grad_()) for m, t in [(layer, input), (twin, x)]
        ]
        first, second = (lib.module.no_grad(partial(m, t)) for m, t in sides)
        yield f"{name} forward", first, second
        first, second = (training(m, t, list(m.parameters()), lib) for m, t in sides)
        yield f"{name} training", first, second


def protocol_pairs(lib: Library) -> Iterator[Pair]:
    nn = lib.module.nn
    series = nn.Sequential(
        *(nn.TemporalConvolution(40, 64, 5), nn.ReLU(), nn.TemporalMaxPooling(2)),
        *(nn.TemporalConvolution(64, 64, 5), nn.ReLU(), nn.TemporalMaxPooling(2)),
        *(nn.Flatten(), nn.Linear(29 * 64, 10)),
    )
    images = nn.Sequential(
        *(nn.SpatialConvolution(3, 32, 5, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.SpatialConvolution(32, 64, 5, 5), nn.ReLU(), nn.MaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(25 * 64, 10)),
    )
    for name, net, shape in ("series", series, (32, 128, 40)), ("images", images, (32, 3, 32, 32)):
        x = lib.module.tensor(noise(*shape), device=lib.device)
        yield from steps(name, net.to(lib.device), x, lib)


def steps(name: str, net: Any, x: Any, lib: Library) -> Iterator[Pair]:
    """Steps of plain SGD. The input's gradient, which `backward` returns, costs nothing unread."""
    target = lib.module.arange(len(x), device=lib.device) % 10
    loss, optimizer = lib.module.nn.CrossEntropyLoss(), lib.module.optim.SGD(net.parameters(), 1e-5)

    def explicit(reads_input_gradient: bool) -> None:
        net.zero_grad_parameters()
        loss.update_output(net.update_output(x), target)
        grad_input = net.backward(x, loss.backward(net.output, target))
        net.update_parameters(1e-5)
        if reads_input_gradient:
            grad_input.sum()

    def usual(reads_input_gradient: bool) -> None:
        optimizer.zero_grad()
        input = x.detach().requires_grad_(reads_input_gradient)
        loss(net(input), target).backward()
        optimizer.step()
        if reads_input_gradient:
            input.grad.sum()

    yield f"{name} step", partial(explicit, False), partial(usual, False)
    yield f"{name} step with the input's gradient", partial(explicit, True), partial(usual, True)


def compare(pair: Pair, turns: int, lib: Library) -> None:
    """Calls the two in turn, and prints the medians of their times and of their ratio."""
    name, *calls = pair
    times: list[list[float]] = [[], []]
    for _ in range(5 * turns):
        for call, seen in zip(calls, times, strict=True):
            call()  # so that it finds its own data in the caches
            lib.wait()
            start = time.perf_counter()
            call()
            lib.wait()
            seen.append(time.perf_counter() - start)
    ours, usual = (1e3 * statistics.median(seen) for seen in times)
    ratio = statistics.median(a / b for a, b in zip(*times, strict=True))
    print(f"{name:<52} Torch7's way {ours:8.3f} ms   usual {usual:8.3f} ms {ratio - 1:+7.1%}")


def local(sizes: tuple[int, ...], lib: Library) -> Work:
    batch, inputs, outputs, side, k, stride, padding = sizes
    n, F = (side + 2 * padding - k) // stride + 1, lib.module.nn.functional
    x = lib.tensor(noise(batch, inputs, side, side)).requires_grad_()
    weight = lib.module.tensor(noise(n, n, outputs, inputs, k, k), device=lib.device)
    weight.requires_grad_()

    def forward(x: Any) -> Any:
        if not lib.is_peer:
            return F.local_conv2d(x, weight, None, stride, padding)
        columns = F.unfold(x, k, padding=padding, stride=stride)
        output = lib.module.einsum("nkp,pok->nop", columns, weight.view(n * n, outputs, -1))
        return output.unflatten(2, (n, n))

    return training(forward, x, [weight], lib)


def norm(sizes: tuple[int, ...], cross_map: bool, lib: Library) -> Work:
    F = lib.module.nn.functional

    def forward(x: Any) -> Any:
        if cross_map:
            return F.local_response_norm(x, 5, 0.1)
        if not lib.is_peer:
            return F.response_norm(x, 3, 0.1)
        return x * (1 + 0.1 * F.avg_pool2d(x * x, 3, 1, 1, divisor_override=1)) ** -0.75

    return training(forward, lib.tensor(noise(*sizes, sizes[-1])).requires_grad_(), [], lib)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    if not args.worker:
        import faltung

        faltung.set_num_threads(args.threads or faltung.get_num_threads())
        lib = Library(faltung, args.device, channels_last=True)
        for group, pairs in ("layers", layer_pairs), ("protocol", protocol_pairs):
            for pair in pairs(lib) if harness.is_chosen(group, args) else ():
                compare(pair, args.turns, lib)

    cases: dict[str, harness.Case] = {}
    for sizes in LOCAL:
        cases["local n{} {}>{} {}px k{} s{} p{}".format(*sizes)] = partial(local, sizes)
    for sizes, form in ((sizes, form) for sizes in NORM for form in ("within", "across")):
        cases["norm {} n{} c{} {}px".format(form, *sizes)] = partial(norm, sizes, form == "across")
    if args.worker or any(harness.is_chosen(name, args) for name in cases):
        timings = harness.report(harness.run(cases, args))
        if filters := [timing for timing in timings if timing.name.startswith("local")]:
            print(f"local filters, forward plus backward: {harness.summary(filters)}")


if __name__ == "__main__":
    main()
