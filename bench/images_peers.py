"""Each library's way from JPEG files to shuffled batches of random crops, flipped at random.

A pipeline takes the files and a new folder for its own copy of them. A loop over its result is an
epoch of `(images, numbers)`: uint8 `[n, SIDE, SIDE, 3]`, and the place of each among the files.
"""

from __future__ import annotations

import io
import os
import random
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import colsnap

SIDE, BATCH, SHARDS, BUFFER = 224, 64, 8, 1000
CORES = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
AREA = 0.08, 1.0
_WORKERS = {"num_workers": CORES, "persistent_workers": True, "multiprocessing_context": "fork"}

Pipeline = Callable[[list[Path], Path], Iterable[Any]]


def cropped(image: Any, draft: bool = False) -> Any:
    """The calls that torchvision makes on a PIL image for a random crop, a flip and a tensor."""
    import torch
    from PIL import Image

    from colsnap.images.crops import DRAWS, random_box

    width, height = image.size
    box = random_box(width, height, AREA, [random.random() for _ in range(DRAWS)])
    if draft:  # down to twice the result's pixels, as colsnap does
        factor = max(1, min(box.width, box.height) / (2 * SIDE))
        image.draft("RGB", (int(width / factor), int(height / factor)))
    left, top, across, down = (length * image.width / width for length in box)
    if image.mode != "RGB":  # `convert` would copy it even so
        image = image.convert("RGB")
    image = image.crop((left, top, left + across, top + down))
    image = image.resize((SIDE, SIDE), Image.Resampling.BILINEAR)
    if random.random() < 0.5:
        image = image.transpose(Image.Transpose.FLIP_LEFT_RIGHT)
    return torch.from_numpy(np.array(image))


def _opened(file: Any) -> Any:
    from PIL import Image

    return Image.open(io.BytesIO(file) if isinstance(file, bytes) else file)


def _decoded(batch: dict[str, Any]) -> tuple[Any, Any]:
    import torch

    images = colsnap.images.decode(batch["image"], SIDE, "random", flip=True)
    return torch.from_numpy(images), batch["number"]


def colsnap_loader(files: list[Path], folder: Path, workers: int = 0) -> Iterable[Any]:
    from colsnap.torch import Loader

    if not folder.exists():
        elements = ({"image": file.read_bytes(), "number": n} for n, file in enumerate(files))
        colsnap.write(folder, elements)
    way = (
        {"num_workers": workers, "multiprocessing_context": "fork"} if workers else {"prefetch": 1}
    )
    return Loader(colsnap.open(folder), BATCH, shuffle=True, transform=_decoded, **way)


class _Files:
    def __init__(self, files: list[Path], draft: bool) -> None:
        self._files, self._draft = list(map(str, files)), draft

    def __len__(self) -> int:
        return len(self._files)

    def __getitem__(self, number: int) -> tuple[Any, int]:
        return cropped(_opened(self._files[number]), self._draft), number


def files_loader(files: list[Path], folder: Path, draft: bool = False) -> Iterable[Any]:
    from torch.utils.data import DataLoader

    return DataLoader(_Files(files, draft), BATCH, shuffle=True, **_WORKERS)


def webdataset_loader(files: list[Path], folder: Path) -> Iterable[Any]:
    import webdataset

    folder.mkdir()
    pattern, per_shard = str(folder / "%03d.tar"), len(files) // SHARDS
    with webdataset.ShardWriter(pattern, maxcount=per_shard, verbose=0) as writer:
        for number, file in enumerate(files):
            writer.write({"__key__": str(number), "jpg": file.read_bytes(), "cls": number})
    samples = (
        webdataset.WebDataset(sorted(map(str, folder.iterdir())), shardshuffle=SHARDS)
        .shuffle(BUFFER)
        .to_tuple("jpg", "cls")
        .map_tuple(lambda file: cropped(_opened(file)), int)
        .batched(BATCH)
    )
    return webdataset.WebLoader(samples, batch_size=None, **_WORKERS)


