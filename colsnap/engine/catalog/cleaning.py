"""Removes old versions, and what dead writers left."""

from __future__ import annotations

import logging
import re
import time
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import Any, NamedTuple

from colsnap.engine.catalog import builds, lists, numbering, tags, versions
from colsnap.engine.catalog.lists import LIST_NAME, SHARD_NAME, Entries, Section
from colsnap.engine.catalog.manifest import Manifest, seal
from colsnap.engine.storage import DRAFT_NAME, UNIQUE_NAME, Location, lacks_room, leases
from colsnap.errors import CorruptError, Error, NotFoundError, StorageError

WRITER_FILE = re.compile(rf"(?:{SHARD_NAME}\.shard|{LIST_NAME}\.list|{UNIQUE_NAME}\.lock)")
_DRAFT = re.compile(DRAFT_NAME)
_STARTING = 1.0  # seconds that a writer may take to lock its new lease file


class _Removed(NamedTuple):
    versions: list[int]
    files: int
    nbytes: int


class Cleaned(_Removed):
    """What a clean removed, or would remove. It unpacks as `versions`, `files` and `nbytes`.

    Attributes:
        held_by: the tags whose versions keep files that may hold values which are gone since.
    """

    held_by: Sequence[str] = ()

    def _asdict(self) -> dict[str, Any]:
        return {**super()._asdict(), "held_by": list(self.held_by)}

    def __repr__(self) -> str:
        return f"{super().__repr__()[:-1]}, held_by={list(self.held_by)})"


def _files_by_writer(root: Location) -> dict[str, list[str]]:
    found = defaultdict(list)
    with suppress(NotFoundError):
        for name in (root / "shards").names():
            if WRITER_FILE.fullmatch(name):
                found[versions.writer_of(name.partition(".")[0])].append(name)
    return found


class _Files:
    """The files that some versions name. A list is read once, however many of them share it.

    Attributes:
        names: those of the files, in `shards/`.
    """

    def __init__(self, root: Location) -> None:
        self.names: set[str] = set()
        self._root = root
        self._read: dict[tuple[str, int], tuple[Entries | None, int]] = {}  # and the shards added

    def add(self, manifest: Manifest | None) -> bool:
        """Take in a version. False, and nothing is taken, if another clean has removed it."""
        if manifest is None:
            return False
        for section in manifest.sections:
            section.stored = section.stored or self._known(section)[0]
        if not versions.fetch_lists(self._root, manifest):
            return False
        parts = [*(layer.inline for layer in manifest.layers), *manifest.row_lists]
        shards = [part.shards["name"] for part in parts]
        for section in manifest.sections:
            if section.shards > (added := self._known(section)[1]):
                shards.append(section.entries().shards["name"][added:])
                self._read[section.name, section.offset] = section.stored, section.shards
                self.names.add(section.file.name)
        self.names.update([f"{name}.shard" for names in shards for name in names])
        return True

    def _known(self, section: Section) -> tuple[Entries | None, int]:
        return self._read.get((section.name, section.offset), (None, 0))


def _size(file: Location) -> int:
    with suppress(NotFoundError):
        return file.size()
    return 0


def _is_newer(file: Location, moment: float) -> bool:
    with suppress(NotFoundError):
        return file.modified() > moment
    return False


def _may_live(
    root: Location, writer: str, names: list[str], unknown: Iterable[str], cutoff: float
) -> bool:
    """Whether a writer with these files, of which no version names the `unknown`, may go on."""
    if any(_is_newer(root / f"shards/{name}", cutoff) for name in unknown):
        return True
    lease = versions.lease_file(root, writer)
    # A writer that is starting makes this file and then locks it. In between it would look dead.
    if names == [lease.name]:
        with suppress(NotFoundError):
            time.sleep(min(max(0, lease.modified() + _STARTING - time.time()), _STARTING))
    return lease.is_held()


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
        if not _may_live(root, writer, names, names, cutoff)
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
    if not numbering.newest(root) and builds.files(root):
        return _clean_first_build(root, cutoff, dry_run)
    while (cleaned := _clean(root, keep, cutoff, dry_run)) is None:
        pass
    return cleaned


def _clean(root: Location, keep: int, cutoff: float, dry_run: bool) -> Cleaned | None:
    """One attempt. None, with nothing removed, if a version that was to go has just got a tag."""
    newest = versions.load(root, whole=False)
    # Files are listed before manifests are read, so any that was committed by then is known.
    by_writer = _files_by_writer(root)
    # The tasks of a build come and go, so while one may go on, no writer counts as dead.
    someone_lives = building = _is_building(root, cutoff)
    abandoned = [] if building else _old_receipts(root, cutoff)
    known = versions.numbers(root)
    tagged = tags.read_all(root)
    old, kept, freed = _sort_versions(
        root, known, newest.version - keep, cutoff, {*tagged.values()}
    )
    needed = kept.names

    left: set[str] = set()
    for writer, names in by_writer.items():
        if not (unknown := set(names) - needed - freed):
            continue
        if building or _may_live(root, writer, names, unknown, cutoff):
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
        with tags.dooming(root, old) as is_clear:
            if not is_clear:
                return None
            _remove_versions(root, old, unused)
        tags.remove_stale_notices(root, lambda version: versions.read(root, version) is None)
        orphans = _remove_orphans(root, {file: sizes[file] for file in orphans}, kept, known[-1])
    cleaned = Cleaned(old, len(unused + orphans), sum(map(sizes.__getitem__, unused + orphans)))
    cleaned.held_by = _holders(root, tagged, newest)
    return cleaned


