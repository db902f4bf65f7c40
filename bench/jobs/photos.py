"""A folder of photographs for each class: convert, balance, and run an epoch under Lightning.

The job runs twice. First the decoder is left out, and a file's size stands for its pixels. Then
each side decodes random crops. The peers read the files where they lie, so they prepare little.
"""

from __future__ import annotations

import io
import os
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

import numpy as np

import colsnap
from bench.harness import QUICK_DIVISOR, Bench
from bench.images_peers import BATCH, SIDE, cropped
from bench.jobs import models
from bench.jobs.race import CORES, Job, Stack, Watch, race, rounds
from bench.photographs import photographs
from bench.report import Row
from bench.workloads import WrongValue

COUNT, DISTINCT, CLASSES = 20_480, 512, 10  # class n has a share in proportion to 1 / (n + 1)
_LABEL = 1 << 32


def run(bench: Bench) -> Iterator[Row | str]:
    job = make(bench)
    yield from race(bench, job, STACKS)
    decoding = replace(job, marks_of=_labels, check=partial(_check_balance, job.steps * BATCH))
    found = yield from rounds(bench, decoding, [DecodingColsnap, DecodingFiles], 1)
    for work, figure in ("with the decoder", "whole job"), ("peak memory, decoding", "peak memory"):
        if figures := {name: own[figure] for name, own in found.items() if figure in own}:
            yield Row(work, job.name, figures, unit="s" if figure == "whole job" else "B")
    yield from models.step(bench, "photos", models.classifier, BATCH, SIDE, bench.scratch())


def make(bench: Bench) -> Job:
    count, distinct = (BATCH * 10, DISTINCT // QUICK_DIVISOR) if bench.quick else (COUNT, DISTINCT)
    shares, raw, marks = 1 / np.arange(1, CLASSES + 1), bench.scratch(), []
    labels = np.random.default_rng(0).choice(CLASSES, count, p=shares / shares.sum()).tolist()
    for number, label, file in zip(
        range(count), labels, cycle(photographs(distinct)), strict=False
    ):
        (raw / f"class-{label}").mkdir(parents=True, exist_ok=True)
        (raw / f"class-{label}/{number:06}.jpg").write_bytes(file)
        marks.append(label * _LABEL + len(file))
    return Job("photos", raw, count // BATCH, _marks, partial(_check, np.array(marks)))


def _labels(batch: Any) -> np.ndarray:
    return batch[1].numpy() * _LABEL


def _marks(batch: Any) -> np.ndarray:
    return _labels(batch) + batch[0].numpy()


def _check(known: np.ndarray, marks: np.ndarray) -> None:
    if not np.isin(marks, known).all():
        raise WrongValue("a file came with another label, or another size")
    _check_balance(len(known), marks)


def _check_balance(count: int, marks: np.ndarray) -> None:
    drawn, share = np.bincount(marks // _LABEL, minlength=CLASSES), count / CLASSES
    if len(marks) != count or abs(drawn - share).max() > 5 * share**0.5:
        raise WrongValue(f"the classes came {drawn.tolist()} times, and not {share} each")


class UnderLightning(Stack):
    def loader(self) -> Any:
        raise NotImplementedError

    def callbacks(self) -> list[Any]:
        return []

    def train(self, watch: Watch) -> None:
        import lightning
        import torch

        class Module(lightning.LightningModule):
            train_dataloader = self.loader

            def training_step(self, batch: Any) -> None:
                self.saves = watch(batch)

            def on_train_batch_end(self, *_: Any) -> None:
                if self.saves:
                    self.trainer.save_checkpoint("saved.ckpt")

            def configure_optimizers(self) -> Any:
                return torch.optim.SGD([torch.zeros(1)])

        quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False}
        trainer = lightning.Trainer(
            accelerator="cpu",
            max_epochs=1,
            callbacks=self.callbacks(),
            enable_checkpointing=False,
            **quiet,
        )
        trainer.fit(Module(), ckpt_path="saved.ckpt" if watch.resume else None, weights_only=False)


class DecodingColsnap(UnderLightning):
    name = "colsnap"
    modules = "lightning", "examples.classify_photos"

    def prepare(self) -> None:
        colsnap.convert(self.raw, "photos")

    def transform(self, batch: Any) -> Any:
        from examples.classify_photos import decode

        return decode(batch, SIDE)

    def loader(self) -> Any:
        from examples.classify_photos import balanced

        return balanced(Path("photos"), BATCH, self.transform)

    def callbacks(self) -> list[Any]:
        from colsnap.torch.lightning import ExactResume

        return [ExactResume()]


class Colsnap(DecodingColsnap):
    def transform(self, batch: Any) -> Any:
        import torch

        return torch.tensor(list(map(len, batch["image"]))), batch["label"]


class Files(UnderLightning):
    """What torchvision's `ImageFolder` does, with a weighted sampler and a `StatefulDataLoader`."""

    name = "files + DataLoader"
    modules = "lightning", "torchdata.stateful_dataloader", "PIL.JpegImagePlugin"
    workers = CORES

    def transform(self, file: bytes) -> Any:
        return len(file)

    def __getitem__(self, index: int) -> tuple[Any, int]:
        path, label = self.samples[index]
        with open(path, "rb") as file:
            return self.transform(file.read()), label

    def loader(self) -> Any:
        import torch
        from torchdata.stateful_dataloader import StatefulDataLoader

        self.samples = [
            (f"{folder}/{name}", label)
            for label, folder in enumerate(sorted(map(str, self.raw.iterdir())))
            for name in sorted(os.listdir(folder))
        ]
        labels = np.array([label for _, label in self.samples])
        weights, seeded = 1 / np.bincount(labels)[labels], torch.Generator().manual_seed(0)
        sampler = torch.utils.data.WeightedRandomSampler(weights, len(labels), generator=seeded)
        return StatefulDataLoader(self, BATCH, sampler=sampler, num_workers=self.workers)


class FilesAlone(Files):
    name, workers = "files + DataLoader, no workers", 0


class DecodingFiles(Files):
    def transform(self, file: bytes) -> Any:
        from PIL import Image

        return cropped(Image.open(io.BytesIO(file)))


STACKS = Colsnap, Files, FilesAlone
