"""Consecutive rows of one column, in the layout that shards and Arrow share."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs.column import Column
from colsnap.codecs.tensors import Array

if TYPE_CHECKING:
    from colsnap.codecs import pages
else:
    pages = lazy.module("colsnap.codecs.pages")


@dataclass(slots=True)
class Chunk:
    """Rows of one column without a Python object for each. `write_batch` takes one as a leaf.

    Attributes:
        column: the type of these rows. The dataset's column may be wider.
        count: the number of rows.
        values: every row's items end to end, as a flat array of `column.item_dtype`. A None row
            of fixed shape keeps its slot. For an Arrow column, a pyarrow array, chunked or not.
        offsets: where `column.row_items` is None, `count + 1` int64 positions in `values`, from 0.
        shapes: where `column.stores_shapes`, int64 of shape `(count, rank)`.
        valid: False for each None row. May be None if there are none.
        owned: whether nothing else will change its memory, so that a writer need not copy it.
    """

    column: Column
    count: int
    values: Any
    offsets: Array | None = None
    shapes: Array | None = None
    valid: Array | None = None
    owned: bool = False

    def __len__(self) -> int:
        return self.count

    def item(self, row: int) -> int:
        """Where a row starts in `values`."""
        if self.offsets is not None:
            return int(self.offsets[row])
        return row if self.column.row_items is None else row * self.column.row_items

    def slice(self, start: int, stop: int) -> Chunk:
        """Some of the rows, sharing their values."""
        if stop - start == self.count:
            return self
        first = self.item(start)
        return Chunk(
            self.column,
            stop - start,
            self.values[first : self.item(stop)],
            None if self.offsets is None else self.offsets[start : stop + 1] - first,
            None if self.shapes is None else self.shapes[start:stop],
            None if self.valid is None else self.valid[start:stop],
        )

    def size(self, rows: int) -> int:
        """About how many bytes the first `rows` rows take."""
        if self.column.stored_as == "arrow":
            return int(self.values[:rows].nbytes)
        indexes = (self.offsets is not None) + (0 if self.shapes is None else self.shapes.shape[1])
        return int(self.item(rows) * self.values.itemsize + 8 * indexes * rows)

    def copy(self) -> Chunk:
        """The same rows in memory of their own."""
        if self.column.stored_as == "arrow":
            values = pages.join([self.values], self.column.dtype)
        else:
            values = self.values.copy()
        parts = (self.offsets, self.shapes, self.valid)
        offsets, shapes, valid = (part if part is None else part.copy() for part in parts)
        return Chunk(self.column, self.count, values, offsets, shapes, valid)

    def bare(self) -> Chunk:
        """The same rows for a format that cannot say what they mean: see `Column.bare`."""
        return replace(self, column=self.column.bare)

    def spread(self, valid: Array | None) -> Chunk:
        """These rows at the places that are `valid`, with None at the others."""
        if valid is None or self.count == len(valid):
            return self

        def among_zeros(rows: Array) -> Array:
            found = np.zeros((len(valid), *rows.shape[1:]), rows.dtype)
            found[valid] = rows
            return found

        column, values, offsets = self.column, self.values, self.offsets
        if offsets is None:
            values = among_zeros(values.reshape(self.count, column.row_items)).ravel()
        else:
            offsets = offsets[offsets_of(valid)]
        shapes = None if self.shapes is None else among_zeros(self.shapes)
        column = column if column.optional else replace(column, optional=True)
        return Chunk(column, len(valid), values, offsets, shapes, valid, self.owned)


def offsets_of(lengths: Sequence[int] | Array) -> Array:
    """The offset index of rows of these lengths."""
    offsets = np.zeros(len(lengths) + 1, np.int64)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def expand(starts: Array, counts: Array) -> Array:
    """`range(start, start + count)` for each pair, end to end."""
    ends = counts.cumsum()
    expanded: Array = (starts - ends + counts).repeat(counts)
    expanded += np.arange(len(expanded))
    return expanded


def merged(starts: Array, sizes: Array, gap: int = 0) -> tuple[Array, Array]:
    """Ranges in rising order, with those at most `gap` apart as one."""
    if not len(starts):
        return starts, sizes
    order = starts.argsort()
    starts, stops = starts[order], np.maximum.accumulate((starts + sizes)[order])
    apart = np.flatnonzero(starts[1:] - stops[:-1] > gap)
    starts = starts[np.append(0, apart + 1)]
    return starts, stops[np.append(apart, -1)] - starts


def split(values: Any, offsets: Array) -> list[Any]:
    """The slices of `values` between neighbouring offsets."""
    empty = values[:0]
    return [values[a:b] if a != b else empty for a, b in pairwise(offsets.tolist())]


def copy_ranges(items: Array, starts: Array, sizes: Array) -> Array:
    """A copy of some ranges of a flat array, end to end."""
    data, bounds = items.view(np.uint8).data, np.array([starts, starts + sizes]) * items.itemsize
    return end_to_end([data[a:b] for a, b in bounds.T.tolist()], items.dtype)


def end_to_end(pieces: Sequence[Any], dtype: np.dtype[Any]) -> Array:
    """Contiguous arrays or buffers as one flat, writable array. Quicker than `np.concatenate`."""
    return np.frombuffer(bytearray().join(pieces), dtype)
