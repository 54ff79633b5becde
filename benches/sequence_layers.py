"""Recurrent layers and attention, forward plus backward, beside PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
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


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    cases = {name: partial(both_passes, *layer) for name, layer in LAYERS.items()}
    print(harness.summary(harness.report(harness.run(cases, args))))


if __name__ == "__main__":
    main()
