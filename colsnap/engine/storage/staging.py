"""Builds a file or folder out of sight, and then puts it in place of what was there."""

from __future__ import annotations

import os
import stat
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from typing import TYPE_CHECKING, cast

from colsnap.engine.storage import claims, syscalls
from colsnap.engine.storage.location import Location
from colsnap.errors import Error, UsageError

if TYPE_CHECKING:
    from colsnap.engine.storage.bucket import Remote


@contextmanager
def drafted(place: Location) -> Iterator[Location]:
    """A free path on the local disk, at which to build what `install` will move to `place`.

    Whatever is still at that path afterwards is deleted.
    """
    if not place.can_list:
        raise UsageError(f"cannot write {place}: a web server can only be read")
    if place.is_remote:
        with place.doing("stage"), tempfile.TemporaryDirectory(prefix="colsnap-") as folder:
            yield Location(os.path.realpath(folder)) / "draft"
        return
    if os.path.ismount(place.path):
        raise UsageError(f"{place} is a mount point, which cannot be replaced: name a path in it")
    place.parent.make_folder()
    draft = place.draft()
    try:
        yield draft
    finally:
        with suppress(Error):
            _delete(draft, draft.contents())


def install(draft: Location, place: Location, old: Iterable[str]) -> None:
    """Move a draft to `place`. Of what is there, only the `old` paths of its `contents` go.

    On a disk, an interrupt or a failure leaves the old or the new in place, whole. A bucket
    cannot rename, so there it is done file by file.
    """
    old = set(old)
    if place.is_remote:
        _upload(draft, place, old)
        return
    new = draft.contents()
    for path, entry in new.items():
        if entry.kind == "folder":
            (draft / path).sync()
    with place.doing("create"):
        if old and draft.is_folder() == place.is_folder():  # what was private stays so
            os.chmod(draft.path, stat.S_IMODE(os.stat(place.path).st_mode))
        if not old and not draft.is_folder():
            claims.claim(draft.path, place.path)
        elif not old or (old == {""} and draft.is_folder() == place.is_folder()):
            os.rename(draft.path, place.path)  # a folder replaces only an empty one
        else:
            _swap(draft, place, {*old, *new})
    place.parent.sync()


def _swap(draft: Location, place: Location, paths: set[str]) -> None:
    """Replace what one rename cannot, and delete these paths of whichever is left over."""
    # The old must never be at the draft's path, where everything is deleted unseen.
    spare, aside = place.draft(), place.draft()

    def tidy() -> None:
        if aside.exists() and not place.exists():
            os.rename(aside.path, place.path)
        place.parent.sync()  # the old may go only once the new would survive a power cut
        for leftover in spare, aside:
            _delete(leftover, paths)

    try:
        os.rename(draft.path, spare.path)
        if not syscalls.exchange(spare.path, place.path):
            os.rename(place.path, aside.path)
            os.rename(spare.path, place.path)
        tidy()
    except BaseException:
        with suppress(OSError):
            tidy()
        raise


def _upload(draft: Location, place: Location, old: set[str]) -> None:
    files = [path for path, entry in draft.contents().items() if entry.kind == "file"]
    for path in sorted(files, key=lambda path: (-path.count("/"), path)):  # metadata after data
        cast("Remote", place / path).upload(draft / path)
    _delete(place, old.difference(files))


def _delete(top: Location, paths: Iterable[str]) -> None:
    for path in sorted(paths, reverse=True):  # a folder after what it holds
        (top / path).delete()
