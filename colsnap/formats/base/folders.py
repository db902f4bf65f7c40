"""Finds the data files in folders and patterns, as the programs that write them leave them."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from itertools import chain, compress, takewhile
from typing import Any, TypeVar
from urllib.parse import unquote

from colsnap.engine.catalog.lists import SHARD_NAME
from colsnap.engine.storage import Location, locate
from colsnap.errors import CorruptError, Error, FormatError, NotFoundError, SpecError
from colsnap.formats.base import media, splits

T = TypeVar("T")

UPLOAD_RECORD = ".colsnap-upload.json"  # lies in an export's folder until its upload has ended

_REQUESTS = 32
_PARTITION = re.compile(r"([^=]+)=(.*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # so that a code such as 007 stays text
_PAPERS = re.compile(
    r"(?i)(readme|licen[cs]e|copying|citation|changelog)(\.(md|txt|rst|cff|bib))?"
    r"|(config|dataset_infos?)\.json|.*\.labels\.txt|.*\.image\.json"
)
_TOOLS = (".py", ".ipynb", ".sh", ".md", ".yaml", ".yml", ".toml")
_SYSTEM_FILES = re.compile(
    r"(?s)\..*|.*(\.crc|_\$folder\$)|Thumbs\.db|desktop\.ini"
    r"|_(SUCCESS|(common_)?metadata|(committed|started)_.*)"
)
_SYSTEM_FOLDERS = ("__MACOSX", "__pycache__")
# Spark and pyarrow hide what starts with an underscore. Nothing that writes these kinds does so.
_NEVER_HIDDEN = re.compile(r"\.(jsonl?|ndjson|[ct]sv|txt|np[yz]|tar)(\.\w+)?$")
_SPAN = re.compile(r"(?s)(.*?)\{([0-9]{1,9})\.\.([0-9]{1,9})\}(.*)")  # as WebDataset names shards
_OF_A_DATASET = re.compile(rf"(?s)(.+/)(shards/{SHARD_NAME}\.shard|versions/\d{{8}}\.json)")
_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_HUB_CACHE = re.compile(r"(.*/datasets--[^/]+)/snapshots/.*", re.DOTALL)
_MISREADINGS = (ValueError, TypeError, LookupError, AttributeError, RecursionError)
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def _clutter_among(names: Collection[str]) -> set[str]:
    """The names of what systems leave beside data, such as `_SUCCESS` or `_info.json`.

    `_a7.json` beside `b3.json` is data.
    """

    def kind(name: str) -> str | None:
        return found[0] if (found := _NEVER_HIDDEN.search(name)) else None

    doubtful = {n for n in names if n.startswith("_") and not _PARTITION.fullmatch(n)}
    kinds = {kind(name) for name in names if name not in doubtful} - {None} if doubtful else set()
    hidden = {name for name in doubtful if not media.kind_of(name) and kind(name) not in kinds}
    return hidden.union(filter(_SYSTEM_FILES.fullmatch, names))


def _order(place: Location) -> list[tuple[list[Any], str]]:
    """Sorts by name, with part-9 before part-10."""
    return [
        ([int(run) if at % 2 else run for at, run in enumerate(re.split("([0-9]+)", name))], name)
        for name in place.path.split("/")
    ]


def _existing(place: Location) -> Location:
    while not place.exists() and place.parent != place:
        place = place.parent
    return place


def expand(place: Location) -> list[Location]:
    """The path itself if it exists, and otherwise what it matches as a pattern."""
    if place.exists():
        return [place]
    if (index := place.at(f"{place.path}.idx")).exists():  # Megatron names a pair by its prefix
        return [index]
    if span := _SPAN.fullmatch(place.path):
        start, first, last, end = span.groups()
        numbers = range(int(first), int(last) + 1)
        each_place = (place.at(f"{start}{n:0{len(first)}}{end}") for n in numbers)
        if spanned := list(chain.from_iterable(map(expand, each_place))):
            return spanned
    known = _existing(place)
    rest = place.path[len(known.path) :]
    spelled = {name for name in rest.split("/")[:-1] if not glob.has_magic(name)}
    matches = place.at(glob.escape(known.path) + rest).glob()
    names = [match.path[len(known.path) :].split("/") for match in matches]
    clutter = _clutter_among({*chain.from_iterable(names)}) - spelled
    pairs = zip(matches, names, strict=True)
    found = {match.path.rstrip("/"): match for match, own in pairs if clutter.isdisjoint(own)}
    for path in list(found):  # `**` matches a folder beside what it holds
        found.pop(os.path.dirname(path), None)
    if not found:
        raise NotFoundError(f"there is no file or folder {place}")
    return sorted(found.values(), key=_order)


def each(look: Callable[[Location], T], places: Sequence[Location]) -> list[T]:
    """The result of a look at each place. In a bucket, many are waited for at once."""
    if len(places) < 2 or not places[0].is_remote:
        return list(map(look, places))
    pool = ThreadPoolExecutor(_REQUESTS)
    try:
        return list(pool.map(look, places))
    finally:
        pool.shutdown(cancel_futures=True)


def folders_among(places: Sequence[Location]) -> list[Location]:
    """Those that are folders. A million pictures are known by their names to be none."""
    doubtful = [place for place in places if not media.kind_of(place.name)]
    return list(compress(doubtful, each(lambda place: place.is_folder(), doubtful)))


def top_of(named: Sequence[Location]) -> Location:
    """The deepest folder that holds all that these paths and patterns name."""
    tops = [top if top.is_folder() else top.parent for top in map(_existing, named)]
    levels = zip(*(top.path.rstrip("/").split("/") for top in tops), strict=False)
    shared = takewhile(lambda names: len(set(names)) == 1, levels)
    return tops[0].at("/".join(names[0] for names in shared) or "/")


def paths_below(top: Location, files: Iterable[Location]) -> list[str]:
    """The path of each file from a folder that holds them all."""
    start = len(top.path.rstrip("/")) + 1
    return [file.path[start:] for file in files]


def is_paper(name: str) -> bool:
    """Whether this names a file that describes the data beside it, such as `README.md`."""
    return bool(_PAPERS.fullmatch(name))


def is_tool(name: str) -> bool:
    """Whether this names a script, a note or a file of settings."""
    return name.endswith(_TOOLS)


@contextmanager
def trusting(file: Location, *more: type[Exception]) -> Iterator[None]:
    """For code that takes a file that describes data as sound: what goes wrong is damage to it."""
    caught: tuple[type[Exception], ...] = (*_MISREADINGS, *more)
    try:
        yield
    except caught as error:
        if isinstance(error, Error) and not isinstance(error, SpecError):
            raise
        raise CorruptError(f"{file} is damaged: {error!r:.300}") from None


def links_out(top: Location, file: Location) -> bool:
    """Whether a link makes a file below `top` one that lies elsewhere.

    Hugging Face's cache keeps each snapshot as links to the `blobs` beside it, and those count.
    """
    homes = (f"{top.path.rstrip('/')}/", _HUB_CACHE.sub(r"\1/blobs", top.path) + "/")
    return not top.is_remote and not locate(file.path).path.startswith(homes)


def refuse_pointer(file: Location, start: bytes) -> None:
    """Raise if a file that starts so is what Git leaves in place of a large one."""
    if start.startswith(_LFS_POINTER):
        raise FormatError(f"{file} is a Git LFS pointer, and not the data; run `git lfs pull`")


def tree(folder: Location) -> list[str]:
    """The sorted paths of all files below a folder, but for those that systems add.

    A dataset is among those, as it may be the very one that the files are converted to.
    """
    paths = folder.files_below(lambda name: name[:1] != "." and name not in _SYSTEM_FOLDERS)
    own = (_OF_A_DATASET.fullmatch(path) for path in paths if path.endswith((".shard", ".json")))
    datasets = tuple({match[1] for match in own if match})
    return sorted(
        path
        for path in paths
        if not path.startswith(datasets) and not _SYSTEM_FILES.fullmatch(path.rpartition("/")[2])
    )


def files_in(folder: Location, trim: bool = False) -> list[Location]:
    """The data files in a folder, and below it in `data`, in splits and in partitions.

    Figures and scripts are left out beside a `README.md`, and with `trim` everywhere.
    """
    if not (files := _files_in(folder, trim)):
        raise FormatError(f"{folder} holds no data files")
    return files


def _files_in(folder: Location, trim: bool) -> list[Location]:
    names = folder.names()
    if log := next((name for name in _LOGS if name in names), None):
        raise FormatError(
            f"{folder} is a {_LOGS[log]} table, whose files may hold deleted rows; "
            "open it with its own library, and convert the Arrow stream from that"
        )
    kept = (name for name in {*names} - _clutter_among(names) if not is_paper(name))
    entries = sorted((folder / name for name in kept), key=_order)
    if trim or "README.md" in names:
        entries = [entry for entry in entries if not _is_trimming(entry)]
    inner = {entry.name for entry in folders_among(entries)}
    # Any other folders may be alternatives, such as the subsets of a hub repository.
    others = sorted(name for name in inner if not _PARTITION.fullmatch(name))
    if others and len(entries) > 1 and not any(map(splits.words_in, others)):
        raise FormatError(
            f"{folder} holds the folder {others[0]!r}; "
            "name one folder, or the files to convert with a pattern. For an element for each "
            "file, give format='files' (--format files)"
        )
    return [file for e in entries for file in (_files_in(e, trim) if e.name in inner else [e])]


def _is_trimming(entry: Location) -> bool:
    names = tree(entry) if entry.is_folder() else [entry.name]
    return all(media.kind_of(n) or is_tool(n) or is_paper(n.rpartition("/")[2]) for n in names)


def partitions(files: list[Location], named: list[Location]) -> list[dict[str, Any]]:
    """For each file, the values that its folders give, below the one that the user named."""
    found: list[dict[str, Any]] = []
    for path in paths_below(top_of(named), files):
        matches = filter(None, map(_PARTITION.fullmatch, path.split("/")[:-1]))
        found.append({unquote(m[1]): None if m[2] == _NO_VALUE else unquote(m[2]) for m in matches})
    pairs = {pair for values in found for pair in values.items() if pair[1] is not None}
    texts = {key for key, value in pairs if not _INTEGER.fullmatch(value)}
    return [
        {key: text if text is None or key in texts else int(text) for key, text in values.items()}
        for values in found
    ]
