"""Trains a ConvNet to classify images, and draws its learning curve and its first filters.

With no arguments it learns scikit-learn's handwritten digits. Given a folder with the four IDX
files of MNIST or Fashion-MNIST, it learns those. The test images are used once, at the end.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import numpy as np
from matplotlib.figure import Figure

import faltung as ft
from faltung import nn
from faltung.data import DataLoader, Dataset, TensorDataset, random_split, read_idx


def load_digits() -> Sequence[Dataset]:
    """A training set and a test set, from 1,797 images of 8 by 8 pixels."""
    from sklearn import datasets

    digits = datasets.load_digits()
    images = ft.tensor(digits.images, dtype=ft.float32).unsqueeze(1) / 16
    everything = TensorDataset(images, ft.tensor(digits.target))
    return random_split(everything, [0.75, 0.25], ft.Generator().manual_seed(0))


def load_idx(folder: Path) -> Sequence[Dataset]:
    """A training set and a test set, from files named like MNIST's."""

    def read(pattern: str) -> ft.Tensor:
        files = sorted(path for path in folder.rglob(pattern) if path.is_file())
        if not files:
            raise SystemExit(f"{folder} has no file named like {pattern}")
        return read_idx(files[0])

    return [
        TensorDataset(read(f"{part}-images*").unsqueeze(1) / 255, read(f"{part}-labels*").long())
        for part in ("train", "t10k")
    ]


def block(inputs: int, outputs: int, kernel: int = 3) -> nn.Sequential:
    conv = nn.Conv2d(inputs, outputs, kernel, padding="same", bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs, momentum=0.25), nn.ReLU())


def build_network(height: int, width: int, classes: int) -> nn.Sequential:
    shrink = 2 if min(height, width) > 16 else 1
    first = block(1, 32, kernel=5)
    nn.init.normal_(first[0].weight, std=0.01)  # small, so the picture shows what was learned
    return nn.Sequential(
        first,
        nn.MaxPool2d(2) if shrink == 2 else nn.Identity(),
        block(32, 48),
        nn.MaxPool2d(2),
        block(48, 64),
        nn.Flatten(),
        nn.Dropout(0.3),
        nn.Linear(64 * (height // shrink // 2) * (width // shrink // 2), classes),
    )


def draw(history: ft.train.History, filters: np.ndarray, path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    curves, gallery = figure.subfigures(2, 1, height_ratios=[2.5, 1])
    history.plot(axes=curves.subplots(1, 2))
    gallery.suptitle("filters of the first layer")
    for panel, weights in zip(gallery.subplots(2, len(filters) // 2).flat, filters, strict=True):
        limit = abs(weights).max()
        panel.imshow(weights[0], cmap="RdBu_r", vmin=-limit, vmax=limit)
        panel.set(xticks=[], yticks=[])
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="IDX files, plain or gzipped")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--bfloat16", action="store_true", help="train and test under autocast")
    parser.add_argument("--epochs", type=int, help="default: 30 for the digits, else 5")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--picture", type=Path, default=Path("out/train_images.png"))
    args = parser.parse_args()
    epochs = args.epochs or (5 if args.folder else 30)

    ft.manual_seed(args.seed)
    known, test = load_idx(args.folder) if args.folder else load_digits()
    train, validation = random_split(known, [0.9, 0.1])
    classes = 1 + max(labels.max().item() for _, labels in DataLoader(known, 4096))
    _, height, width = train[0][0].shape
    model = build_network(height, width, classes).to(args.device)

    loader = DataLoader(train, batch_size=64, shuffle=True, drop_last=True)
    optimizer = ft.optim.AdamW(model.parameters(), weight_decay=0.05)
    with ft.autocast(ft.device(args.device).type, enabled=args.bfloat16):
        history = ft.fit(
            model,
            loader,
            nn.CrossEntropyLoss(label_smoothing=0.1),
            optimizer,
            epochs,
            validation=DataLoader(validation, 256),
            metrics=["accuracy"],
            scheduler=ft.optim.lr_scheduler.OneCycleLR(optimizer, 5e-3, epochs * len(loader)),
        )
        result = ft.train.evaluate(model, DataLoader(test, 256), metrics=["accuracy"])

    print(f"test accuracy: {result['accuracy']:.2%} on {len(test):,} images")
    draw(history, model[0][0].weight.numpy(force=True), args.picture)
    print(f"learning curve and filters: {args.picture}")


if __name__ == "__main__":
    main()
