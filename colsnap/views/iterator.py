"""The iterator: a cursor over a stream.

The position alone decides what comes next. The read that is loaded, and the feed that makes the
reads after it, only save work: each is used if it fits the position, and replaced if not.
"""

from __future__ import annotations

from collections import abc
from dataclasses import dataclass, replace
from time import perf_counter
from typing import Any, NamedTuple, Self, TypeAlias

from colsnap.codecs.aliases import Batch, Element, Rows
from colsnap.codecs.forms.rows import sizes_of_rows
from colsnap.errors import UsageError
from colsnap.index.keys import whole
from colsnap.views.prefetch import Prefetcher
from colsnap.views.restoring import StreamCursor
from colsnap.views.stream import Read, Stream

_Feed: TypeAlias = abc.Iterator[tuple[Read, Rows]]
"""Consecutive reads, each with the values of its steps."""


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


@dataclass(slots=True)
class _Loaded:
    """The read whose steps are being handed out, for positions from `start` up to `end`."""

    counted_before: tuple[int, int] = (0, 0)  # the elements and bytes of all earlier reads
    read: Read | None = None
    values: Rows = ()
    start: int = 0
    end: int = 0
    stride: int = 1
    sizes: abc.Sequence[list[int]] = ()  # of each row, in each column that does not stack


class Iterator(StreamCursor):
    """Elements or batches, from `iterate`. Threads may share it, and each value goes to one.

    A `next` that raises, even for a Ctrl-C, takes no step. A forked child has its own copy, which
    goes on from the position at the fork.
    """

    def __init__(self, stream: Stream, prefetch: int = 0) -> None:
        self._stream, self._prefetch = stream, whole("prefetch", prefetch)
        self._loaded = _Loaded()
        self._feed: _Feed | None = None
        # Where the feed's next read begins. None while it is in use, so that a feed which an
        # error, a Ctrl-C or a fork caught halfway is never trusted again.
        self._feed_position: int | None = None
        self._closed = False
        self._waited = 0.0
        columns = stream.source.columns.values()
        self._listed = [(place, c) for place, c in enumerate(columns) if not c.stacks]
        self._stacked_bytes = sum(c.slot_bytes for c in columns if c.stacks)
        super().__init__(stream.schedule, stream.identity, stream.first)

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Element | Batch:
        lock, position, end = self._lock, 0, None
        try:
            try:
                lock.acquire()  # `with` would add a third to the cost of a step
                while True:
                    loaded, position = self._loaded, self._position
                    if loaded.start <= position < loaded.end:
                        value = loaded.values[(position - loaded.start) // loaded.stride]
                        if self._position == position:  # unless a signal handler has moved it
                            self._position = end = position + loaded.stride
                            return value
                    else:
                        del loaded  # so that its memory can serve the next read
                        self._load()
            finally:
                try:  # noqa: SIM105
                    lock.release()
                except RuntimeError:  # a Ctrl-C ended the wait for the lock
                    pass
        except BaseException:
            self._undo_step(position, end)
            raise

    def _load(self) -> None:
        """Get the read that begins at the position. The caller holds the lock."""
        self._unload()
        position, began = self._position, perf_counter()
        try:
            feed = self._feed if self._feed_position == position else None
            self._feed_position = None
            feed = feed or self._start_feed(position)
            self._check_open()  # after the feed is in place, so that `close` misses no thread
            following = next(feed, None)
            self._check_open()
        except BaseException:
            self._stop_feed()
            raise
        finally:
            self._waited += perf_counter() - began
        if following is not None:
            read, values = following
            start, end, counted = read.run.position, read.run.end, self._loaded.counted_before
            # Measured now, since the caller may change whatever it is given.
            sizes = [sizes_of_rows(read.flat[place], column) for place, column in self._listed]
            loaded = _Loaded(counted, read, values, start, end, read.run.stride, sizes)
        if self._feed is not feed or self._position != position:
            return  # a signal handler has moved the position, or forked
        if following is None:
            self._move(self._schedule.stop or position)
            if isinstance(feed, Prefetcher):
                feed.join()
            raise StopIteration
        # `start` is past the position if the rest of an epoch has no step for this rank.
        self._position, self._loaded, self._feed_position = start, loaded, end

    def _unload(self) -> None:
        self._loaded = _Loaded(self._counted())

    def _start_feed(self, position: int) -> _Feed:
        self._stop_feed()
        self._check_open()
        stream = self._stream  # the thread must not hold `self`, or it would never be dropped
        reads = (alike for read in stream.reads(position) for alike in read.alike())
        feed: _Feed = ((read, stream.values(read)) for read in reads)
        if self._prefetch and position != self._schedule.stop:
            self._feed = feed = Prefetcher(feed, lambda item: item[0].run.steps, self._prefetch)
            feed.start()
        else:
            self._feed = feed
        return feed

    def _stop_feed(self) -> None:
        self._feed_position = None
        if isinstance(feed := self._feed, Prefetcher):
            feed.stop()
        self._feed = None

    def _check_open(self) -> None:
        if self._closed:
            raise UsageError("this iterator is closed")

    def _counted(self) -> tuple[int, int]:
        """The elements and bytes that have been handed out."""
        loaded = self._loaded
        elements, nbytes = loaded.counted_before
        if loaded.read is not None:
            rows = max(0, self._position - loaded.start) // loaded.stride * loaded.read.run.size
            elements += rows
            nbytes += rows * self._stacked_bytes
            nbytes += sum(sum(sizes[:rows]) for sizes in loaded.sizes)
        return elements, nbytes

    def _move(self, position: int) -> None:
        self._unload()
        self._stop_feed()
        self._position = position

    def _after_fork(self) -> None:
        super()._after_fork()
        self._stop_feed()  # its thread was left behind

    @property
    def stats(self) -> Stats:
        """Elements, bytes and time spent waiting, so far."""
        with self._lock:
            return Stats(*self._counted(), self._waited)

    def close(self) -> None:
        """End the prefetch thread. `next` now raises, even if it was waiting; the state stays."""
        self._closed = True
        if isinstance(feed := self._feed, Prefetcher):
            feed.stop()  # before the lock, which a waiting caller holds
        with self._lock:
            self._move(self._position)
        if isinstance(feed, Prefetcher):
            feed.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __reduce__(self) -> tuple[Any, ...]:
        return Iterator, (self._stream, self._prefetch), {"_position": self._position}


def rest_of(iterator: Iterator) -> Stream:
    """What is still to come. For colsnap's own modules."""
    return replace(iterator._stream, first=iterator.position)
