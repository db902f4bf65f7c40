"""The files that an argument or an input names, as their names, sizes and times."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from functools import cache
from typing import TypeAlias

from colsnap.engine.catalog.cleaning import WRITER_FILE
from colsnap.engine.catalog.numbering import HINT_NAME
from colsnap.engine.storage import DRAFT_NAME, Location, StorageOptions, locate
from colsnap.engine.storage.leases import LEASE_FILE
from colsnap.errors import NotFoundError

File: TypeAlias = tuple[str, int, float]
Mention: TypeAlias = str | Location | Collection[str]
"""A value that may name files, or the strings of a collection."""

MANY = 256
ENTRY = re.compile(r"\w+-[0-9a-f]{32}")
_OWN = re.compile(
    rf"{ENTRY.pattern}(/.*)?|(builds/)?({LEASE_FILE.pattern})|(\w+/)?{DRAFT_NAME}"
    rf"|shards/{WRITER_FILE.pattern}|versions/[0-9]{{8,18}}\.json|builds/[0-9a-f]{{32}}\.receipt"
    rf"|versions/{re.escape(HINT_NAME)}"
)
_DEVICES = re.compile(r"/*$|/+(dev(?!/+shm(/|$))|proc|sys)(/|$)")  # /dev/shm holds plain files
_DOTS = re.compile(r"\.\.?(/\.\.)*/?|~/")
_MAX_PATH = 4096
_WILDCARD = re.compile(r"[^/]*[*?\[]")
_PATTERN = re.compile(r"(?=.*[*?\[])(?:.*\w/|.*\.\w+$)")  # with a folder or a suffix
_MORE_THAN_A_NAME = re.compile(r"[/*?\[]")
_MORE_THAN_A_WORD = re.compile(r"\w[./]\w")


def exists(text: str) -> bool:
    """Whether a string, which may be any text, names a local file or folder."""
    try:
        return os.access(os.path.expanduser(text), os.F_OK)
    except ValueError:
        return False


def paths_among(mentions: Iterable[Mention]) -> Iterator[str | Location]:
    """The existing paths, the patterns and the addresses in buckets."""
    for mention in mentions:
        if isinstance(mention, str | Location):
            yield from [mention] if isinstance(mention, Location) or _is_path(mention) else []
        else:
            paths = paths_in(mention)
            # A vocabulary has words such as `logs` in it, and does not mean those folders.
            is_vocabulary = len(mention) > max(MANY, 2 * len(paths))
            yield from filter(_MORE_THAN_A_WORD.search, paths) if is_vocabulary else paths


def _is_path(text: str) -> bool:
    if len(text) > _MAX_PATH or "\n" in text or "\0" in text or _DEVICES.match(text):
        return False
    if "://" in text:
        return text.startswith(("s3://", "gs://", "az://", "file:///"))
    return exists(text) or bool(_PATTERN.match(text))


def paths_in(texts: Collection[str]) -> list[str]:
    """The paths among a collection's strings. Not `.`, `/` and `~`, which may be punctuation."""
    if len(texts) > MANY:
        here = set(os.listdir())  # one call, in place of one for each word
        texts = [text for text in texts if text in here or _MORE_THAN_A_NAME.search(text)]
    return [text for text in texts if text.strip("./~") and _is_path(text)]


def dots_among(mentions: Iterable[Mention]) -> list[str]:
    """Those such as `.` and `../` in collections, but for vocabularies: large, or of letters."""
    return [
        text
        for texts in mentions
        if not isinstance(texts, str | Location) and len(texts) <= MANY
        for text in texts
        if _DOTS.fullmatch(text) and 2 * sum(len(t) == 1 and t != "." for t in texts) <= len(texts)
    ]


def is_own(path: str, output: Location | None) -> bool:
    """Whether a real path is one that a cache or a build writes in its folder, `output`."""
    if not output or not path.startswith(f"{output.path}/"):
        return False
    return bool(_OWN.fullmatch(path, len(output.path) + 1))


def fixed_folder(pattern: str) -> str:
    """A pattern up to the first name with a wildcard in it."""
    return _WILDCARD.split(pattern)[0]


def listing(
    path: str | Location, output: Location | None = None, options: StorageOptions = None
) -> list[File]:
    """Every file at or under a path or pattern, but for colsnap's own in the folder `output`."""
    place = locate(path, options) if not isinstance(path, str) or ":/" in path else None
    text = place.path if place else os.path.expanduser(str(path))
    # What a pattern matches is named from its last fixed folder, so that data can be moved.
    fixed = len(fixed_folder(text))
    if place and place.is_remote:
        if place.exists():
            return list(_remote(place, "", output))
        found = place.glob() if _WILDCARD.search(text) else []
        tops = [top for top in found if not is_own(top.path, output)]
        return [file for top in tops for file in _remote(top, top.path[fixed:], output)]
    if exists(text):
        return list(_local(text, "", output))
    real, listed = cache(os.path.realpath), list[File]()
    for top in sorted(glob.glob(text, recursive=True)):
        folder, name = os.path.split(top)
        if not is_own(f"{real(folder)}/{name}", output):
            listed += _local(top, top[fixed:], output)
    return listed


def _local(
    path: str, name: str, output: Location | None, above: tuple[str, ...] = ()
) -> Iterator[File]:
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield name, status.st_size, status.st_mtime
            return
        real = os.path.realpath(path)
        if real in above or _DEVICES.match(real):  # a link may lead back to a folder above
            return
        names = sorted(os.listdir(path))
    except OSError:
        yield name, -1, 0.0  # a broken link, or a file that the function cannot read either
        return
    above += (real,)
    for inner in names:
        if inner != "__pycache__" and not is_own(f"{real}/{inner}", output):
            yield from _local(f"{path}/{inner}", f"{name}/{inner}", output, above)


def _remote(place: Location, name: str, output: Location | None) -> Iterator[File]:
    if not place.is_folder():
        yield name, place.size(), place.modified()
        return
    for inner in place.names():
        if not is_own(f"{place.path}/{inner}", output):
            with suppress(NotFoundError):  # some servers go on listing a folder that is empty
                yield from _remote(place / inner, f"{name}/{inner}", output)
