"""The entries of a pipeline cache.

Each is a dataset, beside which `key.json` describes its key and `run.json` says what the run that
computed it read and committed. Runs with one key that read different things differ in the last
digits of their names.
"""

from __future__ import annotations

import json
import re
import sys
import time
from collections.abc import Iterable, Mapping
from contextlib import suppress
from datetime import UTC, datetime
from functools import lru_cache
from typing import Any, Literal, NamedTuple

from colsnap.engine.catalog import builds, cleaning, tags, versions
from colsnap.engine.catalog.manifest import Manifest, seal, unseal
from colsnap.engine.catalog.numbering import HINT_NAME
from colsnap.engine.storage import (
    DRAFT_NAME,
    Location,
    PathLike,
    StorageOptions,
    leases,
    locate,
    unique_name,
)
from colsnap.engine.storage.leases import Lease
from colsnap.errors import (
    ConflictError,
    CorruptError,
    Error,
    FormatError,
    NotFoundError,
    UsageError,
)
from colsnap.jobs.fingerprint import opened, parts
from colsnap.jobs.fingerprint.files import ENTRY
from colsnap.jobs.fingerprint.parts import Description, Part

_OWN_FILES = {  # manifests go first, so that no reader opens an entry that has lost shards
    "versions": re.compile(
        rf"[0-9]{{8,18}}\.json|{re.escape(HINT_NAME)}|{DRAFT_NAME}|{tags.FILE_NAME}"
    ),
    "shards": cleaning.WRITER_FILE,
    ".": re.compile(rf"run\.json|{DRAFT_NAME}"),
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


class Run(NamedTuple):
    """What computed an entry: the version that it committed, and what it read on the way."""

    manifest: Manifest
    opened: opened.Stamps

    def save(self, folder: Location) -> Run:
        """Finish an entry. Until then its dataset is not served."""
        version, data = self.manifest.version, _identity(self.manifest)
        record = {"version": version, "data": data, "inputs": self.opened}
        (folder / "run.json").replace(seal(record))
        folder.sync()
        return self

    @classmethod
    def load(cls, folder: Location, keyed: bool) -> Run | None:
        """The run of an entry. None if it is unfinished, or if what it committed is gone.

        An entry under a user's key has no opened files to check, so it needs no record.
        """
        try:
            record = unseal((folder / "run.json").read(), folder)
        except (NotFoundError, CorruptError):
            with suppress(NotFoundError):
                latest = versions.latest(folder) if keyed else None
                is_changed = latest and (latest.losses or latest.renames)
                if latest and not is_changed and latest.operation not in ("append", "add_columns"):
                    return cls(latest, {})
            return None
        with suppress(NotFoundError):  # it is being removed
            # What anyone has committed since is no result of the function's, unless it compacts.
            manifest = versions.read(folder, record["version"], whole=True)
            manifest = manifest or versions.latest(folder)
            if manifest and _identity(manifest) == record["data"]:
                return cls(manifest, record["inputs"])
        return None


def _identity(manifest: Manifest) -> str:
    return f"{manifest.lineage} {manifest.fingerprint}"


@lru_cache(256)
def stem(function: str) -> str:
    """How the names of a function's entries start."""
    return re.sub(r"\W", "", function.rpartition(".")[2], flags=re.ASCII)[:64] or "function"


def describe(folder: Location, function: str, key: Mapping[str, Part]) -> None:
    """Record what an entry's key covers. That also marks the folder as colsnap's."""
    salt = unique_name()
    record = {"entry": folder.name, "function": function, "time": time.time(), "salt": salt}
    record["key"] = parts.describe(key, salt)
    folder.make_folder()
    (folder / "key.json").replace(json.dumps(record, indent=1).encode())


def _record(root: Location, name: str) -> dict[str, Any] | None:
    """What `describe` recorded, or None if this is no entry."""
    with suppress(Error, ValueError, KeyError, TypeError):
        record: dict[str, Any] = json.loads((root / f"{name}/key.json").read())
        if record["entry"] == name and {"function", "time", "key"} <= record.keys():
            return record
    return None


def starting(root: Location, start: str = "") -> list[str]:
    """The names in a cache that start like this and may be entries."""
    return [name for name in root.names() if name.startswith(start) and ENTRY.fullmatch(name)]


def difference(folder: Location, function: str, key: Mapping[str, Part]) -> str | None:
    """How a key differs from that of the function's last other entry, if it has one."""
    root, times = folder.parent, {}
    with suppress(NotFoundError):
        for name in set(starting(root, f"{stem(function)}-")) - {folder.name}:
            with suppress(NotFoundError):
                times[name] = (root / f"{name}/key.json").modified()
    for name in sorted(times, key=times.__getitem__, reverse=True):
        if (record := _record(root, name)) and record["function"] == function:
            since = parts.changes(record["key"], parts.describe(key, record.get("salt", "")))
            return f"since the last of its {len(times)} other entries, {since}"
    return None


def _entries(root: Location, chosen: Iterable[str]) -> list[Entry]:
    entries, busy = [], leases.held(root)
    for record in filter(None, (_record(root, name) for name in chosen)):
        name, began = record["entry"], datetime.fromtimestamp(record["time"], UTC)
        state: Any = "writing" if name in busy else "abandoned"
        count = nbytes = 0
        try:
            if manifest := versions.latest(root / name):
                state, count = "finished", manifest.count
        except (CorruptError, FormatError, NotFoundError):
            state = "damaged"
        for file in _own_files(root / name):
            with suppress(NotFoundError):
                nbytes += file.size()
        entries.append(Entry(name, record["function"], state, began, count, nbytes, record["key"]))
    return sorted(entries, key=lambda entry: entry.time)


def list_cache(root: PathLike, *, storage_options: StorageOptions = None) -> list[Entry]:
    """The entries of the cache in the folder `root`, oldest first."""
    place = locate(root, storage_options)
    if place.is_remote and not place.exists():  # a bucket has no empty folders
        return []
    return _entries(place, starting(place))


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
    for wanted in [names] if isinstance(names, str | Entry) else names:
        name = wanted.name if isinstance(wanted, Entry) else wanted
        if not isinstance(name, str):
            raise UsageError(f"expected an entry or a name, found a {type(name).__name__}")
        if not (found := _called(place, name)):
            raise NotFoundError(f"the cache at {place} has no entry or function {name!r}")
        chosen.update(dict.fromkeys(found))
    entries, busy = _entries(place, chosen), []
    for entry in entries:
        if lease := Lease.take(place, entry.name):
            with lease:
                erase(place / entry.name)
        else:
            busy.append(entry.name)
    if busy:
        raise ConflictError(f"not removed, since they are being written: {', '.join(busy)}")
    return entries


def _called(root: Location, name: str) -> list[str]:
    """The entries that have this name, or whose function has."""
    candidates = [name] if ENTRY.fullmatch(name) else starting(root, f"{stem(name)}-")
    records = filter(None, (_record(root, candidate) for candidate in candidates))
    return [r["entry"] for r in records if name in (r["entry"], r["function"], stem(r["function"]))]


def _own_files(folder: Location) -> list[Location]:
    files = []
    for inner, pattern in _OWN_FILES.items():
        place = folder if inner == "." else folder / inner
        with suppress(NotFoundError):
            files += [place / name for name in place.names() if pattern.fullmatch(name)]
    return files + builds.files(folder)


def tidy(folder: Location, after_another: bool) -> None:
    """Remove what no finished entry needs, once its writer has ended in any way."""
    if not versions.numbers(folder):
        if not builds.files(folder):  # from which the next call goes on
            erase(folder)
    elif after_another:
        cleaning.clean(folder, keep=sys.maxsize, grace=0, dry_run=False)


def erase(folder: Location) -> None:
    """Delete an entry's own files, and its folders if that empties them."""
    for file in _own_files(folder):
        file.delete()
    (folder / "key.json").delete()
    for place in (folder / "versions", folder / "shards", builds.folder(folder), folder):
        with suppress(Error):
            if not place.names():
                place.delete()
