"""Recurrent layers, attention and the CTC loss, forward plus backward, beside PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import Library, Work, noise

# The layer's name, its arguments, and the length, batch size and features of its input.
LAYERS: dict[str, tuple[str, tuple[int, ...], tuple[int, int, int]]] = {
    **{
        f"{kind} of {units}, {shape[0]} steps of {shape[1]}": (kind, (shape[2], units), shape)
        for kind in ("LSTM", "GRU")
        for units, shape in [
            (24, (4096, 1, 1)),
            (24, (1024, 16, 1)),
            (512, (100, 4, 512)),
            (512, (50, 32, 512)),
        ]
    },
    "attention of 8 x 32, 128 steps of 16": ("MultiheadAttention", (256, 8), (128, 16, 256)),
}


def both_passes(kind: str, args: tuple[int, ...], shape: tuple[int, ...], lib: Library) -> Work:
    layer = lib.model(getattr(lib.module.nn, kind)(*args))
    x = lib.tensor(noise(*shape)).requires_grad_()
    forward: Callable[[], Any] = partial(layer, x)
    if kind == "MultiheadAttention":
        forward = partial(layer, x, x, x, need_weights=False)
    grad = lib.tensor(noise(*forward()[0].shape, seed=1))

    def step() -> list[Any]:
        x.grad = None
        layer.zero_grad()
        output = forward()[0]
        output.backward(grad)
        return [output, x.grad, *(parameter.grad for parameter in layer.parameters())]

    return step


def ctc_loss(shape: tuple[int, int, int], labels: int, lib: Library) -> Work:
    frames, batch, classes = shape
    x = lib.tensor(noise(*shape)).requires_grad_()
    targets = np.random.default_rng(0).integers(1, classes, (batch, labels))
    arguments = lib.module.tensor(targets, device=lib.device), [frames] * batch, [labels] * batch

    def step() -> list[Any]:
        x.grad = None
        loss = lib.module.nn.functional.ctc_loss(x.log_softmax(2), *arguments)
        loss.backward()
        return [loss]  # PyTorch's gradient keeps only three digits over so many frames

    return step


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    cases = {name: partial(both_passes, *layer) for name, layer in LAYERS.items()}
    cases["CTC loss of 80 labels, 400 steps of 8"] = partial(ctc_loss, (400, 8, 32), 80)
    print(harness.summary(harness.report(harness.run(cases, args))))


if __name__ == "__main__":
    main()
