"""Tells from its contents what a source is."""

from __future__ import annotations

import glob
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from colsnap.codecs import nest
from colsnap.engine.storage import Location, locate
from colsnap.errors import FormatError, NotFoundError, UsageError
from colsnap.formats import blockformat, snapshot, snapshot_layout, tf_spec, tfrecord
from colsnap.formats.framing import TFRECORD
from colsnap.formats.source import Source


class FileFormat(NamedTuple):
    """A format of single files, of which a source may have many."""

    name: str
    recognises: Callable[[Location], bool]
    open: Callable[[Sequence[Location], Any], Source]


FILE_FORMATS = [
    FileFormat("TFRecord", tfrecord.recognises, tfrecord.open_records),
    FileFormat("BlockFormat", blockformat.recognises, blockformat.open_blocks),
]


def open_source(source: Any, spec: Any = None) -> Source:
    """What a path, a pattern or a list of them holds. `spec` overrides what the files imply."""
    if spec is not None:
        spec = nest.as_spec(nest.map_leaves(tf_spec.from_tensorflow, spec))
    paths = source if isinstance(source, list | tuple) else [source]
    places = [place for path in paths for place in _expand(locate(path))]
    if not places:
        raise UsageError("the list of files to convert is empty")
    files = []
    for place in places:
        if not place.is_folder():
            files.append(place)
        elif (layout := snapshot_layout.find(place)) is None:
            files += _files_in(place)
        elif len(places) == 1:
            return snapshot.open_snapshot(layout, spec)
        else:
            raise UsageError(f"{place} is a snapshot, which must be converted on its own")
    return _file_format(files).open(files, spec)


def _is_clutter(name: str) -> bool:
    """Whether this names one of the files that systems leave beside data, such as `_SUCCESS`."""
    return name.startswith((".", "_")) or name in ("Thumbs.db", "desktop.ini")


def _expand(place: Location) -> list[Location]:
    """The path itself if it exists, and otherwise what it matches as a pattern."""
    known = place
    while not known.exists():
        known = known.parent
    if known == place:
        return [place]
    pattern = glob.escape(known.path) + place.path[len(known.path) :]
    found = [match for match in Location(pattern).glob() if not _is_clutter(match.name)]
    if not found:
        raise NotFoundError(f"there is no file or folder {place}")
    return found


def _files_in(folder: Location) -> list[Location]:
    files = [folder / name for name in folder.names() if not _is_clutter(name)]
    if not files:
        raise FormatError(f"{folder} holds no data files")
    if inner := next((file for file in files if file.is_folder()), None):
        raise FormatError(
            f"{folder} is no snapshot, and holds the folder {inner.name!r}; "
            "name the files to convert with a pattern"
        )
    return files


def _file_format(files: list[Location]) -> FileFormat:
    found: dict[FileFormat, Location] = {}
    for file in files:
        kind = next((kind for kind in FILE_FORMATS if kind.recognises(file)), None)
        if kind is None:
            names = " or ".join(kind.name for kind in FILE_FORMATS)
            hint = "; choose the data files with a pattern" if len(files) > 1 else ""
            raise FormatError(f"{file} is no {names} file, or is damaged at offset 0{hint}")
        if kind not in found and TFRECORD.open(file).head(1):  # an empty file suits any format
            found[kind] = file
    if len(found) > 1:
        mix = " and ".join(f"{file} is {kind.name}" for kind, file in found.items())
        raise FormatError(f"the files are of different formats: {mix}")
    return next(iter(found), FILE_FORMATS[0])
