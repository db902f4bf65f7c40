"""Writes datasets out in other formats."""

from __future__ import annotations

import operator

from colsnap import dataset
from colsnap.dataset import Dataset, source_of
from colsnap.engine.catalog import versions
from colsnap.engine.read.source import Source
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.errors import UsageError
from colsnap.formats import table
from colsnap.formats.base.target import Advance, Settings, Target
from colsnap.jobs import overwriting
from colsnap.jobs.convert import progress_bar
from colsnap.jobs.overwriting import Output

MAX_SHARDS = 100_000
_PACKINGS = {"gz": "gzip", "zst": "zstd"}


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
        format: such as `"parquet"`, `"tfrecord"` or `"tf-v2"`. By default, the one that the
            target's suffix names.
        compression: one that the format's readers know. By default none, but Snappy for Parquet.
        shards: how many data files to write.
        overwrite: whether to replace a file, or an earlier export's folder if it is unchanged.
        float32: for TFRecord, round floats that float32 cannot hold, instead of refusing them.
        progress: whether to show progress, if stderr is a terminal.
        storage_options: for the dataset and the target, where they are in a bucket.

    Raises:
        SpecError: the format cannot hold a column exactly, or its reader would crash on it.
    """
    if not isinstance(ds, Dataset):
        ds = dataset.open(ds, storage_options=storage_options)
    source, place = source_of(ds), locate(target, storage_options)
    if format is None:
        format, implied = _implied_format(place)
        compression = compression or implied
    compression = compression.lower() if isinstance(compression, str) else compression
    if not hasattr(shards, "__index__") or not 1 <= shards <= MAX_SHARDS:
        raise UsageError(f"shards must be from 1 to {MAX_SHARDS:,}, found {shards!r}")
    layout = _layout(source, Settings(format, place, compression, operator.index(shards), float32))
    output = Output(place, overwrite, _folders_read(source, place))
    with progress_bar("export", source.count, progress) as bar:
        _write(layout, source.count, output, bar.update)


def _implied_format(place: Location) -> tuple[str, str | None]:
    """The format that a name implies, and the compression of one such as `train.jsonl.gz`."""
    stem, _, ending = place.name.lower().rpartition(".")
    packing = _PACKINGS.get(ending)
    for name, format in table.writers().items():
        if (stem if packing else place.name.lower()).endswith(format.suffixes):
            return name, packing
    choices = ", ".join(table.writers())
    raise UsageError(f"the name of {place} implies no format; give one of {choices}")


def _layout(source: Source, settings: Settings) -> Target:
    """Check the settings against the format's row in the table, and ask its module."""
    name, formats = settings.format, table.writers()
    if not isinstance(name, str) or name not in formats:
        raise UsageError(f"format must be one of {', '.join(formats)}; found {name!r}")
    format = formats[name]
    if settings.compression not in (None, *format.compressions):
        choices = " or ".join(format.compressions) or "nothing"
        raise UsageError(f"{name} can be compressed with {choices}, found {settings.compression!r}")
    for other_name, other in formats.items():
        for option in other.options:
            if getattr(settings, option) and option not in format.options:
                raise UsageError(f"{option} applies to the {other_name} format, and not to {name}")
    layout: Target = format.module.target(source, settings)
    return layout


def _folders_read(source: Source, place: Location) -> list[Location]:
    roots = dict.fromkeys(origin.root for origin in source.origins())
    for root in roots:
        shorter, longer = sorted((f"{root.path}/", f"{place.path}/"), key=len)
        if longer.startswith(shorter):
            raise UsageError(f"{place} overlaps the dataset that is exported, {root}")
    return [folder for root in roots for folder in versions.folders(root)]


def _write(layout: Target, count: int, output: Output, advance: Advance) -> None:
    def rows(index: int) -> range:
        shards = len(layout.shards)
        run = range(count * index // shards, count * (index + 1) // shards)
        return range(index, count, shards) if layout.in_turns else run

    files = {path: layout.contents(rows(at), advance) for at, path in enumerate(layout.shards)}
    if "" in files:
        overwriting.write_file(output, files[""])
        return
    extras = {path: [data] for path, data in layout.extras.items()}
    blank = layout.contents(range(0), advance)
    overwriting.write_folder(output, {**files, **extras}, blank, layout.blank_name)
