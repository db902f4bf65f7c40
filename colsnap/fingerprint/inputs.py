"""The files that a path names, as their names, sizes and times."""

from __future__ import annotations

import os
import re
import stat
from collections.abc import Collection, Iterator
from itertools import islice
from typing import TypeAlias

from colsnap.engine.storage import Location, StorageOptions, locate
from colsnap.errors import Error, NotFoundError, StorageError, UsageError

Listing: TypeAlias = list[tuple[str, int, float]]

MAX_FILES = 5_000_000
_MAX_PATH = 4096
_MANY = 256
_BUCKETS = ("s3://", "gs://", "az://")
_SYSTEM = re.compile(r"/*$|/+(dev|proc|sys)(/|$)")
_PATTERN = re.compile(r"(?=.*[*?\[])(?:.*\w/|.*\.\w+$)")  # unlike most regular expressions
_BLANK = re.compile(r"\{[^{}]*\}|%\d*[ds]")
_FILE_NAME = re.compile(r"\w[./]\w")


def may_be_path(text: str) -> bool:
    """Whether a string is a path on the disk or its start, a pattern, or a bucket's address."""
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or _SYSTEM.match(text):
        return False
    if "://" in text:
        return text.startswith((*_BUCKETS, "file:///"))
    return exists(text) or bool(_PATTERN.match(text)) or _is_in_a_folder(text)


def _is_in_a_folder(text: str) -> bool:
    folder = os.path.dirname(_BLANK.split(text)[0])
    return bool(folder.strip("./")) and exists(folder)


def completed(paths: list[str | Location]) -> list[str | Location]:
    """The paths, with a pattern for each that code has yet to finish: `data/a-`, `data/{}.txt`."""
    if len(paths) > _MANY:  # each pattern costs a listing of its folder
        return paths
    return [
        _BLANK.sub("*", path).rstrip("*") + "*"
        if isinstance(path, str)
        and not (_PATTERN.match(path) and not _BLANK.search(path))
        and not exists(path)
        and _is_in_a_folder(path)
        else path
        for path in paths
    ]


def beside(file: str, texts: list[str], names: list[str]) -> list[str]:
    """What code that loads these `names` may make of its `__file__` and its strings."""
    starts = [os.path.splitext(file)[0]] if "with_suffix" in names else []
    climbs = names.count("parent") + names.count("dirname") + 3 * names.count("parents")
    for _ in range(max(1, climbs)):
        if (file := os.path.dirname(file)).strip("/"):
            starts.append(file + "/")
    return [  # a mere word is not the start of a neighbour's name
        start + text
        for start in starts
        for text in texts
        if "/" in text or _PATTERN.match(text) or exists(start + text)
    ]


def exists(text: str) -> bool:
    """Whether any string at all happens to name something on the local disk."""
    try:
        return Location(os.path.expanduser(text)).exists()
    except (Error, ValueError):
        return False


def paths_among(texts: Collection[str]) -> list[str]:
    """The strings of a collection that are paths.

    A few words of a vocabulary will be the names of folders too, so among many strings that are
    mostly no paths, only those count that look like a file's name.
    """
    if len(texts) <= _MANY:
        return list(filter(may_be_path, texts))
    here = set(Location(".").names())  # one call, in place of one for each word
    found = [text for text in texts if (text in here or "/" in text) and may_be_path(text)]
    return found if 2 * len(found) >= len(texts) else list(filter(_FILE_NAME.search, found))


def listing(path: str | Location, output: Location | None, options: StorageOptions) -> Listing:
    """Every file at or under a path or pattern, but for those in the folder `output`."""
    place = locate(path, options)
    found = [place] if place.exists() else place.glob() if re.search(r"[*?\[]", place.path) else []
    # What a pattern matches is named from its last fixed folder, so that data can be moved.
    skip = len(place.path if found == [place] else re.split(r"[^/]*[*?\[]", place.path)[0])
    files = (file for top in found for file in _files(top, top.path[skip:], output, ()))
    listed = list(islice(files, MAX_FILES + 1))
    if len(listed) > MAX_FILES:
        raise UsageError(f"{place} holds more than {MAX_FILES:,} files")
    return listed


def _size_and_time(place: Location) -> tuple[int, float] | None:
    """None for a folder."""
    if place.is_remote:
        return None if place.is_folder() else (place.size(), place.modified())
    status = place._status()  # one call for each of what may be a million files
    return None if stat.S_ISDIR(status.st_mode) else (status.st_size, status.st_mtime)


def _files(
    place: Location, name: str, output: Location | None, above: tuple[Location, ...]
) -> Iterator[tuple[str, int, float]]:
    try:
        if found := _size_and_time(place):
            yield name, *found
            return
        real = place if place.is_remote else locate(place.path)
        if real == output or real in above or _SYSTEM.match(real.path):
            return
        names = place.names()
    except (NotFoundError, StorageError):
        if place.is_remote:
            raise
        yield name, -1, 0.0  # a broken link, or a file that the function cannot read either
        return
    above += (real,)
    for inner in names:
        if inner != "__pycache__":
            yield from _files(place / inner, f"{name}/{inner}", output, above)
