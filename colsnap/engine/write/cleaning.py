"""Removes old versions, and what dead writers left."""

from __future__ import annotations

import re
import time
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import replace
from typing import NamedTuple

from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import SHARD_NUMBER, Manifest, seal
from colsnap.engine.storage import DRAFT_NAME, UNIQUE_NAME, Location, leases
from colsnap.engine.write import receipts
from colsnap.errors import CorruptError, Error, NotFoundError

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
    return bool(leases.held(receipts.folder(root))) or any(
        _is_newer(file, cutoff) for file in receipts.files(root)
    )


def _old_receipts(root: Location, cutoff: float) -> list[Location]:
    return [file for file in receipts.files(root) if not _is_newer(file, cutoff)]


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
    # No version can fence a writer out here. But a build takes its lease before it reads the
    # receipts, so one that found them is seen now, or has committed.
    if not leases.held(receipts.folder(root)) and not versions.numbers(root):
        doomed += shards
        for file in () if dry_run else shards:
            file.delete()
    return Cleaned([], len(doomed), sum(map(sizes.__getitem__, doomed)))


def clean(root: Location, keep: int, grace: float, dry_run: bool) -> Cleaned:
    """Remove versions that were superseded, and files that were abandoned, `grace` seconds ago."""
    cutoff = time.time() - grace
    if not versions.numbers(root) and receipts.files(root):
        return _clean_first_build(root, cutoff, dry_run)
    newest = versions.load(root).version
    # Files are listed before manifests are read, so any that was committed by then is known.
    by_writer = _files_by_writer(root)
    # The tasks of a build come and go, so while one may go on, no writer counts as dead.
    someone_lives = building = _is_building(root, cutoff)
    abandoned = [] if building else _old_receipts(root, cutoff)
    known = versions.numbers(root)
    old, needed, freed = _sort_versions(root, known, newest - keep, cutoff)

    left: dict[str, set[str]] = {}
    for writer, names in by_writer.items():
        if not (unknown := set(names) - needed - freed):
            continue
        if building or _may_live(root, writer, unknown, cutoff):
            someone_lives = True
        else:
            left[writer] = unknown
    condemned = {writer for writer, names in left.items() if names != {f"{writer}.lock"}}
    if condemned and not dry_run:
        fence = _condemn(root, condemned, needed)
        needed |= _files_of(fence)  # not read back: another clean may have removed it by now
        for version in range(known[-1] + 1, fence.version):  # one may have woken just in time
            needed |= _files_of(versions.read(root, version))

    present = {name for names in by_writer.values() for name in names}
    doomed = [root / f"shards/{n}" for n in sorted(freed.union(*left.values()) & present - needed)]
    doomed = abandoned + doomed
    if not someone_lives:
        drafts = [
            root / f"versions/{n}" for n in (root / "versions").names() if _DRAFT.fullmatch(n)
        ]
        doomed += [draft for draft in drafts if not _is_newer(draft, cutoff)]
    result = Cleaned(old, len(doomed), sum(map(_size, doomed)))
    if dry_run:
        return result
    if old:
        (root / "versions").sync()  # another writer may not have synced the newest yet
        for version in old:
            tombstone = seal({"version": version, "cleaned": True})
            versions.version_file(root, version).replace(tombstone)
    if old or doomed:
        (root / "versions").sync()  # no manifest may come back once its shards are gone
    for file in doomed:
        file.delete()
    return result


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
            import logging

            logging.getLogger("colsnap").warning(
                "older versions of %s take %s bytes, beside %s for the newest; "
                "colsnap.clean(path, grace=0) or `colsnap clean --grace 0 PATH` wins them back",
                root,
                f"{waste:,}",
                f"{manifest.size:,}",
            )
