"""Tags: names for versions, which a clean spares. Each is a small file beside the manifests.

A tag and a clean may race. Each side first writes, and then looks for what the other wrote, so at
least one of them sees the other and gives way:

    tag      writes its file    looks for a notice, then at the version    takes the file back
    clean    writes a notice    looks for tags                             starts over
"""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress

from xxhash import xxh3_128_hexdigest

from colsnap.engine.catalog.manifest import seal, unseal
from colsnap.engine.storage import UNIQUE_NAME, DeniedError, Location, lacks_room, unique_name
from colsnap.errors import CorruptError, Error, NotFoundError, StorageError, UsageError

MAX_NAME = 255

_TAG_FILE = re.compile(r"tag-[0-9a-f]{32}\.json")
_NOTICE_FILE = re.compile(rf"clean-{UNIQUE_NAME}\.json")
FILE_NAME = f"{_TAG_FILE.pattern}|{_NOTICE_FILE.pattern}"


def tag_file(root: Location, name: str) -> Location:
    """Where a tag is. Its name is any text, so the file's is a hash of that."""
    if not isinstance(name, str) or not 0 < len(name) <= MAX_NAME:
        raise UsageError(f"a tag is a str of 1 to {MAX_NAME} characters, found {name!r:.80}")
    if name.isdecimal():
        raise UsageError(f"{name!r} is no tag, since it looks like a version's number, an int")
    return root / f"versions/{_file_name(name)}"


def _file_name(name: str) -> str:
    return f"tag-{xxh3_128_hexdigest(name.encode(errors='surrogatepass'))}.json"


def publish(root: Location, name: str, version: int) -> None:
    """Write a tag's file. Raises `ExistsError` if there is one."""
    tag_file(root, name).publish(seal({"tag": name, "version": version}))


def _decode(file: Location) -> tuple[str, int]:
    stored = unseal(file.read(), file)
    name, version = stored.get("tag", ""), stored.get("version", 0)
    is_whole = isinstance(name, str) and type(version) is int and version > 0
    if is_whole and _file_name(name) == file.name:
        return name, version
    raise CorruptError(f"{file} is not the tag that its name stands for")


def read(root: Location, name: str) -> int | None:
    """The version that has a tag, if any does."""
    file = tag_file(root, name)
    try:
        return _decode(file)[1]
    except NotFoundError:
        return None
    except StorageError:
        if root.is_remote and not file.exists():  # those who may not list are refused instead
            return None
        raise


def _files(root: Location, pattern: re.Pattern[str]) -> list[Location]:
    with suppress(NotFoundError):
        names = (root / "versions").names() if root.can_list else []
        return [root / f"versions/{name}" for name in filter(pattern.fullmatch, names)]
    return []


def read_all(root: Location) -> dict[str, int]:
    """Each tag's version, by name. A web server cannot list them."""
    found = []
    for file in _files(root, _TAG_FILE):
        with suppress(NotFoundError):
            found.append(_decode(file))
    return dict(sorted(found))


def visible(root: Location) -> dict[str, int]:
    """`read_all` for showing: none, where listing is denied. A clean must never use this."""
    with suppress(DeniedError):
        return read_all(root)
    return {}


def missing_error(root: Location, name: str) -> NotFoundError:
    """The error for a tag that is not there."""
    known = f"; the tags are {names[:50]}" if (names := list(visible(root))) else ""
    return NotFoundError(f"{root} has no tag {name!r}{known}")


@contextmanager
def dooming(root: Location, versions: list[int]) -> Iterator[bool]:
    """Keep new tags off these versions while they are removed. Gives False if one has a tag."""
    if not versions:
        yield True
        return
    notice, may_land = root / f"versions/clean-{unique_name()}.json", False
    try:
        try:
            notice.replace(seal({"versions": versions}))
        except StorageError as error:
            if not lacks_room(error):  # on a full disk a clean must go on, and no tag fits either
                raise
        yield set(read_all(root).values()).isdisjoint(versions)
    except Error:
        may_land = root.is_remote  # a tombstone that was given up on
        raise
    finally:
        if not may_land:
            with suppress(Error):  # a later clean gets it
                notice.delete()


def notices(root: Location) -> dict[Location, list[int]]:
    """The versions that each clean is removing, or was when it died."""
    found = {}
    for file in _files(root, _NOTICE_FILE):
        with suppress(NotFoundError, CorruptError):
            found[file] = unseal(file.read(), file).get("versions", [])
    return found


def is_doomed(root: Location, version: int) -> bool:
    """Whether a notice names this version."""
    return any(version in doomed for doomed in notices(root).values())


def remove_stale_notices(root: Location, is_gone: Callable[[int], bool]) -> None:
    """Delete those whose versions are all gone. Any other's clean may only have stalled."""
    for file, versions in notices(root).items():
        with suppress(Error):
            if all(map(is_gone, versions)):
                file.delete()
