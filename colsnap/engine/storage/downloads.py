"""The download cache: sparse local copies of remote shards, shared by a machine's processes.

`reservations` keep two processes from fetching one page. A copy needs no sync, since readers check
every block anyway and drop a copy that fails.
"""

from __future__ import annotations

import os
import threading
import time
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from contextlib import AbstractContextManager, suppress
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import client, eviction, mapping
from colsnap.engine.storage.location import Ranges, Span
from colsnap.engine.storage.reservations import Reservation
from colsnap.engine.storage.sparse import PAGE, Sparse, pages_of
from colsnap.errors import Error, UsageError

DEFAULT_SIZE = 20 << 30

_MAX_GAP = 64  # pages; fetching across a gap this small is cheaper than another request
_MAX_REQUEST = 2048  # pages; enough for one block of a block shuffle
# Shares of the room: when some is cleared, down to what, and how far any one process may fill it.
_FULL, _EMPTIED, _BRIM = 0.85, 0.8, 0.9

_Pages: TypeAlias = tuple[str, range]  # of the copy with this name
Task: TypeAlias = "Future[list[Task]]"  # it may leave some of its pages to further tasks


@dataclass
class _Usage:
    """What this process knows of one cache."""

    room: int | None = None  # as it was at the last look
    allowance: int = 0  # the bytes that it may add before it must look at the folder again
    pending: dict[_Pages, Task] = field(default_factory=dict)
    turn: threading.Lock = field(default_factory=threading.Lock)  # to plan and to take room
    is_failing: bool = False  # whether the latest download ended without its bytes


@cache
def _usage(downloads: Downloads, process: int) -> _Usage:
    return _Usage()


