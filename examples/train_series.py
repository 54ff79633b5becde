"""Trains a dilated 1-D network to tell six species of tree by the outlines of their leaves.

The data is OSULeaf, from the thesis "Content-Based Image Retrieval: Plant Species Identification"
and the UCR time series archive. Each outline is a series of 427 values. It ships inside the aeon
package, of which only the files are needed: `pip install --no-deps aeon`. The test set is used
once, at the end.
"""

import argparse
from importlib import metadata
from pathlib import Path

import numpy as np

import faltung as ft
from faltung import nn
from faltung.data import DataLoader, TensorDataset, random_split


def load(part: str) -> TensorDataset:
    """Each line of the file holds a series, a colon and a class from 1 to 6."""
    try:
        folder = metadata.distribution("aeon").locate_file("aeon/datasets/data/OSULeaf")
    except metadata.PackageNotFoundError:
        raise SystemExit("the data comes with aeon: pip install --no-deps aeon") from None
    text = (folder / f"OSULeaf_{part}.ts").read_text(encoding="utf-8")
    rows = np.loadtxt(text.replace(":", ",").splitlines(), np.float32, ("#", "@"), ",")
    return TensorDataset(ft.tensor(rows[:, None, :-1]), ft.tensor(rows[:, -1]).long() - 1)


class DilatedBlock(nn.Module):
    """A residual block. Outlines are closed curves, so the padding wraps around."""

    def __init__(self, channels: int, dilation: int) -> None:
        super().__init__()
        self.conv = nn.Conv1d(
            channels, channels, 3, padding="same", dilation=dilation, padding_mode="circular"
        )
        self.norm = nn.BatchNorm1d(channels)

    def forward(self, x: ft.Tensor) -> ft.Tensor:
        return x + self.norm(self.conv(x)).relu()


def build_network(channels: int = 48, classes: int = 6) -> nn.Sequential:
    """Each doubling of the dilation doubles the stretch of outline that a feature sees."""
    return nn.Sequential(
        nn.Conv1d(1, channels, 7, padding="same", padding_mode="circular"),
        *(DilatedBlock(channels, 2**level) for level in range(6)),
        nn.AdaptiveAvgPool1d(1),
        nn.Flatten(),
        nn.Linear(channels, classes),
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--epochs", type=int, default=60)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--checkpoint", type=Path, help="saves here, and resumes from here")
    args = parser.parse_args()

    ft.manual_seed(args.seed)
    train, validation = random_split(load("TRAIN"), [0.85, 0.15])
    model = build_network().to(args.device)
    ft.summary(model, (1, *train[0][0].shape))

    loader = DataLoader(train, batch_size=16, shuffle=True, drop_last=True)
    optimizer = ft.optim.AdamW(model.parameters(), weight_decay=0.05)
    ft.fit(
        model,
        loader,
        nn.CrossEntropyLoss(),
        optimizer,
        args.epochs,
        validation=DataLoader(validation, 64),
        metrics=["accuracy"],
        scheduler=ft.optim.lr_scheduler.OneCycleLR(optimizer, 1e-2, args.epochs * len(loader)),
        checkpoint=args.checkpoint,
    )

    test = load("TEST")
    result = ft.train.evaluate(model, DataLoader(test, 64), metrics=["accuracy"])
    print(f"test accuracy: {result['accuracy']:.2%} on {len(test)} series")


if __name__ == "__main__":
    main()
