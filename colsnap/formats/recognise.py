"""Tells from its contents what a source is, by asking each format in the table."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from itertools import chain
from typing import Any, Protocol, TypeAlias, cast

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames, Spec
from colsnap.engine.catalog import versions
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.write.intake import speaks_arrow
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats import table
from colsnap.formats.base import folders, splits, streams
from colsnap.formats.base.foreign import Foreign, Request, TextOptions, selected
from colsnap.formats.table import Format
from colsnap.formats.tensorflow import tf_spec
from colsnap.lazy import is_instance

_HEAD = 16  # the bytes of a file that each format is shown
_HUGGING_FACE = ("Dataset", "DatasetDict", "IterableDataset", "IterableDatasetDict")


class ArrowStream(Protocol):
    """A table, stream or data frame of any library that speaks Arrow."""

    def __arrow_c_stream__(self) -> object: ...


ForeignSource: TypeAlias = "PathLike | Sequence[PathLike] | ArrowStream"


def open_foreign(
    source: ForeignSource,
    spec: Spec | None = None,
    columns: ColumnNames | None = None,
    storage_options: StorageOptions = None,
    *,
    split: str | None = None,
    format: str | None = None,
    **text: Any,
) -> Foreign:
    """What an object, a path, a pattern or a list of paths holds. The arguments are `convert`'s."""
    if spec is not None:
        spec = nest.as_spec(nest.map_leaves(tf_spec.from_tensorflow, spec))
    if (
        split is not None
        and not isinstance(split, str)
        and not _is_hugging_face(split, "NamedSplit")
    ):
        raise UsageError(f"split must be a name, found a {type(split).__name__}")
    if format is not None and format not in list(table.named()):
        raise UsageError(f"format must be one of {', '.join(table.named())}; found {format!r}")
    picked = None if columns is None else nest.listed(columns)
    split = None if split is None else str(split)
    request = Request([], [], spec, picked, split, format, TextOptions(**text))
    if (found := _open_object(source, request)) is None:
        paths = source if isinstance(source, list | tuple) else [cast(PathLike, source)]
        if not paths:
            raise UsageError("the list of files to convert is empty")
        named = [locate(path, storage_options) for path in paths]
        found = _open_paths(replace(request, named=named))
    return found if picked is None or found.picks_columns else selected(found, picked)


def _is_hugging_face(value: object, *classes: str) -> bool:
    return any(is_instance(value, "datasets", name) for name in classes)


def _open_object(source: object, request: Request) -> Foreign | None:
    kind = type(source).__name__
    is_hub = _is_hugging_face(source, *_HUGGING_FACE)
    if not (is_hub or speaks_arrow(source) or kind in ("Series", "LazyFrame")):
        return None
    if request.format is not None:
        raise UsageError(f"format applies to files, and not to a {kind}")
    _check_options(request, kind)
    from colsnap.formats.arrow import huggingface, tables

    if is_hub:
        return huggingface.open_object(source, request.spec, request.columns, request.split)
    splits.choose([], request.split, f"a {kind}")
    return tables.open_object(source, request.spec, request.columns)


def _check_options(request: Request, title: str, allowed: Sequence[str] = ()) -> None:
    for option, value in request.text._asdict().items():
        if value is not None and option not in allowed:
            takers = table.either([f for f in table.FORMATS if option in f.text_options])
            raise UsageError(f"{option} applies to {takers}, and not to {title}")


def _open_paths(request: Request) -> Foreign:
    matches = [folders.expand(path) for path in request.named]
    places = list(chain.from_iterable(matches))
    groups: list[list[Location]] = [[] for _ in matches]
    listed: set[Location] = set()  # by a folder's format, which has chosen the split itself
    for group, some in zip(groups, matches, strict=True):
        for place in some:
            if not place.is_folder():
                group.append(place)
            elif (held := _open_folder(place, request)) is None:
                group += folders.files_in(place)
            elif isinstance(held, list):
                group += held
                listed.update(held if request.split or len(some) == 1 else ())
            elif len(places) == 1:
                return replace(held, places=[*held.places, place])
            else:
                raise UsageError(f"{place} ({held.kind}) must be converted on its own")
    every = list(chain.from_iterable(groups))
    files = every if listed.issuperset(every) else _of_split(request, groups)
    found = read_files(replace(request, files=files))
    return replace(found, places=[*found.places, *places, *files])


