"""Tells from its contents what a source is, by asking each format in the table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Protocol, TypeAlias, cast

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames, Spec
from colsnap.engine.catalog import versions
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.write.intake import speaks_arrow
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats import table
from colsnap.formats.base import folders, streams
from colsnap.formats.base.foreign import Foreign, Request, selected
from colsnap.formats.table import Format
from colsnap.formats.tensorflow import tf_spec

_HEAD = 16  # the bytes of a file that each format is shown


class ArrowStream(Protocol):
    """A table, stream or data frame of any library that speaks Arrow."""

    def __arrow_c_stream__(self) -> object: ...


ForeignSource: TypeAlias = "PathLike | Sequence[PathLike] | ArrowStream"


def open_foreign(
    source: ForeignSource,
    spec: Spec | None = None,
    columns: ColumnNames | None = None,
    storage_options: StorageOptions = None,
) -> Foreign:
    """What an Arrow object, a path, a pattern or a list of paths holds.

    `spec` overrides what the source implies, and `columns` picks some of them as `open` does.
    """
    if spec is not None:
        spec = nest.as_spec(nest.map_leaves(tf_spec.from_tensorflow, spec))
    picked = None if columns is None else nest.listed(columns)
    if speaks_arrow(source) or type(source).__name__ in ("Series", "LazyFrame"):
        from colsnap.formats.arrow import tables

        return tables.open_object(source, spec, picked)
    paths = source if isinstance(source, list | tuple) else [cast(PathLike, source)]
    if not paths:
        raise UsageError("the list of files to convert is empty")
    named = [locate(path, storage_options) for path in paths]
    found = _open_paths(Request(named, [], spec, picked))
    return found if picked is None or found.picks_columns else selected(found, picked)


def _open_paths(request: Request) -> Foreign:
    places = [place for path in request.named for place in folders.expand(path)]
    files: list[Location] = []
    for place in places:
        held = _open_folder(place, request) if place.is_folder() else [place]
        if isinstance(held, list):
            files += held
        elif len(places) == 1:
            return replace(held, places=[*held.places, place])
        else:
            raise UsageError(f"{place} ({held.kind}) must be converted on its own")
    found: Foreign = _format_of(files).module.read(replace(request, files=files))
    spec = request.spec if found.spec is None and not found.picks_columns else found.spec
    return replace(found, spec=spec, places=[*places, *files])


def _open_folder(folder: Location, request: Request) -> Foreign | list[Location]:
    if versions.numbers(folder):
        raise UsageError(f"{folder} is a colsnap dataset already")
    if folder.is_remote and (folder / folders.UPLOAD_RECORD).exists():
        raise CorruptError(f"{folder} is an export whose upload has not finished")
    found = (format.module.open_folder(folder, request) for format in table.readers("folder"))
    return next(filter(None, found), None) or folders.files_in(folder)


def _format_of(files: list[Location]) -> Format:
    formats = table.readers("files")
    found: dict[Format, Location] = {}
    for file in files:
        head = file.read(0, _HEAD)
        if format := _recognised(file, head):
            found.setdefault(format, file)
        elif len(streams.open_compressed(file, head).read(1)):  # an empty file suits any format
            hint = "; choose the data files with a pattern" if len(files) > 1 else ""
            raise FormatError(
                f"{file} is no {table.either(formats)} file, or is damaged at offset 0{hint}"
            )
    if len(found) > 1:
        mix = " and ".join(f"{file} is {format.title}" for format, file in found.items())
        raise FormatError(f"the files are of different formats: {mix}")
    return next(iter(found), formats[0])


def _recognised(file: Location, head: bytes) -> Format | None:
    damage = None
    for format in table.readers("files"):
        try:
            magic = format.magic
            if head.startswith(magic) if magic else format.module.recognises(file, head):
                return format
        except CorruptError as error:  # such as text that starts like a zlib stream by chance
            damage = damage or error
    if damage:
        raise damage
    return None
