"""The layers between the convolutions, forward plus backward, beside PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import numpy as np
from harness import Library, Work, noise

MAPS = (8, 64, 56, 56)


def _module(name: str, *args: Any, **kwargs: Any) -> Callable[[Library], Any]:
    return lambda lib: lib.model(getattr(lib.module.nn, name)(*args, **kwargs))


def _along_channels(lib: Library) -> Any:
    norm = _module("LayerNorm", MAPS[1])(lib)
    return lambda x: norm(x.permute(0, 2, 3, 1)).permute(0, 3, 1, 2)


def _warp(lib: Library) -> Any:
    """Moves each pixel by about two, at random."""
    lines = np.meshgrid(*(np.linspace(-1, 1, size) for size in MAPS[:1:-1]))
    grid = np.stack(lines, -1) + noise(MAPS[0], *MAPS[2:], 2) * 4 / MAPS[2]
    places = lib.module.tensor(grid.astype(np.float32), device=lib.device)
    return partial(lib.module.nn.functional.grid_sample, grid=places, align_corners=True)


LAYERS: dict[str, Callable[[Library], Any]] = {
    "batch norm": _module("BatchNorm2d", MAPS[1]),
    "group norm": _module("GroupNorm", 8, MAPS[1]),
    "instance norm": _module("InstanceNorm2d", MAPS[1]),
    "layer norm along channels": _along_channels,
    "max pool 3, stride 2": _module("MaxPool2d", 3, 2, 1),
    "average pool 2": _module("AvgPool2d", 2),
    "nearest upsampling": _module("Upsample", scale_factor=2),
    "bilinear upsampling": _module("Upsample", scale_factor=2, mode="bilinear"),
    "pixel shuffle": _module("PixelShuffle", 2),
    "reflection padding": _module("ReflectionPad2d", 1),
    "grid sampling": _warp,
    "GELU": _module("GELU"),
    "SiLU": _module("SiLU"),
    "PReLU": _module("PReLU", MAPS[1]),
    "GLU": _module("GLU", 1),
    "squeeze and excite": lambda lib: lambda x: x * x.mean((2, 3), keepdim=True).sigmoid(),
    "power of 0.3": lambda lib: lambda x: (x.abs() + 1) ** 0.3,
    "Huber loss": lambda lib: partial(
        _module("HuberLoss")(lib), target=lib.tensor(noise(*MAPS) / 3)
    ),
    "flip": lambda lib: lambda x: x.flip(3),
}


def both_passes(build: Callable[[Library], Any], lib: Library) -> Work:
    layer, x = build(lib), lib.tensor(noise(*MAPS)).requires_grad_()
    grad = lib.tensor(noise(*layer(x).shape, seed=1))

    def step() -> list[Any]:
        x.grad = None
        output = layer(x)
        output.backward(grad)
        return [output, x.grad]

    return step


def main() -> None:
    args = harness.parser(__doc__).parse_args()
    cases = {name: partial(both_passes, build) for name, build in LAYERS.items()}
    print(harness.summary(harness.report(harness.run(cases, args))))


if __name__ == "__main__":
    main()