def _holders(root: Location, tagged: dict[str, int], newest: Manifest) -> list[str]:
    """The tags that alone may be keeping values which `newest` has lost."""
    if not tagged or not versions.fetch_lists(root, newest):
        return []
    current = newest.shard_names

    def holds(version: int) -> bool:
        old = versions.read(root, version, whole=True) if version < newest.version else None
        if old is None or (old.lineage, old.erased) == (newest.lineage, newest.losses):
            return False
        return any(not current.issuperset(layer.shards["name"]) for layer in old.layers)

    found = set(filter(holds, set(tagged.values())))
    return sorted(name for name, version in tagged.items() if version in found)


def _in_shards(root: Location, names: set[str]) -> list[Location]:
    return [root / f"shards/{name}" for name in sorted(names)]


def _remove_versions(root: Location, old: list[int], unused: list[Location]) -> None:
    """Put tombstones in the place of versions, and then delete files that no other one needs."""
    if old:
        (root / "versions").sync()  # another writer may not have synced the newest yet
    files = [file for file in unused if not file.name.endswith(".list")]
    last = [file for file in unused if file.name.endswith(".list")]
    for version in old:
        manifest = versions.version_file(root, version)
        tombstone = seal({"version": version, "cleaned": True})
        if not _fits(partial(manifest.replace, tombstone)):
            # On a full disk the files go first. A crash then leaves only old versions without
            # their shards, and the next clean removes those. It needs their lists for that.
            while files:
                files.pop().delete()
            if not _fits(partial(manifest.replace, tombstone)):
                manifest.shrink(tombstone)
    if old or unused:
        (root / "versions").sync()  # no manifest may come back once its shards are gone
    for file in files + last:
        file.delete()


def _remove_orphans(
    root: Location, sizes: dict[Location, int], needed: _Files, newest: int
) -> list[Location]:
    """Delete the files of writers that seem dead, but for any that are committed meanwhile.

    Args:
        sizes: of each of those files.
        needed: the files that the versions up to `newest` name.

    Returns:
        The files that went.
    """
    writers = {versions.writer_of(file.name) for file in sizes if not file.name.endswith(".lock")}
    gone = []

    def catch_up(stop: int) -> None:
        nonlocal newest
        for version in range(newest + 1, stop):  # a writer may have woken just in time
            needed.add(versions.read(root, newest := version))

    def fence() -> None:
        """Keep the writers from committing, in case they only stalled."""
        manifest = _condemn(root, writers, needed.names)
        catch_up(manifest.version)
        needed.add(manifest)  # not read back: another clean may have removed it

    # On a full disk, the smallest files make room for that version. A commit checks that its
    # shards are there, so only a writer that has stalled since that check could still name them.
    is_fenced = not writers or _fits(fence)
    for file in sorted(sizes, key=sizes.__getitem__):
        if not is_fenced:
            catch_up(numbering.newest(root) + 1)
        if file.name not in needed.names:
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
    root: Location, known: list[int], last_removable: int, cutoff: float, tagged: Container[int]
) -> tuple[list[int], _Files, set[str]]:
    """The versions to remove, the files that the others need, and the files that those name."""
    old: list[int] = []
    needed, freed = _Files(root), _Files(root)
    superseded = float("inf")
    # A file that leaves the dataset never comes back. So a version that stays speaks for all newer
    # ones, known here or not, and nothing is removable until one such has been read.
    for version in reversed(known):
        removable = version <= last_removable and superseded <= cutoff and version not in tagged
        try:
            manifest = versions.read(root, version)
            if not ((freed if removable else needed).add(manifest) and manifest):
                continue
            superseded = superseded if removable else manifest.time
        except CorruptError:
            if not removable:
                raise
        if removable:
            old.append(version)
    return old[::-1], needed, freed.names


def _condemn(root: Location, writers: set[str], needed: set[str]) -> Manifest:
    """Commit a version after which these writers cannot commit the shards that they have now."""

    def change(base: Manifest | None) -> Manifest:
        if base is None:
            raise NotFoundError(f"the dataset at {root} was deleted during a clean")
        # Another clean may still be deleting, so a writer stays listed while it has such files.
        files = _files_by_writer(root)
        earlier = {writer for writer in base.condemned if set(files.get(writer, ())) - needed}
        lists.fetch(base.sections)  # now, since another clean may remove the version made here
        return replace(base, condemned=sorted(writers | earlier))

    return versions.commit(root, "clean", change)


def mention_waste(root: Location, manifest: Manifest) -> None:
    """Tell a user who keeps overwriting how much the older versions take."""
    with suppress(Error):  # the commit has landed, whatever happens here
        names = {name for found in _files_by_writer(root).values() for name in found}
        (needed := _Files(root)).add(manifest)
        waste = sum(_size(root / f"shards/{name}") for name in names - needed.names)
        if waste > 1.5 * manifest.size:
            logging.getLogger("colsnap").warning(
                "older versions of %s take %s bytes, beside %s for the newest; "
                "colsnap.clean(path, grace=0) or `colsnap clean --grace 0 PATH` wins them back",
                root,
                f"{waste:,}",
                f"{manifest.size:,}",
            )
