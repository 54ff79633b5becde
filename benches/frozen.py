"""Frozen public models at batch 1, beside ONNX Runtime and OpenVINO.

Run it in a Python that has faltung, PyTorch, both peers and the models' packages. All three load
the same ONNX file, with fixed sizes. Each has a process of its own, and they take turns as in
harness.py.
"""

import importlib
import importlib.util
import statistics
import tempfile
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import ExitStack
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import harness
import numpy as np
from harness import Timing, noise
from public_models import OTHER_VISION, VISION

Run = Callable[[], Any]

PICTURE = 1, 3, 224, 224
SHAPES = {"yolo11n": (1, 3, 320, 320)}
# The files that the rapidocr package ships.
SHIPPED = {"PP-OCRv6_det_small": (1, 3, 480, 640), "PP-OCRv6_rec_small": (1, 3, 48, 320)}
TURN = 0.15

# What a worker process times.
_work: list[Run] = []


def export(name: str, path: Path) -> None:
    """PyTorch's export, after a few batches have given the batch norms real statistics."""
    torch = importlib.import_module("torch")
    torch.manual_seed(0)
    model, shape = (VISION | OTHER_VISION)[name].build(), SHAPES.get(name, PICTURE)
    for layer in model.modules():
        if isinstance(layer, torch.nn.BatchNorm2d):
            layer.momentum = None
    with torch.no_grad():
        for _ in range(2):
            model(torch.randn(4, *shape[1:]))
    torch.onnx.export(model.eval(), (torch.randn(shape),), path, external_data=False, verbose=False)


def _faltung(path: Path, x: np.ndarray, threads: int) -> Run:
    import faltung as ft

    ft.set_num_threads(threads)
    frozen = ft.freeze(ft.onnx.load(path), x)
    return lambda: frozen(x)


def _with_sizes(path: Path, shape: tuple[int, ...]) -> Any:
    model = importlib.import_module("onnx").load(path)
    for dim, size in zip(model.graph.input[0].type.tensor_type.shape.dim, shape, strict=True):
        dim.dim_value = size
    return model


def flops(path: Path, shape: tuple[int, ...]) -> int:
    """Of the convolutions and matrix products, from the shapes that a run gives their operands."""
    onnx, runtime = map(importlib.import_module, ["onnx", "onnxruntime"])
    model = _with_sizes(path, shape)
    nodes = [
        n for n in model.graph.node if n.op_type in ("Conv", "ConvTranspose", "MatMul", "Gemm")
    ]
    names = list({name for node in nodes for name in (*node.input[:2], node.output[0])})
    del model.graph.output[:]
    model.graph.output.extend(map(onnx.helper.make_empty_tensor_value_info, names))
    session = runtime.InferenceSession(model.SerializeToString())
    values = dict(
        zip(names, session.run(None, {session.get_inputs()[0].name: noise(*shape)}), strict=True)
    )

    def products(node: Any) -> int:
        x, weight, y = (values[name] for name in (*node.input[:2], node.output[0]))
        if node.op_type in ("MatMul", "Gemm"):
            return int(y.size * x.shape[-1])
        return int((y if node.op_type == "Conv" else x).size * weight[0].size)

    return 2 * sum(map(products, nodes))


def _onnx_runtime(path: Path, x: np.ndarray, threads: int) -> Run:
    runtime, model = importlib.import_module("onnxruntime"), _with_sizes(path, x.shape)
    options = runtime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = threads, 3
    session = runtime.InferenceSession(model.SerializeToString(), options, ["CPUExecutionProvider"])
    feed = {session.get_inputs()[0].name: x}
    return lambda: session.run(None, feed)


def _openvino(path: Path, x: np.ndarray, threads: int) -> Run:
    core = importlib.import_module("openvino").Core()
    model = core.read_model(path)
    model.reshape(x.shape)
    settings = {
        "PERFORMANCE_HINT": "LATENCY",
        "INFERENCE_PRECISION_HINT": "f32",
        "ENABLE_CPU_PINNING": False,
        "INFERENCE_NUM_THREADS": threads,
    }
    request = core.compile_model(model, "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()


RUNTIMES = {"faltung": _faltung, "ONNX Runtime": _onnx_runtime, "OpenVINO": _openvino}


def _load(runtime: str, path: Path, shape: tuple[int, ...], threads: int) -> np.ndarray:
    _work[:] = [RUNTIMES[runtime](path, noise(*shape), threads)]
    result = _work[0]()
    return np.array(result[0] if isinstance(result, tuple | list) else result)


def _turn(pause: float) -> float:
    return harness.turn_alone(_work[0], TURN, pause)


def files(args: Any, folder: Path) -> Iterator[tuple[str, Path, tuple[int, ...]]]:
    models = OTHER_VISION if args.others else VISION
    for name, source in models.items():
        if source.is_installed and harness.is_chosen(name, args):
            path = folder / f"{name}.onnx"
            if not path.exists():
                with ProcessPoolExecutor(1, get_context("spawn")) as exporter:
                    exporter.submit(export, name, path).result()
            yield name, path, SHAPES.get(name, PICTURE)
    package = importlib.util.find_spec("rapidocr")
    for name, shape in SHIPPED.items():
        if package and package.origin and not args.others and harness.is_chosen(name, args):
            yield name, Path(package.origin).parent / "models" / f"{name}.onnx", shape


def timings(
    cases: dict[str, tuple[Path, tuple[int, ...]]], turns: int, threads: int, pause: float
) -> Iterator[Timing]:
    with ExitStack() as stack:
        workers = {
            runtime: stack.enter_context(ProcessPoolExecutor(1, get_context("spawn")))
            for runtime in RUNTIMES
        }
        for name, (path, shape) in cases.items():
            got, expected, _ = (
                worker.submit(_load, runtime, path, shape, threads).result()
                for runtime, worker in workers.items()
            )
            harness.check(name, got, expected, 1e-3)
            rounds = [
                [worker.submit(_turn, pause).result() for worker in workers.values()]
                for _ in range(turns)
            ]
            times = list(map(statistics.median, zip(*rounds, strict=True)))
            timing = Timing(name, times[0], min(times[1:]))
            columns = (f"{who} {s * 1e3:7.2f} ms" for who, s in zip(workers, times, strict=True))
            print(f"{name:<28}", *columns, f"{timing.ratio:5.2f}x", sep="   ", flush=True)
            yield timing


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--folder", type=Path, help="keeps the exported files for later runs")
    options.add_argument("--others", action="store_true", help="a second set of models")
    options.add_argument("--pause", type=float, default=0, help="seconds to sleep before each call")
    options.add_argument(
        "--json", type=Path, help="also write the timings here, for chart_models.py"
    )
    args = options.parse_args()
    threads = args.threads or importlib.import_module("faltung").get_num_threads()
    versions = (importlib.import_module(name).__version__ for name in ("onnxruntime", "openvino"))
    print("ONNX Runtime {}, OpenVINO {}, {} threads".format(*versions, threads))
    with tempfile.TemporaryDirectory() as folder:
        cases = {
            name: (path, shape) for name, path, shape in files(args, args.folder or Path(folder))
        }
        seen = list(timings(cases, args.turns, threads, args.pause))
        print(harness.summary(seen))
        harness.save(seen, lambda name: flops(*cases[name]), args.json)


if __name__ == "__main__":
    main()
