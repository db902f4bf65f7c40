"""Random batches from shards that share their layouts.

There are two rounds, each over all columns at once:

    element 7031 --> shard 2, row 31
                          |
       round 1, at        |  fixed values    [ . . x . . ]  ------------------>  the batch
       start + row*stride |  valid, shapes   [ . . x . . ]  ----------------.
                          '  offset index    [ . . a b . ]                  |
                                                   | |                      v
       round 2, at           values      [ . . . . a---b . . ]  --> decompress --> form.rebuild
       start + a

Each round asks `Ranges` for the addresses of checked bytes, and `memory` copies from them. A
read is begun and finished apart, so that the disk can work on the last round meanwhile.
"""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np

from colsnap.codecs.aliases import ColumnBatch, FlatBatch
from colsnap.codecs.chunk import expand
from colsnap.codecs.column import Column
from colsnap.codecs.forms import rows as batches
from colsnap.codecs.forms.layout import Layout
from colsnap.codecs.forms.paged import Paged
from colsnap.codecs.forms.stored_rows import Contiguous, Scattered, short_strings, short_width
from colsnap.codecs.tensors import Array
from colsnap.engine.read import memory
from colsnap.engine.read.ranges import Located, Ranges, Request
from colsnap.engine.read.segment import Segment, impossible
from colsnap.engine.read.settled import Lookup, Settled
from colsnap.engine.read.shards import OpenShard
from colsnap.index.runs import group

_BYTE = np.dtype(np.uint8)
_BITS = np.array([1 << bit for bit in range(8)], _BYTE)
_LINE_SHIFT = 6  # a cache line is 64 bytes


