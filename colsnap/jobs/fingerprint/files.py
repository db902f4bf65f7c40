"""The files that an argument or an input names, as their names, sizes and times."""

from __future__ import annotations

import glob
import os
import re
import stat
from collections.abc import Collection, Iterable, Iterator
from contextlib import suppress
from typing import TypeAlias

from colsnap.engine.storage import Location, StorageOptions, locate

File: TypeAlias = tuple[str, int, float]
Mention: TypeAlias = str | Location | Collection[str]
"""A value that may name files, or the strings of a collection."""

MANY = 256
_DEVICES = re.compile(r"/*$|/+(dev|proc|sys)(/|$)")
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
    """The paths among a collection's strings. There, `.`, `/` and `~` are punctuation."""
    if len(texts) > MANY:
        here = set(os.listdir())  # one call, in place of one for each word
        texts = [text for text in texts if text in here or _MORE_THAN_A_NAME.search(text)]
    return [text for text in texts if text.strip("./~") and _is_path(text)]


def listing(
    path: str | Location, output: Location | None = None, options: StorageOptions = None
) -> list[File]:
    """Every file at or under a path or pattern, but for those in the folder `output`."""
    place = locate(path, options) if not isinstance(path, str) or ":/" in path else None
    text = place.path if place else os.path.expanduser(str(path))
    # What a pattern matches is named from its last fixed folder, so that data can be moved.
    if place and place.is_remote:
        tops = [place] if place.exists() else place.glob() if _WILDCARD.search(text) else []
        fixed = len(text if tops == [place] else _WILDCARD.split(text)[0])
        return [file for top in tops for file in _remote(top, top.path[fixed:], output)]
    if exists(text):
        return list(_local(text, "", _identities(output)))
    fixed, skipped = len(_WILDCARD.split(text)[0]), _identities(output)
    matches = sorted(glob.glob(text, recursive=True))
    return [file for top in matches for file in _local(top, top[fixed:], skipped)]


def _identities(output: Location | None) -> tuple[tuple[int, int], ...]:
    """The device and inode of the output, if it has any. No link can disguise those."""
    if output and not output.is_remote:
        with suppress(OSError):
            status = os.stat(output.path)
            return ((status.st_dev, status.st_ino),)
    return ()


def _local(path: str, name: str, skipped: tuple[tuple[int, int], ...]) -> Iterator[File]:
    try:
        status = os.stat(path)
        if not stat.S_ISDIR(status.st_mode):
            yield name, status.st_size, status.st_mtime
            return
        identity = (status.st_dev, status.st_ino)
        if identity in skipped or _DEVICES.match(os.path.realpath(path)):
            return
        names = sorted(os.listdir(path))
    except OSError:
        yield name, -1, 0.0  # a broken link, or a file that the function cannot read either
        return
    skipped += (identity,)  # a link may lead back to this folder
    for inner in names:
        if inner != "__pycache__":
            yield from _local(f"{path}/{inner}", f"{name}/{inner}", skipped)


def _remote(place: Location, name: str, output: Location | None) -> Iterator[File]:
    if not place.is_folder():
        yield name, place.size(), place.modified()
    elif place != output:
        for inner in place.names():
            yield from _remote(place / inner, f"{name}/{inner}", output)
