"""The peak memory of compiled training steps of public models, beside PyTorch's. Linux only.

Run it in a Python that has faltung, PyTorch and the models' packages. Each measurement has its own
process, and counts all but the imports: the weights, their gradients and the momentum too.
"""

import argparse
import importlib
import re
import resource
import tempfile
from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context
from pathlib import Path

import harness
from public_models import OTHER_VISION, VISION
from steps import converted, original, step_of

MODELS = VISION | {"mobilenet_v2": OTHER_VISION["mobilenet_v2"]}


def mebibytes(field: str) -> float:
    return int(re.findall(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())[0]) / 1024


def measure(
    name: str, shape: tuple[int, ...], file: Path | None, channels_last: bool
) -> tuple[float, int]:
    """The peak in MiB, and the page faults of a steady step. faltung gets a converted `file`."""
    module = importlib.import_module("faltung" if file else "torch")
    lib = harness.Library(module, "cpu", channels_last)
    # Both libraries import parts of themselves on first use.
    module.optim.SGD(module.nn.Linear(1, 1).parameters(), lr=1).step()
    if not file:
        importlib.import_module(MODELS[name].module)
    imported = mebibytes("VmRSS")
    model = module.compile(module.load(file)) if file else original(MODELS[name], lib)
    step = step_of(model, shape, lib)
    for _ in range(3):
        step()
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    step()
    return mebibytes("VmHWM") - imported, resource.getrusage(
        resource.RUSAGE_SELF
    ).ru_minflt - faults


def main() -> None:
    options = argparse.ArgumentParser(description=__doc__)
    options.add_argument("only", nargs="*", help="run the models whose names contain any of these")
    options.add_argument("--shape", type=int, nargs=4, default=(16, 3, 224, 224))
    args = options.parse_args()
    with (
        ProcessPoolExecutor(1, get_context("spawn"), max_tasks_per_child=1) as fresh,
        tempfile.TemporaryDirectory() as folder,
    ):
        for name, source in MODELS.items():
            if not (source.is_installed and harness.is_chosen(name, args)):
                continue
            file, case = Path(folder) / "model.safetensors", (name, tuple(args.shape))
            importlib.import_module("faltung").save(converted(source), file)
            ours, faults = fresh.submit(measure, *case, file, True).result()
            # With the system's own allocator, which is the most frugal.
            theirs = min(
                fresh.submit(measure, *case, None, layout).result()[0] for layout in (False, True)
            )
            print(
                f"{name:<28} ours {ours:6.0f} MiB   PyTorch {theirs:6.0f} MiB   "
                f"{ours / theirs:.2f} of it   {faults} faults",
                flush=True,
            )


if __name__ == "__main__":
    main()
