"""Parts of one stored row, at the cost of their own blocks and no others.

Other reads let the kernel read around a page fault, and the download cache fetch across gaps, since
they will soon want those bytes too. These say exactly what they need first.
"""

from __future__ import annotations

import math
import struct
from collections.abc import Sequence
from typing import NamedTuple, cast

import numpy as np

from colsnap.codecs.chunk import end_to_end, merged, split
from colsnap.codecs.compression import CutDecompressor
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.shard import Part
from colsnap.engine.read.checked import Shard, read_blocks
from colsnap.engine.read.leaves import Bounds
from colsnap.engine.read.paging import announce_range
from colsnap.engine.read.segment import Segment

_PAIR = struct.Struct("<2q")
_SHARED_PAGE = 4095  # spans no further apart may lie in one page
# Beyond these, the kernel's own read-ahead adds little. Announcing costs most where the bytes are
# in memory, as checked ones mostly are.
_MAX_ANNOUNCED, _MAX_ANNOUNCED_AGAIN = 1 << 24, 1 << 18


def read_exactly(shard: Shard, wanted: Sequence[tuple[Part, int, int]]) -> list[Array]:
    """`Shard.read` for each part, start and stop, none empty, with all under way at once."""
    for part, start, stop in wanted:
        if not 0 <= start < stop <= part.size:
            raise ValueError(f"an offset lies outside the {part.role}")
    if shard.data is None:
        return _read_unmapped(shard, wanted)
    for part, start, stop in wanted:
        first, last = start // part.block, -(-stop // part.block)
        if shard.seen.find(0, part.first_block + first, part.first_block + last) >= 0:
            for offset, size in shard.spans_under(part, start, stop):
                _announce(shard.address + offset, size, _MAX_ANNOUNCED)
        elif part.role == "values":  # which may have been evicted since, as indexes hardly are
            _announce(shard.address + part.offset + start, stop - start, _MAX_ANNOUNCED_AGAIN)
    return [shard.read(part, start, stop) for part, start, stop in wanted]


def _announce(address: int, size: int, most: int) -> None:
    if size <= most:
        announce_range(address, size)


