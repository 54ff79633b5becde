"""Compiled training steps of public models, beside eager PyTorch.

Run it in a Python that has faltung, PyTorch and the models' packages. Our side converts each model
with `from_torch`, and uses nothing of PyTorch after that.
"""

import importlib
from functools import partial
from typing import Any

import harness
from harness import Library, Work, noise
from public_models import AUDIO, OTHER_VISION, VISION, Model


def tensors_in(nest: Any) -> list[Any]:
    if isinstance(nest, dict):
        nest = list(nest.values())
    if isinstance(nest, list | tuple):
        return [tensor for part in nest for tensor in tensors_in(part)]
    return [nest] if hasattr(nest, "requires_grad") else []


def training_step(source: Model, is_compiled: bool, lib: Library) -> Work:
    """Forward, the mean square of all results, backward, and SGD with momentum."""
    torch, values = importlib.import_module("torch"), noise(*source.shape)
    torch.manual_seed(0)
    model = source.build()
    if not lib.is_peer:
        model = lib.module.from_torch(model, torch.tensor(values))
        model = lib.module.compile(model) if is_compiled else model
    elif lib.channels_last and values.ndim == 4:
        model = model.to(memory_format=torch.channels_last)
    x = lib.tensor(values) if values.ndim == 4 else lib.module.tensor(values)
    optimizer = lib.module.optim.SGD(model.parameters(), lr=1e-6, momentum=0.9)
    # What is compared comes from eval mode, since the libraries draw different random numbers.
    with lib.module.no_grad():
        results = tensors_in(model.eval()(x))[:1]
    model.train()

    def step() -> list[Any]:
        optimizer.zero_grad()
        sum(y.square().mean() for y in tensors_in(model(x)) if y.requires_grad).backward()
        optimizer.step()
        return results

    return step


def main() -> None:
    options = harness.parser(__doc__)
    sets = {"vision": VISION, "others": OTHER_VISION, "audio": AUDIO}
    options.add_argument("--models", choices=sets, default="vision")
    options.add_argument("--eager", action="store_true", help="leaves out faltung.compile")
    args = options.parse_args()
    cases: dict[str, harness.Case] = {
        name: partial(training_step, source, not args.eager)
        for name, source in sets[args.models].items()
        if source.is_installed
    }
    print(harness.summary(harness.report(harness.run(cases, args, 1e-3))))


if __name__ == "__main__":
    main()
