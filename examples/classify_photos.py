"""Trains a classifier on a tree of photographs, with balanced classes, under Lightning.

    python classify_photos.py photos run

The folder `photos` has a folder of images for each class. The dataset and the checkpoints go into
`run`, and the same command resumes, with the very crops that an unbroken run would have had.
"""

import argparse
from collections.abc import Callable
from functools import partial
from pathlib import Path

import lightning
import numpy as np
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from torch import nn

import colsnap
import colsnap.images
from colsnap.torch import Loader
from colsnap.torch.lightning import ExactResume


def balanced(path: Path, batch: int, transform: Callable) -> Loader:
    """Draws each class equally often. A thread prepares the next batch while the model works."""
    labels = colsnap.open(path, "label")[:]["label"]  # reads no image
    weights = 1 / np.bincount(labels)[labels]
    return Loader(colsnap.open(path), batch, weights=weights, transform=transform, prefetch=1)


def decode(batch: dict, size: int) -> tuple[torch.Tensor, torch.Tensor]:
    pixels = colsnap.images.decode(batch["image"], size, "random", flip=True, names=batch["path"])
    return torch.from_numpy(pixels).permute(0, 3, 1, 2), batch["label"]


class Classifier(lightning.LightningModule):
    def __init__(self, path: Path, batch: int, size: int) -> None:
        super().__init__()
        self.path, self.batch, self.size = path, batch, size
        self.layers = nn.Sequential()
        for narrow, wide in (3, 32), (32, 64), (64, 128), (128, 256):
            self.layers.extend([nn.Conv2d(narrow, wide, 3, 2, 1), nn.GroupNorm(8, wide), nn.ReLU()])
        classes = colsnap.open(path).spec["label"].classes
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, len(classes))])

    def train_dataloader(self) -> Loader:
        return balanced(self.path, self.batch, partial(decode, size=self.size))

    def training_step(self, batch: tuple[torch.Tensor, torch.Tensor]) -> torch.Tensor:
        pixels, labels = batch
        loss = nn.functional.cross_entropy(self.layers(pixels / 255), labels)
        self.log("loss", loss, prog_bar=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), 1e-3)


def main(args: argparse.Namespace) -> None:
    try:
        colsnap.open(path := args.run / "photos")
    except colsnap.NotFoundError:
        colsnap.convert(args.photos, path)

    torch.manual_seed(0)
    saver = ModelCheckpoint(args.run, every_n_train_steps=args.save_every, save_last=True)
    callbacks = [ExactResume(), saver]
    trainer = lightning.Trainer(max_epochs=args.epochs, callbacks=callbacks, logger=False)
    trainer.fit(Classifier(path, args.batch, args.size), ckpt_path="last")
    trainer.save_checkpoint(args.run / "model.ckpt", weights_only=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("photos", type=Path)
    parser.add_argument("run", type=Path)
    parser.add_argument("--size", type=int, default=224, help="the side of a crop")
    parser.add_argument("--batch", type=int, default=64, help="photographs for each rank")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--save-every", type=int, default=500)
    main(parser.parse_args())
