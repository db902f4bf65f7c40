"""A dataset's folder: reading its versions, and committing the next."""

from __future__ import annotations

import time
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import replace
from numbers import Integral

from colsnap.engine.catalog import lists, numbering, tags
from colsnap.engine.catalog.manifest import Manifest, unseal
from colsnap.engine.catalog.numbering import numbers as numbers
from colsnap.engine.catalog.numbering import version_file as version_file
from colsnap.engine.storage import DeniedError, Location, unique_name
from colsnap.errors import (
    CommitUnknownError,
    ConflictError,
    CorruptError,
    Error,
    ExistsError,
    NotFoundError,
    UsageError,
)


def folders(root: Location) -> list[Location]:
    """The folders that hold a dataset's files. Its root may hold others' files too."""
    return [root / "shards", root / "versions"]


def shard_file(root: Location, name: str) -> Location:
    """Where the shard of this name is."""
    return root / f"shards/{name}.shard"


def lease_file(root: Location, writer: str) -> Location:
    """The file that a writer holds for as long as it lives."""
    return root / f"shards/{writer}.lock"


def writer_of(name: str) -> str:
    """The id of the writer that made a shard or a list."""
    return name.partition("-")[0]


def read(root: Location, version: int, *, whole: bool = False) -> Manifest | None:
    """One version, or None if a clean has left a tombstone in its place.

    With `whole`, its lists are read too, so that no later clean can take them away.
    """
    file = version_file(root, version)
    stored = unseal(file.read(), file)
    if stored.get("version") != version:
        raise CorruptError(f"{file} holds version {stored.get('version')!r}, not {version}")
    if stored.get("cleaned"):
        return None
    manifest = Manifest.decode(stored, root, file)
    return manifest if not whole or fetch_lists(root, manifest) else None


def fetch_lists(root: Location, manifest: Manifest) -> bool:
    """Read a version's lists. False if it has been cleaned away since its manifest was read."""
    try:
        if sections := manifest.sections:
            lists.fetch(sections)
    except NotFoundError as error:
        if read(root, manifest.version):
            raise CorruptError(f"a list of shards is missing: {error}") from None
        return False
    return True


def latest(root: Location, *, whole: bool = True) -> Manifest | None:
    """The newest version, or None if there is no dataset. `whole` is as for `read`."""
    return _latest_from(root, numbering.newest(root), whole)


def base_for_commit(root: Location) -> Manifest | None:
    """The newest version without its lists, in a time that no number of versions adds to."""
    return _latest_from(root, numbering.newest_for_commit(root), False)


def _latest_from(root: Location, version: int, whole: bool) -> Manifest | None:
    while version:
        try:
            manifest = read(root, version)
        except CorruptError as error:
            known = [number for number in numbers(root) if number < version]
            hint = f"; version={known[-1]} may still open" if known else ""
            raise CorruptError(f"{error}{hint}") from None
        if manifest and (not whole or fetch_lists(root, manifest)):
            return manifest
        tried, version = version, numbering.newest(root)
        if version == tried:
            raise CorruptError(f"the newest manifest of {root} is missing")
    return None


def load(root: Location, version: int | str | None = None, *, whole: bool = True) -> Manifest:
    """A version by its number or tag, or the newest. Says why if there is none.

    `whole` is as for `read`.
    """
    if isinstance(version, str):
        if (tagged := tags.read(root, version)) is None:
            load(root, whole=False)
            raise tags.missing_error(root, version)
        version = tagged
    elif version is not None and (not isinstance(version, Integral) or version < 1):
        raise UsageError(f"versions are numbered from 1, found {version!r}")
    if version is None:
        if manifest := latest(root, whole=whole):
            return manifest
    else:
        try:
            if manifest := read(root, version, whole=whole):
                return manifest
            raise cleaned_error(root, version)
        except (NotFoundError, DeniedError):  # those who may not list are denied what is missing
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
    base = base_for_commit(root)
    while True:
        version = base.version + 1 if base else 1
        try:
            changed = change(base)
            _check_shards(root, base, new_shards)
            changes = {} if base and changed.changes is base.changes else changed.changes
            manifest = replace(
                changed, version=version, operation=operation, time=time.time(), changes=changes
            )
            manifest = _publish(root, manifest, new_shards)
        except _Taken as taken:
            base = latest(root, whole=False)
            if not base or base.version < version:
                raise ExistsError(str(taken)) from None
        except NotFoundError:
            # The base's lists may have gone in a clean that followed another writer's commit.
            if not base or fetch_lists(root, base):
                raise
            base = latest(root, whole=False)
        else:
            numbering.note(root, manifest.version)
            return manifest


class _Taken(Exception):
    """Another writer has committed this version."""


def _check_shards(root: Location, base: Manifest | None, new_shards: Sequence[str]) -> None:
    # A clean condemns a writer in a version of its own before it deletes anything, and lifts
    # that only afterwards. So if these checks pass and this commit wins, the shards are safe.
    if (base and set(base.condemned) & set(map(writer_of, new_shards))) or not all(
        shard_file(root, name).exists() for name in new_shards
    ):
        raise ConflictError(f"a clean of {root} took this write for dead; write it again")


def _publish(root: Location, manifest: Manifest, new_shards: Sequence[str]) -> Manifest:
    """Write a version, after the list that it needs, if any. Returns what was committed."""
    # The list goes under the shards' writer, whose lease then covers it. It is written after the
    # base was read, so a clean that condemns it takes this very version, or finds the list in it.
    name = f"{writer_of(new_shards[0])}-{unique_name()}" if new_shards and manifest.is_long else ""
    may_land = False
    try:
        manifest = manifest.shortened(root, name) if name else manifest
        may_land = True
        try:
            version_file(root, manifest.version).publish(manifest.encode())
        except ExistsError as error:
            if root.is_remote and read(root, manifest.version) is None:
                return _landed(root, manifest.version, new_shards)
            may_land = False
            raise _Taken(error) from None
        except Error as error:
            # In a bucket, a request that was given up on may still land.
            may_land = root.is_remote or isinstance(error, CommitUnknownError)
            raise
        return manifest
    finally:
        if name and not may_land:
            with suppress(Error):  # a later clean gets it
                lists.list_file(root, name).delete()


def _landed(root: Location, version: int, new_shards: Sequence[str]) -> Manifest:
    """Settle a commit that met a tombstone, which may be its own if its reply was lost."""
    newest = latest(root)
    if newest and new_shards and set(new_shards) <= newest.shard_names:
        return newest
    raise CommitUnknownError(
        f"version {version} of {root} was cleaned away before this writer could tell "
        "whether it was its own"
    ) from None
