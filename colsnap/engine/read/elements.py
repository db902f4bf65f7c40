"""One element at a time from a mapped shard.

The spec becomes a tree of objects that take `[row]`. A column of fixed shape is a plain array in
it, so reading one costs what NumPy's own indexing does.
"""

from __future__ import annotations

import struct
from collections.abc import Callable, Iterator
from functools import lru_cache
from typing import Any, Protocol

from colsnap.codecs import nest
from colsnap.codecs.forms.layout import BLOCK_BYTES
from colsnap.engine.read.segment import Segment, impossible
from colsnap.engine.read.shard import Part, Shard

_OFFSETS = BLOCK_BYTES // 8  # in a block


class Rows(Protocol):
    """Whatever gives a value for a row's number."""

    def __getitem__(self, row: int, /) -> Any: ...


def tree(spec: Any, leaves: Iterator[Rows]) -> Rows:
    """Elements nested as `spec` is, from its columns in order."""
    children = nest.children(spec)
    if children is None:
        return next(leaves)
    parts = [tree(child, leaves) for child in children.values()]
    if isinstance(spec, tuple):
        return _Tuple(parts, getattr(type(spec), "_make", tuple))
    return _Dict(dict(zip(children, parts, strict=True)))


class _Dict:
    __slots__ = ("_blank", "_parts")

    def __init__(self, parts: dict[Any, Rows]) -> None:
        self._parts, self._blank = tuple(parts.items()), dict.fromkeys(parts)

    def __getitem__(self, row: int) -> Any:
        element = self._blank.copy()  # quicker than growing a new dict
        for key, part in self._parts:
            element[key] = part[row]
        return element


class _Tuple:
    __slots__ = ("_make", "_parts")

    def __init__(self, parts: list[Rows], make: Callable[[list[Any]], Any]) -> None:
        self._parts, self._make = parts, make

    def __getitem__(self, row: int) -> Any:
        items = []
        for part in self._parts:
            items.append(part[row])
        return self._make(items)


def leaf(segment: Segment) -> Rows:
    """The rows of a mapped segment. Where they are `segment.stacked`, they need a `Guard`."""
    own = segment.layout.column
    if own.form in ("untyped", "arrow"):
        return _Paged(segment) if own.form == "arrow" else segment
    if segment.stacked is not None:
        present: Rows = segment.stacked
    elif segment.items is not None:
        present = _Spans(segment)
    else:
        present = _Decoded(segment)
    if own.stores_shapes:
        present = _Shaped(segment, present)
    return _Optional(segment, present) if own.optional else present


