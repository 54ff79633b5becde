"""Whole training steps, and the cost of one tiny call, beside PyTorch."""

from collections.abc import Callable
from functools import partial
from typing import Any

import harness
import networks
import numpy as np
from harness import Library, Work, noise

# The network and the shape of a batch.
STEPS = {
    "resnet18": (networks.resnet18, (16, 3, 224, 224)),
    "small_image_net": (networks.small_image_net, (64, 1, 28, 28)),
    "mobilenet_v2": (networks.mobilenet_v2, (16, 3, 224, 224)),
    "dilated_net": (networks.dilated_net, (16, 1, 2048)),
    "unet": (networks.unet, (4, 3, 128, 128)),
}


def training_step(
    network: Callable[[Any], Any], shape: tuple[int, ...], lib: Library, is_compiled: bool = False
) -> Work:
    """Forward, cross-entropy, backward, and SGD with momentum."""
    model = lib.model(network(lib.module))
    model = lib.compiled(model) if is_compiled else model
    optimizer = lib.module.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    x = lib.tensor(noise(*shape))
    with lib.module.no_grad():
        batch, classes, *pixels = model(x).shape
    labels = np.random.default_rng(0).integers(classes, size=(batch, *pixels))
    target = lib.module.tensor(labels, device=lib.device)

    def step() -> list[Any]:
        optimizer.zero_grad()
        with lib.autocast():
            scores = model(x)
            loss = lib.module.nn.functional.cross_entropy(scores, target)
        loss.backward()
        optimizer.step()
        return [scores, loss]

    return step


def tiny_convolution(training: bool, lib: Library) -> Work:
    """So little arithmetic that the call itself is the cost."""
    module = lib.model(lib.module.nn.Conv1d(4, 4, 3)).requires_grad_(training)
    x = lib.tensor(noise(1, 4, 16)).requires_grad_(training)
    grad = lib.tensor(noise(1, 4, 14))

    def step() -> list[Any]:
        module(x).backward(grad)
        return [x.grad]

    return step if training else lambda: [module(x)]


def spectral_loss(lib: Library) -> Work:
    """The usual loss of vocoders, at three resolutions, with its gradient."""
    module = lib.module
    guess, target = (lib.tensor(noise(8, 32768, seed=seed)) for seed in (0, 1))
    guess.requires_grad_()

    def distance(size: int, hop: int, span: int) -> Any:
        window = module.hann_window(span, device=lib.device)
        spectra = (
            module.stft(x, size, hop, span, window, return_complex=True) for x in (guess, target)
        )
        ours, wanted = ((z.real**2 + z.imag**2).clamp(min=1e-8).sqrt() for z in spectra)
        return (wanted - ours).norm() / wanted.norm() + (wanted.log() - ours.log()).abs().mean()

    def step() -> list[Any]:
        guess.grad = None
        loss = distance(1024, 120, 600) + distance(2048, 240, 1200) + distance(512, 50, 240)
        loss.backward()
        return [loss]

    return step


def main() -> None:
    options = harness.parser(__doc__)
    options.add_argument("--eager", action="store_true", help="leaves out faltung.compile")
    args = options.parse_args()
    cases: dict[str, harness.Case] = {
        f"{name} step": partial(training_step, *setup, is_compiled=not args.eager)
        for name, setup in STEPS.items()
    }
    cases["spectral_loss step"] = spectral_loss
    cases["tiny_conv1d forward"] = partial(tiny_convolution, False)
    cases["tiny_conv1d training"] = partial(tiny_convolution, True)
    harness.report(harness.run(cases, args, 1e-3 if args.device == "cpu" else 5e-2))


if __name__ == "__main__":
    main()
