"""Arrays of numbers, stored as their own bytes."""

from __future__ import annotations

import struct
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Append, Form, Put, offsets_for, with_nones
from colsnap.codecs.forms.stored import StoredRows
from colsnap.codecs.tensors import Array

_PYTHON_NUMBERS = {"b": bool, "i": int, "u": int, "f": float}


class Numbers(Form):
    """What the two forms of numbers share."""

    gives_views, parses = True, False

    def encode(self, value: Array) -> bytes:
        return value.tobytes()

    def packing(self) -> tuple[type, str, str] | None:
        """The Python numbers that the column takes as they are, with `struct`'s mode and code."""
        dtype = self.column.item_dtype
        if dtype.kind not in _PYTHON_NUMBERS or dtype.isbuiltin != 1:
            return None
        # Floats take the standard mode, which alone reports overflow.
        return _PYTHON_NUMBERS[dtype.kind], "=" if dtype.kind == "f" else "@", dtype.char

    def _put_list(self, append: Append, convert: Put) -> Put:
        packing, allows = self.packing(), lru_cache(1024)(self.column.allows)

        def put(value: Any) -> int:
            fits = type(value) is list and allows((len(value),))
            if not (packing and fits and (row := _packed(value, *packing))):
                return convert(value)
            append(row)
            return len(row)

        return put


class Fixed(Numbers):
    """Every row has one shape, so a row's number gives its address."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.form == "numbers" and column.row_items is not None

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        # The stage takes exact arrays and scalars itself, since a call would cost more than that.
        return self._put_list(append, convert) if len(self.column.dims) == 1 else convert

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        if self.column.dims or not (packing := self.packing()):
            return None
        if set(map(type, rows)) == {self.column.item_dtype.type}:
            return self.joined(rows)
        data = _packed(rows, *packing)
        dtype = self.column.item_dtype
        return Chunk(self.column, len(rows), np.frombuffer(data, dtype)) if data else None

    def row(self, stored: Array) -> Any:
        return stored.reshape(self.column.dims)[()]

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        rows = stored.items().reshape((len(stored), *self.column.dims))
        if not self.column.optional:
            return rows
        return with_nones([*rows.flat] if rows.ndim == 1 else list(rows), valid)

    def size(self, rows: list[Any]) -> int:
        return len(rows) * (self.column.row_items or 0) * self.column.item_dtype.itemsize


class Variable(Numbers):
    """Rows differ in shape. An offset index finds them, and past one dimension shapes are kept."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.form == "numbers" and column.row_items is None

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        dtype, ndarray = self.column.item_dtype, np.ndarray
        allows, put_list = lru_cache(1024)(self.column.allows), self._put_list(append, convert)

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
            return convert(value)

        return put_tensor if self.column.stores_shapes else put_vector

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        if self.column.stores_shapes or set(map(type, rows)) != {np.ndarray}:
            return None
        items = np.concatenate(rows, dtype=self.column.item_dtype, casting="no")
        return Chunk(self.column, len(rows), items, offsets_for(rows)) if items.ndim == 1 else None

    def row(self, stored: Array) -> Array:
        return stored

    def shaped(self, flat: Array, shape: tuple[int, ...]) -> Array:
        """One row of a column that `stores_shapes`."""
        if not self.column.allows(shape):
            raise ValueError(f"a row has the shape {shape}")
        return flat.reshape(shape)

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        rows = stored.arrays()
        if shapes is not None:
            self.column.check_shapes(shapes if valid is None else shapes[valid])
            rows = list(map(np.ndarray.reshape, rows, shapes.tolist()))
        return with_nones(rows, valid)

    def size(self, rows: list[Any]) -> int:
        if self.column.stores_shapes:
            return sum([row.nbytes for row in rows])
        return sum(map(len, rows)) * self.column.item_dtype.itemsize


def _packed(numbers: list[Any], native: type, mode: str, code: str) -> bytes | None:
    if set(map(type, numbers)) == {native}:
        with suppress(struct.error, OverflowError):
            return struct.pack(f"{mode}{len(numbers)}{code}", *numbers)
    return None
