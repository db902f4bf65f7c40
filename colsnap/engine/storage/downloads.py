"""The download cache: sparse local copies of remote shards, shared by a machine's processes.

A copy is the shard's bytes, then a flag for each page that has arrived, then the stamps of
`reservations`, which keep two processes from fetching one page. It needs no sync, since readers
check every block anyway and drop a copy that fails.
"""

from __future__ import annotations

import fcntl
import os
import re
import sys
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from functools import cache
from typing import Any, TypeAlias

from colsnap.codecs.tensors import Array
from colsnap.engine.storage import client, mapping
from colsnap.engine.storage.location import Ranges, Span
from colsnap.engine.storage.reservations import Reservation
from colsnap.errors import Error, UsageError

DEFAULT_SIZE = 20 << 30

_PAGE = 4096
_MAX_GAP = 64  # pages; fetching across a gap this small is cheaper than another request
_MAX_REQUEST = 2048  # pages; enough for one block of a block shuffle
_OWN_FILE = re.compile(r"[0-9a-f]{20}-[0-9]+\.shard-[0-9a-f]{16}")

_Pages: TypeAlias = tuple[str, range]  # of the copy with this name
Task: TypeAlias = "Future[list[Task]]"  # it may leave some of its pages to further tasks


@dataclass
class _Usage:
    """What this process knows of one cache."""

    allowance: int = 0  # the bytes that it may add before it must look at the folder again
    pending: dict[_Pages, Task] = field(default_factory=dict)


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
        return cls(os.fsdecode(folder), int(limit))

    @property
    def usage(self) -> _Usage:
        """This process's own bookkeeping."""
        return _usage(self, os.getpid())

    def admit(self, size: int) -> bool:
        """Whether `size` more bytes may be stored, after dropping the copies least lately used."""
        usage = self.usage
        os.makedirs(os.path.expanduser(self.folder), 0o700, exist_ok=True)  # users may delete it
        if size > 0.8 * self.limit:  # no use in dropping anything
            return False
        if usage.allowance < size:
            # Each process takes a small share of the free room at a time, so together they fit.
            usage.allowance = min(self._make_room(size), max(size, self.limit // 256))
        usage.allowance -= size
        return usage.allowance >= 0

    def _make_room(self, wanted: int) -> int:
        files = []
        for entry in os.scandir(os.path.expanduser(self.folder)):
            with suppress(FileNotFoundError):
                if _OWN_FILE.fullmatch(entry.name):
                    files.append((entry.stat().st_mtime, entry.stat().st_blocks * 512, entry.path))
        used = sum(size for _, size, _ in files)
        for _, size, path in sorted(files):
            if used + wanted <= 0.8 * self.limit:
                break
            with suppress(OSError), open(path, "r+b") as file:  # NFS locks only for a writer
                if not _is_mapped(file.fileno()):
                    os.unlink(path)
                    used -= size
        return int(0.9 * self.limit) - used


def _is_mapped(descriptor: int) -> bool:
    """Whether any process has a copy mapped. If not, none can map it while this stays open."""
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError as error:
        return isinstance(error, BlockingIOError)  # on a volume without locks, none is mapped
    return False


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

    @contextmanager
    def _open(self, flags: int = os.O_RDONLY) -> Iterator[int]:
        descriptor = os.open(self._path, flags | os.O_NOFOLLOW, 0o600)
        try:
            yield descriptor
        finally:
            os.close(descriptor)

    def _flags(self, descriptor: int) -> bytes:
        pages = _pages(0, self.size).stop
        return os.pread(descriptor, pages, pages * _PAGE).ljust(pages, b"\0")

    def _has(self, descriptor: int, spans: Sequence[Span]) -> bool:
        flags = self._flags(descriptor)
        pages = (_pages(start, size) for start, size in spans)
        return all(flags.find(0, run.start, run.stop) < 0 for run in pages)

    def read_into(self, ranges: Ranges) -> bool:
        """Fill the buffers, if all of their pages are here."""
        with suppress(OSError), self._open() as descriptor:
            if self._has(descriptor, [(start, len(buffer)) for start, buffer in ranges]):
                os.utime(descriptor)
                return all(os.preadv(descriptor, [b], start) == len(b) for start, b in ranges)
        return False

    def map(self, needed: Sequence[Span]) -> Array | None:
        """The copy, mapped, if the needed spans are here. It stays in the cache while mapped."""
        with suppress(OSError), self._open() as descriptor:
            if needed and self._has(descriptor, needed):
                fcntl.flock(descriptor, fcntl.LOCK_SH | fcntl.LOCK_NB)  # the mapping inherits this
                os.utime(descriptor)
                return mapping.map_file(descriptor, self.size)
        return None

    def delete(self) -> None:
        """Drop the copy."""
        with suppress(OSError):
            os.unlink(self._path)

    def _plan(self, spans: Sequence[Span]) -> tuple[list[Task], list[range]]:
        """The requests under way that bring some of the spans, and those that are still needed."""
        usage, flags, tasks = self.downloads.usage, bytearray(_pages(0, self.size).stop), []
        with suppress(OSError), self._open() as descriptor:
            flags[:] = self._flags(descriptor)
        wanted = [run for start, size in spans if (run := _pages(start, size))]
        for (name, run), task in usage.pending.copy().items():
            if name == self.name and not task.done():
                flags[run.start : run.stop] = b"\1" * len(run)
                if any(one.start < run.stop and run.start < one.stop for one in wanted):
                    tasks.append(task)
        return tasks, _requests(flags, wanted)

    def _start(self, run: range) -> Task:
        """Take room for some pages now, so that every process counts them while they come."""
        with self._open(os.O_RDWR | os.O_CREAT) as descriptor:
            if sys.platform == "linux":
                os.posix_fallocate(descriptor, run.start * _PAGE, len(run) * _PAGE)
        return self._submit(run)

    def _submit(self, run: range) -> Task:
        pending, key = self.downloads.usage.pending, (self.name, run)
        task = pending[key] = client.pool().submit(self._bring, run)
        task.add_done_callback(lambda _: pending.pop(key, None))
        return task

    def _holes(self, run: range) -> list[range]:
        """The stretches of a run that have not arrived."""
        with self._open() as descriptor:
            found = re.compile(b"\0+").finditer(self._flags(descriptor), run.start, run.stop)
        return [range(*hole.span()) for hole in found]

    def _bring(self, run: range) -> list[Task]:
        """Fetch a run, or wait for whoever is fetching some of it. Returns tasks for the rest."""
        count, began = _pages(0, self.size).stop, time.monotonic()
        reservation = Reservation(self._path, run, count * (_PAGE + 1))
        try:
            while (holes := self._holes(run)) == [run]:
                with reservation.attempt(waited := time.monotonic() - began) as granted:
                    # Its last holder may have finished since the flags were read.
                    if granted and self._holes(run) == [run]:
                        data = self.download(run.start * _PAGE, min(run.stop * _PAGE, self.size))
                        self._store(run.start, run.stop, data)
                        return []
                time.sleep(min(0.001 + waited / 8, 0.05))
        except Error:
            raise
        except OSError:  # the copy has made room for others
            return []
        return [self._submit(hole) for hole in holes]

    def _store(self, first: int, last: int, data: memoryview) -> None:
        with self._open(os.O_RDWR) as descriptor:
            flags_start = _pages(0, self.size).stop * _PAGE
            # Pages that are here stay untouched: another process may have checked them.
            for gap in re.finditer(b"\0+", self._flags(descriptor)[first:last]):
                piece = data[gap.start() * _PAGE : gap.end() * _PAGE]
                if os.pwrite(descriptor, piece, (first + gap.start()) * _PAGE) == len(piece):
                    os.pwrite(descriptor, b"\1" * len(gap[0]), flags_start + first + gap.start())


def fetch(wanted: Sequence[tuple[Copy, Sequence[Span]]]) -> list[Task]:
    """Start on the missing pages of spans, if they fit. Returns each request that brings any."""
    tasks: list[Task] = []
    needed: list[tuple[Copy, range]] = []
    for copy, spans in wanted:
        under_way, runs = copy._plan(spans)
        tasks += under_way
        needed += [(copy, run) for run in runs]
    # Room is made for all at once, or the last would push out the first.
    size = sum(len(run) + 1 for _, run in needed) * _PAGE
    with suppress(OSError):
        if needed and needed[0][0].downloads.admit(size):
            tasks.extend(copy._start(run) for copy, run in needed)
    return tasks


def finish(tasks: Sequence[Task]) -> None:
    """Wait for tasks and for those that they leave. Raises the first failure."""
    waiting = deque(tasks)
    while waiting:
        waiting += waiting.popleft().result()


def _pages(start: int, size: int) -> range:
    return range(start // _PAGE, -(-(start + size) // _PAGE)) if size else range(0)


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