def _of_split(request: Request, groups: list[list[Location]]) -> list[Location]:
    """The wanted files, given those that each of the user's paths leads to."""

    def pick(named: list[Location], files: list[Location]) -> list[Location]:
        paths = folders.paths_below(top := folders.top_of(named), files)
        return splits.pick(files, paths, request.split, named[0] if len(named) == 1 else top)

    every = list(chain.from_iterable(groups))
    wanted = set(every if request.split is None else pick(request.named, every))
    chosen: list[Location] = []
    for path, group in zip(request.named, groups, strict=True):
        files = [file for file in group if file in wanted]
        if group != [path]:  # a file that the user lists is taken as given
            files = pick([path], files) if request.split is None else files
            by_name = all(fnmatchcase(file.name, path.name) for file in files)
            splits.check_shards(files, path.name if by_name else "*")
        chosen += files
    return chosen


def read_files(request: Request) -> Foreign:
    """The data in `request.files`, which are all of one format."""
    format = _format_of(request.files, request.format)
    _check_options(request, format.title, format.text_options)
    found: Foreign = format.module.read(request)
    spec = request.spec if found.spec is None and not found.picks_columns else found.spec
    return replace(found, spec=spec)


def _open_folder(folder: Location, request: Request) -> Foreign | list[Location] | None:
    if versions.numbers(folder):
        raise UsageError(f"{folder} is a colsnap dataset already")
    if folder.is_remote and (folder / folders.UPLOAD_RECORD).exists():
        raise CorruptError(f"{folder} is an export whose upload has not finished")
    for format in table.readers("folder"):
        if request.format in (None, *format.names):
            held: Foreign | list[Location] | None = format.module.open_folder(folder, request)
            if isinstance(held, Foreign):
                _check_options(request, format.title, format.text_options)
            if held:
                return held
            if request.format:
                raise FormatError(f"{folder} is no {format.title}")
    return None


def _format_of(files: list[Location], name: str | None) -> Format:
    formats = table.readers("files")
    chosen = None if name is None else table.named()[name]
    if chosen and chosen not in formats:
        raise UsageError(f"format {name!r} is that of a folder, and {files[0]} is a file")
    found: dict[Format, Location] = {}
    empty = []
    for file in files:
        head = file.read(0, _HEAD)
        if format := (chosen if head else None) or _recognised(file, head):
            found.setdefault(format, file)
        elif not len(streams.open_compressed(file, head).read(1)):
            empty.append(file)
        else:
            raise _unknown(file, len(files) > 1)
    if len(found) > 1:
        mix = " and ".join(f"{file} is {format.title}" for format, file in found.items())
        raise FormatError(
            f"the files are of different formats: {mix}; "
            "choose some with a pattern, or name their format with format= (--format)"
        )
    format = chosen or next(iter(found), None) or _by_suffix(files[0]) or formats[0]
    for file in empty:
        for claimed in (format, chosen or _by_suffix(file) or format):
            if not claimed.may_be_empty:
                raise CorruptError(f"{file} is empty, which no {claimed.title} file is")
    return format


def _by_suffix(file: Location) -> Format | None:
    name = re.sub(r"(-\d+-of-\d+)?(\.gz|\.zstd?)?$", "", file.name.lower())
    return next((f for f in table.readers("files") if name.endswith(f.suffixes)), None)


def _unknown(file: Location, among_others: bool) -> FormatError:
    claimed = _by_suffix(file)
    doubt = f", or is a {claimed.title} file that is damaged at offset 0" if claimed else ""
    cure = "choose the data files with a pattern, or " * among_others
    return FormatError(
        f"{file} is of an unknown format{doubt}. colsnap reads "
        f"{table.either(table.readers('files'))} files, and the folder of a "
        f"{table.either(table.readers('folder'))}; {cure}name the format with format= (--format)"
    )


def _recognised(file: Location, head: bytes) -> Format | None:
    damage = None
    for format in table.readers("files") if head else ():
        try:
            magic = format.magic
            if head.startswith(magic) if magic else format.module.recognises(file, head):
                return format
        except CorruptError as error:  # such as text that starts like a zlib stream by chance
            damage = damage or error
    if damage:
        raise damage
    return None