class Guard:
    """Checks the blocks under a row of each plain array, until the shard has none left to check."""

    __slots__ = ("_arrays", "_on_clean", "_rows", "_seen", "_shard")

    def __init__(self, rows: Rows, segments: list[Segment], on_clean: Callable[[], object]) -> None:
        self._rows, self._on_clean, self._shard = rows, on_clean, segments[0].shard
        self._seen = self._shard.seen
        self._arrays = [
            (part.first_block, (part.block // size).bit_length() - 1, part)
            for segment in segments
            if segment.stacked is not None and (size := segment.layout.row_bytes)
            for part in [segment.parts["values"]]
        ]

    def __getitem__(self, row: int) -> Any:
        seen = self._seen
        for first, shift, part in self._arrays:
            if not seen[first + (row >> shift)]:
                start = (row >> shift) * part.block
                self._shard.check(part, start, start + 1)
        if self._shard.clean:
            self._on_clean()
        return self._rows[row]


def _unchecked(shard: Shard, part: Part, code: Any) -> Any:
    assert shard.data is not None
    return shard.data.data[part.offset : part.offset + part.size].cast(code)


def _finisher(segment: Segment) -> Callable[[Any], Any] | None:
    """What makes a row's value from a buffer of its bytes. None for numbers."""
    own = segment.layout.column
    if own.form == "blob":
        from colsnap.codecs.protobuf import blobs

        return lambda row: blobs.decode(bytes(row), own)
    if own.form == "str":
        return lambda row: str(row, "utf-8")
    return bytes if own.form == "bytes" else None


class _Spans:
    """Rows of different lengths, stored as they are read."""

    __slots__ = (
        "_finish",
        "_index",
        "_items",
        "_offsets",
        "_per_block",
        "_shard",
        "_total",
        "_values",
    )

    def __init__(self, segment: Segment) -> None:
        assert segment.items is not None
        self._shard, self._finish = segment.shard, _finisher(segment)
        self._index, self._values = segment.parts["offsets"], segment.parts["values"]
        self._offsets = _unchecked(self._shard, self._index, "q")
        self._items: Any = segment.items.data if self._finish else segment.items
        self._per_block, self._total = BLOCK_BYTES // segment.items.itemsize, len(segment.items)

    def __getitem__(self, row: int) -> Any:
        shard, offsets = self._shard, self._offsets
        clean = shard.clean
        if not clean:
            seen, first = shard.seen, self._index.first_block
            if not (seen[first + row // _OFFSETS] and seen[first + (row + 1) // _OFFSETS]):
                shard.check(self._index, 8 * row, 8 * row + 16)
        start, stop = offsets[row], offsets[row + 1]
        try:
            if not 0 <= start <= stop <= self._total:
                raise ValueError("an offset lies outside the values")
            if not clean:
                first, per = self._values.first_block, self._per_block
                if seen.find(0, first + start // per, first + (stop - 1) // per + 1) >= 0:
                    shard.check(
                        self._values, start * self._items.itemsize, stop * self._items.itemsize
                    )
            if self._finish is None:
                return self._items[start:stop]
            return self._finish(self._items[start:stop])
        except ValueError as error:
            raise impossible(shard.file, self._values.column, error) from None


class _Decoded:
    """Rows that are compressed or narrowed."""

    __slots__ = ("_finish", "_segment", "_shape")

    def __init__(self, segment: Segment) -> None:
        own = segment.layout.column
        self._segment, self._finish = segment, _finisher(segment)
        self._shape = None if own.row_items is None else own.dims

    def __getitem__(self, row: int) -> Any:
        segment, shape = self._segment, self._shape
        try:
            data = segment.row_bytes(row)
            if self._finish is not None:
                return self._finish(data)
            items = segment.as_items(data)
            return items if shape is None else items.reshape(shape) if shape else items[0]
        except ValueError as error:
            raise impossible(segment.shard.file, segment.name, error) from None


class _Paged:
    """Rows of an Arrow type."""

    __slots__ = ("_segment", "_size")

    def __init__(self, segment: Segment) -> None:
        self._segment, self._size = segment, 1 << segment.layout.page_shift

    def __getitem__(self, row: int) -> Any:
        segment = self._segment
        try:
            return segment.page(row // self._size)[row % self._size].as_py()
        except ValueError as error:
            raise impossible(segment.shard.file, segment.name, error) from None


class _Shaped:
    """Rows whose length is too little to tell their shape."""

    __slots__ = ("_allows", "_flat", "_part", "_shapes", "_shard", "_unpack")

    def __init__(self, segment: Segment, flat: Rows) -> None:
        own = segment.layout.column
        self._shard, self._part, self._flat = segment.shard, segment.parts["shapes"], flat
        self._shapes = _unchecked(self._shard, self._part, "B")
        self._unpack = struct.Struct(f"<{len(own.dims)}Q")
        self._allows = lru_cache(1024)(own.allows)

    def __getitem__(self, row: int) -> Any:
        start = row * self._unpack.size
        if not self._shard.clean:
            self._shard.check(self._part, start, start + self._unpack.size)
        shape, flat = self._unpack.unpack_from(self._shapes, start), self._flat[row]
        try:
            if not self._allows(shape):
                raise ValueError(f"a row has the shape {shape}")
            return flat.reshape(shape)
        except ValueError as error:
            raise impossible(self._shard.file, self._part.column, error) from None


class _Optional:
    __slots__ = ("_bits", "_part", "_present", "_shard")

    def __init__(self, segment: Segment, present: Rows) -> None:
        self._shard, self._part, self._present = segment.shard, segment.parts["valid"], present
        self._bits = _unchecked(self._shard, self._part, "B")

    def __getitem__(self, row: int) -> Any:
        if not self._shard.clean:
            self._shard.check(self._part, row >> 3, (row >> 3) + 1)
        return self._present[row] if self._bits[row >> 3] >> (row & 7) & 1 else None
