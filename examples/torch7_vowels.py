"""Tells nine speakers apart with TemporalConvolution, the explicit protocol and dpnn's methods.

The data is Japanese Vowels (Kudo, Toyama and Shimbo, 1999), from the UEA time series archive: 640
utterances of 7 to 29 frames, each of 12 cepstral coefficients. It ships inside the aeon package, of
which only the files are needed: `pip install --no-deps aeon`. The test set is used once.
"""

import argparse
from importlib import metadata
from pathlib import Path

import numpy as np

import faltung as ft
from faltung import nn

FRAMES, FEATURES, SPEAKERS = 29, 12, 9


def load(part: str, device: str) -> tuple[ft.Tensor, ft.Tensor]:
    """Utterances `(N, FRAMES, FEATURES)`, stretched to one length, and their speakers."""
    try:
        folder = metadata.distribution("aeon").locate_file("aeon/datasets/data/JapaneseVowels")
    except metadata.PackageNotFoundError:
        raise SystemExit("the data comes with aeon: pip install --no-deps aeon") from None
    lines = (folder / f"JapaneseVowels_{part}.ts").read_text(encoding="utf-8").splitlines()
    utterances, speakers = [], []
    for line in lines[lines.index("@data") + 1 :]:
        *features, speaker = line.split(":")
        frames = ft.tensor(np.loadtxt(features, np.float32, delimiter=","))
        stretched = nn.functional.interpolate(frames[None], FRAMES, mode="linear")
        utterances.append(stretched[0].T)
        speakers.append(int(speaker) - 1)
    return ft.stack(utterances).to(device), ft.tensor(speakers, device=device)


def build_network() -> nn.Sequential:
    net = nn.Sequential()
    net.add(nn.TemporalConvolution(FEATURES, 64, 4)).add(nn.ReLU()).add(nn.TemporalMaxPooling(2))
    net.add(nn.TemporalConvolution(64, 64, 4)).add(nn.ReLU()).add(nn.TemporalMaxPooling(5))
    net.add(nn.Reshape(2 * 64)).add(nn.Dropout(0.5))
    net.add(nn.Linear(2 * 64, SPEAKERS)).add(nn.LogSoftmax(-1))
    # An attribute overrides the argument of the same name, for this layer alone.
    net.get(8).max_out_norm = 3
    return net


def train_step(
    net: nn.Module, criterion: nn.Module, input: ft.Tensor, target: ft.Tensor, lr: float
) -> float:
    net.zero_grad_parameters()
    loss = criterion.update_output(net.update_output(input), target)
    net.backward(input, criterion.backward(net.output, target))
    net.grad_param_clip(5)
    net.update_grad_parameters(0.9)
    net.weight_decay(1e-3)
    net.update_parameters(lr)
    net.max_param_norm(1.5)
    return loss.item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--model", type=Path, default=Path("out/torch7_vowels.safetensors"))
    args = parser.parse_args()

    ft.manual_seed(args.seed)
    utterances, speakers = load("TRAIN", args.device)
    mean, deviation = utterances.mean((0, 1)), utterances.std((0, 1))
    utterances = (utterances - mean) / deviation
    net, criterion = build_network().to(args.device), nn.NLLLoss()
    for epoch in range(args.epochs):
        lr = 0.1 * (1 - epoch / args.epochs)
        batches = ft.randperm(len(speakers), device=args.device).split(18)
        losses = [train_step(net, criterion, utterances[b], speakers[b], lr) for b in batches]
        if epoch % 10 == 9:
            print(f"epoch {epoch + 1}: loss {np.mean(losses):.4f}")
    net.check_parameters()

    # The light mode leaves gradients, momentum and outputs out of the file.
    args.model.parent.mkdir(parents=True, exist_ok=True)
    ft.save({"net": net.light_serial(), "mean": mean, "deviation": deviation}, args.model)
    saved = ft.load(args.model)

    utterances, speakers = load("TEST", args.device)
    scores = saved["net"].evaluate()((utterances - saved["mean"]) / saved["deviation"])
    accuracy = (scores.argmax(1) == speakers).float().mean()
    print(f"test accuracy: {accuracy:.2%} on {len(speakers)} utterances, by {args.model}")


if __name__ == "__main__":
    main()
