"""Finds the data files in folders and patterns, as the programs that write them leave them."""

from __future__ import annotations

import glob
import os
import re
from itertools import takewhile
from typing import Any
from urllib.parse import unquote

from colsnap.engine.storage import Location
from colsnap.errors import FormatError, NotFoundError

UPLOAD_RECORD = ".colsnap-upload.json"  # lies in an export's folder until its upload has ended

_PARTITION = re.compile(r"([^=]+)=(.*)")
_NO_VALUE = "__HIVE_DEFAULT_PARTITION__"
_INTEGER = re.compile(r"0|-?[1-9][0-9]{0,17}")  # so that a code such as 007 stays text
_LOGS = {"_delta_log": "Delta Lake", ".hoodie": "Hudi"}


def _is_clutter(name: str) -> bool:
    """Whether this names one of the files that systems leave beside data, such as `_SUCCESS`."""
    if name.startswith("_") and _PARTITION.fullmatch(name):
        return False
    hidden = name.startswith((".", "_")) or name.endswith((".crc", "_$folder$"))
    return hidden or name in ("Thumbs.db", "desktop.ini")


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
    known = _existing(place)
    rest = place.path[len(known.path) :]
    spelled = {name for name in rest.split("/")[:-1] if not glob.has_magic(name)}
    found = {
        match.path.rstrip("/"): match
        for match in place.at(glob.escape(known.path) + rest).glob()
        if not any(map(_is_clutter, {*match.path[len(known.path) :].split("/")} - spelled))
    }
    for path in list(found):  # `**` matches a folder beside what it holds
        found.pop(os.path.dirname(path), None)
    if not found:
        raise NotFoundError(f"there is no file or folder {place}")
    return sorted(found.values(), key=_order)


def files_in(folder: Location) -> list[Location]:
    """The data files in a folder, and in any partitions such as `year=2024` below it."""
    if not (files := _files_in(folder)):
        raise FormatError(f"{folder} holds no data files")
    return files


def _files_in(folder: Location) -> list[Location]:
    names, files = folder.names(), []
    if log := next((name for name in _LOGS if name in names), None):
        raise FormatError(
            f"{folder} is a {_LOGS[log]} table, whose files may hold deleted rows; "
            "open it with its own library, and convert the Arrow stream from that"
        )
    for entry in sorted((folder / name for name in names if not _is_clutter(name)), key=_order):
        if not entry.is_folder():
            files.append(entry)
        elif _PARTITION.fullmatch(entry.name):
            files += _files_in(entry)
        else:
            raise FormatError(
                f"{folder} is no snapshot, and holds the folder {entry.name!r}; "
                "name the files to convert with a pattern"
            )
    return files


def partitions(files: list[Location], named: list[Location]) -> list[dict[str, Any]]:
    """For each file, the values that its folders give, below the one that the user named."""
    tops = [top if top.is_folder() else top.parent for top in map(_existing, named)]
    levels = zip(*(top.path.rstrip("/").split("/") for top in tops), strict=False)
    depth = len(list(takewhile(lambda names: len(set(names)) == 1, levels)))
    found: list[dict[str, Any]] = []
    for file in files:
        matches = filter(None, map(_PARTITION.fullmatch, file.path.split("/")[depth:-1]))
        found.append({unquote(m[1]): None if m[2] == _NO_VALUE else unquote(m[2]) for m in matches})
    pairs = {pair for values in found for pair in values.items() if pair[1] is not None}
    texts = {key for key, value in pairs if not _INTEGER.fullmatch(value)}
    return [
        {key: text if text is None or key in texts else int(text) for key, text in values.items()}
        for values in found
    ]
