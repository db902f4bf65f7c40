"""Rows of one column on their way in: each is checked and copied, then all make a chunk."""

from __future__ import annotations

import struct
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk
from colsnap.codecs.column import EMPTY, NONE, Column
from colsnap.codecs.forms import form_of
from colsnap.codecs.forms.base import Put, without_nones
from colsnap.codecs.forms.numbers import Fixed
from colsnap.errors import SpecError

_SMALL_BYTES = 1 << 16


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
        self.column, self.form = column, form_of(column)
        self.rows: list[Any] = []
        self._shapes: list[tuple[int, ...]] = []
        self.slot = (column.row_items or 0) * column.item_dtype.itemsize
        self.put = self.form.put_exact(self.rows.append, self._shapes.append, self._put)

    def _put(self, value: Any) -> int:
        column = self.column
        if value is None and column.optional and not column.stores_shapes:
            self.rows.append(None)
            return self.slot
        found, value = self.form.describe(value)
        if found is NONE or found is EMPTY:
            if column.join(found) != column:
                raise Misfit(found)
            value = None if found is NONE else self.form.empty()
        elif found.base != column.base or not column.allows(found.shape):
            raise Misfit(found)
        try:
            row = None if value is None else self.form.encode(value)
        except UnicodeError as error:
            raise SpecError(
                f"text that is not valid Unicode ({error}); store it as bytes"
            ) from None
        if column.stores_shapes:
            self._shapes.append((0,) * len(column.dims) if value is None else value.shape)
        self.rows.append(row)
        return self.slot if row is None else int(getattr(row, "nbytes", 0)) or len(row)

    def put_all(self, leaf: Any) -> int:
        """`put`, for a leaf of a small batch. After an error, some of its rows may be staged."""
        column = self.column
        if type(leaf) is list and column.row_items is None:
            size = 0
            for row in leaf:
                if (size := size + self.put(row)) > _SMALL_BYTES:
                    raise Misfit("")
            return size
        if not (
            type(leaf) is np.ndarray
            and column.stacks
            and leaf.nbytes <= _SMALL_BYTES
            and column.is_stacked_in(leaf)
        ):
            raise Misfit("")
        self.rows += [leaf.tobytes()] + [b""] * (len(leaf) - 1)  # they are only counted and joined
        return leaf.nbytes

    def truncate(self, count: int) -> None:
        """Forget every row after the first `count`."""
        del self.rows[count:], self._shapes[count:]

    def drain(self) -> Chunk:
        """The rows so far. The stage is empty afterwards."""
        chunk = self.form.chunk(self.rows)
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
        elif not isinstance(stage.form, Fixed):
            others.append((key, stage.put))
        else:
            dtype, shape, fixed = stage.column.item_dtype, stage.column.shape, fixed + stage.slot
            if not shape and (packing := stage.form.packing()):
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


def encode_rows(rows: list[Any], column: Column) -> Chunk:
    """A chunk of `column` with a copy of `rows`. Raises `Misfit` for a bad row."""
    valid, present = without_nones(rows) if column.optional else (None, rows)
    with suppress(TypeError, ValueError):
        if chunk := form_of(column).whole_batch(present):
            return chunk.spread(valid)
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
