"""Trains a classifier on a tree of photographs, with balanced classes, under Lightning.

    python classify_photos.py photos run

The folder `photos` has a folder of images for each class. The dataset and the checkpoints go into
`run`, and the same command resumes, with the very crops that an unbroken run would have had.
"""

import argparse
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


class Classifier(lightning.LightningModule):
    def __init__(self, path: Path, batch: int, size: int) -> None:
        super().__init__()
        self.photos, self.batch, self.size = colsnap.open(path), batch, size
        self.labels = colsnap.open(path, "label")[:]["label"]  # reads no image
        self.layers = nn.Sequential()
        for narrow, wide in (3, 32), (32, 64), (64, 128), (128, 256):
            self.layers.extend([nn.Conv2d(narrow, wide, 3, 2, 1), nn.GroupNorm(8, wide), nn.ReLU()])
        classes = len(self.photos.spec["label"].classes)
        self.layers.extend([nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(256, classes)])

    def train_dataloader(self) -> Loader:
        weights = 1 / np.bincount(self.labels)[self.labels]  # so each class is drawn equally often
        # A thread decodes the next batches while the model works, so no process is needed.
        return Loader(self.photos, self.batch, weights=weights, transform=self.decode, prefetch=2)

    def decode(self, batch: dict) -> tuple[torch.Tensor, torch.Tensor]:
        pixels = colsnap.images.decode(
            batch["image"], self.size, "random", True, names=batch["path"]
        )
        return torch.from_numpy(pixels).permute(0, 3, 1, 2), batch["label"]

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
