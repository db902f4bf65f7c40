"""A dataset's folder: finding its versions, and committing the next."""

from __future__ import annotations

import re
import time
from collections.abc import Callable, Sequence
from dataclasses import replace

from colsnap.engine.catalog.manifest import Manifest, unseal
from colsnap.engine.storage import Location
from colsnap.errors import (
    CommitUnknownError,
    ConflictError,
    CorruptError,
    ExistsError,
    NotFoundError,
)

_VERSION_NAME = re.compile(r"^([0-9]{8}|[1-9][0-9]{8,17})\.json$", re.MULTILINE)


def folders(root: Location) -> list[Location]:
    """The folders that hold a dataset's files. Its root may hold others' files too."""
    return [root / "shards", root / "versions"]


def shard_file(root: Location, name: str) -> Location:
    """Where the shard of this name is."""
    return root / f"shards/{name}.shard"


def version_file(root: Location, version: int) -> Location:
    """Where a version's manifest is."""
    return root / f"versions/{version:08d}.json"


def lease_file(root: Location, writer: str) -> Location:
    """The file that a writer holds for as long as it lives."""
    return root / f"shards/{writer}.lock"


def writer_of(shard_name: str) -> str:
    """The id of the writer that made a shard."""
    return shard_name.partition("-")[0]


def numbers(root: Location) -> list[int]:
    """Every version's number, oldest first, with those that were cleaned away."""
    if not root.can_list:
        return list(range(1, _probe(root) + 1))
    try:
        names = (root / "versions").names()
    except NotFoundError:
        return []
    return sorted(map(int, _VERSION_NAME.findall("\n".join(names))))


def _probe(root: Location) -> int:
    """The newest version's number, found by asking for names: none below it is ever free."""
    low, high = 0, 1
    while version_file(root, high).exists():
        low, high = high, 2 * high
        if high >> 40:
            raise CorruptError(f"the server of {root} answers for every name, so it is no dataset")
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if version_file(root, middle).exists() else (low, middle)
    return low


def read(root: Location, version: int) -> Manifest | None:
    """One version, or None if a clean has left a tombstone in its place."""
    file = version_file(root, version)
    stored = unseal(file.read(), file)
    if stored.get("version") != version:
        raise CorruptError(f"{file} holds version {stored.get('version')!r}, not {version}")
    return None if stored.get("cleaned") else Manifest.decode(stored, file)


def latest(root: Location) -> Manifest | None:
    """The newest version, or None if there is no dataset."""
    tried = None
    while known := numbers(root):
        if known[-1] == tried:
            raise CorruptError(f"the newest manifest of {root} is missing")
        try:
            if manifest := read(root, tried := known[-1]):
                return manifest
        except CorruptError as error:
            hint = f"; version={known[-2]} may still open" if len(known) > 1 else ""
            raise CorruptError(f"{error}{hint}") from None
    return None


def load(root: Location, version: int | None = None) -> Manifest:
    """The given version, or the newest. Says why if there is none."""
    if version is None:
        if manifest := latest(root):
            return manifest
    else:
        try:
            if manifest := read(root, version):
                return manifest
            raise cleaned_error(root, version)
        except NotFoundError:
            if version in (known := numbers(root)):
                raise
            if known:
                message = f"{root} has no version {version}; the newest is {known[-1]}"
                raise NotFoundError(message) from None
    if not root.can_list:
        version_file(root, 1).read()  # says why
    if not root.exists():
        raise NotFoundError(f"there is no dataset at {root}: the path does not exist")
    if (root / "shards").exists():
        raise NotFoundError(f"there is no dataset at {root}: a write began, but none was committed")
    raise NotFoundError(
        f"{root} is not a colsnap dataset: it has no versions/ folder with a manifest. "
        "Data in another format needs colsnap.convert first"
    )


def cleaned_error(root: Location, version: int) -> NotFoundError:
    """The error for a reader whose version is gone."""
    return NotFoundError(f"version {version} of {root} was cleaned away; open the newest instead")


def commit(
    root: Location,
    operation: str,
    change: Callable[[Manifest | None], Manifest],
    new_shards: Sequence[str] = (),
) -> Manifest:
    """Publish `change(newest version)` as the next, starting over whenever another writer wins.

    `new_shards` must be synced already. Their names are made durable here, before any manifest
    can point to them.
    """
    (root / "versions").make_folder()
    if new_shards:
        (root / "shards").sync()
    while True:
        base = latest(root)
        changed = change(base)
        # A clean condemns a writer in a version of its own before it deletes anything, and lifts
        # that only afterwards. So if these checks pass and this commit wins, the shards are safe.
        if (base and set(base.condemned) & set(map(writer_of, new_shards))) or not all(
            shard_file(root, name).exists() for name in new_shards
        ):
            raise ConflictError(f"a clean of {root} took this write for dead; write it again")
        version = base.version + 1 if base else 1
        manifest = replace(changed, version=version, operation=operation, time=time.time())
        try:
            version_file(root, version).publish(manifest.encode())
        except ExistsError:
            if version not in numbers(root):
                raise
            if root.is_remote and read(root, version) is None:
                # The tombstone may be of this very commit, if its reply was lost.
                newest = latest(root)
                if newest and new_shards and set(new_shards) <= newest.shard_names:
                    return newest
                raise CommitUnknownError(
                    f"version {version} of {root} was cleaned away before this writer could tell "
                    "whether it was its own"
                ) from None
        else:
            return manifest
