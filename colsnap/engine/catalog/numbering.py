"""Which versions a dataset has, and which is the newest, without going through them all.

The newest is the highest name in `versions/`, whatever is missing below it. A hint or a remembered
number only says where to start looking, so one that is old or wrong costs time and nothing else.
"""

from __future__ import annotations

import re
from collections.abc import Iterable
from contextlib import suppress
from typing import TYPE_CHECKING, cast

from colsnap.engine.storage import DeniedError, Location, hints
from colsnap.errors import CorruptError, NotFoundError
from colsnap.lazy import IMPORTING

if TYPE_CHECKING:
    from colsnap.engine.storage.bucket import Remote

HINT_NAME = "newest.hint"
HINTED = 64  # the first version that gets a hint, and in a bucket the step between hints

_VERSION_NAME = re.compile(r"^([0-9]{8}|[1-9][0-9]{8,17})\.json$", re.MULTILINE)
_PAGE = 1000  # names that a bucket gives for one request
_IN_ORDER = 10**7  # below this, the name of every higher version sorts after a version's own
_MAX_REMEMBERED = 1024

_last_seen: dict[str, int] = {}  # by the address of a dataset in a bucket


def version_file(root: Location, version: int) -> Location:
    """Where a version's manifest is."""
    return root / f"versions/{version:08d}.json"


def _hint_file(root: Location) -> Location:
    return root / f"versions/{HINT_NAME}"


def _parsed(names: Iterable[str]) -> list[int]:
    return sorted(map(int, _VERSION_NAME.findall("\n".join(names))))


def numbers(root: Location) -> list[int]:
    """Every version's number, oldest first, with those that were cleaned away."""
    if not root.can_list:
        return list(range(1, _probe(root) + 1))
    try:
        return _parsed((root / "versions").names())
    except NotFoundError:
        return []
    except DeniedError:
        return list(range(1, newest(root) + 1))


def newest(root: Location) -> int:
    """The highest version's number, or 0."""
    if not root.is_remote:
        return known[-1] if (known := numbers(root)) else 0
    try:
        return _remember(root, _newest_in_bucket(root)) if root.can_list else _probe(root)
    except DeniedError:  # the right to get objects may come without the right to list them
        if version := _probe(root):
            return version
        raise


def newest_for_commit(root: Location) -> int:
    """`newest`, in constant time on a disk too.

    A mount's caches may hide another machine's latest commits from this. A commit finds that out,
    since the next name is then taken; a reader would not, and so it lists.
    """
    if (
        not root.is_remote
        and (hinted := hints.read(_hint_file(root)))
        and version_file(root, hinted).exists()
        and not version_file(root, hinted + 1).exists()
    ):
        return hinted
    return newest(root)


def note(root: Location, version: int) -> None:
    """Leave word of a version that has just been committed."""
    if version >= HINTED and not (root.is_remote and version % HINTED):
        hints.note(_hint_file(root), version, version_file(root, version))


def _remember(root: Location, version: int) -> int:
    if len(_last_seen) >= _MAX_REMEMBERED:
        _last_seen.clear()
    _last_seen[root.path] = version
    return version


def _newest_in_bucket(root: Location) -> int:
    folder = cast("Remote", root / "versions")

    def highest_from(start: int) -> int:
        if not 0 < start < _IN_ORDER:
            return 0
        found = max(_parsed(folder.files(after=f"{start:08d}")), default=0)
        return found if found >= start else 0

    with suppress(NotFoundError):
        if found := highest_from(_last_seen.get(root.path, 0)):
            return found
        if len(names := folder.files(most=_PAGE)) < _PAGE:
            return max(_parsed(names), default=0)
        return highest_from(hints.read(_hint_file(root))) or max(numbers(root), default=0)
    return 0


def _probe(root: Location) -> int:
    """The newest version's number, found by asking for names: colsnap leaves no gap below it."""

    def exists(version: int) -> bool:
        return version_file(root, version).exists()

    with IMPORTING:
        from colsnap.engine.storage import client

    hint = client.pool().submit(hints.read, _hint_file(root))  # in one round with the next request
    start, step = int(exists(1)), 1
    if (hinted := hint.result()) > start and exists(hinted):
        start = hinted
    while start and exists(start + step):
        step *= 2
        if step >> 40:
            raise CorruptError(f"the server of {root} answers for every name, so it is no dataset")
    low, high = start + step // 2, start + step
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if exists(middle) else (low, middle)
    return low
