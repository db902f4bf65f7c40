"""Complex tensors: ragged, sparse, of strings, of unknown rank, and TensorFlow's variants."""

from __future__ import annotations

import math
from functools import lru_cache
from itertools import chain
from operator import attrgetter
from typing import TYPE_CHECKING, Any

import numpy as np

from colsnap import lazy
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column, numpy_dtype
from colsnap.codecs.forms.base import Append, Form, Put, offsets_for
from colsnap.codecs.forms.strings import Bytes, Text
from colsnap.codecs.tensors import Ragged, Sparse

if TYPE_CHECKING:
    from colsnap.codecs.protobuf import arrays, blobs, wire
else:
    arrays = lazy.module("colsnap.codecs.protobuf.arrays")
    blobs = lazy.module("colsnap.codecs.protobuf.blobs")
    wire = lazy.module("colsnap.codecs.protobuf.wire")

_MANY_BLOBS = 1024  # fewer are not worth importing pyarrow for
_COMPOSITES: dict[str, Any] = {
    "sparse": (Sparse, attrgetter("indices", "values", "dense_shape")),
    "ragged": (Ragged, attrgetter("values", "row_splits")),
}


class Blob(Form):
    """Each row is a protobuf message."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.form == "blob"

    def encode(self, value: Any) -> bytes:
        return blobs.encode(value, self.column)

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        column, allows = self.column, lru_cache(1024)(self.column.allows)
        if column.dtype == "variant" or column.ragged_rank > 1 or column.shape is None:
            return convert
        strings = {"bytes": {bytes}, "str": {str}}.get(column.dtype)
        dtype = None if strings else numpy_dtype(column.dtype)
        splits = numpy_dtype(column.splits_dtype)
        kind, parts = _COMPOSITES.get(column.kind, (None, None))

        def put_strings(value: Any) -> int:
            if type(value) is list:
                items, shape = value, (len(value),)
            elif type(value) is np.ndarray and value.dtype.kind in "OSUT":
                items, shape = value.ravel().tolist(), value.shape
            else:
                return convert(value)
            if not (allows(shape) and set(map(type, items)) == strings):
                return convert(value)
            try:
                append(row := blobs.encode_strings(items, shape, column.dtype))
            except UnicodeError:
                return convert(value)
            return len(row)

        def put_composite(value: Any) -> int:
            if type(value) is kind:
                # Made anew, since its arrays may have been changed after it checked them.
                own: Any = kind(*parts(value))
                if (
                    type(own.values) is np.ndarray
                    and own.values.dtype is dtype
                    and allows(own.shape)
                    and (kind is Sparse or own.row_splits.dtype is splits)
                ):
                    append(row := blobs.encode(own, column))
                    return len(row)
            return convert(value)

        return put_strings if column.kind == "dense" else put_composite

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        if len(rows) < _MANY_BLOBS:
            return None
        column, (kind,) = self.column, set(map(type, rows))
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

    def row(self, stored: Any) -> Any:
        return blobs.decode(bytes(stored), self.column)

    def rows(self, stored: list[bytes]) -> list[Any]:
        return blobs.decode_all(stored, self.column)

    def size(self, rows: list[Any]) -> int:
        column, size = self.column, 0
        if column.dtype == "variant":
            return super().size(rows)
        if column.kind == "sparse":
            size = sum([row.indices.nbytes + row.dense_shape.nbytes for row in rows])
            rows = [row.values for row in rows]
        for _ in range(column.ragged_rank):
            size += sum([row.row_splits.nbytes for row in rows])
            rows = [row.values for row in rows]
        if column.dtype not in ("bytes", "str"):
            return size + sum([row.nbytes for row in rows])
        lists = (row.ravel().tolist() if type(row) is np.ndarray else [row] for row in rows)
        return size + sum(map(len, chain.from_iterable(lists)))


def _concatenated(rows: list[Any], dtype: str) -> arrays.Arrays:
    """`Arrays` of tensors that differ only in length, or of lists of strings."""
    kinds, strings, offsets = set(map(type, rows)), dtype in ("bytes", "str"), offsets_for(rows)
    items: Any
    inner: tuple[int, ...] = ()
    if strings and kinds == {list}:
        items = list(chain.from_iterable(rows))
    else:
        wire.require(kinds == {np.ndarray})
        if strings:
            wire.require(all(found.kind in "OSUT" for found in set(map(attrgetter("dtype"), rows))))
            whole = np.concatenate(rows, dtype=object)
        else:
            whole = np.concatenate(rows, dtype=numpy_dtype(dtype), casting="no")
        items, inner = whole.ravel().tolist() if strings else whole.ravel(), whole.shape[1:]
    if strings:
        chunk: Any = (Text if dtype == "str" else Bytes)(Column(dtype)).whole_batch(items)
        wire.require(chunk is not None)
        items = wire.Strings(chunk.values, chunk.offsets)
    shapes = np.column_stack([np.diff(offsets), *(np.full(len(rows), size) for size in inner)])
    return arrays.Arrays(dtype, shapes, items, offsets * math.prod(inner))
