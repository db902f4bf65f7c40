"""Naming versions."""

from __future__ import annotations

from contextlib import suppress

from colsnap.engine.catalog import tags, versions
from colsnap.engine.storage import PathLike, StorageOptions, locate
from colsnap.errors import CommitUnknownError, ConflictError, Error, ExistsError


def tag(
    path: PathLike,
    name: str,
    version: int | str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> int:
    """Name a version, by default the newest, and return its number. `clean` then spares it.

    Raises:
        ExistsError: another version has this tag.
        ConflictError: a clean is removing the version.
    """
    root = locate(path, storage_options)
    file, number = tags.tag_file(root, name), versions.load(root, version, whole=False).version
    try:
        tags.publish(root, name, number)
        is_new = True
    except ExistsError:
        if (other := tags.read(root, name)) != number:
            raise ExistsError(
                f"version {other} of {root} has the tag {name!r} already; untag it first"
            ) from None
        is_new = False
    try:
        if any(number in doomed for doomed in tags.notices(root).values()):
            raise ConflictError(
                f"a clean is removing version {number} of {root}, or was killed while it did"
            )
        versions.load(root, number, whole=False)
    except BaseException:
        with suppress(Error):
            if is_new:
                file.delete()
        raise
    return number


def untag(path: PathLike, name: str, *, storage_options: StorageOptions = None) -> None:
    """Remove a tag, so that `clean` may remove its version."""
    root = locate(path, storage_options)
    if not (file := tags.tag_file(root, name)).exists():
        versions.load(root, name)  # says why
    try:
        file.delete()
        file.parent.sync()
    except Error as error:
        if not root.is_remote and file.exists():  # in a bucket, the request may still land
            raise
        raise CommitUnknownError(f"the tag may or may not be gone for good: {error}") from error
