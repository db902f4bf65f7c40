"""One column of one shard, read by the range."""

from __future__ import annotations

import struct
from functools import lru_cache
from typing import Any

import numpy as np

from colsnap.codecs.chunk import Chunk, split
from colsnap.codecs.column import Column
from colsnap.codecs.compression import Decompressor
from colsnap.codecs.forms import rows
from colsnap.codecs.tensors import Array
from colsnap.engine.read.shard import Shard
from colsnap.engine.storage import Span
from colsnap.errors import CorruptError
from colsnap.lazy import cached_property

_PAIR: Any = struct.Struct("<2q")
_MAX_KEPT_PAGES = 1 << 16
_decompressor = lru_cache(maxsize=1024)(Decompressor)


def impossible(source: object, name: str, error: Exception) -> Exception:
    """The error for content that passed its checksums and still makes no sense."""
    if isinstance(error, CorruptError):
        return error
    return CorruptError(f"{source} holds impossible data in column {name!r}: {error}")


class Segment:
    """One column of one shard. `column` is the dataset's, which may be wider than the shard's."""

    def __init__(self, shard: Shard, name: str, column: Column, kept: dict[Any, Any]) -> None:
        self._kept = kept  # decoded pages, of all the segments of a table
        self.shard, self.name, self.column = shard, name, column
        self.layout, self.parts = shard.layouts[name], shard.parts[name]

    @cached_property
    def items(self) -> Array | None:
        """The values in place and unchecked, if they are mapped and stored as they are read."""
        part, layout = self.parts["values"], self.layout
        if self.shard.data is None or layout.codec or layout.narrowed:
            return None
        return self.shard.data[part.offset : part.offset + part.size].view(layout.dtype)

    @cached_property
    def stacked(self) -> Any:
        """`items` with a row for each element, if rows are numbers of one shape."""
        own = self.layout.column
        if self.items is None or own.form != "numbers" or own.row_items is None:
            return None
        return self.items.reshape((self.shard.rows, *own.dims))

    @cached_property
    def is_plain(self) -> bool:
        """Whether a slice of `stacked` is a batch."""
        return self.stacked is not None and self.column.stacks

    @cached_property
    def decompressor(self) -> Decompressor:
        """What decodes the segment's frames. Segments with the same dictionary share one."""
        part = self.parts["dictionary"]
        return _decompressor(self.layout.codec or "", self.shard.read(part, 0, part.size).tobytes())

    def _index(self, role: str, start: int, stop: int) -> Array:
        index = self.shard.read(self.parts[role], 8 * start, 8 * stop + 8).view(np.int64)
        if index[0] < 0 or index[-1] >> 58 or np.count_nonzero(index[1:] < index[:-1]):
            raise ValueError(f"the {role} do not rise")
        return index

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
        if layout.codec:
            index = self._index("frames", start, stop)
            stored = self.shard.read(values, index.item(0), index.item(-1))
            if offsets is None:
                sizes = np.full(stop - start, layout.row_bytes)
            else:
                sizes = (offsets[1:] - offsets[:-1]) * layout.dtype.itemsize
            frames = split(stored.data, index - index[0])
            data: Any = b"".join(self.decompressor.rows(frames, index[1:] - index[:-1], sizes))
        else:
            data = self.shard.read(values, first, last)
        return self.as_items(data), offsets

    def as_items(self, data: Any) -> Array:
        """Stored bytes as read-only items of the column's own dtype."""
        items = np.frombuffer(data, self.layout.dtype)
        if self.layout.narrowed:
            items = items.astype(self.layout.column.item_dtype)
            items.setflags(write=False)
        return items

    def row_bytes(self, row: int) -> Any:
        """One row's stored bytes, decompressed. Quicker for one row than `chunk`."""
        layout, parts, read = self.layout, self.parts, self.shard.read
        if (size := layout.row_bytes) is None:
            start, stop = _PAIR.unpack(read(parts["offsets"], 8 * row, 8 * row + 16))
            start, stop = start * layout.dtype.itemsize, stop * layout.dtype.itemsize
        else:
            start, stop = row * size, row * size + size
        if not layout.codec:
            return read(parts["values"], start, stop)
        frame = read(parts["values"], *_PAIR.unpack(read(parts["frames"], 8 * row, 8 * row + 16)))
        return self.decompressor.row(frame.data, stop - start)

    def chunk(self, start: int, stop: int) -> Chunk:
        """Some rows, in the shard's own column."""
        column, parts, read = self.layout.column, self.parts, self.shard.read
        try:
            if column.form == "arrow":
                return self._pages(start, stop)
            chunk = Chunk(column, stop - start, *self._entries(start, stop))
            if "valid" in parts:
                bits = np.unpackbits(
                    read(parts["valid"], start // 8, -(-stop // 8)), bitorder="little"
                )
                chunk.valid = bits[start % 8 :][: stop - start].view(bool)
            if "shapes" in parts:
                stride = self.layout.strides["shapes"]
                shapes = read(parts["shapes"], start * stride, stop * stride)
                chunk.shapes = shapes.view(np.int64).reshape(stop - start, len(column.dims))
                _check_shapes(chunk)
            return chunk
        except ValueError as error:
            raise impossible(self.shard.file, self.name, error) from None

    def spans(self, start: int, stop: int) -> list[Span]:
        """Where the blocks lie that hold the values of some rows."""
        layout = self.layout
        if not layout.codec and layout.row_bytes is not None:
            return self._blocks_under(start * layout.row_bytes, stop * layout.row_bytes)
        index = self.parts["frames" if layout.codec else "offsets"]
        size = 1 if layout.codec else layout.dtype.itemsize
        first, last = (
            self.shard.read(index, 8 * at, 8 * at + 8).view(np.int64).item() * size
            for at in (start >> layout.page_shift, layout.entries(stop))
        )
        return self._blocks_under(first, last)

    def _blocks_under(self, start: int, stop: int) -> list[Span]:
        part = self.parts["values"]
        start, stop = max(0, start - start % part.block), min(part.size, stop + -stop % part.block)
        return [(part.offset + start, stop - start)] if start < stop else []

    def page(self, number: int, data: Any = None) -> Any:
        """A page of an Arrow column as an array, from its `data` if the caller has read that."""
        if (found := self._kept.get(key := (self.shard.address, self.name, number))) is None:
            found = self._decode_page(self.row_bytes(number) if data is None else data, number)
            if self.items is not None:  # only pages in place are free to keep
                if len(self._kept) >= _MAX_KEPT_PAGES:
                    self._kept.clear()
                self._kept[key] = found
        return found

    def _decode_page(self, page: Any, number: int) -> Any:
        from colsnap.codecs import pages

        found, size = pages.decode(page, self.layout.column.dtype), 1 << self.layout.page_shift
        if len(found) != min(size, self.shard.rows - number * size):
            raise ValueError("a page has the wrong number of rows")
        return found

    def _pages(self, start: int, stop: int) -> Chunk:
        from colsnap.codecs import pages

        shift, arrays = self.layout.page_shift, []
        data, offsets = self._entries(start >> shift, self.layout.entries(stop))
        assert offsets is not None
        for number, page in enumerate(split(data, offsets), start >> shift):
            first = number << shift
            arrays.append(self._decode_page(page, number)[max(0, start - first) : stop - first])
        return Chunk(self.layout.column, stop - start, pages.chain(arrays))

    def batch(self, start: int, stop: int) -> Any:
        """Some rows as the user gets them."""
        if self.is_plain:
            if not self.shard.clean:
                size = self.layout.row_bytes or 0
                self.shard.check(self.parts["values"], start * size, stop * size)
            return self.stacked[start:stop]
        try:
            batch = rows.decode(self.chunk(start, stop))
        except ValueError as error:
            raise impossible(self.shard.file, self.name, error) from None
        return rows.widen(batch, self.layout.column, self.column)

    @cached_property
    def _offsets(self) -> Array:
        return self._index("offsets", 0, self.shard.rows)

    def item_spans(self, picked: Array) -> Array:
        """Where each of some rows starts and stops among the segment's items."""
        bounds = picked[:, None] + np.arange(2)
        if (width := self.layout.column.row_items) is not None:
            return bounds * width
        try:
            return self._offsets.take(bounds)
        except ValueError as error:
            raise impossible(self.shard.file, self.name, error) from None

    def _rows_under(self, start: int, stop: int) -> tuple[int, int, int]:
        """The rows that hold some items, and how many items of the first come before those."""
        if width := self.layout.column.row_items:
            return start // width, -(-stop // width), start % width
        first, last = self._offsets.searchsorted((start + 1, stop)).tolist()
        return first - 1, last, start - self._offsets.item(first - 1)

    def stretch_spans(self, start: int, stop: int) -> list[Span]:
        """`spans`, for `stretch`."""
        if not self.layout.codec:
            size = self.layout.dtype.itemsize
            return self._blocks_under(start * size, stop * size)
        try:
            return self.spans(*self._rows_under(start, stop)[:2])
        except ValueError as error:
            raise impossible(self.shard.file, self.name, error) from None

    def stretch(self, start: int, stop: int) -> Array:
        """Items of a column of numbers, counted over all rows end to end."""
        layout, size = self.layout, self.layout.dtype.itemsize
        try:
            if not layout.codec:
                return self.as_items(
                    self.shard.read(self.parts["values"], start * size, stop * size)
                )
            first, last, skipped = self._rows_under(start, stop)
            items = self._entries(first, last)[0][skipped : skipped + stop - start]
            if len(items) != stop - start:
                raise ValueError("it has fewer items than the manifest says")
            return items
        except ValueError as error:
            raise impossible(self.shard.file, self.name, error) from None

    def __getitem__(self, row: int) -> Any:
        return self.batch(row, row + 1)[0]


def _check_shapes(chunk: Chunk) -> None:
    assert chunk.shapes is not None and chunk.offsets is not None
    rows.check_shapes(
        chunk.column, chunk.shapes if chunk.valid is None else chunk.shapes[chunk.valid]
    )
    if not np.array_equal(chunk.shapes.prod(1, dtype=float), np.diff(chunk.offsets)):
        raise ValueError("a row's shape disagrees with its length")
