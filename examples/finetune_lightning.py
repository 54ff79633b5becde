"""Fine-tunes timm's pretrained ResNet-18 under Lightning, with one line that makes it faster.

    pip install . timm pytorch-lightning
    python examples/finetune_lightning.py FOLDER [--eager]

FOLDER has the folders `train` and `test`, each with a subfolder of images for each class.
"""

import argparse
import time
from pathlib import Path

import pytorch_lightning as lightning
import timm
import torch
from torch.utils.data import DataLoader
from torchvision import datasets, transforms


class Classifier(lightning.LightningModule):
    def __init__(self, network: torch.nn.Module) -> None:
        super().__init__()
        self.network = network

    def training_step(self, batch: list[torch.Tensor]) -> torch.Tensor:
        return torch.nn.functional.cross_entropy(self.network(batch[0]), batch[1])

    def test_step(self, batch: list[torch.Tensor]) -> None:
        self.log("accuracy", (self.network(batch[0]).argmax(1) == batch[1]).float().mean())

    def configure_optimizers(self) -> dict[str, object]:
        optimizer = torch.optim.AdamW(self.parameters())
        steps = int(self.trainer.estimated_stepping_batches)
        schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, steps)
        return {"optimizer": optimizer, "lr_scheduler": {"scheduler": schedule, "interval": "step"}}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("folder", type=Path)
    parser.add_argument("--size", type=int, default=224, help="the side of an image, in pixels")
    parser.add_argument("--epochs", type=int, default=2)
    parser.add_argument("--eager", action="store_true", help="leave faltung out, to compare")
    args = parser.parse_args()

    lightning.seed_everything(0)
    prepare = transforms.Compose(
        [
            transforms.Resize((args.size, args.size)),
            transforms.ToTensor(),
            transforms.Normalize(timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD),
        ]
    )
    train, test = (datasets.ImageFolder(args.folder / name, prepare) for name in ("train", "test"))
    network = timm.create_model("resnet18.a1_in1k", True, num_classes=len(train.classes))
    model = Classifier(network)
    if not args.eager:
        model = torch.compile(model, backend="faltung")

    trainer = lightning.Trainer(
        accelerator="cpu", max_epochs=args.epochs, logger=False, enable_checkpointing=False
    )
    start = time.perf_counter()
    trainer.fit(model, DataLoader(train, min(32, len(train)), shuffle=True, drop_last=True))
    print(f"trained in {time.perf_counter() - start:.0f} s")
    trainer.test(model, DataLoader(test, 64))


if __name__ == "__main__":
    main()
