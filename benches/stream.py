"""Times streams of an amplifier network on one thread, block by block, as called from Python.

The network has the sizes of neural-amp-modeler's standard WaveNet: two stacks of ten layers, of 16
and 8 channels. It is written once with causal convolutions, and once as that package has it, where
the signal is padded at the start and every layer crops it. The rate of a large matrix product on
the same thread is the yardstick.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import Any

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

DILATIONS = [2**level for level in range(10)]


class Stack(nn.Module):
    def __init__(self, inputs: int, width: int, outputs: int, padding: str) -> None:
        super().__init__()
        self.first, self.head = nn.Conv1d(inputs, width, 1), nn.Conv1d(width, outputs, 1)
        self.convs = nn.ModuleList(nn.Conv1d(width, width, 3, 1, padding, d) for d in DILATIONS)
        self.mixes = nn.ModuleList(nn.Conv1d(1, width, 1, bias=False) for _ in DILATIONS)
        self.outs = nn.ModuleList(nn.Conv1d(width, width, 1) for _ in DILATIONS)
        self.crops = padding == "valid"

    def forward(self, x: Any, audio: Any, skips: Any) -> tuple[Any, Any]:
        def add(long: Any, short: Any) -> Any:
            return (long[..., -short.shape[-1] :] if self.crops else long) + short

        x = self.first(x)
        for conv, mix, out in zip(self.convs, self.mixes, self.outs, strict=True):
            z = add(mix(audio), conv(x)).tanh()
            x, skips = add(x, out(z)), z if skips is None else add(skips, z)
        return x, self.head(skips)


class Amplifier(nn.Module):
    def __init__(self, padding: str) -> None:
        super().__init__()
        self.wide, self.narrow = Stack(1, 16, 8, padding), Stack(16, 8, 1, padding)
        self.reach = 4 * sum(DILATIONS) if padding == "valid" else 0

    def forward(self, audio: Any) -> Any:
        audio = F.pad(audio, (self.reach, 0)) if self.reach else audio
        x, skips = self.wide(audio, audio, None)
        return self.narrow(x, audio, skips)[1]


def microseconds(work: Callable[[], Any], count: int) -> list[float]:
    marks = [time.perf_counter()]
    for _ in range(count):
        work()
        marks.append(time.perf_counter())
    return list(np.diff(marks) * 1e6)


def product_rate() -> float:
    """In multiply-adds for each microsecond."""
    a, b = ft.randn(2, 768, 768)
    return 768**3 / statistics.median(microseconds(lambda: a @ b, 15))


def report(padding: str, block: int, blocks: int) -> None:
    model, chunk = Amplifier(padding), ft.randn(1, 1, block)
    weights = sum(w.numel() for name, w in model.named_parameters() if name.endswith("weight"))
    # The result does not need the last layer's residual.
    weights -= model.narrow.outs[-1].weight.numel()
    frozen, firsts, after_reset = ft.freeze(model, chunk), [], []
    for _ in range(9):
        stream = ft.stream(frozen)
        stream.prepare(block)
        firsts += microseconds(lambda own=stream: own(chunk), 1)
    times = microseconds(lambda: stream(chunk), blocks)
    for _ in range(9):
        after_reset += microseconds(lambda: (stream.reset(), stream(chunk)), 1)
    rate = product_rate()
    median, worst = np.percentile(times, [50, 99])
    print(
        f"{padding:<8}{block:>6}{median:>9.1f}{worst:>9.1f}{firsts[0]:>9.1f}"
        f"{statistics.median(firsts):>9.1f}{statistics.median(after_reset):>9.1f}"
        f"{weights * block / median / rate:>9.0%}{2e-3 * rate:>9.0f}"
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--blocks", type=int, default=10_000)
    parser.add_argument("--sizes", type=int, nargs="+", default=[16, 64, 256])
    args = parser.parse_args()
    ft.set_num_threads(1)
    print("Times are in µs. The rate is that of a matrix product, measured after each row.")
    print("padding  block   median      99%  coldest    first    reset  of rate  GFLOP/s")
    for padding in "causal", "valid":
        for block in args.sizes:
            report(padding, block, args.blocks)


if __name__ == "__main__":
    main()
