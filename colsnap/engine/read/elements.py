"""One element at a time from a mapped shard.

The spec becomes a tree of objects that take `[row]`. A column of scalars is a plain array in it, so
reading one costs what NumPy's own indexing does. The tree trusts the mapped bytes, so a `Guard`
stands before it until every block of the shard has been checked.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

from colsnap.codecs import nest
from colsnap.codecs.aliases import Element, Rows, Spec
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows as batches
from colsnap.codecs.forms.numbers import Variable
from colsnap.codecs.forms.paged import Paged
from colsnap.codecs.tensors import Array
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.segment import Segment


def tree(spec: Spec, leaves: Iterator[Rows]) -> Rows:
    """Elements nested as `spec` is, from its columns in order."""
    children = nest.children(spec)
    if children is None:
        return next(leaves)
    parts = [tree(child, leaves) for child in children.values()]
    if isinstance(spec, tuple):
        return _Tuple(parts, getattr(type(spec), "_make", tuple))
    by_key = dict(zip(children, parts, strict=True))
    return _CopyingDict(by_key) if Copied in map(type, parts) else _Dict(by_key)


class _Dict:
    __slots__ = ("_blank", "_parts")

    def __init__(self, parts: dict[Any, Rows]) -> None:
        self._parts, self._blank = tuple(parts.items()), dict.fromkeys(parts)

    def __getitem__(self, row: int) -> Element:
        element = self._blank.copy()  # quicker than growing a new dict
        for key, part in self._parts:
            element[key] = part[row]
        return element


class _CopyingDict:
    """Does the work of its `Copied` leaves itself, since a call for each would add a third."""

    __slots__ = ("_blank", "_parts")

    def __init__(self, parts: dict[Any, Rows]) -> None:
        self._blank = dict.fromkeys(parts)
        self._parts = tuple(
            (key, part.rows, True) if type(part) is Copied else (key, part, False)
            for key, part in parts.items()
        )

    def __getitem__(self, row: int) -> Element:
        element = self._blank.copy()
        for key, rows, copied in self._parts:
            element[key] = rows[row].copy() if copied else rows[row]
        return element


class _Tuple:
    __slots__ = ("_make", "_parts")

    def __init__(self, parts: list[Rows], make: Callable[[list[Any]], Any]) -> None:
        self._parts, self._make = parts, make

    def __getitem__(self, row: int) -> Element:
        items = []
        for part in self._parts:
            items.append(part[row])
        return self._make(items)


def leaf(segment: Segment, column: Column, copy: bool) -> Rows:
    """The rows of a mapped segment, as values of `column`."""
    own = segment.column
    if isinstance(segment.form, Paged):
        return _FromPages(segment)
    if own.dtype is None or own.is_json != column.is_json:
        return OneRowBatches(segment, column, copy)
    present: Rows
    if segment.stacked is not None:
        present = Copied(segment.stacked) if copy and own.dims else segment.stacked
    elif segment.items is not None:
        present = _Indexed(segment, copy)
    else:
        present = _Decoded(segment)
    if own.stores_shapes:
        present = _Shaped(segment, present)
    return _Optional(segment, present) if own.optional else present


class Outdated(Exception):
    """Raised by a `Guard` that has nothing left to check, so that its holder gets a bare tree."""


class Guard:
    """Checks the blocks that a tree reads in place for a row."""

    __slots__ = ("_by_offset", "_by_row", "_cut", "_rows", "_shard")

    def __init__(self, rows: Rows, shard: Shard, segments: Iterable[Segment]) -> None:
        self._rows, self._shard = rows, shard
        self._by_row: list[Any] = []  # parts whose blocks each hold `1 << shift` rows
        self._by_offset: list[Any] = []
        self._cut: list[Any] = []  # values whose rows each take several blocks
        for segment in segments:
            layout, parts = segment.layout, segment.parts
            roles = ["valid", "shapes"]
            if segment.stacked is not None and layout.cut:
                self._cut.append((parts["values"], layout.row_bytes))
            elif segment.stacked is not None:
                roles += ["values"] if layout.row_bytes else []
            elif segment.items is not None and "offsets" in parts and not layout.page_shift:
                index, values = parts["offsets"], parts["values"]
                offsets, unit = _mapped(segment, "offsets").cast("q"), layout.dtype.itemsize
                self._by_offset.append((index, offsets, values, unit))
            for role in filter(parts.__contains__, roles):
                rows_in_block = (
                    parts[role].block // layout.strides[role] * (8 if role == "valid" else 1)
                )
                shift = rows_in_block.bit_length() - 1
                self._by_row.append((parts[role].first_block, shift, parts[role]))

    def __getitem__(self, row: int) -> Element:
        shard = self._shard
        if shard.clean:
            raise Outdated
        seen, cold = shard.seen, shard.fleeting and shard.is_cold()
        for first, shift, part in self._by_row:
            if cold or not seen[first + (row >> shift)]:
                start = (row >> shift) * part.block
                shard.check(part, start, start + 1)
        for values, size in self._cut:
            shard.check(values, row * size, row * size + size)
        for index, offsets, values, unit in self._by_offset:
            shard.check(index, 8 * row, 8 * row + 16)
            start, stop = offsets[row] * unit, offsets[row + 1] * unit
            if 0 <= start <= stop <= values.size:  # the tree reports any other
                shard.check(values, start, stop)
        return self._rows[row]


def _mapped(segment: Segment, role: str) -> memoryview:
    part, data = segment.parts[role], segment.shard.data
    assert data is not None
    return data.data[part.offset : part.offset + part.size]


class OneRowBatches:
    """Any rows at all, each read as a batch of one."""

    def __init__(self, segment: Segment, column: Column, copy: bool) -> None:
        self._segment, self._column, self._copy = segment, column, copy

    def __getitem__(self, row: int) -> Any:
        batch = self._segment.batch(row, row + 1, self._copy)
        return batches.widen(batch, self._segment.column, self._column)[0]


class Copied:
    """Copies of the rows of an array."""

    __slots__ = ("rows",)

    def __init__(self, rows: Array) -> None:
        self.rows = rows

    def __getitem__(self, row: int) -> Any:
        return self.rows[row].copy()


class _Indexed:
    """Rows of different lengths, stored as they are read."""

    __slots__ = ("_items", "_make", "_offsets", "_segment", "_total")

    def __init__(self, segment: Segment, copy: bool) -> None:
        assert segment.items is not None
        self._segment, self._total = segment, len(segment.items)
        self._offsets = _mapped(segment, "offsets").cast("q")
        self._items: Any = segment.items
        self._make: Callable[[Any], Any] | None = np.ndarray.copy if copy else None
        if not segment.form.gives_views:
            self._items, self._make = segment.items.data, segment.form.row

    def __getitem__(self, row: int) -> Any:
        offsets = self._offsets
        start, stop = offsets[row], offsets[row + 1]
        try:
            if not 0 <= start <= stop <= self._total:
                raise ValueError("an offset lies outside the values")
            if (make := self._make) is None:
                return self._items[start:stop]
            return make(self._items[start:stop])
        except ValueError as error:
            raise self._segment.impossible(error) from None


class _Decoded:
    """Rows that are compressed or narrowed, and so always copies."""

    __slots__ = ("_segment",)

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def __getitem__(self, row: int) -> Any:
        segment = self._segment
        try:
            stored = segment.entry(row)
            if segment.form.gives_views:
                stored = np.frombuffer(stored, segment.layout.dtype).astype(
                    segment.column.item_dtype
                )
            return segment.form.row(stored)
        except ValueError as error:
            raise segment.impossible(error) from None


class _FromPages:
    __slots__ = ("_segment",)

    def __init__(self, segment: Segment) -> None:
        self._segment = segment

    def __getitem__(self, row: int) -> Any:
        try:
            return self._segment.paged_row(row)
        except ValueError as error:
            raise self._segment.impossible(error) from None


class _Shaped:
    """Gives flat rows their stored shapes."""

    __slots__ = ("_flat", "_form", "_segment", "_shapes", "_unpack")

    def __init__(self, segment: Segment, flat: Rows) -> None:
        assert isinstance(segment.form, Variable)
        self._segment, self._form, self._flat = segment, segment.form, flat
        self._shapes = _mapped(segment, "shapes")
        self._unpack = struct.Struct(f"<{len(segment.column.dims)}Q")

    def __getitem__(self, row: int) -> Any:
        shape = self._unpack.unpack_from(self._shapes, row * self._unpack.size)
        try:
            return self._form.shaped(self._flat[row], shape)
        except ValueError as error:
            raise self._segment.impossible(error) from None


class _Optional:
    """Gives None for the rows that are not valid."""

    __slots__ = ("_bits", "_present")

    def __init__(self, segment: Segment, present: Rows) -> None:
        self._bits, self._present = _mapped(segment, "valid"), present

    def __getitem__(self, row: int) -> Any:
        return self._present[row] if self._bits[row >> 3] >> (row & 7) & 1 else None
