"""Trains a causal denoiser on synthetic tones, and streams a WAV file through it.

    python examples/stream_wav.py [noisy.wav] [--out out]

Without a file it makes one of noisy tones. It writes denoised.wav, and the frozen model as
denoiser.safetensors, which examples/run_frozen.rs runs without Python.
"""

import argparse
import sys
import wave
from pathlib import Path

import numpy as np

import faltung as ft
import faltung.nn.functional as F
from faltung import nn

RATE = 16_000
CHUNK = 256
FULL_SCALE = 2**15


class Denoiser(nn.Module):
    """Gated layers whose dilations double, so that each output hears the last 127 samples."""

    def __init__(self, width: int = 16) -> None:
        super().__init__()
        self.first, self.last = nn.Conv1d(1, width, 1), nn.Conv1d(width, 1, 1)
        self.layers = nn.ModuleList(
            nn.Conv1d(width, 2 * width, 3, padding="causal", dilation=2**level)
            for level in range(6)
        )

    def forward(self, x: ft.Tensor) -> ft.Tensor:
        x = self.first(x)
        for layer in self.layers:
            signal, gate = layer(x).chunk(2, 1)
            x = x + signal.tanh() * gate.sigmoid()
        result: ft.Tensor = self.last(x)
        return result


def tones(count: int, length: int) -> tuple[ft.Tensor, ft.Tensor]:
    """Noisy and clean signals `(count, 1, length)`: three harmonics of 100 to 400 Hz."""
    pitch = (100 + 300 * ft.rand(count, 1, 1)) * ft.arange(1, 4).view(1, 3, 1)
    phase = 2 * ft.pi * (pitch * ft.arange(length) / RATE + ft.rand(count, 3, 1))
    clean = (0.25 * ft.rand(count, 3, 1) * phase.sin()).sum(1, keepdim=True)
    return clean + 0.1 * ft.randn_like(clean), clean


def train(steps: int) -> Denoiser:
    model = Denoiser()
    optimizer = ft.optim.Adam(model.parameters())
    schedule = ft.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, total_steps=steps)
    for _ in range(steps):
        noisy, clean = tones(16, 512)
        optimizer.zero_grad()
        F.mse_loss(model(noisy), clean).backward()
        optimizer.step()
        schedule.step()
    return model


def to_pcm(signal: np.ndarray) -> bytes:
    """`(channels, 1, length)` as interleaved 16-bit samples."""
    samples = (signal[:, 0].T * FULL_SCALE).round().clip(-FULL_SCALE, FULL_SCALE - 1)
    return bytes(samples.astype(np.int16).tobytes())


def denoise(model: Denoiser, source: wave.Wave_read, target: Path) -> None:
    """The file's channels are the stream's batch."""
    stream = ft.stream(model, ft.zeros(source.getnchannels(), 1, CHUNK))
    print(f"receptive field {stream.receptive_field} samples, delay {stream.delay}")
    with wave.open(str(target), "wb") as output:
        output.setparams(source.getparams())
        while data := source.readframes(CHUNK):
            chunk = np.frombuffer(data, np.int16).reshape(-1, 1, source.getnchannels())
            output.writeframes(to_pcm(stream(chunk.T / FULL_SCALE)))
        output.writeframes(to_pcm(np.asarray(stream.flush())))


def open_wav(path: Path) -> wave.Wave_read:
    try:
        source = wave.open(str(path))  # noqa: SIM115
    except (OSError, EOFError, wave.Error) as error:
        sys.exit(f"cannot read {path} as a WAV file: {error}")
    if source.getsampwidth() != 2:
        sys.exit(f"{path} has {8 * source.getsampwidth()}-bit samples; convert it to 16 bits")
    return source


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("wav", nargs="?", type=Path, help="a file of 16-bit samples")
    parser.add_argument("--out", type=Path, default=Path("out"))
    parser.add_argument("--steps", type=int, default=300)
    args = parser.parse_args()
    ft.manual_seed(0)
    args.out.mkdir(parents=True, exist_ok=True)
    path, target = args.wav or args.out / "noisy.wav", args.out / "denoised.wav"
    if path.resolve() == target.resolve():
        sys.exit(f"{path} would be overwritten; choose another folder with --out")

    noisy, clean = (part.reshape(1, 1, -1).numpy() for part in tones(8, RATE // 4))
    if args.wav is None:
        with wave.open(str(path), "wb") as file:
            file.setparams((1, 2, RATE, 0, "NONE", ""))
            file.writeframes(to_pcm(noisy))
    with open_wav(path) as source:
        model = train(args.steps)
        denoise(model, source, target)
    ft.freeze(model, noisy).save(args.out / "denoiser.safetensors")
    print(f"wrote {target} and {args.out / 'denoiser.safetensors'}")

    if args.wav is None:
        with open_wav(target) as result:
            denoised = np.frombuffer(result.readframes(result.getnframes()), np.int16) / FULL_SCALE
        before, after = (10 * np.log10(clean.var() / (x - clean).var()) for x in (noisy, denoised))
        print(f"signal to noise: {before:.1f} dB before, {after:.1f} dB after")


if __name__ == "__main__":
    main()
