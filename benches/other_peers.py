"""Forward passes beside SciPy's FFT convolution and beside candle.

Build the second with `cargo build --release --manifest-path benches/candle/Cargo.toml`.
"""

import argparse
import json
import statistics
import subprocess
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
from layers import LAYERS, Layer, build
from scipy.signal import oaconvolve

import faltung as ft

CANDLE = Path(__file__).parent / "candle/target/release/candle-peer"
# A peer's result, and a function that runs it again and returns the seconds.
Peer = tuple[np.ndarray, Callable[[], float]]


@contextmanager
def scipy_peer(_: Layer, x: np.ndarray, weight: np.ndarray, bias: np.ndarray) -> Iterator[Peer]:
    work = partial(oaconvolve, x, weight[..., ::-1].copy(), "same", axes=-1)
    yield work() + bias, partial(harness.seconds, work)


@contextmanager
def candle_peer(layer: Layer, *arrays: np.ndarray) -> Iterator[Peer]:
    per_axis = (layer[key][0] for key in ("stride", "padding", "dilation"))
    numbers = map(str, (int(layer["transposed"]), *per_axis, layer["groups"]))
    with tempfile.TemporaryDirectory() as folder:
        for name, values in zip(("input", "weight", "bias"), arrays, strict=True):
            np.save(Path(folder, name), np.ascontiguousarray(values))
        pipes: Any = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        with subprocess.Popen([CANDLE, folder, *numbers], **pipes) as process:

            def again() -> float:
                print(file=process.stdin, flush=True)
                return float(process.stdout.readline())

            process.stdout.readline()
            yield np.load(Path(folder, "output.npy")), again


def race(layer: Layer, peer: Callable[..., Any], turns: int) -> harness.Timing:
    module, x = build(layer, None, harness.Library(ft, "cpu", channels_last=True))
    module.requires_grad_(False)
    bias = module.bias.numpy().reshape(-1, *[1] * len(layer["size"]))
    with peer(layer, x.numpy(), module.weight.numpy(), bias) as (expected, theirs):
        harness.check(layer["name"], module(x).numpy(), expected, 1e-4)
        calls = (partial(harness.seconds, partial(module, x)), theirs)
        times = []
        for _ in range(turns):
            for call in calls:
                harness.fall_asleep()
                times.append(harness.turn(call))
    return harness.Timing(layer["name"], *(statistics.median(times[i::2]) for i in (0, 1)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peer", choices=["SciPy", "candle"])
    parser.add_argument("--turns", type=int, default=7)
    args = parser.parse_args()
    layers = json.loads(LAYERS.read_text("utf-8"))
    # SciPy is the peer for a single long filter, and candle for everything else.
    peer, is_filter = (scipy_peer, True) if args.peer == "SciPy" else (candle_peer, False)
    chosen = [layer for layer in layers if (layer["c_in"] == layer["c_out"] == 1) == is_filter]
    timings = (race(layer, peer, args.turns) for layer in chosen)
    print(harness.summary(harness.report(timings, args.peer)))


if __name__ == "__main__":
    main()
