"""Folders that TensorFlow Datasets has prepared: Examples, and JSON files that describe them."""

from __future__ import annotations

import json
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

from colsnap.codecs import nest
from colsnap.codecs.aliases import Batch
from colsnap.codecs.protobuf.wire import Spans, Strings
from colsnap.engine.storage import Location
from colsnap.errors import CorruptError, Error, FormatError, NotFoundError
from colsnap.formats.base import folders, splits
from colsnap.formats.base.foreign import Foreign, Part, Request
from colsnap.formats.tensorflow import arrayrecord, framing, tfds_features, tfrecord
from colsnap.formats.tensorflow.features import Key

_FEATURES, _INFO = "features.json", "dataset_info.json"
_TEMPLATE = "{DATASET}-{SPLIT}.{FILEFORMAT}-{SHARD_X_OF_Y}"
_KEPT = ("name", "configName", "version", "description", "citation", "supervisedKeys")


def open_folder(folder: Location, request: Request) -> Foreign | None:
    """One split, with its shards in order. The folder may also hold just the one version."""
    if (found := _find(folder)) is None:
        return None
    folder, names = found
    with folders.trusting(folder / _INFO):
        info = json.loads((folder / _INFO).read())
        stated = {split["name"]: split for split in info.get("splits", [])}
        container = info.get("fileFormat") or "tfrecord"
        shards = [
            shard
            for name in splits.choose(stated, request.split, folder)
            for shard in _shards(info["name"], container, stated[name])
        ]
    if container not in ("tfrecord", "array_record"):
        raise FormatError(f"{folder} has {container!r} files; TFRecord and ArrayRecord are read")
    if not stated:
        raise CorruptError(f"{folder / _INFO} lists no splits")
    if missing := next((name for name, _ in shards if name not in names), None):
        raise NotFoundError(f"{folder} lacks {missing!r}, which its {_INFO} lists")
    with folders.trusting(folder / _FEATURES):
        described = json.loads((folder / _FEATURES).read())
        leaves = tfds_features.leaves_of(described, partial(_labels, folder, names))
    if wanted := request.columns or (
        list(request.spec) if isinstance(request.spec, dict) else None
    ):
        leaves = nest.select(leaves, nest.names_under(leaves, wanted))
    for leaf in nest.flatten(leaves).values():
        leaf.stored()
    spec = nest.map_leaves(lambda leaf: leaf.column, leaves)
    if request.spec is not None:
        spec = nest.select(request.spec, nest.flatten(leaves))
    files = [(folder / name, count) for name, count in shards]
    read = partial(_batches, container, leaves)
    about = {key: info[key] for key in _KEPT if key in info} | {"features": described}
    return Foreign(
        "TFDS dataset",
        partial(read, files),
        spec,
        {"tfds": about},
        sum(count for _, count in shards),
        lambda: [Part(file[0], partial(read, [file])) for file in files],
        picks_columns=True,
    )


def _find(folder: Location) -> tuple[Location, set[str]] | None:
    for _ in ("name", "config", "version"):
        names = {name for name in folder.names() if not name.startswith(".")}
        if names >= {_FEATURES, _INFO}:
            return folder, names
        if len(names) != 1 or not (folder := folder / min(names)).is_folder():
            break
    return None


def _shards(dataset: str, container: str, split: Any) -> Iterator[tuple[str, int]]:
    """The name and the number of examples of each file of a split."""
    if "shardLengths" not in split and int(split.get("numShards", 0)):
        raise FormatError("this early TFDS states no counts; convert its files with a pattern")
    counts = list(map(int, split.get("shardLengths", [])))
    total = f"{len(counts):05}"
    for number, count in enumerate(counts):
        index = f"{number:0{len(total)}}"
        values = {"DATASET": dataset, "SPLIT": split["name"], "FILEFORMAT": container}
        values |= {"SHARD_INDEX": index, "NUM_SHARDS": total, "SHARD_X_OF_Y": f"{index}-of-{total}"}
        pieces = re.split(r"\{(\w+)\}", split.get("filepathTemplate") or _TEMPLATE)
        yield "".join(values[p] if at % 2 else p for at, p in enumerate(pieces)), count


def _labels(folder: Location, names: set[str], name: str) -> list[str] | None:
    if name not in names:
        return None
    return list(filter(None, map(str.strip, (folder / name).read().decode().split("\n"))))


def _batches(container: str, leaves: Any, files: Sequence[tuple[Location, int]]) -> Iterator[Batch]:
    stored = [pair for leaf in nest.flatten(leaves).values() for pair in leaf.stored().items()]
    columns = {Key(False, name): column for name, column in stored}

    def batch(examples: Spans) -> tuple[int, Batch]:
        chunks = {key.name: chunk for key, chunk in tfrecord.chunks_of(examples, columns).items()}
        return len(examples), nest.map_leaves(lambda leaf: leaf.build(chunks), leaves)

    for file, stated in files:
        found = 0
        for count, made in _parsed(container, file, batch):
            found += count
            yield made
        if found != stated:
            raise CorruptError(f"{file} has {found:,} examples, but {_INFO} says {stated:,}")


def _parsed(container: str, file: Location, parse: Callable[[Spans], Any]) -> Iterator[Any]:
    if container == "tfrecord":
        yield from (some.parse(parse) for some in framing.interleave([[file]], framing.TFRECORD))
        return
    for records in arrayrecord.records(file):
        try:
            yield parse(Strings.of(records).spans())
        except ValueError as error:
            kind = type(error) if isinstance(error, Error) else CorruptError
            raise kind(f"{file}: {error}") from None
