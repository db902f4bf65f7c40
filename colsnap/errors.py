"""colsnap's errors. They differ by what the caller should do next."""

from collections.abc import Sequence
from typing import Any


class Error(Exception):
    """Base of every error that colsnap raises."""


class UsageError(Error, ValueError):
    """An argument is wrong, or the object is closed. Fix the call."""


class SpecError(Error, ValueError, TypeError):
    """A value does not fit its column or its target format. Fix the data or the spec."""


class RangeError(Error, IndexError):
    """An index is out of range, or is no index at all."""


class NotFoundError(Error, FileNotFoundError):
    """There is no such path, dataset or version."""


class ExistsError(Error, FileExistsError):
    """The target is taken. Choose another, or ask to overwrite it."""


class CorruptError(Error, ValueError):
    """A file is damaged, cut short or unfinished. Restore it.

    Attributes:
        damage: from `verify`, each damaged file, column and range of elements.
        file: the shard that failed a checksum, if one did.
    """

    damage: Sequence[Any] = ()
    file: Any = None


class FormatError(Error, ValueError):
    """The input is in a format, or past a limit, that this release does not read."""


class StorageError(Error, OSError):
    """The disk failed or refused. Nothing was published, so the call can be repeated."""


class ConflictError(Error, RuntimeError):
    """Another writer changed the dataset first. Nothing was published."""


class SplitError(Error, RuntimeError):
    """A split of a build failed, or its worker died. The same call goes on from the others."""


class CommitUnknownError(Error, OSError):
    """A commit may or may not have landed. Open the dataset to see before writing again."""
