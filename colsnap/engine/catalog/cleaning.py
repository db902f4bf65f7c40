"""Removes old versions, and what dead writers left."""

from __future__ import annotations

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import NamedTuple

from colsnap.engine.catalog import builds, versions
from colsnap.engine.catalog.manifest import SHARD_NUMBER, Manifest, seal
from colsnap.engine.storage import DRAFT_NAME, UNIQUE_NAME, Location, lacks_room, leases
from colsnap.errors import CorruptError, Error, NotFoundError, StorageError

WRITER_FILE = re.compile(rf"({UNIQUE_NAME})(?:-{SHARD_NUMBER}\.shard|\.lock)")
_DRAFT = re.compile(DRAFT_NAME)


class Cleaned(NamedTuple):
    """What a clean removed, or would remove."""

    versions: list[int]
    files: int
    nbytes: int


def _files_by_writer(root: Location) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(NotFoundError):
        for name in (root / "shards").names():
            if match := WRITER_FILE.fullmatch(name):
                found[match[1]].append(name)
    return found


def _files_of(manifest: Manifest | None) -> set[str]:
    return {f"{name}.shard" for name in manifest.shard_names} if manifest else set()


def _size(file: Location) -> int:
    with suppress(NotFoundError):
        return file.size()
    return 0


def _is_newer(file: Location, moment: float) -> bool:
    with suppress(NotFoundError):
        return file.modified() > moment
    return False


def _may_live(root: Location, writer: str, names: Iterable[str], cutoff: float) -> bool:
    return versions.lease_file(root, writer).is_held() or any(
        _is_newer(root / f"shards/{name}", cutoff) for name in names
    )


def _is_building(root: Location, cutoff: float) -> bool:
    """Whether a build is running, or stopped so lately that it may be resumed."""
    return bool(leases.held(builds.folder(root))) or any(
        _is_newer(file, cutoff) for file in builds.files(root)
    )


def _old_receipts(root: Location, cutoff: float) -> list[Location]:
    return [file for file in builds.files(root) if not _is_newer(file, cutoff)]


def _clean_first_build(root: Location, cutoff: float, dry_run: bool) -> Cleaned:
    """Remove a build that was abandoned before the dataset had any version."""
    if _is_building(root, cutoff):
        return Cleaned([], 0, 0)
    shards = [
        root / f"shards/{name}"
        for writer, names in _files_by_writer(root).items()
        if not _may_live(root, writer, names, cutoff)
        for name in names
    ]
    doomed = _old_receipts(root, cutoff)
    sizes = {file: _size(file) for file in doomed + shards}
    for file in () if dry_run else doomed:
        file.delete()
    # With no version yet, no writer can be condemned. But a build takes its lease before it reads
    # the receipts, so one that is using these shards holds a lease by now, or has committed.
    if not leases.held(builds.folder(root)) and not versions.numbers(root):
        doomed += shards
        for file in () if dry_run else shards:
            file.delete()
    return Cleaned([], len(doomed), sum(map(sizes.__getitem__, doomed)))


def clean(root: Location, keep: int, grace: float, dry_run: bool) -> Cleaned:
    """Remove versions that were superseded, and files that were abandoned, `grace` seconds ago."""
    cutoff = time.time() - grace
    if not versions.numbers(root) and builds.files(root):
        return _clean_first_build(root, cutoff, dry_run)
    newest = versions.load(root).version
    # Files are listed before manifests are read, so any that was committed by then is known.
    by_writer = _files_by_writer(root)
    # The tasks of a build come and go, so while one may go on, no writer counts as dead.
    someone_lives = building = _is_building(root, cutoff)
    abandoned = [] if building else _old_receipts(root, cutoff)
    known = versions.numbers(root)
    old, needed, freed = _sort_versions(root, known, newest - keep, cutoff)

    left: set[str] = set()
    for writer, names in by_writer.items():
        if not (unknown := set(names) - needed - freed):
            continue
        if building or _may_live(root, writer, unknown, cutoff):
            someone_lives = True
        else:
            left |= unknown
    present = {name for names in by_writer.values() for name in names}
    unused = abandoned + _in_shards(root, freed & present - needed)
    if not someone_lives:
        drafts = filter(_DRAFT.fullmatch, (root / "versions").names())
        unused += [file for n in drafts if not _is_newer(file := root / f"versions/{n}", cutoff)]
    orphans = _in_shards(root, left)
    sizes = {file: _size(file) for file in unused + orphans}
    if not dry_run:
        _remove_versions(root, old, unused)
        orphans = _remove_orphans(root, {file: sizes[file] for file in orphans}, needed, known[-1])
    return Cleaned(old, len(unused + orphans), sum(map(sizes.__getitem__, unused + orphans)))


