"""Trains a small amplifier with a drive knob, for examples/stream_wav.c to stream.

    python examples/train_amplifier.py [--out out]

The amplifier imitates a synthetic one: a filter, and then a saturation that the knob drives. It
writes the frozen model as amplifier.safetensors, and some plucked notes as dry.wav.
"""

import argparse
import wave
from pathlib import Path

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

RATE = 48_000


class Amplifier(nn.Module):
    """Causal layers, each of which is scaled by what a dense layer makes of the knob."""

    def __init__(self, width: int = 8, depth: int = 4) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.gains = nn.Linear(1, width * depth)
        self.layers = nn.ModuleList(
            nn.Conv1d(width, width, 3, padding="causal", dilation=2**level)
            for level in range(depth)
        )

    def forward(self, x: ft.Tensor, knob: ft.Tensor) -> ft.Tensor:
        """Takes audio `(N, 1, time)` and a knob `(N, 1)` from 0 to 1."""
        gains, x = self.gains(knob).exp()[..., None].chunk(len(self.layers), 1), self.first(x)
        for layer, gain in zip(self.layers, gains, strict=True):
            x = x + (layer(x) * gain).tanh()
        result: ft.Tensor = self.last(x)
        return result


def notes(count: int, length: int) -> ft.Tensor:
    """Decaying tones `(count, 1, length)` of 80 to 500 Hz."""
    time = ft.arange(length) / RATE
    phase = 2 * ft.pi * ((80 + 420 * ft.rand(count, 1, 1)) * time + ft.rand(count, 1, 1))
    return ft.rand(count, 1, 1) * (0.6 * phase.sin() + 0.2 * (3 * phase).sin()) * (-4 * time).exp()


def overdrive(x: ft.Tensor, knob: ft.Tensor) -> ft.Tensor:
    smooth = F.conv1d(x, ft.tensor([[[0.25, 0.25, 0.5]]]), padding="causal")
    return 0.7 * (smooth * (1 + 7 * knob[..., None])).tanh()


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=400)
    args = parser.parse_args()
    ft.manual_seed(0)

    model = Amplifier()
    optimizer = ft.optim.Adam(model.parameters(), lr=1e-2)
    for step in range(args.steps):
        x, knob = notes(16, 512), ft.rand(16, 1)
        optimizer.zero_grad()
        loss = F.mse_loss(model(x, knob), overdrive(x, knob))
        loss.backward()
        optimizer.step()
        if step in (0, args.steps - 1):
            print(f"step {step + 1}: loss {loss.item():.5f}")

    args.out.mkdir(parents=True, exist_ok=True)
    ft.freeze(model, (ft.zeros(1, 1, 64), ft.zeros(1, 1))).save(args.out / "amplifier.safetensors")
    with wave.open(str(args.out / "dry.wav"), "wb") as file:
        file.setparams((1, 2, RATE, 0, "NONE", ""))
        file.writeframes((notes(4, 12_345).numpy() * 2**15).astype(np.int16).tobytes())
    print(f"wrote amplifier.safetensors and dry.wav to {args.out}")


if __name__ == "__main__":
    main()