def litdata_loader(files: list[Path], folder: Path) -> Iterable[Any]:
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    import litdata
    from litdata.streaming.cache import Cache

    folder.mkdir()
    cache = Cache(str(folder), chunk_size=len(files) // SHARDS)
    for number, file in enumerate(files):
        cache[number] = file.read_bytes(), number
    cache.done()
    cache.merge()
    samples = litdata.StreamingDataset(
        str(folder), shuffle=True, transform=lambda pair: (cropped(_opened(pair[0])), pair[1])
    )
    return litdata.StreamingDataLoader(samples, batch_size=BATCH, **_WORKERS)


def datasets_loader(files: list[Path], folder: Path) -> Iterable[Any]:
    import datasets
    from torch.utils.data import DataLoader, default_collate

    datasets.disable_progress_bars()
    columns = {"image": [{"bytes": file.read_bytes()} for file in files], "n": range(len(files))}
    datasets.Dataset.from_dict(columns).cast_column("image", datasets.Image()).save_to_disk(folder)
    samples = datasets.load_from_disk(folder).with_transform(
        lambda batch: batch | {"image": list(map(cropped, batch["image"]))}
    )

    def collate(rows: list[dict[str, Any]]) -> Any:
        return default_collate([(row["image"], row["n"]) for row in rows])

    return DataLoader(samples, BATCH, shuffle=True, collate_fn=collate, **_WORKERS)


def tf_dataset(files: list[Path], folder: Path, antialias: bool = True) -> Iterable[Any]:
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "3")
    import tensorflow as tf

    folder.mkdir()
    shards = [str(folder / f"{shard}.tfrecord") for shard in range(SHARDS)]
    for shard, path in enumerate(shards):
        with tf.io.TFRecordWriter(path) as writer:
            for number in range(shard, len(files), SHARDS):
                example = tf.train.Example()
                example.features.feature["image"].bytes_list.value.append(
                    files[number].read_bytes()
                )
                example.features.feature["number"].int64_list.value.append(number)
                writer.write(example.SerializeToString())
    types = {"image": tf.string, "number": tf.int64}
    features = {name: tf.io.FixedLenFeature([], dtype) for name, dtype in types.items()}

    def prepare(record: Any) -> tuple[Any, Any]:
        example = tf.io.parse_single_example(record, features)
        corner, size, _ = tf.image.sample_distorted_bounding_box(
            tf.image.extract_jpeg_shape(example["image"]),
            tf.zeros([0, 0, 4]),
            min_object_covered=0,
            aspect_ratio_range=(3 / 4, 4 / 3),
            area_range=AREA,
            max_attempts=10,
            use_image_if_no_bounding_boxes=True,
        )
        window = tf.concat([corner[:2], size[:2]], 0)
        image = tf.image.decode_and_crop_jpeg(example["image"], window, channels=3)
        image = tf.cast(tf.image.resize(image, (SIDE, SIDE), antialias=antialias), tf.uint8)
        return tf.image.random_flip_left_right(image), example["number"]

    parallel = {"num_parallel_calls": tf.data.AUTOTUNE, "deterministic": False}
    return (
        tf.data.Dataset.from_tensor_slices(shards)
        .shuffle(SHARDS)
        .interleave(tf.data.TFRecordDataset, **parallel)
        .shuffle(BUFFER)
        .map(prepare, **parallel)
        .batch(BATCH)
        .prefetch(tf.data.AUTOTUNE)
    )


# Each side's pipeline, and the module that it needs.
PIPELINES: dict[str, tuple[Pipeline, str]] = {
    "colsnap": (colsnap_loader, "colsnap"),
    "colsnap, workers": (partial(colsnap_loader, workers=CORES), "colsnap"),
    "files": (files_loader, "PIL"),
    "webdataset": (webdataset_loader, "webdataset"),
    "litdata": (litdata_loader, "litdata"),
    "datasets": (datasets_loader, "datasets"),
    "tf.data": (tf_dataset, "tensorflow"),
    "files, draft": (partial(files_loader, draft=True), "PIL"),
    "tf.data, aliased": (partial(tf_dataset, antialias=False), "tensorflow"),
}
