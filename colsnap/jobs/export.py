"""Writes datasets out in other formats."""

from __future__ import annotations

import operator
import re
from collections.abc import Iterator
from typing import Any

from colsnap import dataset
from colsnap.dataset import Dataset, source_of
from colsnap.engine.catalog import versions
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.errors import ExistsError, UsageError
from colsnap.formats import blockformat
from colsnap.formats.base.target import Target
from colsnap.formats.tensorflow import snapshot_export, tfrecord_export
from colsnap.jobs.convert import progress_bar

# Each format, with the compressions that its readers know.
FORMATS = {
    "tf-v2": ("gzip", "snappy"),
    "tf-v1": ("gzip", "snappy"),
    "tfrecord": ("gzip", "zlib"),
    "blockformat": ("gzip",),
    "parquet": ("snappy", "zstd", "gzip", "none"),
    "arrow": ("zstd", "lz4"),
}
_SUFFIXES = {"parquet": "parquet", "arrow": "arrow", "feather": "arrow", "tfrecord": "tfrecord"}
MAX_SHARDS = 100_000

# Every path that an export, or `Dataset.save`, makes inside its folder.
_EXPORTED = re.compile(
    r"snapshot\.metadata|dataset_spec\.pb|\d+(/\d+\.shard(/\d+\.snapshot)?)?"
    r"|part-\d+-of-\d+(\.(tfrecord|parquet|arrow))?(\.(gz|zz))?"
)


def export(
    ds: Dataset | PathLike,
    target: PathLike,
    format: str | None = None,
    *,
    compression: str | None = None,
    shards: int = 1,
    overwrite: bool = False,
    float32: bool = False,
    progress: bool = True,
    storage_options: StorageOptions = None,
) -> None:
    """Write a dataset in another format. The export appears whole, or not at all.

    Args:
        ds: a dataset, or the path of one.
        target: the folder of a snapshot or of several files, or else the one file.
        format: one of `FORMATS`. By default, the one that the target's suffix names.
        compression: one that `FORMATS` lists for it. By default none, but Snappy for Parquet.
        shards: how many data files to write.
        overwrite: whether to replace a file, or the folder of an earlier export.
        float32: for TFRecord, round floats that float32 cannot hold, instead of refusing them.
        progress: whether to show progress, if stderr is a terminal.
        storage_options: for the dataset and the target, where they are in a bucket.

    Raises:
        SpecError: the format cannot hold a column exactly, or its reader would crash on it.
    """
    if not isinstance(ds, Dataset):
        ds = dataset.open(ds, storage_options=storage_options)
    place = locate(target, storage_options)
    if format is None and not (format := _SUFFIXES.get(place.name.rpartition(".")[2].lower())):
        raise UsageError(f"the name of {place} implies no format; give one of {', '.join(FORMATS)}")
    plan = _plan(source_of(ds), format, compression, shards, float32)
    _check_place(ds, place, format, overwrite)
    with (
        progress_bar("export", len(ds), progress) as bar,
        place.staged(overwrite=overwrite) as draft,
    ):
        for index, name in enumerate(plan.shards):
            file = draft / name if name else draft
            file.parent.make_folder()
            run = range(len(ds) * index // shards, len(ds) * (index + 1) // shards)
            plan.write(file, range(index, len(ds), shards) if plan.in_turns else run, bar.update)
        for name, data in plan.extras.items():
            (draft / name).write([data])


def _plan(source: Source, format: str, compression: Any, shards: Any, float32: bool) -> Target:
    if not isinstance(format, str) or format not in FORMATS:
        raise UsageError(f"format must be one of {', '.join(FORMATS)}; found {format!r}")
    compression = compression.lower() if isinstance(compression, str) else compression
    if compression not in (None, *FORMATS[format]):
        choices = " or ".join(FORMATS[format])
        raise UsageError(f"{format} can be compressed with {choices}, found {compression!r}")
    if not hasattr(shards, "__index__") or not 1 <= shards <= MAX_SHARDS:
        raise UsageError(f"shards must be from 1 to {MAX_SHARDS:,}, found {shards!r}")
    shards = operator.index(shards)
    if float32 and format != "tfrecord":
        raise UsageError("float32 applies only to the tfrecord format")
    if format in ("parquet", "arrow"):
        from colsnap.formats.arrow import table_export

        return table_export.target(source, format, compression, shards)
    if format == "tfrecord":
        return tfrecord_export.target(source, compression, shards, float32)
    if format == "blockformat":
        return blockformat.target(source, compression, shards)
    return snapshot_export.target(source, int(format[-1]), compression, shards)


def _check_place(ds: Dataset, place: Location, format: str, overwrite: bool) -> None:
    if format.startswith("tf-v") and (special := re.search(r"[*?\[\\]", place.path)):
        raise UsageError(
            f"TensorFlow takes the {special[0]!r} in {place} as a pattern, and would load no "
            "elements; export to another path"
        )
    for reader in source_of(ds).origins():
        paths = sorted((f"{reader.root.path}/", f"{place.path}/"), key=len)
        if paths[1].startswith(paths[0]):
            raise UsageError(f"{place} overlaps the dataset that is exported, {reader.root}")
    if overwrite:
        check_replaceable(place)


def check_replaceable(place: Location) -> None:
    """Raise if this is a file of a dataset, or a folder with more in it than an export."""
    if not place.exists():
        return
    if place.parent.name in ("shards", "versions") and versions.numbers(place.parent.parent):
        raise ExistsError(f"{place} is part of a dataset, so it is not overwritten")
    if place.is_folder() and (other := next(_strangers(place, ""), None)):
        raise ExistsError(f"{place} is not overwritten: it holds {other!r}, which no export wrote")


def _strangers(folder: Location, prefix: str) -> Iterator[str]:
    """The paths in a folder that are not part of an export."""
    for name in folder.names():
        entry, path = folder / name, prefix + name
        if name in (".DS_Store", "_SUCCESS", "Thumbs.db") or name.startswith("._"):
            known = not entry.is_folder()
        else:
            is_folder = name.isdigit() or name.endswith(".shard")
            known = bool(_EXPORTED.fullmatch(path)) and entry.is_folder() == is_folder
        if not known:
            yield path
        elif entry.is_folder():
            yield from _strangers(entry, f"{path}/")
