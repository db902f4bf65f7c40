"""Tells from its contents what a source is, by asking each format in the table."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from fnmatch import fnmatchcase
from functools import partial
from itertools import chain
from typing import Any, Protocol, TypeAlias, cast

from colsnap.codecs import nest
from colsnap.codecs.aliases import ColumnNames, Spec
from colsnap.engine.catalog import versions
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.engine.write.intake import speaks_arrow
from colsnap.errors import CorruptError, FormatError, UsageError
from colsnap.formats import table
from colsnap.formats.base import folders, media, splits, streams
from colsnap.formats.base.foreign import Foreign, Request, TextOptions, selected
from colsnap.formats.table import Format
from colsnap.formats.tensorflow import tf_spec
from colsnap.lazy import is_instance

_HEAD = 64  # the bytes of a file that each format is shown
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
    check_options(request, kind)
    from colsnap.formats.arrow import huggingface, tables

    if is_hub:
        return huggingface.open_object(source, request.spec, request.columns, request.split)
    splits.choose([], request.split, f"a {kind}")
    return tables.open_object(source, request.spec, request.columns)


def check_options(request: Request, title: str, allowed: Sequence[str] = ()) -> None:
    """Raise if the user gave a text option that does not apply."""
    for option, value in request.text._asdict().items():
        if value is not None and option not in allowed:
            takers = table.either([f for f in table.FORMATS if option in f.text_options])
            raise UsageError(f"{option} applies to {takers}, and not to {title}")


def _open_paths(request: Request) -> Foreign:
    matches = [folders.expand(path) for path in request.named]
    places = list(chain.from_iterable(matches))
    inner = folders.folders_among(places)
    held = {folder: _open_folder(folder, request) for folder in inner}
    for folder, found in held.items():
        if isinstance(found, Foreign):
            if len(places) > 1:
                raise UsageError(f"{folder} ({found.kind}) must be converted on its own")
            return replace(found, places=[*found.places, folder])
    if not any(held.values()) and (found := _open_tree(request, places, set(inner))):
        return replace(found, places=places)

    def files_of(place: Location) -> list[Location]:
        if place not in held:
            return [place]
        listed = cast(list[Location] | None, held[place])
        return listed or folders.files_in(place, trim=request.format is not None)

    groups = [[file for place in some for file in files_of(place)] for some in matches]
    # A folder's format has chosen the split itself, unless a pattern matches several such folders.
    is_chosen = all(map(held.get, places)) and (request.split or places == request.named)
    files = list(chain.from_iterable(groups)) if is_chosen else _of_split(request, groups)
    found = read_files(replace(request, files=files))
    return replace(found, places=[*found.places, *places, *files])


def _open_tree(request: Request, places: list[Location], inner: set[Location]) -> Foreign | None:
    if request.format is None:
        if not (inner or any(media.kind_of(place.name) for place in places)):
            return None
    elif table.named()[request.format].reads != "tree":
        return None
    top = folders.top_of(request.named)
    starts = list(zip(places, folders.paths_below(top, places), strict=True))
    paths: list[str] = []
    for place, start in starts:
        if place in inner:
            paths += (f"{start}/{path}" if start else path for path in folders.tree(place))
        else:
            paths.append(start)
    if places == request.named and all(p not in inner or splits.words_in(s) for p, s in starts):
        request = replace(request, split=request.split or splits.ALL)  # as the user lists them
    return read_tree(top, paths, request)


def read_tree(top: Location, paths: list[str], request: Request) -> Foreign | None:
    """An element for each of the files at these paths. None if each has many elements."""
    formats = [f for f in table.readers("tree") if request.format in (None, *f.names)]
    return next(filter(None, (f.module.open_tree(top, paths, request) for f in formats)), None)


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
    check_options(request, format.title, format.text_options)
    found: Foreign = format.module.read(request)
    spec = request.spec if found.spec is None and not found.picks_columns else found.spec
    return replace(found, spec=spec)


def _open_folder(folder: Location, request: Request) -> Foreign | list[Location] | None:
    if versions.numbers(folder):
        raise UsageError(f"{folder} is a colsnap dataset already")
    if folder.is_remote and (folder / folders.UPLOAD_RECORD).exists():
        raise CorruptError(f"{folder} is an export whose upload has not finished")
    for format in table.readers("folder"):
        is_named = request.format in format.names
        names_files = request.format and table.named()[request.format].reads != "folder"
        if is_named or request.format is None or (names_files and format.holds_others):
            own = replace(request, format=None) if is_named else request
            held: Foreign | list[Location] | None = format.module.open_folder(folder, own)
            if isinstance(held, Foreign):
                check_options(request, format.title, format.text_options)
            if held:
                return held
            if is_named:
                raise FormatError(f"{folder} is no {format.title}")
    return None


def _format_of(files: list[Location], name: str | None) -> Format:
    formats = table.readers("files")
    chosen = None if name is None else table.named()[name]
    if chosen and chosen not in formats:
        raise UsageError(f"format {name!r} is that of a folder, and {files[0]} is a file")

    def look(file: Location, likely: Format | None = None) -> Format | None:
        """None for an empty file."""
        folders.refuse_pointer(file, head := file.read(0, _HEAD))
        if format := head and (chosen or _recognised(file, head, likely)):
            return format
        if len(streams.open_compressed(file, head).read(1)):
            raise _unknown(file, len(files) > 1)
        return None

    first = look(files[0])
    seen = [first, *folders.each(partial(look, likely=first), files[1:])]
    empty = [file for file, format in zip(files, seen, strict=True) if not format]
    found = {format: files[seen.index(format)] for format in dict.fromkeys(seen) if format}
    if len(found) > 1:
        mix = " and ".join(f"{file} is {format.title}" for format, file in found.items())
        raise FormatError(
            f"the files are of different formats: {mix}; "
            "choose some with a pattern, or name their format with format= (--format)"
        )
    format = chosen or next(iter(found), None) or table.by_suffix(files[0].name) or formats[0]
    for file in empty:
        for claimed in (
            format,
            chosen or table.by_suffix(file.name) or _recognised(file, b"") or format,
        ):
            if not claimed.may_be_empty:
                raise CorruptError(f"{file} is empty, which no {claimed.title} file is")
    return format


def _unknown(file: Location, among_others: bool) -> FormatError:
    if kind := media.kind_of(file.name):
        return FormatError(
            f"{file} is one of the {kind} files that lie among data files; choose either with a "
            "pattern, or with format= (--format)"
        )
    claimed = table.by_suffix(file.name)
    doubt = f", or is a {claimed.title} file that is damaged at offset 0" if claimed else ""
    cure = "Choose the data files with a pattern, or name" if among_others else "Name"
    return FormatError(
        f"{file} is of an unknown format{doubt}. colsnap reads {table.summary()}. {cure} the "
        "format with format= (--format); with 'files', each file is one element"
    )


def format_of_file(file: Location) -> Format | None:
    """The format that a file's contents show, if any."""
    return _recognised(file, file.read(0, _HEAD))


def _recognised(file: Location, head: bytes, likely: Format | None = None) -> Format | None:
    damage, formats = None, table.readers("files")
    # Each wrong guess costs requests in a bucket. Text has only a name to show, so it stays last.
    for format in [likely, *formats] if likely and not likely.text_options else formats:
        try:
            magic = format.magic
            if head.startswith(magic) if magic else format.module.recognises(file, head):
                return format
        except CorruptError as error:  # such as text that starts like a zlib stream by chance
            damage = damage or error
    if damage:
        raise damage
    return None
