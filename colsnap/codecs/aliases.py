"""Names for the shapes of data that flow through colsnap, for signatures."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array

Key: TypeAlias = str | int
"""A dict's key or a tuple's place in a nest."""

Spec: TypeAlias = Column | Mapping[Any, "Spec"] | tuple["Spec", ...]
"""The nesting of an element, with a `Column` at each leaf."""

ColumnNames: TypeAlias = Key | Sequence[Key]
"""Some columns: top-level keys, or names such as `"a/b"`."""

ColumnBatch: TypeAlias = "Array | list[Any]"
"""Rows of one column: one array if the column `stacks`, and otherwise a list."""

FlatBatch: TypeAlias = list[ColumnBatch]
"""A `ColumnBatch` for each column of a spec, in order."""

# Only the dataset's spec says how these are nested, so a type checker cannot know.
Element: TypeAlias = Any
"""Values nested as a spec is."""

Batch: TypeAlias = Any
"""A `ColumnBatch` at each leaf of a spec."""


class Rows(Protocol):
    """Whatever gives a value for a row's number."""

    def __getitem__(self, row: int, /) -> Any: ...