@dataclass(frozen=True)
class Downloads:
    """A cache's folder, and the bytes that it may take."""

    folder: str
    limit: int

    @classmethod
    def configured(cls, folder: Any, limit: Any) -> Downloads:
        """From storage options, else the environment, else the defaults."""
        home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
        folder = folder or os.environ.get("COLSNAP_CACHE_DIR") or f"{home}/colsnap"
        limit = os.environ.get("COLSNAP_CACHE_SIZE", DEFAULT_SIZE) if limit is None else limit
        if not str(limit).isdecimal():
            raise UsageError(f"the cache's size must be a whole number of bytes, found {limit!r}")
        return cls(os.path.normpath(os.fsdecode(folder)), int(limit))

    @property
    def usage(self) -> _Usage:
        """This process's own bookkeeping."""
        return _usage(self, os.getpid())

    @property
    def room(self) -> int:
        """The limit, or what the disk has for the cache if that is less."""
        if self.usage.room is None:
            with suppress(OSError):
                self._look()
        return self.limit if self.usage.room is None else self.usage.room

    def _look(self) -> dict[str, int]:
        """Measure the room anew. Returns the size of each file."""
        folder = os.path.expanduser(self.folder)
        files = eviction.contents(folder) if os.path.exists(folder) else {}
        disk = os.statvfs(next(filter(Path.exists, [Path(folder), *Path(folder).parents]), "/"))
        spare = sum(files.values()) + disk.f_bavail * disk.f_frsize
        self.usage.room = min(self.limit, spare) if disk.f_blocks else self.limit  # some never say
        return files

    def admit(self, size: int) -> bool:
        """Whether `size` more bytes may be stored, after dropping the oldest."""
        usage = self.usage
        os.makedirs(os.path.expanduser(self.folder), 0o700, exist_ok=True)  # users may delete it
        if size > _EMPTIED * self.limit:  # no use in dropping anything
            return False
        if usage.allowance < size:
            # Each process takes a small share of the free room at a time, so together they fit.
            usage.allowance = min(self._make_room(size), max(size, self.room // 256))
        usage.allowance -= size
        return usage.allowance >= 0

    def _make_room(self, wanted: int) -> int:
        files, room = self._look(), self.room
        if (needed := sum(files.values()) + wanted) > _FULL * room and wanted <= _EMPTIED * room:
            eviction.evict(files, int(needed - _EMPTIED * room))
            files = self._look()
        return int(_BRIM * room) - sum(files.values())


@dataclass(frozen=True)
class Copy:
    """The cache's copy of one file of `size` bytes. A failure of the cache is only a miss."""

    downloads: Downloads
    name: str
    size: int
    download: Callable[[int, int], memoryview]

    @property
    def _path(self) -> str:
        return f"{os.path.expanduser(self.downloads.folder)}/{self.name}"

    @property
    def _count(self) -> int:
        return len(pages_of(0, self.size))

    def _open(self, flags: int = os.O_RDONLY) -> AbstractContextManager[Sparse]:
        return Sparse.open(self._path, self._count, flags)

    def read_into(self, ranges: Ranges) -> bool:
        """Fill the buffers, if all of their pages are here, and stay until they have been read."""
        pages = [pages_of(start, len(buffer)) for start, buffer in ranges]
        with suppress(OSError), self._open() as file:
            reads = (os.preadv(file.descriptor, [b], start) == len(b) for start, b in ranges)
            return file.has(pages) and all(reads) and file.has(pages)
        return False

    def map(self, needed: Sequence[Span]) -> Array | None:
        """The copy, mapped, if the needed spans are here. It stays in the cache while mapped."""
        pages = [pages_of(*span) for span in needed]
        with suppress(OSError), self._open() as file:
            if needed and file.has(pages):
                file.share()  # the mapping inherits this
                if file.has(pages):
                    with suppress(OSError), self._open(os.O_RDWR) as writable:
                        writable.stamp(file.pages)
                    return mapping.map_file(file.descriptor, self.size)
        return None

    def delete(self) -> None:
        """Drop the copy."""
        with suppress(OSError):
            os.unlink(self._path)

    def _plan(self, spans: Sequence[Span]) -> tuple[list[Task], list[range]]:
        """The requests under way that bring some of the spans, and those that are still needed."""
        usage, flags, tasks = self.downloads.usage, bytearray(self._count), []
        with suppress(OSError), self._open() as file:
            flags[:] = file.flags()
        wanted = [run for start, size in spans if (run := pages_of(start, size))]
        for (name, run), task in usage.pending.copy().items():
            if name == self.name and not task.done():
                flags[run.start : run.stop] = b"\1" * len(run)
                if any(one.start < run.stop and run.start < one.stop for one in wanted):
                    tasks.append(task)
        return tasks, _requests(flags, wanted)

    def _start(self, run: range) -> Task:
        """Take room for some pages now, so that every process counts them while they come."""
        with self._open(os.O_RDWR | os.O_CREAT) as file:
            file.allocate(run)
        return self._submit(run)

    def _submit(self, run: range) -> Task:
        pending, key = self.downloads.usage.pending, (self.name, run)
        task = pending[key] = client.pool().submit(self._bring, run)
        task.add_done_callback(lambda _: pending.pop(key, None))
        return task

    def _holes(self, run: range) -> list[range]:
        """The stretches of a run that have not arrived."""
        with self._open() as file:
            return file.holes(run)

    def _bring(self, run: range) -> list[Task]:
        """Fetch a run, or wait for whoever is fetching some of it. Returns tasks for the rest."""
        reservation, began = Reservation(self._path, run, self._count), time.monotonic()
        try:
            while (holes := self._holes(run)) == [run]:
                with reservation.attempt(waited := time.monotonic() - began) as granted:
                    # Its last holder may have finished since the flags were read.
                    if granted and self._holes(run) == [run]:
                        data = self.download(run.start * PAGE, min(run.stop * PAGE, self.size))
                        with self._open(os.O_RDWR) as file:
                            file.store(run, data)
                        return []
                time.sleep(min(0.001 + waited / 8, 0.05))
        except Error:
            raise
        except OSError:  # the copy has made room for others
            return []
        return [self._submit(hole) for hole in holes]


def fetch(wanted: Sequence[tuple[Copy, Sequence[Span]]]) -> list[Task]:
    """Start on the missing pages of spans, if they fit. Returns each request that brings any."""
    if not wanted:
        return []
    downloads, spans_of = wanted[0][0].downloads, dict[str, tuple[Copy, list[Span]]]()
    for copy, spans in wanted:
        spans_of.setdefault(copy.name, (copy, []))[1].extend(spans)
    tasks: list[Task] = []
    needed: list[tuple[Copy, range]] = []
    with downloads.usage.turn, suppress(OSError):
        for copy, own in spans_of.values():
            under_way, runs = copy._plan(own)
            tasks += under_way
            needed += [(copy, run) for run in runs]
        # Room is made for all at once, or the last would push out the first.
        if needed and downloads.admit(sum(len(run) + 1 for _, run in needed) * PAGE):
            tasks.extend(copy._start(run) for copy, run in needed)
    return tasks


def finish(tasks: Sequence[Task]) -> None:
    """Wait for tasks and for those that they leave. Raises the first failure."""
    waiting = deque(tasks)
    while waiting:
        waiting += waiting.popleft().result()


def _requests(flags: bytearray, wanted: list[range]) -> list[range]:
    """Few runs of missing pages that cover what is wanted, none of them too long."""
    runs: list[range] = []
    for first, last in sorted((run.start, run.stop) for run in wanted):
        while (first := flags.find(0, max(first, runs[-1].stop if runs else 0), last)) >= 0:
            near = (
                runs
                and first <= min(runs[-1].stop + _MAX_GAP, runs[-1].start + _MAX_REQUEST - 1)
                and flags.find(1, runs[-1].stop, first) < 0  # no page is fetched twice
            )
            start = runs.pop().start if near else first
            stop = min(last, start + _MAX_REQUEST)
            runs.append(range(start, here if (here := flags.find(1, first, stop)) >= 0 else stop))
    return runs
