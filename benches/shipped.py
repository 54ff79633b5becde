"""ONNX files that other projects ship, beside ONNX Runtime.

It needs the packages silero-vad and magika, of which it reads only the files, and huggingface_hub,
with which it downloads a voice of Piper.
"""

import importlib.util
import statistics
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import harness
import numpy as np
import onnxruntime
from harness import Timing, noise

import faltung as ft

# The package, the file in it, and the inputs.
FILES: dict[str, tuple[str, str, list[np.ndarray]]] = {
    "silero, one chunk": (
        "silero_vad",
        "data/silero_vad.onnx",
        [noise(1, 576) / 4, noise(2, 1, 128) / 4, np.array(16_000)],
    ),
    "silero, 300 chunks": (
        "silero_vad",
        "data/silero_vad_16k_sequence.onnx",
        [noise(300, 576) / 4, noise(1, 1, 128) / 4, noise(1, 1, 128) / 4],
    ),
    "magika": (
        "magika",
        "models/standard_v3_3/model.onnx",
        [np.random.default_rng(0).integers(257, size=(1, 2048), dtype=np.int32)],
    ),
}
PIPER = "rhasspy/piper-voices", "en/en_US/ljspeech/medium/en_US-ljspeech-medium.onnx"


def turn(run: Callable[[], object]) -> float:
    harness.fall_asleep()
    return harness.turn(partial(harness.seconds, run))


def race(
    name: str, path: Path, inputs: list[np.ndarray], ours: Callable[[], Any], turns: int
) -> Timing:
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = ft.get_num_threads()
    session = onnxruntime.InferenceSession(path, options, ["CPUExecutionProvider"])
    feed = dict(zip((given.name for given in session.get_inputs()), inputs, strict=True))
    theirs = partial(session.run, None, feed)
    result = ours()
    harness.check(name, result[0] if isinstance(result, tuple) else result, theirs()[0], 1e-3)
    rounds = [(turn(ours), turn(theirs)) for _ in range(turns)]
    own, peer = map(statistics.median, zip(*rounds, strict=True))
    return Timing(name, own, peer)


def frozen(name: str, turns: int) -> Timing:
    package, file, inputs = FILES[name]
    found = importlib.util.find_spec(package)
    if found is None or found.origin is None:
        raise SystemExit(f"{name} needs the package {package}")
    path = Path(found.origin).parent / file
    return race(name, path, inputs, partial(ft.freeze(ft.onnx.load(path), inputs), *inputs), turns)


def speech(name: str, turns: int) -> Timing:
    """Piper cannot be frozen. Its scales of noise are 0, so that results can be compared."""
    path = Path(importlib.import_module("huggingface_hub").hf_hub_download(*PIPER))
    phonemes = np.random.default_rng(0).integers(1, 100, (1, 80))
    inputs = [phonemes, np.array([80]), np.array([0, 1, 0], np.float32)]
    model = ft.onnx.load(path).requires_grad_(False)
    return race(name, path, inputs, lambda: model(*map(ft.from_numpy, inputs)).numpy(), turns)


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    ft.set_num_threads(args.threads or ft.get_num_threads())
    cases = dict.fromkeys(FILES, frozen) | {"piper, 80 phonemes": speech}
    timings = (
        case(name, args.turns) for name, case in cases.items() if harness.is_chosen(name, args)
    )
    harness.report(timings, "ONNX Runtime")


if __name__ == "__main__":
    main()
