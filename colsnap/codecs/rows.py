"""Stored rows as the values that users get."""

from __future__ import annotations

from itertools import chain
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk, split
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array


def empty_value(column: Column) -> Any:
    """What a row that was written as `[]` reads as."""
    if column.form in ("untyped", "arrow"):
        return []
    dtype = np.dtype(object) if column.dtype in ("bytes", "str") else numpy_dtype(column.dtype)
    return np.empty((0, *(size or 0 for size in column.dims[1:])), dtype)


def finish(column: Column, rows: Any, shapes: Array | None, valid: Array | None) -> Any:
    """A batch from raw rows: one stacked array, or else a list of flat arrays or of bytes.

    Raises ValueError if the rows are impossible for the column.
    """
    if valid is not None and np.count_nonzero(valid) < len(valid):
        present = np.flatnonzero(valid).tolist()
        shapes = None if shapes is None else shapes[present]
        found = finish(column, [rows[row] for row in present], shapes, None)
        batch: list[Any] = [None] * len(valid)
        for row, value in zip(present, found, strict=True):
            batch[row] = value
        return batch
    if column.form == "str":
        return list(map(bytes.decode, rows))
    if column.form == "blob":
        from colsnap.codecs import blobs

        return [blobs.decode(row, column) for row in rows]
    if shapes is not None:
        check_shapes(column, shapes)
        return [row.reshape(shape) for row, shape in zip(rows, shapes.tolist(), strict=True)]
    return list(rows) if column.optional else rows


def check_shapes(column: Column, shapes: Array) -> None:
    """Raise ValueError unless the column allows every one of these shapes."""
    fixed = [axis for axis, size in enumerate(column.dims) if size is not None]
    if np.count_nonzero(shapes < 0) or (
        fixed and np.count_nonzero(shapes[:, fixed] != [column.dims[axis] for axis in fixed])
    ):
        raise ValueError(f"a row's shape is impossible for {column}")


def untyped_rows(count: int) -> list[Any]:
    """Raw rows of a column that has no type yet. Those that are not None were `[]`."""
    return [[] for _ in range(count)]


def decode(chunk: Chunk) -> Any:
    """A chunk as a batch of its own column. Arrays share its memory."""
    column, values = chunk.column, chunk.values
    if column.form == "arrow":
        return values.to_pylist()
    if column.form == "untyped":
        rows: Any = untyped_rows(chunk.count)
    elif chunk.offsets is None:
        rows = values.reshape((chunk.count, *column.dims))
    elif column.form == "numbers":
        rows = split(values, chunk.offsets)
    elif len(values) < chunk.count << 10:  # short rows are quicker to cut from one copy
        rows = split(values.tobytes(), chunk.offsets)
    else:
        rows = list(map(memoryview.tobytes, split(values.data, chunk.offsets)))
    return finish(column, rows, chunk.shapes, chunk.valid)


def widen(batch: Any, stored: Column, column: Column) -> Any:
    """A batch of the column `stored` as a batch of the wider `column`."""
    if stored.form == "untyped":
        return [None if row is None else empty_value(column) for row in batch]
    return batch if column.stacks or isinstance(batch, list) else list(batch)


def end_to_end(pieces: list[Any], dtype: np.dtype[Any]) -> Array:
    """Contiguous arrays or buffers as one flat, writable array. Quicker than `np.concatenate`."""
    return np.frombuffer(bytearray().join(pieces), dtype)


def writable(batch: Any) -> Any:
    """A batch, or lists of them, with a copy in place of each read-only array."""
    if isinstance(batch, np.ndarray):
        return batch if batch.flags.writeable else batch.copy()
    return list(map(writable, batch)) if type(batch) is list else batch


def join(batches: list[Any], column: Column) -> Any:
    """Batches of one column, end to end."""
    if len(batches) == 1:
        return batches[0]
    if not column.stacks:
        return list(chain.from_iterable(batches))
    return np.concatenate(batches) if batches else np.empty((0, *column.dims), column.item_dtype)


def merge(batches: list[Any], places: list[Array], column: Column) -> Any:
    """Batches of one column as one, in which the rows of each go to its `places`."""
    count = sum(map(len, places))
    if column.stacks:
        stacked = np.empty((count, *column.dims), column.item_dtype)
        for batch, where in zip(batches, places, strict=True):
            stacked[where] = batch
        return stacked
    merged: list[Any] = [None] * count
    for batch, where in zip(batches, places, strict=True):
        for place, row in zip(where.tolist(), batch, strict=True):
            merged[place] = row
    return merged
