"""A shard file: writing one, and finding its parts from its footer."""

from __future__ import annotations

import json
import struct
from collections.abc import Generator, Iterable, Iterator
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np
from xxhash import xxh3_64_hexdigest, xxh3_64_intdigest

from colsnap.codecs.column import Column
from colsnap.codecs.forms.layout import Layout, Segment, as_bytes
from colsnap.codecs.tensors import Array
from colsnap.engine.catalog.group import ShardEntry
from colsnap.engine.storage import Location, Span
from colsnap.errors import CorruptError

ALIGNMENT = 64
MAGIC = b"colsnap1"
TRAILER = struct.Struct("<Q8s")  # the footer's length, and the magic

_TAIL_GUESS = 4096
_SMALL_TAIL = 1 << 15  # a longer one waits for a read that needs it, as a part of a row does not
_MAX_FOOTER = 1 << 28


class Part(NamedTuple):
    """One run of bytes in a shard, such as a column's values or its offset index."""

    column: str
    role: str
    offset: int
    size: int
    block: int  # the bytes that one checksum covers
    first_block: int  # where its checksums start in the shard's table

    @property
    def blocks(self) -> int:
        """How many checksums it has."""
        return -(-self.size // self.block)


def write_shard(
    file: Location, name: str, rows: int, segments: dict[str, Segment]
) -> tuple[ShardEntry, dict[str, int]]:
    """Write and sync a shard. Returns its entry, and the size of each column.

    Values come first, so that one request fetches all the indexes.
    """
    parts: dict[str, dict[str, list[int]]] = {column: {} for column in segments}
    entries: list[ShardEntry] = []

    def pieces() -> Iterator[Any]:
        sums: list[int] = []
        position = tail = 0
        roles = [(column, role) for column, (_, content) in segments.items() for role in content]
        for column, role in sorted(roles, key=lambda pair: pair[1] != "values"):
            (layout, content), first = segments[column], len(sums)
            size = yield from _summed(content[role], layout.block(role), sums)
            yield bytes(-size % ALIGNMENT)
            parts[column][role] = [position, size, first]
            position += size + -size % ALIGNMENT
            tail = position if role == "values" else tail
        table = as_bytes(np.array(sums, np.uint64))
        stored = {
            "rows": rows,
            "checksums": [position, len(sums), xxh3_64_hexdigest(table.data)],
            "layouts": {column: layout.to_json() for column, (layout, _) in segments.items()},
            "parts": parts,
        }
        footer = json.dumps(stored, separators=(",", ":")).encode()
        footer += TRAILER.pack(len(footer), MAGIC)
        size = position + len(table) + len(footer)
        entries.append(ShardEntry(name, rows, size, tail, xxh3_64_hexdigest(footer)))
        yield from (table, footer)

    file.write(pieces())
    sizes = {column: sum(size for _, size, _ in own.values()) for column, own in parts.items()}
    return entries[0], sizes


def _summed(pieces: Iterable[Array], block: int, sums: list[int]) -> Generator[Array, None, int]:
    """The pieces, and at last their size. The checksum of each block of them goes to `sums`."""
    carried, size = b"", 0
    for piece in pieces:
        view = piece.data
        size += len(view)
        if carried:
            missing = block - len(carried)
            carried, view = carried + view[:missing], view[missing:]
            if len(carried) == block:
                sums.append(xxh3_64_intdigest(carried))
        if len(carried) in (0, block):
            whole = len(view) - len(view) % block
            sums += [xxh3_64_intdigest(view[at : at + block]) for at in range(0, whole, block)]
            carried = view[whole:].tobytes()
        yield piece
    if carried:
        sums.append(xxh3_64_intdigest(carried))
    return size


@lru_cache(maxsize=4096)
def _layout(text: str, column: Column) -> Layout:
    layout = Layout.from_json(json.loads(text))
    if column.join(layout.column) != column:
        raise ValueError(f"it holds {layout.column} where the manifest has {column}")
    return layout


class ShardFile:
    """A shard whose footer has been read and checked, for some of its columns.

    `names` has what the file calls those that have been renamed since.

    Attributes:
        layouts: how each column is stored.
        parts: each column's parts, by their role.
        sums_offset: where the table of checksums is.
        blocks: how many checksums that has.
        width: how many columns the file holds in all.
    """

    def __init__(
        self, file: Location, entry: ShardEntry, columns: dict[str, Column], names: dict[str, str]
    ) -> None:
        self.file, self.entry, self.rows, self._names = file, entry, entry.rows, names
        size = file.size()
        if size != entry.size:
            fault = "cut short" if size < entry.size else "damaged"
            raise CorruptError(f"{file} is {fault}: expected {entry.size} bytes, found {size}")
        if entry.tail_span[1] <= _SMALL_TAIL:
            file.fill_cache([(file, [entry.tail_span])])
        self.layouts: dict[str, Layout] = {}
        self.parts: dict[str, dict[str, Part]] = {}
        footer = self._read_footer()
        try:
            self._parse(json.loads(footer), columns, size - len(footer) - TRAILER.size)
        except (KeyError, TypeError, ValueError, AttributeError, RecursionError) as error:
            raise CorruptError(f"{file} has an impossible footer: {error!r:.300}") from None

    def _tail(self, size: int) -> bytes:
        start = max(0, self.entry.size - size, min(self.entry.tail, self.entry.size - TRAILER.size))
        return self.fetch([(start, self.entry.size - start)])[0].tobytes()

    @property
    def all_parts(self) -> list[Part]:
        """The parts of all the columns."""
        return [part for parts in self.parts.values() for part in parts.values()]

    @property
    def spans(self) -> list[Span]:
        """All that reading the columns needs."""
        return [*((p.offset, p.size) for p in self.all_parts), (self.sums_offset, 8 * self.blocks)]

    def damaged(self, how: str) -> CorruptError:
        """The error for bytes that are not what was written."""
        error = CorruptError(f"{self.file} {how}")
        error.file = self.file
        return error

    def _read_footer(self) -> bytes:
        tail = self._tail(_TAIL_GUESS)
        length, magic = TRAILER.unpack(tail[-TRAILER.size :].rjust(TRAILER.size))
        if magic == MAGIC and length <= min(_MAX_FOOTER, self.entry.size - TRAILER.size):
            length += TRAILER.size
            footer = tail[-length:] if length <= len(tail) else self._tail(length)
            if xxh3_64_hexdigest(footer) == self.entry.checksum:
                return footer[: -TRAILER.size]
        raise self.damaged("is damaged: its footer does not match its checksum")

    def _parse(self, footer: dict[str, Any], columns: dict[str, Column], end: int) -> None:
        """Take in the footer, and prove that whatever it points to lies inside the file."""
        self.sums_offset, count, self.sums_checksum = footer["checksums"]
        self.blocks = count
        if not _are_sizes(self.sums_offset, count) or self.sums_offset + 8 * count != end:
            raise ValueError("the checksum table is out of place")
        if footer["rows"] != self.rows or self.sums_offset % ALIGNMENT:
            raise ValueError("it disagrees with the manifest")
        self.width = len(footer["layouts"])
        for name, column in columns.items():
            stored = self._names.get(name, name)
            layout = self.layouts[name] = _layout(_dumps(footer["layouts"][stored]), column)
            self.parts[name] = {}
            for role in layout.strides:
                offset, size, first = footer["parts"][stored][role]
                part = self.parts[name][role] = Part(
                    name, role, offset, size, layout.block(role), first
                )
                if (
                    not _are_sizes(offset, size, first)
                    or offset % ALIGNMENT
                    or offset + size > self.sums_offset
                    or first + part.blocks > count
                    or layout.size(role, self.rows) not in (None, size)
                    or (role == "values" and not layout.codec and size % layout.dtype.itemsize)
                ):
                    raise ValueError(f"the {role} of column {name!r} are out of place")

    def fetch(self, ranges: list[Span]) -> list[Array]:
        """Unchecked copies of ranges of the file, each given as an offset and a size."""
        buffers = [np.empty(size, np.uint8) for _, size in ranges]
        self.file.read_into([(at, b.data) for (at, _), b in zip(ranges, buffers, strict=True)])
        return buffers


_dumps = json.JSONEncoder(check_circular=False).encode


def _are_sizes(*numbers: Any) -> bool:
    return all(type(number) is int and number >= 0 for number in numbers)
