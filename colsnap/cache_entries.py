"""The entries of a pipeline cache: each is a dataset, with a description of its key beside it."""

from __future__ import annotations

import json
import re
import time
from collections.abc import Iterable
from contextlib import suppress
from datetime import UTC, datetime
from typing import Any, Literal, NamedTuple

from colsnap.engine import leases, receipts, versions
from colsnap.engine.cleaning import WRITER_FILE
from colsnap.engine.leases import Lease
from colsnap.engine.storage import DRAFT_NAME, Location, PathLike, StorageOptions, locate
from colsnap.errors import (
    ConflictError,
    CorruptError,
    Error,
    FormatError,
    NotFoundError,
    UsageError,
)
from colsnap.fingerprint.parts import Description

_ENTRY = re.compile(r"(\w+)-[0-9a-f]{32}")
_OWN_FILES = {  # manifests go first, so that no reader opens an entry that has lost shards
    "versions": re.compile(rf"[0-9]{{8,18}}\.json|{DRAFT_NAME}"),
    "shards": WRITER_FILE,
    ".": re.compile(DRAFT_NAME),
}


class Entry(NamedTuple):
    """One entry of a cache.

    Attributes:
        name: that of its folder, which `colsnap.open` can read.
        time: when its computation began.
        description: each thing that its key covers, in words.
    """

    name: str
    function: str
    state: Literal["finished", "writing", "abandoned", "damaged"]
    time: datetime
    elements: int
    nbytes: int
    description: Description


def stem(function: str) -> str:
    """How the names of a function's entries start."""
    return re.sub(r"\W", "", function.rpartition(".")[2], flags=re.ASCII)[:64] or "function"


def describe(folder: Location, function: str, description: Description) -> None:
    """Record what an entry's key covers. That also marks the folder as colsnap's."""
    record = {"entry": folder.name, "function": function, "time": time.time(), "key": description}
    folder.make_folder()
    (folder / "key.json").replace(json.dumps(record, indent=1).encode())


def records(root: Location, start: str | None = None) -> list[dict[str, Any]]:
    """What `describe` recorded of each entry, or of those with one `stem`, oldest first."""
    found = []
    for match in map(_ENTRY.fullmatch, root.names()):
        if match and start in (None, match[1]):
            with suppress(Error, ValueError, KeyError, TypeError):
                record = json.loads((root / f"{match[0]}/key.json").read())
                if record["entry"] == match[0] and {"function", "time", "key"} <= record.keys():
                    found.append(record)
    return sorted(found, key=lambda record: record["time"])


def list_cache(root: PathLike, *, storage_options: StorageOptions = None) -> list[Entry]:
    """The entries of the cache in the folder `root`, oldest first."""
    place = locate(root, storage_options)
    if place.is_remote and not place.exists():  # a bucket has no empty folders
        return []
    entries, busy = [], leases.held(place)
    for record in records(place):
        name, began = record["entry"], datetime.fromtimestamp(record["time"], UTC)
        state: Any = "writing" if name in busy else "abandoned"
        count = nbytes = 0
        try:
            if manifest := versions.latest(place / name):
                state, count = "finished", manifest.count
        except (CorruptError, FormatError, NotFoundError):
            state = "damaged"
        for file in _own_files(place / name):
            with suppress(NotFoundError):
                nbytes += file.size()
        entries.append(Entry(name, record["function"], state, began, count, nbytes, record["key"]))
    return entries


def remove_cache(
    root: PathLike,
    names: str | Entry | Iterable[str | Entry],
    *,
    storage_options: StorageOptions = None,
) -> list[Entry]:
    """Remove entries, and return them. Files that colsnap did not write stay where they are.

    Args:
        root: the cache's folder.
        names: entries, their names, or the names of functions whose entries should all go.
        storage_options: for a cache in a bucket.

    Raises:
        ConflictError: one of them is being written. The others are gone.
    """
    place, chosen = locate(root, storage_options), {}
    entries = list_cache(place)
    for wanted in [names] if isinstance(names, str | Entry) else names:
        name = wanted.name if isinstance(wanted, Entry) else wanted
        if not isinstance(name, str):
            raise UsageError(f"expected an entry or a name, found a {type(name).__name__}")
        found = {e.name: e for e in entries if name in (e.name, e.function, stem(e.function))}
        if not found:
            raise NotFoundError(f"the cache at {place} has no entry or function {name!r}")
        chosen.update(found)
    busy = []
    for name in chosen:
        if lease := Lease.take(place, name):
            with lease:
                erase(place / name)
        else:
            busy.append(name)
    if busy:
        raise ConflictError(f"not removed, since they are being written: {', '.join(busy)}")
    return list(chosen.values())


def _own_files(folder: Location) -> list[Location]:
    files = []
    for inner, pattern in _OWN_FILES.items():
        place = folder if inner == "." else folder / inner
        with suppress(NotFoundError):
            files += [place / name for name in place.names() if pattern.fullmatch(name)]
    return files + receipts.files(folder)


def erase(folder: Location) -> None:
    """Delete an entry's own files, and its folders if that empties them."""
    for file in _own_files(folder):
        file.delete()
    (folder / "key.json").delete()
    for place in (folder / "versions", folder / "shards", receipts.folder(folder), folder):
        with suppress(Error):
            if not place.names():
                place.delete()
