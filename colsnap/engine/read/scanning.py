"""Keeps the next stretch of a table coming while it is read in order, or block by block."""

from __future__ import annotations

import sys
import threading
from collections.abc import Callable, Collection, Hashable
from contextlib import suppress
from typing import TypeAlias

import numpy as np

from colsnap.codecs.tensors import Array
from colsnap.engine.read.checked import Shard
from colsnap.engine.read.paging import announce_ranges, populate, retire
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.shards import Shards
from colsnap.engine.storage import Span, allowance
from colsnap.errors import Error

Wanted: TypeAlias = list[tuple[Shard, list[Span]]]

_WINDOW_BYTES = 1 << 24
_MIN_LOADED = 1 << 18  # a shorter stretch is not worth a thread, or the faults' read-around
_MAX_WINDOW_SHARDS = 64  # opening more would cost more than waiting for them
_WINDOWS_IN_MEMORY = 8  # two are held, in each of several processes
_MAX_LOADING = 256
# Where a machine returns to each shard often, one request for its indexes beats several a block.
_FEW_SHARDS, _SHORT_TAIL = 256, 100  # the tail is at most one part in this many


class Scanner:
    """Watches the ranges that are read from some columns. Threads may share it: it only hints."""

    def __init__(self, shards: Shards, names: Collection[str]) -> None:
        self._shards, self._names = shards, names
        total, size, window = shards.runs.total, shards.size, _WINDOW_BYTES
        if shards.remote or allowance.exceeds(size):
            window = min(window, shards.groups[0].root.cache_room() // _WINDOWS_IN_MEMORY)
        by_bytes = window * total // max(size, total, 1)
        self._window = max(1, min(by_bytes, _MAX_WINDOW_SHARDS * total // max(1, len(shards))))
        self._read_to = self._loaded_to = self._gap = -1 << 62
        self._loading: dict[Hashable, threading.Thread] = {}
        self._loaded: dict[range, Array] = {}  # where each block lies that may not stay in memory

    def reading(self, start: int, stop: int, gaps: bool = False) -> None:
        """Prepare to read a range, or with `gaps` some of its elements."""
        # One rank of several leaves the same gap each time, which random reads hardly ever do.
        gap, before = start - self._read_to, self._gap
        self._read_to, self._gap, total = stop, gap, self._shards.runs.total
        if not (gap == 0 or ((gaps or gap == before) and 0 < gap < self._window // 4)):
            self._loaded_to = stop
        elif self._loaded_to < min(stop + self._window, total):
            first = max(self._loaded_to, start)
            self._loaded_to = min(max(first, stop) + self._window, total)
            self.load(None, self.wanted(first, self._loaded_to))
        if self._shards.remote:  # in one round, and not in one for each column
            with suppress(Error):
                download(self.wanted(start, stop), wait=True)

    def wanted(self, start: int, stop: int) -> Wanted:
        """Where the values of a range of elements lie. Any fault is for the read to report."""
        shards, found = self._shards, Wanted()
        with suppress(Error, ValueError):
            shards.expect(number for number, _, _ in shards.runs.cover(start, stop))
            for (shard, segments), a, b in shards.cover(start, stop):
                own = [segments[name] for name in self._names]
                if not shards.remote:  # first, since finding the values reads their indexes
                    self.load((), [(shard, _index_spans(own, a, b, checksums=False))])
                found.append((shard, [span for one in own for span in one.spans(a, b)]))
        return found

    def load_block(self, rows: range) -> None:
        """Start bringing in all that some rows need. `wait` knows them as a name."""
        if (thread := self._loading.get(rows)) and thread.is_alive():
            return
        if self._shards.remote:
            self._start(rows, self._download_block, rows)
        else:
            self.load(rows, wanted := self._whole(rows))
            for old in list(self._loaded)[:-_MAX_LOADING]:
                self._loaded.pop(old, None)
            fleeting = [(one, span) for one, spans in wanted if one.fleeting for span in spans]
            self._loaded[rows] = _mapped(fleeting)

    def _whole(self, rows: range) -> Wanted:
        """All that some local rows need, with the indexes and the checksums."""
        found = Wanted()
        with suppress(Error, ValueError):
            for (shard, segments), start, stop in self._shards.cover(rows.start, rows.stop):
                own = [segments[name] for name in self._names]
                indexes = _index_spans(own, start, stop, checksums=True)
                self.load((), [(shard, indexes)])  # first, since finding the values reads them
                found.append((shard, indexes + _value_spans(shard, own, start, stop)))
        return found

    def leave_block(self, rows: range) -> None:
        """Take in that a block which was loaded will not be read again soon."""
        if (spans := self._loaded.pop(rows, None)) is not None:
            retire(*spans)

    def _download_block(self, rows: range) -> None:
        """Fetch little but the rows' own bytes, since other machines want the rest."""
        shards = self._shards
        with suppress(Error, ValueError):
            cover = list(shards.runs.cover(rows.start, rows.stop))
            shards.expect(n for n, start, stop in cover if self._wants_tail(n, stop - start))
            found = [
                (shard, [segments[name] for name in self._names], start, stop)
                for (shard, segments), start, stop in shards.cover(rows.start, rows.stop)
            ]
            download([(one[0], _index_spans(*one[1:], checksums=True)) for one in found], wait=True)
            download([(one[0], _value_spans(*one)) for one in found], wait=True)

    def _wants_tail(self, number: int, rows: int) -> bool:
        """Whether to fetch all of a shard's indexes for so many of its rows."""
        owner, own_number = self._shards.owner(number)
        entry = owner.group.entry(own_number)
        is_short = entry.tail_span[1] * _SHORT_TAIL <= entry.size
        return rows == entry.rows or (is_short and len(self._shards) <= _FEW_SHARDS)

    def load(self, name: Hashable, wanted: Wanted) -> None:
        """Start bringing in spans. A `name` is for `wait`; None is a scan's, and () nobody's."""
        if self._shards.remote:
            with suppress(Error):
                download(wanted, wait=False)
        local = [
            (shard, span)
            for shard, spans in wanted
            if shard.data is not None or not self._shards.remote
            if not shard.clean or self._shards.advice.is_cold()  # else it was read, and stayed
            for span in spans
        ]
        # A full cache drops a block's announced pages first, unless they are mapped as well.
        long = [(one, s) for one, s in local if s[1] > _MIN_LOADED or (name and one.fleeting)]
        for shard, (offset, size) in local:
            is_short = size <= _MIN_LOADED and not (name and shard.fleeting)
            if is_short and shard.data is not None and name is not None:
                self._shards.advice.announce(shard.address + offset, size)
        if not long or sys.platform != "linux":
            return
        if (scan := name is None) and long[0][0].fleeting:
            self.wait(None)  # or the reader's own faults would fill the cache with small pages
        self._start(name, _load, long, scan)

    def _start(self, name: Hashable, work: Callable[..., None], *args: object) -> None:
        for old in list(self._loading)[:-_MAX_LOADING]:
            self._loading.pop(old, None)
        thread = threading.Thread(target=work, args=args, name="colsnap-paging", daemon=True)
        with suppress(RuntimeError):  # no more threads
            thread.start()
            self._loading[name] = thread

    def wait(self, name: Hashable) -> None:
        """Let a load end. A read that overtakes it would fetch the same bytes in small pieces."""
        if thread := self._loading.pop(name, None):
            thread.join()


def _index_spans(segments: list[Segment], start: int, stop: int, checksums: bool) -> list[Span]:
    return [
        span
        for one in segments
        for role, bounds in one.index_ranges(start, stop).items()
        for span in one.shard.spans_under(one.parts[role], *bounds)[: 1 + checksums]
    ]


def _value_spans(shard: Shard, segments: list[Segment], start: int, stop: int) -> list[Span]:
    """The blocks that hold the values of some rows, and their checksums."""
    values = [(one.parts["values"], *one.value_range(start, stop)) for one in segments]
    return [span for one in values for span in shard.spans_under(*one)]


def _mapped(spans: list[tuple[Shard, Span]]) -> Array:
    """The addresses, and then the sizes, of those spans that are mapped."""
    found = [(one.address + at, size) for one, (at, size) in spans if one.data is not None]
    return np.array(found, np.int64).reshape(-1, 2).T


def _load(spans: list[tuple[Shard, Span]], scan: bool) -> None:
    # A short window means little memory, where the huge pages that are read too many hurt.
    huge = scan and sum(size for _, (_, size) in spans) > _WINDOW_BYTES // 2
    if not scan and (mapped := _mapped(spans)).size:
        announce_ranges(*mapped)  # or faults would read as much again of the neighbouring blocks
    for shard, (offset, size) in spans:
        if shard.data is not None:
            populate(shard.data, offset, size, huge=huge and shard.fleeting)
        else:
            with suppress(Error):
                shard.file.warm(offset, size)


def download(wanted: Wanted, *, wait: bool) -> None:
    """Bring spans of those shards that are still remote into the download cache, all at once."""
    if requests := [(shard.file, spans) for shard, spans in wanted if shard.data is None]:
        requests[0][0].fill_cache(requests, wait=wait)
