"""Naming versions."""

from __future__ import annotations

from contextlib import suppress

from colsnap.dataset import Dataset, source_of
from colsnap.engine.catalog import tags, versions
from colsnap.engine.read.reader import Reader
from colsnap.engine.storage import Location, PathLike, StorageOptions, locate
from colsnap.errors import CommitUnknownError, ConflictError, Error, ExistsError, UsageError


def tag(
    path: PathLike | Dataset,
    name: str,
    version: int | str | None = None,
    *,
    storage_options: StorageOptions = None,
) -> int:
    """Name a version, and return its number. `clean` then spares it.

    Args:
        path: the dataset's folder, or an open dataset, which stands for its own version.
        name: any text that is not just digits.
        version: for a folder, a number or another tag; by default the newest.
        storage_options: for a path in a bucket.

    Raises:
        ExistsError: another version has this tag.
        ConflictError: a clean is removing the version.
    """
    if isinstance(path, Dataset):
        root, number = _version_of(path, version)
    else:
        root = locate(path, storage_options)
        number = versions.load(root, version, whole=False).version
    # If the clean has given way as well, another caller may have found this tag and relied on it.
    while not _try(root, name, number):
        if tags.is_doomed(root, number):
            raise ConflictError(
                f"a clean is removing version {number} of {root}, or was killed while it did"
            )
    return number


def _version_of(ds: Dataset, version: int | str | None) -> tuple[Location, int]:
    if not isinstance(source := source_of(ds), Reader):
        raise UsageError("a view has no version to tag; pass the dataset that it was made from")
    if version is not None:
        raise UsageError("an open dataset stands for its own version; for another, pass the path")
    root, own = source.root, source.manifest
    if versions.load(root, own.version, whole=False).lineage != own.lineage:
        raise ConflictError(f"the dataset at {root} has been replaced since it was opened")
    return root, own.version


def _try(root: Location, name: str, number: int) -> bool:
    """Write a tag, and take it back unless its version is safe. False if a clean is in the way."""
    is_new, is_safe = True, False
    try:
        tags.publish(root, name, number)
    except ExistsError:
        if (other := tags.read(root, name)) != number:
            raise ExistsError(
                f"version {other} of {root} has the tag {name!r} already; untag it first"
            ) from None
        is_new = False
    try:
        if not tags.is_doomed(root, number):
            versions.load(root, number, whole=False)
            is_safe = True
    finally:
        if is_new and not is_safe:
            with suppress(Error):
                tags.tag_file(root, name).delete()
    return is_safe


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
