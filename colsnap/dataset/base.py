"""What the parts of `Dataset` share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TypeAlias

from colsnap.codecs.tensors import Array
from colsnap.engine.read.source import KnownRuns, Source, SourceHolder
from colsnap.errors import UsageError

Indices: TypeAlias = "slice | Sequence[int] | Sequence[bool] | Array"


class Base(SourceHolder):
    """Holds a source. Each family of `Dataset`'s methods is a class on top of this."""

    __slots__ = ("__weakref__", "_count", "_ends", "_known")

    def __init__(self, source: Source) -> None:
        self._source = source
        self._count, self._ends = source.count, source.ends
        self._known: KnownRuns = {}


def source_of(dataset: Base) -> Source:
    """What a dataset reads from. For colsnap's own modules."""
    if dataset._source is None:
        raise UsageError("this dataset is closed")
    return dataset._source