def _read_unmapped(shard: Shard, wanted: Sequence[tuple[Part, int, int]]) -> list[Array]:
    blocks = [(part, start // part.block, -(-stop // part.block)) for part, start, stop in wanted]
    spans = [shard.spans_under(*one) for one in wanted]
    if shard.file.is_remote:  # the cache fetches across the gaps within a request, not between two
        starts, sizes = np.array(spans).reshape(-1, 2).T
        apart = zip(*(one.tolist() for one in merged(starts, sizes, _SHARED_PAGE)), strict=True)
        shard.file.fill_cache([(shard.file, [span]) for span in apart])
    runs = [
        (shard.file, offset, size, part.block, sums)
        for (part, _, _), ((offset, size), (sums, _)) in zip(blocks, spans, strict=True)
    ]

    def blame(at: int) -> tuple[Shard, Part, int]:
        return [(shard, part, n) for part, first, last in blocks for n in range(first, last)][at]

    buffer, places = read_blocks(runs, blame, cold=True)
    found = []
    for (part, start, stop), place in zip(wanted, places, strict=True):
        data = buffer[place + start % part.block :][: stop - start]
        found.append(data.copy() if stop - start < part.block else data)  # or it pins its blocks
    return found


class Row(NamedTuple):
    """What a segment's indexes say of one row.

    Attributes:
        shape: its shape if it is numbers, and else its length in bytes.
        size: its bytes, after any narrowing and before any compression.
        start: where it, or its frame, starts in the values.
        stop: where that ends.
    """

    shape: tuple[int, ...]
    size: int
    start: int
    stop: int

    def items(self, segment: Segment, ranges: Sequence[Bounds]) -> list[Array]:
        """Ranges of the row's items, none of them empty. Each is read-only, or else new."""
        unit, values = segment.layout.dtype.itemsize, segment.parts["values"]
        ranges = [(start * unit, stop * unit) for start, stop in ranges]
        if self.stop - self.start == self.size:
            wanted = [(values, self.start + a, self.start + b) for a, b in ranges]
            found = read_exactly(segment.shard, wanted)
        elif self.is_cut(segment):
            found = self._from_pieces(segment, ranges)
        else:
            (frame,) = read_exactly(segment.shard, [(values, self.start, self.stop)])
            row = np.frombuffer(segment.decompressor.row(frame.data, self.size), np.uint8)
            found = [row[start:stop] for start, stop in ranges]
        return list(map(segment.as_items, found))

    def is_cut(self, segment: Segment) -> bool:
        """Whether it is stored as frames of pieces."""
        cut = segment.layout.cut
        return bool(cut and self.stop - self.start != self.size > cut.over)

    def positions(self, segment: Segment, ranges: Sequence[Bounds]) -> list[Array]:
        """For ranges of a cut row's bytes, the bounds in the values of their pieces' frames."""
        assert segment.layout.cut
        values, cut, at = segment.parts["values"], segment.layout.cut, self.start
        wanted = [
            (values, at + 8 * (a // cut.piece), at + 8 * cut.pieces(b) + 8) for a, b in ranges
        ]
        found = [one.view(np.int64) + at for one in read_exactly(segment.shard, wanted)]
        if not all(at <= one.item(0) and one.item(-1) <= self.stop for one in found):
            raise ValueError("the pieces of a frame are out of place")
        return found

    def _from_pieces(self, segment: Segment, ranges: Sequence[Bounds]) -> list[Array]:
        decompressor, values = segment.decompressor, segment.parts["values"]
        assert isinstance(decompressor, CutDecompressor)
        positions = self.positions(segment, ranges)
        stored = read_exactly(segment.shard, [(values, p.item(0), p.item(-1)) for p in positions])
        found = []
        for (start, stop), bounds, frames in zip(ranges, positions, stored, strict=True):
            first, skipped = divmod(start, decompressor.cut.piece)
            sizes = decompressor.measure(bounds, first, self.size)
            pieces = list(decompressor.plain.rows(split(frames.data, bounds - bounds[0]), *sizes))
            end = (stop - 1) % decompressor.cut.piece + 1
            pieces[-1] = memoryview(pieces[-1])[:end]
            pieces[0] = memoryview(pieces[0])[skipped:]
            found.append(end_to_end(pieces, np.dtype(np.uint8)))
        return found


def find_row(segment: Segment, row: int) -> Row | None:
    """A row of any form but the paged one, or None if it is absent."""
    number, found = segment.last_found  # a large row is mostly read from many times
    if number != row:
        segment.last_found = row, (found := _find_row(segment, row))
    return cast("Row | None", found)


def _find_row(segment: Segment, row: int) -> Row | None:
    layout, column, parts = segment.layout, segment.column, segment.parts
    stride, unit = 8 * len(column.dims), layout.dtype.itemsize
    bounds = {
        "valid": (row >> 3, (row >> 3) + 1),
        "offsets": (8 * row, 8 * row + 16),
        "frames": (8 * row, 8 * row + 16),
        "shapes": (stride * row, stride * row + stride),
    }
    roles = [role for role in parts if role in bounds]
    wanted = [(parts[role], *bounds[role]) for role in roles]
    if layout.codec and parts["dictionary"].size and "decompressor" not in vars(segment):
        wanted.append((parts["dictionary"], 0, parts["dictionary"].size))  # it is needed next
    found = dict(zip(roles, read_exactly(segment.shard, wanted), strict=False))
    if "valid" in found and not found["valid"].item() >> (row & 7) & 1:
        return None
    if (size := layout.row_bytes) is not None:
        shape, start = column.dims, row * size
    else:
        first, last = _PAIR.unpack(found["offsets"].data)
        shape, start, size = (last - first,), first * unit, (last - first) * unit
        if "shapes" in found:
            shape = tuple(found["shapes"].view(np.int64).tolist())
            if not column.allows(shape) or math.prod(shape) != last - first:
                raise ValueError("a row's shape disagrees with its length")
    start, stop = _PAIR.unpack(found["frames"].data) if layout.codec else (start, start + size)
    if min(shape, default=0) < 0 or not 0 <= start <= stop <= parts["values"].size:
        raise ValueError("an offset lies outside the values")
    return Row(shape, size, start, stop)
