"""Trains a network in the style of cuda-convnet: ConvolveUp stages, then locally connected filters.

With no arguments it learns scikit-learn's handwritten digits. Given a folder with the four IDX
files of MNIST or Fashion-MNIST, it learns those. The test images are used once, at the end.
"""

import argparse
from pathlib import Path
from typing import Any

from train_images import load_digits, load_idx

import faltung as ft
from faltung import nn
from faltung.data import DataLoader, random_split


class Stage(nn.Module):
    """A layer of deepnet: ConvolveUp, then a bias for each map and a rectifier."""

    def __init__(self, colors: int, filters: int, size: int, **options: Any) -> None:
        super().__init__()
        self.convolve_up = nn.ConvolveUp(colors, filters, size, padding=size // 2, **options)
        self.convolve_up.reset(stdv=(2 / (colors * size**2)) ** 0.5)
        self.bias = nn.Parameter(ft.zeros(filters, 1, 1))

    def forward(self, x: ft.Tensor) -> ft.Tensor:
        return (self.convolve_up(x) + self.bias).relu()


def build_network(height: int, width: int, classes: int, prob: bool) -> nn.Sequential:
    pool = {"max_pool": True, "pool_size": 3, "pool_stride": 2 if height > 16 else 1, "prob": prob}
    norm = {"rnorm": True, "norm_size": 3, "add_scale": 0.01}
    net = nn.Sequential(Stage(1, 32, 5, **pool, **norm), Stage(32, 48, 3, **pool, **norm))
    image_size = net.outside((1, 1, height, width))[2:]
    net.add(Stage(48, 32, 3, local=True, image_size=image_size))
    net.add(nn.Flatten()).add(nn.Dropout(0.25))
    return net.add(nn.Linear(net.outside((1, 1, height, width))[1], classes))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", nargs="?", type=Path, help="IDX files, plain or gzipped")
    parser.add_argument("--device", default="cpu", help="cpu or cuda")
    parser.add_argument("--epochs", type=int, help="default: 30 for the digits, else 4")
    parser.add_argument("--prob", action="store_true", help="pool probabilistically in training")
    parser.add_argument("--seed", type=int, default=0)
    args = parser.parse_args()
    epochs = args.epochs or (4 if args.folder else 30)

    ft.manual_seed(args.seed)
    known, test = load_idx(args.folder) if args.folder else load_digits()
    train, validation = random_split(known, [0.9, 0.1])
    classes = 1 + max(labels.max().item() for _, labels in DataLoader(known, 4096))
    net = build_network(*train[0][0].shape[1:], classes, args.prob).to(args.device)

    loader = DataLoader(train, batch_size=64, shuffle=True, drop_last=True)
    optimizer = ft.optim.SGD(net.parameters(), 0.05, momentum=0.9, weight_decay=5e-4)
    ft.fit(
        net,
        loader,
        nn.CrossEntropyLoss(),
        optimizer,
        epochs,
        validation=DataLoader(validation, 256),
        metrics=["accuracy"],
        scheduler=ft.optim.lr_scheduler.OneCycleLR(optimizer, 0.05, epochs * len(loader)),
    )
    result = ft.train.evaluate(net, DataLoader(test, 256), metrics=["accuracy"])
    print(f"test accuracy: {result['accuracy']:.2%} on {len(test):,} images")


if __name__ == "__main__":
    main()
