"""A column of numbers as one long sequence, from which windows and parts of rows are cut."""

from __future__ import annotations

import math
import weakref
from bisect import bisect_right
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from itertools import chain, starmap

import numpy as np

from colsnap.codecs.chunk import copy_ranges, end_to_end, expand, merged, offsets_of
from colsnap.codecs.forms.rows import merge_items
from colsnap.codecs.tensors import Array
from colsnap.engine.read.ahead import Ahead, Need, in_turn
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.gather import Gather
from colsnap.engine.read.inside import Row, find_row, read_exactly
from colsnap.engine.read.ranges import Request
from colsnap.engine.read.scanning import Wanted, download
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.table import Table
from colsnap.engine.storage import Span
from colsnap.index.runs import Runs, group

_BLOCK_GAP = 1 << 14  # bytes between the ranges of a block that cost less to load than to skip
_WORTH_A_GATHER = 8  # ranges of compressed rows; fewer are quicker one by one
_DECODED_BYTES = 1 << 22  # of whole rows at a time, however little of them the ranges need


class Items:
    """A column of numbers that is not optional, as the items of all its rows end to end.

    Attributes:
        runs: which items each shard has.
    """

    def __init__(self, table: Table, name: str) -> None:
        groups, self._name, self._column = table.shards.groups, name, table.columns[name]
        self._table = Table(groups, {name: self._column})
        self._shards, self._ahead = self._table.shards, Ahead[Array]()
        if self._column.stores_shapes:  # manifests do not count the items of such rows
            self._shards.expect(range(len(self._shards)))
            counts = [list(map(_items_in, map(self._segment, range(len(self._shards)))))]
        else:
            counts = [one.group.item_counts(name, one.columns[name]) for one in groups]
        self.runs = Runs(list(chain.from_iterable(counts)))

    def _segment(self, shard: int) -> Segment:
        return self._shards.open(shard).segments[self._name]

    def bounds(self, indices: Array) -> Array:
        """Where each of some rows starts and stops."""
        shards, rows = self._shards.runs.find(indices)
        bounds = np.empty((len(indices), 2), np.int64)
        for number, places in group(shards):
            found = self._segment(number).item_bounds(rows[places])
            bounds[places] = found + self.runs.starts[number]
        return bounds

    def _pieces(self, *pieces: Array) -> Iterator[tuple[Segment, int, int]]:
        for shard, start, size in zip(*(part.tolist() for part in pieces), strict=True):
            yield self._segment(shard), start, start + size

    def is_cold(self) -> bool:
        """Whether reads have lately been waiting for the disk, or may wait for a bucket."""
        return self._table.is_cold()

    def _wanted(self, starts: Array, sizes: Array, gap: int = 0) -> Wanted:
        pieces = self.runs.split(*merged(starts, sizes, gap // self._column.item_dtype.itemsize))
        self._shards.expect(set(pieces[0].tolist()))
        # One entry for each shard, or ranges that share a page would each fetch it.
        spans: dict[Shard, list[Span]] = {}
        for segment, start, stop in self._pieces(*pieces):
            spans.setdefault(segment.shard, []).extend(_spans(segment, start, stop))
        return list(spans.items())

    def announce(self, starts: Array, sizes: Array, need: Need) -> None:
        """Have the disk, or the bucket, start on ranges of items."""
        name = starts.item(0), starts.item(-1)
        if need in ("now", "hold"):
            self._table.scanner.wait(name)
        elif need == "drop":
            return
        elif need == "later" or self._shards.remote:
            gap = _BLOCK_GAP if need == "later" else 0
            self._table.scanner.load(name, self._wanted(starts, sizes, gap))
        else:
            self._ahead.keep(np.append(starts, sizes), self._begin(starts, sizes))

    def gather(self, starts: Array, sizes: Array) -> Array:
        """A copy of some ranges of items, none of them empty, end to end."""
        begun = self._ahead.claim(np.append(starts, sizes)) if self._ahead else None
        return (begun or self._begin(starts, sizes))()

    def _begin(self, starts: Array, sizes: Array) -> Callable[[], Array]:
        shards, local, counts = self.runs.split(starts, sizes)
        requests = self._table.requests(shards, starts, self.runs.total, sizes.item(0))
        own = weakref.proxy(self)  # what is begun may be kept in `self`, which would make a cycle

        def begin(gather: Gather, request: Request, some: Array | slice) -> Callable[[], Array]:
            if finish := gather.items(request, local[some], counts[some]):
                return finish
            if not gather.mapped and request.source.remote:
                download(own._wanted(starts, sizes), wait=True)
            elif request.advice or request.residence:
                own._advise(own.runs.starts[shards[some]] + local[some], counts[some])
            return lambda: own._decoded(shards[some], local[some], counts[some])

        finish = in_turn(starmap(begin, requests))
        return lambda: merge_items(finish(), [some for _, _, some in requests], counts)

    def _advise(self, starts: Array, sizes: Array) -> None:
        mapped = [
            (shard.address + offset, size)
            for shard, spans in self._wanted(starts, sizes)
            for offset, size in spans
            if shard.data is not None
        ]
        if mapped:
            self._shards.advice.announce_all(*np.array(mapped).T)

    def _decoded(self, shards: Array, starts: Array, sizes: Array) -> Array:
        """Ranges of compressed shards: those in small rows together, and the others one by one."""
        dtype = self._column.item_dtype
        if len(shards) < _WORTH_A_GATHER:
            return self._one_by_one(shards, starts, sizes)
        under, is_large = np.empty((4, len(shards)), np.int64), np.empty(len(shards), bool)
        for number, own in group(shards):
            segment = self._segment(number)
            under[:, own] = _rows_under(segment, starts[own], starts[own] + sizes[own])
            most = segment.layout.cut.over if segment.layout.cut else _DECODED_BYTES
            is_large[own] = under[3, own] * segment.layout.dtype.itemsize > most
        firsts, counts, skips, held = under
        firsts += self._shards.runs.starts[shards]
        rounds = (held * ~is_large).cumsum() * dtype.itemsize // _DECODED_BYTES
        shares = group(np.where(is_large, -1, rounds))
        flats = [
            self._from_stretches(self.runs.starts[shards[own]] + starts[own], sizes[own])
            if number < 0
            else self._from_whole_rows(firsts[own], counts[own], skips[own], sizes[own])
            for number, own in shares
        ]
        if not is_large.any():
            return end_to_end(flats, dtype) if len(flats) > 1 else flats[0]
        return merge_items(flats, [own for _, own in shares], sizes)

    def _one_by_one(self, *pieces: Array) -> Array:
        # Copied as they come, since each is a view that keeps its whole rows in memory.
        found = [_from_frames(*piece).tobytes() for piece in self._pieces(*pieces)]
        return end_to_end(found, self._column.item_dtype)

    def _from_stretches(self, starts: Array, sizes: Array) -> Array:
        """Ranges in large rows. Those that touch are read as one, since they share frames."""
        firsts, counts = merged(starts, sizes)
        items = self._one_by_one(*self.runs.split(firsts, counts))
        stretches = firsts.searchsorted(starts, "right") - 1
        return copy_ranges(items, offsets_of(counts)[stretches] + starts - firsts[stretches], sizes)

    def _from_whole_rows(self, firsts: Array, counts: Array, skips: Array, sizes: Array) -> Array:
        """Ranges that lie in `counts` rows from `firsts`, with one gather of each row they need."""
        dtype, rows = self._column.item_dtype, expand(*merged(firsts, counts))
        (batch,) = self._table.take(rows, False)
        if isinstance(batch, np.ndarray):
            items, bounds = batch.ravel(), np.arange(len(rows)) * (batch.size // len(rows))
        else:
            items, bounds = end_to_end(batch, dtype), offsets_of([row.size for row in batch])
        return copy_ranges(items, bounds[rows.searchsorted(firsts)] + skips, sizes)

    def read_exactly(self, starts: Array, sizes: Array) -> Array:
        """`gather`, slower for many ranges, but with nothing read ahead."""
        pieces = self._pieces(*self.runs.split(starts, sizes))
        return end_to_end([_exactly(*piece) for piece in pieces], self._column.item_dtype)


def _items_in(segment: Segment) -> int:
    with _blaming(segment):
        return _item_at(segment, segment.shard.rows)


def _rows_under(segment: Segment, starts: Array, stops: Array) -> tuple[Array, ...]:
    """For each range of items, the rows that hold it.

    Returns the first row, how many there are, the items before the range, and the items in all.
    """
    firsts, lasts = segment.rows_under(starts, stops)
    lows, highs = segment.item_bounds(firsts)[:, 0], segment.item_bounds(lasts - 1)[:, 1]
    return firsts, lasts - firsts, starts - lows, highs - lows


def _may_be_cut(segment: Segment, first: int, last: int) -> bool:
    """Whether some rows are large enough for that. Others are quicker to read whole."""
    if not (cut := segment.layout.cut):
        return False
    bounds = segment.item_bounds(np.array([first, last - 1]))
    return bool((bounds.item(-1) - bounds.item(0)) * segment.layout.dtype.itemsize > cut.over)


def _spans(segment: Segment, start: int, stop: int) -> list[Span]:
    """Where the blocks lie that hold some items."""
    layout, unit = segment.layout, segment.layout.dtype.itemsize
    if not layout.codec:
        return segment.blocks_under(start * unit, stop * unit)
    first, last = segment.rows_under(start, stop)
    if not _may_be_cut(segment, first, last):
        return segment.spans(first, last)
    bounds: list[int] = []
    with _blaming(segment):
        for row, a, b in _ends(segment, first, last, start, stop):
            if row.is_cut(segment):
                (positions,) = row.positions(segment, [(a * unit, b * unit)])
                bounds += positions.item(0), positions.item(-1)
            elif row.stop - row.start == row.size:
                bounds += row.start + a * unit, row.start + b * unit
            else:
                bounds += row.start, row.stop
    return segment.blocks_under(bounds[0], bounds[-1])


def _from_frames(segment: Segment, start: int, stop: int) -> Array:
    """Some items of a compressed segment."""
    first, last = segment.rows_under(start, stop)
    if _may_be_cut(segment, first, last):
        return _from_rows(segment, first, last, start, stop)
    skipped = start - segment.item_bounds(np.array([first])).item(0)
    items: Array = segment.chunk(first, last).values[skipped : skipped + stop - start]
    return items


def _exactly(segment: Segment, start: int, stop: int) -> Array:
    unit, rows = segment.layout.dtype.itemsize, range(segment.shard.rows + 1)
    with _blaming(segment):
        if not segment.layout.codec:
            wanted = (segment.parts["values"], start * unit, stop * unit)
            return segment.as_items(read_exactly(segment.shard, [wanted])[0])
        item_at = partial(_item_at, segment)
        first = bisect_right(rows, start, key=item_at) - 1
        reach = 1  # the last row is near the first, and so is its place in the index
        while first + reach < len(rows) and item_at(first + reach) < stop:
            reach *= 2
        last = bisect_right(rows, stop - 1, first, min(len(rows), first + reach), key=item_at)
        if first < 0 or last == len(rows):
            raise ValueError("it has fewer items than the manifest says")
    return _from_rows(segment, first, last, start, stop)


def _item_at(segment: Segment, row: int) -> int:
    """How many items come before a row."""
    if (width := segment.column.row_items) is not None:
        return row * width
    (offset,) = read_exactly(segment.shard, [(segment.parts["offsets"], 8 * row, 8 * row + 8)])
    return int(offset.view(np.int64).item())


def _ends(
    segment: Segment, first: int, last: int, start: int, stop: int
) -> Iterator[tuple[Row, int, int]]:
    """The first and the last of the rows under some items, each with the range of its own."""
    for number in sorted({first, last - 1}):
        row, before = find_row(segment, number), _item_at(segment, number)
        assert row is not None
        yield row, max(0, start - before), min(math.prod(row.shape), stop - before)


def _from_rows(segment: Segment, first: int, last: int, start: int, stop: int) -> Array:
    """Some items, with no more read of the rows at either end than those need."""
    with _blaming(segment):
        ends = _ends(segment, first, last, start, stop)
        found = [row.items(segment, [(a, b)])[0] for row, a, b in ends]
    if last - first > 2:
        found.insert(1, segment.chunk(first + 1, last - 1).values)
    return found[0] if len(found) == 1 else end_to_end(found, segment.column.item_dtype)


@contextmanager
def _blaming(segment: Segment) -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise segment.impossible(error) from None
