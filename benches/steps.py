"""Compiled training steps of public models, beside eager PyTorch.

Run it in a Python that has faltung, PyTorch and the models' packages. Our side converts each model
with `from_torch`, and uses nothing of PyTorch after that.
"""

import importlib
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

import harness
from harness import Library, Work, noise
from public_models import AUDIO, OTHER_VISION, PICTURES, VISION, VOLUMES, Model


def tensors_in(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for part in nest for tensor in tensors_in(part)]
    return [nest] if hasattr(nest, "requires_grad") else []


def converted(source: Model) -> Any:
    torch, ft = map(importlib.import_module, ["torch", "faltung"])
    torch.manual_seed(0)
    return ft.from_torch(source.build(), torch.tensor(noise(*source.example or source.shape)))


def enlarged(source: Model) -> Model:
    """With a batch that keeps a GPU busy."""
    batch, *rest = source.shape
    shape = (32, 3, 224, 224) if source.shape == PICTURES else (4 * batch, *rest)
    example = (2, *shape[1:]) if source.shape == PICTURES else source.example or source.shape
    return replace(source, shape=shape, example=example)


def original(source: Model, lib: Library) -> Any:
    lib.module.manual_seed(0)
    model = source.build()
    if not lib.channels_last or len(source.shape) < 4:
        return model
    layouts = {4: lib.module.channels_last, 5: lib.module.channels_last_3d}
    return model.to(memory_format=layouts[len(source.shape)])


def step_of(model: Any, shape: tuple[int, ...], lib: Library) -> Work:
    """Forward, the mean square of all results, backward, and SGD with momentum."""
    x = replace(lib, channels_last=lib.channels_last and len(shape) >= 4).tensor(noise(*shape))
    optimizer = lib.module.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    # What is compared comes from eval mode, since the libraries draw different random numbers.
    with lib.module.no_grad(), lib.autocast():
        results = tensors_in(model.eval()(x))[:1]
    model.train()

    def step() -> list[Any]:
        optimizer.zero_grad()
        with lib.autocast():
            loss = sum(y.square().mean() for y in tensors_in(model(x)) if y.requires_grad)
        loss.backward()
        optimizer.step()
        return results

    return step


def training_step(source: Model, is_compiled: bool, lib: Library) -> Work:
    model = (original(source, lib) if lib.is_peer else converted(source)).to(lib.device)
    return step_of(lib.compiled(model) if is_compiled else model, source.shape, lib)


def flops(source: Model) -> int:
    """Of the convolutions and matrix products: three times those of the forward pass."""
    names = "torch", "torch.nn.attention", "torch.utils.flop_counter"
    torch, attention, counting = map(importlib.import_module, names)
    # The counter does not see into the fused attention of the CPU.
    plainly = attention.sdpa_kernel(attention.SDPBackend.MATH)
    with plainly, counting.FlopCounterMode(display=False) as counter:
        source.build()(torch.zeros(source.shape))
    return 3 * int(counter.get_total_flops())


def main() -> None:
    options = harness.parser(__doc__)
    sets = {"vision": VISION, "others": OTHER_VISION, "audio": AUDIO, "volumes": VOLUMES}
    options.add_argument("--models", choices=sets, default="vision")
    options.add_argument("--eager", action="store_true", help="leaves out faltung.compile")
    options.add_argument("--bfloat16", action="store_true", help="under autocast")
    options.add_argument(
        "--json", type=Path, help="also write the timings here, for chart_models.py"
    )
    args = options.parse_args()
    on_cpu = args.device == "cpu"
    models = {name: each if on_cpu else enlarged(each) for name, each in sets[args.models].items()}
    cases: dict[str, harness.Case] = {
        name: partial(training_step, source, not args.eager)
        for name, source in models.items()
        if source.is_installed
    }
    # A GPU's convolutions multiply in TF32, and bfloat16 rounds the result of every layer.
    tolerance = 0.15 if args.bfloat16 else 1e-3 if on_cpu else 2e-2
    seen = harness.report(harness.run(cases, args, tolerance))
    print(harness.summary(seen))
    harness.save(seen, lambda name: flops(models[name]), args.json)


if __name__ == "__main__":
    main()
