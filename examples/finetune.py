"""Fine-tunes a pretrained ResNet on a folder of images, and prints its test accuracy.

    pip install pillow huggingface_hub
    python examples/finetune.py FOLDER

FOLDER has a subfolder for each class, and a fifth of its images is held out for the test. Or it has
two such folders: `train`, and `test` or `val`.
"""

import argparse
from pathlib import Path

import faltung as ft
from faltung import nn
from faltung.data import DataLoader, ImageFolder, Subset
from faltung.data import transforms as T


def datasets(folder: Path, size: int) -> tuple[ft.data.Dataset, ft.data.Dataset, list[str]]:
    """The training set, which is augmented, the test set and the names of the classes."""
    # The statistics of ImageNet, which the weights were trained with.
    finish = [T.ToTensor(), T.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))]
    varied = T.Compose([T.RandomResizedCrop(size, (0.7, 1)), T.RandomHorizontalFlip(), *finish])
    plain = T.Compose([T.Resize(size), T.CenterCrop(size), *finish])

    held_out = [folder / name for name in ("test", "val") if (folder / name).is_dir()]
    if held_out and (folder / "train").is_dir():
        train, test = ImageFolder(folder / "train", varied), ImageFolder(held_out[0], plain)
        if train.classes != test.classes:
            raise SystemExit(f"the classes differ: {train.classes} and {test.classes}")
        return train, test, train.classes
    train, test = ImageFolder(folder, varied), ImageFolder(folder, plain)
    order, count = ft.randperm(len(train)).tolist(), max(len(train) // 5, 1)
    return Subset(train, order[count:]), Subset(test, order[:count]), train.classes


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--model", choices=["resnet18", "resnet50"], default="resnet18")
    parser.add_argument("--weights", help="a file or a Hugging Face repository")
    parser.add_argument("--size", type=int, default=224, help="the side of an image, in pixels")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--workers", type=int, default=0, help="processes that load images")
    parser.add_argument("--save", type=Path, help="a file for the trained weights")
    args = parser.parse_args()

    ft.manual_seed(0)
    train, test, classes = datasets(args.folder, args.size)
    print(f"{len(train)} training and {len(test)} test images in {len(classes)} classes")

    model = getattr(ft.models, args.model)(args.weights or f"timm/{args.model}.a1_in1k")
    model.fc = nn.Linear(model.fc.in_features, len(classes))
    # Early layers find edges and textures in any picture. eval() keeps their statistics too.
    for layer in (model.conv1, model.bn1, model.layer1, model.layer2):
        layer.requires_grad_(False).eval()
    # A small folder gives few steps, in which the other statistics must forget ImageNet's.
    for layer in model.modules():
        if isinstance(layer, nn.BatchNorm2d):
            layer.momentum = 0.3
    model.to("cuda" if ft.cuda.is_available() else "cpu")

    # A last batch of one image would leave batch norm without a variance.
    loader = DataLoader(train, min(32, len(train)), True, num_workers=args.workers, drop_last=True)
    optimizer = ft.optim.AdamW([p for p in model.parameters() if p.requires_grad])
    schedule = ft.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, args.epochs * len(loader))
    loss = nn.CrossEntropyLoss()
    ft.fit(model, loader, loss, optimizer, args.epochs, metrics="accuracy", scheduler=schedule)

    test_loader = DataLoader(test, 64, num_workers=args.workers)
    accuracy = ft.train.evaluate(model, test_loader, metrics="accuracy")["accuracy"]
    print(f"test accuracy: {accuracy:.1%}")
    if args.save:
        ft.save({"state_dict": model.state_dict(), "classes": classes}, args.save)


if __name__ == "__main__":
    main()
