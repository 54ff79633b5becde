"""The time of a first training step on a GPU, and the peak of its memory, beside PyTorch.

Each figure comes from a new process. The time runs from building the model to the end of the step.
"""

import importlib
import json
import os
import subprocess
import sys
import tempfile
import time

import harness
from gpu_training import STEPS
from training import training_step


def measure(library: str, name: str, channels_last: bool, bfloat16: bool) -> list[float]:
    """Seconds, then MiB: the peak in tensors, and what the pool holds, eagerly and with a graph."""
    module = importlib.import_module(library)
    lib, cuda = harness.Library(module, "cuda", channels_last, bfloat16), module.cuda
    if lib.is_peer:  # without cudnn.benchmark, whose trials take time and memory
        cuda.set_stream(cuda.Stream())
    start = time.perf_counter()
    step = training_step(*STEPS[name], lib)
    step()
    lib.wait()
    seconds = time.perf_counter() - start
    for _ in range(3):
        step()
    sizes = [cuda.max_memory_allocated(), cuda.memory_reserved()]
    replay = lib.graph(step, 1)
    replay()
    cuda.empty_cache()
    return [seconds, *(size / 2**20 for size in [*sizes, cuda.memory_reserved()])]


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--bfloat16", action="store_true", help="under autocast")
    args = parser.parse_args()
    if args.worker:
        return print(json.dumps(measure(*json.loads(args.worker))))

    def show(label: str, python: str, library: str, channels_last: bool, cache: str) -> None:
        request = json.dumps([library, name, channels_last, args.bfloat16])
        # The last keeps NVRTC from a cache of its own.
        variables = os.environ | {"FALTUNG_CACHE_DIR": cache, "CUDA_CACHE_DISABLE": "1"}
        output = subprocess.check_output([python, __file__, "--worker", request], env=variables)
        seconds, peak, held, with_graph = json.loads(output)
        print(
            f"{name:<14} {label:<24} first step {seconds:5.1f} s   peak {peak:6.0f} MiB   "
            f"pool {held:6.0f} MiB   with a graph {with_graph:6.0f} MiB",
            flush=True,
        )

    for name in STEPS:
        if harness.is_chosen(name, args):
            with tempfile.TemporaryDirectory() as cache:
                show("ours, empty cache", sys.executable, "faltung", True, cache)
                show("ours, full cache", sys.executable, "faltung", True, cache)
                show("PyTorch, contiguous", args.peer, "torch", False, cache)
                show("PyTorch, channels last", args.peer, "torch", True, cache)


if __name__ == "__main__":
    main()
