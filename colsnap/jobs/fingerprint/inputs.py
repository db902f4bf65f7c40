"""Which strings name files, and those files as their names, sizes and times."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Collection, Iterator
from contextlib import suppress
from itertools import islice
from typing import TypeAlias

from colsnap.engine.storage import Location, StorageOptions, locate
from colsnap.errors import UsageError

File: TypeAlias = tuple[str, int, float]

MAX_FILES = 5_000_000
MANY = 256
PUNCTUATION = "./~"
SYSTEM = re.compile(r"/*$|/+(dev|proc|sys)(/|$)")
_MAX_PATH, _MAX_QUERY = 4096, 65536
_BUCKETS = ("s3://", "gs://", "az://")
_WILDCARD = re.compile(r"[^/]*[*?\[]")
_PATTERN = re.compile(r"(?=.*[*?\[])(?:.*\w/|.*\.\w+$)")  # unlike most regular expressions
_BLANK = re.compile(r"\{[^{}]*\}|%\d*[ds]")
_MORE_THAN_A_NAME = re.compile(r"[/*?\[]")
_QUOTED = re.compile(r"'([^'\s]+\.\w+)'")
_FILE_NAME = re.compile(r"\w[./]\w")


def _expanded(text: str) -> str:
    return os.path.expanduser(text) if text[:1] == "~" else text


def exists(text: str) -> bool:
    """Whether any string at all happens to name something on the local disk."""
    try:
        return os.access(_expanded(text), os.F_OK)
    except ValueError:
        return False


def may_be_path(text: str) -> bool:
    """Whether a string is a path on the disk or its start, a pattern, or a bucket's address."""
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or SYSTEM.match(text):
        return False
    if "://" in text:
        return text.startswith((*_BUCKETS, "file:///"))
    return exists(text) or bool(_PATTERN.match(text)) or _is_in_a_folder(text)


def paths_in(text: str) -> list[str]:
    """The string if it may be a path, and the local files that it quotes, as SQL does."""
    quoted = _QUOTED.findall(text) if "'" in text and len(text) <= _MAX_QUERY else []
    return list(filter(may_be_path, [text, *(path for path in quoted if "://" not in path)]))


def _is_in_a_folder(text: str) -> bool:
    folder = os.path.dirname(_BLANK.split(text)[0]) if "/" in text else ""
    return bool(folder.strip("./")) and exists(folder)


def paths_among(texts: Collection[str]) -> list[str]:
    """The strings of a collection that may be paths. There, `.`, `/` and `~` are punctuation."""
    if len(texts) > MANY:
        here = set(os.listdir())  # one call, in place of one for each word
        texts = [text for text in texts if text in here or _MORE_THAN_A_NAME.search(text)]
    return [text for text in texts if text.strip(PUNCTUATION) and may_be_path(text)]


def paths_in_a_list(texts: Collection[str]) -> list[str]:
    """The same, but for the few words of a vocabulary that are the names of folders too."""
    found = paths_among(texts)
    if len(texts) <= MANY or 2 * len(found) >= len(texts):
        return found
    return list(filter(_FILE_NAME.search, found))


def completed(path: str) -> str:
    """The path, or a pattern if code has yet to finish it: `data/a-`, `data/{}.txt`."""
    if exists(path) or not _is_in_a_folder(path):
        return path
    if _PATTERN.match(path) and not _BLANK.search(path):
        return path
    return _BLANK.sub("*", path).rstrip("*") + "*"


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


def listing(
    path: str | Location, output: Location | None = None, options: StorageOptions = None
) -> list[File]:
    """Every file at or under a path or pattern, but for those in the folder `output`."""
    place = locate(path, options) if not isinstance(path, str) or ":/" in path else None
    text = place.path if place else _expanded(str(path))
    # What a pattern matches is named from its last fixed folder, so that data can be moved.
    files: Iterator[File]
    if place and place.is_remote:
        tops = [place] if place.exists() else place.glob() if _WILDCARD.search(text) else []
        fixed = len(text if tops == [place] else _WILDCARD.split(text)[0])
        files = (file for top in tops for file in _remote(top, top.path[fixed:], output))
    elif exists(text):
        files = _local(text, "", _identities(output))
    else:
        fixed, skipped = len(_WILDCARD.split(text)[0]), _identities(output)
        matches = sorted(glob.glob(text, recursive=True))
        files = (file for top in matches for file in _local(top, top[fixed:], skipped))
    if len(listed := list(islice(files, MAX_FILES + 1))) > MAX_FILES:
        raise UsageError(f"{place or text} holds more than {MAX_FILES:,} files")
    return listed


def _identities(output: Location | None) -> tuple[tuple[int, int], ...]:
    """The device and inode of the output, if it has any. No link can disguise those."""
    if output and not output.is_remote:
        with suppress(OSError):
            status = os.stat(output.path)
            return ((status.st_dev, status.st_ino),)
    return ()


def _local(path: str, name: str, skipped: tuple[tuple[int, int], ...]) -> Iterator[File]:
    try:
        status = os.lstat(path)
        if stat.S_ISLNK(status.st_mode):
            status, path = os.stat(path), os.path.realpath(path)
        if not stat.S_ISDIR(status.st_mode):
            yield name, status.st_size, status.st_mtime
            return
        identity = (status.st_dev, status.st_ino)
        if identity in skipped or SYSTEM.match(os.path.abspath(path)):
            return
        names = sorted(os.listdir(path))
    except OSError:
        yield name, -1, 0.0  # a broken link, or a file that the function cannot read either
        return
    skipped += (identity,)
    for inner in names:
        if inner != "__pycache__":
            yield from _local(f"{path}/{inner}", f"{name}/{inner}", skipped)


def _remote(place: Location, name: str, output: Location | None) -> Iterator[File]:
    if not place.is_folder():
        yield name, place.size(), place.modified()
    elif place != output:
        for inner in place.names():
            yield from _remote(place / inner, f"{name}/{inner}", output)
