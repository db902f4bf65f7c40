"""Quick ways in for rows that have just the type of their column.

Any other row goes through `values.describe`, which converts it or names its fault.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import Any, TypeAlias

import numpy as np

from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.tensors import Ragged, Sparse

Put: TypeAlias = Callable[[Any], int]
Append: TypeAlias = Callable[[Any], None]

_MANY_BLOBS = 1024  # fewer are not worth importing pyarrow for
_PACKED = {"b": bool, "i": int, "u": int, "f": float}
_COMPOSITES: dict[str, Any] = {
    "sparse": (Sparse, attrgetter("indices", "values", "dense_shape")),
    "ragged": (Ragged, attrgetter("values", "row_splits")),
}


def packing(column: Column) -> tuple[type, str, str] | None:
    """The Python numbers that a column takes as they are, with `struct`'s mode and code for it."""
    dtype = column.item_dtype
    if column.form != "numbers" or dtype.kind not in _PACKED or dtype.isbuiltin != 1:
        return None
    # Floats take the standard mode, which alone reports overflow.
    return _PACKED[dtype.kind], "=" if dtype.kind == "f" else "@", dtype.char


def _packed(numbers: list[Any], native: type, mode: str, code: str) -> bytes | None:
    if set(map(type, numbers)) == {native}:
        with suppress(struct.error, OverflowError):
            return struct.pack(f"{mode}{len(numbers)}{code}", *numbers)
    return None


def putter(column: Column, append: Append, append_shape: Append, general: Put) -> Put:
    """A function that appends a usual row's bytes and gives their size. `general` gets the rest."""
    dtype, ndarray, packs = column.item_dtype, np.ndarray, packing(column)
    allows = lru_cache(1024)(column.allows)

    def put_bytes(value: Any) -> int:
        if type(value) is not bytes:
            return general(value)
        append(value)
        return len(value)

    def put_text(value: Any) -> int:
        if type(value) is not str:
            return general(value)
        try:
            append(row := value.encode())
        except UnicodeError:
            return general(value)
        return len(row)

    def put_list(value: Any) -> int:
        fits = type(value) is list and allows((len(value),))
        if not (packs and fits and (row := _packed(value, *packs))):
            return general(value)
        append(row)
        return len(row)

    def put_vector(value: Any) -> int:
        if type(value) is ndarray and value.dtype is dtype and value.ndim == 1:
            append(row := value.tobytes())
            return len(row)
        return put_list(value)

    def put_tensor(value: Any) -> int:
        if type(value) is ndarray and value.dtype is dtype and allows(value.shape):
            append_shape(value.shape)
            append(row := value.tobytes())
            return len(row)
        return general(value)

    if column.form == "arrow":
        from colsnap.codecs import pages

        return pages.putter(column.dtype, append, general)
    if column.form == "blob":
        return _blob_putter(column, append, allows, general)
    if column.form != "numbers":
        return {"bytes": put_bytes, "str": put_text}.get(column.form, general)
    if len(column.dims) == 1:
        return put_vector if column.row_items is None else put_list
    return put_tensor if column.stores_shapes else general


def _blob_putter(
    column: Column, append: Append, allows: Callable[[Any], bool], general: Put
) -> Put:
    from colsnap.codecs.protobuf import blobs

    if column.dtype == "variant" or column.ragged_rank > 1 or column.shape is None:
        return general
    strings = {"bytes": {bytes}, "str": {str}}.get(column.dtype)
    dtype = None if strings else numpy_dtype(column.dtype)
    splits = numpy_dtype(column.splits_dtype)
    kind, arrays = _COMPOSITES.get(column.kind, (None, None))

    def put_strings(value: Any) -> int:
        if type(value) is list:
            items, shape = value, (len(value),)
        elif type(value) is np.ndarray and value.dtype.kind in "OSUT":
            items, shape = value.ravel().tolist(), value.shape
        else:
            return general(value)
        if not (allows(shape) and set(map(type, items)) == strings):
            return general(value)
        try:
            append(row := blobs.encode_strings(items, shape, column.dtype))
        except UnicodeError:
            return general(value)
        return len(row)

    def put_composite(value: Any) -> int:
        if type(value) is kind:
            # Made anew, since its arrays may have been changed after it checked them.
            own: Any = kind(*arrays(value))
            if (
                type(own.values) is np.ndarray
                and own.values.dtype is dtype
                and allows(own.shape)
                and (kind is Sparse or own.row_splits.dtype is splits)
            ):
                append(row := blobs.encode(own, column))
                return len(row)
        return general(value)

    return put_strings if column.kind == "dense" else put_composite