def _in_shards(root: Location, names: set[str]) -> list[Location]:
    return [root / f"shards/{name}" for name in sorted(names)]


def _remove_versions(root: Location, old: list[int], unused: list[Location]) -> None:
    """Put tombstones in the place of versions, and then delete files that no other one needs."""
    if old:
        (root / "versions").sync()  # another writer may not have synced the newest yet
    files = list(unused)
    for version in old:
        manifest = versions.version_file(root, version)
        tombstone = seal({"version": version, "cleaned": True})
        if not _fits(partial(manifest.replace, tombstone)):
            # On a full disk the files go first. A crash then leaves only old versions without
            # their shards, and the next clean removes those.
            while files:
                files.pop().delete()
            if not _fits(partial(manifest.replace, tombstone)):
                manifest.shrink(tombstone)
    if old or files:
        (root / "versions").sync()  # no manifest may come back once its shards are gone
    for file in files:
        file.delete()


def _remove_orphans(
    root: Location, sizes: dict[Location, int], needed: set[str], newest: int
) -> list[Location]:
    """Delete the files of writers that seem dead, but for any that are committed meanwhile.

    Args:
        sizes: of each of those files.
        needed: the files that the versions up to `newest` name.

    Returns:
        The files that went.
    """
    writers = {versions.writer_of(file.name) for file in sizes if file.name.endswith(".shard")}
    needed, gone = set(needed), []

    def catch_up(stop: int) -> None:
        nonlocal newest
        for version in range(newest + 1, stop):  # a writer may have woken just in time
            needed.update(_files_of(versions.read(root, newest := version)))

    def fence() -> None:
        """Keep the writers from committing, in case they only stalled."""
        manifest = _condemn(root, writers, needed)
        needed.update(_files_of(manifest))  # not read back: another clean may have removed it
        catch_up(manifest.version)

    # On a full disk, the smallest files make room for that version. A commit checks that its
    # shards are there, so only a writer that has stalled since that check could still name them.
    is_fenced = not writers or _fits(fence)
    for file in sorted(sizes, key=sizes.__getitem__):
        if not is_fenced:
            catch_up(versions.numbers(root)[-1] + 1)
        if file.name not in needed:
            file.delete()
            gone.append(file)
            is_fenced = is_fenced or _fits(fence)
    return gone


def _fits(write: Callable[[], None]) -> bool:
    """Try a write. False if there is no room for it."""
    try:
        write()
    except StorageError as error:
        if lacks_room(error):
            return False
        raise
    return True


def _sort_versions(
    root: Location, known: list[int], last_removable: int, cutoff: float
) -> tuple[list[int], set[str], set[str]]:
    """The versions to remove, the files that the others need, and the files that those name."""
    old: list[int] = []
    needed: set[str] = set()
    freed: set[str] = set()
    superseded = float("inf")
    for version in reversed(known):
        removable = version <= last_removable and superseded <= cutoff
        try:
            manifest = versions.read(root, version)
        except CorruptError:
            if not removable:
                raise
            old.append(version)
            continue
        if manifest and removable:
            old.append(version)
            freed |= _files_of(manifest)
        elif manifest:
            needed |= _files_of(manifest)
            superseded = manifest.time
    return old[::-1], needed, freed


def _condemn(root: Location, writers: set[str], needed: set[str]) -> Manifest:
    """Commit a version after which these writers cannot commit the shards that they have now."""

    def change(base: Manifest | None) -> Manifest:
        if base is None:
            raise NotFoundError(f"the dataset at {root} was deleted during a clean")
        # Another clean may still be deleting, so a writer stays listed while it has such files.
        files = _files_by_writer(root)
        earlier = {writer for writer in base.condemned if set(files.get(writer, ())) - needed}
        return replace(base, condemned=sorted(writers | earlier))

    return versions.commit(root, "clean", change)


def mention_waste(root: Location, manifest: Manifest) -> None:
    """Tell a user who keeps overwriting how much the older versions take."""
    with suppress(Error):  # the commit has landed, whatever happens here
        names = {name for found in _files_by_writer(root).values() for name in found}
        waste = sum(_size(root / f"shards/{name}") for name in names - _files_of(manifest))
        if waste > 1.5 * manifest.size:
            logging.getLogger("colsnap").warning(
                "older versions of %s take %s bytes, beside %s for the newest; "
                "colsnap.clean(path, grace=0) or `colsnap clean --grace 0 PATH` wins them back",
                root,
                f"{waste:,}",
                f"{manifest.size:,}",
            )
