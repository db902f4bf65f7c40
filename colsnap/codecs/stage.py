"""Rows of one column on their way in: each is checked and copied, then all make a chunk."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs import values
from colsnap.codecs.chunk import Chunk, offsets_of
from colsnap.codecs.column import EMPTY, NONE, Column
from colsnap.codecs.rows import empty_value
from colsnap.errors import SpecError

Put = Callable[[Any], int]

_PACKED = {"b": bool, "i": int, "u": int, "f": float}


class Misfit(Exception):
    """A row needs another column, or, where `found` is a description, fits no column."""

    def __init__(self, found: Column | str, row: int = 0) -> None:
        self.found, self.row = found, row


class Stage:
    """Collects rows of one column.

    Attributes:
        put: adds a row and returns its size, or raises `Misfit` or `SpecError` and adds nothing.
        slot: the size of a row, if all have the same.
        rows: a private copy of each row, or None for a None.
    """

    def __init__(self, column: Column) -> None:
        self.column = column
        self.rows: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self.slot = (column.row_items or 0) * column.item_dtype.itemsize
        self._packing = _packing(column)
        self.put = self._quick_put() or self._put

    def _put(self, value: Any) -> int:
        column = self.column
        if value is None and column.optional and not column.stores_shapes:
            self.rows.append(None)
            return self.slot
        if type(value) is list and (row := self._packed(value)):
            self.rows.append(row)
            return len(row)
        found, value = values.describe(value, column)
        if found is NONE or found is EMPTY:
            if column.join(found) != column:
                raise Misfit(found)
            value = None if found is NONE else empty_value(column)
        elif found.base != column.base or not column.allows(found.shape):
            raise Misfit(found)
        row = None if value is None else _encode(value, column)
        if column.stores_shapes:
            self._shapes.append((0,) * len(column.dims) if value is None else value.shape)
        self.rows.append(row)
        return self.slot if row is None else int(getattr(row, "nbytes", 0)) or len(row)

    def _packed(self, items: list[Any]) -> bytes | None:
        """A flat list of the column's own kind of Python number as a row, if it fits."""
        if self._packing and self.column.shape in ((None,), (len(items),)):
            native, mode, code = self._packing
            if set(map(type, items)) == {native}:
                with suppress(struct.error, OverflowError):
                    return struct.pack(f"{mode}{len(items)}{code}", *items)
        return None

    def _quick_put(self) -> Put | None:
        """A shortcut past `describe` for the usual rows of a column of variable size."""
        append, general = self.rows.append, self._put
        dtype, ndarray = self.column.item_dtype, np.ndarray
        allows = lru_cache(1024)(self.column.allows)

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

        def put_vector(value: Any) -> int:
            if type(value) is ndarray and value.dtype is dtype and value.ndim == 1:
                append(row := value.tobytes())
                return len(row)
            return general(value)

        def put_tensor(value: Any) -> int:
            if type(value) is ndarray and value.dtype is dtype and allows(value.shape):
                self._shapes.append(value.shape)
                append(row := value.tobytes())
                return len(row)
            return general(value)

        if self.column.stores_shapes:
            return put_tensor
        if self.column.form == "numbers":
            return put_vector if self.column.shape == (None,) else None
        return {"bytes": put_bytes, "str": put_text}.get(self.column.form)

    def truncate(self, count: int) -> None:
        """Forget every row after the first `count`."""
        del self.rows[count:], self._shapes[count:]

    def drain(self) -> Chunk:
        """The rows so far. The stage is empty afterwards."""
        chunk = _chunk(self.column, self.rows)
        if self.column.stores_shapes:
            chunk.shapes = np.array(self._shapes, np.int64).reshape(-1, len(self.column.dims))
        self.truncate(0)
        return chunk


