"""Batches, whatever the forms of their columns."""

from __future__ import annotations

from collections.abc import Iterable
from itertools import chain
from typing import Any

import numpy as np

from colsnap.codecs.aliases import ColumnBatch, FlatBatch
from colsnap.codecs.chunk import Chunk, end_to_end, offsets_of, split
from colsnap.codecs.column import Column
from colsnap.codecs.forms import form_of
from colsnap.codecs.forms.base import without_nones
from colsnap.codecs.tensors import Array


def decode(chunk: Chunk) -> ColumnBatch:
    """A chunk as a batch of its own column. Arrays share its memory."""
    return form_of(chunk.column).decode(chunk)


def sizes_of_rows(rows: ColumnBatch, column: Column) -> list[int]:
    """About how many bytes each row holds. Text counts one for each character."""
    if not column.optional:
        return form_of(column).sizes(list(rows))
    valid, present = without_nones(list(rows))
    sizes = np.zeros(len(rows), np.int64)
    sizes[valid] = form_of(column).sizes(present)
    return list(sizes.tolist())


def widen(batch: ColumnBatch, stored: Column, column: Column) -> ColumnBatch:
    """A batch of the column `stored` as a batch of the wider `column`."""
    if column.is_json and stored.stored_as in ("numbers", "blob"):
        return [row if row is None else row.tolist() for row in batch]
    if stored.dtype is None:
        if column.stacks:  # every row was `[]`, so the column's rows have no items
            return _stacked(len(batch), column)
        empty = form_of(column).empty
        return [None if row is None else empty() for row in batch]
    return batch if column.stacks or isinstance(batch, list) else list(batch)


def writable(batch: Any) -> Any:
    """A batch, or lists of them, with a copy in place of each read-only array."""
    if isinstance(batch, np.ndarray):
        return batch if batch.flags.writeable else batch.copy()
    return list(map(writable, batch)) if type(batch) is list else batch


def _stacked(count: int, column: Column) -> Array:
    return np.empty((count, *column.dims), column.item_dtype)


def join(flats: list[FlatBatch], columns: Iterable[Column]) -> FlatBatch:
    """Flat batches end to end."""
    if len(flats) == 1:
        return flats[0]
    return [
        (np.concatenate(batches) if batches else _stacked(0, column))
        if column.stacks
        else list(chain.from_iterable(batches))
        for column, *batches in zip(columns, *flats, strict=True)
    ]


def collect(flats: Iterable[FlatBatch], count: int, columns: Iterable[Column]) -> FlatBatch:
    """`join` for `count` rows in all, without holding every part at once."""
    whole: list[Any] = [_stacked(count, column) if column.stacks else [] for column in columns]
    done = 0
    for flat in flats:
        for target, batch in zip(whole, flat, strict=True):
            target[done : done + len(batch)] = batch
        done += len(flat[0])
    return whole


def merge(flats: list[FlatBatch], places: list[Any], columns: Iterable[Column]) -> FlatBatch:
    """Flat batches as one, in which the rows of each go to its `places`."""
    if len(flats) == 1:
        return flats[0]
    merged: FlatBatch = []
    for column, *batches in zip(columns, *flats, strict=True):
        if column.stacks:
            merged.append(stacked := _stacked(sum(map(len, places)), column))
            for batch, where in zip(batches, places, strict=True):
                stacked[where] = batch
        else:
            merged.append(_interleaved(batches, places))
    return merged


def merge_items(flats: list[Array], places: list[Any], sizes: Array) -> Array:
    """`merge` for rows of these `sizes` that lie end to end, as they do in the result."""
    if len(flats) == 1:
        return flats[0]
    rows = [split(flat, offsets_of(sizes[own])) for flat, own in zip(flats, places, strict=True)]
    return end_to_end(_interleaved(rows, places), flats[0].dtype)


def _interleaved(batches: list[Any], places: list[Array]) -> list[Any]:
    merged: list[Any] = [None] * sum(map(len, places))
    for batch, where in zip(batches, places, strict=True):
        for place, row in zip(where.tolist(), batch, strict=True):
            merged[place] = row
    return merged
