"""What every form does.

    value --describe--> checked value --encode--> bytes --chunk--> Chunk       writing
    value <----row----- one row's bytes                                         one element
    batch <--rebuild--- StoredRows, from a range or from a gather               many elements

A form must have `holds`, `encode` and `row`. The other methods have defaults built on those, and
are overridden only to be quicker.
"""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable
from itertools import compress, repeat
from operator import is_not
from typing import Any, ClassVar, TypeAlias

import numpy as np

from colsnap.codecs import values
from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import NOT_NUMBERS, Column, numpy_dtype
from colsnap.codecs.forms.stored_rows import Contiguous, StoredRows
from colsnap.codecs.tensors import Array, Variant

Put: TypeAlias = Callable[[Any], int]
"""Stages a value, and returns its size in bytes."""

Append: TypeAlias = Callable[[Any], None]


class Form(ABC):
    """How the rows of one column are staged, encoded and rebuilt.

    Methods that rebuild raise ValueError for bytes that no value would have given.

    Attributes:
        gives_views: whether a rebuilt row is an array over the stored items, and not a new object.
        parses: whether rebuilding can fail for a chunk that is sound, so that `verify` must try it.
    """

    gives_views: ClassVar[bool] = False
    parses: ClassVar[bool] = True

    def __init__(self, column: Column) -> None:
        self.column = column

    @staticmethod
    @abstractmethod
    def holds(column: Column) -> bool:
        """Whether this is the form for a column."""

    # Writing

    def describe(self, value: Any) -> tuple[Column, Any]:
        """The narrowest column that holds a user's value, and the value as `encode` takes it."""
        return values.describe(value, self.column)

    def empty(self) -> Any:
        """The value of a row that was written as `[]`."""
        column = self.column
        dtype = np.dtype(object) if column.dtype in NOT_NUMBERS else numpy_dtype(column.dtype)
        return np.empty((0, *(size or 0 for size in column.dims[1:])), dtype)

    @abstractmethod
    def encode(self, value: Any) -> Any:
        """A described value's bytes, in memory of their own."""

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        """A `Put` for values that have just the column's type. It gives the rest to `convert`."""
        return convert

    def chunk(self, rows: list[Any]) -> Chunk:
        """Staged rows as a chunk. Each is what `encode` gave, or None."""
        if not self.column.optional:
            return self.joined(rows)
        valid, present = without_nones(rows)
        return self.joined(present).spread(valid)

    def joined(self, rows: list[Any]) -> Chunk:
        """A chunk from a buffer of each row's bytes."""
        dtype = self.column.item_dtype
        offsets = offsets_for(rows) // dtype.itemsize if self.column.row_items is None else None
        return Chunk(self.column, len(rows), np.frombuffer(b"".join(rows), dtype), offsets)

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        """A chunk with a copy of a user's rows, made with no work for each.

        For rows that need more it gives None, or raises TypeError or ValueError.
        """
        return None

    # Reading

    @abstractmethod
    def row(self, stored: Any) -> Any:
        """One value, from its items: an array if the form `gives_views`, else a buffer."""

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        """Rows as the user gets them. Those that are not `valid` are None."""
        rows = stored.strings(text=False)
        if valid is None:
            return self.rows(rows)
        present = valid.tolist()
        found = iter(self.rows(list(compress(rows, present))))
        return [next(found) if there else None for there in present]

    def rows(self, stored: list[bytes]) -> list[Any]:
        """`row` for each of many."""
        return list(map(self.row, stored))

    def decode(self, chunk: Chunk) -> ColumnBatch:
        """`rebuild`, for a chunk. Arrays may share its memory."""
        stored = Contiguous(chunk.count, chunk.values, chunk.offsets)
        return self.rebuild(stored, chunk.shapes, chunk.valid)

    def sizes(self, rows: list[Any]) -> list[int]:
        """About how many bytes each rebuilt row holds. None of them is None."""
        return list(map(_value_bytes, rows))


def offsets_for(rows: list[Any]) -> Array:
    """The offset index of rows, by their `len`."""
    return offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))


def without_nones(rows: list[Any]) -> tuple[Array, list[Any]]:
    """Whether each row is more than None, and those that are."""
    flags = bytes(map(is_not, rows, repeat(None)))
    return np.frombuffer(flags, bool), list(compress(rows, flags))


def with_nones(rows: list[Any], valid: Array | None) -> list[Any]:
    """The same list, with None in place of each row that is not `valid`."""
    for row in () if valid is None else (~valid).nonzero()[0].tolist():
        rows[row] = None
    return rows


def _value_bytes(value: Any) -> int:
    if isinstance(value, (bytes, str)):
        return len(value)
    if isinstance(value, (dict, list, tuple)):
        return sum(map(_value_bytes, value.values() if isinstance(value, dict) else value))
    return 0 if value is None else len(value.proto) if type(value) is Variant else 8
