"""How time and memory grow when one size is ten times as large. Linux only.

Each size runs in a process of its own. The memory is the first call's peak, above that before the
model and its input were made. The time is the better of two turns after that. A turn at the usual
size has ten calls, so that both sizes meet as much noise.
"""

import copy
import io
import json
import subprocess
import sys
import tempfile
import timeit
from collections.abc import Callable
from functools import partial
from pathlib import Path

import harness
import networks

import faltung as ft
from faltung import nn

Work = Callable[[], object]
FACTOR = 10
TURNS = 2


def deep_net(depth: int) -> nn.Module:
    def block() -> nn.Module:
        return nn.Sequential(nn.Conv1d(32, 32, 3, padding="causal"), nn.BatchNorm1d(32), nn.ReLU())

    return nn.Sequential(*(block() for _ in range(depth)))


def step(model: nn.Module, *shape: int) -> Work:
    x, optimizer = ft.randn(shape), ft.optim.Adam(model.parameters())

    def work() -> None:
        optimizer.zero_grad()
        model(x).square().mean().backward()
        optimizer.step()

    return work


def deployed(deploy: Callable[..., Callable[[ft.Tensor], object]], length: int) -> Work:
    return partial(deploy(deep_net(8), ft.randn(1, 32, 64)), ft.randn(1, 32, length))


def bookkeeping(depth: int) -> None:
    model = deep_net(depth)
    copy.deepcopy(model).load_state_dict(model.state_dict())
    ft.save(model.double(), file := io.BytesIO())
    ft.load(io.BytesIO(file.getvalue()))


def checkpoint(tensors: int, elements: int) -> Work:
    state = {f"layer{number}.weight": ft.randn(elements) for number in range(tensors)}

    def work() -> None:
        with tempfile.TemporaryDirectory() as folder:
            ft.save(state, path := Path(folder) / "checkpoint")
            ft.load(path)

    return work


# The usual size, and the work for any size.
CASES: dict[str, tuple[int, Callable[[int], Work]]] = {
    "step: batch": (64, lambda n: step(networks.small_image_net(ft), n, 1, 28, 28)),
    "step: length": (16_000, lambda n: step(deep_net(8), 1, 32, n)),
    "step: depth": (50, lambda n: step(deep_net(n), 4, 32, 256)),
    "frozen: length": (16_000, partial(deployed, ft.freeze)),
    "stream: length": (16_000, partial(deployed, ft.stream)),
    "freezing: depth": (20, lambda n: partial(ft.freeze, deep_net(n), ft.randn(1, 32, 64))),
    "streaming: depth": (20, lambda n: partial(ft.stream, deep_net(n), ft.randn(1, 32, 64))),
    "build, copy, save, load: depth": (50, lambda n: partial(bookkeeping, n)),
    "checkpoint: megabytes": (45, lambda n: checkpoint(100, 2500 * n)),
    "checkpoint: tensors": (500, lambda n: checkpoint(n, 1000)),
}


def resident(field: str) -> float:
    """In MiB."""
    return int(Path("/proc/self/status").read_text().partition(f"{field}:")[2].split()[0]) / 1024


def measure(name: str, size: int, calls: int) -> tuple[float, float]:
    """Seconds per call, and MiB."""
    # What is imported or started on first use does not count.
    bookkeeping(1)
    deployed(ft.freeze, 64)()
    before, work = resident("VmRSS"), CASES[name][1](size)
    work()
    memory = resident("VmHWM") - before
    return min(timeit.repeat(work, number=calls, repeat=TURNS)) / calls, memory


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    if args.worker:
        ft.set_num_threads(args.threads or ft.get_num_threads())
        return print(json.dumps(measure(*json.loads(args.worker))))

    def ask(*request: object) -> list[float]:
        command = [sys.executable, __file__, *sys.argv[1:], "--worker", json.dumps(request)]
        return list(json.loads(subprocess.check_output(command)))

    for name, (size, _) in CASES.items():
        if harness.is_chosen(name, args):
            (time, memory), (long, large) = ask(name, size, FACTOR), ask(name, FACTOR * size, 1)
            print(
                f"{name:<32}{size:>6}  {1000 * time:7.1f} to {1000 * long:7.1f} ms  "
                f"{long / time:5.1f}x  {memory:6.0f} to {large:6.0f} MiB"
            )


if __name__ == "__main__":
    main()