class _AtAddresses(Scattered):
    """Rows that are read straight from their checked addresses."""

    def __init__(self, addresses: Array, sizes: Array, layout: Layout) -> None:
        super().__init__(None, sizes, layout.dtype, layout.column.item_dtype)
        self._addresses = addresses

    def _touch(self) -> None:
        """Have the processor fetch small rows all at once, and not one after another."""
        sizes = self._sizes
        if len(sizes) >= memory.MIN_TOUCHED and sizes.sum() < memory.MAX_TOUCHED << _LINE_SHIFT:
            lines = (sizes + (1 << _LINE_SHIFT) - 1) >> _LINE_SHIFT
            memory.touch(expand(self._addresses >> _LINE_SHIFT, lines) << _LINE_SHIFT)

    def buffers(self) -> list[memoryview]:
        self._touch()
        return memory.in_place(self._addresses, self._sizes)

    def arrays(self) -> list[Array]:
        if len(self) < memory.MIN_TOUCHED:  # then a step for each row costs less
            return super().arrays()
        data, starts = memory.lines(self._addresses, self._sizes)
        items, size = data.view(self._stored).astype(self._dtype, copy=False), self._stored.itemsize
        starts //= size
        bounds = zip(starts.tolist(), (starts + self._sizes // size).tolist(), strict=True)
        empty = items[:0]
        return [items[a:b] if a != b else empty for a, b in bounds]

    def strings(self, text: bool) -> list[Any]:
        if width := short_width(self._sizes):
            memory.touch(self._addresses)
            padded = memory.gatherer(_BYTE, (width,))(self._addresses)
            if (found := short_strings(padded, self._sizes, text)) is not None:
                return found
        self._touch()
        found = memory.copies(self._addresses, self._sizes)
        return list(map(bytes.decode, found)) if text else found


class _InPlace:
    """Rows as read-only views of the mapped shards, for a form that `gives_views`."""

    def __init__(self, items: dict[int, Any], shards: Array, bounds: Array) -> None:
        self._items, self._shards, self._bounds = items, shards, bounds

    def arrays(self) -> list[Array]:
        items, (starts, stops) = self._items, self._bounds.T.tolist()
        empty = items[self._shards.item(0)][:0]
        return [
            items[shard][a:b] if a != b else empty
            for shard, a, b in zip(self._shards.tolist(), starts, stops, strict=True)
        ]


class _ColumnGather:
    """Makes one column's batch from what the two rounds found.

    Attributes:
        index: the role of the part that points into the values, if round 2 is needed.
        unit: how many bytes that index counts as one.
        slots: the place of each role in round 1.
        plain: whether round 1 gives the batch as it is.
        in_place: whether the rows can be had as views.
    """

    def __init__(self, name: str, column: Column, layout: Layout, shards: int, mapped: bool):
        self.name, self.column, self.layout, self.form = name, column, layout, layout.form
        self.index = "frames" if layout.codec else "offsets" if layout.row_bytes is None else None
        self.unit = 1 if layout.codec else layout.dtype.itemsize
        self.slots: dict[str, int] = {}
        raw = not layout.codec and not layout.narrowed
        self.plain = bool(raw and column.stacks and layout.row_bytes)
        self.in_place = bool(raw and mapped and self.index and self.form.gives_views)
        self._items: dict[int, Any] = {}
        self._decompressor_of = np.zeros(shards if layout.codec else 0, np.int64)
        self._decompressors: dict[int, Any] = {}  # by id, as above

    def add(self, number: int, segment: Segment) -> None:
        if self.layout.codec:
            self._decompressors[id(segment.decompressor)] = segment.decompressor
            self._decompressor_of[number] = id(segment.decompressor)
        elif self.in_place:
            self._items[number] = segment.items

    def batch(
        self, found: list[Array], request: Request, rows: Array, spans: tuple[Array, Array] | None
    ) -> ColumnBatch:
        """`spans` has the address and the size of each row's values. Without it, rows are views."""
        slots, own = self.slots, self.layout.column
        stored: Any
        if spans is not None:
            stored = _AtAddresses(*spans, self.layout)
            if self.layout.codec:
                stored = self._decompressed(stored.buffers(), spans[1], found, request)
        elif self.index:
            stored = _InPlace(self._items, request.shards, found[slots["offsets"]])
        else:
            items = found[slots["values"]] if "values" in slots else np.empty(0, own.item_dtype)
            stored = Contiguous(len(rows), items.astype(own.item_dtype, copy=False))
        if isinstance(self.form, Paged):
            return self._from_pages(stored.buffers(), request, rows)
        valid = (found[slots["valid"]] & _BITS[rows & 7]).astype(bool) if own.optional else None
        shapes = found[slots["shapes"]] if own.stores_shapes else None
        return batches.widen(self.form.rebuild(stored, shapes, valid), own, self.column)

    def _decompressed(
        self, frames: list[Any], lengths: Array, found: list[Array], request: Request
    ) -> Scattered:
        layout, decoded = self.layout, frames
        if layout.row_bytes is None:
            starts, stops = _bounded(found[self.slots["offsets"]], 1 << 58)
            sizes = (stops - starts) * layout.dtype.itemsize
        else:
            sizes = np.full(len(frames), layout.row_bytes)
        which = self._decompressor_of[request.shards]
        if len(self._decompressors) == 1:
            decoded = self._decompressors[which.item(0)].rows(frames, lengths, sizes)
        else:
            for key, places in group(which):
                some = [frames[place] for place in places.tolist()]
                rows = self._decompressors[key].rows(some, lengths[places], sizes[places])
                for place, row in zip(places.tolist(), rows, strict=True):
                    decoded[place] = row
        return Scattered(decoded, sizes, layout.dtype, layout.column.item_dtype)

    def _from_pages(self, pages: list[Any], request: Request, rows: Array) -> list[Any]:
        shards = request.shards.tolist()
        segments = {n: request.source.open(n).segments[self.name] for n in set(shards)}
        return [
            segments[shard].paged_row(row, page, fetched=bool(request.residence))
            for page, shard, row in zip(pages, shards, rows.tolist(), strict=True)
        ]


def _bounded(pairs: Array, limit: Any) -> tuple[Array, Array]:
    """The starts and the stops in pairs of offsets, which must rise from 0 to at most `limit`."""
    unsigned = pairs.view(np.uint64)
    starts, stops = unsigned[..., 0], unsigned[..., 1]
    if np.count_nonzero(starts > stops) or np.count_nonzero(stops > limit):
        raise ValueError("an offset lies outside the values")
    return pairs[..., 0], pairs[..., 1]


def _per_part(numbers: list[int]) -> Array:
    return np.array(numbers, np.int64).reshape(-1, 1)


class Gather:
    """Reads batches from those of a table's `shards` that have the given layouts.

    Attributes:
        plain: whether round 1 gives every batch as it is.
        parts: the column and the role of each part that is read, in round 1 and then in round 2.
    """

    def __init__(
        self, columns: dict[str, Column], layouts: dict[str, Layout], shards: int, mapped: bool
    ) -> None:
        self.mapped, self.names, self.columns = mapped, list(columns), list(columns.values())
        self._columns = [
            _ColumnGather(n, c, layouts[n], shards, mapped) for n, c in columns.items()
        ]
        self.plain = all(column.plain for column in self._columns)

        parts: list[tuple[str, str, int]] = []
        lookups = []
        for column in self._columns:
            for role in column.layout.strides:
                if lookup := Lookup.of(column.layout, role):
                    column.slots[role] = len(parts)
                    parts.append((column.name, role, column.layout.block(role)))
                    lookups.append(lookup)
        self._first = Ranges(parts, shards, mapped)
        self.parts = [part[:2] for part in parts]
        self._strides = _per_part([lookup.stride for lookup in lookups])
        self._widths = _per_part([lookup.size for lookup in lookups])
        shifts = _per_part([lookup.shift for lookup in lookups])
        self._row_shifts = shifts if shifts.any() else None
        self._lookups = lookups
        self._readers = [memory.gatherer(lookup.dtype, lookup.shape) for lookup in lookups]

        self._indexed = indexed = [column for column in self._columns if column.index]
        parts = [(column.name, "values", column.layout.block("values")) for column in indexed]
        self._second = Ranges(parts, shards, mapped)
        self.parts += [part[:2] for part in parts]
        self._index_slots = [column.slots[column.index or ""] for column in indexed]
        self._units = _per_part([column.unit for column in indexed])
        self._limits = np.zeros((len(indexed), shards), np.uint64)  # of each index, in its units
        self._in_place = all(column.in_place for column in indexed)

    def add(self, number: int, opened: OpenShard) -> None:
        """Take in a shard."""
        self._first.add(number, opened.shard)
        self._second.add(number, opened.shard)
        self._limits[:, number] = self._second.sizes[:, number] // self._units[:, 0]
        for column in self._columns:
            column.add(number, opened.segments[column.name])

    def _first_starts(self, rows: Array) -> Array:
        starts: Array = (
            rows if self._row_shifts is None else rows >> self._row_shifts
        ) * self._strides
        return starts

    def begin(self, request: Request, rows: Array, copy: bool) -> Callable[[], FlatBatch]:
        """Start on row `rows[i]` of shard `request.shards[i]`, which must exist.

        Returns what gives a batch for each column, and is called once at most.
        """
        located = self._first.locate(request, self._first_starts(rows), self._widths)
        if self._indexed:
            return self.second_round(self._first_round(located), request, rows, copy)
        if self.plain:
            return partial(self._first_round, located)
        return lambda: self._batches(self._first_round(located), request, rows)

    def _first_round(self, located: Located) -> list[Any]:
        addresses = located.addresses
        located.arrive()
        memory.touch(addresses)
        found: list[Any] = [read(addresses[at]) for at, read in enumerate(self._readers)]
        located.check()
        return found

    def by_round(self, of_parts: Array) -> tuple[Array, Array]:
        """An array that has a row for each of `parts`, as those of each round."""
        return of_parts[: len(self._lookups)], of_parts[len(self._lookups) :]

    def settle(self, firsts: Array, origins: Array | None = None) -> Settled:
        """A quicker round 1, once this has all shards, which start at the elements `firsts`.

        With `origins`, it is for those stretches in place of the shards.
        """
        origins = self._first.starts if origins is None else origins
        return Settled(self._lookups, origins, firsts, by_row=not self.plain)

    def second_round(
        self, found: list[Array], request: Request, rows: Array, copy: bool
    ) -> Callable[[], FlatBatch]:
        """`begin`, from what round 1 has `found`."""
        if not (slots := self._index_slots):
            return partial(self._batches, found, request, rows)
        pairs = found[slots[0]][None] if len(slots) == 1 else np.array([found[s] for s in slots])
        try:
            starts, stops = _bounded(pairs, self._limits.take(request.shards, 1))
        except ValueError as error:
            names = " or ".join(column.name for column in self._indexed)
            raise self._impossible(request, names, error) from None
        if self._in_place and not (
            copy or request.unchecked or request.advice or request.residence
        ):
            return partial(self._batches, found, request, rows)
        sizes = (stops - starts) * self._units
        values = self._second.locate(request, starts * self._units, sizes)
        copy = copy or values.fetched
        spans = {
            column.name: (values.addresses[at], sizes[at])
            for at, column in enumerate(self._indexed)
            if copy or not column.in_place
        }
        return partial(self._batches, found, request, rows, values, spans)

    def _batches(
        self,
        found: list[Array],
        request: Request,
        rows: Array,
        values: Located | None = None,
        spans: dict[str, tuple[Array, Array]] | None = None,
    ) -> FlatBatch:
        """`spans` has the addresses and sizes of the `values` of each column that is copied."""
        if values:
            values.arrive()
            values.check()
        flat: FlatBatch = []
        try:
            for column in self._columns:
                if column.plain:
                    flat.append(found[column.slots["values"]])
                else:
                    own = spans.get(column.name) if spans else None
                    flat.append(column.batch(found, request, rows, own))
        except ValueError as error:
            raise self._impossible(request, column.name, error) from None
        return flat

    def _impossible(self, request: Request, name: str, error: Exception) -> Exception:
        return impossible(request.source.file(request.shards.item(0)).parent, name, error)

    def items(self, request: Request, starts: Array, counts: Array) -> Callable[[], Array] | None:
        """`begin`, for ranges of the only column's items, end to end. None if it is compressed."""
        (column,) = self._columns
        layout, values = column.layout, self._second if column.index else self._first
        if layout.codec:
            return None
        starts, sizes = starts * column.unit, counts * column.unit
        if np.count_nonzero(starts + sizes > values.sizes[0][request.shards]):
            error = ValueError("it has fewer items than the manifest says")
            raise self._impossible(request, column.name, error)
        return partial(_items, values.locate(request, starts[None], sizes[None]), sizes, layout)


def _items(located: Located, sizes: Array, layout: Layout) -> Array:
    (addresses,) = located.addresses
    located.arrive()
    located.check()
    if np.count_nonzero(sizes != sizes[0]):
        return _AtAddresses(addresses, sizes, layout).items()
    found = memory.gatherer(layout.dtype, (sizes.item(0) // layout.dtype.itemsize,))(addresses)
    return found.ravel().astype(layout.column.item_dtype, copy=False)