def putter(
    stages: dict[Any, Stage | Put], usual: type | None, unusual: Callable[[Any], Any]
) -> Put:
    """A function that stages each child of a node, by key, and returns their size.

    A node that is not of the `usual` type and size goes through `unusual` first. Leaves of fixed
    size are dealt with inline, since a call for each would cost more than the work.
    """
    scalars, arrays, others, fixed = [], [], [], 0
    for key, stage in stages.items():
        if not isinstance(stage, Stage):
            others.append((key, stage))
        elif stage.column.form != "numbers" or stage.column.row_items is None:
            others.append((key, stage.put))
        else:
            dtype, shape, fixed = stage.column.item_dtype, stage.column.shape, fixed + stage.slot
            if not shape and (packing := _packing(stage.column)):
                slower = (packing[0], struct.Struct("".join(packing[1:])).pack, stage.put)
                scalars.append((key, dtype.type, stage.rows.append, slower))
            else:
                arrays.append((key, dtype, shape, stage.rows.append, stage.put))
    width, ndarray = len(stages), np.ndarray

    def put(node: Any) -> int:
        kind: Any = type(node)
        if kind is not usual or len(node) != width:
            node = unusual(node)
        for key, scalar, append, rest in scalars:
            value = node[key]
            if type(value) is scalar:
                append(value)  # immutable, and a buffer of its own bytes
                continue
            native, pack, general = rest
            if type(value) is native:
                try:
                    append(pack(value))
                    continue
                except (struct.error, OverflowError):
                    pass
            general(value)
        for key, dtype, shape, append, general in arrays:
            value = node[key]
            if type(value) is ndarray and value.dtype is dtype and value.shape == shape:
                append(value.tobytes())
            else:
                general(value)
        size = fixed
        for key, general in others:
            size += general(node[key])
        return size

    return put


def lone_putter(stage: Stage) -> Put:
    """`putter` for a leaf that is in no nest."""
    put = putter({0: stage}, tuple, tuple)
    return lambda value: put((value,))


def _packing(column: Column) -> tuple[type, str, str] | None:
    """The Python numbers that a column takes as they are, with `struct`'s mode and code for it."""
    dtype = column.item_dtype
    if column.form != "numbers" or dtype.kind not in _PACKED or dtype.isbuiltin != 1:
        return None
    # Floats take the standard mode, which alone reports overflow.
    return _PACKED[dtype.kind], "=" if dtype.kind == "f" else "@", dtype.char


def _encode(value: Any, column: Column) -> Any:
    if column.form == "numbers":
        return value.tobytes()
    if column.form == "arrow":
        return values.describe(value, column)[1] if isinstance(value, list) else value
    if column.form == "untyped":
        return b""
    try:
        if column.form == "blob":
            from colsnap.codecs import blobs

            return blobs.encode(value, column)
        return value.encode() if column.form == "str" else value
    except UnicodeError as error:
        raise SpecError(f"text that is not valid Unicode ({error}); store it as bytes") from None


def _chunk(column: Column, rows: list[Any]) -> Chunk:
    if column.form == "arrow":
        from colsnap.codecs import pages

        return Chunk(column, len(rows), pages.join(rows, column.dtype))
    valid, offsets, itemsize = None, None, column.item_dtype.itemsize
    if column.optional:
        valid = np.array([row is not None for row in rows], bool)
        slot = bytes((column.row_items or 0) * itemsize)
        rows = [slot if row is None else row for row in rows]
    if column.row_items is None:
        offsets = offsets_of(np.fromiter(map(len, rows), np.int64, len(rows))) // itemsize
    data = np.frombuffer(b"".join(rows), column.item_dtype)
    return Chunk(column, len(rows), data, offsets, None, valid)


def encode_rows(rows: list[Any], column: Column) -> Chunk:
    """A chunk of `column` with a copy of `rows`. Raises `Misfit` for a bad row."""
    types = set(map(type, rows))
    if column.form == "bytes" and types == {bytes}:
        return _chunk(column, rows)
    if column.form == "numbers" and column.shape == (None,) and types == {np.ndarray}:
        with suppress(TypeError, ValueError):  # the loop below finds the row at fault
            if (items := np.concatenate(rows, dtype=column.item_dtype, casting="no")).ndim == 1:
                lengths = np.fromiter(map(len, rows), np.int64, len(rows))
                return Chunk(column, len(rows), items, offsets_of(lengths))
    stage = Stage(column)
    put = stage.put if column.row_items is None else lone_putter(stage)
    try:
        for row in rows:
            put(row)
    except Misfit as misfit:
        raise Misfit(misfit.found, len(stage.rows)) from None
    except SpecError as error:
        raise Misfit(str(error), len(stage.rows)) from None
    return stage.drain()
