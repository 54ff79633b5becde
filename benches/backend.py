"""Training steps of public models through `torch.compile(backend="faltung")`, beside eager PyTorch.

Run it in a Python that has PyTorch, faltung and the models' packages. Both sides use PyTorch's
loss and optimiser, and eager PyTorch gets the faster of its two layouts.
"""

import os
import statistics
import sys
import time
from collections.abc import Callable, Iterator
from typing import Any

import harness
import torch
from public_models import AUDIO, VISION, Model
from torch.utils._pytree import tree_leaves


def training_step(source: Model, layout: Any, is_compiled: bool) -> Callable[[], float]:
    """Forward, backward, and SGD with momentum. A call gives its seconds."""
    torch.manual_seed(0)
    model, x = source.build(), torch.randn(source.shape)
    if layout is not None:
        model, x = model.to(memory_format=layout), x.contiguous(memory_format=layout)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    run = torch.compile(model, backend="faltung") if is_compiled else model

    def step() -> float:
        start = time.perf_counter()
        optimizer.zero_grad()
        results = [y for y in tree_leaves(run(x)) if torch.is_tensor(y) and y.requires_grad]
        sum(y.square().mean() for y in results).backward()
        optimizer.step()
        return time.perf_counter() - start

    return step


def timings(models: dict[str, Model], turns: int) -> Iterator[harness.Timing]:
    for name, source in models.items():
        torch.compiler.reset()
        ours = training_step(source, None, is_compiled=True)
        layouts = [None, torch.channels_last] if name in VISION else [None]
        steps = [ours, *(training_step(source, layout, is_compiled=False) for layout in layouts)]
        first, *_ = (step() for step in steps)
        # The first step of a turn finds the cache filled by another model.
        rounds = [[[step(), step()][1] for step in steps] for _ in range(turns)]
        own, *theirs = map(statistics.median, zip(*rounds, strict=True))
        yield harness.Timing(f"{name} (first {first:.1f} s)", own, min(theirs))


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--allow-rnn", action="store_true", help="PyTorch traces recurrent layers")
    args = options.parse_args()
    if harness.KEEP_MEMORY.keys() - os.environ.keys():
        os.execve(sys.executable, sys.orig_argv, os.environ | harness.KEEP_MEMORY)
    torch.set_num_threads(args.threads or torch.get_num_threads())
    torch._dynamo.config.allow_rnn = args.allow_rnn
    print(f"PyTorch {torch.__version__}, {torch.get_num_threads()} threads")
    for group in VISION, AUDIO:
        models = {n: x for n, x in group.items() if x.is_installed and harness.is_chosen(n, args)}
        if models:
            print(harness.summary(harness.report(timings(models, args.turns))))


if __name__ == "__main__":
    main()
