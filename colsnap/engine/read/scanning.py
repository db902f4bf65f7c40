"""Keeps the next stretch of a table coming while it is read in order."""

from __future__ import annotations

from collections.abc import Collection
from contextlib import suppress

from colsnap.engine.read.checked import Shard
from colsnap.engine.read.paging import load_in_background
from colsnap.engine.read.shards import Shards
from colsnap.engine.storage import Span
from colsnap.errors import Error

_WINDOW_BYTES = 1 << 24
_MAX_WINDOW_SHARDS = 64  # opening more would cost more than waiting for them


class Scanner:
    """Watches the ranges that are read from some columns. Threads may share it: it only hints."""

    def __init__(self, shards: Shards, names: Collection[str]) -> None:
        self._shards, self._names = shards, names
        total, size = shards.runs.total, shards.size
        by_bytes = _WINDOW_BYTES * total // max(size, total, 1)
        self._window = max(4, min(by_bytes, _MAX_WINDOW_SHARDS * total // max(1, len(shards))))
        self._read_to = self._loaded_to = self._gap = -1 << 62

    def reading(self, start: int, stop: int) -> None:
        """Prepare to read a range."""
        # One rank of several leaves the same gap each time, which random reads hardly ever do.
        gap, before = start - self._read_to, self._gap
        self._read_to, self._gap, total = stop, gap, self._shards.runs.total
        if not (gap == 0 or (gap == before and 0 < gap < self._window // 4)):
            self._loaded_to = stop
        elif self._loaded_to < min(stop + self._window, total):
            first = max(self._loaded_to, start)
            self._loaded_to = min(max(first, stop) + self._window, total)
            self.load(first, self._loaded_to)
        if self._shards.remote:  # in one round, and not in one for each column
            self.load(start, stop, wait=True)

    def load(self, start: int, stop: int, *, wait: bool = False) -> None:
        """Start bringing in the values of a range of elements."""
        shards = self._shards
        with suppress(Error, ValueError):  # the read itself will report it
            shards.expect(number for number, _, _ in shards.runs.cover(start, stop))
            wanted = [
                (shard, [span for name in self._names for span in segments[name].spans(a, b)])
                for (shard, segments), a, b in shards.cover(start, stop)
                if (shards.remote if shard.data is None else not wait)
            ]
            download(wanted, wait=wait)
            load_in_background(
                [
                    shard.data[offset : offset + size]
                    for shard, spans in wanted
                    for offset, size in spans
                    if shard.data is not None and size > _WINDOW_BYTES >> 8
                    if not shard.clean or shards.advice.is_cold()  # else it was read, and stayed
                ]
            )


def download(wanted: list[tuple[Shard, list[Span]]], *, wait: bool) -> None:
    """Bring spans of those shards that are still remote into the download cache, all at once."""
    if requests := [(shard.file, spans) for shard, spans in wanted if shard.data is None]:
        requests[0][0].fill_cache(requests, wait=wait)
