"""Training on a GPU beside PyTorch: whole steps, eager and as graphs, and an epoch."""

from functools import partial
from typing import Any

import harness
import networks
import numpy as np
from harness import Library, Work, noise
from training import training_step

STEPS = {
    name: (getattr(networks, name), (64, 3, 224, 224))
    for name in ("resnet18", "resnet50", "mobilenet_v2")
}


def epoch(samples: int, lib: Library) -> Work:
    """Images of Fashion-MNIST's size from the host: through `fit`, and in PyTorch's usual loop."""
    module, data = lib.module, lib.module.utils.data
    model = lib.model(networks.small_image_net(module))
    optimizer = module.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    labels = np.random.default_rng(0).integers(10, size=samples)
    images = data.TensorDataset(module.tensor(noise(samples, 1, 28, 28)), module.tensor(labels))
    loader = data.DataLoader(images, 64, shuffle=True, pin_memory=lib.device != "cpu")
    criterion = module.nn.functional.cross_entropy

    def fit() -> list[Any]:
        history = module.fit(model, loader, criterion, optimizer, progress=False)
        return [module.tensor(history["loss"])]

    def loop() -> list[Any]:
        total = 0
        for batch in loader:
            x, y = (part.to(lib.device, non_blocking=True) for part in batch)
            optimizer.zero_grad()
            loss = criterion(model(x), y)
            loss.backward()
            optimizer.step()
            total += loss.detach() * len(y)
        return [total / samples]

    return loop if lib.is_peer else fit


def main() -> None:
    parser = harness.parser(__doc__)
    parser.set_defaults(device="cuda")
    parser.add_argument("--bfloat16", action="store_true", help="the steps alone, under autocast")
    parser.add_argument("--samples", type=int, default=60_000, help="of the epoch")
    args = parser.parse_args()
    cases: dict[str, harness.Case] = {
        f"{name} step": partial(training_step, *setup) for name, setup in STEPS.items()
    }
    graphs = dict.fromkeys(cases, 1)
    if not args.bfloat16:
        cases["small_image_net epoch"] = partial(epoch, args.samples)
    # An untrained network of 50 layers magnifies rounding errors.
    harness.report(harness.run(cases, args, 0.3 if args.bfloat16 else 5e-2, graphs))


if __name__ == "__main__":
    main()
