"""Times frozen models beside ONNX Runtime at batch 1, and a stream beside PyTorch on one thread.

ONNX Runtime gets the file that `faltung.onnx.export` writes, with fixed sizes and all of its
optimisations. PyTorch keeps each layer's past in a buffer. The method is that of harness.py.
"""

import importlib
import statistics
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import harness
import networks
import numpy as np
from harness import Library, Timing, Work, noise

FROZEN = {
    "frozen.resnet18": (networks.resnet18, (1, 3, 224, 224)),
    "frozen.mobilenet_v2": (networks.mobilenet_v2, (1, 3, 224, 224)),
    "frozen.small_image_net": (networks.small_image_net, (1, 1, 28, 28)),
    "frozen.unet": (networks.unet, (1, 3, 128, 128)),
    "frozen.wavenet": (networks.wavenet, (1, 1, 16000)),
}
STREAM = "stream.wavenet"
CHUNK = 64

# What a worker process times.
_work: list[Callable[[], Any]] = []


def _freeze(name: str, threads: int, path: Path) -> Any:
    import faltung as ft

    ft.set_num_threads(threads)
    build, shape = FROZEN[name]
    model, x = Library(ft, "cpu", True).model(build(ft)).eval(), noise(*shape)
    ft.onnx.export(model, ft.tensor(x), path)
    frozen = ft.freeze(model, x)
    _work[:] = [lambda: frozen(x)]
    return _work[0]()


def _open_session(name: str, threads: int, path: Path) -> Any:
    onnx, runtime = map(importlib.import_module, ["onnx", "onnxruntime"])
    model, x = onnx.load(path), noise(*FROZEN[name][1])
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, x.shape, strict=True):
        dim.dim_value = size
    options = runtime.SessionOptions()
    options.intra_op_num_threads = threads
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    _work[:] = [lambda: session.run(None, feed)[0]]
    return _work[0]()


def _times(work: Callable[[], Any], seconds: float) -> list[float]:
    marks = [time.perf_counter()]
    while marks[-1] - marks[0] < seconds:
        work()
        marks.append(time.perf_counter())
    return list(np.diff(marks))


def _turn() -> float:
    return harness.turn_alone(_work[0], 2 * harness.TURN)


def race_frozen(names: list[str], threads: int, turns: int) -> Iterator[Timing]:
    with (
        ProcessPoolExecutor(1, get_context("spawn")) as ours,
        ProcessPoolExecutor(1, get_context("spawn")) as theirs,
        tempfile.TemporaryDirectory() as folder,
    ):
        for name in names:
            arguments = name, threads, Path(folder) / "model.onnx"
            got = ours.submit(_freeze, *arguments).result()
            expected = theirs.submit(_open_session, *arguments).result()
            np.testing.assert_allclose(got, expected, rtol=0, atol=1e-4 * abs(expected).max())
            seen: dict[ProcessPoolExecutor, list[float]] = {ours: [], theirs: []}
            for worker in [ours, theirs] * turns:
                seen[worker].append(worker.submit(_turn).result())
            timing = Timing(name, *map(statistics.median, seen.values()))
            print(
                f"{name:<40} ours {timing.ours * 1e3:9.3f} ms   "
                f"ONNX Runtime {timing.theirs * 1e3:9.3f} ms {timing.ratio:7.2f}x",
                flush=True,
            )
            yield timing


def stream_case(library: Library) -> Work:
    lib = library.module
    model = Library(lib, library.device, False).model(networks.wavenet(lib)).eval()
    chunk = library.tensor(noise(1, 1, CHUNK))
    if library.is_peer:
        sizes = [(1, layer.conv.in_channels, layer.reach) for layer in model.layers]
        pasts = [library.tensor(np.zeros(size, np.float32)) for size in sizes]

        # In place of two layouts it tries with and without oneDNN, which is slow on short chunks.
        def step(chunk: Any) -> Any:
            lib.backends.mkldnn.enabled = library.channels_last
            with lib.inference_mode():
                return model(chunk, pasts)

    else:
        step = lib.stream(model, chunk)
    # Until the deepest layer's past is full.
    for _ in range(8):
        step(chunk)
    return lambda: [step(chunk)]


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    threads, args.threads = args.threads, 1
    if args.worker or harness.is_chosen(STREAM, args):
        harness.report(harness.run({STREAM: stream_case}, args))
        import faltung as ft

        previous = ft.get_num_threads()
        ft.set_num_threads(1)
        times = np.array(_times(stream_case(Library(ft, args.device, True)), 2)) * 1e6
        ft.set_num_threads(previous)
        median, worst = np.percentile(times, [50, 99])
        print(
            f"{len(times)} chunks in a row: median {median:.0f} µs, 99th percentile {worst:.0f} µs"
        )
    if names := [name for name in FROZEN if harness.is_chosen(name, args)]:
        threads = threads or importlib.import_module("faltung").get_num_threads()
        print(
            f"ONNX Runtime {importlib.import_module('onnxruntime').__version__}, {threads} threads"
        )
        print(harness.summary(list(race_frozen(names, threads, args.turns))))


if __name__ == "__main__":
    main()
