"""The shards of one group: opened when first needed, and read ahead of a scan.

There are no locks, so a fork can come at any moment. Where two threads open the same shard,
`setdefault` picks one result for both.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from colsnap.codecs.column import Column
from colsnap.engine.catalog import versions
from colsnap.engine.catalog.manifest import Group
from colsnap.engine.read.readahead import ReadAhead, load_in_background
from colsnap.engine.read.segment import Segment
from colsnap.engine.read.shard import Shard
from colsnap.engine.storage import Location, Span
from colsnap.errors import Error
from colsnap.index.runs import Runs

_WINDOW_BYTES = 1 << 24
_MAX_UNMAPPED_SEGMENTS = 1 << 14  # whose footers are kept though their shards are not mapped


class Shards:
    """Opens `columns` in the shards of `stored`.

    Attributes:
        clean: for each shard, whether it is mapped with every block checked.
        borrow: what gives a shard that another reader opens and checks, if that is how they come.
    """

    def __init__(self, root: Location, stored: Group, columns: dict[str, Column], mmap: bool):
        self.stored, self.columns, self.runs = stored, columns, Runs(stored.shards["rows"])
        self.ahead, self.clean = ReadAhead(), np.zeros(len(self.runs.ends), bool)
        size = sum(stored.sizes[name] for name in columns)
        self._root, self.remote, self._mmap = root, root.is_remote, mmap and root.can_map(size)
        self._mapped: dict[int, list[Segment]] = {}  # never dropped: plans hold their addresses
        self._unmapped: dict[int, list[Segment]] = {}
        self._pages: dict[Any, Any] = {}
        self.borrow: Callable[[int], Shard] | None = None
        self._scanned = self._loaded = -1 << 62
        self._window = max(4, _WINDOW_BYTES * self.runs.total // max(size, self.runs.total, 1))

    def file(self, number: int) -> Location:
        """Where a shard is."""
        shards = self.stored.shards
        file = versions.shard_file(self._root, shards["name"][number])
        return file.immutable(shards["size"][number], shards["checksum"][number])

    def segments(self, number: int) -> list[Segment]:
        """A shard's segment for each column."""
        if segments := self._mapped.get(number):
            return segments
        if segments := self._unmapped.get(number):
            shard = segments[0].shard
            if not (self.remote and self._mmap and shard.file.map(shard.spans) is not None):
                return segments  # otherwise it has all arrived since, and is opened anew
        shard = self.borrow(number) if self.borrow else self._open(number)
        if shard.clean:
            self.clean[number] = True
        segments = [
            Segment(shard, name, column, self._pages) for name, column in self.columns.items()
        ]
        if shard.data is not None:
            return self._mapped.setdefault(number, segments)
        if len(self._unmapped) * len(segments) >= _MAX_UNMAPPED_SEGMENTS:
            self._unmapped.clear()
        return self._unmapped.setdefault(number, segments)

    def _open(self, number: int) -> Shard:
        on_clean = partial(self.clean.__setitem__, number, True)
        entry = self.stored.entry(number)
        return Shard(self.file(number), entry, self.columns, self._mmap, self.ahead, on_clean)

    def refresh(self, number: int) -> None:
        """Bring a shard's entry in `clean` up to date, which a borrowed one does not do."""
        if (segments := self._mapped.get(number)) and segments[0].shard.clean:
            self.clean[number] = True

    def shard(self, number: int) -> Shard:
        """A shard, open."""
        return self.segments(number)[0].shard

    def expect(self, numbers: Iterable[int]) -> None:
        """Fetch the footers and indexes of remote shards together, before each is opened."""
        if self.remote:
            new = [n for n in numbers if n not in self._mapped and n not in self._unmapped]
            if requests := [(self.file(n), [self.stored.entry(n).tail_span]) for n in new]:
                requests[0][0].fill_cache(requests)

    def cover(self, start: int, stop: int) -> Iterator[tuple[list[Segment], int, int]]:
        """The segments that hold a range of elements, with where it starts and stops in them."""
        for number, first, last in self.runs.cover(start, stop):
            yield self.segments(number), first, last

    def scan(self, start: int, stop: int) -> None:
        """Prepare to read a range. Once reads follow one another, keep a window ahead coming."""
        follows, self._scanned = 0 <= start - self._scanned < self._window // 4, stop
        if not follows:
            self._loaded = stop
        elif self._loaded < min(stop + self._window, self.runs.total):
            first = max(self._loaded, start)
            self._loaded = min(max(first, stop) + self._window, self.runs.total)
            self.load(first, self._loaded)
        if self.remote:  # in one round, and not in one for each column
            self.load(start, stop, wait=True)

    def load(self, start: int, stop: int, *, wait: bool = False) -> None:
        """Start bringing in the values of a range of elements."""
        with suppress(Error):  # the read itself will report it
            self.expect(number for number, _, _ in self.runs.cover(start, stop))
            self.bring(
                [
                    (segments[0].shard, [span for one in segments for span in one.spans(a, b)])
                    for segments, a, b in self.cover(start, stop)
                    if not (wait and segments[0].shard.data is not None)
                ],
                wait=wait,
            )

    def bring(self, wanted: list[tuple[Shard, list[Span]]], *, wait: bool) -> None:
        """Start bringing in spans of shards. `wait` is for those that are still remote."""
        if requests := [(shard.file, spans) for shard, spans in wanted if shard.data is None]:
            requests[0][0].fill_cache(requests, wait=wait)
        load_in_background(
            [
                shard.data[offset : offset + size]
                for shard, spans in wanted
                for offset, size in spans
                if shard.data is not None and size > _WINDOW_BYTES >> 8
                if not shard.clean or self.ahead.is_cold()  # else it was read before, and stayed
            ]
        )
