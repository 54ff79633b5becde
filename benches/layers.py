"""Convolution layers of well-known networks beside PyTorch: forward, and forward plus backward."""

import json
import math
from dataclasses import asdict
from functools import partial
from pathlib import Path
from typing import Any

import harness
from harness import Library, Work, noise

Layer = dict[str, Any]
LAYERS = Path(__file__).with_name("layers.json")
PASSES = ("forward", "training")


def build(layer: Layer, batch: int | None, lib: Library) -> tuple[Any, Any]:
    """The layer's module, and an input for it."""
    batch = batch or layer["batch_cpu" if lib.device == "cpu" else "batch_gpu"]
    size, kernel, stride, padding, dilation = (
        layer[key] for key in ("size", "kernel", "stride", "padding", "dilation")
    )
    if lib.is_peer and lib.channels_last and len(size) == 1:
        # PyTorch has channels-last kernels for two dimensions only.
        size, kernel, stride, dilation = ([1, *axis] for axis in (size, kernel, stride, dilation))
        padding = [0, *padding]
    kind = f"Conv{'Transpose' if layer['transposed'] else ''}{len(size)}d"
    module = getattr(lib.module.nn, kind)(
        layer["c_in"],
        layer["c_out"],
        kernel,
        stride,
        padding,
        dilation=dilation,
        groups=layer["groups"],
    )
    parts = lib.model(module), lib.tensor(noise(batch, layer["c_in"], *size))
    module, x = (part.to(lib.module.bfloat16) if lib.bfloat16 else part for part in parts)
    return module, x


def convolution(layer: Layer, training: bool, batch: int | None, lib: Library) -> Work:
    """One layer through the public module, with its weights packed and its output allocated."""
    module, x = (part.requires_grad_(training) for part in build(layer, batch, lib))
    if not training:
        return lambda: [module(x)]
    grad = lib.tensor(noise(*module(x).shape, seed=1)).to(x.dtype)

    def step() -> list[Any]:
        x.grad = module.weight.grad = module.bias.grad = None
        module(x).backward(grad)
        return [x.grad, module.weight.grad, module.bias.grad]

    return step


def cost(layer: Layer, batch: int) -> tuple[float, float]:
    """The operations of a direct forward pass, and the bytes that it must move."""
    axes = zip(
        *(layer[k] for k in ("size", "kernel", "stride", "padding", "dilation")), strict=True
    )
    if layer["transposed"]:
        outputs = math.prod((n - 1) * s - 2 * p + d * (k - 1) + 1 for n, k, s, p, d in axes)
    else:
        outputs = math.prod((n + 2 * p - d * (k - 1) - 1) // s + 1 for n, k, s, p, d in axes)
    inputs = math.prod(layer["size"])
    weights = layer["c_in"] * layer["c_out"] // layer["groups"] * math.prod(layer["kernel"])
    elements = batch * (inputs * layer["c_in"] + outputs * layer["c_out"]) + weights
    return 2.0 * batch * weights * (inputs if layer["transposed"] else outputs), 4.0 * elements


def main() -> None:
    parser = harness.parser(__doc__)
    parser.add_argument("--layers", type=Path, default=LAYERS)
    parser.add_argument("--batch", type=int, help="instead of each layer's own")
    parser.add_argument("--bfloat16", action="store_true", help="for inputs and weights")
    parser.add_argument("--json", type=Path, help="also write the timings here, for chart.py")
    args = parser.parse_args()
    layers = {layer["name"]: layer for layer in json.loads(args.layers.read_text("utf-8"))}
    cases = {
        f"{name} {which}": partial(convolution, layer, which == "training", args.batch)
        for name, layer in layers.items()
        for which in PASSES
    }
    # A GPU multiplies in TF32 under both libraries.
    tolerance = 2e-2 if args.bfloat16 else 1e-4 if args.device == "cpu" else 5e-3
    # So many in a graph that the host keeps ahead of the shortest layer.
    timings = harness.report(harness.run(cases, args, tolerance, dict.fromkeys(cases, 10)))
    for which in [*PASSES, *(name + harness.GRAPH for name in PASSES)]:
        # PyTorch is hundreds of times slower on the one long filter, which would swamp the mean.
        counted = [t for t in timings if t.name.endswith(which) and not t.name.startswith("fir.")]
        if counted:
            print(f"{which}, without the long filter: {harness.summary(counted)}")
    if args.json:
        rows = []
        for timing in timings:
            layer = layers[timing.name.split()[0]]
            batch = args.batch or layer["batch_cpu" if args.device == "cpu" else "batch_gpu"]
            rows.append(
                asdict(timing) | dict(zip(("flops", "bytes"), cost(layer, batch), strict=True))
            )
        args.json.write_text(json.dumps(rows, indent=1), "utf-8")


if __name__ == "__main__":
    main()
