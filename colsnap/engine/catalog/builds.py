"""The folder in which unfinished builds keep their receipts and leases."""

from __future__ import annotations

import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from colsnap.engine.storage import DRAFT_NAME, Location, leases
from colsnap.errors import Error, NotFoundError

_RECEIPT_FILE = re.compile(rf"[0-9a-f]{{32}}\.receipt|{DRAFT_NAME}")


def folder(root: Location) -> Location:
    """Where a dataset keeps the receipts and leases of its unfinished builds."""
    return root / "builds"


@contextmanager
def building(root: Location) -> Iterator[None]:
    """Show a clean that shards which no version names may still be wanted."""
    try:
        with leases.Lease.shared(folder(root)):
            yield
    finally:
        remove_if_empty(root)


def remove_if_empty(root: Location) -> None:
    """Delete that folder if nothing is in it. A file or object of its name is the user's."""
    with suppress(Error):
        if not root.is_remote and folder(root).is_folder():
            folder(root).delete()


def files(root: Location) -> list[Location]:
    """Everything that builds have put in that folder."""
    with suppress(NotFoundError):
        return [
            folder(root) / name
            for name in folder(root).names()
            if _RECEIPT_FILE.fullmatch(name) or leases.LEASE_FILE.fullmatch(name)
        ]
    return []
