"""The one door to files and buckets. Every failure leaves it as one of colsnap's errors."""

from __future__ import annotations

import os
import re

from colsnap.engine.storage.cloud.failures import DeniedError
from colsnap.engine.storage.location import (
    DRAFT_NAME,
    UNIQUE_NAME,
    Entry,
    Location,
    PathLike,
    Span,
    StorageOptions,
    lacks_room,
    unique_name,
    unsigned,
)
from colsnap.errors import UsageError

__all__ = [
    "DRAFT_NAME",
    "UNIQUE_NAME",
    "DeniedError",
    "Entry",
    "Location",
    "PathLike",
    "Span",
    "StorageOptions",
    "lacks_room",
    "locate",
    "unique_name",
    "unsigned",
]


def locate(path: PathLike, storage_options: StorageOptions = None) -> Location:
    """The location that a user's path names, fixed against later changes of directory."""
    if isinstance(path, Location):
        return path
    if not isinstance(path, str | os.PathLike) or not (text := os.fsdecode(path)) or "\0" in text:
        found = repr(path) if isinstance(path, str) else f"a {type(path).__name__}"
        raise UsageError(f"expected a path, found {found:.80}")
    if "://" in text:
        if not text.startswith("file:///"):
            from colsnap.engine.storage.bucket import locate as in_bucket

            return in_bucket(text, storage_options)
        text = text.removeprefix("file://")
    if re.match(r"(s3|gs|az|https?):/", text):
        raise UsageError("give a URL as a str, since pathlib drops one of its slashes")
    return Location(os.path.realpath(os.path.expanduser(text)))
