"""Arrays of numbers, stored as their own bytes."""

from __future__ import annotations

import math
import struct
from contextlib import suppress
from functools import lru_cache
from typing import TYPE_CHECKING, Any, NamedTuple

import numpy as np

from colsnap import lazy
from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import Column
from colsnap.codecs.forms.base import Append, Form, Put, offsets_for, with_nones
from colsnap.codecs.forms.stored_rows import StoredRows
from colsnap.codecs.tensors import Array

if TYPE_CHECKING:
    import msgspec
else:
    msgspec = lazy.module("msgspec")

_PYTHON_NUMBERS = {"b": bool, "i": int, "u": int, "f": float}
_OUT_OF_RANGE = (struct.error, OverflowError)


class _Packing(NamedTuple):
    """How `struct` makes a dtype's bytes from the one Python type that needs no conversion."""

    python_type: type
    mode: str
    code: str

    def all(self, numbers: list[Any]) -> bytes | None:
        """Their bytes, if each has just that type and is in range."""
        if set(map(type, numbers)) == {self.python_type}:
            with suppress(*_OUT_OF_RANGE):
                return struct.pack(f"{self.mode}{len(numbers)}{self.code}", *numbers)
        return None


class Numbers(Form):
    """What the two forms of numbers share."""

    gives_views, parses = True, False

    def encode(self, value: Array) -> bytes:
        return value.tobytes()

    def _packing(self) -> _Packing | None:
        dtype = self.column.item_dtype
        if dtype.kind not in _PYTHON_NUMBERS or dtype.isbuiltin != 1:
            return None
        # Floats take the standard mode, which alone reports overflow.
        return _Packing(_PYTHON_NUMBERS[dtype.kind], "=" if dtype.kind == "f" else "@", dtype.char)

    def _put_list(self, append: Append, convert: Put) -> Put:
        """`put_exact` for a flat list of Python numbers, as tokenizers and JSON give."""
        if len(self.column.dims) != 1 or not (packing := self._packing()):
            return convert
        (length,) = self.column.dims

        def put(value: Any) -> int:
            if type(value) is list and length in (None, len(value)) and (row := packing.all(value)):
                append(row)
                return len(row)
            return convert(value)

        return put


class Fixed(Numbers):
    """Every row has one shape, so a row's number gives its address."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "numbers" and column.row_items is not None

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        dtype, shape, ndarray = self.column.item_dtype, self.column.dims, np.ndarray
        if not shape and (packing := self._packing()):
            return self._put_scalar(packing, append, convert)
        size, put_list = math.prod(shape) * dtype.itemsize, self._put_list(append, convert)

        def put(value: Any) -> int:
            if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                append(value.tobytes())
                return size
            return put_list(value)

        return put

    def _put_scalar(self, packing: _Packing, append: Append, convert: Put) -> Put:
        scalar, size = self.column.item_dtype.type, self.column.item_dtype.itemsize
        python_type, pack = packing.python_type, struct.Struct(packing.mode + packing.code).pack

        def put(value: Any) -> int:
            if type(value) is scalar:
                append(value)  # it is immutable, and a buffer of its own bytes
                return size
            if type(value) is python_type:
                try:
                    append(pack(value))
                    return size
                except _OUT_OF_RANGE:
                    pass
            return convert(value)

        return put

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        packing = self._packing()
        if self.column.dims or not packing or not (data := packing.all(rows)):
            return None
        return Chunk(self.column, len(rows), np.frombuffer(data, self.column.item_dtype))

    def row(self, stored: Array) -> Any:
        return stored.reshape(self.column.dims)[()]

    def rebuild(self, stored: StoredRows, shapes: Array | None, valid: Array | None) -> ColumnBatch:
        rows = stored.items().reshape((len(stored), *self.column.dims))
        if not self.column.optional:
            return rows
        return with_nones([*rows.flat] if rows.ndim == 1 else list(rows), valid)

    def sizes(self, rows: list[Any]) -> list[int]:
        return [self.column.slot_bytes] * len(rows)


class Variable(Numbers):
    """Rows differ in shape. An offset index finds them, and past one dimension shapes are kept."""

    @staticmethod
    def holds(column: Column) -> bool:
        return column.stored_as == "numbers" and column.row_items is None

    def put_exact(self, append: Append, append_shape: Append, convert: Put) -> Put:
        dtype, ndarray, has_shapes = self.column.item_dtype, np.ndarray, self.column.stores_shapes
        allows, put_list = lru_cache(1024)(self.column.allows), self._put_list(append, convert)

        def put(value: Any) -> int:
            exact = type(value) is ndarray and value.dtype is dtype
            if not (exact and (allows(value.shape) if has_shapes else value.ndim == 1)):
                return put_list(value)
            if has_shapes:
                append_shape(value.shape)
            append(row := value.tobytes())
            return len(row)

        return put

    def whole_batch(self, rows: list[Any]) -> Chunk | None:
        kinds = set() if self.column.stores_shapes else set(map(type, rows))
        if kinds == {list} and (packing := self._packing()) and packing.python_type is int:
            return self._of_lists(rows, packing)
        if kinds != {np.ndarray}:
            return None
        items = np.concatenate(rows, dtype=self.column.item_dtype, casting="no")
        return Chunk(self.column, len(rows), items, offsets_for(rows)) if items.ndim == 1 else None

    def _of_lists(self, rows: list[Any], packing: _Packing) -> Chunk | None:
        """Lists of integers, as tokenizers give. msgspec is the quickest to refuse other types."""
        with suppress(msgspec.ValidationError, *_OUT_OF_RANGE):
            msgspec.convert(rows, list[list[int]])
            data = b"".join([struct.pack(f"@{len(row)}{packing.code}", *row) for row in rows])
            items = np.frombuffer(data, self.column.item_dtype)
            return Chunk(self.column, len(rows), items, offsets_for(rows))
        return None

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

    def sizes(self, rows: list[Any]) -> list[int]:
        return [row.nbytes for row in rows]
