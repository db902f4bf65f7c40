"""Stored rows as the values that users get."""

from __future__ import annotations

from functools import cache
from itertools import chain, compress
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk, split
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Array

SHORT_BYTES = 64  # a shard's footer is longer, so this much can be read from wherever a row starts
_MIN_SHORT_ROWS = 48


def empty_value(column: Column) -> Any:
    """What a row that was written as `[]` reads as."""
    if column.form in ("untyped", "arrow"):
        return []
    dtype = np.dtype(object) if column.dtype in ("bytes", "str") else numpy_dtype(column.dtype)
    return np.empty((0, *(size or 0 for size in column.dims[1:])), dtype)


def finish(column: Column, rows: Any, shapes: Array | None, valid: Array | None) -> Any:
    """A batch from raw rows: one stacked array, or else a list of flat arrays, `bytes` or `str`.

    Raises ValueError if the rows are impossible for the column.
    """
    if column.form == "blob":
        from colsnap.codecs.protobuf import blobs

        if valid is None:
            return blobs.decode_all(rows, column)
        present = valid.tolist()
        found = iter(blobs.decode_all(list(compress(rows, present)), column))
        return [next(found) if there else None for there in present]
    if shapes is not None:
        check_shapes(column, shapes if valid is None else shapes[valid])
        rows = list(map(np.ndarray.reshape, rows, shapes.tolist()))
    if column.optional and type(rows) is not list:
        rows = [*rows.flat] if rows.ndim == 1 else list(rows)
    if valid is not None:
        for row in (~valid).nonzero()[0].tolist():
            rows[row] = None
    return rows


def width_of(sizes: Array) -> int:
    """How many bytes of each row `short_strings` needs, or 0 where it would not pay."""
    width = sizes.item(sizes.argmax()) if len(sizes) >= _MIN_SHORT_ROWS else 0
    return width if width <= SHORT_BYTES else 0


def short_strings(padded: Array, sizes: Array, text: bool) -> list[Any] | None:
    """Rows of `bytes` or `str`, from a row of `padded` that starts with each. This overwrites it.

    NumPy makes them all in one call, but takes a NUL for padding, so those give None.
    """
    width, kind = padded.shape[1], "S"
    padded &= _masks(width).take(sizes, 0)
    if np.count_nonzero(padded) != sum(sizes.tolist()):
        return None
    if text and padded.item(padded.argmax()) < 128:
        padded, kind, text = padded.astype(np.uint32), "U", False
    found: list[Any] = padded.view(f"{kind}{width}").ravel().tolist()
    return list(map(bytes.decode, found)) if text else found


@cache
def _masks(width: int) -> Array:
    return np.tri(width + 1, width, -1, np.uint8) * np.uint8(255)


def _strings(values: Array, offsets: Array, text: bool) -> list[Any]:
    sizes = offsets[1:] - offsets[:-1]
    if width := width_of(sizes):
        data = b"".join((values.data, bytes(width)))
        windows = np.ndarray(len(values) + 1, f"V{width}", data, 0, (1,))
        padded = windows[offsets[:-1]].view(np.uint8).reshape(-1, width)
        if (found := short_strings(padded, sizes, text)) is not None:
            return found
    if len(values) < len(sizes) << 10:  # short rows are quicker to cut from one copy
        found = split(values.tobytes(), offsets)
    else:
        found = list(map(memoryview.tobytes, split(values.data, offsets)))
    return list(map(bytes.decode, found)) if text else found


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
    else:
        rows = _strings(values, chunk.offsets, column.form == "str")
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
