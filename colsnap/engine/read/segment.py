"""One column of one shard, read by the range."""

from __future__ import annotations

import struct
from typing import Any

import numpy as np

from colsnap.codecs.aliases import ColumnBatch
from colsnap.codecs.chunk import Chunk, end_to_end, split
from colsnap.codecs.compression import CutDecompressor, Decompressor, decompressor
from colsnap.codecs.forms.paged import Paged
from colsnap.codecs.tensors import Array
from colsnap.engine.read.checked import Shard
from colsnap.engine.storage import Span
from colsnap.errors import CorruptError
from colsnap.lazy import cached_property

_PAIR: Any = struct.Struct("<2q")
_MAX_KEPT_PAGES, _MAX_FLEETING_PAGES = 1 << 16, 1 << 8


def impossible(source: object, name: str, error: Exception) -> Exception:
    """The error for content that passed its checksums and still makes no sense."""
    if isinstance(error, CorruptError):
        return error
    return CorruptError(f"{source} holds impossible data in column {name!r}: {error}")


class Segment:
    """One column of one shard, as the column stood when that was written.

    An entry is what the offset index finds: a row, or for the paged form a page of rows.
    """

    def __init__(self, shard: Shard, name: str, kept_pages: dict[Any, Any]) -> None:
        self.shard, self.name, self._kept_pages = shard, name, kept_pages
        self.layout, self.parts = shard.layouts[name], shard.parts[name]
        self.column, self.form = self.layout.column, self.layout.form
        self.last_found: tuple[int, Any] = (-1, None)  # a row's number, and what `find_row` gave

    def impossible(self, error: Exception) -> Exception:
        """The error to raise for a ValueError from this segment's content."""
        return impossible(self.shard.file, self.name, error)

    @cached_property
    def items(self) -> Array | None:
        """The values in place and unchecked, if they are mapped and stored as they are read."""
        part, layout = self.parts["values"], self.layout
        if self.shard.data is None or layout.codec or layout.narrowed:
            return None
        return self.shard.data[part.offset : part.offset + part.size].view(layout.dtype)

    @cached_property
    def stacked(self) -> Array | None:
        """`items` with a row for each element, if rows are arrays of one shape."""
        if self.items is None or not self.form.gives_views or self.column.row_items is None:
            return None
        return self.items.reshape((self.shard.rows, *self.column.dims))

    @cached_property
    def decompressor(self) -> Decompressor | CutDecompressor:
        """What decodes the segment's frames. Segments with the same dictionary share one."""
        part = self.parts["dictionary"]
        dictionary = self.shard.read(part, 0, part.size).tobytes()
        return decompressor(self.layout.codec or "", dictionary, self.layout.cut)

    def _index(self, role: str, start: int, stop: int) -> Array:
        index = self.shard.read(self.parts[role], 8 * start, 8 * stop + 8).view(np.int64)
        _check_rise(index, role)
        return index

    def as_items(self, stored: Any) -> Array:
        """Stored bytes as items of the column's own dtype."""
        return np.frombuffer(stored, self.layout.dtype).astype(self.column.item_dtype, copy=False)

    def _entries(self, start: int, stop: int) -> tuple[Array, Array | None]:
        """The items of some entries, and the offsets into them if entries differ in size."""
        layout, values, offsets = self.layout, self.parts["values"], None
        if layout.row_bytes is None:
            offsets = self._index("offsets", start, stop)
            first, last = offsets.item(0), offsets.item(-1)
            offsets = offsets - first if first else offsets
            first, last = first * layout.dtype.itemsize, last * layout.dtype.itemsize
        else:
            first, last = start * layout.row_bytes, stop * layout.row_bytes
        if not layout.codec:
            return self.as_items(self.shard.read(values, first, last)), offsets
        index = self._index("frames", start, stop)
        frames = split(
            self.shard.read(values, index.item(0), index.item(-1)).data, index - index[0]
        )
        if offsets is None:
            sizes = np.full(stop - start, layout.row_bytes)
        else:
            sizes = (offsets[1:] - offsets[:-1]) * layout.dtype.itemsize
        rows = self.decompressor.rows(frames, index[1:] - index[:-1], sizes)
        return self.as_items(end_to_end(rows, layout.dtype)), offsets

    def entry(self, number: int) -> Any:
        """One entry's stored bytes, decompressed. Quicker for one than `chunk`."""
        layout, parts, read = self.layout, self.parts, self.shard.read
        if (size := layout.row_bytes) is None:
            start, stop = _PAIR.unpack(read(parts["offsets"], 8 * number, 8 * number + 16))
            start, stop = start * layout.dtype.itemsize, stop * layout.dtype.itemsize
        else:
            start, stop = number * size, number * size + size
        if not layout.codec:
            return read(parts["values"], start, stop)
        bounds = _PAIR.unpack(read(parts["frames"], 8 * number, 8 * number + 16))
        return self.decompressor.row(read(parts["values"], *bounds).data, stop - start)

    def chunk(self, start: int, stop: int) -> Chunk:
        """Some rows, in place if they are mapped and stored as they are read."""
        column, parts, read = self.column, self.parts, self.shard.read
        try:
            if isinstance(self.form, Paged):
                return self.form.chunk_of(self._page_slices(start, stop))
            chunk = Chunk(column, stop - start, *self._entries(start, stop))
            if "valid" in parts:
                packed = read(parts["valid"], start // 8, -(-stop // 8))
                bits = np.unpackbits(packed, bitorder="little")
                chunk.valid = bits[start % 8 :][: stop - start].view(bool)
            if "shapes" in parts:
                stride = self.layout.strides["shapes"]
                shapes = read(parts["shapes"], start * stride, stop * stride)
                chunk.shapes = shapes.view(np.int64).reshape(stop - start, len(column.dims))
                _check_shapes(chunk)
            return chunk
        except ValueError as error:
            raise self.impossible(error) from None

    def batch(self, start: int, stop: int, copy: bool) -> ColumnBatch:
        """Some rows as the user gets them. Without `copy`, arrays may be views of the mapping."""
        if (stacked := self.stacked) is not None and not self.column.optional:
            if not self.shard.clean:
                size = self.layout.row_bytes or 0
                self.shard.check(self.parts["values"], start * size, stop * size)
            return stacked[start:stop].copy() if copy else stacked[start:stop]
        chunk = self.chunk(start, stop)
        if copy and self.form.gives_views and not chunk.values.flags.writeable:
            chunk.values = chunk.values.copy()
        try:
            return self.form.decode(chunk)
        except ValueError as error:
            raise self.impossible(error) from None

    def paged_row(self, row: int, page: Any = None, fetched: bool = False) -> Any:
        """A row of the paged form, from the bytes of its `page` if the caller has read those."""
        number, within = divmod(row, 1 << self.layout.page_shift)
        if (found := self._kept_pages.get(key := (self.shard.address, self.name, number))) is None:
            # Only pages that lie in a mapping are free to keep, or outlive the caller's buffer.
            # Those that memory cannot hold are kept only for their next rows, read one by one.
            fleeting = self.shard.fleeting
            keep = self.items is not None and not fetched and (page is None or not fleeting)
            found = self._page(self.entry(number) if keep or page is None else page, number)
            if keep:
                if len(self._kept_pages) >= (_MAX_FLEETING_PAGES if fleeting else _MAX_KEPT_PAGES):
                    self._kept_pages.clear()
                self._kept_pages[key] = found
        return self.form.row(found[within])

    def _page(self, stored: Any, number: int) -> Any:
        assert isinstance(self.form, Paged)
        size = 1 << self.layout.page_shift
        return self.form.page(stored, min(size, self.shard.rows - number * size))

    def _page_slices(self, start: int, stop: int) -> list[Any]:
        shift = self.layout.page_shift
        data, offsets = self._entries(start >> shift, self.layout.entries(stop))
        assert offsets is not None
        return [
            self._page(page, number)[max(0, start - (number << shift)) : stop - (number << shift)]
            for number, page in enumerate(split(data, offsets), start >> shift)
        ]

    def index_ranges(self, start: int, stop: int) -> dict[str, tuple[int, int]]:
        """For each part that goes by a row's number and is no value, the bytes of some rows."""
        first, last = start >> self.layout.page_shift, self.layout.entries(stop) + 1
        found = dict.fromkeys(("offsets", "frames"), (8 * first, 8 * last))
        stride = self.layout.strides.get("shapes", 0)
        found.update(valid=(start // 8, -(-stop // 8)), shapes=(start * stride, stop * stride))
        return {role: bounds for role, bounds in found.items() if role in self.parts}

    def value_range(self, start: int, stop: int) -> tuple[int, int]:
        """The bytes of some rows among the stored values."""
        layout = self.layout
        if not layout.codec and layout.row_bytes is not None:
            return start * layout.row_bytes, stop * layout.row_bytes
        index = self.parts["frames" if layout.codec else "offsets"]
        size = 1 if layout.codec else layout.dtype.itemsize
        first, last = (
            self.shard.read(index, 8 * at, 8 * at + 8).view(np.int64).item() * size
            for at in (start >> layout.page_shift, layout.entries(stop))
        )
        return first, last

    def held(self, start: int, stop: int) -> dict[str, tuple[int, Array]]:
        """What some rows have in each part, checked, and where in the part that begins.

        No offset among them points outside their values, so a gather may trust it.
        """
        layout, found = self.layout, {}
        try:
            for role, (first, last) in self.index_ranges(start, stop).items():
                found[role] = first, self.shard.read(self.parts[role], first, last, spare=True)
            if index := found.get("frames") or found.get("offsets"):
                offsets, size = (
                    index[1].view(np.int64),
                    1 if layout.codec else layout.dtype.itemsize,
                )
                _check_rise(offsets, "offsets")
                first, last = offsets.item(0) * size, offsets.item(-1) * size
            else:
                first, last = self.value_range(start, stop)
            found["values"] = first, self.shard.read(self.parts["values"], first, last, spare=True)
        except ValueError as error:
            raise self.impossible(error) from None
        return found

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where the blocks lie that hold the values of some rows."""
        return self.blocks_under(*self.value_range(start, stop))

    def blocks_under(self, start: int, stop: int) -> list[Span]:
        """Where the blocks lie that hold some bytes of the values."""
        return self.shard.spans_under(self.parts["values"], start, stop)[:1]

    # A one-dimensional column of numbers can also be read as the items of its rows, end to end.

    @cached_property
    def _offsets(self) -> Array:
        try:
            return self._index("offsets", 0, self.shard.rows)
        except ValueError as error:
            raise self.impossible(error) from None

    def item_bounds(self, rows: Array) -> Array:
        """Where each of some rows starts and stops among the items."""
        bounds, width = rows[:, None] + np.arange(2), self.column.row_items
        return self._offsets.take(bounds) if width is None else bounds * width

    def rows_under(self, start: Any, stop: Any) -> tuple[Any, Any]:
        """The range of rows that hold some items. For arrays of such bounds, it gives arrays."""
        if width := self.column.row_items:
            first, last = start // width + 1, -(-stop // width)
        else:
            found = self._offsets.searchsorted((start + 1, stop))
            first, last = found if found.ndim > 1 else found.tolist()
        if np.count_nonzero((first < 1) | (last < first) | (last > self.shard.rows)):
            raise self.impossible(ValueError("it has fewer items than the manifest says"))
        return first - 1, last


def _check_rise(index: Array, role: str) -> None:
    if index[0] < 0 or index[-1] >> 58 or np.count_nonzero(index[1:] < index[:-1]):
        raise ValueError(f"the {role} do not rise")


def _check_shapes(chunk: Chunk) -> None:
    assert chunk.shapes is not None and chunk.offsets is not None
    chunk.column.check_shapes(chunk.shapes if chunk.valid is None else chunk.shapes[chunk.valid])
    if not np.array_equal(chunk.shapes.prod(1, dtype=float), np.diff(chunk.offsets)):
        raise ValueError("a row's shape disagrees with its length")
