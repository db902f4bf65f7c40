"""The iterator: a cursor over a stream."""

from __future__ import annotations

import weakref
from collections.abc import Iterator as Feed
from dataclasses import replace
from time import perf_counter
from typing import Any, NamedTuple, Self

from colsnap.codecs.aliases import Rows
from colsnap.codecs.forms.rows import size_of_rows
from colsnap.errors import UsageError
from colsnap.index.cursor import Cursor, whole
from colsnap.views.prefetch import Prefetcher
from colsnap.views.stream import Read, Stream


class Stats(NamedTuple):
    """What an iterator has handed to its callers.

    Attributes:
        elements: how many, on this rank.
        bytes: the size of their values, without padding. Text counts one for each character.
        wait_seconds: how long `next` was reading, or waiting for the thread that reads.
    """

    elements: int = 0
    bytes: int = 0
    wait_seconds: float = 0.0


class Iterator(Cursor):
    """Elements or batches, from `iterate`. Threads may share it, and each value goes to one."""

    def __init__(self, stream: Stream, prefetch: int = 0) -> None:
        super().__init__(stream.schedule, stream.identity, stream.first)
        self._stream, self._prefetch = stream, whole("prefetch", prefetch)
        self._feed: Feed[tuple[Read, Rows]] | None = None
        self._closed = False
        columns = stream.source.columns.values()
        self._listed = [(place, c) for place, c in enumerate(columns) if not c.stacks]
        self._stacked_bytes = sum(
            (c.row_items or 0) * c.item_dtype.itemsize for c in columns if c.stacks
        )
        # The read that is being handed out. `_stats` counts those before it.
        self._read: Read | None = None
        self._values: Rows = ()
        self._step = self._steps = self._stride = 0
        self._stats, self._waited = (0, 0), 0.0

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        with self._lock:
            if self._step == self._steps:
                self._refill()
            value = self._values[self._step]
            self._step += 1
            self._position += self._stride
            return value

    def _refill(self) -> None:
        self._retire()
        began = perf_counter()
        try:
            if self._feed is None or (isinstance(self._feed, Prefetcher) and self._feed.inherited):
                self._check_open()
                self._feed = self._start()
            self._check_open()  # again, since `close` may have missed the new thread
            loaded = next(self._feed, None)
            self._check_open()
        except BaseException:
            self._stop()  # the next call tries the same position again
            raise
        finally:
            self._waited += perf_counter() - began
        if loaded is None:
            self._position = self._schedule.stop or self._position
            raise StopIteration
        self._read, self._values = loaded
        self._position, self._stride, self._steps = self._read.run[:3]

    def _start(self) -> Feed[tuple[Read, Rows]]:
        stream = self._stream  # the thread must not hold `self`, or it would never be dropped
        feed = ((read, stream.values(read)) for read in stream.reads(self._position))
        if not self._prefetch:
            return feed
        ahead = Prefetcher(feed, lambda loaded: loaded[0].run.steps, self._prefetch)
        self._stop_thread = weakref.finalize(self, ahead.stop)
        return ahead

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("this iterator is closed")

    def _counted(self) -> tuple[int, int]:
        elements, nbytes = self._stats
        if self._read is not None:
            rows = self._step * self._read.run.size
            elements += rows
            nbytes += rows * self._stacked_bytes
            for place, column in self._listed:
                nbytes += size_of_rows(self._read.flat[place][:rows], column)
        return elements, nbytes

    def _retire(self) -> None:
        self._stats = self._counted()
        self._read, self._values, self._step, self._steps = None, (), 0, 0

    def _stop(self) -> None:
        feed, self._feed = self._feed, None
        if isinstance(feed, Prefetcher):
            self._stop_thread()

    def _move(self, position: int) -> None:
        self._retire()
        self._stop()
        self._position = position

    @property
    def rest(self) -> Stream:
        """What is still to come. For colsnap's own modules."""
        return replace(self._stream, first=self._position)

    @property
    def stats(self) -> Stats:
        """Elements, bytes and time spent waiting, so far."""
        with self._lock:
            return Stats(*self._counted(), self._waited)

    def close(self) -> None:
        """End the prefetch thread. `next` now raises, even if it was waiting; the state stays."""
        self._closed = True
        if isinstance(feed := self._feed, Prefetcher):
            feed.stop(wait=True)  # before the lock, which a waiting caller holds
        with self._lock:
            self._move(self._position)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Iterator, (self._stream, self._prefetch), {"_position": self._position}
