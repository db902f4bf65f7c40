"""Tells from its contents what a source is."""

from __future__ import annotations

from typing import Any

from colsnap.codecs import nest
from colsnap.engine.catalog import versions
from colsnap.engine.storage import Location, StorageOptions, locate
from colsnap.engine.write.intake import speaks_arrow
from colsnap.errors import FormatError, UsageError
from colsnap.formats import blockformat, npy
from colsnap.formats.arrow import huggingface
from colsnap.formats.base import folders, streams
from colsnap.formats.base.foreign import Foreign, selected
from colsnap.formats.tensorflow import snapshot, snapshot_layout, tf_spec, tfrecord
from colsnap.formats.tensorflow.framing import TFRECORD

_MAGIC = {
    "Parquet": (b"PAR1", b"PARE"),
    "Arrow IPC": (b"ARROW1", b"\xff\xff\xff\xff"),
    "NumPy .npy": (b"\x93NUMPY",),
}
_READERS = {
    "TFRecord": tfrecord.open_records,
    "NumPy .npy": npy.open_arrays,
    "BlockFormat": blockformat.open_blocks,
}


def open_foreign(
    source: Any, spec: Any = None, columns: Any = None, storage_options: StorageOptions = None
) -> Foreign:
    """What an Arrow object, a path, a pattern or a list of paths holds.

    `spec` overrides what the source implies, and `columns` picks some of them as `open` does.
    """
    if spec is not None:
        spec = nest.as_spec(nest.map_leaves(tf_spec.from_tensorflow, spec))
    columns = None if columns is None else nest.listed(columns)
    if speaks_arrow(source) or type(source).__name__ in ("Series", "LazyFrame"):
        from colsnap.formats.arrow import tables

        return tables.open_object(source, spec, columns)
    paths = source if isinstance(source, list | tuple) else [source]
    if not paths:
        raise UsageError("the list of files to convert is empty")
    named = [locate(path, storage_options) for path in paths]
    places = [place for path in named for place in folders.expand(path)]
    files = []
    for place in places:
        if not place.is_folder():
            files.append(place)
        elif versions.numbers(place):
            raise UsageError(f"{place} is a colsnap dataset already")
        elif (layout := snapshot_layout.find(place)) is None:
            files += huggingface.files_in(place) or folders.files_in(place)
        elif len(places) == 1:
            return _with_columns(snapshot.open_snapshot(layout, spec), columns)
        else:
            raise UsageError(f"{place} is a snapshot, which must be converted on its own")
    if (format := _format_of(files)) in _READERS:
        return _with_columns(_READERS[format](files, spec), columns)
    from colsnap.formats.arrow import tables

    return tables.open_files(format, files, folders.partitions(files, named), spec, columns)


def _with_columns(foreign: Foreign, columns: list[Any] | None) -> Foreign:
    return foreign if columns is None else selected(foreign, columns)


def _format_of(files: list[Location]) -> str:
    found: dict[str, Location] = {}
    for file in files:
        if (format := _recognised(file)) is None:
            hint = "; choose the data files with a pattern" if len(files) > 1 else ""
            raise FormatError(
                f"{file} is no TFRecord, {', '.join(_MAGIC)} or BlockFormat file, "
                f"or is damaged at offset 0{hint}"
            )
        if format != "empty":  # which suits any format
            found.setdefault(format, file)
    if len(found) > 1:
        mix = " and ".join(f"{file} is {format}" for format, file in found.items())
        raise FormatError(f"the files are of different formats: {mix}")
    return next(iter(found), "TFRecord")


def _recognised(file: Location) -> str | None:
    # A TFRecord's header has a CRC, so nothing else passes for one.
    if TFRECORD.starts(head := file.read(0, 16)):
        return "TFRecord"
    for format, magic in _MAGIC.items():
        if head.startswith(magic):
            return format
    if not (head := bytes(streams.open_compressed(file, head).read(12))):
        return "empty"
    if TFRECORD.starts(head):
        return "TFRecord"
    return "BlockFormat" if blockformat.recognises(file) else None
