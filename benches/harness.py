"""Times the same work under faltung and under PyTorch, fairly.

Each library runs in a process of its own, on the same inputs and number of threads. They take
turns, each waiting until the other's threads sleep, and the median of the turns counts. PyTorch
gets the faster of its two layouts, and an allocator that never returns memory. Results are compared
before anything is timed. On a GPU a case can also be replayed as a CUDA graph under both libraries,
which leaves the device's time alone.

A benchmark is a script that hands its cases to `run`. The workers are that same script.
"""

import argparse
import contextlib
import importlib
import json
import math
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import asdict, dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

# In seconds. A GPU's times hardly vary.
TURN, GPU_TURN = 0.05, 0.01
# Primes, which no shape keeps in step with. Noise repeats after MANY values, and of a larger result
# on a GPU one value in _SPARSELY is compared.
MANY, _SPARSELY = 4_000_037, 37
# The replays of a graph between two waits, and what its timing's name ends in.
REPLAYS = 4
GRAPH = ", graph"
KEEP_MEMORY = {"MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(1 << 40)}


@dataclass(frozen=True)
class Library:
    """What a case is set up with: `torch` or `faltung`, a device, and a layout for PyTorch."""

    module: Any
    device: str
    channels_last: bool
    bfloat16: bool = False

    @property
    def is_peer(self) -> bool:
        return bool(self.module.__name__ == "torch")

    def tensor(self, values: np.ndarray) -> Any:
        """The values in the library's own memory, laid out as a convolution would leave them."""
        tensor = self.module.tensor(values, device=self.device)
        if values.ndim < 3 or not self.channels_last:
            return tensor
        return tensor.movedim(1, -1).contiguous().movedim(-1, 1)

    def model(self, model: Any) -> Any:
        """The model on the device, with weights that are the same under both libraries."""
        rng = np.random.default_rng(0)
        with self.module.no_grad():
            for _, parameter in sorted(model.named_parameters(), key=lambda item: item[0]):
                scale = math.prod(parameter.shape[1:]) ** -0.5
                values = rng.standard_normal(tuple(parameter.shape), np.float32) * scale
                if parameter.ndim == 1:
                    values = 0.5 + values / 10
                parameter.copy_(self.module.tensor(values))
        if self.is_peer and self.channels_last:
            model = model.to(memory_format=self.module.channels_last)
        return model.to(self.device)

    def compiled(self, model: Any) -> Any:
        """PyTorch is always timed eagerly."""
        return model if self.is_peer else self.module.compile(model)

    def wait(self) -> None:
        if self.device != "cpu":
            self.module.cuda.synchronize()

    def autocast(self) -> Any:
        if not self.bfloat16:
            return contextlib.nullcontext()
        return self.module.autocast(self.device.partition(":")[0], dtype=self.module.bfloat16)

    def graph(self, work: Callable[[], object], repeats: int) -> Callable[[], object]:
        """What replays `repeats` calls of `work` as a CUDA graph."""

        def step() -> None:
            for _ in range(repeats):
                work()

        if self.is_peer:
            step()
            graph = self.module.cuda.CUDAGraph()
            with self.module.cuda.graph(graph, stream=self.module.cuda.current_stream()):
                step()
            return lambda: graph.replay()
        replayed = self.module.cuda.graph(step)
        for _ in range(5):
            replayed()
        if not replayed.replays:
            sys.exit("faltung does not replay the case")
        return lambda: replayed()


# Does the work once, and returns the tensors to compare.
Work = Callable[[], Sequence[Any]]
Case = Callable[[Library], Work]


@dataclass(frozen=True)
class Timing:
    """Seconds per call."""

    name: str
    ours: float
    theirs: float

    @property
    def ratio(self) -> float:
        return self.theirs / self.ours


def noise(*shape: int, seed: int = 0) -> np.ndarray:
    values = np.random.default_rng(seed).standard_normal(min(math.prod(shape), MANY), np.float32)
    return np.resize(values, shape)


def parser(description: str | None) -> argparse.ArgumentParser:
    """The options that every benchmark takes."""
    options = argparse.ArgumentParser(description=description)
    options.add_argument("only", nargs="*", help="run the cases whose names contain any of these")
    options.add_argument(
        "--peer",
        default=os.environ.get("FALTUNG_TEST_PYTORCH", sys.executable),
        help="a Python that has PyTorch (default: $FALTUNG_TEST_PYTORCH, or this one)",
    )
    options.add_argument("--device", default="cpu")
    options.add_argument("--threads", type=int, help="default: as many as faltung would use")
    options.add_argument("--turns", type=int, default=7, help="turns that each library takes")
    options.add_argument("--worker", help=argparse.SUPPRESS)
    return options


def is_chosen(name: str, args: argparse.Namespace) -> bool:
    return not args.only or any(part in name for part in args.only)


def run(
    cases: Mapping[str, Case],
    args: argparse.Namespace,
    tolerance: float = 1e-4,
    graphs: Mapping[str, int] | None = None,
) -> Iterator[Timing]:
    """Times the chosen cases. `tolerance` is the allowed difference over the largest value.

    On a GPU the cases in `graphs` get a second timing, from a graph of that many calls.
    """
    if args.worker:
        _serve(cases, args)
        sys.exit()
    threads = args.threads or importlib.import_module("faltung").get_num_threads()
    with tempfile.TemporaryDirectory() as folder:
        ours = _Worker(sys.executable, "faltung", threads, {}, Path(folder))
        theirs = _Worker(args.peer, "torch", threads, KEEP_MEMORY, Path(folder))
        print(f"faltung {ours.version} and PyTorch {theirs.version}, {threads} threads")
        for name in cases:
            if is_chosen(name, args):
                _compare(name, ours, theirs, tolerance)
                yield _race(name, ours, theirs, args.turns)
                if args.device != "cpu" and (repeats := (graphs or {}).get(name)):
                    for worker in (ours, theirs):
                        worker.ask("graph", repeats)
                    yield _race(name + GRAPH, ours, theirs, args.turns)
        ours.close()
        theirs.close()


def report(timings: Iterator[Timing], peer: str = "PyTorch") -> list[Timing]:
    """Prints each timing as it arrives."""
    seen = []
    for timing in timings:
        print(
            f"{timing.name:<40} ours {timing.ours * 1e3:9.3f} ms   "
            f"{peer} {timing.theirs * 1e3:9.3f} ms {timing.ratio:7.2f}x",
            flush=True,
        )
        seen.append(timing)
    return seen


def summary(timings: Sequence[Timing]) -> str:
    worst = min(timings, key=lambda timing: timing.ratio)
    mean = statistics.geometric_mean(timing.ratio for timing in timings)
    return f"geometric mean {mean:.2f}x of {len(timings)}, least {worst.ratio:.2f}x ({worst.name})"


def save(timings: Sequence[Timing], flops: Callable[[str], int], path: Path | None) -> None:
    """Writes what chart_models.py reads. `flops` counts the plain sums of a case."""
    if path:
        rows = {timing.name: asdict(timing) | {"flops": flops(timing.name)} for timing in timings}
        path.write_text(json.dumps(rows, indent=1), "utf-8")


def check(name: str, got: np.ndarray, expected: np.ndarray, tolerance: float) -> None:
    error = np.abs(got.reshape(expected.shape) - expected).max() / np.abs(expected).max()
    if not error <= tolerance:
        sys.exit(f"{name}: the results differ by {error:.1e} of the largest value")


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def turn(call: Callable[[], float], length: float = TURN) -> float:
    """The median of the seconds that `call` reports, over one turn."""
    times, start = [call()], time.perf_counter()
    while time.perf_counter() - start < length - times[0]:
        times.append(call())
    return statistics.median_low(times)


def turn_alone(work: Callable[[], object], length: float, pause: float = 0) -> float:
    """A turn in a process of its own, which is warm before it and asleep after it."""

    def call() -> float:
        if pause:
            time.sleep(pause)
        return seconds(work)

    work()
    median = turn(call, length)
    fall_asleep()
    return median


def fall_asleep() -> None:
    """Waits until this process uses no CPU. OpenMP's idle threads can spin for 200 ms."""
    for _ in range(100):
        before = time.process_time()
        time.sleep(0.01)
        if time.process_time() - before < 0.001:
            return


class _Worker:
    def __init__(
        self, python: str, library: str, threads: int, env: dict[str, str], folder: Path
    ) -> None:
        command = [python, *sys.argv, "--worker", library, "--threads", str(threads)]
        self.results = folder / f"{library}.npz"
        self.process = subprocess.Popen(
            command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=os.environ | env
        )
        self.version = self._answer()

    def ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self.process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        assert self.process.stdout
        line = self.process.stdout.readline()
        return json.loads(line) if line else sys.exit(f"the worker {self.process.args} failed")

    def prepare(self, name: str, layouts: list[bool]) -> list[np.ndarray]:
        self.ask("prepare", name, layouts, str(self.results))
        with np.load(self.results) as arrays:
            return list(arrays.values())

    def close(self) -> None:
        self.process.communicate()


def _compare(name: str, ours: _Worker, theirs: _Worker, tolerance: float) -> None:
    results = ours.prepare(name, [True]), theirs.prepare(name, [False, True])
    for got, expected in zip(*results, strict=True):
        check(name, got, expected, tolerance)


def _race(name: str, ours: _Worker, theirs: _Worker, turns: int) -> Timing:
    times: list[list[list[float]]] = [[], []]
    for _ in range(turns):
        for worker, seen in zip((ours, theirs), times, strict=True):
            seen.append(worker.ask("time"))
    return Timing(name, *(float(np.median(seen, axis=0).min()) for seen in times))


def _serve(cases: Mapping[str, Case], args: argparse.Namespace) -> None:
    module = importlib.import_module(args.worker)
    module.set_num_threads(args.threads)
    if args.worker == "torch":
        module.backends.cudnn.benchmark = True
        if args.device != "cpu":  # the default stream cannot be captured
            module.cuda.set_stream(module.cuda.Stream(args.device))
    print(json.dumps(module.__version__), flush=True)
    works: list[tuple[Library, Work]] = []
    timers: list[Callable[[], float]] = []
    bfloat16 = getattr(args, "bfloat16", False)
    for line in sys.stdin:
        answer = None
        match json.loads(line):
            case ["prepare", name, layouts, path]:
                works, timers = [], []
                libraries = [Library(module, args.device, layout, bfloat16) for layout in layouts]
                works = [(library, cases[name](library)) for library in libraries]
                first_results = [work() for _, work in works][-1]
                np.savez(path, *map(_sample, first_results))
                del first_results
                timers = [partial(_seconds, library, work) for library, work in works]
            case ["graph", repeats]:
                timers = [
                    partial(_seconds, library, library.graph(work, repeats), REPLAYS, repeats)
                    for library, work in works
                ]
            case _:
                answer = [
                    turn(timer, TURN if args.device == "cpu" else GPU_TURN) for timer in timers
                ]
        fall_asleep()
        print(json.dumps(answer), flush=True)


def _sample(result: Any) -> Any:
    values = result.detach().flatten()
    if values.device.type != "cpu":
        values = values[:: _SPARSELY if len(values) > MANY else 1]
    return values.float().cpu().numpy()


def _seconds(library: Library, work: Callable[[], object], calls: int = 1, each: int = 1) -> float:
    """For one of the `each` repeats in a call."""
    start = time.perf_counter()
    for _ in range(calls):
        work()
    library.wait()
    return (time.perf_counter() - start) / (calls * each)