def joined(rows: list[Any], column: Column) -> Chunk:
    """A chunk from a buffer of each row's bytes."""
    offsets, dtype = None, column.item_dtype
    if column.row_items is None:
        offsets = _offsets(rows) // dtype.itemsize
    return Chunk(column, len(rows), np.frombuffer(b"".join(rows), dtype), offsets)


def _offsets(rows: list[Any]) -> Any:
    return offsets_of(np.fromiter(map(len, rows), np.int64, len(rows)))


def all_at_once(rows: list[Any], column: Column) -> Chunk | None:
    """A chunk with a copy of `rows`, if all are usual and need no work for each."""
    dtype = column.item_dtype
    with suppress(TypeError, ValueError):
        if column.form == "str":
            if not (text := "".join(rows)).isascii():
                return joined(list(map(str.encode, rows)), column)
            return Chunk(column, len(rows), np.frombuffer(text.encode(), dtype), _offsets(rows))
        (kind,) = set(map(type, rows))
        if column.form == "blob" and len(rows) >= _MANY_BLOBS:
            return _blobs(rows, kind, column)
        if column.form == "bytes" and kind is bytes:
            return joined(rows, column)
        if column.shape == () and (packs := packing(column)):
            if kind is dtype.type:
                return joined(rows, column)
            if data := _packed(rows, *packs):
                return Chunk(column, len(rows), np.frombuffer(data, dtype))
        if column.form == "numbers" and column.shape == (None,) and kind is np.ndarray:
            items = np.concatenate(rows, dtype=dtype, casting="no")
            return Chunk(column, len(rows), items, _offsets(rows)) if items.ndim == 1 else None
    return None


def _blobs(rows: list[Any], kind: type, column: Column) -> Chunk | None:
    """`all_at_once` for complex tensors. Raises ValueError or TypeError if a row is unusual."""
    from colsnap.codecs.protobuf import arrays

    if kind is Sparse and column.kind == "sparse":
        names = ["indices", "dense_shape", "values"]
    elif kind is Ragged and column.ragged_rank == 1:
        names = ["row_splits", "values"]
    elif column.kind == "dense" and column.dtype != "variant":
        names = []
    else:
        return None
    size = column.dims[0] if column.dims and kind is not Sparse else None
    if size is not None and any(len(row) != size for row in rows[:16]):
        return None  # before the work, since a new column starts with its first row's length
    parts = [list(map(attrgetter(name), rows)) for name in names] or [rows]
    tensors = list(map(_concatenated, parts, arrays.dtypes_of(column)))
    arrays.check(column, tensors)
    return arrays.to_chunk(column, tensors)


def _concatenated(rows: list[Any], dtype: str) -> Any:
    """`Arrays` of tensors that differ only in length, or of lists of strings."""
    from colsnap.codecs.protobuf.arrays import Arrays
    from colsnap.codecs.protobuf.wire import Strings, require

    kinds, strings, offsets = set(map(type, rows)), dtype in ("bytes", "str"), _offsets(rows)
    items: Any
    inner: tuple[int, ...] = ()
    if strings and kinds == {list}:
        items = list(chain.from_iterable(rows))
    else:
        require(kinds == {np.ndarray})
        if strings:
            require(all(found.kind in "OSUT" for found in set(map(attrgetter("dtype"), rows))))
            whole = np.concatenate(rows, dtype=object)
        else:
            whole = np.concatenate(rows, dtype=numpy_dtype(dtype), casting="no")
        items, inner = whole.ravel().tolist() if strings else whole.ravel(), whole.shape[1:]
    if strings:
        chunk: Any = all_at_once(items, Column(dtype))
        require(chunk is not None)
        items = Strings(chunk.values, chunk.offsets)
    shapes = np.column_stack([np.diff(offsets), *(np.full(len(rows), size) for size in inner)])
    return Arrays(dtype, shapes, items, offsets * math.prod(inner))
